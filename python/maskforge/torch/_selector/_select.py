"""`select_blocks`. docs/selection.md is the manual."""

import dataclasses
import math
from typing import Any, Literal

import torch
from torch import Tensor

from ... import _native
from ..._errors import InputError
from ..._mask import Sides
from .._attention_fields import GRANULE, LONGEST
from .._block_lists import TYPICAL_DENSITY, BlockLists
from .._operands import _describe
from .._tracking._graphs import is_traced
from . import _launch, _rule
from ._rule import Rule, Tokens


def check_block(block: Sides) -> None:
    if any(side % GRANULE for side in _native.pair("block", block)):
        raise InputError(f"the block is {block}, but must be multiples of {GRANULE}")


@dataclasses.dataclass(frozen=True)
class BlockSelector:
    """The settings of `select_blocks`, for the layers of a model. A call selects."""

    block: Sides
    _: dataclasses.KW_ONLY
    count: int | None = None
    density: float | None = None
    share: float | None = None
    local: int = 1
    first: int = 0

    def __post_init__(self) -> None:
        check_block(self.block)
        if self.count is None and self.density is None and self.share is None:
            raise InputError("say how many blocks to keep, by count, density or share")
        if self.count is not None and self.density is not None:
            raise InputError("give either count or density")
        for name, value in (("density", self.density), ("share", self.share)):
            if value is not None and not 0 < value <= 1:
                raise InputError(f"{name} is {value}, but must be above 0 and at most 1")
        for name, least in (("count", 1), ("local", 0), ("first", 0)):
            if name != "count" or self.count is not None:  # NumPy's integers could overflow
                object.__setattr__(self, name, _native.integer(name, getattr(self, name), least))

    @property
    def sides(self) -> tuple[int, int]:
        return _native.pair("block", self.block)

    def __call__(
        self,
        query: Tensor,
        key: Tensor,
        *,
        is_causal: bool = False,
        scale: float | None = None,
        window: int | None = None,
        align: Literal["first", "last"] = "first",
        query_starts: Tensor | None = None,
        query_lengths: Tensor | None = None,
        key_starts: Tensor | None = None,
        key_lengths: Tensor | None = None,
        text_start: int | None = None,
    ) -> BlockLists:
        _check_operands(query, key)
        if align not in ("first", "last"):
            raise InputError(f"align is {align!r}, but must be 'first' or 'last'")
        height, width = self.sides
        q = _tokens("query", query, query_starts, query_lengths, height)
        k = _tokens("key", key, key_starts, key_lengths, width)
        cols = k.blocks
        count = min(self.count or max(round((self.density or 1) * cols), 1), cols)
        local, first = min(self.local, LONGEST // width), min(self.first, cols)
        most_forced = first + (local and -(-height // width) + 2 * local - 1)
        rule = Rule(
            count,
            float(self.share or 0) % 1,  # all of the weight is all blocks, however it is rounded
            local,
            first,
            LONGEST if text_start is None else _native.integer("text_start", text_start),
            bool(is_causal),
            0 if window is None else min(_native.integer("the window", window, 1), LONGEST),
            align == "last",
            1 / math.sqrt(query.shape[3]) if scale is None else float(scale),
            min(max(count, most_forced), cols) if text_start is None else cols,
        )
        density = min(count / cols, TYPICAL_DENSITY if rule.share else 1)
        return BlockLists(*_select(q, k, rule), (height, width), density, cols)


def select_blocks(
    query: Tensor,
    key: Tensor,
    block: Sides,
    *,
    count: int | None = None,
    density: float | None = None,
    share: float | None = None,
    local: int = 1,
    first: int = 0,
    **call: Any,
) -> BlockLists:
    """For each head and block of queries, the blocks of keys whose mean scores highest on its mean.

    The lists stay on the device, which is not waited for. No gradient flows through the choice.

    Args:
        query: (sequences, heads, queries, head size).
        key: The same, with the key heads and the keys.
        count: The blocks that a row keeps, its forced ones included.
        density: The same, as a share of the block columns.
        share: A row keeps the fewest blocks that have this share of the softmax over its means'
            scores, and no more than `count` or `density` allow.
        local: Forces the blocks at the queries' own positions, and `local - 1` on either side.
        first: Forces so many of the first blocks.
        call: What `attention` will be told: `is_causal`, `scale`, `window`, `align`, and the
            starts and lengths. No block is spent on keys that these hide. From `text_start` on,
            tokens see all and are seen by all.
    """
    selector = BlockSelector(
        block, count=count, density=density, share=share, local=local, first=first
    )
    return selector(query, key, **call)


def _check_operands(q: Tensor, k: Tensor) -> None:
    if not (
        q.dim() == k.dim() == 4
        and q.numel() > 0 < k.numel()
        and (q.shape[0], q.shape[3], q.device) == (k.shape[0], k.shape[3], k.device)
        and q.shape[1] % k.shape[1] == 0
        and q.is_floating_point()
        and k.is_floating_point()
    ):
        raise InputError(
            f"the query is {_describe(q)} and the key {_describe(k)}, but a selection takes "
            "floats of (sequences, heads, tokens, head size) on one device, not empty, with equal "
            "sequences and head sizes, and key heads that divide the heads"
        )


def _tokens(
    name: str, x: Tensor, starts: Tensor | None, lengths: Tensor | None, side: int
) -> Tokens:
    def integers(what: str, given: Any) -> Any:
        if given is None:
            return None
        if not isinstance(given, Tensor) or given.is_floating_point() or given.shape != x.shape[:1]:
            raise InputError(f"{name}_{what} must be a tensor of {len(x)} integers")
        return given.to(x.device, torch.int32).resolve_neg().contiguous()

    values = x.detach().resolve_neg()
    return Tokens(values, integers("starts", starts), integers("lengths", lengths), side)


def _select(q: Tokens, k: Tokens, rule: Rule) -> tuple[Tensor, Tensor]:
    launches = (
        not any(is_traced(each) for each in (*q[:3], *k[:3]) if each is not None)
        and not torch._C._are_functorch_transforms_active()
        and _launch.suits_gpu(q, k, rule)
    )
    return (launches and _launch.select(q, k, rule)) or _rule.select(q, k, rule)
