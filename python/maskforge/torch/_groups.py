"""The products of experts on tensors, and as operations of PyTorch with their derivatives."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from .._errors import InputError
from .._layers import Layer, Request
from .._mask import Mask
from . import _blocks, _ops
from ._fixed import FixedHolder
from ._format import Format, mask_of
from ._operands import (
    PRODUCT_OPERANDS,
    _context,
    _describe,
    _readable,
    _rows,
    gradient_dtype,
    request_for,
)
from ._parts import Gate, split, stacked
from ._tracking._graphs import captures
from ._tracking._holder import Arrays
from ._zeros import _kept


class Groups(FixedHolder):
    """The experts' masks with their kernels.

    The product "fused" applies the bias and the gate. The other three see each G above its U.
    """

    def __init__(self, parts: Sequence[Mask], gate: Gate | None) -> None:
        format = Format.of(parts[0], gate, experts=len(parts) // (2 if gate else 1))
        super().__init__(stacked(parts), format)
        self.parts, self.gate = parts, gate
        self.masks = [stacked(parts[i : i + 2]) for i in range(0, len(parts), 2)] if gate else parts
        self.rows, self.cols = self.masks[0].shape
        self.values_shape = (sum(part.blocks for part in parts), *parts[0].block)
        self.needs_mask = any(part.density < 1 for part in parts)
        self.keeps_zeros: bool | None = False  # as a Sparsity does

    def __reduce__(self) -> tuple[Any, ...]:
        return Groups, (self.parts, self.gate), (self.keeps_zeros,)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        (self.keeps_zeros,) = state

    def arrays(self) -> dict[str, NDArray[Any]]:
        return self.meanings

    def settings(self) -> tuple[Any, ...]:
        return self.parts[0].shape[0], self.gate.activation if self.gate else None

    @classmethod
    def _of_arrays(cls, arrays: Arrays, *settings: Any) -> "Groups":
        rows, activation = settings
        groups = cls(split(mask_of(arrays), rows), Gate(rows, activation) if activation else None)
        groups.keeps_zeros = None
        return groups

    def is_pruned_within(self, weight: Tensor) -> bool:
        return _blocks.is_pruned_within(weight, self.mask, self.parts[0].shape[0])

    def _overwritten(self, arrays: Arrays) -> None:
        self.check_meanings(arrays)
        self.write()

    def load(self, arrays: Arrays) -> None:
        self.write()

    def request(
        self, product: str, device: torch.device, dtype: torch.dtype, extra: bool, **more: Any
    ) -> Request:
        """`extra` is the bias of the fused product, or float32 for the weights' gradient."""
        more |= {"op": "experts", "bias" if product == "fused" else "f32_gradient": extra}
        if product != "fused":
            return request_for(self.masks, device, dtype, product=product, **more)
        if self.gate:
            more |= {"gated": True, "activation": self.gate.activation}
        return request_for(self.parts, device, dtype, **more)

    def _new_kernel(self, *key: Any) -> Layer:
        request = self.request(*key)
        return Layer(request, f"ends {PRODUCT_OPERANDS[request.product]}")

    def inference(self, bias: bool) -> str:
        """The product that does all of a layer's work, but has no gradient."""
        return "fused" if bias or self.gate else "forward"

    def forward(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, ends: Tensor, fused: bool
    ) -> Tensor:
        x, address, stride = self._operand("input", x, self.cols, weight, ends)
        _values, start = _readable(weight, x.dtype)
        y = x.new_empty(len(x), self.gate.rows if fused and self.gate else self.rows)
        offset, has_bias = 0, bias is not None
        if bias is not None:
            shape = len(self.masks), y.shape[1] * (2 if self.gate else 1)
            if bias.shape != shape or bias.device != x.device:
                raise InputError(f"the bias is {_describe(bias)}, and not {shape} on {x.device}")
            _biases, offset = _readable(bias, x.dtype)
        product = self.inference(has_bias) if fused else "forward"
        self._launch(product, has_bias, x, ends, address, stride, start, offset, y.data_ptr())
        return y

    def input_gradient(self, dy: Tensor, weight: Tensor, ends: Tensor) -> Tensor:
        dy, address, stride = self._operand("gradient", dy, self.rows, weight, ends)
        _values, start = _readable(weight, dy.dtype)
        dx = dy.new_empty(len(dy), self.cols)
        self._launch("input_gradient", False, dy, ends, address, stride, start, dx.data_ptr())
        return dx

    def weight_gradient(self, x: Tensor, dy: Tensor, like: Tensor, ends: Tensor) -> Tensor:
        x, *x_place = self._operand("input", x, self.cols, like, ends)
        dy, *dy_place = self._operand("gradient", dy, self.rows, like, ends)
        if len(dy) != len(x) or dy.dtype is not x.dtype:
            raise InputError(f"the gradient is {_describe(dy)}, but the input {_describe(x)}")
        dw = x.new_empty(self.values_shape, dtype=gradient_dtype(x.dtype, like.dtype))
        wider = dw.dtype is not x.dtype
        self._launch("weight_gradient", wider, x, ends, *x_place, *dy_place, dw.data_ptr(), False)
        return _kept.clear(self, dw.to(like.dtype), like)

    def _operand(
        self, name: str, rows: Tensor, length: int, weight: Tensor, ends: Tensor
    ) -> tuple[Tensor, int, int]:
        device, experts = weight.device, len(self.masks)
        if weight.shape != self.values_shape:
            raise InputError(f"the weight is {tuple(weight.shape)}, and not {self.values_shape}")
        if rows.dim() != 2 or rows.shape[1] != length or rows.device != device:
            raise InputError(
                f"the {name} is {_describe(rows)}, but the experts take (rows, {length}) on "
                f"{device}"
            )
        if ends.shape != (experts,) or ends.dtype is not torch.int32 or ends.device != device:
            raise InputError(
                f"the ends are {_describe(ends)}, but must be ({experts},) of int32 on {device}"
            )
        return _rows(rows, length)

    def _launch(self, product: str, extra: bool, x: Tensor, ends: Tensor, *operands: int) -> None:
        """`operands` are those of the product that follow the batch."""
        kernel = self.kernel(product, x.device, x.dtype, extra)
        if captures:  # the graph keeps a kernel that tuning replaces
            self.guard_graph(id(kernel), lambda _: kernel is not None)
        size = kernel.workspace_for(len(x))
        ends, address, _ = _rows(ends.contiguous(), len(ends))
        stream, workspace, _held = _context(x, size)
        kernel.launch(stream, workspace, size, address, len(x), *operands)


