"""Linear layers with FP8, INT8 or INT4 weights, for inference."""

import math
import weakref
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from .. import _native
from .._errors import Error, InputError
from .._frameworks import LONG_NAMES
from .._layers import Layer, Request
from .._mask import Mask, checked_mask
from .._matrix import matrix
from .._multiplier import Activation, Epilogue, Fp8, scales_shape, scales_stride
from .._native import FP8_GROUP
from .._quantized import Quantization, QuantizedMatrix, quantize
from . import _blocks, _ops
from ._fixed import FixedHolder, FixedMaskModule, mask_of
from ._operands import _context, _describe, _rows, aligned_bytes, request_for
from ._parts import ACTIVATIONS
from ._tracking._graphs import captures, is_traced, lasting
from ._tracking._holder import Arrays, Record, read
from ._tracking._writes import is_watchable

_OPERANDS = (
    "batch x x_stride weights bias y chained x_scales x_scales_stride y_scales y_scales_stride"
)
_E4M3 = torch.float8_e4m3fn
_LARGEST_E4M3 = 448
_ARRAYS = ("codes", "scales", "zero_points")


def _padded(scales: Tensor) -> Tensor:
    batch = scales.shape[1]
    return nn.functional.pad(scales, (0, scales_stride(batch) - batch)).contiguous()[:, :batch]


def quantize_activations(x: Tensor) -> Fp8:
    """As `maskforge.quantize_activations`, but on the tensor's device, and without a check."""
    groups, batch = scales_shape(x.shape)
    cols = x.shape[-1]
    padded = nn.functional.pad(x.float(), (0, groups * FP8_GROUP - cols))
    runs = padded.reshape(batch, groups, FP8_GROUP)
    largest = runs.abs().amax(-1)
    scales = (largest / _LARGEST_E4M3).clamp(min=torch.finfo(torch.float32).tiny)
    scales = scales.masked_fill(largest == 0, 1)
    codes = (runs / scales[..., None]).flatten(1)[:, :cols].to(_E4M3)
    return Fp8(codes.reshape(x.shape), _padded(scales.T))


def dequantize_activations(x: Fp8) -> Tensor:
    """In float32."""
    codes: Tensor = x.codes.view(_E4M3)
    scales = x.scales.T.repeat_interleave(FP8_GROUP, 1)[:, : codes.shape[-1]]
    values: Tensor = codes.float() * scales.reshape(codes.shape)
    return values


_MOST_LOST = 4  # of a code, by any number of updates


def _matrix_of(mask: Mask, arrays: Arrays, dtype: Any) -> QuantizedMatrix:
    kind, group, _ = arrays[-1].tolist()
    quantization: Any = _native.QUANTIZATIONS[kind]
    return QuantizedMatrix(mask, quantization, *arrays[3:-1], group=group, dtype=dtype)


def _untruncated(averaged: NDArray[Any], codes: NDArray[Any]) -> NDArray[Any]:
    """Averaging codes with themselves in floating point can round some of them towards zero."""
    if codes.dtype.kind not in "iu":
        return averaged
    lost = np.abs(codes.astype(np.int16)) - np.abs(averaged.astype(np.int16))
    return codes if lost.min(initial=0) >= 0 and lost.max(initial=0) <= _MOST_LOST else averaged


