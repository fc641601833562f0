"""Tuning all of a model's layers for the batches that they really see."""

import collections
import contextlib
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn

from ... import _settings, _tuning
from ..._errors import InputError
from ..._layers import Request
from .._attention_launch import Noted, watch
from .._attention_mask import refresh_attention
from .._attention_pass import Form
from .._fused._tuning import FusedTuning, renew
from .._gated import GatedLinear
from .._selector._forms import kernel_for, noting_forms, request_to_tune
from .._tracking._module import HeldModule
from ._checkpoint import unwrapped
from ._modes import in_eval_mode
from ._timing import call_model, report_times

_Seen = dict[tuple[HeldModule, torch.dtype], set[int]]


def _watch(model: nn.Module, calls: Sequence[Any], fused: FusedTuning) -> tuple[_Seen, list[Noted]]:
    """The batches of each layer in each type, and the calls of attention.

    Layers run as dense ones and attention gives zeros, so nothing is compiled.
    """
    seen: _Seen = collections.defaultdict(set)

    def record(layer: Any, dtype: torch.dtype, batch: int) -> None:
        seen[layer, dtype].add(min(max(batch, 1), 2**20))

    noted: list[Noted] = []
    with contextlib.ExitStack() as stack, patch.object(watch, "calls", noted):
        stack.enter_context(fused.recording())
        for module in model.modules():
            if isinstance(module, HeldModule | GatedLinear):
                stand_in = partial(module._stand_in, partial(record, module))
                stack.enter_context(patch.object(module, "forward", stand_in))
        stack.enter_context(in_eval_mode(model))
        for call in calls:
            call_model(model, call)
    return {key: own for key, own in seen.items() if key[0] not in fused.layers}, noted


def _passes(form: Form, freeze: bool) -> list[str]:
    return ["decode"] if form.page_size else ["forward"] if freeze else ["forward", "backward"]


def _attention_requests(calls: Sequence[Noted], freeze: bool) -> Iterator[Request]:
    alike: dict[Any, tuple[Tensor, set[int]]] = {}
    for mask, like, form, sequences in calls:
        key = mask._masks, mask._source, form, like.device, like.dtype
        alike.setdefault(key, (like, set()))[1].add(max(sequences, 1))
    for (masks, source, form, *_), (like, batches) in alike.items():
        more = {"name": "attention", "passes": _passes(form, freeze), "batches": [*batches]}
        yield form.request(masks, source, like, "forward", **more)


def refresh(model: nn.Module) -> None:
    """Calls `refresh` on each layer, and refreshes all of the process's attention kernels."""
    for module in model.modules():
        if isinstance(module, HeldModule):
            module.refresh()
    renew(model)
    refresh_attention()


def tune(
    model: nn.Module,
    example_inputs: Any,
    *,
    freeze: bool = False,
    batches: Sequence[int] = (),
    effort: _tuning.Effort = "normal",
    budget: float | None = None,
    progress: bool = True,
) -> list[_tuning.TuneResult]:
    """Finds the fastest kernels for the layers, stores them, and has the layers use them.

    Frozen layers are tuned for inference, and others for all three products of training. Call it
    under the autocast that the model will run under. The model's calls of `attention` and
    `paged_attention` are tuned too, and so are fused blocks. A model that generates is also tuned
    for one token.

    Args:
        example_inputs: A tensor, a tuple of arguments or a mapping of keyword arguments for the
            model; or a list of such calls. They run in evaluation mode.
        freeze: Tunes for inference, and freezes the layers that ran.
        batches: More rows of input to tune each layer for, such as 1 for decoding.
        effort: How far to search.
        budget: Cuts the searches short, to end in about so many seconds.
        progress: Draws a bar on standard error, and ends with the model's time against dense.
    """
    more, model = _tuning.points(batches), unwrapped(model)
    calls = example_inputs if isinstance(example_inputs, list) else [example_inputs]
    fused = FusedTuning(model)
    with noting_forms() as forms:
        seen, attention = _watch(model, calls, fused)
    if not seen and not attention and not forms and not fused.batches:
        raise InputError("no block-sparse layer ran on the example inputs; call sparsify first")
    maskless = [request_to_tune(form, not freeze) for form in forms]
    requests = [*_attention_requests(attention, freeze), *maskless, *fused.requests(more)]
    generates = any(getattr(each, "can_generate", bool)() for each in model.modules())
    names = {layer: name or "layer" for name, layer in model.named_modules()}
    for (layer, dtype), own in seen.items():
        points = [
            *own,
            *more,
            *([1] if generates and (freeze or getattr(layer, "frozen", True)) else []),
        ]
        requests += layer._requests(dtype, freeze, batches=points, name=names[layer])
    results = _tuning.tune(requests, effort, budget, progress)

    if attention or forms:
        _settings.configure()  # kernels belong to the settings that they were requested under
    for mask, like, form, _ in attention:
        for name in _passes(form, freeze):
            mask._pass(name, like, form)
    for each in forms:
        for name in each.passes(not freeze):
            kernel_for(name, each)
    for layer, _ in seen:
        layer._holder().renew()
    for layer, dtype in seen:
        layer._request_kernels(dtype, freeze)
    renew(model)
    if progress:
        report_times(model, calls[0])
    return results
