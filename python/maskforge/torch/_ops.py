"""The products as operations of PyTorch, with their derivatives.

Whatever traces or intercepts operations sees `torch.ops.maskforge`. A plain eager call goes around
the dispatcher, whose two trips into Python would cost more than the launch.
"""

from typing import Any

import torch
from torch import Tensor

from .._errors import InputError
from ._graphs import is_traced
from ._sparsity import Sparsity

_library = torch.library.Library("maskforge", "DEF")
_ops = torch.ops.maskforge

Gradients = tuple[Tensor | None, ...]


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None, token: Tensor, rows: int) -> Tensor:
    return Sparsity.of(token).forward(x, weight, bias)


def _input_gradient(dy: Tensor, weight: Tensor, token: Tensor, cols: int) -> Tensor:
    return Sparsity.of(token).input_gradient(dy, weight)


def _weight_gradient(x: Tensor, dy: Tensor, like: Tensor, token: Tensor) -> Tensor:
    return Sparsity.of(token).weight_gradient(x, dy, like.dtype)


def fake_product(operand: Tensor, *others: Any) -> Tensor:
    return operand.new_empty((*operand.shape[:-1], others[-1]))


def fake_weight_gradient(x: Tensor, dy: Tensor, like: Tensor, *others: Tensor) -> Tensor:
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


def define(
    schema: str, real: Any, fake: Any, backward: Any = None, save: Any = _save_tensors
) -> None:
    """Adds an operation. By default its `backward` finds all tensors among its inputs saved."""
    name = _library.define(schema)
    _library.impl(name, real, "CompositeExplicitAutograd")
    torch.library.register_fake(f"maskforge::{name}", fake, lib=_library)
    if backward is not None:
        torch.library.register_autograd(
            f"maskforge::{name}", backward, setup_context=save, lib=_library
        )


define(
    "linear(Tensor x, Tensor weight, Tensor? bias, Tensor token, int rows) -> Tensor",
    _linear,
    fake_product,
    _linear_backward,
    _save_linear,
)
define(
    "linear_input_gradient(Tensor dy, Tensor weight, Tensor token, int cols) -> Tensor",
    _input_gradient,
    fake_product,
    _input_gradient_backward,
)
define(
    "linear_weight_gradient(Tensor x, Tensor dy, Tensor like, Tensor token) -> Tensor",
    _weight_gradient,
    fake_weight_gradient,
    _weight_gradient_backward,
)


def needs_gradient(*operands: Tensor) -> bool:
    return torch.is_grad_enabled() and any(each.requires_grad for each in operands)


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
        if torch.is_grad_enabled() or is_traced(dy):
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


def in_product_type(x: Tensor, weight: Tensor) -> Tensor:
    """By the rules of `nn.functional.linear`."""
    kind = "cuda" if x.is_cuda else "cpu"
    if torch.is_autocast_enabled(kind) and torch.float64 not in (x.dtype, weight.dtype):
        # The weights are rounded within the products, so their gradient keeps its precision.
        return x.to(torch.get_autocast_dtype(kind))
    if x.dtype != weight.dtype:
        raise InputError(f"the input is {x.dtype}, but the layer is {weight.dtype}")
    return x


def linear(layer: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """The product of a BlockSparseLinear."""
    x = in_product_type(x, weight)
    if (
        bias is not None
        and bias.dtype != x.dtype
        and torch.is_autocast_enabled("cuda" if x.is_cuda else "cpu")
    ):
        bias = bias.to(x.dtype)
    if is_traced(x):
        y: Tensor = _ops.linear(x, weight, bias, layer._token, layer.out_features)
    elif torch.is_grad_enabled():
        y = _apply_eagerly(x, weight, bias, layer._sparsity)
    else:
        y = layer._sparsity.forward(x, weight, bias)
    return y
