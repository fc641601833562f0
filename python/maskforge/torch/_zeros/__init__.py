"""Keeps the zeros that pruning left within stored blocks out of training."""
