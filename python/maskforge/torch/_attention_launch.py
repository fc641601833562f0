"""Attention's passes on tensors that have been checked."""

import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from .._errors import Error, InputError
from .._layers import Layer
from . import _attention_mask
from ._attention_mask import AttentionMask
from ._attention_pass import Form
from ._block_lists import transposed
from ._mods import MAX_TENSORS, SINK, operand_words
from ._operands import _context
from ._tracking import _graphs

_GPU_ALIGNMENT = 16
_MAX_DECODE_QUERIES = 16
_NO_LISTS = (0, 0, 0, 0)
_MISALIGNED = (
    "align='last' moves the edges, but the first query still takes the first row of the square "
    "mask. Pass the rows of the queries, or use paged_attention"
)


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
    columns: int = 0  # of the lists, if they say
    contents: str = ""  # of the masks, in a program that may be saved
    query_starts: Tensor | None = None
    key_starts: Tensor | None = None
    full_counts: Tensor | None = None  # of more blocks, which the mod's mask spares
    full_indices: Tensor | None = None
    mod: str = ""
    numbers: Sequence[float] = ()  # the mod's, and so are the tensors
    t0: Tensor | None = None
    t1: Tensor | None = None
    t2: Tensor | None = None
    t3: Tensor | None = None
    t4: Tensor | None = None
    t5: Tensor | None = None
    t6: Tensor | None = None
    t7: Tensor | None = None

    def tensors(self) -> Sequence[Any]:
        """The first ones, with all that are there. The mod's come last."""
        if self.mod or self.query_starts is not None or self.key_starts is not None:
            return [self[i] for i in _TENSOR_FIELDS]
        return self[:5]

    def learned_sinks(self) -> int | None:
        """The field with the sinks' logits, if they need a gradient."""
        if not self.mod.endswith(SINK):
            return None
        field = max(i for i in _TENSOR_FIELDS if self[i] is not None)
        return field if self[field].requires_grad else None  # type: ignore[union-attr]

    def with_tensors(self, tensors: Sequence[Any]) -> "Call":
        fields = [*self]
        for i, tensor in zip(_TENSOR_FIELDS, tensors, strict=False):
            fields[i] = tensor
        return Call._make(fields)


CALL_SCHEMA = (
    "Tensor? query_lengths, Tensor? key_lengths, Tensor? counts, Tensor? indices, "
    "Tensor? page_table, SymInt[] masks, SymInt[] block, float density, SymInt[] longest, "
    "bool causal, SymInt window, SymInt sinks, bool align_last, float scale, "
    "SymInt columns=0, str contents='', Tensor? query_starts=None, Tensor? key_starts=None, "
    "Tensor? full_counts=None, Tensor? full_indices=None, str mod='', float[] numbers=[], "
    + ", ".join(f"Tensor? t{i}=None" for i in range(MAX_TENSORS))
)
_TENSOR_FIELDS = [i for i, each in enumerate(CALL_SCHEMA.split(", ")) if "Tensor" in each]
INTEGER_TENSORS = len(_TENSOR_FIELDS) - MAX_TENSORS


Noted = tuple[AttentionMask, Tensor, Form, int]  # with a tensor like Q, and the sequences


class _Watch(threading.local):
    """While `calls` is a list, calls are only noted in it, for tuning."""

    calls: list[Noted] | None = None


watch = _Watch()


def empty_rows(like: Tensor, size: int | None = None) -> Tensor:
    """Dense, with heads and tokens in the same order, and perhaps another head size."""
    shape: Sequence[int] = like.shape
    if size is not None and size != shape[-1]:
        shape = *shape[:-1], size
    if len(shape) == 3:
        return like.new_empty(shape)
    _, heads, tokens, size = shape
    if like.stride(1) < like.stride(2):
        return like.new_empty_strided(shape, (tokens * heads * size, size, heads * size, 1))
    return like.new_empty(shape)


def empty_lse(q: Tensor) -> Tensor:
    dtype = torch.float64 if q.dtype is torch.float64 else torch.float32
    if q.dim() == 3:
        return q.new_empty((q.shape[1], q.shape[0]), dtype=dtype)
    return q.new_empty(q.shape[:3], dtype=dtype)


def strided(tensor: Tensor, paged: bool = False) -> tuple[int, ...]:
    """Its address, and the strides of sequences, heads and tokens."""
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
    if step == 1 and not (bits * size | tensor.data_ptr()) % alignment and not tensor.is_neg():
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def _address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def _lists(counts: Tensor | None, indices: Tensor | None) -> tuple[int, ...]:
    if counts is None or indices is None:
        return _NO_LISTS
    return counts.data_ptr(), indices.data_ptr(), indices.shape[3], counts.shape[0] > 1


