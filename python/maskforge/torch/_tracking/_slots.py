"""Where a layer's blocks lie within its values. A block keeps its slot for as long as it lives."""

import functools
import hashlib
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ... import _native
from ..._errors import InputError
from ..._mask import Mask, grid_of
from . import _shards

SPARE = -1


def checked_capacity(capacity: int | None, mask: Mask) -> int:
    if capacity is None:
        return mask.blocks
    return _native.integer("the capacity", capacity, mask.blocks, math.prod(mask.grid))


def digest_of(*arrays: NDArray[Any]) -> int:
    """Of 48 bits, and the same in every process."""
    digest = hashlib.blake2b(digest_size=6)
    for array in arrays:
        digest.update(array.reshape(-1).data)
    return int.from_bytes(digest.digest(), "little")


class Slots:
    """A mask, and the block that each slot holds. It never changes.

    Attributes:
        places: For each slot, its block's index in the flattened grid, or SPARE.
        of_blocks: The slot of each stored block, in BSR order.
    """

    def __init__(self, mask: Mask, places: NDArray[np.int64]) -> None:
        self.mask, self.places, self.capacity = mask, places, len(places)
        order = np.argsort(places, kind="stable")
        self.of_blocks = order[self.capacity - mask.blocks :].astype(np.int32)
        self.is_bsr = np.array_equal(self.of_blocks, np.arange(mask.blocks))

    @staticmethod
    def bsr(mask: Mask, capacity: int | None = None) -> "Slots":
        """The stored blocks first, in BSR order."""
        spare = checked_capacity(capacity, mask) - mask.blocks
        return Slots(mask, np.pad(mask._places(), (0, spare), constant_values=SPARE))

    @staticmethod
    def decode(arrays: Sequence[NDArray[Any]], block: tuple[int, ...]) -> "Slots":
        """From the shape, the row starts and the columns, as docs/models.md describes them."""
        shape, row_start, columns = arrays
        if any(each.ndim != 1 or each.dtype.kind not in "iu" for each in arrays):
            raise InputError("the shape, row starts and columns must be lists of whole numbers")
        if len(row_start) == 0:
            raise InputError("there are no row starts")
        if len(columns) == 0 or columns[0] >= 0:
            stored = columns[: max(int(row_start[-1]), 0)]
            mask = Mask.from_indices(shape.tolist(), block, row_start, stored)
            return Slots.bsr(mask, len(columns))
        whole, sides = _native.pair("shape", shape.tolist()), _native.pair("block", block)
        grid, places = grid_of(whole, sides), -2 - columns.astype(np.int64)
        if len(row_start) == grid[0] + 1 and SPARE <= places.min() <= places.max() < math.prod(
            grid
        ):
            stored = places[places != SPARE]
            mask = Mask._of_places(whole, sides, stored)
            if mask.blocks == len(stored) and np.array_equal(mask.row_start, row_start):
                checked_capacity(len(places), mask)
                return Slots(mask, places)
        raise InputError("the columns do not name distinct blocks that agree with the row starts")

    def encode(self) -> list[NDArray[Any]]:
        mask = self.mask
        if self.is_bsr:
            columns = np.pad(mask.columns, (0, self.capacity - mask.blocks)).astype(np.int64)
        else:
            columns = -2 - self.places
        narrow = math.prod(mask.grid) < 2**31
        return [
            np.array(mask.shape, np.int64),
            mask.row_start,
            columns.astype(np.int32) if narrow else columns,
        ]

    def padded(self, capacity: int) -> "Slots":
        """With at least so many slots."""
        more = max(capacity - self.capacity, 0)
        return Slots(self.mask, np.pad(self.places, (0, more), constant_values=SPARE))

    def changed_to(self, mask: Mask) -> "Slots":
        """New blocks take the slots that were spare already, and then those of dropped blocks."""
        wanted = mask._places()
        stays = mask._find(self.places) >= 0
        was_spare = self.places == SPARE
        free = np.concatenate([np.flatnonzero(was_spare), np.flatnonzero(~stays & ~was_spare)])
        new = wanted[self.mask._find(wanted) < 0]
        places = np.where(stays, self.places, SPARE)
        places[free[: len(new)]] = new
        return Slots(mask, places)

    def find(self, places: NDArray[np.int64]) -> NDArray[np.int64]:
        """The slot of the block at each place, or -1."""
        found: NDArray[np.int64] = np.append(self.of_blocks, -1)[self.mask._find(places)]
        return found

    def in_bsr_order(self, items: Tensor) -> Tensor:
        """The stored blocks' items: a view if they are in that order already."""
        if self.is_bsr:
            return items[: self.mask.blocks]
        return items.index_select(0, torch.from_numpy(self.of_blocks).to(items.device))

    @functools.cached_property
    def digest(self) -> int:
        return digest_of(np.frombuffer(self.mask.hash.encode(), np.uint8), self.places)

    def __eq__(self, other: object) -> bool:
        return other is self or (
            isinstance(other, Slots)
            and self.mask == other.mask
            and np.array_equal(self.places, other.places)
        )


