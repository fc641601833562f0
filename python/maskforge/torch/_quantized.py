"""Linear layers with FP8, INT8 or INT4 weights."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import _disable_current_modes

from .. import _native
from .._errors import InputError
from .._frameworks import LONG_NAMES
from .._mask import Mask, checked_mask, grid_of
from .._matrix import matrix
from .._multiplier import Activation, Epilogue, Fp8, scales_shape
from .._native import FP8_GROUP
from .._quantized import Quantization, QuantizedMatrix, quantize
from . import _blocks, _ops
from ._codes import E4M3, _Packed, padded_scales
from ._fixed import FixedMaskModule
from ._operands import DTYPES
from ._parts import ACTIVATIONS, Gate
from ._tracking._graphs import exports_to_onnx, is_traced
from ._tracking._module import Record

_LARGEST_E4M3 = 448
_DENSE_BLOCK = 128


def full_mask(shape: Sequence[int], block: tuple[int, int] | None = None) -> Mask:
    """By default in blocks that the fast kernels take."""
    rows, cols = shape
    block = block or (
        min(_DENSE_BLOCK, -(-rows // 32) * 32),
        min(_DENSE_BLOCK, -(-cols // 32) * 32),
    )
    return Mask.from_grid(np.ones(grid_of((rows, cols), block), bool), block, (rows, cols))


def quantize_activations(x: Tensor) -> Fp8:
    """As `maskforge.quantize_activations`, but on the tensor's device, and without a check."""
    groups, batch = scales_shape(x.shape)
    cols = x.shape[-1]
    padded = nn.functional.pad(x.float(), (0, groups * FP8_GROUP - cols))
    runs = padded.reshape(batch, groups, FP8_GROUP)
    largest = runs.abs().amax(-1)
    scales = (largest / _LARGEST_E4M3).clamp(min=torch.finfo(torch.float32).tiny)
    scales = scales.masked_fill(largest == 0, 1)
    codes = (runs / scales[..., None]).flatten(1)[:, :cols].to(E4M3)
    return Fp8(codes.reshape(x.shape), padded_scales(scales.T))


def dequantize_activations(x: Fp8) -> Tensor:
    """In float32."""
    codes: Tensor = x.codes.view(E4M3)
    scales = x.scales.T.repeat_interleave(FP8_GROUP, 1)[:, : codes.shape[-1]]
    values: Tensor = codes.float() * scales.reshape(codes.shape)
    return values


