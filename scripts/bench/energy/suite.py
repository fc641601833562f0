"""Tunes for energy, and then goes through all cases twice."""

import copy
import json
import sys
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import maskforge
import suites
from contest import run_cases
from energy import meter
from ours import Maskforge
from peers import cublas
from problem import Replay
from suites import Case

CASES = "b32/d0.25", "b64/d0.5", "b64/d0.25", "b64/d0.1", "b128/d0.25"
SETTLING_S, WINDOW_S = 0.3, 1.2


def cases() -> list[Case]:
    return [case for case in suites.SUITES["prefill"]() if case.id in CASES]


def _warm_up(replay: Replay) -> None:
    """Also shows whether reading the counter often changes what it counts."""
    load = meter.Load(replay)
    load.run(0.5)
    plain, aligned = load.watts(2, aligned=False), load.watts(WINDOW_S)
    print(f"cuBLAS: {plain:.0f} W over 2 s, and {aligned:.0f} W in a window", file=sys.stderr)


def _measure(so_far: list[str], ours: Maskforge, case: Case) -> dict[str, Any]:
    p = ours.problem(case)
    mask = maskforge.Mask.from_grid(p.grid, case.block)
    matrix = maskforge.matrix(p.values, mask=mask)
    matrices = [copy.copy(matrix) for _ in range(p.sets)]
    launches = {
        "maskforge": lambda i: matrices[i].linear(p.x[i], out=p.y[i]),
        "cublas": next(cublas(p)),
    }
    replays = {}
    for name, launch in launches.items():
        for i in range(p.sets):
            launch(i)  # each matrix requests its kernel before the capture
        p.check(launch)
        replays[name] = p.replay(launch)
    if not so_far:
        _warm_up(replays["cublas"])
    order = sorted(replays, reverse=case.id in so_far)  # the second run's is the other
    so_far.append(case.id)
    run = {name: meter.measure(replays[name], SETTLING_S, WINDOW_S) for name in order}
    return {"id": case.id, "family": matrices[0].kernels[0].family, "runs": [run]}


def run(ours: Maskforge, chosen: Sequence[Case]) -> Iterator[Any]:
    meter.read()  # fails before any tuning if there is no counter
    layers = [ours.layer_entry(case) | {"objective": "energy"} for case in chosen]
    maskforge.configure(objective="energy")
    first: dict[str, Any] = {}
    for result in run_cases(ours, layers, [*chosen, *chosen], partial(_measure, [])):
        earlier = first.setdefault(result["id"], result)
        if earlier is result:
            print(f"first run: {json.dumps(result)}", file=sys.stderr)
        else:
            yield earlier | result | {"runs": earlier.get("runs", []) + result.get("runs", [])}
    maskforge.configure(objective="time")