class Move:
    """Takes whatever has one item for each slot from one arrangement to another."""

    def __init__(self, old: Slots, new: Slots) -> None:
        self.old, self.new = old, new
        source = old.find(new.places)
        kept = source >= 0
        if old.capacity == new.capacity:
            kept &= source != np.arange(new.capacity)
        fresh = (source < 0) & (new.places != SPARE)
        # If so, a slot's old item would be taken for that of another block.
        self.reassigns = bool(kept.any() or fresh.any())
        self._host = [source[kept], *map(np.flatnonzero, (kept, fresh, new.places == SPARE))]
        self._indices: dict[torch.device, list[Tensor]] = {}

    def __call__(self, items: Tensor, start: float = 0) -> Tensor:
        """In place, unless the capacity changes. New blocks get `start`, and spare slots zero."""
        if _shards.is_sharded(items):
            return self._of_shards(items, start)
        device = items.device
        if device not in self._indices:
            self._indices[device] = [
                torch.from_numpy(each).to(device).long() for each in self._host
            ]
        source, target, fresh, spare = self._indices[device]
        with torch.inference_mode(items.is_inference()), torch.no_grad():
            result = items
            if self.new.capacity != self.old.capacity:
                result = items.new_empty((self.new.capacity, *items.shape[1:]))
            result.index_copy_(0, target, items.index_select(0, source))
            return result.index_fill_(0, fresh, start).index_fill_(0, spare, 0)

    @torch.no_grad()
    def _of_shards(self, items: Tensor, start: float) -> Tensor:
        """The ranks talk only if a block moves, which no change of mask makes it do."""
        source, _, fresh, spare = self._host
        if len(source):
            moved = self(_shards.whole(items).clone(), start)
            _shards.local(items).copy_(_shards.local(_shards.shard_like(moved, items)))
            return items
        for slots, value in ((fresh, start), (spare, 0)):
            chosen = torch.from_numpy(np.isin(np.arange(len(items)), slots)).to(items.device)
            chosen = chosen.view(-1, *[1] * (items.dim() - 1)).expand(items.shape)
            _shards.local(items).masked_fill_(
                _shards.local(_shards.shard_like(chosen, items)), value
            )
        return items

    def copy(self, items: Tensor, start: float = 0) -> Tensor:
        """In new memory."""
        in_place = self.new.capacity == self.old.capacity
        with torch.inference_mode(items.is_inference()), torch.no_grad():
            own = items.clone(memory_format=torch.contiguous_format) if in_place else items
            return self(own, start)


def places_of(row_start: Tensor, columns: Tensor, grid_cols: int) -> Tensor:
    """As `Slots.places` for those that are stored, from the buffers and on their device."""
    numbers = torch.arange(len(columns), device=columns.device)
    rows = torch.searchsorted(row_start, numbers, right=True) - 1
    return torch.where(columns < 0, -2 - columns, rows * grid_cols + columns)


def is_stored(row_start: Tensor, columns: Tensor) -> Tensor:
    """For each slot, from its buffers. It runs on their device, and so in a graph too."""
    numbers = torch.arange(len(columns), device=columns.device)
    return torch.where(columns < 0, columns < -1, numbers < row_start[-1])
