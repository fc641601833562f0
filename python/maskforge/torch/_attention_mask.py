"""The masks of attention, with their kernels."""

import copy
import functools
import sys
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .. import _native, _numbers, _settings, patterns
from .._attention import AttentionPass, Form
from .._errors import InputError
from .._layers import KernelInfo
from .._mask import Mask, Sides
from . import _flex
from ._block_lists import BlockLists, checked_layout
from ._captured import captured
from ._operands import request_for

CACHED_MASKS = 256
_FULL_BLOCK = 128
_SHORTEST_FULL = 4096


def is_block_mask(source: Any) -> bool:
    flex = sys.modules.get("torch.nn.attention.flex_attention")
    return flex is not None and isinstance(source, flex.BlockMask)


def checked_masks(source: Any) -> tuple[Mask, ...]:
    masks = tuple(source) if isinstance(source, (list, tuple)) else (source,)
    if not masks or not all(isinstance(mask, Mask) for mask in masks):
        raise InputError(
            f"the mask is a {type(source).__name__}; pass a Mask or a list of them, an "
            "AttentionMask, BlockLists, a BlockMask or a layout tensor"
        )
    return masks


def _masks_of(grids: Tensor, block: Sides, shape: Sequence[int] | None) -> tuple[Mask, ...]:
    return tuple(Mask.from_grid(grid.numpy(), block, shape) for grid in grids.cpu())


class AttentionMask:
    """A mask that is prepared once for `attention`, and holds the kernels for it.

    Args:
        source: A Mask; one for each head or key head; a BlockMask of FlexAttention; or a layout
            tensor, as in DeepSpeed. It is read now, and later changes to it are not followed.
        block: The queries and keys that an entry of a layout stands for.
        live: Lets `set` change the blocks without a compile.
    """

    def __init__(self, source: Any, block: Sides | None = None, *, live: bool = False) -> None:
        self._source = "live" if live else "baked"
        self._number = _numbers.register(self)
        self._passes: dict[tuple[Any, ...], AttentionPass] = {}
        self._edges = _flex.Edges()
        self._lists: BlockLists | None = None  # where the sequences of a BlockMask differ
        self._inputs: list[Tensor] = []
        if isinstance(source, Tensor) != (block is not None):
            raise InputError("a layout tensor needs a block, and other masks have their own")
        if block is not None:
            if checked_layout(source).dim() == 4 and len(source) > 1:
                raise InputError("the sequences have layouts of their own; use BlockLists")
            self._masks = _masks_of(source.reshape(-1, *source.shape[-2:]) != 0, block, None)
        elif is_block_mask(source):
            self._read(source)
        else:
            self._masks = checked_masks(source)
        self._is_square = self._masks[0].shape[0] == self._masks[0].shape[1]

    def _read(self, source: Any) -> None:
        grid, self._edges, self._inputs = _flex.read(source)
        if bool((grid == grid[:, :1]).all()):
            grid = grid[:, :1]
        self._masks = _masks_of(grid[0], source.BLOCK_SIZE, source.shape[-2:])
        if not bool((grid == grid[:1]).all()):
            if self._source == "live":
                raise InputError("a live mask is the same for all sequences; use BlockLists")
            self._lists = BlockLists.from_layout(grid, self._masks[0].block)
            self._source = "device"

    def set(self, source: Any) -> None:
        """Gives a live mask other blocks, which captured and compiled graphs then use too.

        The number of masks, their shape, their block and their edges stay. It waits for the device.
        A backward pass must not be pending; outside compiled code, such a one is then refused.
        """
        if self._source != "live":
            raise InputError("the mask is baked into its kernels; make it with live=True")
        old = self._masks
        new = AttentionMask(source, old[0].block if isinstance(source, Tensor) else None, live=True)
        masks = new._masks * len(old) if len(new._masks) == 1 else new._masks
        forms = [[(mask.shape, mask.block) for mask in each] for each in (masks, old)]
        if forms[0] != forms[1] or new._edges != self._edges:
            raise InputError(
                f"the live mask takes {len(old)} masks of {old[0].shape} in blocks of "
                f"{old[0].block}, with the same edges"
            )
        try:
            for each in self._passes.values():
                each.set_masks(masks)
        except BaseException:
            for each in self._passes.values():
                each.set_masks(old)
            raise
        self._masks = masks

    @property
    def kernels(self) -> list[KernelInfo]:
        """Those that calls have needed so far."""
        return [kernel for each in self._passes.values() for kernel in each.kernels]

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_passes": {}, "_inputs": []}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _number=_numbers.register(self))

    def _pass(self, name: str, like: Tensor, form: tuple[Any, ...]) -> AttentionPass:
        """New settings bring new kernels. The old ones stay, and so keep their settings' id."""
        key = (name, like.device, like.dtype, form, id(_settings.current))
        if found := self._passes.get(key):
            return found
        request = request_for(self._masks[0], like.device, like.dtype, False)
        made = AttentionPass(request, self._masks, self._source, name, Form(*form))
        return self._passes.setdefault(key, made)


