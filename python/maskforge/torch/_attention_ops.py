"""Attention as operations of PyTorch. As in _ops.py, a plain eager call goes around them."""

import collections
import functools
from typing import Any

import torch
from torch import Tensor

from .._errors import Error
from . import _attention_launch as launch
from ._attention_launch import CALL_SCHEMA, INTEGER_TENSORS, Call, empty_lse, empty_rows
from ._attention_mask import AttentionMask, of_numbers, stored
from ._block_lists import is_listed
from ._mods import sink_gradient
from ._operands import refuse_tangents
from ._ops import Gradients, _ops, define, needs_gradient
from ._tracking._graphs import is_traced

_BACKWARD_TENSORS = 7
_CHANGED = (
    "the mask, a mod, the lists or the lengths changed between attention's forward and backward "
    "pass"
)

_is_exporting = getattr(torch.compiler, "is_exporting", torch.compiler.is_compiling)
# For a compiled backward pass that runs the forward pass again, and so holds none of its results.
_latest: collections.deque[AttentionMask] = collections.deque(maxlen=8)


def _call_of(arguments: tuple[Any, ...]) -> Call:
    """A compiler may have chosen other strides for the integers."""
    call = Call(*arguments)
    integers = call.tensors()[:INTEGER_TENSORS]
    return call.with_tensors([each if each is None else each.contiguous() for each in integers])


def _mask_of(call: Call) -> AttentionMask | None:
    return of_numbers(tuple(call.masks), call.contents) if call.masks else None


def _forward(q: Tensor, k: Tensor, v: Tensor, *arguments: Any) -> tuple[Tensor, Tensor]:
    refuse_tangents(q, k, v)
    call, lse = _call_of(arguments), empty_lse(q)
    if (mask := _mask_of(call)) is not None:
        # A compiled backward pass has only the mask's number, and this memory.
        vars(lse.untyped_storage())["maskforge_mask"] = mask
        if mask not in _latest:
            _latest.append(mask)
    return launch.forward(q, k, v, call, lse), lse


