"""The products of experts on tensors, and as operations of PyTorch with their derivatives."""

from collections.abc import Sequence
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from .._errors import InputError
from .._layers import Layer, Request
from .._mask import Mask
from . import _ops
from ._fixed import check_meanings, digest_of, mask_arrays, mask_of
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
from ._tracking._graphs import beside_capture, captures
from ._tracking._holder import Arrays, Holder


class Groups(Holder):
    """The experts' masks with their kernels, which are requested when first needed.

    The product "fused" applies the bias and the gate. The other three see each G above its U.
    """

    def __init__(self, parts: Sequence[Mask], gate: Gate | None) -> None:
        super().__init__()
        self.parts, self.gate = parts, gate
        self.masks = [stacked(parts[i : i + 2]) for i in range(0, len(parts), 2)] if gate else parts
        self.rows, self.cols = self.masks[0].shape
        self.values_shape = (sum(part.blocks for part in parts), *parts[0].block)
        self._kernels: dict[tuple[str, torch.device, torch.dtype, bool], Layer] = {}
        self.meanings = mask_arrays(stacked(parts))
        self.needs_mask = any(part.density < 1 for part in parts)
        self._digest = digest_of([*self.meanings.values()])

    def __reduce__(self) -> tuple[Any, ...]:
        return Groups, (self.parts, self.gate)

    def arrays(self) -> dict[str, NDArray[Any]]:
        return self.meanings

    def settings(self) -> tuple[Any, ...]:
        return self.parts[0].shape[0], self.gate.activation if self.gate else None

    def digest(self) -> int:
        return self._digest

    @classmethod
    def _of_arrays(cls, arrays: Arrays, *settings: Any) -> "Groups":
        rows, activation = settings
        return cls(split(mask_of(arrays), rows), Gate(rows, activation) if activation else None)

    def _overwritten(self, arrays: Arrays) -> None:
        check_meanings(arrays, [*self.meanings.values()], self.is_copy)
        self.write()

    def load(self, arrays: Arrays) -> None:
        self.write()

    def layers(self) -> list[Layer]:
        return [*self._kernels.values()]

    def renew(self) -> None:
        self._kernels = {}
        self.renew_token()

    def request(
        self, product: str, device: torch.device, dtype: torch.dtype, extra: bool, **more: Any
    ) -> tuple[Request, str, dict[str, Any]]:
        """With the pass and the settings.

        `extra` is the bias of the fused product, or float32 for the weights' gradient.
        """
        masks, bias = self.masks, extra and product == "fused"
        settings: dict[str, Any] = {"op": "experts", "f32_gradient": extra and not bias}
        if product == "fused" and self.gate:
            masks = self.parts
            settings |= {"gated": True, "activation": self.gate.activation}
        request = request_for(masks[0], device, dtype, bias, masks=masks, **more)
        return request, "forward" if product == "fused" else product, settings

    def inference(self, bias: bool) -> str:
        """The product that does all of a layer's work, but has no gradient."""
        return "fused" if bias or self.gate else "forward"

    def kernel(
        self, product: str, device: torch.device, dtype: torch.dtype, extra: bool = False
    ) -> Layer:
        key = (product, device, dtype, extra)
        if (kernel := self._kernels.get(key)) is None:
            kernel = self._kernels.setdefault(key, beside_capture(lambda: self._new_kernel(*key)))
        if captures:  # the graph keeps a kernel that tuning replaces
            self.guard_graph(id(kernel), lambda _: kernel is not None)
        return kernel

    def _new_kernel(self, *key: Any) -> Layer:
        request, product, settings = self.request(*key)
        return Layer(request, product, f"ends {PRODUCT_OPERANDS[product]}", **settings)

    def forward(
        self,
        x: Tensor,
        weight: Tensor,
        ends: Tensor,
        bias: Tensor | None = None,
        fused: bool = False,
    ) -> Tensor:
        x, address, stride = self._operand("input", x, self.cols, weight, ends)
        _values, start = _readable(weight, x.dtype)
        y = x.new_empty(len(x), self.gate.rows if fused and self.gate else self.rows)
        offset = 0
        if bias is not None:
            shape = len(self.masks), y.shape[1] * (2 if self.gate else 1)
            if bias.shape != shape or bias.device != x.device:
                raise InputError(f"the bias is {_describe(bias)}, and not {shape} on {x.device}")
            _biases, offset = _readable(bias, x.dtype)
        product = self.inference(bias is not None) if fused else "forward"
        kernel = self.kernel(product, x.device, x.dtype, bias is not None)
        _launch(kernel, x, ends, address, stride, start, offset, y.data_ptr())
        return y

    def input_gradient(self, dy: Tensor, weight: Tensor, ends: Tensor) -> Tensor:
        dy, address, stride = self._operand("gradient", dy, self.rows, weight, ends)
        _values, start = _readable(weight, dy.dtype)
        dx = dy.new_empty(len(dy), self.cols)
        kernel = self.kernel("input_gradient", dy.device, dy.dtype)
        _launch(kernel, dy, ends, address, stride, start, dx.data_ptr())
        return dx

    def weight_gradient(self, x: Tensor, dy: Tensor, like: Tensor, ends: Tensor) -> Tensor:
        x, *x_place = self._operand("input", x, self.cols, like, ends)
        dy, *dy_place = self._operand("gradient", dy, self.rows, like, ends)
        if len(dy) != len(x) or dy.dtype is not x.dtype:
            raise InputError(f"the gradient is {_describe(dy)}, but the input {_describe(x)}")
        dw = x.new_empty(self.values_shape, dtype=gradient_dtype(x.dtype, like.dtype))
        kernel = self.kernel("weight_gradient", x.device, x.dtype, dw.dtype is not x.dtype)
        _launch(kernel, x, ends, *x_place, *dy_place, dw.data_ptr(), False)
        return dw.to(like.dtype)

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


