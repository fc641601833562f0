"""Between dense matrices and BSR values [capacity, block rows, block columns]."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from .._errors import InputError
from .._mask import Mask, grid_of
from ._tracking._slots import SPARE, Slots

_BAND_ON_CPU, _BAND_ELSEWHERE = 2**17, 2**21  # values
FINE_SIDE = 64  # of the tiles in which GPU kernels skip single zeros
_FINE_UNIT = 16
_PERCENT_STEP, _MAX_PERCENT = 5, 70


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


def _bands(dense: Tensor, block: tuple[int, int]) -> Iterator[tuple[int, Tensor]]:
    """Some block rows at a time, tiled, so that no copy of the whole matrix is made."""
    values = _BAND_ON_CPU if dense.is_cpu else _BAND_ELSEWHERE
    count = max(values // (block[0] * dense.shape[1]), 1)
    for number, band in enumerate(dense.detach().split(count * block[0])):
        yield number * count, _tiled(band, block)


def gather(dense: Tensor, mask: Mask, capacity: int) -> Tensor:
    if dense.shape != mask.shape:
        raise InputError(f"the weight is {tuple(dense.shape)}, but the mask is {mask.shape}")
    values = dense.new_zeros((capacity, *mask.block))
    if not dense.is_meta:
        rows, cols = _coordinates(mask, dense.device)
        for first, tiles in _bands(dense, mask.block):
            own = slice(*mask.row_start[[first, first + len(tiles)]].tolist())
            values[own] = tiles[rows[own] - first, cols[own]]
    return values


def scatter(values: Tensor, mask: Mask) -> Tensor:
    (rows, cols), (height, width) = mask.grid, mask.block
    tiles = values.new_zeros((rows, cols, height, width)).index_put(
        _coordinates(mask, values.device), values[: mask.blocks]
    )
    dense = tiles.transpose(1, 2).reshape(rows * height, cols * width)
    return dense[: mask.shape[0], : mask.shape[1]].contiguous()


def clear_padding(values: Tensor, slots: Slots) -> None:
    """Zeroes the spare slots, and what lies past a ragged edge."""
    mask = slots.mask
    rows, cols = np.divmod(slots.places, mask.grid[1])

    def clear(part: Tensor, where: NDArray[np.bool_]) -> None:
        part.index_fill_(0, torch.from_numpy(np.flatnonzero(where)).to(values.device), 0)

    clear(values, slots.places == SPARE)
    if height := mask.shape[0] % mask.block[0]:
        clear(values[:, height:], rows == mask.grid[0] - 1)
    if width := mask.shape[1] % mask.block[1]:
        clear(values[:, :, width:], cols == mask.grid[1] - 1)


def norms(values: Tensor) -> Tensor:
    """The Frobenius norm of each block, in float32 or wider."""
    wide = torch.promote_types(values.dtype, torch.float32)
    result: Tensor = torch.linalg.vector_norm(values, dim=(-2, -1), dtype=wide)
    return result


def grid_norms(dense: Tensor, block: tuple[int, int]) -> NDArray[np.float64]:
    """Those of all of a dense matrix's blocks, in row-major order."""
    return on_host(torch.cat([norms(tiles) for _, tiles in _bands(dense, block)]).flatten())


def non_zero_grid(dense: Tensor, block: tuple[int, int]) -> Tensor:
    return torch.cat([(tiles != 0).any(3).any(2) for _, tiles in _bands(dense, block)])


def count_non_zero(dense: Tensor) -> int:
    return int(sum(tiles.count_nonzero() for _, tiles in _bands(dense, (1, 1))))


def on_host(scores: Tensor) -> NDArray[np.float64]:
    return scores.detach().cpu().double().numpy()


def _non_zeros(values: Tensor) -> Iterator[Tensor]:
    """For some blocks at a time."""
    band = (_BAND_ON_CPU if values.is_cpu else 8 * _BAND_ELSEWHERE) // values[0].numel()
    return (part != 0 for part in values.detach().split(max(band, 1)))


def _census(values: Tensor) -> tuple[int, bool]:
    """The non-zeros, and whether any four neighbours have more than two of them."""
    count = crowded = values.new_zeros((), dtype=torch.int64)
    for part in _non_zeros(values):
        groups = part.reshape(-1, 4).sum(1, dtype=torch.uint8)
        count, crowded = count + groups.sum(), crowded + (groups > 2).any()
    return int(count), bool(crowded)


def zero_pattern(values: Tensor, mask: Mask, elements: int | None = None) -> dict[str, Any]:
    """The setting under which a GPU skips the zeros within these BSR values, if they are enough.

    It must agree with `zero_pattern_of` in problem/weights/fine.cpp, or layers miss what the
    command has tuned.
    """
    if values.is_meta or not mask.blocks or any(side % _FINE_UNIT for side in mask.block):
        return {}
    count, crowded = _census(values)
    if not count:
        return {}
    if not crowded:
        return {"two_of_four": True}
    percent = -(-100 * count // (_PERCENT_STEP * (elements or covered(mask)))) * _PERCENT_STEP
    return {"nonzero_percent": percent} if percent <= _MAX_PERCENT else {}


def _lie_singly(matrix: Tensor, count: int) -> bool:
    """Whether its non-zeros, which are so many, fill neither whole rows nor whole columns."""
    across, down = (int(non_zero_grid(matrix, pair).count_nonzero()) for pair in ((1, 2), (2, 1)))
    return 8 * across > 5 * count and 20 * down > 11 * count


def is_pruned_within(values: Tensor, mask: Mask, rows: int) -> bool:
    """Whether single weights were pruned from these BSR values. The mask stacks matrices of `rows`.

    Zeros that training has yet to fill must not pass for that: those of new blocks, of whole rows
    or columns, or beside a diagonal. In a wider type than 16 bits, only 2:4 is sure enough.
    """
    if values.is_meta or not mask.blocks:
        return False
    counts = torch.cat([part.sum((1, 2)) for part in _non_zeros(values)]).cpu().numpy()
    count, elements = (
        int(counts.sum()),
        covered(mask._with_places(mask._places()[counts > 0]), rows),
    )
    if 4 * count <= elements or 100 * count > _MAX_PERCENT * elements:
        return False
    height, width = mask.block
    can_skip = values.itemsize == 2 and height % _FINE_UNIT == width % _FINE_UNIT == 0
    is_two_of_four = width % 4 == 0 and not _census(values)[1]
    return (can_skip or is_two_of_four) and _lie_singly(values.reshape(-1, width), count)


def covered(mask: Mask, rows: int | None = None) -> int:
    """The elements of the stored blocks, without what lies past a ragged edge.

    If the mask is a stack, `rows` are those of each matrix.
    """
    rows, cols, (height, width) = rows or mask.shape[0], mask.shape[1], mask.block
    down, across = np.divmod(mask._places(), mask.grid[1])
    down %= -(-rows // height)
    sides = (rows - down * height).clip(max=height), (cols - across * width).clip(max=width)
    return int((sides[0] * sides[1]).sum())


def is_scattered(dense: Tensor) -> bool:
    """Whether its non-zeros lie one by one, and are many; as in problem/weights/fine.cpp."""
    if min(dense.shape) < FINE_SIDE:
        return False
    count = count_non_zero(dense)
    return (
        4 * count >= dense.numel()
        and 100 * count <= _MAX_PERCENT * dense.numel()
        and _lie_singly(dense, count)
    )
