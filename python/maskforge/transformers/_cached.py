"""Attention for queries that follow a past, over the caches of transformers."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from .._mask import Mask
from ..torch import BlockLists, attention, paged_attention
from ._layout import Layout, Spans

_PAGE = 16
_MOST_DECODED = 16


class Pattern:
    """A layer's square masks, and their rows as lists on each device."""

    def __init__(self, masks: Sequence[Mask]) -> None:
        self.masks, self.length, self.block = [*masks], masks[0].shape[0], masks[0].block
        self._lists: dict[torch.device, tuple[Tensor, Tensor]] = {}

    def lists(self, device: torch.device) -> tuple[Tensor, Tensor]:
        if device not in self._lists:
            self._make_lists(device)
        return self._lists[device]

    @torch.compiler.disable
    @torch.inference_mode(False)
    def _make_lists(self, device: torch.device) -> None:
        counts = torch.stack([torch.tensor(mask.row_start).diff() for mask in self.masks]).int()
        is_listed = torch.arange(max(int(counts.max()), 1)) < counts[..., None]
        indices = torch.full(is_listed.shape, -1, dtype=torch.int32)
        indices[is_listed] = torch.cat([torch.tensor(mask.columns) for mask in self.masks]).int()
        self._lists[device] = counts.to(device), indices.to(device)


def can_decode(q: Tensor, k: Tensor, v: Tensor, layout: Layout, pattern: Pattern | None) -> bool:
    """A compiler must not see the overlapping pages, nor `layout.end`, which changes each step."""
    return (
        not torch.compiler.is_compiling()
        and layout.is_step
        and q.shape[2] <= _MOST_DECODED
        and not (pattern and layout.has_dropped)
        and q.dtype is k.dtype is v.dtype
        and not (torch.is_grad_enabled() and any(each.requires_grad for each in (q, k, v)))
    )


def decode(
    q: Tensor, k: Tensor, v: Tensor, layout: Layout, spans: Spans, masks: Any, **call: Any
) -> Any:
    """A page starts at every token of the cache, so that a sequence may start anywhere."""
    if layout.end + _PAGE - 1 > k.shape[2]:  # the last page would reach past the cache
        k, v = (pad(each, (0, 0, 0, _PAGE)) for each in (k, v))
    sequences, heads, tokens, _ = k.shape
    rows, pages = heads * tokens, ((sequences - 1) * heads + 1) * tokens - _PAGE + 1
    k, v = (
        each.contiguous().as_strided((pages, _PAGE, heads, size), (size, size, tokens * size, 1))
        for each, size in ((k, k.shape[3]), (v, v.shape[3]))
    )
    if (rows, q.device) not in layout.tables:
        firsts = torch.arange(sequences, device=q.device) * rows + spans.key_starts
        table = firsts[:, None] + torch.arange(0, layout.end, _PAGE, device=q.device)
        layout.tables[rows, q.device] = table.clamp(max=pages - 1).int()
    table = layout.tables[rows, q.device]
    return paged_attention(q, k, v, table, spans.key_lengths, masks, window=layout.window, **call)


def continue_pattern(
    q: Tensor, k: Tensor, v: Tensor, layout: Layout, spans: Spans, pattern: Pattern, **call: Any
) -> Any:
    """Each query takes the pattern's row for its position.

    Blocks count from a sequence's start. So its queries are filled up in front to the start of a
    block, and so are its keys if the cache has dropped some, which the window then hides.
    """
    (height, width), (counts, indices) = pattern.block, pattern.lists(q.device)
    total = spans.dropped + spans.key_lengths
    position = total - spans.query_lengths
    rows = torch.arange(-(-(q.shape[2] + height) // height), device=q.device)
    rows = (position[:, None] // height + rows).clamp(max=counts.shape[1] - 1)
    counts, indices = counts[:, rows].transpose(0, 1), indices[:, rows].transpose(0, 1)
    # In a compiled call no one has checked the length. This count is a fault to the kernels.
    counts = counts.masked_fill((total > pattern.length)[:, None, None], indices.shape[3] + 1)
    call["query_starts"] = spans.query_starts + height - position % height
    call["query_lengths"] = spans.query_lengths + position % height
    if layout.has_dropped:
        k, v = (pad(each, (0, 0, width, 0)) for each in (k, v))
        indices = indices - (spans.dropped // width)[:, None, None, None]
        call["key_starts"] = spans.key_starts + width - spans.dropped % width
        call["key_lengths"] = spans.key_lengths + spans.dropped % width
    lists = BlockLists(counts, indices, pattern.block)
    return attention(pad(q, (0, 0, height, 0)), k, v, lists, enable_gqa=True, **call)[:, :, height:]
