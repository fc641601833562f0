"""Checks a block's fused kernels against its own code, on a random input."""

import contextlib
import inspect
from collections.abc import Callable
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn

from ... import _settings
from .._tracking._module import HeldModule
from ._parts import Parts
from ._weights import ObstacleError

_PAST = 5  # keys that a decoder's one token attends to, beside its own
_TOKENS = 64  # of each of an encoder's two sequences
_SMALL = 2**-6  # an input that is normalized first is so small, lest the residual hide the rest
_ROUNDINGS = 8
_TF32_EPSILON = 2**-10


class _Cache:
    """It has a random past, and keeps what it is given."""

    def __init__(self, past: Tensor) -> None:
        self.past = past
        self.given: list[Tensor] = []

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        self.given = [keys, values]
        return torch.cat([self.past[0], keys], 2), torch.cat([self.past[1], values], 2)


def cache_name(function: Callable[..., Any]) -> str:
    return "cache" if "cache" in inspect.signature(function).parameters else "past_key_values"


@torch.no_grad()
def check(block: nn.Module, parts: Parts) -> None:
    """The two may differ by a few roundings, and by what rounding the input does to the block."""
    generator = torch.Generator("cpu").manual_seed(0)

    def noise(*shape: int) -> Tensor:
        values = torch.randn(shape, generator=generator, dtype=torch.float64, device="cpu")
        return values.to(parts.device, parts.dtype)

    own, forward = parts.architecture, type(block).forward
    shape = (*((1, 1) if own.decodes else (2, _TOKENS)), parts.qkv.inputs)
    x = noise(*shape) * (1 if own.norms_after else _SMALL)
    turns = (3 * noise(1, 1, parts.head_size // 2)).repeat(1, 1, 2)
    angles = (turns.cos(), turns.sin()) if own.decodes else None
    past = noise(2, 1, parts.key_heads, _PAST, parts.head_size)

    def outputs(x: Tensor, is_fused: bool) -> list[Tensor]:
        cache = _Cache(past)
        if is_fused:
            y = parts.forward(x, None, angles, cache if own.decodes else None, {})
        else:
            more = (
                {"position_embeddings": angles, cache_name(forward): cache} if own.decodes else {}
            )
            y = forward(block, x, attention_mask=None, **more)
        return [each.double() for each in (y, *cache.given)]

    epsilon = torch.finfo(parts.dtype).eps
    if parts.dtype is torch.float64:  # transformers takes its norms in float32
        epsilon = torch.finfo(torch.float32).eps
    if parts.dtype is torch.float32 and (
        _settings.current.tf32 or torch.get_float32_matmul_precision() != "highest"
    ):
        epsilon = _TF32_EPSILON
    with contextlib.ExitStack() as stack, torch.autocast(parts.device.type, enabled=False):
        for module in block.modules():
            stack.callback(setattr, module, "training", module.training)
            module.training = False
            if isinstance(module, HeldModule):  # whose own kernels are never needed
                stand_in = partial(module._stand_in, lambda *_: None)
                stack.enter_context(patch.object(module, "forward", stand_in))
        try:
            expected = outputs(x, False)
        except (TypeError, ValueError, RuntimeError) as error:
            raise ObstacleError(f"its own code fails on a probe: {error}") from None
        nearby, got = outputs(x * (1 + epsilon * noise(*shape)), False), outputs(x, True)
    if len(expected) != len(got) or any(
        a.shape != b.shape for a, b in zip(expected, got, strict=True)
    ):
        raise ObstacleError("its own code gives other shapes on a probe")
    for right, near, fused in zip(expected, nearby, got, strict=True):
        gap = (fused - right).norm()
        if not gap <= _ROUNDINGS * (epsilon / 2 * right.norm() + (near - right).norm() / 2):
            raise ObstacleError(f"its own code differs by {gap / right.norm():.2g} on a probe")
