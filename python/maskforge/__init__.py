"""Tuned kernels for block-sparse matrices, on GPUs and CPUs."""

from ._install import command_path

__all__ = ["command_path"]
