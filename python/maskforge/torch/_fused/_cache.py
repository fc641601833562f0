"""The keys and values that generation keeps, and attention over them."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from ..._layers import Layer, Request
from ..._mask import Mask
from .._attention_pass import Form
from .._operands import _context
from ._parts import Parts

_PAGE = 64
_SHORTEST = 512
_OPERANDS = (
    "sequences queries keys key_lengths q q_sequence_stride k v o scale page_table "
    "page_table_pitch pages chained"
)


def capacity_for(tokens: int, most: int) -> int:
    """It doubles, but stops at `most`, the tokens that there can ever be."""
    return max(_SHORTEST, min(1 << (tokens - 1).bit_length(), -(-most // _SHORTEST) * _SHORTEST))


def length_of(source: Any) -> int:
    return int(source.shape[3] if isinstance(source, Tensor) else source.get_seq_length())


def has_kernel(parts: Parts) -> bool:
    return parts.device.type == "cpu" or (
        parts.dtype.itemsize == 2
        and parts.head_size in (64, 128)
        and torch.cuda.get_device_capability(parts.device) >= (8, 0)
    )


def attention_request(parts: Parts, capacity: int, sequences: Sequence[int]) -> Request:
    """One kernel serves capacities that differ by up to four times."""
    keys = _SHORTEST * 4 ** math.ceil(math.log2(capacity / _SHORTEST) / 2)
    window = parts.window if parts.window and parts.window < keys else 0
    mask = Mask.from_grid(np.ones((1, keys // _PAGE), bool), _PAGE)
    form = Form(parts.heads, parts.key_heads, parts.head_size, False, window, 0, False, 1, _PAGE)
    like = torch.empty(0, device=parts.device, dtype=parts.dtype)
    more = {"name": "attention", "batches": [*sequences], "chained": True}
    return form.request([mask], "baked", like, "decode", **more)


class KeyValueCache:
    """Each sequence's tokens lie side by side, without any padding.

    Attributes:
        values: [layers, keys and values, sequences, capacity, key heads, head size].
        lengths, slots: Of each sequence with its newest token, and that token's row in `rows`.
    """

    def __init__(self, layers: Sequence[Parts], sequences: int, capacity: int) -> None:
        first = layers[0]
        self.layers, self.sequences, self.capacity = layers, sequences, capacity
        shape = len(layers), 2, sequences, capacity, first.key_heads, first.head_size
        self.values = torch.zeros(shape, device=first.device, dtype=first.dtype)
        self.rows = self.values.view(len(layers), 2, sequences * capacity, -1).unbind()
        self._counters = torch.ones((2, sequences), dtype=torch.int32, device=first.device)
        self.lengths, self.slots = self._counters
        self._pages = torch.arange(
            sequences * capacity // _PAGE, dtype=torch.int32, device=first.device
        )
        self._sequence = torch.arange(sequences, device=first.device)
        self._kernels: dict[Any, Layer] = {}
        for parts in layers if has_kernel(first) else ():
            if (form := (parts.heads, parts.window)) not in self._kernels:
                request = attention_request(parts, capacity, [sequences])
                self._kernels[form] = Layer(request, _OPERANDS, "sequences queries keys")

    def expect_token(self, lengths: Tensor) -> None:
        """The sequences have so many tokens, and the next step adds one."""
        self.lengths.copy_(lengths + 1)
        self.slots.copy_(self._sequence * self.capacity + lengths)

    def advance(self) -> None:
        self._counters += 1

    def take_over(self, smaller: "KeyValueCache") -> None:
        self.values[:, :, :, : smaller.capacity] = smaller.values
        self.expect_token(smaller.lengths - 1)

    def read(self, source: Any, mask: Tensor | None) -> Tensor:
        """Takes what `prefill` left, or a cache of transformers, and gives the lengths.

        The layers of the latter may hold only windows.
        """
        total = length_of(source)
        if not self._kernels:
            self.values.zero_()  # a NaN of an earlier call would pass through PyTorch's mask
        lengths = self._sequence.new_full((self.sequences,), total)
        if isinstance(source, Tensor):
            self.values[:, :, :, :total] = source
            self.expect_token(lengths)
            return lengths
        if mask is not None:
            lengths = mask.sum(1)
            # Padding goes to the last place, which is written again before it is read.
            places = torch.where(mask, mask.cumsum(1) - 1, self.capacity - 1)
        for own, theirs in zip(self.values, source.layers, strict=False):
            for to, given in zip(own, (theirs.keys, theirs.values), strict=True):
                first = total - given.shape[2]
                if mask is None:
                    to[:, first:total] = given.transpose(1, 2)
                else:
                    to[self._sequence[:, None], places[:, first:]] = given.transpose(1, 2)
        self.expect_token(lengths)
        return lengths

    def append_to(self, target: Any, lengths: Tensor, count: int) -> None:
        """So many tokens of each sequence, from its length on."""
        places = lengths[:, None] + torch.arange(count, device=lengths.device)
        for parts, own in zip(self.layers, self.values, strict=True):
            keys, values = own[:, self._sequence[:, None], places].transpose(2, 3)
            target.update(keys, values, parts.attention.layer_idx)

    def attend(self, index: int, qkv: Tensor) -> Tensor:
        """For the newest tokens, whose Q starts each row of `qkv`."""
        parts = self.layers[index]
        if not self._kernels:
            return self._attend_in_pytorch(index, qkv)
        kernel, rows = self._kernels[parts.heads, parts.window], self.rows[index]
        o = qkv.new_empty((self.sequences, parts.heads * parts.head_size))
        size = kernel.workspace_for(self.sequences, 1, self.capacity)
        stream, workspace, _held = _context(qkv, size)
        kernel.launch(
            stream, workspace, size, self.sequences, 1, self.capacity, self.lengths.data_ptr(),
            qkv.data_ptr(), qkv.shape[1], rows.data_ptr(), rows.data_ptr() + rows.nbytes // 2,
            o.data_ptr(), parts.attention.scaling, self._pages.data_ptr(),
            self.capacity // _PAGE, len(self._pages), True,
        )  # fmt: skip
        return o

    def _attend_in_pytorch(self, index: int, qkv: Tensor) -> Tensor:
        """The heads that share their keys are the queries of one."""
        parts = self.layers[index]
        q = qkv[:, : parts.heads * parts.head_size].unflatten(
            1, (parts.key_heads, -1, parts.head_size)
        )
        behind = self.lengths[:, None] - torch.arange(self.capacity, device=qkv.device)
        seen = (behind > 0) & (behind <= (parts.window or self.capacity))
        keys, values = self.values[index].transpose(2, 3)
        o = scaled_dot_product_attention(
            q, keys, values, seen[:, None, None], scale=parts.attention.scaling
        )
        return o.reshape(self.sequences, -1).contiguous()