def _launch(kernel: Layer, rows: Tensor, ends: Tensor, *operands: int) -> None:
    """`operands` are those of the product that follow the batch."""
    size = kernel.workspace_for(len(rows))
    ends, address, _ = _rows(ends.contiguous(), len(ends))
    stream, workspace, _held = _context(rows, size)
    kernel.launch(stream, workspace, size, address, len(rows), *operands)


_maskforge = torch.ops.maskforge


# An operation's arguments end with `stored`, the rows of one mask, and the gate's activation.
def _forward(x: Tensor, weight: Tensor, ends: Tensor, *layer: Any) -> Tensor:
    return Groups.of(*layer[:-1]).forward(x, weight, ends)


def _fused(x: Tensor, weight: Tensor, bias: Tensor | None, ends: Tensor, *layer: Any) -> Tensor:
    return Groups.of(*layer[:-1]).forward(x, weight, ends, bias, fused=True)


def _input_gradient(dy: Tensor, weight: Tensor, ends: Tensor, *layer: Any) -> Tensor:
    return Groups.of(*layer[:-1]).input_gradient(dy, weight, ends)


def _weight_gradient(x: Tensor, dy: Tensor, like: Tensor, ends: Tensor, *layer: Any) -> Tensor:
    return Groups.of(*layer).weight_gradient(x, dy, like, ends)


def _saved(ctx: Any, count: int) -> tuple[Any, ...]:
    """So many operands, then the arguments that all products share, and the gradients of those."""
    tensors = ctx.saved_tensors
    ends, *stored = tensors[count:]
    none = (None, [None] * len(stored), None, None)
    return *tensors[:count], (ends, stored, *ctx.settings[:2]), none


# Each product is linear in both its operands, and its derivatives are the other two.
def _forward_backward(ctx: Any, dy: Tensor) -> _ops.Gradients:
    (x, weight, more, none), needed = _saved(ctx, 2), ctx.needs_input_grad
    return (
        _maskforge.grouped_input_gradient(dy, weight, *more, x.shape[1]) if needed[0] else None,
        _maskforge.grouped_weight_gradient(x, dy, weight, *more) if needed[1] else None,
        *none,
        None,
    )


def _input_gradient_backward(ctx: Any, ddx: Tensor) -> _ops.Gradients:
    (dy, weight, more, none), needed = _saved(ctx, 2), ctx.needs_input_grad
    return (
        _maskforge.grouped_linear(ddx, weight, *more, dy.shape[1]) if needed[0] else None,
        _maskforge.grouped_weight_gradient(ddx, dy, weight, *more) if needed[1] else None,
        *none,
        None,
    )


def _weight_gradient_backward(ctx: Any, ddw: Tensor) -> _ops.Gradients:
    (x, dy, _, more, none), needed = _saved(ctx, 3), ctx.needs_input_grad
    return (
        _maskforge.grouped_input_gradient(dy, ddw, *more, x.shape[1]) if needed[0] else None,
        _maskforge.grouped_linear(x, ddw, *more, dy.shape[1]) if needed[1] else None,
        None,
        *none,
    )


_LAYER = "Tensor ends, Tensor[] stored, int rows, str? gate"
_PRODUCT = f"(Tensor x, Tensor weight, {_LAYER}, int length) -> Tensor"
_ops.define(
    f"grouped_fused_linear(Tensor x, Tensor weight, Tensor? bias, {_LAYER}, int length) -> Tensor",
    _fused,
    _ops.fake_product,
)
_ops.define(f"grouped_linear{_PRODUCT}", _forward, _ops.fake_product, _forward_backward)
_ops.define(
    f"grouped_input_gradient{_PRODUCT}",
    _input_gradient,
    _ops.fake_product,
    _input_gradient_backward,
)
_ops.define(
    f"grouped_weight_gradient(Tensor x, Tensor dy, Tensor like, {_LAYER}) -> Tensor",
    _weight_gradient,
    _ops.fake_weight_gradient,
    _weight_gradient_backward,
)
