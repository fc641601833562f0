"""Tuning, through `maskforge tune` in a process of its own."""

import dataclasses
import json
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

from . import _native, _progress, _settings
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
    # With the objective "energy": of a launch, and of the whole GPU under sustained load.
    joules: float | None = None
    watts: float | None = None
    dense_joules: float | None = None
    dense_watts: float | None = None


def points(batches: Sequence[int]) -> tuple[int, ...]:
    """The tuning points of a linear layer: these batches, and those of the settings."""
    return _settings.checked_batches(batches) + _settings.current.batches


def _write_manifest(requests: Sequence[Request], folder: Path) -> Path:
    layers: list[dict[str, Any]] = []
    for request in requests:
        if "batches" not in request.settings:
            raise InputError("there is no batch to tune for")
        # A grid is much smaller, but cannot have ragged edges.
        shape, block = request.masks[0].shape, request.masks[0].block
        grid = shape[0] % block[0] == 0 and shape[1] % block[1] == 0
        files = [f"{mask.hash}.npz" for mask in request.masks]
        for mask, file in zip(request.masks, files, strict=True):
            if not (folder / file).exists():
                mask.save(folder / file, grid=grid)
        name = request.settings.get("name", "matrix")
        if any(layer["name"] == name for layer in layers):
            name = f"{name}#{len(layers)}"
        source = {"masks": files} if "op" in request.settings else {"file": files[0]}
        layers.append({**request.settings, **source, "name": name, "grid": grid, "block": block})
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
    began, messages = time.monotonic(), []
    output = folder / "report"
    with (
        output.open("wb") as report,
        _native.unpinned(),
        started(["tune", "--json", *arguments], report) as process,
    ):
        for line in process.stderr or ():
            if (step := _step_of(line)) is None:
                messages.append(line)
            elif progress:
                _progress.draw_bar("tuning", *step, began)
    if process.returncode != 0:
        message = "".join(messages).strip() or f"status {process.returncode}"
        raise (InputError if process.returncode == 2 else Error)(f"tuning failed: {message}")
    results: list[dict[str, Any]] = json.loads(output.read_bytes())["results"]
    if progress and results[-1]["status"] == "cached":
        _progress.draw_bar("tuning", len(results), len(results), began)
    if progress and sys.stderr.isatty():
        print(file=sys.stderr)
    return results


_PRODUCTS = {
    "linear": "forward",
    "linear_dx": "input_gradient",
    "linear_dw": "weight_gradient",
    "conv": "forward",
    "conv_dx": "input_gradient",
    "conv_dw": "weight_gradient",
    "attention": "forward",
    "attention_backward": "backward",
    "attention_decode": "decode",
    "selection": "forward",
    "token_attention": "forward",
    "token_attention_backward": "backward",
    "token_attention_decode": "decode",
}


def tune(
    requests: Sequence[Request], effort: Effort, budget: float | None, progress: bool
) -> list[TuneResult]:
    results = []
    for device in dict.fromkeys(request.device for request in requests):
        own = [request for request in requests if request.device == device]
        arguments = [f"--device={device}", f"--effort={effort}"]
        if _settings.current.database:
            arguments.append(f"--db={_settings.current.database}")
        if budget is not None:
            arguments.append(f"--budget={budget * len(own) / len(requests)}")
        with tempfile.TemporaryDirectory(prefix="maskforge-") as name:
            manifest = _write_manifest(own, Path(name))
            results += _run([*arguments, str(manifest)], Path(name), progress)
    fields = {field.name for field in dataclasses.fields(TuneResult)}
    return [
        TuneResult(
            product=_PRODUCTS[result["op"]], **{key: result[key] for key in fields & result.keys()}
        )
        for result in results
    ]
