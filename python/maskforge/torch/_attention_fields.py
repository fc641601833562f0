"""What `attn_mask` and the mods put into a `Call` of attention."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._errors import InputError
from .._mask import Mask
from .._token_masks import REMEDY, check_layout_is_no_token_mask
from . import _mods
from ._attention_launch import Call
from ._attention_mask import AttentionMask, checked_masks, is_block_mask, of_block_mask
from ._block_lists import BlockLists, checked_layout
from ._mod_tracer import TracedMod
from ._operands import _describe
from ._tracking import _graphs

GRANULE = 16
LONGEST = 2**26
_TOKEN_BLOCK = 128
_MOST_UNLISTED = 2**20  # entries of a boolean mask, from which on it pays to find its blocks

Mod = Callable[..., Any] | TracedMod


def integers(name: str, given: Tensor, shape: Sequence[int], like: Tensor) -> Tensor:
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


def _lists_of_layout(layout: Tensor, lengths: tuple[int, int] | None) -> BlockLists:
    rows, cols = checked_layout(layout).shape[-2:]
    if lengths is None or lengths[0] % (rows * GRANULE) or lengths[1] % (cols * GRANULE):
        raise InputError(
            f"a layout {tuple(layout.shape)} must cut the queries and the keys into equal blocks "
            f"whose sides are multiples of {GRANULE}; else give the block, as in "
            f"AttentionMask(layout, block). Its entries cannot be single tokens. {REMEDY}"
        )
    return BlockLists.from_layout(layout, (lengths[0] // rows, lengths[1] // cols))


def check_made_for(made_for: tuple[int, int, int], lengths: tuple[int, int]) -> None:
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
        check_made_for(mask._made_for, lengths)


def _list_tensors(lists: BlockLists, q: Tensor, sequences: int) -> tuple[Tensor, Tensor]:
    shape = (1, 1, *lists.counts.shape)[-3:]
    if not 1 <= lists.counts.dim() <= 3 or shape[0] not in (1, sequences):
        raise InputError(
            f"the counts of blocks are {tuple(lists.counts.shape)}, but must be (block rows) after "
            f"(masks), or after ({sequences} sequences, masks)"
        )
    counts = integers("counts", lists.counts, lists.counts.shape, q).view(shape)
    pitch = max((1, *lists.indices.shape)[-1], 1)
    indices = integers("indices", lists.indices, (*lists.counts.shape, pitch), q)
    return counts, indices.view(*shape, pitch)


def mask_fields(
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
        return mask.dim() < 2 or lengths[0] % GRANULE != 0 or lengths[1] % GRANULE != 0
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


def blocks_and_rest(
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


def uses_query(within: _Within | None) -> bool:
    return within is not None and within.mask is not None and within.mask.uses_query


def key_blocks(mask: Any, call: Call) -> tuple[int, int]:
    """The keys of a block, and the most that the mask serves."""
    if call.block:
        return call.block[1], call.columns * call.block[1] or LONGEST
    if mask is None:
        raise InputError("block_lengths needs an attn_mask of blocks")
    masks = mask._masks if isinstance(mask, AttentionMask) else checked_masks(mask)
    return masks[0].block[1], masks[0].shape[1]


def with_mod(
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
