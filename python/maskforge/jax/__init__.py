"""Block-sparse products and attention for JAX. docs/jax.md is the manual.

Importing it registers XLA's custom call, and makes a Mask a static node of pytrees.
"""

import jax

from .._mask import Mask
from . import _ffi
from ._attention import attention
from ._linear import _ACTIVATIONS as _ACTIVATIONS
from ._linear import _in_type_of as _in_type_of
from ._linear import linear

__all__ = ["attention", "linear"]

_ffi.register()
jax.tree_util.register_static(Mask)
