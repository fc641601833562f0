"""Tuning all of a model's layers for the batches that they really see."""

import collections
import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .. import _settings, _tuning
from .._errors import InputError
from ._checkpoint import unwrapped
from ._layer import BlockSparseLinear, named_layers
from ._sparsity import gradient_dtype, request_for

_Seen = dict[tuple[BlockSparseLinear, torch.dtype], set[int]]


def _watch(model: nn.Module, calls: Sequence[Any]) -> _Seen:
    """The batches of each layer in each type. Layers run as dense ones, so nothing is compiled."""
    seen: _Seen = collections.defaultdict(set)

    def forward(layer: BlockSparseLinear, input: Tensor) -> Tensor:
        output = nn.functional.linear(input, layer.to_dense(), layer.bias)
        seen[layer, output.dtype].add(min(max(math.prod(input.shape[:-1]), 1), 2**20))
        return output

    modes = {module: module.training for module in model.modules()}
    layers = {layer: vars(layer).get("forward") for layer in named_layers(model).values()}
    try:
        for layer in layers:
            vars(layer)["forward"] = functools.partial(forward, layer)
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
    under the autocast that the model will run under.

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
    seen = _watch(model, example_inputs if isinstance(example_inputs, list) else [example_inputs])
    if not seen:
        raise InputError("no block-sparse layer ran on the example inputs; call sparsify first")
    names = {layer: name for name, layer in named_layers(model).items()}

    def wider(layer: BlockSparseLinear, dtype: torch.dtype) -> bool:
        return gradient_dtype(dtype, layer.weight.dtype) != dtype

    jobs = []
    for (layer, dtype), own in seen.items():
        request = request_for(
            layer.mask,
            layer.weight.device,
            dtype,
            layer.bias is not None,
            batches=[*own, *more],
            name=names[layer] or "layer",
        )
        live = {"live": True, "f32_gradient": wider(layer, dtype)}
        jobs.append(_tuning.Job(request, {} if freeze or layer.frozen else live))
    results = _tuning.tune(jobs, effort, budget, progress)

    for layer, _ in seen:
        layer._sparsity.renew()
        if freeze:
            layer._freeze_values()
    for layer, dtype in seen:
        sparsity, device, bias = layer._sparsity, layer.weight.device, layer.bias is not None
        if layer.frozen:
            sparsity.packed(layer.weight, dtype, bias)
        else:
            sparsity.live("forward", device, dtype, bias)
            sparsity.live("input_gradient", device, dtype, False)
            sparsity.live("weight_gradient", device, dtype, wider(layer, dtype))
    return results
