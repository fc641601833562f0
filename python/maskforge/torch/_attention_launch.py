"""Attention's passes on tensors that have been checked."""

import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from .._attention import GRADIENT_OPERANDS, OPERANDS, AttentionPass
from .._errors import InputError
from .._native import raise_status
from . import _attention_mask
from ._attention_mask import AttentionMask
from ._block_lists import transposed
from ._operands import _context

_GPU_ALIGNMENT = 16
_NO_LISTS = (0, 0, 0, 0)


class Call(NamedTuple):
    """All of a call but Q, K and V, in types that an operation's arguments can have."""

    query_lengths: Tensor | None  # or offsets, if sequences are packed
    key_lengths: Tensor | None
    counts: Tensor | None  # (sequences or 1, masks, block rows)
    indices: Tensor | None
    page_table: Tensor | None
    masks: Sequence[int]  # the number of an AttentionMask, or those of Masks, or none
    block: Sequence[int]  # of the lists
    density: float
    longest: Sequence[int]  # queries and keys of a packed sequence; or none, for the mask's
    causal: bool
    window: int
    sinks: int
    align_last: bool
    scale: float


CALL_TENSORS = 5
CALL_SCHEMA = (
    "Tensor? query_lengths, Tensor? key_lengths, Tensor? counts, Tensor? indices, "
    "Tensor? page_table, SymInt[] masks, SymInt[] block, float density, SymInt[] longest, "
    "bool causal, SymInt window, SymInt sinks, bool align_last, float scale"
)


class _Watch(threading.local):
    """While `calls` is a list, calls are only noted in it, for tuning."""

    calls: list[tuple[AttentionMask, Tensor, tuple[Any, ...], int]] | None = None


watch = _Watch()
# Nothing tells when a graph has ended, so the kernels that one has captured stay.
_in_graphs: set[AttentionPass] = set()


def empty_rows(like: Tensor) -> Tensor:
    """Dense, with heads and tokens in the same order. Packed tokens of no sequence are zeros."""
    if like.dim() == 3:
        return like.new_zeros(like.shape)
    shape = _, heads, tokens, size = like.shape
    if like.stride(1) < like.stride(2):
        return like.new_empty_strided(shape, (tokens * heads * size, size, heads * size, 1))
    return like.new_empty(shape)


def empty_lse(q: Tensor) -> Tensor:
    dtype = torch.float64 if q.dtype is torch.float64 else torch.float32
    if q.dim() == 3:
        return q.new_full((q.shape[1], q.shape[0]), -torch.inf, dtype=dtype)
    return q.new_empty(q.shape[:3], dtype=dtype)


def _fields(tensor: Tensor, paged: bool = False) -> tuple[int, ...]:
    """A maskforge_attention_tensor."""
    strides = tensor.stride()
    if len(strides) == 3:
        return tensor.data_ptr(), 0, strides[1], strides[0]
    if paged:
        return tensor.data_ptr(), strides[0], strides[2], strides[1]
    return tensor.data_ptr(), strides[0], strides[1], strides[2]


def _readable(tensor: Tensor) -> Tensor:
    """The tensor, or a copy if the kernels cannot take it."""
    *strides, step = tensor.stride()
    bits = strides[0] | strides[1] | strides[-1]
    size = tensor.itemsize
    alignment = _GPU_ALIGNMENT if tensor.is_cuda else size
    # To the C API, strides that are all 0 mean a contiguous tensor.
    if step == 1 and bits and not (bits * size | tensor.data_ptr()) % alignment:
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def _address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def _lists(counts: Tensor | None, indices: Tensor | None) -> tuple[int, ...]:
    """A maskforge_block_lists."""
    if counts is None or indices is None:
        return _NO_LISTS
    return counts.data_ptr(), indices.data_ptr(), indices.shape[3], counts.shape[0] > 1


