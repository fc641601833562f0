"""The suite `gated`: SwiGLU in one kernel, against our two products and a third kernel."""

import copy
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import triton
from torch import Tensor

import maskforge
from contest import checked_replay, part_grids, peer_us, run_cases, save_grids, sets_for
from floor import floor_us
from ours import Maskforge
from problem import Problem, Replay, rested_us
from report import CaseResult
from suites import Case, Pattern
from triton_kernels import silu_times

SIZE, BLOCK, DENSITY = 4096, 64, 0.25
# The elements of a program, and its warps.
JOIN_SETTINGS = ((256, 1), (1024, 4), (2048, 4), (8192, 8))


def cases() -> list[Case]:
    return [Case(f"m{m}", m, BLOCK, Pattern(2 * SIZE, SIZE, DENSITY)) for m in (16, 4096)]


def _measure(ours: Maskforge, case: Case) -> CaseResult:
    g, u = (Problem(case.batch, BLOCK, grid) for grid in part_grids(ours, case, 2))
    g.values /= (SIZE * DENSITY) ** 0.5  # so that the activation bends
    moved_bytes = 2 * (g.values.numel() + u.values.numel() + g.m * (g.n + g.k))
    sets = sets_for(moved_bytes)
    x = [g.x[0].clone() for _ in range(sets)]
    expected = torch.nn.functional.silu(g.expected) * (x[0].double() @ u.dense.double().T)
    parts = [
        maskforge.matrix(p.values, mask=maskforge.Mask.from_grid(p.grid, BLOCK)) for p in (g, u)
    ]
    gates, ups = ([copy.copy(part) for _ in range(sets)] for part in parts)
    fused = [maskforge.GatedMatrix(*parts) for _ in range(sets)]
    us = rested_us(
        checked_replay(lambda i: fused[i].linear(x[i], activation="silu"), sets, expected)
    )

    def separate(setting: tuple[int, int]) -> Replay:
        def product(i: int) -> Tensor:
            # The intermediates do not rotate, so they stay in L2 as far as they fit.
            gate, up = gates[i].linear(x[i], out=g.y[0]), ups[i].linear(x[i], out=u.y[0])
            y, (chunk, warps) = torch.empty_like(gate), setting
            silu_times[(triton.cdiv(y.numel(), chunk),)](gate, up, y, chunk, num_warps=warps)
            return y

        return checked_replay(product, sets, expected)

    return {
        "id": case.id,
        "us": us,
        "family": fused[0].kernels[0].family,
        "peers": {"separate": peer_us("separate", JOIN_SETTINGS, separate)},
        "floor_us": floor_us(moved_bytes, g.flop + u.flop),
    }


def run(ours: Maskforge, chosen: Sequence[Case]) -> Iterator[Any]:
    files = save_grids(ours, "gated", part_grids(ours, chosen[0], 2))
    common = {"block": BLOCK, "batches": [case.batch for case in chosen]}
    layers: list[dict[str, Any]] = [
        {"name": "fused", "op": "gated", "masks": files, "activation": "silu", **common},
        {"name": "gate", "file": files[0], **common},
        {"name": "up", "file": files[1], **common},
    ]
    return run_cases(ours, layers, chosen, _measure)