def _backward(*arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    d_o, d_lse, q, k, v, o, lse = arguments[:_BACKWARD_TENSORS]
    return launch.backward(d_o, d_lse, q, k, v, o, lse, _call_of(arguments[_BACKWARD_TENSORS:]))


def _fake_forward(q: Tensor, k: Tensor, v: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
    return empty_rows(q, v.shape[-1]), empty_lse(q)


def _fake_backward(d_o: Tensor, d_lse: Tensor | None, *others: Any) -> tuple[Tensor, ...]:
    return tuple(empty_rows(each) for each in others[:3])


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    call = Call(*inputs[3:])
    tensors = call.tensors()
    ctx.save_for_backward(*inputs[:3], *tensors, *output)
    ctx.call = call.with_tensors([None] * len(tensors))
    ctx.sinks = call.learned_sinks()
    ctx.set_materialize_grads(False)


def _gradients(
    ctx: Any, saved: tuple[Any, ...], d_o: Tensor | None, d_lse: Tensor | None
) -> Gradients:
    refuse_tangents(d_o, d_lse)
    q, k, v, *tensors, o, lse = saved
    call = ctx.call.with_tensors(tensors)
    d_o = torch.zeros_like(o) if d_o is None else d_o
    if torch.is_grad_enabled() or is_traced(d_o):
        gradients = _ops.attention_backward(d_o, d_lse, q, k, v, o, lse, *call)
    else:
        gradients = launch.backward(d_o, d_lse, q, k, v, o, lse, call)
    others: list[Tensor | None] = [None] * len(call)
    if ctx.sinks is not None:
        others[ctx.sinks] = sink_gradient(call[ctx.sinks], o, lse, d_o, d_lse)
    return *gradients, *others


def _no_second_derivative(ctx: Any, *gradients: Tensor) -> Gradients:
    raise Error("attention has no second derivative")


define(
    f"attention(Tensor q, Tensor k, Tensor v, {CALL_SCHEMA}) -> (Tensor, Tensor)",
    _forward,
    _fake_forward,
    lambda ctx, d_o, d_lse: _gradients(ctx, ctx.saved_tensors, d_o, d_lse),
    _save,
)
define(
    "attention_backward(Tensor d_o, Tensor? d_lse, Tensor q, Tensor k, Tensor v, Tensor o, "
    f"Tensor lse, {CALL_SCHEMA}) -> (Tensor, Tensor, Tensor)",
    _backward,
    _fake_backward,
    _no_second_derivative,
    lambda ctx, inputs, output: None,
)


@functools.lru_cache(64)
def _as_tensor(numbers: tuple[int, ...]) -> Tensor:
    with torch.inference_mode(False):
        return torch.tensor(numbers, dtype=torch.int64, device="cpu")


class _EagerAttention(torch.autograd.Function):
    """Hooks on saved tensors turn off autograd's own checks, and a checkpoint's bring back what a
    second forward pass saved. So the mask and the integers are also held here, to compare."""

    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, call: Call
    ) -> tuple[Tensor, Tensor]:
        lse = empty_lse(q)
        o = launch.forward(q, k, v, call, lse)
        mod = hash((call.mod, *map(repr, call.numbers)))
        names = _as_tensor((*call.masks, call.causal, call.window, call.sinks, mod))
        _save(ctx, (q, k, v, *call), (o, lse, names))
        ctx.mask = _mask_of(call)
        ctx.blocks = ctx.mask and ctx.mask._masks
        held: tuple[Any, ...] = (*call.tensors(), names)
        ctx.held = [each if each is None else (each, each._version) for each in held]
        return o, lse

    @staticmethod
    def backward(ctx: Any, d_o: Tensor | None, d_lse: Tensor | None) -> Gradients:
        if ctx.mask is not None and ctx.mask._masks is not ctx.blocks:
            raise Error(_CHANGED)
        *saved, names = ctx.saved_tensors
        call, differences = ctx.call.with_tensors(saved[3:-2]), []
        for held, tensor in zip(ctx.held, (*saved[3:-2], names), strict=True):
            if held is not None and held[0]._version != held[1]:
                raise Error(_CHANGED)
            if held is not None and held[0] is not tensor:
                differs = held[0] != tensor
                if tensor.is_floating_point():
                    differs &= ~(held[0].isnan() & tensor.isnan())
                if call.counts is not None and call.indices is not None and tensor is call.indices:
                    # What follows a list may be anything.
                    differs &= is_listed(call.counts, call.indices)
                if tensor is call.full_indices:
                    differs &= is_listed(call.full_counts, tensor)
                differences.append(differs)
        found = _gradients(ctx, tuple(saved), d_o, d_lse)
        gradients = *found[:3], None if ctx.sinks is None else found[3 + ctx.sinks], None
        for differs in differences:
            launch.spoil_if(differs, Error(_CHANGED), *gradients)
        return gradients


_apply_eagerly = super(torch.autograd.Function, _EagerAttention).apply


def _savable(call: Call) -> Call:
    """A mask that was made under inference_mode may serve in training later."""
    tensors = call.tensors()
    if not any(each is not None and each.is_inference() for each in tensors):
        return call
    return call.with_tensors(
        [x.clone() if x is not None and x.is_inference() else x for x in tensors]
    )


def attend(q: Tensor, k: Tensor, v: Tensor, call: Call, return_lse: bool) -> Any:
    """The output, and the log-sum-exp if it was asked for, and perhaps if not."""
    if is_traced(q) or type(k) is not Tensor or type(v) is not Tensor:
        if not torch.compiler.is_dynamo_compiling():
            refuse_tangents(q, k, v)
            if call.masks and _is_exporting():
                masks, contents = stored(call.masks)
                call = call._replace(masks=masks, contents=contents)
        return _ops.attention(q, k, v, *call)
    refuse_tangents(q, k, v)
    field = call.learned_sinks()
    sinks: Any = None if field is None else call[field]
    if needs_gradient(q, k, v, sinks):
        return _apply_eagerly(q, k, v, sinks, _savable(call))
    lse = empty_lse(q) if return_lse else None
    return launch.forward(q, k, v, call, lse), lse
