"""Attention as operations of PyTorch. As in _ops.py, a plain eager call goes around them."""

import functools
from typing import Any

import torch
from torch import Tensor

from .. import _numbers
from .._errors import Error
from . import _attention_launch as launch
from ._attention_launch import CALL_SCHEMA, CALL_TENSORS, Call, empty_lse, empty_rows
from ._attention_mask import CACHED_MASKS
from ._graphs import is_traced
from ._ops import Gradients, _ops, define, needs_gradient

_BACKWARD_TENSORS = 7


def _call_of(arguments: tuple[Any, ...]) -> Call:
    """A compiler may have chosen other strides for the integers."""
    tensors = (None if each is None else each.contiguous() for each in arguments[:CALL_TENSORS])
    return Call._make((*tensors, *arguments[CALL_TENSORS:]))


@functools.lru_cache(CACHED_MASKS)
def _keep(numbers: tuple[int, ...]) -> list[Any]:
    """A compiled backward pass holds only its masks' numbers, so the latest masks are kept."""
    return [_numbers.find(number) for number in numbers]


def _forward(q: Tensor, k: Tensor, v: Tensor, *arguments: Any) -> tuple[Tensor, Tensor]:
    call, lse = _call_of(arguments), empty_lse(q)
    _keep(tuple(call.masks))
    return launch.forward(q, k, v, call, lse), lse


def _backward(*arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    d_o, d_lse, q, k, v, o, lse = arguments[:_BACKWARD_TENSORS]
    return launch.backward(d_o, d_lse, q, k, v, o, lse, _call_of(arguments[_BACKWARD_TENSORS:]))


def _fake_forward(q: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
    return empty_rows(q), empty_lse(q)


def _fake_backward(d_o: Tensor, d_lse: Tensor | None, *others: Any) -> tuple[Tensor, ...]:
    return tuple(empty_rows(each) for each in others[:3])


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[:3], *output, *inputs[3 : 3 + CALL_TENSORS])
    ctx.numbers = inputs[3 + CALL_TENSORS :]
    ctx.set_materialize_grads(False)


def _gradients(ctx: Any, d_o: Tensor | None, d_lse: Tensor | None) -> Gradients:
    q, k, v, o, lse, *tensors = ctx.saved_tensors
    call = Call._make((*tensors, *ctx.numbers))
    d_o = torch.zeros_like(o) if d_o is None else d_o
    if torch.is_grad_enabled() or is_traced(d_o):
        gradients = _ops.attention_backward(d_o, d_lse, q, k, v, o, lse, *call)
    else:
        gradients = launch.backward(d_o, d_lse, q, k, v, o, lse, call)
    return *gradients, *(None for _ in call)


def _no_second_derivative(ctx: Any, *gradients: Tensor) -> Gradients:
    raise Error("attention has no second derivative")


define(
    f"attention(Tensor q, Tensor k, Tensor v, {CALL_SCHEMA}) -> (Tensor, Tensor)",
    _forward,
    _fake_forward,
    _gradients,
    _save,
)
define(
    "attention_backward(Tensor d_o, Tensor? d_lse, Tensor q, Tensor k, Tensor v, Tensor o, "
    f"Tensor lse, {CALL_SCHEMA}) -> (Tensor, Tensor, Tensor)",
    _backward,
    _fake_backward,
    _no_second_derivative,
)


class _EagerAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, call: Call) -> tuple[Tensor, Tensor]:
        lse = empty_lse(q)
        output = launch.forward(q, k, v, call, lse), lse
        _save(ctx, (q, k, v, *call), output)
        ctx.masks = [_numbers.find(number) for number in call.masks]  # keeps their numbers valid
        ctx.blocks = [getattr(mask, "_masks", None) for mask in ctx.masks]
        return output

    @staticmethod
    def backward(ctx: Any, d_o: Tensor | None, d_lse: Tensor | None) -> Gradients:
        for mask, blocks in zip(ctx.masks, ctx.blocks, strict=True):
            if getattr(mask, "_masks", None) is not blocks:
                raise Error("the mask was set between attention's forward and backward pass")
        return _gradients(ctx, d_o, d_lse)[:4]


_apply_eagerly = super(torch.autograd.Function, _EagerAttention).apply


def attend(q: Tensor, k: Tensor, v: Tensor, call: Call, return_lse: bool) -> Any:
    """The output, and the log-sum-exp if it was asked for, and perhaps if not."""
    if is_traced(q):
        return _ops.attention(q, k, v, *call)
    if needs_gradient(q, k, v):
        return _apply_eagerly(q, k, v, call)
    lse = empty_lse(q) if return_lse else None
    return launch.forward(q, k, v, call, lse), lse