class _WithInputGradient(torch.autograd.Function):
    """It dequantizes W for the backward pass. Rounding X to FP8 counts as the identity."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, bias: Tensor | None, layer: "QuantizedLinear") -> Tensor:
        ctx.settings, ctx.shape = layer._packed.settings(), [layer.out_features, layer.in_features]
        has_activation = layer._packed.epilogue.activation != "none"
        ctx.save_for_backward(x if has_activation else None, bias, *layer._stored())
        return layer._product(*layer._operands(x))[0]

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, bias, *stored = ctx.saved_tensors
        weight = torch.ops.maskforge.quantized_matrix(
            dy.new_empty(0), stored, ctx.shape, *ctx.settings
        )
        if x is not None:
            z = nn.functional.linear(x, weight, None if bias is None else bias.to(x.dtype))
            (dy,) = torch.func.vjp(ACTIVATIONS[ctx.settings[1]], z)[1](dy)
        return dy @ weight, None, None


class QuantizedModule(FixedMaskModule):
    """Its codes stay in host memory, and the device holds only their packed form.

    Attributes:
        weight: No blocks, [0, block rows, block columns], of the layer's type and on its device.
    """

    def _hold(
        self, packed: _Packed, device: torch.device | str | None, dtype: torch.dtype | None
    ) -> None:
        self._packed, self._is_fp8 = packed, packed.saved_format.quantization == "fp8"
        self.out_features, self.in_features = packed.saved_format.rows, packed.mask.shape[1]
        dtype = dtype or getattr(torch, LONG_NAMES[packed._dtype])
        like = torch.empty((0, *packed.mask.block), device=device, dtype=dtype)
        self.register_buffer("weight", like)

    @property
    def matrix(self) -> QuantizedMatrix:
        values: QuantizedMatrix = self._current().values
        return values

    @property
    def _like(self) -> Tensor:
        return self._buffers["weight"]  # type: ignore[return-value]

    def _dequantized(self) -> Tensor:
        shape, settings = [*self._packed.mask.shape], self._packed.settings()
        dense: Tensor = torch.ops.maskforge.quantized_matrix(
            self._like.detach(), self._stored(), shape, *settings
        )
        return dense

    def _fitted(self, state: dict[str, Any], prefix: str) -> dict[str, Any]:
        has_zero_points = any(
            prefix + key in state for key in ("weight_zero_points", "zero_points")
        )
        if has_zero_points and "weight_zero_points" not in self._packed.buffers:
            raise InputError(f"{prefix}weight was saved with zero points, but the layer has none")
        fitted = super()._fitted(state, prefix)
        return fitted and fitted | {f"{prefix}weight": self._like}

    def extra_repr(self) -> str:
        packed = self._packed
        settings = packed.format | packed.epilogue._asdict() | {"bias": False}
        shown = (f"{key}={value}" for key, value in settings.items() if value)
        return ", ".join([super().extra_repr(), *shown])

    def _operands(self, input: Tensor | Fp8) -> tuple[Tensor, Tensor | None, torch.dtype]:
        like = self._like
        if isinstance(input, Tensor):
            x = _ops.in_product_type(input, like)
            codes, scales = quantize_activations(x) if self._is_fp8 else (x, None)
            return codes, scales, x.dtype
        if not self._is_fp8:
            raise InputError("FP8 activations need FP8 weights")
        kind = like.device.type
        autocasts = kind != "meta" and torch.is_autocast_enabled(kind)
        dtype = torch.get_autocast_dtype(kind) if autocasts else like.dtype
        return input.codes, input.scales, dtype

    def _holder(self) -> _Packed:
        return self._packed

    def _home(self) -> Tensor:
        return self._like

    def _stand_in_factors(self, record: Record, input: Tensor | Fp8) -> tuple[Tensor, Tensor]:
        """X and W as the kernels would take them. No codes go to the device."""
        x, scales, dtype = self._operands(input)
        record(dtype, math.prod(x.shape[:-1]))
        x = x if scales is None else dequantize_activations(Fp8(x, scales)).to(dtype)
        return x, torch.tensor(self.matrix.dequantize().toarray()).to(x)


class QuantizedLinear(QuantizedModule):
    """Computes `activation(x @ W.T + bias)` with quantized weights. Only x gets a gradient.

    An FP8 layer takes `maskforge.Fp8` activations, or a tensor that it then quantizes.

    Args:
        weight: From `maskforge.quantize`, or made of a checkpoint's codes and scales.
        fp8_output: With FP8 weights: returns `Fp8`, as the next such layer takes it.
        dtype: Of the bias, the input and the output, unless they are FP8; by default the weight's.
    """

    bias: Tensor | None
    _dense_class: type[nn.Module] = nn.Linear  # what `densify` makes of it
    _fused_gate: Gate | None = None  # of the GatedLinear that holds it

    def __init__(
        self,
        weight: QuantizedMatrix,
        bias: Tensor | None = None,
        activation: Activation = "none",
        *,
        fp8_output: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(weight, QuantizedMatrix):
            raise InputError(f"the weight is {type(weight).__name__}; see maskforge.quantize")
        _native.number_of("activation", activation, [*ACTIVATIONS])
        self._fp8_output = bool(fp8_output)
        if fp8_output and weight.quantization != "fp8":
            raise InputError(f"FP8 output needs FP8 weights, but these are {weight.quantization}")
        epilogue = Epilogue(bias is not None, activation, False, self._fp8_output)
        self._hold(_Packed(weight, epilogue), device, dtype)
        own = None if bias is None else bias.detach().to(self._like, copy=True)
        self.register_buffer("bias", own)
        self._attach()

    @classmethod
    def from_dense(
        cls,
        weight: Tensor,
        mask: Mask,
        bias: Tensor | None = None,
        activation: Activation = "none",
        *,
        quantization: Quantization,
        group: int = 128,
        zero_points: bool = False,
        fp8_output: bool = False,
    ) -> "QuantizedLinear":
        """Quantizes the mask's blocks of a weight [out_features, in_features]."""
        values = matrix(_blocks.gather(weight.detach(), checked_mask(mask), mask.blocks), mask=mask)
        codes = quantize(values, quantization, group=group, zero_points=zero_points)
        return cls(codes, bias, activation, fp8_output=fp8_output, device=weight.device)

    @property
    def mask(self) -> Mask:
        return self._packed.mask

    @property
    def has_epilogue(self) -> bool:
        """Whether it does more than an `nn.Linear` after its product."""
        return self._fp8_output or self._packed.epilogue.activation != "none"

    def forward(self, input: Tensor | Fp8) -> Tensor | Fp8:
        if isinstance(input, Tensor) and is_traced(input) and exports_to_onnx():
            return self._dense_equivalent(input)
        if isinstance(input, Tensor) and not self._fp8_output and _ops.needs_gradient(input):
            x = _ops.in_product_type(input, self._like)
            y: Tensor = _WithInputGradient.apply(x, self.bias, self)
            return y
        y, y_scales = self._product(*self._operands(input))
        return Fp8(y, y_scales) if self._fp8_output else y

    def to_dense(self) -> Tensor:
        """The dequantized W [out_features, in_features], in the layer's type."""
        return self._dequantized()

    def __setstate__(self, state: dict[str, Any]) -> None:
        if (like := state["_buffers"].pop("_like", None)) is not None:
            state["_buffers"]["weight"] = like.new_empty(0, *state["_packed"].mask.block)
        super().__setstate__(state)
        if self._fused_gate is not None:
            self._fuse_gate(self._fused_gate)

    def _fuse_gate(self, gate: Gate) -> None:
        self._fused_gate = gate
        self._packed.name_gate(gate)

    def _dense_equivalent(self, x: Tensor) -> Tensor:
        if self._is_fp8:
            raise InputError(
                "an FP8 layer rounds its input, so ONNX has no equivalent; see densify"
            )
        with _disable_current_modes():
            weight = self._packed.dense(x.device, x.dtype)
        y = nn.functional.linear(x, weight, self.bias)
        return ACTIVATIONS[self._packed.epilogue.activation](y)

    def _product(
        self, x: Tensor, scales: Tensor | None, dtype: torch.dtype
    ) -> tuple[Tensor, Tensor]:
        if not is_traced(x) and not _ops.needs_gradient(x):
            packed: _Packed = self._current()
            return packed.forward(x, scales, self.bias, dtype)
        name = LONG_NAMES[DTYPES[dtype]]
        settings = self._packed.epilogue.activation, name, self.out_features, self._fp8_output
        y, y_scales = torch.ops.maskforge.quantized_linear(
            x, scales, self.bias, self._stored(), *settings
        )
        return y, y_scales

    def _gated(self, input: Tensor | Fp8, gate: Gate) -> Tensor | None:
        """The gate of its two halves in one kernel, unless the call needs them apart."""
        if isinstance(input, Tensor) and _ops.needs_gradient(input):
            return None
        traced = is_traced(input if isinstance(input, Tensor) else input.codes)
        if traced and len(self._stored()) > 1:  # an exported program keeps to the plain product
            return None
        x, scales, dtype = self._operands(input)
        bias = self.bias
        if bias is not None and len(bias) != 2 * gate.rows:
            bias = torch.cat(gate.halves(bias))
        if not traced:
            packed: _Packed = self._current()
            return packed.forward(x, scales, bias, dtype, gate)[0]
        y: Tensor = torch.ops.maskforge.quantized_gated_linear(
            x, scales, bias, self._stored(), gate.activation, LONG_NAMES[DTYPES[dtype]], gate.rows
        )
        return y

    def _stand_in(self, record: Record, input: Tensor | Fp8) -> Tensor | Fp8:
        x, weight = self._stand_in_factors(record, input)
        y = ACTIVATIONS[self._packed.epilogue.activation](
            nn.functional.linear(x, weight, self.bias)
        )
        return quantize_activations(y) if self._fp8_output else y

    def _products(self, dtype: torch.dtype, freeze: bool) -> list[tuple[Any, ...]]:
        return [(self._like.device, dtype, self._fused_gate)]
