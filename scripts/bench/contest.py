"""What the suites that go through the Python package share. One failure does not end a run."""

import math
import subprocess
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

import maskforge
from ours import Maskforge
from problem import COLD_BYTES, Replay, check_close, fastest, rested_us
from suites import Case

# Gives the result for one buffer set.
Product = Callable[[int], Tensor]


def sets_for(moved_bytes: int) -> int:
    return max(2, math.ceil(COLD_BYTES / moved_bytes))


def part_grids(ours: Maskforge, case: Case, parts: int) -> list[np.ndarray]:
    """The case's mask holds them one below the other."""
    return list(np.split(np.load(ours.grid_file(case)).astype(bool), parts))


def save_grids(ours: Maskforge, name: str, grids: Iterable[np.ndarray]) -> list[str]:
    """Gives the names of their files, for a manifest."""
    files = {f"{name}_{i}.npy": grid for i, grid in enumerate(grids)}
    for file, grid in files.items():
        np.save(ours.scratch / file, grid)
    return list(files)


def checked_replay(product: Product, sets: int, expected: Tensor) -> Replay:
    # The results rotate through memory too, and each set's layer requests its kernel here.
    kept = {i: product(i) for i in range(sets)}
    check_close(kept[0], expected)
    return Replay(lambda i: kept.update({i: product(i)}), sets)


def peer_us(name: str, settings: Sequence[Any], replay: Callable[[Any], Replay]) -> float | None:
    """With the best of the settings that work."""
    replays = []
    for setting in settings:
        try:
            replays.append(replay(setting))
        except Exception as error:
            print(f"  {name}, {setting}: {error!r:.200}", file=sys.stderr)
    return rested_us(fastest(replays)) if replays else None


def run_cases(
    ours: Maskforge,
    layers: Sequence[dict[str, Any]],
    cases: Sequence[Case],
    measure: Callable[[Maskforge, Case], Any],
) -> Iterator[Any]:
    """Tunes the manifest's layers in one command. A case that fails gets an `error`."""
    try:
        ours.tune_layers(layers)
    except subprocess.CalledProcessError as error:
        print(f"tuning ended with status {error.returncode}", file=sys.stderr)
    maskforge.configure(database=ours.database, on_miss="fail")
    for case in cases:
        maskforge.configure(batches=[case.batch])
        try:
            with torch.no_grad():
                result = measure(ours, case)
        except Exception as error:
            traceback.print_exc()
            result = {"id": case.id, "error": f"{error!r:.300}"}
        yield result
    maskforge.configure(batches=[])