def _resolve(
    q: Tensor, k: Tensor, call: Call, value_size: int = 0
) -> tuple[AttentionMask, tuple[Any, ...], Any]:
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
        if queries > _MAX_DECODE_QUERIES:
            raise InputError(
                f"paged_attention takes up to {_MAX_DECODE_QUERIES} queries for each sequence, not "
                f"{queries}; use attention for a prompt"
            )
        most_queries, page_size, key_heads = max(queries, 1), key_heads, keys
        keys = table.shape[1] * page_size

    if call.masks:
        mask = _attention_mask.of_numbers(tuple(call.masks), call.contents)
        if call.align_last and mask._is_square and queries < keys:
            raise InputError(_MISALIGNED)
        limits = mask._masks[0].shape
    elif counts is None:
        window = 0 if call.align_last else call.window
        mask = _attention_mask.full(queries, keys, table is not None, window, call.sinks)
        limits = queries, keys
    else:
        assert call.indices is not None
        limits = counts.shape[2] * call.block[0], call.columns * call.block[1] or keys
        is_known = table is None and (call.longest or not packed)
        if is_known and (queries > limits[0] or keys > limits[1]):
            raise InputError(
                f"the lists serve up to {limits[0]} queries and {limits[1]} keys, but there are "
                f"{queries} and {keys}"
            )
        most_keys = min(keys, limits[1])
        mask = _attention_mask.for_lists(
            call.indices.shape[1:], most_keys, call.block, call.density
        )
    # The kernels take a sequence that is longer than these for a fault.
    if table is not None:
        keys = min(keys, limits[1])
    elif packed and not call.longest:
        queries, keys = map(min, (queries, keys), limits)
    edges = call.causal, call.window, call.sinks, call.align_last
    starts = call.query_starts is not None or call.key_starts is not None
    has_full = call.full_counts is not None
    form = (
        heads,
        key_heads,
        size,
        *edges,
        most_queries,
        page_size,
        starts,
        has_full,
        call.mod,
        value_size,
    )
    return mask, form, (sequences, queries, keys, packed, query_tokens, key_tokens)


def _with_rows_of(mask: AttentionMask, call: Call) -> Call:
    """Lists are filled up with empty rows to the shape that their kernels are for."""
    if call.counts is None or call.indices is None:
        return call
    if not (more := mask._masks[0].grid[0] - call.counts.shape[2]):
        return call
    counts, indices = pad(call.counts, (0, more)), pad(call.indices, (0, 0, 0, more))
    if call.full_counts is not None and call.full_indices is not None:
        call = call._replace(
            full_counts=pad(call.full_counts, (0, more)),
            full_indices=pad(call.full_indices, (0, 0, 0, more)),
        )
    return call._replace(counts=counts, indices=indices)


def spoil_if(is_wrong: Tensor, error: Exception, *outputs: Tensor | None) -> None:
    """Raises on the CPU. On a GPU, which must not be waited for, the outputs become NaN."""
    if is_wrong.is_cpu:
        if is_wrong.any():
            raise error
        return
    for each in outputs:
        if each is not None:
            each.masked_fill_(is_wrong.any(), torch.nan)


def _lengths(given: Tensor | None, sizes: tuple[int, ...], side: int, starts: Any = None) -> Any:
    """Of the queries or the keys."""
    if given is None:
        return sizes[1 + side] if starts is None else sizes[1 + side] - starts
    return given.diff() if sizes[3] else given


def check_host_starts(name: str, starts: Tensor | None, lengths: Tensor | None, most: int) -> None:
    if starts is None or not starts.is_cpu:
        return
    ends = starts.long() + lengths if lengths is not None and lengths.is_cpu else starts
    if bool(((starts < 0) | (ends > most)).any()):
        raise InputError(f"with these {name}, a sequence leaves the operands' {most} tokens")


def check_host_lengths(q: Tensor, k: Tensor, call: Call, *given: Tensor | None) -> None:
    """For a GPU, which could only answer with NaN: those of `given` that came from the host."""
    if any(each is not None and each.is_cpu for each in given):
        sizes = _resolve(q, k, call)[2]
        for side, each in enumerate(given):
            if each is None or not each.is_cpu or not sizes[0]:
                continue
            for length in map(int, _lengths(each.long(), sizes, side).aminmax()):
                if not 0 <= length <= sizes[1 + side]:
                    raise InputError(
                        f"a sequence has {length} {('queries', 'keys')[side]}, but the mask and "
                        f"the operands allow from 0 to {sizes[1 + side]}; make them for the "
                        "longest sequence"
                    )


