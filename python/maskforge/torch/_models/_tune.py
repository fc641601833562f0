"""Tuning all of a model's layers for the batches that they really see."""

import collections
import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ... import _settings, _tuning
from ..._errors import InputError
from .. import _changes
from .._attention_mask import refresh_attention
from .._attention_tuning import AttentionCalls
from .._layer import BlockSparseLinear
from .._operands import gradient_dtype, request_for
from .._tracking._holder import HeldModule
from ._checkpoint import unwrapped
from ._tunable import Tunable

_Seen = dict[tuple[BlockSparseLinear | Tunable, torch.dtype], set[int]]


def _watch(model: nn.Module, calls: Sequence[Any]) -> _Seen:
    """The batches of each layer in each type. Layers run as dense ones, so nothing is compiled."""
    seen: _Seen = collections.defaultdict(set)

    def record(layer: BlockSparseLinear | Tunable, dtype: torch.dtype, batch: int) -> None:
        seen[layer, dtype].add(min(max(batch, 1), 2**20))

    def forward(layer: BlockSparseLinear, input: Tensor) -> Tensor:
        output = nn.functional.linear(input, layer.to_dense(), layer.bias)
        record(layer, output.dtype, math.prod(input.shape[:-1]))
        return output

    modes = {module: module.training for module in model.modules()}
    layers = {
        layer: vars(layer).get("forward")
        for layer in modes
        if isinstance(layer, BlockSparseLinear | Tunable)
    }
    try:
        for layer in layers:
            vars(layer)["forward"] = (
                functools.partial(layer._stand_in, functools.partial(record, layer))
                if isinstance(layer, Tunable)
                else functools.partial(forward, layer)
            )
        model.eval()
        with torch.no_grad():
            for call in calls:
                if isinstance(call, Mapping):
                    model(**call)
                else:
                    model(*(call if isinstance(call, tuple) else (call,)))
    finally:
        torch.clear_autocast_cache()  # its casts were made without a gradient
        for module, training in modes.items():
            module.training = training
        for layer, own in layers.items():
            vars(layer).pop("forward", None)
            if own is not None:
                vars(layer)["forward"] = own
    return seen


def _has_wider_gradient(layer: BlockSparseLinear, dtype: torch.dtype) -> bool:
    return gradient_dtype(dtype, layer.weight.dtype) != dtype


def _job(
    layer: BlockSparseLinear, dtype: torch.dtype, batches: Sequence[int], name: str, freeze: bool
) -> _tuning.Job:
    sparsity, device, bias = layer._reclaim(), layer.weight.device, layer.bias is not None
    if freeze or layer.frozen:
        request = sparsity.packed_request(device, dtype, bias, batches=batches, name=name)
        gate = sparsity.gate
        return _tuning.Job(request, {"op": "gated", "activation": gate.activation} if gate else {})
    request = request_for(layer.mask, device, dtype, bias, batches=batches, name=name)
    return _tuning.Job(request, {"live": True, "f32_gradient": _has_wider_gradient(layer, dtype)})


def _request_kernels(layer: BlockSparseLinear, dtype: torch.dtype) -> None:
    sparsity, device, bias = layer._reclaim(), layer.weight.device, layer.bias is not None
    if layer.frozen:
        sparsity.packed(layer.weight, dtype, bias)
    else:
        sparsity.live("forward", device, dtype, bias)
        sparsity.live("input_gradient", device, dtype, False)
        sparsity.live("weight_gradient", device, dtype, _has_wider_gradient(layer, dtype))


def refresh(model: nn.Module) -> None:
    """Calls `refresh` on each layer, and refreshes all of the process's attention kernels."""
    for module in model.modules():
        if isinstance(module, HeldModule):
            module.refresh()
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
    `paged_attention` are tuned too.

    Args:
        example_inputs: A tensor, a tuple of arguments or a mapping of keyword arguments for the
            model; or a list of such calls. They run in evaluation mode.
        freeze: Tunes for inference, and freezes the layers that ran.
        batches: More rows of input to tune each layer for, such as 1 for decoding.
        effort: How far to search.
        budget: Cuts the searches short, to end in about so many seconds.
        progress: Draws a bar on standard error.
    """
    more = _settings.checked_batches(batches)
    model = unwrapped(model)
    attention = AttentionCalls(freeze)
    with attention.recorded():
        seen = _watch(
            model, example_inputs if isinstance(example_inputs, list) else [example_inputs]
        )
    jobs = attention.jobs()
    if not seen and not jobs:
        raise InputError("no block-sparse layer ran on the example inputs; call sparsify first")
    names = {layer: name or "layer" for name, layer in model.named_modules()}
    for (layer, dtype), own in seen.items():
        arguments = dtype, [*own, *more], names[layer], freeze
        jobs += layer._jobs(*arguments) if isinstance(layer, Tunable) else [_job(layer, *arguments)]
    results = _tuning.tune(jobs, effort, budget, progress)

    attention.request_kernels()
    for layer, _ in seen:
        if isinstance(layer, Tunable):
            layer._renew()
            continue
        layer._sparsity.renew()
        if freeze:
            _changes.freeze(layer)
    for layer, dtype in seen:
        if isinstance(layer, Tunable):
            layer._request_kernels(dtype, freeze)
        else:
            _request_kernels(layer, dtype)
    return results
