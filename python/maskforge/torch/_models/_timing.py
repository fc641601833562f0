"""A whole model's time, against that with dense layers."""

import contextlib
import functools
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn

from .._convolution._layer import BlockSparseConv
from .._fused._tuning import unfused
from .._layer import BlockSparseLinear
from .._quantized import QuantizedLinear
from ._modes import in_eval_mode

_SECONDS = 0.5  # after which a measurement makes no further call
_RUNS = 5
_TOKENS = 8


def call_model(model: Callable[..., Any], call: Any) -> None:
    if isinstance(call, Mapping):
        model(**call)
    else:
        model(*(call if isinstance(call, tuple) else (call,)))


@contextlib.contextmanager
def _dense(model: nn.Module) -> Iterator[None]:
    """Layers of one shape share a matrix, so that this needs little memory."""

    @functools.cache
    def matrix(rows: int, cols: int, device: torch.device, dtype: torch.dtype) -> Tensor:
        generator = torch.Generator(device).manual_seed(0)
        values = torch.randn(rows, cols, generator=generator, device=device, dtype=dtype)
        return values.div_(cols**0.5)

    def forward(layer: Any, input: Tensor) -> Tensor:
        home = layer._home()
        weight = matrix(layer.out_features, layer.in_features, home.device, home.dtype)
        return nn.functional.linear(input, weight, layer.bias)

    with unfused(model), contextlib.ExitStack() as stack:
        for layer in model.modules():
            if isinstance(layer, BlockSparseConv):
                convolve = functools.partial(layer._convolve, layer.to_dense().detach())
                stack.enter_context(patch.object(layer, "forward", convolve))
            elif isinstance(layer, BlockSparseLinear) or (
                isinstance(layer, QuantizedLinear) and not layer._is_fp8
            ):
                stack.enter_context(
                    patch.object(layer, "forward", functools.partial(forward, layer))
                )
        yield


def _seconds(run: Callable[[], Any]) -> float:
    """The least of a few runs, after one that is not counted."""
    times: list[float] = []
    while len(times) <= _RUNS and sum(times[1:]) < _SECONDS:
        began = time.perf_counter()
        run()
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        times.append(time.perf_counter() - began)
    return min(times[1:])


def _times(model: Any, call: Any, prompt: Tensor | None) -> list[float]:
    def generate(prompt: Tensor, count: int) -> float:
        mask = torch.ones_like(prompt)
        lengths = {"min_new_tokens": count, "max_new_tokens": count}
        return _seconds(lambda: model.generate(prompt, attention_mask=mask, **lengths))

    times = [_seconds(lambda: call_model(model, call))]
    if prompt is not None:
        times.append((generate(prompt, 2 + _TOKENS) - generate(prompt, 2)) / _TOKENS)
    return times


def report_times(model: nn.Module, call: Any) -> None:
    """Prints them for a call that can be repeated, as one that brings a cache cannot."""
    inputs = (
        [*call.values()]
        if isinstance(call, Mapping)
        else [*call]
        if isinstance(call, tuple)
        else [call]
    )
    if not all(isinstance(each, Tensor | int | float | str | None) for each in inputs):
        return
    tokens = call.get("input_ids") if isinstance(call, Mapping) else next(iter(inputs), None)
    prompt = tokens[:1, -1:] if "generate" in vars(model) and isinstance(tokens, Tensor) else None
    with contextlib.ExitStack() as stack, in_eval_mode(model):
        if prompt is not None:  # the model's own may sample, search or stop early
            stack.enter_context(
                patch.object(model, "generation_config", type(model.generation_config)())
            )
        ours = _times(model, call, prompt)
        with _dense(model):
            dense = _times(model, call, prompt)
    for what, own, theirs in zip(
        ("a forward pass", "a generated token"), ours, dense, strict=False
    ):
        print(f"{what} takes {own * 1e3:.2f} ms, and dense {theirs * 1e3:.2f} ms", file=sys.stderr)
