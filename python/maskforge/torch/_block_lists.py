"""Masks that stay on the device."""

from typing import NamedTuple

import torch
from torch import Tensor

from .._errors import InputError
from ._selector._triton import triton_module
from ._tracking._graphs import is_traced

TYPICAL_DENSITY = 0.25
_SORT_BITS = 320  # of memory, for each index


class BlockLists(NamedTuple):
    """A mask for attention that may change with every call, with no trip to the host.

    Attributes:
        counts: How many blocks each block row stores: (block rows), with (masks) before that if
            heads differ, and (sequences) before that if sequences do.
        indices: Their block columns, in one more dimension, in any order and without repeats.
        block: Queries and keys, or one number for both.
        density: The share of stored blocks that the kernels are chosen for.
        columns: The block columns that the lists were made for, so that a sequence with more keys
            is refused; or 0 for any number.
    """

    counts: Tensor
    indices: Tensor
    block: int | tuple[int, int]
    density: float = TYPICAL_DENSITY
    columns: int = 0

    @staticmethod
    def from_layout(
        layout: Tensor, block: int | tuple[int, int], density: float = TYPICAL_DENSITY
    ) -> "BlockLists":
        """Each non-zero of (..., block rows, block columns) stands for a stored block."""
        grid = checked_layout(layout) != 0
        order = grid.to(torch.uint8).argsort(dim=-1, descending=True, stable=True)
        counts, columns = grid.sum(-1, dtype=torch.int32), grid.shape[-1]
        if layout.dtype.is_signed and layout.is_cpu and not is_traced(layout):
            refuse_additive(layout)
        elif layout.dtype.is_signed:  # the kernels take a count past the list's end for a fault
            counts = counts.masked_fill((layout < 0).any(-1), columns + 1)
        return BlockLists(counts, order.int(), block, density, columns)


def refuse_additive(layout: Tensor) -> None:
    if bool((layout < 0).any()):
        raise InputError(
            "the layout has negative entries, like an additive mask, whose zeros are what is kept; "
            "pass `layout == 0`"
        )


def checked_layout(layout: Tensor) -> Tensor:
    if (
        layout.is_floating_point()
        or layout.is_complex()
        or not 2 <= layout.dim() <= 4
        or layout.numel() == 0
    ):
        raise InputError(
            f"the mask is a tensor {tuple(layout.shape)} of {layout.dtype}, but a layout has a "
            "boolean or an integer for each block: (block rows, block columns), after (heads) or "
            "(sequences, heads). Of an additive mask, pass `mask == 0`"
        )
    return layout


def is_listed(counts: Tensor, indices: Tensor) -> Tensor:
    return torch.arange(indices.shape[-1], device=indices.device) < counts[..., None]


def is_stored(counts: Tensor, indices: Tensor, cols: int) -> Tensor:
    """Like the kernels, it ignores a column that is out of range."""
    return is_listed(counts, indices) & (indices >= 0) & (indices < cols)


def grid_of(counts: Tensor, indices: Tensor, cols: int) -> Tensor:
    columns = indices.where(is_stored(counts, indices, cols), cols)
    grid = counts.new_zeros((*counts.shape, cols + 1), dtype=torch.bool)
    return grid.scatter_(-1, columns.long(), True)[..., :cols]


def transposed(counts: Tensor, indices: Tensor, cols: int) -> tuple[Tensor, Tensor]:
    """The starts and indices of a maskforge_transposed_lists, in memory like that of `indices`."""
    rows, pitch = indices.shape[-2:]
    suits_bits = counts.is_cuda and not is_traced(counts) and cols <= _SORT_BITS * pitch
    if suits_bits and (kernels := triton_module("_transpose")):
        with torch.cuda.device(counts.device):
            lists_by_bits: tuple[Tensor, Tensor] = kernels.transposed(counts, indices, cols)
        return lists_by_bits
    end = counts.numel() // rows * cols
    numbers = torch.arange(end + 1, dtype=torch.int32, device=counts.device)
    firsts = numbers[:end:cols].view(*counts.shape[:-1], 1, 1)
    lists = (firsts + indices).where(is_stored(counts, indices, cols), end)
    lists, entries = lists.flatten().sort(stable=True)
    starts = torch.searchsorted(lists, numbers, out_int32=True)
    return starts, entries.floor_divide_(pitch).remainder_(rows).int()
