"""Perplexity and speed of pruned language models on the CPU; see docs/pruning.md.

It reads WikiText-2 from $MASKFORGE_TEST_DATA/text, replaces the cases that it runs in
docs/benchmarks/pruning.json, and rewrites the docs' table.
"""

import argparse
import copy
import dataclasses
import fnmatch
import json
import os
import subprocess
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
import transformers

import maskforge
import maskforge.torch as mft
import report
from maskforge.torch._calibration._calls import evaluating
from maskforge.torch._calibration._language_model import perplexity
from maskforge.torch._calibration._text import calls_of, read_text, windows_of

MODELS = {"distilgpt2": "distilbert/distilgpt2", "SmolLM2-135M": "HuggingFaceTB/SmolLM2-135M"}
WINDOW, CALIBRATION_TOKENS, EVALUATION_TOKENS = 256, 16384, 8192
STEPS = {"distilgpt2": {0: 200, 0.5: 100}, "SmolLM2-135M": {0: 25, 0.5: 25}}  # by label_weight


@dataclasses.dataclass(frozen=True)
class Case:
    method: str  # "dense", "magnitude" or "one shot"
    block: int = 32
    density: float = 1.0
    pattern: Any = None
    label_weights: tuple[float, ...] = ()  # it is measured again after distillation with each

    @property
    def id(self) -> str:
        return f"{self.method}/b{self.block}/{self.pattern or self.density}"


CASES = [
    Case("dense", label_weights=(0.5,)),
    Case("magnitude", 32, 0.5),
    Case("one shot", 32, 0.75),
    Case("one shot", 32, 0.5, label_weights=(0, 0.5)),
    Case("one shot", 64, 0.5),
    Case("one shot", pattern="2:4"),
]


def _speedup(model: Any, dense: Any, ids: torch.Tensor) -> float:
    """By the process's CPU time, the best of five turns."""
    frozen = copy.deepcopy(model)
    mft.freeze(frozen)
    times: tuple[list[float], list[float]] = [], []
    with evaluating(frozen), evaluating(dense):
        for _ in range(5):
            for own, spent in zip((dense, frozen), times, strict=True):
                began = time.process_time()
                own(ids, use_cache=False)
                spent.append(time.process_time() - began)
    return min(times[0]) / min(times[1])


def _measure(name: str, cases: Sequence[Case]) -> Iterator[dict[str, Any]]:
    dense = transformers.AutoModelForCausalLM.from_pretrained(MODELS[name], dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODELS[name])
    folder = Path(os.environ["MASKFORGE_TEST_DATA"], "text")
    seen, unseen = (
        windows_of(read_text(folder / f"wikitext2_{part}.txt"), tokenizer, WINDOW, 1, part)
        for part in ("calibration", "evaluation")
    )
    test = calls_of(unseen, EVALUATION_TOKENS)
    for case in cases:
        model, began = copy.deepcopy(dense), time.process_time()
        if case.method != "dense":
            data = {"calibration": calls_of(seen, CALIBRATION_TOKENS), "held_out": []}
            options: Any = data if case.method == "one shot" else {}
            mft.sparsify(model, case.block, case.density, pattern=case.pattern, **options)
        row = {"id": f"{name}/{case.id}", "model": name, **dataclasses.asdict(case), "steps": 0}
        del row["label_weights"]
        row["cpu_s"] = round(time.process_time() - began)
        row["perplexity"] = round(perplexity(model, test), 2)
        if case.method != "dense":
            row["speedup"] = round(_speedup(model, dense, test[0]["input_ids"][:1]), 2)
        yield row
        if case.method == "dense":
            mft.sparsify(model, case.block, 1.0)
        for weight in case.label_weights:
            student, began = copy.deepcopy(model), time.process_time()
            options = {"steps": STEPS[name][weight], "label_weight": weight}
            mft.distill(student, dense, calls_of(seen), held_out=[], **options)
            yield (
                row
                | options
                | {
                    "id": f"{row['id']}/distilled/{weight}",
                    "cpu_s": round(time.process_time() - began),
                    "perplexity": round(perplexity(student, test), 2),
                }
            )


def _record(row: dict[str, Any], commit: str) -> None:
    file = report.RESULTS / "pruning.json"
    rows = (
        {each["id"]: each for each in json.loads(file.read_text())["cases"]}
        if file.exists()
        else {}
    )
    rows[row["id"]] = row
    order = (
        f"{name}/{case.id}{end}"
        for name in MODELS
        for case in CASES
        for end in ("", *(f"/distilled/{weight}" for weight in case.label_weights))
    )
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    cpu = next(line for line in lines if line.startswith("model name"))
    result: report.SuiteResult = {
        "device": f"One core of an {cpu.partition(':')[2].strip()}",
        "commit": commit,
        "versions": {"torch": torch.__version__, "transformers": transformers.__version__},
        "cases": [rows[id] for id in order if id in rows],
    }
    report.save(report.RESULTS, "pruning", result)
    report.update_docs()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", default=["*"], help="ids, such as 'distilgpt2/*/0.5'")
    patterns = parser.parse_args().only
    git = ["git", "-C", str(report.DOCS), "describe", "--always", "--exclude=*"]
    commit = subprocess.run(git, capture_output=True, text=True).stdout.strip() or "unknown"
    torch.set_num_threads(1)
    maskforge.configure(threads=1, batches=[WINDOW])
    for pattern in patterns:
        for name in MODELS:
            cases = [case for case in CASES if fnmatch.fnmatchcase(f"{name}/{case.id}", pattern)]
            for row in _measure(name, cases) if cases else ():
                print(json.dumps(row), flush=True)
                _record(row, commit)


if __name__ == "__main__":
    main()