class _Packed(FixedHolder):
    """A quantized matrix with its kernels and packed weights, for each device and type."""

    on_host = True

    def __init__(self, values: QuantizedMatrix, epilogue: Epilogue) -> None:
        super().__init__(values.mask)
        self.epilogue, self.format = epilogue, values._settings
        kind = _native.QUANTIZATIONS.index(values.quantization)
        numbers = [kind, values.group or 0, int(values.zero_points is not None)]
        self.meanings["format"] = np.array(numbers, np.int64)
        self._dtype = values._dtype
        self._values: QuantizedMatrix | None = values  # until buffers hold them
        self._original = -1  # the number of the holder that it is a copy of

    def __reduce__(self) -> tuple[Any, ...]:
        return _Packed, (self.values, self.epilogue), self._number

    def __setstate__(self, original: int) -> None:
        self._original = original

    @property
    def values(self) -> QuantizedMatrix:
        return self._values or _matrix_of(self.mask, read([*self.buffers.values()]), self._dtype)

    def arrays(self) -> dict[str, NDArray[Any]]:
        values, meanings = self.values, dict(self.meanings)
        last = {"format": meanings.pop("format")}
        own = {name: array for name in _ARRAYS if (array := getattr(values, name)) is not None}
        return meanings | own | last

    def settings(self) -> tuple[Any, ...]:
        return self.epilogue.bias, self.epilogue.activation, self.epilogue.fp8_output

    @classmethod
    def _of_arrays(cls, arrays: Arrays, *settings: Any) -> "_Packed":
        bias, activation, fp8_output = settings
        values = _matrix_of(mask_of(arrays), arrays, "f32")
        return cls(values, Epilogue(bias, activation, False, fp8_output))

    def describes(self, arrays: Arrays) -> bool:
        """Its own buffers are the only copy, so any write to them counts as a change."""
        return self._values is not None and super().describes(arrays)

    def place(self, device: torch.device) -> None:
        self._kernels = {}
        if self.buffers:
            self.renew_token(torch.device("cpu") if device.type == "meta" else device)
        else:
            super().place(device)
            self._values = None

    def _overwritten(self, arrays: Arrays) -> None:
        self.check_meanings([*arrays[:3], arrays[-1]])
        if (original := _Packed.numbered(self._original)) is not None:
            theirs = read([*original.buffers.values()])
            arrays = [_untruncated(*pair) for pair in zip(arrays, theirs, strict=True)]
        self.load([*arrays[:-1], self.meanings["format"]])

    def load(self, arrays: Arrays) -> None:
        """The packed weights keep their addresses."""
        values = _matrix_of(self.mask, arrays, self._dtype)
        for layer in self._kernels.values():
            layer.pack_quantized(values._struct(), layer.memory.data_ptr())
        self._values, self._digest = values, None
        if all(map(is_watchable, self.buffers.values())):
            self.write()
        else:
            super().place(self.token.device)
        self._values = None

    def request(self, device: torch.device, dtype: torch.dtype, **more: Any) -> Request:
        settings = self.format | self.epilogue._asdict() | more
        return request_for([self.mask], device, dtype, **settings)

    def _new_kernel(self, *key: Any) -> Layer:
        layer, values, device = Layer(self.request(*key), _OPERANDS), self.values, key[0]
        layer.memory = lasting(lambda: aligned_bytes(layer.weights_bytes, device), device)
        layer.pack_quantized(values._struct(), layer.memory.data_ptr())
        return layer

    def forward(
        self, x: Tensor, x_scales: Tensor | None, bias: Tensor | None, dtype: torch.dtype
    ) -> tuple[Tensor, Tensor]:
        rows, cols = self.mask.shape
        if x.dim() == 0 or x.shape[-1] != cols:
            raise InputError(f"the input is {_describe(x)}, but the layer takes (..., {cols})")
        batch = math.prod(x.shape[:-1])
        pitch = scales_stride(batch)
        scales = offset = 0
        if x_scales is not None:
            wanted = (scales_shape(x.shape), torch.float32, x.device)
            if (
                x.dtype not in (_E4M3, torch.uint8)
                or (x_scales.shape, x_scales.dtype, x_scales.device) != wanted
            ):
                raise InputError(
                    f"{_describe(x)} and {_describe(x_scales)} are no FP8 codes and scales"
                )
            if x_scales.stride() != (pitch, 1) or x_scales.data_ptr() % 16:
                x_scales = _padded(x_scales)
            scales = x_scales.data_ptr()
        if bias is not None:
            if bias.shape != (rows,) or bias.device != x.device:
                raise InputError(f"the bias is {_describe(bias)}, but the input {_describe(x)}")
            bias, offset, _ = _rows(bias.to(dtype), rows)
        y, y_scales = _outputs(x, dtype, rows, self.epilogue.fp8_output)
        x, address, stride = _rows(x, cols)
        layer = self.kernel(x.device, dtype)
        if captures:
            used = weakref.ref(layer)
            self.guard_graph(id(layer), lambda own: used() in own.layers())
        size = layer.workspace_for(batch)
        stream, workspace, _held = _context(x, size)
        # No kernel writes packed weights, so the launch may be chained.
        layer.launch(
            stream, workspace, size, batch, address, stride, layer.weights, offset, y.data_ptr(),
            True, scales, pitch, y_scales.data_ptr(), pitch,
        )  # fmt: skip
        return y, y_scales


