"""Tuning, through `maskforge tune` in a process of its own."""

import dataclasses
import json
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

from . import _native, _settings
from ._command import started
from ._errors import Error, InputError
from ._layers import Request

Effort = Literal["quick", "normal", "exhaustive"]


@dataclasses.dataclass(frozen=True)
class TuneResult:
    """The winner for one product of one layer, at one tuning point."""

    name: str
    product: str  # "forward", "input_gradient", "weight_gradient", "backward" or "decode"
    batch: int
    status: str  # "tuned", or "cached" if the database had it
    family: str
    layout: str
    time_us: float
    dense_us: float | None


@dataclasses.dataclass(frozen=True)
class Job:
    request: Request
    settings: dict[str, Any]  # further keys of a manifest's layer


class _Bar:
    """One line that is redrawn on a terminal, and a line for each step elsewhere."""

    WIDTH = 24

    def __init__(self) -> None:
        self._began = time.monotonic()
        self._open = False

    def draw(self, done: int, total: int) -> None:
        filled = self.WIDTH * done // total
        line = (
            f"tuning [{'#' * filled:<{self.WIDTH}}] {done}/{total}, "
            f"{time.monotonic() - self._began:.0f} s"
        )
        self._open = sys.stderr.isatty()
        sys.stderr.write(f"\r{line}" if self._open else f"{line}\n")
        sys.stderr.flush()

    def close(self) -> None:
        if self._open:
            sys.stderr.write("\n")


def _write_manifest(jobs: Sequence[Job], folder: Path) -> Path:
    layers: list[dict[str, Any]] = []
    for job in jobs:
        request, mask = job.request, job.request.mask
        batches = [*request.batches, *_settings.current.batches]
        if not batches:
            raise InputError("there is no batch to tune for")
        # A grid is much smaller, but cannot have ragged edges.
        grid = mask.shape[0] % mask.block[0] == 0 and mask.shape[1] % mask.block[1] == 0
        files = [f"{each.hash}.npz" for each in request.masks or [mask]]
        for each, file in zip(request.masks or [mask], files, strict=True):
            if not (folder / file).exists():
                each.save(folder / file, grid=grid)
        name = request.name or "matrix"
        taken = any(layer["name"] == name for layer in layers)
        layers.append(
            {
                "name": f"{name}#{len(layers)}" if taken else name,
                **({"masks": files} if request.masks else {"file": files[0]}),
                "bias": request.bias,
                "grid": grid,
                "block": mask.block,
                "dtype": request.dtype,
                "batches": batches,
                **_settings.current.layer_options(request.device, request.dtype),
                **job.settings,
            }
        )
    manifest = folder / "layers.json"
    manifest.write_text(json.dumps({"layers": layers}))
    return manifest


def _step_of(line: str) -> tuple[int, int] | None:
    """The jobs done and their total, if the line is one of progress and not a message."""
    try:
        fields = json.loads(line)
        return fields["done"], fields["total"]
    except (ValueError, KeyError, TypeError):
        return None


def _run(arguments: list[str], folder: Path, progress: bool) -> list[dict[str, Any]]:
    bar = _Bar()
    messages = []
    output = folder / "report"
    with (
        output.open("wb") as report,
        _native.unpinned(),
        started(["tune", "--json", *arguments], report) as process,
    ):
        try:
            for line in process.stderr or ():
                if (step := _step_of(line)) is None:
                    messages.append(line)
                elif progress:
                    bar.draw(*step)
        finally:
            bar.close()
    if process.returncode != 0:
        message = "".join(messages).strip() or f"status {process.returncode}"
        raise (InputError if process.returncode == 2 else Error)(f"tuning failed: {message}")
    results: list[dict[str, Any]] = json.loads(output.read_bytes())["results"]
    if progress and results[-1]["status"] == "cached":
        bar.draw(len(results), len(results))
        bar.close()
    return results


_PRODUCTS = {
    "linear": "forward",
    "linear_dx": "input_gradient",
    "linear_dw": "weight_gradient",
    "attention": "forward",
    "attention_backward": "backward",
    "attention_decode": "decode",
}


def tune(
    jobs: Sequence[Job], effort: Effort, budget: float | None, progress: bool
) -> list[TuneResult]:
    results = []
    for device in dict.fromkeys(job.request.device for job in jobs):
        own = [job for job in jobs if job.request.device == device]
        arguments = [f"--device={device}", f"--effort={effort}"]
        if _settings.current.database:
            arguments.append(f"--db={_settings.current.database}")
        if budget is not None:
            arguments.append(f"--budget={budget * len(own) / len(jobs)}")
        with tempfile.TemporaryDirectory(prefix="maskforge-") as name:
            manifest = _write_manifest(own, Path(name))
            results += _run([*arguments, str(manifest)], Path(name), progress)
    fields = [field.name for field in dataclasses.fields(TuneResult) if field.name != "product"]
    return [
        TuneResult(product=_PRODUCTS[result["op"]], **{field: result[field] for field in fields})
        for result in results
    ]
