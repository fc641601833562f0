"""Experts with quantized weights, in one launch."""

from collections.abc import Sequence
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from ... import _native
from ..._errors import InputError
from ..._frameworks import LONG_NAMES
from ..._mask import Mask
from ..._matrix import matrix
from ..._multiplier import Activation, Epilogue, Fp8
from ..._quantized import Quantization, QuantizedMatrix, quantize, stacked_arrays
from .. import _blocks, _ops
from .._codes import Stack, _Packed
from .._experts import MAX_EXPERTS, GroupedLinear, by_runs
from .._operands import DTYPES, _describe, refuse_tangents
from .._parts import Gate, split, stacked
from .._quantized import QuantizedModule, full_mask
from .._tracking._graphs import exports_to_onnx, is_traced
from .._tracking._module import Record


def _stacked_matrix(parts: Sequence[QuantizedMatrix]) -> QuantizedMatrix:
    first: Any = parts[0]
    mask = stacked([part.mask for part in parts])
    arrays = stacked_arrays(parts)
    return QuantizedMatrix(mask, first.quantization, *arrays, group=first.group, dtype=first._dtype)


def _dense_runs(x: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
    return by_runs(x, ends, weights.shape[1], lambda expert, rows: rows @ weights[expert].T)


_dense_grouped_linear = _ops.define(
    "dense_grouped_linear(Tensor x, Tensor weights, Tensor ends) -> Tensor",
    _dense_runs,
    lambda x, weights, _: x.new_empty(x.shape[0], weights.shape[1]),
)


def _by_expert(stack: Tensor, experts: int, sides: int, rows: int) -> Tensor:
    """[experts, sides * rows, in], without what fills the matrices up to whole blocks."""
    return stack.reshape(experts, sides, -1, stack.shape[1])[:, :, :rows].flatten(1, 2)


class _WithGradients(torch.autograd.Function):
    """As a QuantizedLinear's. The backward pass takes a dense product for each run."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, bias: Any, ends: Tensor, layer: "QuantizedExperts") -> Tensor:
        ctx.settings, ctx.shape = layer._packed.settings(), [*layer._packed.mask.shape]
        ctx.gate, ctx.rows = layer._gate, layer.out_features
        ctx.save_for_backward(x if layer._gate else None, bias, ends, *layer._stored())
        return layer._product(x.detach(), None if bias is None else bias.detach(), ends)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        (x, bias, ends, *stored), ops = ctx.saved_tensors, torch.ops.maskforge
        stack = ops.quantized_matrix(dy.new_empty(0), stored, ctx.shape, *ctx.settings)
        weights = _by_expert(stack, len(ends), 2 if ctx.gate else 1, ctx.rows)
        if ctx.gate:
            z = _dense_grouped_linear(x, weights, ends)
            z = z if bias is None else ops.grouped_add_bias(z, bias.to(z.dtype), [ends])
            (dy,) = torch.func.vjp(ctx.gate.apply, z)[1](dy)
        bias_gradient = None if bias is None else ops.grouped_bias_gradient(dy, [ends]).to(bias)
        return _dense_grouped_linear(dy, weights.mT, ends), bias_gradient, None, None


class QuantizedExperts(QuantizedModule):
    """A `GroupedLinear` with FP8, INT8 or INT4 weights. Its input and its bias get gradients.

    Args:
        matrices: One for each expert, of one shape and block, and quantized alike.
        up_matrices: Makes the experts gated; `matrices` are then their G.
        activation: Of gated experts.
        bias: [experts, out], or [experts, 2 * out] with G's before U's.
        dtype: Of the input and the output; by default the matrices'.
    """

    bias: nn.Parameter | None

    def __init__(
        self,
        matrices: Sequence[QuantizedMatrix],
        up_matrices: Sequence[QuantizedMatrix] | None = None,
        activation: Activation = "silu",
        *,
        bias: Tensor | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        sides: list[Any] = [matrices] if up_matrices is None else [matrices, up_matrices]
        if not all(isinstance(side, Sequence) for side in sides) or not all(
            isinstance(each, QuantizedMatrix) for each in chain(*sides)
        ):
            raise InputError("experts take a list of matrices from maskforge.quantize")
        experts = _native.integer("the number of experts", len(matrices), 1, MAX_EXPERTS)
        if len(sides[-1]) != experts:
            raise InputError(f"there are {experts} matrices for G, but {len(sides[-1])} for U")
        rows = matrices[0].shape[0]
        if bias is not None and bias.shape != (shape := (experts, len(sides) * rows)):
            raise InputError(f"the bias is {_describe(bias)}, and not {shape}")
        gate = None if up_matrices is None else Gate(rows, activation)
        whole = _stacked_matrix([*chain(*zip(*sides, strict=True))])
        self._set_up(whole, Stack(rows, experts, gate is not None), gate, bias, device, dtype)
        if bias is not None:
            self.bias = nn.Parameter(bias.detach().to(self._like, copy=True), bias.requires_grad)

    @classmethod
    @torch.no_grad()
    def from_experts(
        cls, layer: Any, quantization: Quantization, *, group: int = 128, zero_points: bool = False
    ) -> "QuantizedExperts":
        """Quantizes a `GroupedLinear`, and shares its bias."""
        weights = layer.to_dense().reshape(-1, layer.out_features, layer.in_features)
        masks = layer.masks if isinstance(layer, GroupedLinear) else []
        if all(mask.density == 1 for mask in masks):
            masks = [full_mask(weights.shape[1:])] * len(weights)
        parts = [
            quantize(
                matrix(_blocks.gather(weight, mask, mask.blocks), mask=mask),
                quantization,
                group=group,
                zero_points=zero_points,
            )
            for weight, mask in zip(weights, masks, strict=True)
        ]
        return cls._like_experts(layer, _stacked_matrix(parts))

    @property
    def masks(self) -> list[Mask]:
        """As those of a `GroupedLinear`."""
        return split(self._packed.mask, self.out_features)

    def forward(self, input: Tensor | Fp8, ends: Tensor) -> Tensor:
        """As a `GroupedLinear`'s. With FP8 weights, it takes an `Fp8`, or quantizes a tensor."""
        rows = input if isinstance(input, Tensor) else input.codes
        if rows.dim() != 2:
            raise InputError(
                f"the input is {_describe(rows)}, but the experts take (rows, {self.in_features})"
            )
        if is_traced(rows) and exports_to_onnx():
            raise InputError("ONNX has no product for experts; use torch.export, or densify them")
        refuse_tangents(self.bias)
        if isinstance(input, Tensor) and _ops.needs_gradient(input, self.bias):
            x = _ops.in_product_type(input, self._like)
            y: Tensor = _WithGradients.apply(x, self.bias, ends, self)
            return y
        return self._product(input, self.bias, ends)

    def to_dense(self) -> Tensor:
        """Dequantized, and otherwise as that of a `GroupedLinear`."""
        return self._by_expert(self._dequantized())

    def extra_repr(self) -> str:
        return f"experts={self.experts}, {super().extra_repr()}"

    @classmethod
    def _like_experts(cls, former: Any, whole: QuantizedMatrix) -> "QuantizedExperts":
        """With their gate, bias, device and type. The matrix has all of theirs, stacked."""
        layer, gate, like = cls.__new__(cls), former._gate, former.weight
        stack = Stack(former.out_features, former.experts, gate is not None)
        layer._set_up(whole, stack, gate, former.bias, like.device, like.dtype)
        layer.bias = former.bias
        return layer

    def _set_up(
        self, whole: QuantizedMatrix, stack: Stack, gate: Gate | None, bias: Any, *place: Any
    ) -> None:
        super().__init__()
        self.experts, self._gate = stack.experts, gate
        epilogue = Epilogue(bias is not None, gate.activation if gate else "none", False)
        self._hold(_Packed(whole, epilogue, stack), *place)
        self.register_parameter("bias", None)
        self._attach()

    def _by_expert(self, stack: Tensor) -> Tensor:
        return _by_expert(stack, self.experts, 2 if self._gate else 1, self.out_features)

    def _product(self, input: Tensor | Fp8, bias: Tensor | None, ends: Tensor) -> Tensor:
        x, scales, dtype = self._operands(input)
        bias = None if bias is None else bias.flatten()
        if not is_traced(x):
            packed: _Packed = self._current()
            return packed.forward(x, scales, bias, dtype, ends=ends)[0]
        settings = self._packed.epilogue.activation, LONG_NAMES[DTYPES[dtype]], self.out_features
        y: Tensor = torch.ops.maskforge.quantized_grouped_linear(
            x, scales, bias, [ends, *self._stored()], *settings
        )
        return y

    def _stand_in(self, record: Record, input: Tensor | Fp8, ends: Tensor) -> Tensor:
        x, stack = self._stand_in_factors(record, input)
        ends = ends.cummax(0).values.clamp(0, len(x))
        y = _dense_runs(x, self._by_expert(stack), ends)
        if self.bias is not None:
            y = torch.ops.maskforge.grouped_add_bias(y, self.bias.to(y.dtype), [ends])
        return self._gate.apply(y) if self._gate else y

    def _products(self, dtype: torch.dtype, freeze: bool) -> list[tuple[Any, ...]]:
        return [(self._like.device, dtype, None)]
