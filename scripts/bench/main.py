"""Tunes, checks and times maskforge beside its peers, in one run on one device."""

import argparse
import fnmatch
import gc
import json
import os
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
import triton

import conv
import decoder
import decoder_cases
import experts
import gated
import linear
import plot
import quantized
import report
import suites
import training
import tuning
from attention import cases as attention_cases
from attention import mods
from attention import suite as attention
from energy import suite as energy
from fine import suite as fine
from int4 import suite as int4
from ours import Maskforge
from tokens import cases as token_cases
from tokens import suite as tokens
from video import cases as video_cases
from video import suite as video

ROOT = Path(__file__).resolve().parents[2]

# Each suite's cases, and what measures them.
SUITES: dict[
    str, tuple[Callable[[], list[Any]], Callable[[Maskforge, Sequence[Any]], Iterator[Any]]]
] = {
    **{name: (cases, partial(linear.run, name)) for name, cases in suites.SUITES.items()},
    "energy": (energy.cases, energy.run),
    "tuner": (suites.tuner_cases, tuning.misses),
    "effort": (suites.tuner_cases, tuning.efforts),
    "model": (suites.llama_model, tuning.whole_model),
    "training": (suites.training_cases, training.run),
    "attention": (attention_cases.cases, attention.run),
    "mods": (mods.cases, mods.run),
    "video": (video_cases.cases, video.run),
    "tokens": (token_cases.cases, tokens.run),
    "experts": (experts.cases, experts.run),
    "quantized": (quantized.cases, quantized.run),
    "int4": (int4.cases, int4.run),
    "conv": (conv.cases, conv.run),
    "gated": (gated.cases, gated.run),
    "fine": (fine.cases, fine.run),
    "decoder": (decoder_cases.cases, decoder.run),
}


def _commit() -> str:
    command = ["git", "-C", str(ROOT), "describe", "--always", "--dirty", "--exclude=*"]
    return subprocess.run(command, capture_output=True, text=True).stdout.strip() or "unknown"


def _run_suite(name: str, options: argparse.Namespace) -> report.SuiteResult:
    all_cases, measure = SUITES[name]
    cases = [case for case in all_cases() if fnmatch.fnmatchcase(case.id, options.only or "*")]
    if options.only and not cases:
        raise SystemExit(f"no case of {name} matches {options.only}")
    versions = {
        "cuda": torch.version.cuda,
        "torch": torch.__version__,
        "triton": triton.__version__,
    }
    so_far: report.SuiteResult = {
        "device": torch.cuda.get_device_name(),
        "commit": options.commit or _commit(),
        "versions": versions,
        "cases": [],
    }
    with tempfile.TemporaryDirectory() as scratch, torch.cuda.stream(torch.cuda.Stream()):
        maskforge = Maskforge(
            options.build.resolve(), Path(scratch), options.seed, options.effort, options.db
        )
        for result in measure(maskforge, cases):
            so_far["cases"].append(result)
            print(json.dumps(result), file=sys.stderr)
            if options.output:
                report.save(options.output, name, so_far)
            gc.collect(1)
    return so_far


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
    os.environ["MASKFORGE_BUILD_DIR"] = str(options.build.resolve())
    warnings.filterwarnings("ignore", message="Sparse .*")
    torch.manual_seed(0)
    # A collection inside a graph capture could free device memory, which would end the capture.
    gc.disable()
    for name in options.suites:
        result = _run_suite(name, options)
        print(report.section(name, result))
        if not options.output and not options.only:
            report.save(report.RESULTS, name, result)
            report.update_docs()
            plot.draw()


if __name__ == "__main__":
    main()
