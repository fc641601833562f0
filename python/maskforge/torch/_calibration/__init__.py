"""Pruning with data: one-shot second-order pruning, channel permutations and distillation."""
