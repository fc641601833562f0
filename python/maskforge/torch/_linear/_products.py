"""A linear layer's three products on tensors. The mask and the kernels are in a `Sparsity`."""

from collections.abc import Callable
from typing import NamedTuple, NoReturn

import torch
from torch import Tensor

from ..._errors import InputError
from ..._layers import Layer
from ..._mask import Mask
from .._frozen import Frozen
from .._operands import (
    VALUES_ALIGNMENT,
    Layout,
    _context,
    _describe,
    _readable,
    _rows,
    empty,
    gradient_dtype,
    matcher,
    product_layout,
)
from .._parts import Gate
from .._sparsity import Sparsity
from .._tracking._graphs import captures
from .._tracking._writes import address as address_of
from .._zeros import _kept
from ._live import LivePass


class _Call(NamedTuple):
    """The last operands that were found to be right. Like ones need no checks."""

    fits: Callable[..., bool]
    gate: Gate | None
    has_bias: bool
    is_plain: bool  # kernels can read all of them as they are, if they are aligned
    device: torch.device
    dtype: torch.dtype
    layout: Layout


def forward(
    sparsity: Sparsity, x: Tensor, weight: Tensor, bias: Tensor | None, gate: Gate | None = None
) -> Tensor:
    """All three products are in the type of x or dy, to which the weights are rounded.

    Given its `gate`, it applies that too.
    """
    if sparsity.copies.waiting:
        sparsity.copies.settle_own()
    if sparsity.former.samples:
        sparsity.check_written()
    sparsity.epoch.check()
    call, has_bias = sparsity.last_call, bias is not None
    if (
        call is None
        or call.gate is not gate
        or call.has_bias is not has_bias
        or not call.fits(x, weight, x if bias is None else bias)
    ):
        call = sparsity.last_call = _checked(sparsity, x, weight, bias, gate)
    _, _, _, is_plain, device, dtype, (batch, shape, strides) = call
    start, stride, offset = x.data_ptr(), sparsity.cols, 0 if bias is None else bias.data_ptr()
    if not is_plain or (start | offset) & 7:
        x, start, stride = _rows(x, sparsity.cols)
        if bias is not None:
            bias, offset, _ = _rows(bias, sparsity.rows)

    kernel: Frozen | LivePass
    more: tuple[bool, ...]
    if (
        sparsity.frozen
        and gate is sparsity.gate
        and (packed := sparsity.packed(weight, dtype, has_bias))
    ):
        if gate is not None and bias is not None and 2 * gate.rows != sparsity.rows:
            joined = torch.cat(gate.halves(bias))
            offset = joined.data_ptr()
        kernel, address, more = packed, packed.weights, (packed.may_chain,)
        packed.may_chain |= batch > 0
    elif gate is not None:
        return gate.apply(forward(sparsity, x, weight, bias))
    else:
        kernel = sparsity.kernel("forward", device, dtype, has_bias)
        address, more = address_of(weight), ()
        if not is_plain or address % VALUES_ALIGNMENT:
            _values, address = _readable(weight, dtype)
    y = empty(shape, strides, dtype, device)
    size = kernel.workspace_bytes
    stream, workspace, _held = _context(x, size)
    if captures:
        sparsity.guard(kernel)
    kernel.launch(
        stream, workspace, size, batch, start, stride, address, offset, y.data_ptr(), *more
    )
    return y


def _checked(
    sparsity: Sparsity, x: Tensor, weight: Tensor, bias: Tensor | None, gate: Gate | None
) -> _Call:
    device, dtype = x.device, x.dtype
    layout = product_layout(x.shape, sparsity.cols, gate.rows if gate else sparsity.rows)
    if layout is None or weight.shape != sparsity.values_shape or weight.device != device:
        _refuse(sparsity, "input", x, sparsity.cols, weight)
    if bias is not None and (
        bias.shape != (sparsity.rows,) or bias.dtype is not dtype or bias.device != device
    ):
        raise InputError(f"the bias is {_describe(bias)}, but the input {_describe(x)}")
    operands = x, weight, x if bias is None else bias
    is_plain = weight.dtype is dtype and all(
        each.is_contiguous() and not each.is_neg() for each in operands
    )
    return _Call(matcher(*operands), gate, bias is not None, is_plain, device, dtype, layout)


def input_gradient(sparsity: Sparsity, dy: Tensor, weight: Tensor) -> Tensor:
    sparsity.epoch.check()
    device, dtype = dy.device, dy.dtype
    layout = product_layout(dy.shape, sparsity.rows, sparsity.cols)
    if layout is None or weight.shape != sparsity.values_shape or weight.device != device:
        _refuse(sparsity, "gradient", dy, sparsity.rows, weight)
    kernel = sparsity.kernel("input_gradient", device, dtype, False)
    dy, start, stride = _rows(dy, sparsity.rows)
    _values, address = _readable(weight, dtype)
    batch, shape, strides = layout
    dx = empty(shape, strides, dtype, device)
    size = kernel.workspace_bytes
    stream, workspace, _held = _context(dy, size)
    if captures:
        sparsity.guard(kernel)
    kernel.launch(stream, workspace, size, batch, start, stride, address, dx.data_ptr())
    return dx


def run_weight_gradient(
    kernel: Layer, mask: Mask, x: Tensor, dy: Tensor, dw: Tensor, accumulate: bool
) -> None:
    """The operands must have been checked."""
    rows, cols = mask.shape
    x, x_address, x_stride = _rows(x, cols)
    dy, dy_address, dy_stride = _rows(dy, rows)
    size = kernel.workspace_bytes
    stream, workspace, _held = _context(x, size)
    kernel.launch(
        stream, workspace, size, x.numel() // cols,
        x_address, x_stride, dy_address, dy_stride, dw.data_ptr(), accumulate,
    )  # fmt: skip


def weight_gradient(sparsity: Sparsity, x: Tensor, dy: Tensor, weight: Tensor) -> Tensor:
    if sparsity.copies.waiting:
        sparsity.copies.settle()
    sparsity.epoch.check()
    device, dtype = x.device, x.dtype
    *lead, cols = x.shape or (0,)
    fits = cols == sparsity.cols and dy.shape == (*lead, sparsity.rows)
    if not fits or dy.dtype is not dtype or dy.device != device:
        raise InputError(f"the gradient is {_describe(dy)}, but the input {_describe(x)}")
    if weight.shape != sparsity.values_shape or weight.device != device:
        _refuse(sparsity, "input", x, sparsity.cols, weight)
    written = gradient_dtype(dtype, weight.dtype)
    kernel = sparsity.kernel("weight_gradient", device, dtype, written is not dtype)
    dw = x.new_empty(sparsity.values_shape, dtype=written)
    if captures:
        sparsity.guard(kernel)
    run_weight_gradient(kernel, sparsity.mask, x, dy, dw, accumulate=False)
    if sparsity.observer is not None:
        sparsity.observer(x, dy)
    return _kept.clear(sparsity, dw if written is weight.dtype else dw.to(weight.dtype), weight)


def _refuse(
    sparsity: Sparsity, name: str, operand: Tensor, length: int, weight: Tensor
) -> NoReturn:
    if weight.shape != sparsity.values_shape:
        raise InputError(
            f"the weight has the shape {tuple(weight.shape)}, but the layer's blocks are "
            f"{sparsity.values_shape}; see BlockSparseLinear.from_dense"
        )
    raise InputError(
        f"the {name} is {_describe(operand)}, but the layer takes (..., {length}) on "
        f"{weight.device}"
    )