# An operation's `stored` start with the ends. `height` is that of one mask.
_LAYER = "Tensor[] stored, int height, str? gate"


def _forward(x: Tensor, weight: Tensor, bias: Any, *layer: Any, fused: bool = False) -> Tensor:
    (ends, *stored), *settings, _ = layer
    return Groups.of(stored, *settings).forward(x, weight, bias, ends, fused)


def _input_gradient(dy: Tensor, weight: Tensor, *layer: Any) -> Tensor:
    (ends, *stored), *settings, _ = layer
    return Groups.of(stored, *settings).input_gradient(dy, weight, ends)


def _weight_gradient(x: Tensor, dy: Tensor, like: Tensor, *layer: Any) -> Tensor:
    (ends, *stored), *settings = layer
    return Groups.of(stored, *settings).weight_gradient(x, dy, like, ends)


def _kept_zeros(weight: Tensor, *layer: Any) -> Tensor | None:
    (_, *stored), *settings = layer
    return _kept.kept_zeros(Groups.of(stored, *settings), weight)


_ops.Products(
    "grouped_linear", _LAYER, _forward, _input_gradient, _weight_gradient, zeros=_kept_zeros
)
_ops.define(
    f"grouped_fused_linear(Tensor x, Tensor weight, Tensor? bias, {_LAYER}, int rows) -> Tensor",
    functools.partial(_forward, fused=True),
    _ops.fake_product,
)


def _experts_of(rows: Tensor, ends: Tensor) -> Tensor:
    """Rows after the last run get the number of experts."""
    numbers = torch.arange(len(rows), dtype=ends.dtype, device=ends.device)
    return torch.searchsorted(ends.contiguous(), numbers, right=True)


def _add_bias(y: Tensor, bias: Tensor, stored: list[Tensor]) -> Tensor:
    return torch.nn.functional.pad(bias, (0, 0, 0, 1))[_experts_of(y, stored[0])].add_(y)


def _bias_gradient(dy: Tensor, stored: list[Tensor]) -> Tensor:
    """Adds in a fixed order. As an operation it is not compiled into atomic additions."""
    (ends,), wide = stored, dy.to(torch.promote_types(dy.dtype, torch.float32))
    sums: Tensor = torch.ops.aten.embedding_dense_backward(
        wide, _experts_of(dy, ends), len(ends) + 1, len(ends), False
    )
    return sums[:-1].to(dy.dtype, copy=True)


def _bias_gradient_backward(ctx: Any, gradient: Tensor) -> tuple[Any, ...]:
    dy, ends = ctx.saved_tensors
    return torch.ops.maskforge.grouped_add_bias(torch.zeros_like(dy), gradient, [ends]), [None]


_sum_runs = _ops.define(
    "grouped_bias_gradient(Tensor dy, Tensor[] stored) -> Tensor",
    _bias_gradient,
    lambda dy, stored: dy.new_empty(stored[0].shape[0], dy.shape[1]),
    _bias_gradient_backward,
)
_ops.define(
    "grouped_add_bias(Tensor y, Tensor bias, Tensor[] stored) -> Tensor",
    _add_bias,
    lambda y, *_: y.new_empty(y.shape),
    lambda ctx, dy: (dy, _sum_runs(dy, [*ctx.saved_tensors]), [None]),
    lambda ctx, inputs, output: ctx.save_for_backward(*inputs[2]),
)
