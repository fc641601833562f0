"""Dense and sparse matrices of any library, as a list of entries in host memory."""

import dataclasses
import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

from . import _native
from ._errors import InputError
from ._frameworks import to_host


@dataclasses.dataclass(frozen=True)
class Entries:
    """In any order. Those at the same place add up."""

    shape: tuple[int, int]
    rows: NDArray[np.int64]
    cols: NDArray[np.int64]
    values: NDArray[Any]
    dtype: str | None  # if the source has one of the four types
    block: tuple[int, int] | None = None  # of a BSR source

    def count(self) -> int:
        """The non-zeros of a dense matrix, or the stored entries of a sparse one."""
        return len(self.rows)

    def places(self, block: tuple[int, int]) -> NDArray[np.int64]:
        """The index of each entry's block in the flattened grid."""
        return self.rows // block[0] * -(-self.shape[1] // block[1]) + self.cols // block[1]


def _shape_of(source: Any) -> tuple[int, int]:
    if len(source.shape) != 2:
        raise InputError(f"got the shape {tuple(source.shape)}, but a matrix has 2 dimensions")
    return _native.pair("shape", tuple(source.shape))


def _of_sparse(source: Any, rows: Any, cols: Any, values: Any, block: Any) -> Entries:
    host, dtype = to_host(values)
    rows, cols = (to_host(each)[0].astype(np.int64) for each in (rows, cols))
    shape = _shape_of(source)
    for indices, side in zip((rows, cols), shape, strict=True):
        if indices.size > 0 and not 0 <= indices.min() <= indices.max() < side:
            raise InputError(f"the sparse matrix has an entry outside its shape {shape}")
    return Entries(shape, rows, cols, host, dtype, block)


def _of_scipy(source: Any) -> Entries:
    _shape_of(source)
    coo = source.tocoo()
    return _of_sparse(source, coo.row, coo.col, coo.data, getattr(source, "blocksize", None))


def _of_torch(source: Any, torch: Any) -> Entries:
    _shape_of(source)
    source = source.detach().cpu()
    if source.dense_dim() > 0:
        source = source.to_dense().to_sparse()
    blocked = source.layout in (torch.sparse_bsr, torch.sparse_bsc)
    block = tuple(source.values().shape[1:]) if blocked else None
    coo = source.to_sparse(layout=torch.sparse_coo).coalesce()
    rows, cols = coo.indices()
    return _of_sparse(source, rows, cols, coo.values(), block)


def is_sparse(source: Any) -> bool:
    sparse, torch = sys.modules.get("scipy.sparse"), sys.modules.get("torch")
    if torch and isinstance(source, torch.Tensor):
        return bool(source.layout != torch.strided)
    return bool(sparse and sparse.issparse(source))


def entries_of(source: Any) -> Entries:
    """The stored entries of a sparse matrix, zero or not, or the non-zeros of a dense one."""
    if is_sparse(source):
        if hasattr(source, "tocoo"):
            return _of_scipy(source)
        return _of_torch(source, sys.modules["torch"])
    dense, dtype = to_host(source)
    shape = _shape_of(dense)
    rows, cols = np.nonzero(dense)
    return Entries(shape, rows, cols, dense[rows, cols], dtype)
