"""The products as operations of PyTorch, with their derivatives.

Whatever traces or intercepts operations sees `torch.ops.maskforge`. A plain eager call goes around
the dispatcher, whose two trips into Python would cost more than the launch.
"""

from typing import Any

import torch
from torch import Tensor

from .._errors import InputError
from ._sparsity import Sparsity

_library = torch.library.Library("maskforge", "DEF")
_library.define("linear(Tensor x, Tensor weight, Tensor? bias, Tensor token, int rows) -> Tensor")
_library.define("linear_input_gradient(Tensor dy, Tensor weight, Tensor token, int cols) -> Tensor")
_library.define("linear_weight_gradient(Tensor x, Tensor dy, Tensor like, Tensor token) -> Tensor")
_ops = torch.ops.maskforge

Gradients = tuple[Tensor | None, ...]


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None, token: Tensor, rows: int) -> Tensor:
    return Sparsity.of(token).forward(x, weight, bias)


def _input_gradient(dy: Tensor, weight: Tensor, token: Tensor, cols: int) -> Tensor:
    return Sparsity.of(token).input_gradient(dy, weight)


def _weight_gradient(x: Tensor, dy: Tensor, like: Tensor, token: Tensor) -> Tensor:
    return Sparsity.of(token).weight_gradient(x, dy, like.dtype)


def _fake_product(operand: Tensor, *others: Any) -> Tensor:
    return operand.new_empty((*operand.shape[:-1], others[-1]))


def _fake_weight_gradient(x: Tensor, dy: Tensor, like: Tensor, token: Tensor) -> Tensor:
    return like.new_empty(like.shape)


def _bias_gradient(dy: Tensor) -> Tensor:
    return dy.reshape(-1, dy.shape[-1]).sum(0)


def _traced_gradients(
    needed: tuple[bool, ...], dy: Tensor, x: Tensor, weight: Tensor, token: Tensor, cols: int
) -> Gradients:
    return (
        _ops.linear_input_gradient(dy, weight, token, cols) if needed[0] else None,
        _ops.linear_weight_gradient(x, dy, weight, token) if needed[1] else None,
        _bias_gradient(dy) if needed[2] else None,
    )


def _save_linear(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, weight, _, token, _ = inputs
    ctx.cols = x.shape[-1]
    ctx.save_for_backward(x if weight.requires_grad else None, weight, token)


def _linear_backward(ctx: Any, dy: Tensor) -> Gradients:
    x, weight, token = ctx.saved_tensors
    return *_traced_gradients(ctx.needs_input_grad, dy, x, weight, token, ctx.cols), None, None


def _save_tensors(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*(each for each in inputs if isinstance(each, Tensor)))


# Each product is linear in both its operands, and its derivatives are the other two.
def _input_gradient_backward(ctx: Any, ddx: Tensor) -> Gradients:
    dy, weight, token = ctx.saved_tensors
    needed = ctx.needs_input_grad
    return (
        _ops.linear(ddx, weight, None, token, dy.shape[-1]) if needed[0] else None,
        _ops.linear_weight_gradient(ddx, dy, weight, token) if needed[1] else None,
        None,
        None,
    )


def _weight_gradient_backward(ctx: Any, ddw: Tensor) -> Gradients:
    x, dy, _, token = ctx.saved_tensors
    needed = ctx.needs_input_grad
    return (
        _ops.linear_input_gradient(dy, ddw, token, x.shape[-1]) if needed[0] else None,
        _ops.linear(x, ddw, None, token, dy.shape[-1]) if needed[1] else None,
        None,
        None,
    )


def _register(name: str, real: Any, fake: Any, save: Any, backward: Any) -> None:
    _library.impl(name, real, "CompositeExplicitAutograd")
    torch.library.register_fake(f"maskforge::{name}", fake, lib=_library)
    torch.library.register_autograd(
        f"maskforge::{name}", backward, setup_context=save, lib=_library
    )


_register("linear", _linear, _fake_product, _save_linear, _linear_backward)
_register(
    "linear_input_gradient", _input_gradient, _fake_product, _save_tensors, _input_gradient_backward
)
_register(
    "linear_weight_gradient",
    _weight_gradient,
    _fake_weight_gradient,
    _save_tensors,
    _weight_gradient_backward,
)

_is_compiling = torch.compiler.is_compiling
_dispatch_modes = torch._C._len_torch_dispatch_stack
_is_jit_tracing = getattr(torch._C, "_get_tracing_state", lambda: None)  # it is being retired


class _EagerLinear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, sparsity: Sparsity
    ) -> Tensor:
        ctx.sparsity = sparsity
        ctx.save_for_backward(x if weight.requires_grad else None, weight)
        return sparsity.forward(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Gradients:
        x, weight = ctx.saved_tensors
        sparsity, needed = ctx.sparsity, ctx.needs_input_grad
        if torch.is_grad_enabled() or type(dy) is not Tensor or _dispatch_modes():
            token = sparsity.token(weight.device)
            return *_traced_gradients(needed, dy, x, weight, token, sparsity.cols), None
        if dy.stride(-1) != 1:
            dy = dy.contiguous()  # once for both products
        return (
            sparsity.input_gradient(dy, weight) if needed[0] else None,
            sparsity.weight_gradient(x, dy, weight.dtype) if needed[1] else None,
            _bias_gradient(dy) if needed[2] else None,
            None,
        )


# Function.apply without its part in Python, which serves torch.func and takes microseconds.
_apply_eagerly = super(torch.autograd.Function, _EagerLinear).apply


def linear(layer: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """The product of a BlockSparseLinear, with the rules for types of `nn.functional.linear`."""
    kind = "cuda" if x.is_cuda else "cpu"
    if torch.is_autocast_enabled(kind) and torch.float64 not in (x.dtype, weight.dtype):
        # The weights are rounded within the products, so their gradient keeps its precision.
        dtype = torch.get_autocast_dtype(kind)
        x, bias = x.to(dtype), None if bias is None else bias.to(dtype)
    elif x.dtype != weight.dtype:
        raise InputError(f"the input is {x.dtype}, but the layer is {weight.dtype}")

    if (
        _is_compiling()
        or type(x) is not Tensor
        or x.is_meta
        or _dispatch_modes()
        or _is_jit_tracing()
    ):
        y: Tensor = _ops.linear(x, weight, bias, layer._token, layer.out_features)
    elif torch.is_grad_enabled():
        y = _apply_eagerly(x, weight, bias, layer._sparsity)
    else:
        y = layer._sparsity.forward(x, weight, bias)
    return y
