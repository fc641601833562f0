"""Tuned kernels for block-sparse matrices, on GPUs and CPUs.

`maskforge.torch` has the layers for PyTorch.
"""

from . import _native, patterns
from ._errors import Error, InputError, MissError
from ._install import command_path
from ._layers import KernelInfo
from ._mask import Mask
from ._matrix import Matrix, matrix
from ._settings import configure
from ._tuning import TuneResult

__all__ = [
    "Error",
    "InputError",
    "KernelInfo",
    "Mask",
    "Matrix",
    "MissError",
    "TuneResult",
    "command_path",
    "configure",
    "matrix",
    "patterns",
]

__version__: str


def __getattr__(name: str) -> str:
    """The library is loaded at first use, and the command starts without it."""
    if name == "__version__":
        return _native.text_from("version")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
