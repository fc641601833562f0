"""A convolution's three products on tensors [images, height, width, channels], with derivatives.

The mask and the kernels are in a `Sparsity`, as a linear layer's are. The window comes with each
call, so that an exported program has it too.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ... import _settings
from ..._errors import InputError
from ..._layers import Layer, Request
from .._operands import (
    _context,
    _describe,
    _readable,
    _rows,
    gradient_dtype,
    refuse_tangents,
    request_for,
)
from .._ops import Gradients, Products, Stored, _bias_gradient, _resolve
from .._sparsity import Sparsity
from .._tracking._epochs import refuse_backward
from .._tracking._graphs import beside_capture, captures, is_traced
from ._window import Form, Size, Window

_TYPICAL_PIXELS = 16 * 16  # of the outputs that the runtime tunes for, unless it is told a size
_MAX_SIZES = 4096


def _form(sparsity: Sparsity, window: Window, size: Size, *key: Any) -> Form:
    """That of the winners for this size, if there are any. Otherwise nothing new is compiled.

    The key is a live kernel's, where the product "packed" stands for the frozen layer's.
    """
    known: dict[Size, Form] = sparsity.forms.setdefault((window, *key), {})
    if size in known:
        return known[size]
    product, device, dtype, extra = key
    form = window.form(size)

    def request() -> Request:
        if product == "packed":
            return sparsity.packed_request(device, dtype, extra, **dict(form))
        option = {"bias" if product == "forward" else "f32_gradient": extra}
        more = {"product": product, "live": True, **option, **dict(form)}
        return request_for([sparsity.mask], device, dtype, **more)

    if not beside_capture(lambda: request().tuned_batches()):
        points = tuple(-(-rows // _TYPICAL_PIXELS) for rows in _settings.current.batches)
        form = next(iter(known.values()), window.form(batches=points))
    if len(known) >= _MAX_SIZES:
        known.popitem()
    return known.setdefault(size, form)


def live_kernel(sparsity: Sparsity, window: Window, size: Size, *key: Any) -> Any:
    return sparsity.kernel(*key, _form(sparsity, window, size, *key))


def packed_kernel(
    sparsity: Sparsity, window: Window, size: Size, weight: Tensor, dtype: torch.dtype, bias: bool
) -> Any:
    form = _form(sparsity, window, size, "packed", weight.device, dtype, bias)
    return sparsity.packed(weight, dtype, bias, form)


def _check(sparsity: Sparsity, name: str, images: Tensor, channels: int, weight: Tensor) -> None:
    if weight.shape != sparsity.values_shape:
        raise InputError(
            f"the weight has the shape {tuple(weight.shape)}, but the layer's blocks are "
            f"{sparsity.values_shape}; see from_dense"
        )
    if images.dim() != 4 or images.shape[3] != channels or images.device != weight.device:
        raise InputError(
            f"the {name} is {_describe(images)}, channels last, but the layer takes {channels} "
            f"channels on {weight.device}"
        )


def _check_gradient(dy: Tensor, images: int, window: Window, size: Size) -> None:
    if dy.shape[:3] != (images, *window.output(*size)):
        raise InputError(f"the gradient is {_describe(dy)}, but the input {images} of {size}")


def _launch(sparsity: Sparsity, kernel: Any, like: Tensor, size: Size, *operands: int) -> None:
    stream, workspace, _held = _context(like, kernel.workspace_bytes)
    if captures:
        sparsity.guard(kernel)
    kernel.launch(stream, workspace, kernel.workspace_bytes, len(like), *operands, *size)


def forward(
    sparsity: Sparsity, window: Window, x: Tensor, weight: Tensor, bias: Tensor | None
) -> Tensor:
    if sparsity.copies.waiting:
        sparsity.copies.settle_own()
    sparsity.check_written()
    sparsity.epoch.check()
    _check(sparsity, "input", x, window.channels, weight)
    device, dtype, size, offset = x.device, x.dtype, (x.shape[1], x.shape[2]), 0
    if bias is not None:
        if (bias.shape, bias.dtype, bias.device) != ((sparsity.rows,), dtype, device):
            raise InputError(f"the bias is {_describe(bias)}, but the input {_describe(x)}")
        bias, offset, _ = _rows(bias, sparsity.rows)
    y = x.new_empty((len(x), *window.output(*size), sparsity.rows))
    _x, start, stride = _rows(x, window.channels)
    has_bias = bias is not None
    if sparsity.frozen and (
        packed := packed_kernel(sparsity, window, size, weight, dtype, has_bias)
    ):
        more = packed.weights, offset, y.data_ptr(), packed.may_chain
        _launch(sparsity, packed, x, size, start, stride, *more)
        packed.may_chain |= len(x) > 0
    else:
        kernel = live_kernel(sparsity, window, size, "forward", device, dtype, has_bias)
        _values, address = _readable(weight, dtype)
        _launch(sparsity, kernel, x, size, start, stride, address, offset, y.data_ptr())
    return y


def input_gradient(
    sparsity: Sparsity, window: Window, dy: Tensor, weight: Tensor, size: Size
) -> Tensor:
    sparsity.epoch.check()
    _check(sparsity, "gradient", dy, sparsity.rows, weight)
    _check_gradient(dy, len(dy), window, size)
    kernel = live_kernel(sparsity, window, size, "input_gradient", dy.device, dy.dtype, False)
    _dy, start, stride = _rows(dy, sparsity.rows)
    _values, address = _readable(weight, dy.dtype)
    dx = dy.new_empty((len(dy), *size, window.channels))
    _launch(sparsity, kernel, dy, size, start, stride, address, dx.data_ptr())
    return dx


def run_weight_gradient(kernel: Layer, x: Tensor, dy: Tensor, dw: Tensor, accumulate: bool) -> None:
    """The operands must have been checked."""
    _x, *x_operands = _rows(x, x.shape[3])
    _dy, *dy_operands = _rows(dy, dy.shape[3])
    stream, workspace, _held = _context(x, kernel.workspace_bytes)
    kernel.launch(
        stream, workspace, kernel.workspace_bytes, len(x),
        *x_operands, *dy_operands, dw.data_ptr(), accumulate, *x.shape[1:3],
    )  # fmt: skip


def weight_gradient(
    sparsity: Sparsity, window: Window, x: Tensor, dy: Tensor, like: Tensor
) -> Tensor:
    if sparsity.copies.waiting:
        sparsity.copies.settle()
    sparsity.epoch.check()
    _check(sparsity, "input", x, window.channels, like)
    _check(sparsity, "gradient", dy, sparsity.rows, like)
    size, dtype = (x.shape[1], x.shape[2]), x.dtype
    _check_gradient(dy, len(x), window, size)
    if dy.dtype is not dtype:
        raise InputError(f"the gradient is {_describe(dy)}, but the input {_describe(x)}")
    written = gradient_dtype(dtype, like.dtype)
    key = "weight_gradient", x.device, dtype, written is not dtype
    kernel = live_kernel(sparsity, window, size, *key)
    dw = x.new_empty(sparsity.values_shape, dtype=written)
    if captures:
        sparsity.guard(kernel)
    run_weight_gradient(kernel, x, dy, dw, accumulate=False)
    if sparsity.observer is not None:
        sparsity.observer(x, dy, window)
    return dw.to(like.dtype)


# The operations take the window, and the height and width of the layer's input.


def _y(x: Tensor, weight: Any, bias: Any, stored: Stored, window: Sequence[int], *_: int) -> Tensor:
    sparsity, values = _resolve(weight, stored)
    return forward(sparsity, Window(*window), x, values, bias)


def _dx(dy: Tensor, weight: Any, stored: Stored, window: Sequence[int], *sizes: int) -> Tensor:
    sparsity, values = _resolve(weight, stored)
    return input_gradient(sparsity, Window(*window), dy, values, (sizes[0], sizes[1]))


def _dw(x: Tensor, dy: Tensor, like: Tensor, stored: Stored, window: Any, *_: int) -> Tensor:
    return weight_gradient(_resolve(like, stored)[0], Window(*window), x, dy, like)


def _fake_y(x: Tensor, *others: Any) -> Tensor:
    window, height, width, rows = others[-4:]
    return x.new_empty((x.shape[0], *Window(*window).output(height, width), rows))


def _fake_dx(dy: Tensor, *others: Any) -> Tensor:
    return dy.new_empty((dy.shape[0], *others[-3:]))


_LAYER = "Tensor[] stored, int[] window, SymInt height, SymInt width"
_products = Products("conv", _LAYER, _y, _dx, _dw, fakes=(_fake_y, _fake_dx))


class EagerConv(torch.autograd.Function):
    """It goes around the dispatcher, as the linear layer's does."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, sparsity: Sparsity, window: Window
    ) -> Tensor:
        y = forward(sparsity, window, x, weight, bias)
        ctx.layer = sparsity, sparsity.slots, window, (x.shape[1], x.shape[2])
        ctx.save_for_backward(x if weight.requires_grad else None, weight)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Gradients:
        (sparsity, slots, window, size), needed = ctx.layer, ctx.needs_input_grad
        sparsity.sync()
        if sparsity.slots is not slots:
            refuse_backward()
        x, weight = ctx.saved_tensors
        if torch.is_grad_enabled() or is_traced(dy):
            layer = [sparsity.token], [*window], *size
            return *_products.gradients(needed, dy, x, weight, window.channels, *layer), None, None
        refuse_tangents(dy)
        dy = dy.contiguous()  # once for all three
        return (
            input_gradient(sparsity, window, dy, weight, size) if needed[0] else None,
            weight_gradient(sparsity, window, x, dy, weight) if needed[1] else None,
            _bias_gradient(dy) if needed[2] else None,
            None,
            None,
        )
