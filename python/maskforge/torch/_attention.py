"""Block-sparse attention. docs/attention.md is the manual."""

import math
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple, NoReturn

import torch
from torch import Tensor

from .._errors import InputError
from .._mask import Mask
from .._token_masks import REMEDY, check_layout_is_no_token_mask
from . import _mods
from ._attention_launch import Call, check_host_lengths, check_host_starts
from ._attention_mask import AttentionMask, checked_masks, for_shape, is_block_mask, of_block_mask
from ._attention_ops import attend
from ._block_lists import BlockLists, checked_layout
from ._mod_tracer import TracedMod
from ._operands import _describe
from ._tracking import _graphs

_GRANULE = 16
_LONGEST = 2**26
_TOKEN_BLOCK = 128
_MOST_UNLISTED = 2**20  # entries of a boolean mask, from which on it pays to find its blocks

Mod = Callable[..., Any] | TracedMod


def _refuse_operands(q: Tensor, k: Tensor, v: Tensor, need: str) -> NoReturn:
    raise InputError(
        f"the query is {_describe(q)}, the key {_describe(k)} and the value {_describe(v)}, "
        f"but {need}"
    )


def _check_operands(q: Tensor, k: Tensor, v: Tensor) -> None:
    if not (q.dtype is k.dtype is v.dtype and q.device == k.device == v.device):
        _refuse_operands(q, k, v, "they need one type and device")
    if q.dim() != k.dim() or q.dim() < 2 or q.shape[-1] != k.shape[-1]:
        _refuse_operands(q, k, v, "the key needs the query's rank and head size")
    if k.shape != v.shape and (k.shape[:-1] != v.shape[:-1] or v.shape[-1] == 0):
        _refuse_operands(q, k, v, "key and value need one shape, but for their head sizes")


def _autocast_type(q: Tensor) -> torch.dtype | None:
    kind = "cuda" if q.is_cuda else "cpu"
    if torch.is_autocast_enabled(kind) and q.dtype is not torch.float64:
        return torch.get_autocast_dtype(kind)
    return None


def _autocast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    is_eligible = tensor.is_floating_point() and tensor.dtype is not torch.float64
    return tensor.to(dtype) if is_eligible else tensor


def _integers(name: str, given: Tensor, shape: Sequence[int], like: Tensor) -> Tensor:
    if (
        not isinstance(given, Tensor)
        or given.is_floating_point()
        or given.is_complex()
        or given.shape != tuple(shape)
    ):
        found = _describe(given) if isinstance(given, Tensor) else type(given).__name__
        raise InputError(f"{name} is {found}, but must be a tensor {tuple(shape)} of integers")
    if given.dtype is not torch.int32 or given.device != like.device:
        if given.dtype is torch.int64 and given.is_cpu:
            given = given.clamp(-(2**31), 2**31 - 1)
        given = given.to(like.device, torch.int32)
    return given.resolve_neg().contiguous()


def _lengths(name: str, given: Tensor | None, count: int, like: Tensor) -> Tensor | None:
    return None if given is None else _integers(name, given, (count,), like)


def _count(name: str, given: int | None, least: int) -> int:
    if given is not None and (isinstance(given, (float, bool)) or given < least):
        raise InputError(f"{name} is {given!r}, but must be a whole number from {least} up")
    return 0 if given is None else min(given, _LONGEST)


def _longest(given: int | tuple[int, int] | None, keys_differ: bool) -> list[int]:
    if given is None:
        return []
    pair = given if isinstance(given, (tuple, list)) else () if keys_differ else (given, given)
    if len(pair) != 2:
        raise InputError(f"max_length is {given!r}, but must here be (queries, keys)")
    return [_count("max_length", each, 1) for each in pair]


def _positive_scale(q: Tensor, scale: float | None) -> tuple[Tensor, float]:
    """The kernels take no other."""
    if scale is None:
        return q, 1 / math.sqrt(max(q.shape[-1], 1))
    if scale == 0:
        return q * 0, 1.0
    return (-q, -float(scale)) if scale < 0 else (q, float(scale))


