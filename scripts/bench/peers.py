"""What a user would pick today for Y = X W^T with a block-sparse W.

A peer yields one launch for each setting of its parameters, and none if it cannot run a case.
"""

from collections.abc import Callable, Iterator
from functools import partial

import torch
import triton
from torch.sparse._triton_ops import bsr_dense_addmm

import cusparse
from problem import COLD_BYTES, Launch, Problem
from triton_kernels import block_row_product


def cublas(p: Problem) -> Iterator[Launch]:
    # The sets after the last whole round get copies of their own, or the next round would find
    # theirs in L2.
    cold = [p.dense.clone() for _ in range(min(p.sets, 2 + COLD_BYTES // p.dense.nbytes))]
    rounds, rest = divmod(p.sets, len(cold))
    w = cold * rounds + [p.dense.clone() for _ in range(rest)]
    yield lambda i: torch.mm(p.x[i], w[i].T, out=p.y[i])


def torch_bsr(p: Problem) -> Iterator[Launch]:
    """PyTorch's own Triton kernel for BSR tensors."""
    if min(p.block, p.m) < 16:
        return
    start, cols = p.row_start.int(), p.cols.int()
    w = [torch.sparse_bsr_tensor(start, cols, values, (p.n, p.k)) for values in p.copies(p.values)]

    def launch(tile: int, warps: int, i: int) -> None:
        tiles = triton.cdiv(p.m, tile)
        x, y = p.padded_x[i][: tiles * tile].T, p.padded_y[i][: tiles * tile].T
        meta = {"SPLIT_N": tiles, "GROUP_SIZE_ROW": 4, "num_stages": 3, "num_warps": warps}
        bsr_dense_addmm(y, w[i], x, beta=0, out=y, meta=meta, skip_checks=True)

    settings = [(64, 2), (128, 4), (256, 4), (256, 8)] + ([(32, 2)] if p.m <= 512 else [])
    widest = triton.next_power_of_2(p.m)
    for tile, warps in sorted({(min(tile, widest), warps) for tile, warps in settings}):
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
    for setting in (small if p.m <= 512 else []) + (large if p.m > 32 else []):
        yield partial(launch, *setting)


PEERS: dict[str, Callable[[Problem], Iterator[Launch]]] = {
    "cublas": cublas,
    "cusparse": cusparse.blocked_ell,
    "torch_bsr": torch_bsr,
    "triton": triton_rows,
    "cusparse_csr": cusparse.csr,
}


def peers_of(suite: str) -> list[str]:
    return [name for name in PEERS if name != "cusparse_csr" or suite == "odd"]
