"""What a user would pick today for Y = X W^T with a block-sparse W.

A peer yields one launch for each setting of its tuning parameters, and none if it cannot run a case.
"""

import ctypes
import weakref
from collections.abc import Callable, Iterator
from functools import cache, partial

import torch
import triton
from torch.sparse._triton_ops import bsr_dense_addmm

from problem import COLD_BYTES, Launch, Problem
from triton_kernels import block_row_product


def cublas(p: Problem) -> Iterator[Launch]:
    w = [p.dense.clone() for _ in range(min(p.sets, 2 + COLD_BYTES // p.dense.nbytes))]
    yield lambda i: torch.mm(p.x[i], w[i % len(w)].T, out=p.y[i])


def torch_bsr(p: Problem) -> Iterator[Launch]:
    """PyTorch's own Triton kernel for BSR tensors."""
    if min(p.block, p.m) < 16:
        return
    start, cols = p.row_start.int(), p.cols.int()
    w = [torch.sparse_bsr_tensor(start, cols, values, (p.n, p.k)) for values in p.copies(p.values)]

    def launch(tile: int, warps: int, i: int) -> None:
        meta = {"SPLIT_N": p.m // tile, "GROUP_SIZE_ROW": 4, "num_stages": 3, "num_warps": warps}
        bsr_dense_addmm(p.y[i].T, w[i], p.x[i].T, beta=0, out=p.y[i].T, meta=meta, skip_checks=True)

    settings = [(64, 2), (128, 4), (256, 4), (256, 8)] + ([(32, 2)] if p.m <= 256 else [])
    for tile, warps in sorted({(min(tile, p.m), warps) for tile, warps in settings}):
        yield partial(launch, tile, warps)


def triton_rows(p: Problem) -> Iterator[Launch]:
    """A plain BSR kernel: what a skilled user writes in an afternoon."""
    if p.block < 16:
        return
    w, start, cols = p.copies(p.values), p.row_start.int(), p.cols.int()

    def launch(tile: int, warps: int, stages: int, i: int) -> None:
        block_row_product[(p.n // p.block, triton.cdiv(p.m, tile))](
            *(p.x[i], w[i], p.y[i], start, cols, p.m, p.n, p.k, p.block, tile),
            num_warps=warps,
            num_stages=stages,
        )

    small = [(16, 4, 5), (16, 2, 9), (32, 4, 7)]
    large = [(64, 4, 5), (128, 4, 3), (128, 4, 5), (256, 4, 5), (256, 8, 5)]
    for setting in (small if p.m <= 256 else []) + (large if p.m > 32 else []):
        yield partial(launch, *setting)


@cache
def _cusparse() -> tuple[ctypes.CDLL, ctypes.c_void_p]:
    library, handle = ctypes.CDLL("libcusparse.so.12"), ctypes.c_void_p()
    _check(library.cusparseCreate(ctypes.byref(handle)))
    return library, handle


def _check(status: int) -> None:
    if status != 0:
        raise RuntimeError(f"cuSPARSE returned status {status}")


def _pointer(tensor: torch.Tensor) -> ctypes.c_void_p:
    return ctypes.c_void_p(tensor.data_ptr())


class _BlockedEll:
    """cuSPARSE's Blocked-ELL product. Rows are padded to the longest, with the column -1."""

    # Enumerators of cusparse.h and library_types.h.
    BF16, F32, INDEX_32, COLUMN_MAJOR, ALGORITHM = 14, 0, 2, 1, 13

    def __init__(self, p: Problem) -> None:
        self.library, self.handle = _cusparse()
        width = int(p.grid.sum(1).max())
        slot = torch.arange(len(p.rows), device="cuda") - p.row_start[p.rows]
        self.cols = torch.full((len(p.grid), width), -1, device="cuda", dtype=torch.int32)
        self.cols[p.rows, slot] = p.cols.int()
        values = p.values.new_zeros(len(p.grid), width, p.block, p.block)
        values[p.rows, slot] = p.values
        self.values = p.copies(values.permute(0, 2, 1, 3).contiguous())
        self.scratch = torch.empty(64 << 20, device="cuda", dtype=torch.uint8)
        self.operands = [
            (self._sparse(p, width, w), self._dense(x), self._dense(y))
            for w, x, y in zip(self.values, p.x, p.y, strict=True)
        ]

    def _sparse(self, p: Problem, width: int, values: torch.Tensor) -> ctypes.c_void_p:
        made = ctypes.c_void_p()
        sizes = map(ctypes.c_int64, (p.n, p.k, p.block, width * p.block))
        arrays = _pointer(self.cols), _pointer(values)
        create = self.library.cusparseCreateBlockedEll
        _check(create(ctypes.byref(made), *sizes, *arrays, self.INDEX_32, 0, self.BF16))
        weakref.finalize(self, self.library.cusparseDestroySpMat, made)
        return made

    def _dense(self, matrix: torch.Tensor) -> ctypes.c_void_p:
        made = ctypes.c_void_p()
        sizes = map(ctypes.c_int64, (matrix.shape[1], matrix.shape[0], matrix.shape[1]))
        create = self.library.cusparseCreateDnMat
        _check(create(ctypes.byref(made), *sizes, _pointer(matrix), self.BF16, self.COLUMN_MAJOR))
        weakref.finalize(self, self.library.cusparseDestroyDnMat, made)
        return made

    def __call__(self, i: int) -> None:
        w, x, y = self.operands[i]
        one, zero = ctypes.byref(ctypes.c_float(1)), ctypes.byref(ctypes.c_float(0))
        stream = ctypes.c_void_p(torch.cuda.current_stream().cuda_stream)
        _check(self.library.cusparseSetStream(self.handle, stream))
        rest = self.F32, self.ALGORITHM, _pointer(self.scratch)
        _check(self.library.cusparseSpMM(self.handle, 0, 0, one, w, x, zero, y, *rest))


def cusparse(p: Problem) -> Iterator[Launch]:
    if p.grid.any():
        yield _BlockedEll(p)


PEERS: dict[str, Callable[[Problem], Iterator[Launch]]] = {
    "cublas": cublas,
    "cusparse": cusparse,
    "torch_bsr": torch_bsr,
    "triton": triton_rows,
}
