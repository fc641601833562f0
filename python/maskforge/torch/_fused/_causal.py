"""Causal attention within a long prompt, on our kernel, which is there faster than PyTorch's."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..._errors import MissError
from ..._layers import Layer, Request
from .._attention_launch import strided
from .._attention_mask import full
from .._attention_pass import Form, strided_operands
from .._operands import _context

_LONG = 1024  # tokens
_SIZES = "sequences queries keys"
_OPERANDS = f"{_SIZES} {strided_operands('q k v o')} scale"


def _is_faster(like: Tensor, head_size: int) -> bool:
    return (
        like.is_cuda
        and like.itemsize == 2
        and head_size in (64, 128)
        and torch.cuda.get_device_capability(like.device) == (9, 0)
    )


class CausalAttention:
    def __init__(self, heads: int, key_heads: int, head_size: int, like: Tensor) -> None:
        self._form = Form(heads, key_heads, head_size, True, 0, 0, False, 0, 0)
        self._like, self._is_faster = like, _is_faster(like, head_size)
        self.renew()

    def renew(self) -> None:
        self._kernels: dict[int, Layer | None] = {}

    def suits(self, tokens: int) -> bool:
        return self._is_faster and tokens >= _LONG

    def request(self, tokens: int, sequences: Sequence[int] = ()) -> Request:
        masks = full(tokens, tokens, False, 0, 0)._masks
        more = {"name": "prompt", "passes": ["forward"], "batches": [*sequences]}
        return self._form.request(masks, "baked", self._like, "forward", **more)

    def _kernel(self, tokens: int) -> Layer | None:
        if (size := (tokens - 1).bit_length()) not in self._kernels:
            try:
                self._kernels[size] = Layer(self.request(tokens), _OPERANDS, _SIZES)
            except MissError:
                self._kernels[size] = None
        return self._kernels[size]

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor | None:
        """From [sequences, heads, tokens, size] to [sequences, tokens, heads, size].

        None where PyTorch's is as good, or where nothing may be compiled for this length.
        """
        sequences, heads, tokens, size = q.shape
        if not self.suits(tokens) or scale <= 0 or (kernel := self._kernel(tokens)) is None:
            return None
        o = q.new_empty((sequences, tokens, heads, size))
        sizes = sequences, tokens, tokens
        workspace_bytes = kernel.workspace_for(*sizes)
        stream, workspace, _held = _context(q, workspace_bytes)
        kernel.launch(
            stream, workspace, workspace_bytes, *sizes,
            *strided(q), *strided(k), *strided(v), *strided(o.transpose(1, 2)), scale,
        )  # fmt: skip
        return o
