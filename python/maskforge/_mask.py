"""Which blocks of a matrix are stored."""

import ctypes
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from . import _native, _numbers
from ._entries import DenseEntries, Entries, distinct, entries_of, rows_of
from ._entries import grid_of as grid_of
from ._errors import InputError
from ._frameworks import sliceable, to_host
from ._value_check import check_values

Sides = int | Sequence[int]


def _indices(name: str, given: ArrayLike, dtype: Any) -> NDArray[Any]:
    numbers = to_host(given)[0]
    if numbers.ndim != 1 or (numbers.size > 0 and numbers.dtype.kind not in "iu"):
        raise InputError(f"{name} must be a list of whole numbers")
    converted = np.ascontiguousarray(numbers, dtype)
    if not np.array_equal(converted, numbers):
        raise InputError(f"{name} holds a number that is too large")
    return converted


class Mask:
    """Which blocks of a matrix are stored. Rows are outputs, and columns are inputs.

    Edge blocks may be ragged. A mask never changes.
    """

    shape: tuple[int, int]
    block: tuple[int, int]
    grid: tuple[int, int]  # the numbers of block rows and block columns
    blocks: int  # how many are stored
    row_start: NDArray[np.int64]
    columns: NDArray[np.int32]
    hash: str  # over shape, block and pattern; the same on every machine and in every release
    _handle: ctypes.c_void_p
    _entries: int | None  # of the matrix that it was made from; see _token_masks
    _attention: dict[tuple[int, ...], Any]  # see torch._attention_mask.of_numbers
    _number: int

    def __init__(self, source: Any, block: Sides | None = None) -> None:
        """Stores each block that holds a non-zero of a dense matrix, or an entry of a sparse one.

        NaN, the infinities and an additive attention mask are refused, as in files.

        Args:
            source: An array of any framework, or a sparse matrix of SciPy or PyTorch.
            block: By default a BSR matrix's own, else it is detected.
        """
        entries = entries_of(source)
        self._adopt(Mask._of_entries(entries, block)._handle, entries.count())

    @staticmethod
    def from_grid(grid: ArrayLike, block: Sides, shape: Sequence[int] | None = None) -> "Mask":
        """Each non-zero of `grid` stands for a block. Give `shape` for ragged edges."""
        stored = sliceable(grid)
        sides = _native.pair("block", block)
        counts = tuple(stored.shape)
        if len(counts) != 2:
            raise InputError(f"the grid has the shape {counts}, but needs 2 dimensions")
        whole = _native.pair("shape", shape or np.multiply(counts, sides).tolist())
        if grid_of(whole, sides) != counts:
            raise InputError(
                f"{whole} in blocks of {sides} has a grid of {grid_of(whole, sides)}, "
                f"but got {counts}"
            )
        entries = DenseEntries(stored)
        check_values(entries.parts(), entries.shape)
        return Mask.from_indices(whole, sides, *entries.blocks((1, 1)))

    @staticmethod
    def from_indices(
        shape: Sequence[int], block: Sides, row_start: ArrayLike, columns: ArrayLike
    ) -> "Mask":
        """From BSR's `indptr` and `indices`. Each row's columns must ascend."""
        whole, sides = _native.pair("shape", shape), _native.pair("block", block)
        starts = _indices("row_start", row_start, np.int64)
        indices = _indices("columns", columns, np.int32)
        rows = grid_of(whole, sides)[0]
        if len(starts) != rows + 1 or starts[-1] != len(indices):
            raise InputError(
                f"{whole} in blocks of {sides} needs {rows + 1} row starts that end at the number "
                f"of columns, {len(indices)}"
            )
        return Mask._create(
            "mask_create",
            _native.Shape(*whole),
            _native.Shape(*sides),
            starts.ctypes,
            indices.ctypes,
        )

    @staticmethod
    def load(
        file: _native.Path,
        block: Sides | None = None,
        *,
        grid: bool = False,
        transpose: bool = False,
    ) -> "Mask":
        """Reads a mask or weight file, or a checkpoint's tensor as "FILE:NAME"."""
        options = _native.load_options(block, grid, transpose)
        return Mask._create("mask_load", _native.path_bytes(file), options)

    def save(self, file: _native.Path, *, grid: bool = False) -> None:
        """Writes elements, or one entry for each block, in the format that the extension names."""
        _native.call("mask_save", self._handle, _native.path_bytes(file), int(grid))

    @property
    def density(self) -> float:
        return self.blocks / (self.grid[0] * self.grid[1])

    def to_grid(self) -> NDArray[np.bool_]:
        """True for each stored block."""
        grid = np.zeros(self.grid, bool)
        grid.flat[self._places()] = True
        return grid

    def __setattr__(self, name: str, value: Any) -> None:
        raise AttributeError("a mask never changes")

    def __eq__(self, other: object) -> bool:
        return self.hash == other.hash if isinstance(other, Mask) else NotImplemented

    def __hash__(self) -> int:
        return hash(self.hash)

    def __reduce__(self) -> tuple[Any, ...]:
        arguments = self.shape, self.block, self.row_start, self.columns
        if self._entries is None:
            return Mask.from_indices, arguments
        return Mask._with_entries, (Mask.from_indices(*arguments), self._entries)

    def __repr__(self) -> str:
        return f"Mask(shape={self.shape}, block={self.block}, density={self.density:.3g})"

    def _places(self) -> NDArray[np.int64]:
        """The index of each stored block in the flattened grid. They ascend."""
        rows = np.repeat(np.arange(self.grid[0], dtype=np.int64), np.diff(self.row_start))
        places: NDArray[np.int64] = rows * self.grid[1] + self.columns
        return places

    def _find(self, places: NDArray[np.int64]) -> NDArray[np.int64]:
        """For each place in the grid, the number of its block, or -1 if none is stored there."""
        own = self._places()
        index = np.searchsorted(own, places)
        return np.where(np.append(own, -1)[index] == places, index, -1)

    def _with_places(self, places: NDArray[np.int64]) -> "Mask":
        return Mask._of_places(self.shape, self.block, places)

    @staticmethod
    def _of_places(
        shape: tuple[int, int], block: tuple[int, int], places: NDArray[np.int64]
    ) -> "Mask":
        """They may come in any order, and repeat."""
        return Mask.from_indices(shape, block, *rows_of(distinct(places), grid_of(shape, block)))

    @staticmethod
    def _of_entries(entries: Entries, block: Sides | None) -> "Mask":
        sides = entries.block if block is None else _native.pair("block", block)
        weighted = check_values(entries.parts(), entries.shape)
        if sides is None:
            row_start, bounds = entries.runs()
            runs = _native.Shape(*entries.shape), row_start.ctypes, bounds.ctypes
            found = _native.fill("detect_block_of_runs", _native.Shape(), *runs, int(weighted))
            sides = found.rows, found.cols
        return Mask.from_indices(entries.shape, sides, *entries.blocks(sides))

    @staticmethod
    def _create(function: str, *arguments: Any) -> "Mask":
        mask = object.__new__(Mask)
        mask._adopt(_native.create("mask", function, *arguments))
        return mask

    def _with_entries(self, entries: int | None) -> "Mask":
        mask = object.__new__(Mask)
        mask._adopt(self._handle, entries)
        return mask

    def _adopt(self, handle: ctypes.c_void_p, entries: int | None = None) -> None:
        info = _native.fill("mask_get_info", _native.MaskInfo(), handle)
        entries = (info.entries or None) if entries is None else entries
        own = vars(self)
        for name in ("shape", "block", "grid"):
            own[name] = getattr(info, name).rows, getattr(info, name).cols
        own["blocks"], own["hash"] = info.blocks, info.hash.decode()
        own["row_start"] = _native.view(handle, info.row_start, np.int64, info.grid.rows + 1)
        own["columns"] = _native.view(handle, info.columns, np.int32, info.blocks)
        own.update(_handle=handle, _entries=entries, _attention={})
        own["_number"] = _numbers.register(self, info.hash, entries)


def checked_mask(mask: object) -> Mask:
    if not isinstance(mask, Mask):
        raise InputError(f"the mask is {type(mask).__name__}; make one with maskforge.Mask")
    return mask
