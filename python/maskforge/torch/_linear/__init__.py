"""The products of a block-sparse linear layer."""
