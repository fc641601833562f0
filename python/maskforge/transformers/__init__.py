"""Importing this registers maskforge with Hugging Face's transformers.

`from_pretrained` and `pipeline` then load block-sparse and quantized models (docs/huggingface.md),
and take `attn_implementation="maskforge"` (docs/model-attention.md).
"""

import transformers as _transformers  # noqa: F401

from ..torch._models._swaps import shortfall as _shortfall

if _wanted := _shortfall("transformers"):
    raise ImportError(f"maskforge.transformers needs {_wanted}")

from ._attention import set_attention
from ._checkpoints import MaskforgeConfig, trust_kernels
from ._checkpoints import compute_buffers as compute_buffers
from ._checkpoints import in_models_names as in_models_names
from ._checkpoints import name_format as name_format

__all__ = ["MaskforgeConfig", "set_attention", "trust_kernels"]
