"""Block-sparse convolutions: the layers, their products, and the folding of batch norms."""
