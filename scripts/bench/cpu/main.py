"""Tunes, checks and times maskforge on the CPU beside its peers."""

import argparse
import fnmatch
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from contextlib import ExitStack, closing
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

import report
from cpu import tables
from cpu.arena import PLACEMENTS, Control, Rival
from cpu.cases import Case, Problem, all_cases
from cpu.rivals import RIVALS, Setup, free_openblas, versions

ROOT = report.DOCS.parent
# How many turns each rival takes, and of how many milliseconds. A shared host may slow one core
# for a second, so a median needs several.
RACE = 21, 20
PAIRS = 240, 4
DENSE_PAIRS = 120, 20
# A busy host only ever slows a turn, so the time that this share of them beat is the machine's own.
FAST_SHARE = 0.05
DENSE = ("openblas", "onednn")


def _output(*command: object) -> str:
    done = subprocess.run(list(map(str, command)), stdout=subprocess.PIPE, text=True)
    if done.returncode != 0:
        raise SystemExit(done.returncode)
    return done.stdout.strip()


def _tune(case: Case, file: Path, setup: Setup, effort: str) -> tuple[str, str]:
    """Writes the mask to `file` and tunes it. Returns the device's name and architecture."""
    program, block = setup.build / "bin/maskforge", f"--block={case.block}"
    _output(program, "mask", *case.source, block, "-o", file)
    for threads in (1, setup.threads):
        tuned = _output(
            *(program, "tune", file, block, "--batch", case.batch, "--dtype=f32", "--device=cpu"),
            *("--threads", threads, "--effort", effort, "--db", setup.database, "--json"),
        )
    summary = json.loads(tuned)
    return summary["device"], summary["arch"]


def _take_turns(
    rivals: Mapping[str, Rival | Control], rounds: int, ms: float
) -> dict[str, list[float]]:
    times: dict[str, list[float]] = {name: [] for name in rivals}
    for _ in range(rounds):
        for name, rival in rivals.items():
            times[name].append(rival.time(ms))
    return times


def _ratio(over: ArrayLike, under: ArrayLike) -> dict[str, float]:
    """In two ways: the median over neighbouring turns, and between the fast turns."""
    pairs = np.array([over, under])
    fast = np.quantile(pairs, FAST_SHARE, axis=1)
    return {
        "median": round(float(np.median(pairs[0] / pairs[1])), 3),
        "fast": round(float(fast[0] / fast[1]), 3),
    }


def _of_dense_rate(rivals: dict[str, Rival], p: Problem) -> dict[str, float]:
    """Against whichever dense peer is faster."""
    times = _take_turns({name: rivals[name] for name in ("maskforge", *DENSE)}, *DENSE_PAIRS)
    density = p.values / p.w.size
    ratios = [_ratio(np.multiply(times[name], density), times["maskforge"]) for name in DENSE]
    return {way: min(ratio[way] for ratio in ratios) for way in ratios[0]}


