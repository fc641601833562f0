"""The work of `python -m maskforge.prune`: from a checkpoint and a text to a saved sparse model."""

import argparse
import copy
import math
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn

from ... import _settings
from ..._errors import InputError
from .._layer import freeze
from .._models._convert import find_ties
from .._models._report import columns
from .._models._sparsify import sparsify
from .._models._speed import best_seconds
from ._calls import evaluating, run
from ._distill import distill
from ._text import calibration_tokens, calls_of, read_text, windows_of

_MIN_WINDOWS, _HELD_OUT_TOKENS = 8, 8192
_PERMUTE: dict[str, Any] = {"none": False, "inner": True, "residual": "residual"}


def _loaded(kind: Any, name: str, **options: Any) -> Any:
    try:
        return kind.from_pretrained(name, **options)
    except (OSError, ValueError) as error:
        raise InputError(f"cannot load {name}: {error}") from None


def _check_config(config: Any, options: argparse.Namespace) -> None:
    kinds = config.architectures or ["ForCausalLM"]
    if not any(kind.endswith(("ForCausalLM", "LMHeadModel")) for kind in kinds):
        raise InputError(
            f"{options.model} is a {kinds[0]}, and no causal language model; prune it from Python, "
            "with sparsify"
        )
    if getattr(config, "quantization_config", None):
        raise InputError(f"{options.model} is quantized or pruned already; give the dense model")
    if options.window > (longest := getattr(config, "max_position_embeddings", math.inf)):
        raise InputError(f"{options.model} takes {longest} tokens; give --window {longest} or less")


def _device(name: str | None) -> torch.device:
    try:
        return torch.empty(
            0, device=name or ("cuda" if torch.cuda.is_available() else "cpu")
        ).device
    except (RuntimeError, AssertionError) as error:
        raise InputError(f"cannot use the device {name}: {error}") from None


def perplexity(model: nn.Module, calls: Sequence[Any]) -> float:
    with evaluating(model):
        return float(torch.stack([run(model, call).loss for call in calls]).double().mean().exp())


def size_in_bytes(model: nn.Module) -> int:
    """Of the tensors in its checkpoint. Tied ones count once."""
    return sum(each.nbytes for each in set(model.state_dict(keep_vars=True).values()))


def _figures(model: Any, calls: Sequence[Any], window: int) -> dict[str, float]:
    ids = calls[0]["input_ids"][:1].to(model.device)
    runs: list[Any] = [lambda n=n: model(ids[:, :n], use_cache=False) for n in (window, 1)]
    with evaluating(model):
        long, short = best_seconds(runs, model.device, 1)
    return {
        "Perplexity": perplexity(model, calls),
        "Size, MB": size_in_bytes(model) / 1e6,
        f"{window} tokens, ms": 1e3 * long,
        "1 token, ms": 1e3 * short,
    }


def _save(model: Any, tokenizer: Any, progress: Path) -> None:
    """The folder gets its config last, so it is no model until it is a whole one."""
    staging = progress / "model"
    shutil.rmtree(staging, ignore_errors=True)
    model.save_pretrained(staging)
    tokenizer.save_pretrained(staging)
    for file in sorted(staging.iterdir(), key=lambda each: each.name == "config.json"):
        file.rename(progress.parent / file.name)
    shutil.rmtree(progress)


def prune_language_model(options: argparse.Namespace, progress: Path) -> str:
    """Returns what to print. `progress` is a folder within the output's."""
    text, other = read_text(options.text), options.held_out and read_text(options.held_out)
    device = _device(options.device)
    _check_config(_loaded(transformers.AutoConfig, options.model), options)
    tokenizer = _loaded(transformers.AutoTokenizer, options.model)
    windows = windows_of(text, tokenizer, options.window, _MIN_WINDOWS, options.text)
    if other:
        unseen = windows_of(other, tokenizer, options.window, 1, options.held_out)
    else:
        windows, unseen = windows.tensor_split([len(windows) - len(windows) // _MIN_WINDOWS])
    held_out = calls_of(unseen, _HELD_OUT_TOKENS)

    dtype = getattr(torch, options.dtype) if options.dtype else "auto"
    model = _loaded(transformers.AutoModelForCausalLM, options.model, dtype=dtype).to(device)
    tokens = options.tokens or calibration_tokens(model)
    include = options.include or "*"
    find_ties(model, include, options.exclude, is_pruned=True, is_masked=False)  # checks the names
    before = _figures(model, held_out, options.window)
    if (options.max_perplexity or math.inf) < before["Perplexity"]:
        raise InputError(
            f"--max-perplexity is {options.max_perplexity:g}, but the dense model's perplexity on "
            f"the held-out text is already {before['Perplexity']:.1f}"
        )
    teacher = copy.deepcopy(model) if options.distill else None
    _settings.configure(batches=[1, options.window])
    lines: list[object] = []
    lines.append(
        sparsify(
            model,
            options.block,
            options.density,
            scope=options.scope,
            include=include,
            exclude=options.exclude,
            pattern=options.pattern,
            calibration=calls_of(windows, tokens),
            held_out=held_out,
            max_loss=options.max_perplexity and math.log(options.max_perplexity),
            permute=_PERMUTE[options.permute],
            checkpoint=progress,
        )
    )
    if teacher is not None:
        calls = calls_of(windows)
        lines.append(distill(model, teacher, calls, seconds=options.distill, held_out=held_out))
    _save(model, tokenizer, progress)
    freeze(model)
    after = _figures(model, held_out, options.window)
    rows = [[key, f"{old:.1f}", f"{after[key]:.1f}"] for key, old in before.items()]
    lines += ["", *columns([["", "Dense", "Pruned"], *rows])]
    lines += [f"Saved in {options.output}; from_pretrained needs `import maskforge.transformers`."]
    return "\n".join(map(str, lines))
