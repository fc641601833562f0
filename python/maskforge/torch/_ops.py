"""The products as operations of PyTorch, with their derivatives.

Whatever traces or intercepts operations sees `torch.ops.maskforge`. A plain eager call goes around
the dispatcher, whose two trips into Python would cost more than the launch.

An operation's `stored` are its layer's buffers, or under `torch.compile` its token. A `weight` of
None is that of the frozen layer which the token stands for.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from .._errors import InputError
from . import _blocks
from ._linear._products import forward, input_gradient, weight_gradient
from ._operands import refuse_tangents
from ._sparsity import Sparsity
from ._tracking._epochs import refuse_backward
from ._tracking._graphs import exports_to_onnx, is_traced
from ._zeros._kept import kept_zeros, with_zeros_fixed

_library = torch.library.Library("maskforge", "DEF")
_ops = torch.ops.maskforge

Gradients = tuple[Any, ...]
Stored = Sequence[Tensor]


def _resolve(weight: Tensor | None, stored: Stored) -> tuple[Sparsity, Tensor]:
    sparsity = Sparsity.of(stored, *(() if weight is None else weight.shape[1:]))
    if weight is None:
        if sparsity.home is None:
            refuse_backward()
        return sparsity, sparsity.home
    return sparsity, weight


def fake_product(operand: Tensor, *others: Any) -> Tensor:
    return operand.new_empty((*operand.shape[:-1], others[-1]))


def _fake_weight_gradient(x: Tensor, dy: Tensor, like: Tensor, *others: Any) -> Tensor:
    return like.new_empty(like.shape)


def _bias_gradient(dy: Tensor) -> Tensor:
    return dy.reshape(-1, dy.shape[-1]).sum(0)


def _save_tensors(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    """Up to the list of stored ones, with which they end. What follows is `ctx.settings`."""
    count = next(i for i, each in enumerate(inputs) if isinstance(each, list | tuple))
    ctx.save_for_backward(*inputs[:count], *inputs[count])
    ctx.settings = inputs[count + 1 :]


def define(
    schema: str, real: Any, fake: Any, backward: Any = None, save: Any = _save_tensors
) -> Any:
    """Adds an operation. By default its `backward` finds all tensors among its inputs saved."""

    @functools.wraps(real)
    def checked(*arguments: Any) -> Any:
        refuse_tangents(*arguments)
        return real(*arguments)

    name = _library.define(schema)
    _library.impl(name, checked, "CompositeExplicitAutograd")
    torch.library.register_fake(f"maskforge::{name}", fake, lib=_library)
    if backward is not None:
        torch.library.register_autograd(
            f"maskforge::{name}", backward, setup_context=save, lib=_library
        )
    return getattr(_ops, name)


class Products:
    """A layer's three products. Each is linear in both its operands, so its derivatives are the
    other two.

    Args:
        layer: The schema of the arguments that stand for the layer. It starts with `stored`.
        forward, input_gradient, weight_gradient: Compute them.
        fakes: Give the shapes of the first two.
        zeros: Gives `kept_zeros` for a weight and the layer's arguments.
    """

    def __init__(
        self,
        name: str,
        layer: str,
        forward: Any,
        input_gradient: Any,
        weight_gradient: Any,
        fakes: tuple[Any, Any] = (fake_product, fake_product),
        zeros: Callable[..., Tensor | None] = lambda *_: None,
    ) -> None:
        self._zeros = zeros
        self._settings = layer.count(",")
        self._y = define(
            f"{name}(Tensor x, Tensor? weight, Tensor? bias, {layer}, int rows) -> Tensor",
            forward,
            fakes[0],
            self._y_backward,
            self._save_y,
        )
        self._dx = define(
            f"{name}_input_gradient(Tensor dy, Tensor? weight, {layer}, int cols) -> Tensor",
            input_gradient,
            fakes[1],
            self._dx_backward,
        )
        self._dw = define(
            f"{name}_weight_gradient(Tensor x, Tensor dy, Tensor like, {layer}) -> Tensor",
            weight_gradient,
            _fake_weight_gradient,
            self._dw_backward,
        )

    def gradients(
        self, needed: Sequence[bool], dy: Tensor, x: Tensor, weight: Tensor, cols: int, *layer: Any
    ) -> Gradients:
        """Of the forward product's x, weight and bias."""
        return (
            self._dx(dy, weight, *layer, cols) if needed[0] else None,
            self._dw(x, dy, weight, *layer) if needed[1] else None,
            _bias_gradient(dy) if needed[2] else None,
        )

    def _save_y(self, ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        x, weight, _, *others = inputs
        ctx.cols = x.shape[-1]
        is_trained = weight is not None and weight.requires_grad
        _save_tensors(ctx, (x if is_trained else None, weight, *others), output)

    def _saved(self, ctx: Any, count: int) -> tuple[Any, ...]:
        """So many operands, the layer's arguments, and the gradients of all from `stored` on."""
        tensors = ctx.saved_tensors
        stored = [*tensors[count:]]
        none = [None] * len(stored), *(None for _ in ctx.settings)
        return *tensors[:count], (stored, *ctx.settings[: self._settings]), none

    def _y_backward(self, ctx: Any, dy: Tensor) -> Gradients:
        x, weight, layer, none = self._saved(ctx, 2)
        return *self.gradients(ctx.needs_input_grad, dy, x, weight, ctx.cols, *layer), *none

    def _dx_backward(self, ctx: Any, ddx: Tensor) -> Gradients:
        (dy, weight, layer, none), needed = self._saved(ctx, 2), ctx.needs_input_grad
        return (
            self._y(ddx, weight, None, *layer, dy.shape[-1]) if needed[0] else None,
            self._dw(ddx, dy, weight, *layer) if needed[1] else None,
            *none,
        )

    def _dw_backward(self, ctx: Any, ddw: Tensor) -> Gradients:
        (x, dy, weight, layer, none), needed = self._saved(ctx, 3), ctx.needs_input_grad
        ddw = with_zeros_fixed(ddw, self._zeros(weight, *layer))
        return (
            self._dx(dy, ddw, *layer, x.shape[-1]) if needed[0] else None,
            self._y(x, ddw, None, *layer, dy.shape[-1]) if needed[1] else None,
            None,
            *none,
        )


def _linear(x: Tensor, weight: Any, bias: Any, stored: Stored, _: int, gated: bool = False) -> Any:
    sparsity, values = _resolve(weight, stored)
    return forward(sparsity, x, values, bias, sparsity.gate if gated else None)


def _input_gradient(dy: Tensor, weight: Tensor | None, stored: Stored, cols: int) -> Tensor:
    sparsity, values = _resolve(weight, stored)
    return input_gradient(sparsity, dy, values)


def _weight_gradient(x: Tensor, dy: Tensor, like: Tensor, stored: Stored) -> Tensor:
    return weight_gradient(_resolve(like, stored)[0], x, dy, like)


def _kept_zeros(weight: Tensor, stored: Stored) -> Tensor | None:
    return kept_zeros(_resolve(weight, stored)[0], weight)


def _kept_zeros_op(weight: Tensor, stored: Stored) -> Tensor:
    zeros = _kept_zeros(weight, stored)
    return weight.new_zeros(weight.shape, dtype=torch.bool) if zeros is None else zeros.contiguous()


_products = Products(
    "linear", "Tensor[] stored", _linear, _input_gradient, _weight_gradient, zeros=_kept_zeros
)
define(
    "kept_zeros(Tensor weight, Tensor[] stored) -> Tensor",
    _kept_zeros_op,
    lambda weight, _: weight.new_empty(weight.shape, dtype=torch.bool),
)
define(
    "gated_linear(Tensor x, Tensor? weight, Tensor? bias, Tensor[] stored, int rows) -> Tensor",
    functools.partial(_linear, gated=True),
    fake_product,
)


def needs_gradient(*operands: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(
        each is not None and each.requires_grad for each in operands
    )


class _EagerLinear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, sparsity: Sparsity
    ) -> Tensor:
        y = forward(sparsity, x, weight, bias)
        ctx.sparsity, ctx.slots = sparsity, sparsity.slots
        ctx.save_for_backward(x if weight.requires_grad else None, weight)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Gradients:
        sparsity, needed = ctx.sparsity, ctx.needs_input_grad
        sparsity.sync()
        if sparsity.slots is not ctx.slots:
            refuse_backward()
        x, weight = ctx.saved_tensors
        if torch.is_grad_enabled() or is_traced(dy):
            return *_products.gradients(
                needed, dy, x, weight, sparsity.cols, [sparsity.token]
            ), None
        refuse_tangents(dy)
        if dy.stride(-1) != 1:
            dy = dy.contiguous()  # once for both products
        return (
            input_gradient(sparsity, dy, weight) if needed[0] else None,
            weight_gradient(sparsity, x, dy, weight) if needed[1] else None,
            _bias_gradient(dy) if needed[2] else None,
            None,
        )


# Function.apply without its part in Python, which serves torch.func and takes microseconds.
_apply_eagerly = super(torch.autograd.Function, _EagerLinear).apply


def in_product_type(x: Tensor, weight: Tensor) -> Tensor:
    """By the rules of `nn.functional.linear`."""
    if forward_ad._current_level >= 0:
        refuse_tangents(x, weight)
    kind = "cuda" if x.is_cuda else "cpu"
    if (
        torch.is_autocast_enabled(kind)
        and x.is_floating_point()
        and torch.float64 not in (x.dtype, weight.dtype)
    ):
        # The weights are rounded within the products, so their gradient keeps its precision.
        return x.to(torch.get_autocast_dtype(kind))
    if x.dtype != weight.dtype:
        raise InputError(f"the input is {x.dtype}, but the layer is {weight.dtype}")
    return x


def traced_operands(layer: Any, x: Tensor, weight: Tensor) -> tuple[Tensor | None, list[Tensor]]:
    """The operation's `weight` and `stored`.

    CUDA graphs take a pointer to each input at each replay, which would count as a write. So a
    weight that is packed into a second copy stays out of the graph.
    """
    stored, sparsity = layer._stored(), layer._sparsity
    is_hidden = (
        len(stored) == 1
        and x.is_cuda
        and sparsity.frozen
        and (sparsity.has_packed_copy or x.dtype != weight.dtype)
        and not weight.requires_grad
        and weight is sparsity.home
    )
    return None if is_hidden else weight, stored


def linear(layer: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """The product of a BlockSparseLinear."""
    x = in_product_type(x, weight)
    if bias is not None:
        if forward_ad._current_level >= 0:
            refuse_tangents(bias)
        if bias.dtype != x.dtype and torch.is_autocast_enabled("cuda" if x.is_cuda else "cpu"):
            bias = bias.to(x.dtype)
    if is_traced(x):
        if exports_to_onnx():
            slots = layer._sparsity.slots
            dense = _blocks.scatter(slots.in_bsr_order(weight), slots.mask)
            return torch.nn.functional.linear(x, dense, bias)
        values, stored = traced_operands(layer, x, weight)
        y: Tensor = _ops.linear(x, values, bias, stored, layer.out_features)
    elif torch.is_grad_enabled():
        y = _apply_eagerly(x, weight, bias, layer._current())
    else:
        y = forward(layer._current(), x, weight, bias)
    return y
