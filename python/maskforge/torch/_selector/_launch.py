"""A selection by the runtime's kernels, which read Q and K once and sort nothing."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ... import patterns
from ..._layers import Request
from .._attention_fields import GRANULE, LONGEST
from .._attention_launch import _address, _readable, strided
from .._attention_mask import power_of_two
from .._attention_pass import strided_operands
from .._operands import _context, request_for
from ._forms import is_only_noted, kernel_for
from ._rule import Rule, Tokens

_MOST_COLUMNS = 1 << 16
_LARGEST_HEAD = 256
_MOST_SEQUENCES = 65535
_MOST_HEADS = 4096
_FEWEST_BLOCKS = 16  # that kernels are chosen for
_F32 = torch.finfo(torch.float32)

_SIZES = "sequences queries keys"
_OPERANDS = (
    f"{_SIZES} {strided_operands('q k')} query_starts query_lengths key_starts key_lengths scale "
    "count share local first text_start counts indices list_rows list_pitch"
)


class _Form(NamedTuple):
    device: torch.device
    dtype: torch.dtype
    shape: tuple[int, int]
    block: tuple[int, int]
    heads: int
    key_heads: int
    head_size: int
    causal: bool
    window: int
    align_last: bool

    def passes(self, trains: bool) -> list[str]:
        return ["forward"]

    def request(self, product: str, **more: Any) -> Request:
        own: dict[str, Any] = dict(zip(self._fields[4:], self[4:], strict=True))
        own |= {"op": "selection", "product": product, "batches": [1], "tf32": False}
        mask = patterns.uniform(self.shape, self.block, 0)
        return request_for([mask], self.device, self.dtype, **own | more)

    def names(self, product: str) -> tuple[str, str]:
        return _OPERANDS, _SIZES


def _room(tokens: Tokens) -> int:
    """It is rounded as for attention over lists, so that tuning covers the same lengths."""
    return max(power_of_two(tokens.blocks), _FEWEST_BLOCKS) * tokens.side


def suits_gpu(q: Tokens, k: Tokens, rule: Rule) -> bool:
    """Whether the operands are such as attention takes there."""
    x = q.values
    sequences, heads, _, size = x.shape
    return (
        x.is_cuda
        and x.dtype == k.values.dtype
        and x.dtype in (torch.float16, torch.bfloat16)
        and size % GRANULE == 0
        and size <= _LARGEST_HEAD
        and sequences <= _MOST_SEQUENCES
        and heads <= _MOST_HEADS
        and max(_room(q), _room(k)) <= LONGEST
        and _room(k) <= _MOST_COLUMNS * k.side
        and _F32.tiny <= rule.scale <= _F32.max
    )


def select(q: Tokens, k: Tokens, rule: Rule) -> tuple[Tensor, Tensor] | None:
    """The counts and the indices, or nothing while `tune` watches."""
    queries, keys = _readable(q.values), _readable(k.values)
    sequences, heads, _, size = queries.shape
    form = _Form(
        queries.device, queries.dtype, (_room(q), _room(k)), (q.side, k.side), heads, keys.shape[1],
        size, rule.causal, rule.window, rule.align_last,
    )  # fmt: skip
    if is_only_noted(form):
        return None
    kernel = kernel_for("forward", form)
    counts = queries.new_empty((sequences, heads, q.blocks), dtype=torch.int32)
    indices = counts.new_empty((*counts.shape, rule.pitch))
    sizes = sequences, queries.shape[2], keys.shape[2]
    workspace_bytes = kernel.workspace_for(*sizes)
    stream, workspace, _held = _context(queries, workspace_bytes)
    kernel.launch(
        stream, workspace, workspace_bytes, *sizes, *strided(queries), *strided(keys),
        *map(_address, (q.starts, q.lengths, k.starts, k.lengths)), rule.scale,
        rule.blocks, rule.share, rule.local, rule.first, rule.text_start,
        counts.data_ptr(), indices.data_ptr(), q.blocks, rule.pitch,
    )  # fmt: skip
    return counts, indices
