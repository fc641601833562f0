"""The suite `training`: a whole step through PyTorch's autograd, and dW alone."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
import triton
from torch import Tensor

import maskforge
import maskforge.torch as mft
from floor import floor_us
from ours import Maskforge
from problem import Problem, Replay, check_close, median_us, rested_us
from report import CaseResult
from suites import Case
from triton_kernels import block_gradient, block_row_product

# Tile, warps and stages.
ROW_SETTINGS = ((64, 4, 5), (128, 4, 3), (128, 4, 5), (256, 4, 5), (256, 8, 5), (128, 8, 3))
GRADIENT_SETTINGS = ((32, 4, 6), (64, 2, 4), (64, 4, 4), (64, 8, 4), (128, 4, 3), (128, 8, 3))

# Gives y, and the weights that it came from, for a buffer set and its x.
Forward = Callable[[int, Tensor], tuple[Tensor, Tensor]]


class TritonKernels:
    """The three products, each with its fastest setting."""

    def __init__(self, p: Problem, dy: list[Tensor]) -> None:
        self.p, self.rows, self.cols = p, p.rows.int(), p.cols.int()
        order = torch.argsort(p.cols, stable=True)
        col_start = torch.searchsorted(p.cols[order], torch.arange(p.k // p.block + 1).cuda())
        by_rows = (p.row_start.int(), self.cols, None)
        by_cols = (col_start.int(), self.rows[order], order.int())
        w = p.copies(p.values)
        self.forward = self._best(partial(self._product, by_rows, p.n), ROW_SETTINGS, p.x, w)
        self.dx = self._best(partial(self._product, by_cols, p.k), ROW_SETTINGS, dy, w)
        self.dw = self._best(self._gradient, GRADIENT_SETTINGS, p.x, dy)

    def _best(
        self, kernel: Callable[..., Tensor], settings: Any, a: list[Tensor], b: list[Tensor]
    ) -> Callable[[Tensor, Tensor], Tensor]:
        def time_us(call: Callable[[Tensor, Tensor], Tensor]) -> float:
            try:
                return median_us(self.p.replay(lambda i: call(a[i], b[i])), 3)
            except triton.OutOfResources:
                return math.inf

        return min((partial(kernel, setting) for setting in settings), key=time_us)

    def _product(self, tables: Any, n: int, setting: Any, x: Tensor, w: Tensor) -> Tensor:
        (start, cols, index), (tile, warps, stages), (m, k) = tables, setting, x.shape
        y = x.new_empty(m, n)
        block_row_product[(n // self.p.block, m // tile)](
            x,
            w,
            y,
            start,
            cols,
            m,
            n,
            k,
            self.p.block,
            tile,
            index,
            num_warps=warps,
            num_stages=stages,
        )
        return y

    def _gradient(self, setting: Any, x: Tensor, dy: Tensor) -> Tensor:
        p, (tile, warps, stages) = self.p, setting
        dw = torch.empty_like(p.values)
        block_gradient[(len(dw),)](
            x,
            dy,
            dw,
            self.rows,
            self.cols,
            p.m,
            p.n,
            p.k,
            p.block,
            tile,
            num_warps=warps,
            num_stages=stages,
        )
        return dw


class TritonLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, w: Tensor, kernels: TritonKernels) -> Tensor:
        ctx.kernels = kernels
        ctx.save_for_backward(x, w)
        return kernels.forward(x, w)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, w = ctx.saved_tensors
        dx = ctx.kernels.dx(dy, w) if ctx.needs_input_grad[0] else None
        return dx, ctx.kernels.dw(x, dy), None


class Contest:
    def __init__(self, p: Problem) -> None:
        self.p, self.dy = p, p.copies(torch.randn_like(p.y[0]))
        x, dy = p.x[0].double(), self.dy[0].double()
        self.expected = p.expected, dy @ p.dense.double(), self._blocks(dy.T @ x)

    def _blocks(self, dw: Tensor) -> Tensor:
        p = self.p
        if dw.dim() == 3:
            return dw
        return dw.view(p.n // p.block, p.block, -1, p.block)[p.rows, :, p.cols]

    def _time_us(self, launch: Callable[[int], tuple[Tensor, ...]]) -> float:
        *others, dw = launch(0)
        results = (*others, self._blocks(dw))
        for result, expected in zip(results, self.expected[-len(results) :], strict=True):
            check_close(result, expected)
        # The results rotate through memory too, and each layer requests its kernels here.
        kept = {i: launch(i) for i in range(self.p.sets)}
        return rested_us(Replay(lambda i: kept.update({i: launch(i)}), self.p.sets))

    def step_us(self, forward: Forward) -> float:
        def launch(i: int) -> tuple[Tensor, ...]:
            x = self.p.x[i].detach().requires_grad_()
            y, w = forward(i, x)
            return y.detach(), *torch.autograd.grad(y, (x, w), self.dy[i])

        return self._time_us(launch)

    def dw_us(self, forward: Forward) -> float:
        graphs = [forward(i, x) for i, x in enumerate(self.p.x)]
        return self._time_us(
            lambda i: torch.autograd.grad(*graphs[i], self.dy[i], retain_graph=True)
        )


def _measure(ours: Maskforge, case: Case) -> Iterator[CaseResult]:
    p = ours.problem(case)
    contest = Contest(p)
    mask = maskforge.Mask.from_grid(p.grid, p.block)
    layers = [mft.BlockSparseLinear.from_dense(p.dense, mask) for _ in range(p.sets)]
    kernels = TritonKernels(p, contest.dy)
    dense = [w.requires_grad_() for w in p.copies(p.dense)]
    values = [w.requires_grad_() for w in p.copies(p.values)]
    peers: dict[str, Forward] = {
        "cublas": lambda i, x: (torch.nn.functional.linear(x, dense[i]), dense[i]),
        "triton": lambda i, x: (TritonLinear.apply(x, values[i], kernels), values[i]),
    }
    for name, time_us, products in (("step", contest.step_us, 3), ("dw", contest.dw_us, 1)):
        us = time_us(lambda i, x: (layers[i](x), layers[i].weight))
        families = {kernel.product: kernel.family for kernel in layers[0].kernels}
        yield {
            "id": f"{name}/{case.id}",
            "us": us,
            "family": ", ".join(families.values()) if products > 1 else families["weight_gradient"],
            "peers": {peer: time_us(forward) for peer, forward in peers.items()},
            "floor_us": round(products * floor_us(p.bytes, p.flop), 2),
        }


def run(ours: Maskforge, cases: Sequence[Case]) -> Iterator[CaseResult]:
    ours.tune(cases, live=True)
    maskforge.configure(database=ours.database, on_miss="fail")
    results = [result for case in cases for result in _measure(ours, case)]
    yield from sorted(results, key=lambda result: result["id"].startswith("dw"))