def _launch(
    mask: AttentionMask,
    kernel: Layer,
    sizes: tuple[int, ...],
    tensors: tuple[Tensor, Tensor, Tensor, Tensor],
    lse: Tensor | None,
    call: Call,
    gradients: tuple[int, ...] = (),
    full_by_column: tuple[int, ...] = (),
) -> None:
    q, k, v, o = tensors
    q, k, v, table = _readable(q), _readable(k), _readable(v), call.page_table
    paged = table is not None
    pages = (0, 0, 0) if table is None else (table.data_ptr(), table.shape[1], k.shape[0])
    workspace_bytes = kernel.workspace_for(*sizes)
    stream, workspace, _held = _context(q, workspace_bytes)
    more: tuple[int, ...] = ()
    if call.query_starts is not None or call.key_starts is not None:
        more = _address(call.query_starts), _address(call.key_starts)
    if call.full_counts is not None:
        more += *_lists(call.full_counts, call.full_indices)[:3], *full_by_column
    if call.mod:
        captured = [each if each is None else each.resolve_neg() for each in call[-MAX_TENSORS:]]  # type: ignore[union-attr]
        more += (*operand_words(call.mod, call.numbers, captured),)
    mask._check()
    if _graphs.captures:
        _graphs.before_replay(mask, mask._check)
    kernel.launch(
        stream, workspace, workspace_bytes, *sizes,
        _address(call.query_lengths), _address(call.key_lengths),
        *strided(q), *strided(k, paged), *strided(v, paged), *strided(o), _address(lse),
        call.scale, *_lists(call.counts, call.indices), *pages, *gradients, *more,
    )  # fmt: skip


def forward(q: Tensor, k: Tensor, v: Tensor, call: Call, lse: Tensor | None) -> Tensor:
    """Decodes if there is a page table. Fills `lse`, if that is given."""
    value_size = v.shape[-1]
    mask, form, sizes = _resolve(q, k, call, value_size)
    o = empty_rows(q, value_size)
    if watch.calls is not None:
        watch.calls.append((mask, q.new_empty(0), Form(*form), sizes[0]))
    if watch.calls is not None or sizes[0] == 0:
        if lse is not None:
            lse.fill_(0 if sizes[0] else -torch.inf)
        return o.zero_()
    kernel = mask._pass("forward" if call.page_table is None else "decode", q, form)
    _launch(mask, kernel, sizes, (q, k, v, o), lse, _with_rows_of(mask, call))
    are_alike = call.query_lengths is call.key_lengths and call.query_starts is call.key_starts
    if call.align_last and call.masks and mask._is_square and not are_alike:
        queries = _lengths(call.query_lengths, sizes, 0, call.query_starts)
        is_misaligned = queries < _lengths(call.key_lengths, sizes, 1, call.key_starts)
        spoil_if(is_misaligned, InputError(_MISALIGNED), o, lse)
    return o


def backward(
    d_o: Tensor, d_lse: Tensor | None, q: Tensor, k: Tensor, v: Tensor, o: Tensor, lse: Tensor,
    call: Call,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    if call.page_table is not None:
        raise Error("paged_attention has no gradients; use attention, or detach its output")
    mask, form, sizes = _resolve(q, k, call, v.shape[-1])
    call = _with_rows_of(mask, call)
    dq, dk, dv = empty_rows(q), empty_rows(k), empty_rows(v)
    if sizes[0] == 0:
        return dq.zero_(), dk.zero_(), dv.zero_()
    d_o, d_lse = _readable(d_o), None if d_lse is None else d_lse.resolve_neg().contiguous()
    by_column = (0, 0, 0)
    if call.counts is not None and call.indices is not None:
        starts, rows = transposed(call.counts, call.indices, mask._masks[0].grid[1])
        by_column = starts.data_ptr(), rows.data_ptr(), len(rows)
    full_by_column: tuple[int, ...] = ()
    if call.full_counts is not None and call.full_indices is not None:
        full = transposed(call.full_counts, call.full_indices, mask._masks[0].grid[1])
        full_by_column = full[0].data_ptr(), full[1].data_ptr(), len(full[1])
    gradients = (
        *strided(d_o), *strided(dq), *strided(dk), *strided(dv), _address(d_lse), *by_column,
    )  # fmt: skip
    kernel = mask._pass("backward", q, form)
    tensors = q, k, v, _readable(o)
    _launch(mask, kernel, sizes, tensors, lse.contiguous(), call, gradients, full_by_column)
    return dq, dk, dv
