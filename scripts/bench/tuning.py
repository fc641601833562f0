"""The suites that measure the tuner and the runtime's requests."""

import statistics
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from ours import Layer, Maskforge
from problem import rested_us
from suites import Case

ROUNDS = 3


def _own_database(maskforge: Maskforge, way: str, case: Case) -> Path:
    return maskforge.scratch / case.id / f"{way}.db"


def _kernels_us(maskforge: Maskforge, case: Case, own: str, shared: str) -> dict[str, float]:
    """Of the kernel in the case's own database, and of that in the suite's."""
    p = maskforge.problem(case)
    replays = {}
    for way, database in (own, _own_database(maskforge, own, case)), (shared, maskforge.database):
        layer = Layer(maskforge, case, p, database, way == "miss")
        p.check(layer)
        replays[way] = p.replay(layer)
    rounds = [{way: rested_us(replay) for way, replay in replays.items()} for _ in range(ROUNDS)]
    return {f"{way}_us": statistics.median(times[way] for times in rounds) for way in replays}


def misses(maskforge: Maskforge, cases: Sequence[Case]) -> Iterator[dict[str, Any]]:
    """A request on an empty database, against the tuned kernel."""
    maskforge.tune(cases)
    for case in cases:
        miss_s = maskforge.request_seconds([case], _own_database(maskforge, "miss", case), True)
        times = _kernels_us(maskforge, case, "miss", "tuned")
        yield {"id": case.id, "miss_s": round(miss_s, 2), **times}


def efforts(maskforge: Maskforge, cases: Sequence[Case]) -> Iterator[dict[str, Any]]:
    """A normal search, alone and from an empty database, against an exhaustive one."""
    exhaustive = maskforge.tune(cases, maskforge.database, "exhaustive")["results"]
    for case, best in zip(cases, exhaustive, strict=True):
        began = time.perf_counter()
        normal = maskforge.tune([case], _own_database(maskforge, "normal", case), "normal")
        yield {
            "id": case.id,
            "normal_s": round(time.perf_counter() - began, 1),
            "normal_trials": normal["trials"],
            "exhaustive_trials": best["trials"],
            **_kernels_us(maskforge, case, "normal", "exhaustive"),
        }


def whole_model(maskforge: Maskforge, cases: Sequence[Case]) -> Iterator[dict[str, Any]]:
    began = time.perf_counter()
    report = maskforge.tune(cases)
    tune_s = time.perf_counter() - began
    yield {
        "id": "llama-3-8b",
        "problems": len(cases),
        "tune_s": round(tune_s, 1),
        "compiles": report["compiles"],
        "trials": report["trials"],
        "request_s": round(maskforge.request_seconds(cases, maskforge.database, False), 2),
        "database_mib": round(maskforge.database.stat().st_size / 2**20),
    }
