"""Tunes, checks and times maskforge beside its peers, in one run on one device."""

import argparse
import fnmatch
import gc
import json
import subprocess
import sys
import tempfile
import time
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import torch
import triton

import plot
import report
from floor import floor_us
from ours import Layer, Maskforge
from peers import PEERS, peers_of
from problem import Problem, Replay, fastest, median_us
from suites import SUITES, Case

ROOT = Path(__file__).resolve().parents[2]


def _best_of_peer(name: str, p: Problem) -> Replay | None:
    replays = []
    for launch in PEERS[name](p):
        try:
            p.check(launch)
            replays.append(p.replay(launch))
        except Exception as error:  # a setting that a peer cannot run is a result too
            print(f"  {name}: {str(error).strip().splitlines()[0][:100]}", file=sys.stderr)
    return fastest(replays) if replays else None


def _rested_us(replay: Replay) -> float:
    # A long run of dense products lowers the clock for a while; no contender inherits that.
    time.sleep(min(0.1, 20 * replay.launches * replay.time_us() / 1e6))
    return round(median_us(replay), 2)


def _measure(maskforge: Maskforge, suite: str, case: Case) -> report.CaseResult:
    grid = np.load(maskforge.grid_file(case)).astype(bool)
    p = Problem(case.batch, case.block, grid)
    layer = Layer(maskforge, case, p)
    chained = partial(layer, chained=True)
    p.check(layer)
    p.check(chained)
    peers = {name: _best_of_peer(name, p) for name in peers_of(suite)}
    return {
        "id": case.id,
        "us": _rested_us(p.replay(layer)),
        "us_chained": _rested_us(p.replay(chained)),
        "family": layer.family,
        "peers": {name: _rested_us(replay) if replay else None for name, replay in peers.items()},
        "floor_us": round(floor_us(p), 2),
    }


def _commit() -> str:
    command = ["git", "-C", str(ROOT), "describe", "--always", "--dirty", "--exclude=*"]
    return subprocess.run(command, capture_output=True, text=True).stdout.strip() or "unknown"


def _run_suite(name: str, options: argparse.Namespace) -> report.SuiteResult:
    cases = [case for case in SUITES[name]() if fnmatch.fnmatchcase(case.id, options.only or "*")]
    if not cases:
        raise SystemExit(f"no case of {name} matches {options.only}")
    results = []
    with tempfile.TemporaryDirectory() as scratch, torch.cuda.stream(torch.cuda.Stream()):
        maskforge = Maskforge(
            options.build.resolve(), Path(scratch), options.seed, options.effort, options.db
        )
        maskforge.tune(cases)
        for case in cases:
            results.append(_measure(maskforge, name, case))
            print(json.dumps(results[-1]), file=sys.stderr)
            gc.collect(1)
    versions = {
        "cuda": torch.version.cuda,
        "torch": torch.__version__,
        "triton": triton.__version__,
    }
    return {
        "device": torch.cuda.get_device_name(),
        "commit": options.commit or _commit(),
        "versions": versions,
        "cases": results,
    }


def _parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="scripts/bench/run", description=__doc__)
    parser.add_argument(
        "suites", nargs="+", choices=SUITES, metavar="SUITE", help=", ".join(SUITES)
    )
    parser.add_argument("--only", metavar="PATTERN", help="the ids to run, such as 'b32/*'")
    parser.add_argument("--seed", type=int, default=0, help="of the random masks")
    parser.add_argument("--effort", default="normal", help="of the tuner")
    parser.add_argument("--db", type=Path, help="keep the tuning results here, and reuse them")
    parser.add_argument("--build", type=Path, default=ROOT / "build", help="the build to measure")
    parser.add_argument("--commit", help="of that build, if it is not this checkout's")
    parser.add_argument(
        "--output",
        type=Path,
        metavar="FOLDER",
        help="for SUITE.json; by default a whole suite replaces its results in the docs",
    )
    return parser.parse_args()


def main() -> None:
    options = _parse_options()
    if not torch.cuda.is_available():
        raise SystemExit("the benchmarks need an NVIDIA GPU")
    warnings.filterwarnings("ignore", message="Sparse .*")
    torch.manual_seed(0)
    # A collection inside a graph capture could free device memory, which would end the capture.
    gc.disable()
    for name in options.suites:
        result = _run_suite(name, options)
        print(report.section(name, result))
        if options.output:
            report.save(options.output, name, result)
        elif not options.only:
            report.save(report.RESULTS, name, result)
            report.update_docs()
            plot.draw()


if __name__ == "__main__":
    main()
