"""Tuned kernels for block-sparse matrices, on GPUs and CPUs.

`maskforge.torch`, `maskforge.jax` and `maskforge.tensorflow` have the layers for those frameworks.
"""

from . import _native, patterns
from ._errors import Error, InputError, MissError
from ._install import command_path
from ._layers import KernelInfo
from ._mask import Mask
from ._matrix import GatedMatrix, Matrix, matrix
from ._multiplier import Fp8
from ._quantized import QuantizedMatrix, dequantize_activations, quantize, quantize_activations
from ._settings import configure
from ._tuning import TuneResult

__all__ = [
    "Error",
    "Fp8",
    "GatedMatrix",
    "InputError",
    "KernelInfo",
    "Mask",
    "Matrix",
    "MissError",
    "QuantizedMatrix",
    "TuneResult",
    "command_path",
    "configure",
    "dequantize_activations",
    "matrix",
    "patterns",
    "quantize",
    "quantize_activations",
]

__version__: str


def __getattr__(name: str) -> str:
    """The library is loaded at first use, and the command starts without it."""
    if name == "__version__":
        return _native.text_from("version")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