def _ratios(rivals: dict[str, Rival], control: Control, p: Problem) -> dict[str, Any]:
    names = ["one_thread", "maskforge", *(["read"] if p.m == 1 else [])]
    paired: dict[str, Rival | Control] = {"control": control} | {x: rivals[x] for x in names}
    problem = p.case, p.mask_file, p.reference()
    control.ask("enter", *problem)
    rounds, ms = PAIRS
    placements = PLACEMENTS if p.m == 1 else 1
    series = []
    for _ in range(placements):
        for rival in paired.values():
            rival.ask("move", *problem)
        series.append(_take_turns(paired, rounds // placements, ms))
    times = {name: np.concatenate([each[name] for each in series]) for name in paired}
    return {
        "of_dense_rate": _of_dense_rate(rivals, p) if p.m > 1 else None,
        "over_read": _ratio(times["maskforge"], times["read"]) if p.m == 1 else None,
        "over_one_thread": _ratio(times["one_thread"], times["maskforge"]),
        "control": _ratio(times["one_thread"], times["control"]),
    }


def _race(rivals: dict[str, Rival], p: Problem) -> tuple[dict[str, float], dict[str, str]]:
    """The median time and the label of each rival that can run the problem."""
    expected = p.reference()
    labels = {name: x.ask("enter", p.case, p.mask_file, expected) for name, x in rivals.items()}
    times = _take_turns({name: x for name, x in rivals.items() if labels[name]}, *RACE)
    return {name: round(median(turns), 2) for name, turns in times.items()}, labels


def _large_dense_rate(rivals: dict[str, Rival], file: Path) -> float:
    """Multiply-adds in a microsecond."""
    np.save(file, np.ones((2048, 2048), bool))
    p = Problem(Case("dense", 512, 1, ()), file)
    times, _ = _race({name: rivals[name] for name in DENSE}, p)
    return p.m * p.values / min(times.values())


def _measure(
    rivals: dict[str, Rival], control: Control, p: Problem, dense_rate: float
) -> dict[str, Any]:
    times, labels = _race(rivals, p)
    if "maskforge" not in times or "one_thread" not in times:
        raise SystemExit(f"{p.case.id}: maskforge's result is wrong")
    sparse = {name: times.get(name) for name in ("scipy", "torch", "mkl")}
    return {
        "id": p.case.id,
        "us": times["maskforge"],
        "family": labels["maskforge"],
        "peers": {"dense": min(times[name] for name in DENSE), **sparse},
        "floor_us": round(max(times["read"], p.m * p.values / dense_rate), 2),
        "read_us": times["read"],
        "us_one_thread": times["one_thread"],
        **_ratios(rivals, control, p),
        "density": round(p.values / p.w.size, 5),
    }


def _parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="scripts/bench/run cpu", description=__doc__)
    parser.add_argument("--threads", type=int, default=2, help="for every rival")
    parser.add_argument("--only", default="*", metavar="PATTERN", help="the ids, such as 'm1/*'")
    parser.add_argument("--db", type=Path, help="keeps the winners for another run")
    parser.add_argument("--effort", default="normal", help="how far the tuner searches")
    parser.add_argument("--seed", type=int, default=0, help="for the uniform masks")
    parser.add_argument(
        "--output", type=Path, help="a folder for cpu.json; else a whole run updates the docs"
    )
    return parser.parse_args()


def main() -> None:
    options = _parse_options()
    cases = [x for x in all_cases(options.seed) if fnmatch.fnmatchcase(x.id, options.only)]
    if not cases:
        raise SystemExit(f"no case matches {options.only}")
    if "MASKFORGE_TEST_DATA" not in os.environ and any("lyra" in case.id for case in cases):
        raise SystemExit("the Lyra cases need $MASKFORGE_TEST_DATA; --only '*/b*' leaves them out")

    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        setup = Setup(ROOT / "build", options.db or Path(folder, "kernels.db"), options.threads)
        files = [Path(folder, case.id.replace("/", "_") + ".npy") for case in cases]
        for case, file in zip(cases, files, strict=True):
            device, arch = _tune(case, file, setup, options.effort)
        free_openblas(arch)
        rivals = {name: stack.enter_context(closing(Rival(name, setup))) for name in RIVALS}
        control = stack.enter_context(closing(Control(setup)))
        dense_rate = _large_dense_rate(rivals, Path(folder, "dense.npy"))
        measured = []
        for case, file in zip(cases, files, strict=True):
            measured.append(_measure(rivals, control, Problem(case, file), dense_rate))
            print(json.dumps(measured[-1]), file=sys.stderr)

    result: Any = {
        "device": f"{device}, {arch}",
        "threads": options.threads,
        "commit": _output("git", "-C", ROOT, "describe", "--always", "--dirty", "--exclude=*"),
        "versions": versions(),
        "cases": measured,
    }
    print(tables.section(result))
    if options.output:
        report.save(options.output, "cpu", result)
    elif options.only == "*":
        report.save(report.RESULTS, tables.name_of(result), result)
        report.update_docs()


if __name__ == "__main__":
    main()