def _resolve(q: Tensor, k: Tensor, call: Call) -> tuple[AttentionMask, tuple[Any, ...], Any]:
    """The mask, the kernel's form, and the sizes among its operands."""
    table, counts = call.page_table, call.counts
    most_queries = page_size = query_tokens = key_tokens = 0
    if packed := q.dim() == 3:
        assert call.query_lengths is not None
        (query_tokens, heads, size), (key_tokens, key_heads, _) = q.shape, k.shape
        sequences = call.query_lengths.shape[0] - 1
        tokens = query_tokens, key_tokens
        queries, keys = map(min, tokens, call.longest or tokens)
    else:
        (sequences, heads, queries, size), (_, key_heads, keys, _) = q.shape, k.shape
    if table is not None:
        most_queries, page_size, key_heads = max(queries, 1), key_heads, keys
        keys = table.shape[1] * page_size

    if call.masks:
        mask = _attention_mask.of_numbers(tuple(call.masks))
        if call.align_last and table is None and mask._is_square and queries < keys:
            raise InputError(
                "align='last' moves the edges, but the first query still takes the mask's first "
                f"row. Pass the rows of these {queries} queries, or use paged_attention"
            )
    elif counts is None:
        mask = _attention_mask.full(queries, keys, table is not None)
    else:
        assert call.indices is not None
        served = counts.shape[2] * call.block[0]
        if queries > served and (call.longest or not packed):
            raise InputError(f"the lists serve up to {served} queries, but there are {queries}")
        mask = _attention_mask.for_lists(call.indices.shape[1:], keys, call.block, call.density)
    if table is not None:
        keys = min(keys, mask._masks[0].shape[1])
    elif packed and not call.longest:
        queries, keys = map(min, (queries, keys), mask._masks[0].shape)
    edges = call.causal, call.window, call.sinks, call.align_last
    form = (heads, key_heads, size, *edges, most_queries, page_size)
    return mask, form, (sequences, queries, keys, packed, query_tokens, key_tokens)


def _with_rows_of(mask: AttentionMask, call: Call) -> Call:
    """Lists are filled up with empty rows to the shape that their kernels are for."""
    if call.counts is None or call.indices is None:
        return call
    if not (more := mask._masks[0].grid[0] - call.counts.shape[2]):
        return call
    counts, indices = pad(call.counts, (0, more)), pad(call.indices, (0, 0, 0, more))
    return call._replace(counts=counts, indices=indices)


def _launch(
    kernel: AttentionPass,
    sizes: tuple[int, ...],
    tensors: tuple[Tensor, Tensor, Tensor, Tensor],
    lse: Tensor | None,
    call: Call,
    gradients: tuple[int, ...] = (),
) -> None:
    q, k, v, o = tensors
    q, k, v, table = _readable(q), _readable(k), _readable(v), call.page_table
    paged = table is not None
    pages = (0, 0, 0) if table is None else (table.data_ptr(), table.shape[1], k.shape[0])
    workspace_bytes = kernel.workspace_bytes(sizes)
    stream, workspace, _held = _context(q, workspace_bytes)
    if q.is_cuda and torch.cuda.is_current_stream_capturing():
        _in_graphs.add(kernel)
    layout = GRADIENT_OPERANDS if gradients else OPERANDS
    operands = layout.pack(
        layout.size, stream, workspace, workspace_bytes, *sizes,
        _address(call.query_lengths), _address(call.key_lengths),
        *_fields(q), *_fields(k, paged), *_fields(v, paged), *_fields(o), _address(lse),
        call.scale, *_lists(call.counts, call.indices), *pages, *gradients,
    )  # fmt: skip
    if status := kernel.launch(kernel.handle, operands):
        raise_status(status)


def forward(q: Tensor, k: Tensor, v: Tensor, call: Call, lse: Tensor | None) -> Tensor:
    """Decodes if there is a page table. Fills `lse`, if that is given."""
    mask, form, sizes = _resolve(q, k, call)
    o = empty_rows(q)
    if watch.calls is not None:
        watch.calls.append((mask, q.new_empty(0), form, sizes[0]))
        if lse is not None:
            lse.zero_()
        return o.zero_()
    kernel = mask._pass("forward" if call.page_table is None else "decode", q, form)
    _launch(kernel, sizes, (q, k, v, o), lse, _with_rows_of(mask, call))
    return o


def backward(
    d_o: Tensor, d_lse: Tensor | None, q: Tensor, k: Tensor, v: Tensor, o: Tensor, lse: Tensor,
    call: Call,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    mask, form, sizes = _resolve(q, k, call)
    call = _with_rows_of(mask, call)
    dq, dk, dv = empty_rows(q), empty_rows(k), empty_rows(v)
    d_o, d_lse = _readable(d_o), None if d_lse is None else d_lse.contiguous()
    turned = (0, 0, 0)
    if call.counts is not None and call.indices is not None:
        starts, rows = transposed(call.counts, call.indices, mask._masks[0].grid[1])
        turned = starts.data_ptr(), rows.data_ptr(), len(rows)
    gradients = (
        *_fields(d_o), *_fields(dq), *_fields(dk), *_fields(dv), _address(d_lse), *turned,
    )  # fmt: skip
    kernel = mask._pass("backward", q, form)
    _launch(kernel, sizes, (q, k, v, _readable(o)), lse.contiguous(), call, gradients)
    return dq, dk, dv