def _lists_of_layout(layout: Tensor, lengths: tuple[int, int] | None) -> BlockLists:
    rows, cols = checked_layout(layout).shape[-2:]
    if lengths is None or lengths[0] % (rows * _GRANULE) or lengths[1] % (cols * _GRANULE):
        raise InputError(
            f"a layout {tuple(layout.shape)} must cut the queries and the keys into equal blocks "
            f"whose sides are multiples of {_GRANULE}; else give the block, as in "
            f"AttentionMask(layout, block). Its entries cannot be single tokens. {REMEDY}"
        )
    return BlockLists.from_layout(layout, (lengths[0] // rows, lengths[1] // cols))


def _check_made_for(made_for: tuple[int, int, int], lengths: tuple[int, int]) -> None:
    queries, keys, unit = made_for
    if abs((keys - queries) - (lengths[1] - lengths[0])) >= unit or lengths[0] > queries:
        raise InputError(
            f"the BlockMask was made for {queries} queries and {keys} keys, but there are "
            f"{lengths[0]} and {lengths[1]}; make one for these, or use paged_attention"
        )


def _check_meaning(mask: AttentionMask, lengths: tuple[int, int], is_padded: bool) -> None:
    if mask._layout_grid is not None:
        check_layout_is_no_token_mask(mask._layout_grid, *lengths)
    if mask._made_for is not None and is_padded:
        _check_made_for(mask._made_for, lengths)


def _list_tensors(lists: BlockLists, q: Tensor, sequences: int) -> tuple[Tensor, Tensor]:
    shape = (1, 1, *lists.counts.shape)[-3:]
    if not 1 <= lists.counts.dim() <= 3 or shape[0] not in (1, sequences):
        raise InputError(
            f"the counts of blocks are {tuple(lists.counts.shape)}, but must be (block rows) after "
            f"(masks), or after ({sequences} sequences, masks)"
        )
    counts = _integers("counts", lists.counts, lists.counts.shape, q).view(shape)
    pitch = max((1, *lists.indices.shape)[-1], 1)
    indices = _integers("indices", lists.indices, (*lists.counts.shape, pitch), q)
    return counts, indices.view(*shape, pitch)


def _mask_fields(
    mask: Any, q: Tensor, sequences: int, lengths: tuple[int, int], is_padded: bool
) -> tuple[Any, ...]:
    """Call's counts and indices, its masks, block, density and columns, and the mask's own edges.

    `lengths` are the most queries and keys that the operands have room for.
    """
    numbers, edges = [], None
    if isinstance(mask, Mask):
        return None, None, [mask._number], [], 0.0, 0, None
    if isinstance(mask, Tensor):
        mask = _lists_of_layout(mask, lengths if is_padded else None)
    elif mask is not None and not isinstance(mask, (AttentionMask, BlockLists)):
        return None, None, [each._number for each in checked_masks(mask)], [], 0.0, 0, None
    if isinstance(mask, AttentionMask):
        _check_meaning(mask, lengths, is_padded)
        if mask._lists is not None and not torch.compiler.is_compiling():
            _graphs.before_replay(mask, mask._check)  # the graph reads the mask's lists
        numbers, edges, mask = (
            [mask._number],
            mask._edges if any(mask._edges) else None,
            mask._lists,
        )
    if mask is None:
        return None, None, numbers, [], 0.0, 0, edges

    counts, indices = _list_tensors(mask, q, sequences)
    block = list(mask.block) if isinstance(mask.block, (tuple, list)) else [mask.block] * 2
    if len(block) != 2 or min(block) < 1:
        raise InputError(f"the block is {mask.block!r}, but must be (queries, keys)")
    if not 0 <= mask.density <= 1:
        raise InputError(f"the density is {mask.density}, but must be from 0 to 1")
    if not numbers and (counts.shape[2], mask.columns) == lengths and lengths[0] > 1:
        check_layout_is_no_token_mask(lengths, *lengths)
    return counts, indices, numbers, block, float(mask.density), mask.columns, edges


class _Within(NamedTuple):
    """What `attn_mask` does within its blocks."""

    mask: TracedMod | None = None
    full: BlockLists | None = None  # more blocks, which that spares
    bias: TracedMod | None = None
    made_for: tuple[int, int, int] | None = None  # of a BlockMask


def _is_token_mask(mask: Tensor, lengths: tuple[int, int]) -> bool:
    """No layout has an entry for each query, or for each key."""
    rows, cols = (1, 1, *mask.shape)[-2:]
    if mask.dtype is not torch.bool:
        return mask.is_floating_point()
    if rows == cols == 1:  # as a layout of one block it means the same
        return mask.dim() < 2 or lengths[0] % _GRANULE != 0 or lengths[1] % _GRANULE != 0
    return rows == lengths[0] or cols == lengths[1]


def _of_token_mask(mask: Tensor, scores: tuple[int, ...]) -> tuple[BlockLists | None, _Within]:
    """`scores` is the shape that it must broadcast to."""
    shape = (*(1,) * (len(scores) - mask.dim()), *mask.shape)
    if len(shape) != len(scores) or any(
        a != 1 and a != b for a, b in zip(shape, scores, strict=True)
    ):
        raise InputError(f"attn_mask is {_describe(mask)}, but must broadcast to {scores}")
    if mask.numel() == 0:
        return None, _Within()
    last = (1, *shape)[-3:]
    if len(shape) > 4 and math.prod(shape[:-3]) > 1:
        mask = mask.expand(*scores[:-3], *last)
    mask = mask.reshape(-1, *last)
    mod = _mods.of_token_mask(mask)
    if mask.is_floating_point():
        return None, _Within(bias=mod)
    if min(last[1:]) < _TOKEN_BLOCK or last[1] * last[2] < _MOST_UNLISTED:
        return None, _Within(mod)
    side = _TOKEN_BLOCK
    if last[1] % side or last[2] % side:
        mask = torch.nn.functional.pad(mask, (0, -last[2] % side, 0, -last[1] % side))
    blocks = mask.unflatten(3, (-1, side)).unflatten(2, (-1, side))
    some, full = blocks.any(5).any(3), blocks.all(5).all(3)
    partial = BlockLists.from_layout(some & ~full, side)
    return partial, _Within(mod, BlockLists.from_layout(full, side))


def _blocks_and_rest(
    mask: Any, scores: tuple[int, ...] | None, heads: int, moves_queries: bool
) -> tuple[Any, _Within | None]:
    """`scores` is their shape, if the call can take a mask of tokens."""
    if mask is None or isinstance(mask, (Mask, BlockLists)):
        return mask, None
    if is_block_mask(mask):
        mask = of_block_mask(mask, heads, moves_queries)
        if not isinstance(mask, AttentionMask):
            return mask.partial, _Within(mask.mod, mask.full, None, mask.made_for)
    if isinstance(mask, AttentionMask):
        own = mask._with_mod
        return mask, None if own is None else _Within(own.mod, own.full, None, own.made_for)
    if isinstance(mask, Tensor):
        if scores is not None and _is_token_mask(mask, (scores[-2], scores[-1])):
            return _of_token_mask(mask, scores)
        if mask.is_floating_point():
            raise InputError("an additive mask takes no offsets or starts; use a score_mod")
    return mask, None


def _has_any(a: Any, b: Any, c: Any, d: Any, e: Any, f: Any) -> bool:
    return not (a is None and b is None and c is None and d is None and e is None and f is None)


def _uses_query(within: _Within | None) -> bool:
    return within is not None and within.mask is not None and within.mask.uses_query


def _key_blocks(mask: Any, call: Call) -> tuple[int, int]:
    """The keys of a block, and the most that the mask serves."""
    if call.block:
        return call.block[1], call.columns * call.block[1] or _LONGEST
    if mask is None:
        raise InputError("block_lengths needs an attn_mask of blocks")
    masks = mask._masks if isinstance(mask, AttentionMask) else checked_masks(mask)
    return masks[0].block[1], masks[0].shape[1]


def _with_mod(
    call: Call, q: Tensor, sequences: int, within: _Within | None, softcap: float | None,
    score_mod: Mod | None, mask_mod: Mod | None, sink_logits: Tensor | None,
    lengths_mod: TracedMod | None = None,
) -> Call:  # fmt: skip
    own, full, bias, _ = within or _Within()
    score, mask = "score=result;", "mask=and(mask,bool(result));"
    # The mod's mask spares full blocks, which only the one that came with them may do.
    other_mask = mask if full is None else "score=where(result,score,-inf);"
    parts = (
        (None if softcap is None else _mods.of_softcap(softcap), score),
        (None if score_mod is None else _mods.of_function(score_mod, "score_mod"), score),
        (bias, score),
        (own, mask),
        (None if mask_mod is None else _mods.of_function(mask_mod, "mask_mod"), other_mask),
        (lengths_mod, other_mask),
        (None if sink_logits is None else _mods.of_sinks(sink_logits, q.shape[1]), _mods.SINK),
    )
    masks = 1 if call.counts is None else call.counts.shape[1]
    if own is not None and own.uses_head and masks not in (1, q.shape[1]):
        raise InputError(
            f"the BlockMask has {masks} heads, but the h of its mask_mod counts the query's "
            f"{q.shape[1]}; make it for those"
        )
    lists: tuple[Any, ...] = None, None
    if full is not None:
        lists = _list_tensors(full, q, sequences)
        if call.counts is None or lists[0].shape != call.counts.shape:
            raise InputError(
                "a BlockMask needs counts of one shape for its partial and full blocks"
            )
    mod = _mods.joined([(each, use) for each, use in parts if each is not None], q)
    return Call(*call[:18], *lists, *mod)


def _edges(own: Any, causal: bool, window: int | None, sinks: int) -> tuple[bool, int, int]:
    """Those of the call, together with those of the mask."""
    width, first = _count("the window", window, 1), _count("sinks", sinks, 0)
    if own is None:
        return bool(causal), width, first
    if own.window and (width or first) and (own.window, own.sinks) != (width, first):
        raise InputError(f"the mask has a window of {own.window} and {own.sinks} sinks already")
    return bool(causal or own.causal), width or own.window, first or own.sinks


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
    window: int | None = None,
    sinks: int = 0,
    align: Literal["first", "last"] = "first",
    query_lengths: Tensor | None = None,
    key_lengths: Tensor | None = None,
    query_starts: Tensor | None = None,
    key_starts: Tensor | None = None,
    query_offsets: Tensor | None = None,
    key_offsets: Tensor | None = None,
    max_length: int | tuple[int, int] | None = None,
    score_mod: Mod | None = None,
    mask_mod: Mod | None = None,
    softcap: float | None = None,
    sink_logits: Tensor | None = None,
    block_lengths: Tensor | None = None,
    return_lse: bool = False,
) -> Any:
    """`scaled_dot_product_attention` that visits only the stored blocks of a mask.

    A query that sees no key gives zeros and zero gradients. Results are deterministic. A sequence
    that is longer than its mask is refused, or gives NaN if only a GPU knows its length.

    Args:
        query: (..., heads, queries, head size), or packed (tokens, heads, head size).
        key: The same, with the key heads and the keys. So is `value`, whose head size may differ.
        attn_mask: A Mask of at least queries x keys; one for each head or key head; an
            AttentionMask; BlockLists; a BlockMask of FlexAttention; a layout tensor with an entry
            for each block; a boolean or additive mask of tokens; or None for all blocks.
        dropout_p: Must be 0.
        is_causal: A query sees no later key.
        window: A query sees only the keys less than so far from it, and the first `sinks`.
        align: For those two, a sequence's first query stands at its first key, as in PyTorch, or
            its last query at its last key. The mask's rows count from the first query either way.
        query_lengths: Each padded sequence's length; and so is `key_lengths`.
        query_starts: Each padded sequence's first token, from which masks and masking count; and
            so is `key_starts`. By default its length then reaches the end.
        query_offsets: Each packed sequence's first token, and then the end.
        key_offsets: The same for the keys. By default, `query_offsets`.
        max_length: The most tokens of a packed sequence; with `key_offsets`, its most queries and
            keys. By default, all that the mask has.
        score_mod: Changes each score, as in FlexAttention: f(score, b, h, q, k).
        mask_mod: Says which keys of the stored blocks a query sees: f(b, h, q, k).
        softcap: Makes each score softcap * tanh(score / softcap), before all else.
        sink_logits: For each head, the score of one more key, whose value is zero. It is
            differentiable.
        block_lengths: For each block of keys, how many of them count: (block columns), perhaps
            after (sequences).
        return_lse: Also returns the log-sum-exp of each query's scores: (..., heads, queries), or
            packed (heads, tokens). It is differentiable.
    """
    q, k, v = query, key, value
    if dropout_p != 0:
        raise InputError(f"dropout_p is {dropout_p}, but maskforge's attention has no dropout")
    if align not in ("first", "last"):
        raise InputError(f"align is {align!r}, but must be 'first' or 'last'")
    if (dtype := _autocast_type(q)) is not None:
        q, k, v = _autocast(q, dtype), _autocast(k, dtype), _autocast(v, dtype)
    _check_operands(q, k, v)

    shape, given = q.shape, (query_lengths, key_lengths)
    has_starts = query_starts is not None or key_starts is not None
    if query_offsets is not None:
        if q.dim() != 3 or query_lengths is not None or key_lengths is not None or has_starts:
            _refuse_operands(
                q, k, v, "offsets take (tokens, heads, head size), and no lengths or starts"
            )
        count = max(query_offsets.numel(), 1) if isinstance(query_offsets, Tensor) else 1
        sequences, lengths = count - 1, (q.shape[0], k.shape[0])
        given = query_offsets, query_offsets if key_offsets is None else key_offsets
        query_lengths = _lengths("query_offsets", query_offsets, count, q)
        key_lengths = (
            query_lengths if key_offsets is None else _lengths("key_offsets", key_offsets, count, q)
        )
    else:
        if key_offsets is not None or max_length is not None:
            raise InputError("key_offsets and max_length apply only with query_offsets")
        if q.dim() != 4 or k.shape[0] != shape[0]:
            q, k, v = _as_batch(q, k, v)
        sequences, lengths = q.shape[0], (q.shape[2], k.shape[2])
        query_lengths = _lengths("query_lengths", query_lengths, sequences, q)
        key_lengths = _lengths("key_lengths", key_lengths, sequences, q)
    if k.shape[1] != q.shape[1] and k.shape[1] != 1 and not enable_gqa:
        _refuse_operands(q, k, v, "fewer key heads than heads need enable_gqa=True")

    is_padded, within = query_offsets is None, None
    if attn_mask is not None and not isinstance(attn_mask, Mask):
        scores = (*shape[:-1], lengths[1]) if is_padded and not has_starts else None
        attn_mask, within = _blocks_and_rest(attn_mask, scores, q.shape[1], align != "first")
    counts, indices, masks, block, density, columns, own = _mask_fields(
        attn_mask, q, sequences, lengths, is_padded
    )
    if align != "first" and (own is not None or _uses_query(within)):
        raise InputError("a BlockMask's mask_mod counts from the first query; leave out align")
    longest = _longest(max_length, key_offsets is not None)
    if within is not None and within.made_for is not None:
        if is_padded:
            _check_made_for(within.made_for, lengths)
        else:
            longest = [*map(min, longest or within.made_for[:2], within.made_for)]
    q, scale = _positive_scale(q, scale)
    call = Call(
        query_lengths, key_lengths, counts, indices, None, masks, block, density,
        longest, *_edges(own, is_causal, window, sinks),
        align == "last", scale, columns,
    )  # fmt: skip
    if has_starts:
        call = call._replace(
            query_starts=_lengths("query_starts", query_starts, sequences, q),
            key_starts=_lengths("key_starts", key_starts, sequences, q),
        )
    if _has_any(within, softcap, score_mod, mask_mod, sink_logits, block_lengths):
        filled = None
        if block_lengths is not None:
            width, most = _key_blocks(attn_mask, call)
            keys = min(lengths[1], most, *longest[1:])
            filled = _mods.of_block_lengths(block_lengths, width, sequences, keys)
        call = _with_mod(
            call, q, sequences, within, softcap, score_mod, mask_mod, sink_logits, filled
        )
    if q.is_cuda and not _graphs.is_traced(q):
        check_host_lengths(q, k, call, *given)
        if has_starts:
            check_host_starts("query_starts", query_starts, given[0], lengths[0])
            check_host_starts("key_starts", key_starts, given[1], lengths[1])
    o, lse = attend(q, k, v, call, return_lse)
    if o.dim() != len(shape):
        o, lse = (
            o.reshape(*shape[:-1], v.shape[-1]),
            lse.reshape(shape[:-1]) if return_lse else None,
        )
    return (o, lse) if return_lse else o


def _as_batch(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, ...]:
    """With one dimension of sequences, over which key and value may be broadcast."""
    lead = q.shape[:-3]
    if any(own != 1 and own != wanted for own, wanted in zip(k.shape[:-3], lead, strict=True)):
        _refuse_operands(q, k, v, "key and value need the query's sequences, or 1")
    return tuple(
        each.expand(*lead, *each.shape[-3:]).reshape(math.prod(lead), *(1, *each.shape)[-3:])
        for each in (q, k, v)
    )


def paged_attention(
    query: Tensor,
    key_pages: Tensor,
    value_pages: Tensor,
    page_table: Tensor,
    key_lengths: Tensor,
    attn_mask: Any = None,
    *,
    is_causal: bool = True,
    scale: float | None = None,
    window: int | None = None,
    sinks: int = 0,
    query_lengths: Tensor | None = None,
    score_mod: Mod | None = None,
    mask_mod: Mod | None = None,
    softcap: float | None = None,
    sink_logits: Tensor | None = None,
    return_lse: bool = False,
) -> Any:
    """One step of decoding over a paged cache. A backward pass through it is refused.

    The queries are the last tokens of their sequences, and the pages hold their keys already. A
    captured graph follows changes to the table, the lengths and BlockLists. What is not described
    here is as in `attention`.

    Args:
        query: (sequences, heads, up to 16 queries, head size).
        key_pages: (pages, page size, key heads, head size), with a page size that is a multiple of
            16. So is `value_pages`.
        page_table: (sequences, most pages): each sequence's pages in order. A negative entry
            hides its keys.
        key_lengths: Each sequence's tokens, the queries included. The mask must have as many.
        attn_mask: The query at position p takes its row p - (columns - rows), or its first. So a
            square mask serves every step, and one row of blocks serves every position.
        score_mod: Its q is the query's position among the keys. So is that of `mask_mod`.
    """
    q, k, v = query, key_pages, value_pages
    if _autocast_type(q) is not None and k.is_floating_point():
        q = _autocast(q, k.dtype)
    _check_operands(q, k, v)
    if q.dim() != 4:
        _refuse_operands(q, k, v, "decoding takes 4 dimensions")
    sequences = q.shape[0]
    pitch = (0, *page_table.shape)[-1] if isinstance(page_table, Tensor) else 0
    lengths = q.shape[2], pitch * k.shape[1]
    is_oblong = is_block_mask(attn_mask) and attn_mask.shape[-2] != attn_mask.shape[-1]
    scores = (*q.shape[:3], lengths[1])
    attn_mask, within = _blocks_and_rest(attn_mask, scores, q.shape[1], is_oblong)
    counts, indices, masks, block, density, columns, own = _mask_fields(
        attn_mask, q, sequences, lengths, False
    )
    is_square = own is None or attn_mask._is_square
    if within is not None and within.made_for is not None:
        rows, cols, _ = within.made_for
        is_square = rows == cols or not _uses_query(within)
        masks = masks or [for_shape(counts.shape[1], (rows, cols), tuple(block))._number]
    if not is_square:
        raise InputError("in decoding, a BlockMask with an edge must have a row for each key")
    if counts is not None and not masks and counts.shape[2] != 1:
        raise InputError(f"in decoding, BlockLists have one block row, and not {counts.shape[2]}")
    q, scale = _positive_scale(q, scale)
    call = Call(
        _lengths("query_lengths", query_lengths, sequences, q),
        _integers("key_lengths", key_lengths, (sequences,), q), counts, indices,
        _integers("page_table", page_table, (sequences, pitch), q), masks, block, density, [],
        *_edges(own, is_causal, window, sinks), False, scale, columns,
    )  # fmt: skip
    if _has_any(within, softcap, score_mod, mask_mod, sink_logits, None):
        call = _with_mod(call, q, sequences, within, softcap, score_mod, mask_mod, sink_logits)
    if q.is_cuda and not _graphs.is_traced(q):
        check_host_lengths(q, k, call, query_lengths, key_lengths)
    o, lse = attend(q, k, v, call, return_lse)
    return (o, lse) if return_lse else o
