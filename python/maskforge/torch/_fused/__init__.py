"""Transformer blocks as fused kernels, and generation as one CUDA graph for each token."""