def _outputs(x: Tensor, dtype: torch.dtype, rows: int, fp8: bool) -> tuple[Tensor, Tensor]:
    shape = (*x.shape[:-1], rows)
    groups, batch = scales_shape(shape) if fp8 else (0, 0)
    scales = x.new_empty((groups, scales_stride(batch)), dtype=torch.float32)
    return x.new_empty(shape, dtype=_E4M3 if fp8 else dtype), scales[:, :batch] if fp8 else scales


def _linear(x: Tensor, x_scales: Any, bias: Any, stored: _ops.Stored, *settings: Any) -> Any:
    activation, dtype, _, fp8_output = settings
    packed = _Packed.of(stored, bias is not None, activation, fp8_output)
    return packed.forward(x, x_scales, bias, dtype)


def _fake_linear(x: Tensor, *others: Any) -> Any:
    return _outputs(x, *others[-3:])


def _no_gradient(ctx: Any, *gradients: Tensor) -> _ops.Gradients:
    raise Error("a QuantizedLinear has no gradient; run it under torch.no_grad()")


_ops.define(
    "quantized_linear(Tensor x, Tensor? x_scales, Tensor? bias, Tensor[] stored, str activation, "
    "ScalarType dtype, int rows, bool fp8_output) -> (Tensor, Tensor)",
    _linear,
    _fake_linear,
    _no_gradient,
)


class QuantizedLinear(FixedMaskModule):
    """Computes `activation(x @ W.T + bias)` with quantized weights. It has no gradient.

    The codes stay in host memory, and the device holds only their packed form. An FP8 layer takes
    `maskforge.Fp8` activations, or a tensor that it then quantizes.

    Args:
        weight: From `maskforge.quantize`, or made of a checkpoint's codes and scales.
        fp8_output: With FP8 weights: returns `Fp8`, as the next such layer takes it.
        dtype: Of the bias, the input and the output, unless they are FP8; by default the weight's.
    """

    bias: Tensor | None
    _like: Tensor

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
        self._is_fp8, self._fp8_output = weight.quantization == "fp8", bool(fp8_output)
        if fp8_output and not self._is_fp8:
            raise InputError(f"FP8 output needs FP8 weights, but these are {weight.quantization}")
        self.out_features, self.in_features = weight.shape
        self._packed = _Packed(
            weight, Epilogue(bias is not None, activation, False, self._fp8_output)
        )
        # It follows the layer's device and type.
        like = torch.empty(
            0, device=device, dtype=dtype or getattr(torch, LONG_NAMES[weight._dtype])
        )
        self.register_buffer("_like", like, persistent=False)
        self.register_buffer("bias", None if bias is None else bias.detach().to(like, copy=True))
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
    def matrix(self) -> QuantizedMatrix:
        values: QuantizedMatrix = self._current().values
        return values

    def forward(self, input: Tensor | Fp8) -> Tensor | Fp8:
        x, scales, dtype = self._operands(input)
        if is_traced(x) or _ops.needs_gradient(x):
            settings = self._packed.epilogue.activation, dtype, self.out_features, self._fp8_output
            operands = x, scales, self.bias, self._stored()
            y, y_scales = torch.ops.maskforge.quantized_linear(*operands, *settings)
        else:
            y, y_scales = self._current().forward(x, scales, self.bias, dtype)
        return Fp8(y, y_scales) if self._fp8_output else y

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

    def _stand_in(self, record: Record, input: Tensor | Fp8) -> Tensor | Fp8:
        x, scales, dtype = self._operands(input)
        record(dtype, math.prod(x.shape[:-1]))
        x = x if scales is None else dequantize_activations(Fp8(x, scales)).to(dtype)
        weight = torch.tensor(self.matrix.dequantize().toarray()).to(x)
        y = ACTIVATIONS[self._packed.epilogue.activation](
            nn.functional.linear(x, weight, self.bias)
        )
        return quantize_activations(y) if self._fp8_output else y

    def _products(self, dtype: torch.dtype, freeze: bool) -> list[tuple[Any, ...]]:
        return [(self._like.device, dtype)]
