"""Between dense matrices and BSR values [capacity, block rows, block columns]."""

import math

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from .._mask import Mask, grid_of


def _tiled(dense: Tensor, block: tuple[int, int]) -> Tensor:
    """[block rows of the grid, block columns of the grid, rows, columns], padded with zeros."""
    height, width = block
    rows, cols = grid_of((dense.shape[0], dense.shape[1]), block)
    padding = (0, cols * width - dense.shape[1], 0, rows * height - dense.shape[0])
    padded = torch.nn.functional.pad(dense, padding) if any(padding) else dense
    return padded.reshape(rows, height, cols, width).transpose(1, 2)


def _coordinates(mask: Mask, device: torch.device) -> tuple[Tensor, Tensor]:
    rows, cols = np.divmod(mask._places(), mask.grid[1])
    return torch.from_numpy(rows).to(device), torch.from_numpy(cols).to(device)


def resized(values: Tensor, blocks: int, capacity: int) -> Tensor:
    """A copy of the first `blocks` items, with zeros up to `capacity`."""
    result = values.new_zeros((capacity, *values.shape[1:]))
    result[:blocks] = values[:blocks]
    return result


def gather(dense: Tensor, mask: Mask, capacity: int) -> Tensor:
    stored = _tiled(dense, mask.block)[_coordinates(mask, dense.device)]
    return resized(stored, mask.blocks, capacity)


def scatter(values: Tensor, mask: Mask) -> Tensor:
    (rows, cols), (height, width) = mask.grid, mask.block
    tiles = values.new_zeros((rows, cols, height, width)).index_put(
        _coordinates(mask, values.device), values[: mask.blocks]
    )
    dense = tiles.transpose(1, 2).reshape(rows * height, cols * width)
    return dense[: mask.shape[0], : mask.shape[1]].contiguous()


def clear_padding(values: Tensor, mask: Mask) -> None:
    """Zeroes the spare blocks, and what lies past a ragged edge."""
    values[mask.blocks :] = 0
    rows, cols = _coordinates(mask, values.device)
    if height := mask.shape[0] % mask.block[0]:
        values[: mask.blocks, height:].masked_fill_((rows == mask.grid[0] - 1)[:, None, None], 0)
    if width := mask.shape[1] % mask.block[1]:
        values[: mask.blocks, :, width:].masked_fill_((cols == mask.grid[1] - 1)[:, None, None], 0)


def norms(values: Tensor) -> Tensor:
    """The Frobenius norm of each block, in float32 or wider."""
    wide = torch.promote_types(values.dtype, torch.float32)
    result: Tensor = torch.linalg.vector_norm(values, dim=(-2, -1), dtype=wide)
    return result


def grid_norms(dense: Tensor, block: tuple[int, int]) -> NDArray[np.float64]:
    """Those of all of a dense matrix's blocks, in row-major order."""
    return on_host(norms(_tiled(dense.detach(), block)).flatten())


def non_zero_grid(dense: Tensor, block: tuple[int, int]) -> Tensor:
    return _tiled(dense.detach() != 0, block).any(3).any(2)


def on_host(scores: Tensor) -> NDArray[np.float64]:
    return scores.detach().cpu().double().numpy()


class Move:
    """Takes whatever has one item for each block from one mask to another, in place."""

    # The values that move at a time: few enough for a CPU's cache, and to need little of a GPU.
    _ON_CPU, _ELSEWHERE = 2**17, 2**26

    def __init__(self, old: Mask, new: Mask) -> None:
        source = old._find(new._places())
        target = np.arange(new.blocks)
        # Survivors keep their order. So none is overwritten before it has moved, if those that
        # move down go first to last, and those that move up go last to first.
        down, up = target[source > target], target[(source >= 0) & (source < target)]
        moving = np.concatenate([down, up[::-1]])
        self._host = source[moving], moving, target[source < 0]
        self._indices: dict[torch.device, list[Tensor]] = {}
        self._blocks = new.blocks

    def __call__(self, items: Tensor, start: float = 0) -> None:
        """New blocks get `start`, and spare ones zero."""
        device = items.device
        if device not in self._indices:
            self._indices[device] = [torch.from_numpy(each).to(device) for each in self._host]
        source, target, fresh = self._indices[device]
        step = max(
            (self._ON_CPU if items.is_cpu else self._ELSEWHERE) // math.prod(items.shape[1:]), 1
        )
        for part in zip(source.split(step), target.split(step), strict=True):
            items.index_copy_(0, part[1], items.index_select(0, part[0]))
        items.index_fill_(0, fresh, start)
        items[self._blocks :] = 0
