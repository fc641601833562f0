"""The suite `experts`: one grouped product, against `torch._grouped_mm`."""

import copy
from collections.abc import Iterator, Sequence
from itertools import pairwise, product
from typing import Any

import numpy as np
import torch

import maskforge
import maskforge.torch as mft
from contest import checked_replay, part_grids, peer_us, run_cases, save_grids, sets_for
from floor import floor_us
from ours import Maskforge
from problem import rested_us
from report import CaseResult
from suites import Case, Pattern

EXPERTS, ROWS, COLS, BLOCK = 32, 2048, 4096, 128


def cases() -> list[Case]:
    return [
        Case(f"r{rows}/{routing}/d{density}", rows, BLOCK, Pattern(EXPERTS * ROWS, COLS, density))
        for rows, routing, density in product((128, 16384), ("even", "skewed"), (1, 0.25))
    ]


def _is_dense(case: Case) -> bool:
    return case.id.endswith("/d1")


def _counts(case: Case, seed: int) -> np.ndarray:
    """Each row draws an expert: all alike, or the n-th with a weight of 1 / n."""
    random = np.random.default_rng(seed)
    weights = 1 / random.permutation(np.arange(1.0, EXPERTS + 1)) ** ("skewed" in case.id)
    return random.multinomial(case.batch, weights / weights.sum())


def _layer(ours: Maskforge, case: Case) -> mft.GroupedLinear:
    if _is_dense(case):
        return mft.GroupedLinear.dense(EXPERTS, COLS, ROWS, device="cuda", dtype=torch.bfloat16)
    masks = [maskforge.Mask.from_grid(grid, BLOCK) for grid in part_grids(ours, case, EXPERTS)]
    return mft.GroupedLinear(masks, device="cuda", dtype=torch.bfloat16)


def _measure(ours: Maskforge, case: Case) -> CaseResult:
    layer, counts = _layer(ours, case), _counts(case, ours.seed)
    values = np.array([mask.blocks * mask.block[0] * mask.block[1] for mask in layer.masks])
    moved_bytes = 2 * int(values[counts > 0].sum() + case.batch * (ROWS + COLS))
    sets = sets_for(moved_bytes)
    layers = [layer, *(copy.deepcopy(layer) for _ in range(sets - 1))]
    dense = [each.to_dense() for each in layers]
    x = [torch.randn(case.batch, COLS, device="cuda").bfloat16() for _ in range(sets)]
    ends = torch.tensor(counts.cumsum(), device="cuda", dtype=torch.int32)
    runs = zip(dense[0], pairwise([0, *ends.tolist()]), strict=True)
    expected = torch.cat([x[0][begin:end].double() @ w.double().T for w, (begin, end) in runs])

    def grouped_mm(i: int) -> torch.Tensor:
        return torch._grouped_mm(x[i], dense[i].transpose(1, 2), offs=ends)

    us = rested_us(checked_replay(lambda i: layers[i](x[i], ends), sets, expected))
    peer = peer_us("grouped_mm", [None], lambda _: checked_replay(grouped_mm, sets, expected))
    return {
        "id": case.id,
        "us": us,
        "family": layer.kernels[0].family,
        "peers": {"grouped_mm": peer},
        "floor_us": floor_us(moved_bytes, 2 * int(values @ counts)),
    }


def run(ours: Maskforge, chosen: Sequence[Case]) -> Iterator[Any]:
    layers = []
    for is_dense, case in {_is_dense(case): case for case in chosen}.items():
        batches = sorted({each.batch for each in chosen if _is_dense(each) == is_dense})
        if is_dense:
            files, block = (
                save_grids(ours, "dense", [np.ones((1, 1), bool)]) * EXPERTS,
                [ROWS, COLS],
            )
        else:
            files, block = (
                save_grids(ours, "expert", part_grids(ours, case, EXPERTS)),
                [BLOCK, BLOCK],
            )
        name = "dense" if is_dense else "sparse"
        layers.append(
            {"name": name, "op": "experts", "masks": files, "block": block, "batches": batches}
        )
    return run_cases(ours, layers, chosen, _measure)
