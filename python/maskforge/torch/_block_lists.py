"""Masks that stay on the device."""

from typing import NamedTuple

import torch
from torch import Tensor

from .._errors import InputError

TYPICAL_DENSITY = 0.25


class BlockLists(NamedTuple):
    """A mask for attention that may change with every call, with no trip to the host.

    Attributes:
        counts: How many blocks each block row stores: (block rows), with (masks) before that if
            heads differ, and (sequences) before that if sequences do.
        indices: Their block columns, in one more dimension, in any order and without repeats.
        block: Queries and keys, or one number for both.
        density: The share of stored blocks that the kernels are chosen for.
    """

    counts: Tensor
    indices: Tensor
    block: int | tuple[int, int]
    density: float = TYPICAL_DENSITY

    @staticmethod
    def from_layout(
        layout: Tensor, block: int | tuple[int, int], density: float = TYPICAL_DENSITY
    ) -> "BlockLists":
        """Each non-zero of (..., block rows, block columns) stands for a stored block."""
        grid = checked_layout(layout) != 0
        order = grid.to(torch.uint8).argsort(dim=-1, descending=True, stable=True)
        return BlockLists(grid.sum(-1, dtype=torch.int32), order.int(), block, density)


def checked_layout(layout: Tensor) -> Tensor:
    if layout.is_floating_point() or not 2 <= layout.dim() <= 4 or layout.numel() == 0:
        raise InputError(
            f"the mask is a tensor {tuple(layout.shape)} of {layout.dtype}, but a layout has a "
            "boolean or an integer for each block: (block rows, block columns), after (heads) or "
            "(sequences, heads)"
        )
    return layout


def _is_stored(counts: Tensor, indices: Tensor, cols: int) -> Tensor:
    """Like the kernels, it ignores a column that is out of range."""
    listed = torch.arange(indices.shape[-1], device=indices.device) < counts[..., None]
    return listed & (indices >= 0) & (indices < cols)


def grid_of(counts: Tensor, indices: Tensor, cols: int) -> Tensor:
    columns = indices.where(_is_stored(counts, indices, cols), cols)
    grid = counts.new_zeros((*counts.shape, cols + 1), dtype=torch.bool)
    return grid.scatter_(-1, columns.long(), True)[..., :cols]


def transposed(counts: Tensor, indices: Tensor, cols: int) -> tuple[Tensor, Tensor]:
    """The starts and indices of a maskforge_transposed_lists, in memory like that of `indices`."""
    rows, pitch = indices.shape[-2:]
    end = counts.numel() // rows * cols
    numbers = torch.arange(end + 1, dtype=torch.int32, device=counts.device)
    firsts = numbers[:end:cols].view(*counts.shape[:-1], 1, 1)
    lists = (firsts + indices).where(_is_stored(counts, indices, cols), end)
    lists, entries = lists.flatten().sort(stable=True)
    starts = torch.searchsorted(lists, numbers, out_int32=True)
    return starts, entries.floor_divide_(pitch).remainder_(rows).int()
