"""Dense and sparse matrices of any library, read a small part at a time.

Memory thus follows the result, and not the source's size or its number of entries.
"""

import abc
import math
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from . import _native
from ._errors import InputError
from ._frameworks import sliceable, to_host
from ._value_check import Part

if TYPE_CHECKING:
    from ._mask import Mask

Pair = tuple[int, int]
Indices = NDArray[np.int64]
Rows = tuple[Indices, NDArray[np.int32]]  # as CSR's indptr and indices

_TILE = 2**16  # elements of a dense matrix
_CHUNK = 2**13  # entries of a sparse one


def grid_of(shape: Pair, block: Pair) -> Pair:
    return -(-shape[0] // block[0]), -(-shape[1] // block[1])


def distinct(numbers: Indices) -> Indices:
    """In ascending order."""
    ordered = np.sort(numbers)
    is_new = np.ones(len(ordered), bool)
    is_new[1:] = ordered[1:] != ordered[:-1]
    return ordered[is_new]


def rows_of(places: Indices, grid: Pair) -> Rows:
    """From ascending indices in the flattened grid."""
    starts = np.searchsorted(places, np.arange(grid[0] + 1) * grid[1])
    return starts, (places % grid[1]).astype(np.int32)


class Entries(abc.ABC):
    """The stored entries of a sparse matrix, zero or not, or the non-zeros of a dense one."""

    block: Pair | None = None  # of a BSR source

    def __init__(self, shape: Any, values: Any) -> None:
        if len(shape) != 2:
            raise InputError(f"got the shape {tuple(shape)}, but a matrix has 2 dimensions")
        self.shape = _native.pair("shape", tuple(shape))
        nothing, self.dtype = to_host(values[:0])  # `dtype` is None unless it is one of the four
        self.is_complex = nothing.dtype.kind == "c"

    @abc.abstractmethod
    def parts(self) -> Iterator[Part]:
        """None of them is empty."""

    @abc.abstractmethod
    def count(self) -> int: ...

    @abc.abstractmethod
    def runs(self) -> Rows:
        """For each run of entries in a row, its first column and the one after its last."""

    @abc.abstractmethod
    def blocks(self, block: Pair) -> Rows:
        """Those that hold an entry."""

    @abc.abstractmethod
    def fill(self, values: NDArray[Any], mask: "Mask") -> None:
        """Writes the entries that the mask keeps into its BSR values, which are zeros."""


class _RowBuilder:
    def __init__(self, rows: int) -> None:
        self._starts, self._columns = np.zeros(rows + 1, np.int64), bytearray()

    def add(self, top: int, left: int, flags: NDArray[np.bool_]) -> None:
        """In reading order."""
        rows, cols = np.divmod(np.flatnonzero(flags), flags.shape[1])
        self._starts[top + 1 : top + 1 + len(flags)] += np.bincount(rows, minlength=len(flags))
        self._columns += (cols + left).astype(np.int32).tobytes()

    def finish(self) -> Rows:
        return np.cumsum(self._starts), np.frombuffer(self._columns, np.int32)


class DenseEntries(Entries):
    def __init__(self, source: Any) -> None:
        self._array = sliceable(source)
        super().__init__(self._array.shape, self._array)

    def parts(self) -> Iterator[Part]:
        for top, left, tile in self._tiles((1, 1)):
            rows, cols = np.ogrid[top : top + len(tile), left : left + tile.shape[1]]
            yield Part(rows, cols, tile)

    def count(self) -> int:
        return sum(int(np.count_nonzero(tile)) for _, _, tile in self._tiles((1, 1)))

    def runs(self) -> Rows:
        bounds = _RowBuilder(self.shape[0])
        for top, _, tile in self._tiles((1, self.shape[1])):
            stored = np.zeros((len(tile), self.shape[1] + 2), bool)
            np.not_equal(tile, 0, out=stored[:, 1:-1])
            bounds.add(top, 0, stored[:, 1:] != stored[:, :-1])
        return bounds.finish()

    def blocks(self, block: Pair) -> Rows:
        blocks = _RowBuilder(grid_of(self.shape, block)[0])
        for row, col, tile in self._tiles(block):
            stored = tile != 0
            for axis in (1, 0):
                if block[axis] > 1:
                    starts = np.arange(0, tile.shape[axis], block[axis])
                    stored = np.logical_or.reduceat(stored, starts, axis)
            blocks.add(row, col, stored)
        return blocks.finish()

    def fill(self, values: NDArray[Any], mask: "Mask") -> None:
        height, width = mask.block
        for row, col, tile in self._tiles(mask.block):
            rows, cols = grid_of(tile.shape, mask.block)
            starts = mask.row_start[row : row + rows + 1]
            if cols < mask.grid[1]:  # then the tile is part of one block row
                columns = mask.columns[starts[0] : starts[1]]
                starts = starts[0] + np.searchsorted(columns, np.array([col, col + cols], np.int32))
            kept = slice(starts[0], starts[-1])
            padding = (0, rows * height - tile.shape[0]), (0, cols * width - tile.shape[1])
            whole = np.pad(tile, padding) if np.any(padding) else tile
            own_rows = np.repeat(np.arange(rows), np.diff(starts))
            blocks = whole.reshape(rows, height, cols, width)
            values[kept] = blocks[own_rows, :, mask.columns[kept] - col, :]

    def _tiles(self, block: Pair) -> Iterator[tuple[int, int, NDArray[Any]]]:
        """Whole block rows, or whole blocks of one, with the place of the first in the grid."""
        rows, cols = self.shape
        height = max(1, _TILE // (block[0] * cols)) * block[0]
        width = cols if height * cols <= _TILE else max(1, _TILE // (height * block[1])) * block[1]
        for top in range(0, rows, height):
            for left in range(0, cols, width):
                tile = to_host(self._array[top : top + height, left : left + width])[0]
                yield top // block[0], left // block[1], tile


class _SparseEntries(Entries):
    """Items of one entry, or of one block. Those at the same place add up.

    Args:
        major: Each item's row, or with `compressed` each row's first item.
        minor: Each item's column.
        by_column: Rows and columns have the other roles.
    """

    def __init__(
        self,
        shape: Any,
        major: Any,
        minor: Any,
        values: Any,
        compressed: bool = False,
        by_column: bool = False,
    ) -> None:
        super().__init__(shape, values)
        self._major, self._minor, self._values = to_host(major)[0], minor, values
        self._compressed, self._by_column = compressed, by_column
        self.block = (values.shape[1], values.shape[2]) if values.ndim == 3 else None

    def count(self) -> int:
        return self._items() * math.prod(self.block or (1, 1))

    def runs(self) -> Rows:
        pitch = self.shape[1] + 1  # so that no run goes on in the next row
        pieces = [np.empty((0, 2), np.int64)]
        for rows, cols, _ in self.parts():
            places = rows * pitch + cols
            pieces.append(_united(np.stack([places, places + 1], 1)))
        runs = np.concatenate(pieces)
        pieces.clear()
        return rows_of(_united(runs).ravel(), (self.shape[0], pitch))

    def blocks(self, block: Pair) -> Rows:
        grid = grid_of(self.shape, block)
        pieces, fresh = [np.empty(0, np.int64)], 0
        for rows, cols, _ in self.parts():
            pieces.append(distinct(rows // block[0] * grid[1] + cols // block[1]))
            fresh += len(pieces[-1])
            # Shuffled entries name the same blocks again and again.
            if fresh > len(pieces[0]):
                pieces, fresh = [distinct(np.concatenate(pieces))], 0
        return rows_of(distinct(np.concatenate(pieces)), grid)

    def fill(self, values: NDArray[Any], mask: "Mask") -> None:
        (height, width), flat = mask.block, values.reshape(-1)
        stored = np.append(mask._places(), np.iinfo(np.int64).max)
        for rows, cols, given in self.parts():
            places = rows // height * mask.grid[1] + cols // width
            index = np.searchsorted(stored, places)
            kept = stored[index] == places
            where = (index * height + rows % height) * width + cols % width
            if given.dtype == bool:  # True and True is True
                flat[where[kept & given]] = 1
            else:
                np.add.at(flat, where[kept], given[kept].astype(flat.dtype))

    def _items(self) -> int:
        return int(self._major[-1]) if self._compressed else len(self._major)

    def parts(self) -> Iterator[Part]:
        height, width = self.block or (1, 1)
        inner_rows, inner_cols = np.divmod(np.arange(height * width), width)
        step = max(1, _CHUNK // (height * width))
        count = self._items()
        for first in range(0, count, step):
            items = slice(first, min(first + step, count))
            if self._compressed:
                numbers = np.arange(items.start, items.stop, dtype=self._major.dtype)
                major = np.searchsorted(self._major, numbers, "right") - 1
            else:
                major = self._major[items].astype(np.int64)
            minor = to_host(self._minor[items])[0].astype(np.int64)
            tops, lefts = (minor, major) if self._by_column else (major, minor)
            rows = (tops[:, None] * height + inner_rows).ravel()
            cols = (lefts[:, None] * width + inner_cols).ravel()
            for indices, side in zip((rows, cols), self.shape, strict=True):
                if not 0 <= indices.min() <= indices.max() < side:
                    raise InputError(
                        f"the sparse matrix has an entry outside its shape {self.shape}"
                    )
            yield Part(rows, cols, to_host(self._values[items])[0].ravel())


def _united(runs: Indices) -> Indices:
    """Joins the rows (begin, end) that touch or overlap, in ascending order. Sorts in place."""
    runs.sort(axis=0)
    apart = np.ones(len(runs) + 1, bool)
    apart[1:-1] = runs[1:, 0] > runs[:-1, 1]
    return np.stack([runs[apart[:-1], 0], runs[apart[1:], 1]], 1)


def _of_scipy(source: Any) -> Entries:
    if source.format in ("csr", "csc", "bsr"):
        parts = source.indptr, source.indices, source.data
        return _SparseEntries(source.shape, *parts, True, source.format == "csc")
    coo = source.tocoo(copy=False)
    return _SparseEntries(source.shape, coo.row, coo.col, coo.data)


def _of_torch(source: Any, torch: Any) -> Entries:
    source = source.detach().cpu()
    if source.dim() != 2 or source.dense_dim() > 0:
        return DenseEntries(source.to_dense() if source.dim() == 2 else source)
    if source.layout == torch.sparse_coo:
        rows, cols = source._indices()
        return _SparseEntries(source.shape, rows, cols, source._values())
    by_column = source.layout in (torch.sparse_csc, torch.sparse_bsc)
    major = source.ccol_indices() if by_column else source.crow_indices()
    minor = source.row_indices() if by_column else source.col_indices()
    return _SparseEntries(source.shape, major, minor, source.values(), True, by_column)


def is_sparse(source: Any) -> bool:
    sparse, torch = sys.modules.get("scipy.sparse"), sys.modules.get("torch")
    if torch and isinstance(source, torch.Tensor):
        return bool(source.layout != torch.strided)
    return bool(sparse and sparse.issparse(source))


def entries_of(source: Any) -> Entries:
    if not is_sparse(source):
        return DenseEntries(source)
    if hasattr(source, "tocoo"):
        return _of_scipy(source)
    return _of_torch(source, sys.modules["torch"])