_readings: "weakref.WeakKeyDictionary[Any, tuple[Any, AttentionMask]]" = weakref.WeakKeyDictionary()


# torch.compiler.disable would import the compiler with this module.
@torch._disable_dynamo  # type: ignore[attr-defined]
def of_block_mask(source: Any) -> AttentionMask:
    """It is read again if anything has changed that it was read from, or might have."""

    def state(mask: AttentionMask) -> Any:
        parts = (source.kv_num_blocks, source.kv_indices, source.full_kv_num_blocks)
        versions = [object() if each.is_inference() else each._version for each in mask._inputs]
        return captured(source.mask_mod), source.shape, [*map(id, parts)], versions

    known = _readings.get(source)
    if known is None or known[0] != state(known[1]):
        with torch.inference_mode(False):
            mask = AttentionMask(source)
        known = _readings[source] = state(mask), mask
    return known[1]


def of_numbers(numbers: tuple[int, ...]) -> AttentionMask:
    """The kernels of plain Masks live as long as the first of them."""
    first = _numbers.find(numbers[0])
    if isinstance(first, AttentionMask):
        return first
    known: dict[tuple[int, ...], AttentionMask] = first._attention
    if numbers not in known:
        # Copies make no cycle, whose collection could free device memory during a capture.
        copies = {number: copy.copy(_numbers.find(number)) for number in set(numbers)}
        known.setdefault(numbers, AttentionMask([copies[number] for number in numbers]))
    return known[numbers]


def _power_of_two(least: int) -> int:
    """Sizes are rounded up, so that a few kernels serve all calls."""
    return 1 << (max(least, 1) - 1).bit_length()


@functools.lru_cache(CACHED_MASKS)
def _typical(count: int, grid: tuple[int, int], block: Sides, per_row: int) -> AttentionMask:
    shape = [blocks * side for blocks, side in zip(grid, _native.pair("block", block), strict=True)]
    mask = AttentionMask([patterns.uniform(shape, block, per_row / grid[1])] * count)
    mask._source = "device"
    return mask


def for_lists(
    indices: Sequence[int], keys: int, block: Sequence[int], density: float
) -> AttentionMask:
    """For lists of the shape (masks, rows, pitch). Its blocks only decide the choice of kernels."""
    (count, rows, pitch), (height, width) = indices, block
    cols = _power_of_two(-(-keys // width))
    per_row = _power_of_two(min(pitch, round(density * cols), cols))
    return _typical(count, (_power_of_two(rows), cols), (height, width), per_row)


@functools.lru_cache(CACHED_MASKS)
def _full(shape: tuple[int, int]) -> AttentionMask:
    return AttentionMask(patterns.uniform(shape, _FULL_BLOCK, 1))


def full(queries: int, keys: int, decodes: bool) -> AttentionMask:
    rows, cols = (max(_SHORTEST_FULL, _power_of_two(n)) for n in (queries, keys))
    return _full((1 if decodes else rows, cols))
