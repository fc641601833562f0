"""A quantized layer's codes and kernels, and its products as operations of PyTorch."""

import math
import weakref
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from .._errors import Error, InputError
from .._layers import Layer, Request
from .._multiplier import Epilogue, scales_shape, scales_stride
from .._quantized import QuantizedMatrix
from . import _blocks, _ops
from ._fixed import FixedHolder
from ._format import FORMAT, Format, arrays_of, matrix_of, unpacked
from ._operands import _context, _describe, _rows, aligned_bytes, request_for
from ._parts import Gate, split
from ._tracking._graphs import captures, lasting
from ._tracking._holder import Arrays, read
from ._tracking._writes import is_watchable

_OPERANDS = (
    "batch x x_stride weights bias y chained x_scales x_scales_stride y_scales y_scales_stride"
)
E4M3 = torch.float8_e4m3fn
_MOST_LOST = 4  # of a code, by any number of updates


def padded_scales(scales: Tensor) -> Tensor:
    batch = scales.shape[1]
    return nn.functional.pad(scales, (0, scales_stride(batch) - batch)).contiguous()[:, :batch]


def _untruncated(averaged: NDArray[Any], codes: NDArray[Any]) -> NDArray[Any]:
    """Averaging codes with themselves in floating point can round some of them towards zero."""
    if codes.dtype.kind not in "iu":
        return averaged
    lost = np.abs(codes.astype(np.int16)) - np.abs(averaged.astype(np.int16))
    return codes if lost.min(initial=0) >= 0 and lost.max(initial=0) <= _MOST_LOST else averaged


class Stack(NamedTuple):
    """Experts whose matrices lie one below the other. These are fields of a `Format`."""

    rows: int
    experts: int
    gated: bool


class _Packed(FixedHolder):
    """A quantized matrix with its kernels and packed weights, for each device and type.

    A kernel with a `Gate` takes the matrix for G above U. That of experts is in their epilogue.
    """

    on_host = True

    def __init__(
        self, values: QuantizedMatrix, epilogue: Epilogue, stack: Stack | None = None
    ) -> None:
        format = Format.of(values.mask)._replace(
            **(stack._asdict() if stack else {}),
            quantization=values.quantization,
            group=values.group or 0,
            activation=epilogue.activation,
            fp8_output=epilogue.fp8_output,
        )
        super().__init__(values.mask, format)
        self.epilogue, self.format, self.stack = epilogue, values._settings, stack
        self._resident: dict[torch.device, list[Tensor]] = {}  # what `dense` needs
        self._dtype = values._dtype
        self._values: QuantizedMatrix | None = values  # until buffers hold them
        self._original = -1  # the number of the holder that it is a copy of

    def __reduce__(self) -> tuple[Any, ...]:
        return _Packed, (self.values, self.epilogue, self.stack), self._number

    def __setstate__(self, original: int) -> None:
        self._original = original

    @property
    def values(self) -> QuantizedMatrix:
        return self._values or matrix_of(read([*self.buffers.values()]), self._dtype)

    def arrays(self) -> dict[str, NDArray[Any]]:
        return self.meanings | arrays_of(self.values)

    def name_gate(self, gate: Gate) -> None:
        """In its format, from which the command learns what to tune."""
        format = self.saved_format._replace(rows=gate.rows, gated=True, activation=gate.activation)
        self.meanings[FORMAT] = format.array()
        with torch.inference_mode(False):
            self.buffers[FORMAT].data = torch.tensor(format.array(), device="cpu")

    def settings(self) -> tuple[Any, ...]:
        return self.epilogue.bias, self.epilogue.activation, self.epilogue.fp8_output

    @classmethod
    def _of_arrays(cls, arrays: Arrays, *settings: Any) -> "_Packed":
        bias, activation, fp8_output = settings
        values, format = matrix_of(arrays, "f32"), Format.decode(arrays[3])
        stack = Stack(format.rows, format.experts, format.gated) if format.experts else None
        return cls(values, Epilogue(bias, activation, False, fp8_output), stack)

    def describes(self, arrays: Arrays) -> bool:
        """Its own buffers are the only copy, so any write to them counts as a change."""
        return self._values is not None and super().describes(arrays)

    def place(self, device: torch.device) -> None:
        self._kernels, self._resident = {}, {}
        if self.buffers:
            self.renew_token(torch.device("cpu") if device.type == "meta" else device)
        else:
            super().place(device)
            self._values = None

    def _overwritten(self, arrays: Arrays) -> None:
        self.check_meanings(arrays[: len(self.meanings)])
        if (original := _Packed.numbered(self._original)) is not None:
            theirs = read([*original.buffers.values()])
            arrays = [_untruncated(*pair) for pair in zip(arrays, theirs, strict=True)]
        self.load(arrays)

    def load(self, arrays: Arrays) -> None:
        """The packed weights keep their addresses."""
        values = matrix_of([*self.meanings.values(), *arrays[len(self.meanings) :]], self._dtype)
        for layer in self._kernels.values():
            self._pack(values, layer)
        self._values, self._digest, self._resident = values, None, {}
        if all(map(is_watchable, self.buffers.values())):
            self.write()
        else:
            super().place(self.token.device)
        self._values = None

    def request(
        self, device: torch.device, dtype: torch.dtype, gate: Gate | None = None, **more: Any
    ) -> Request:
        masks, settings = [self.mask], self.format | self.epilogue._asdict() | more
        if self.stack:
            masks = split(self.mask, self.stack.rows)
            settings |= {"op": "experts", "gated": self.stack.gated}
        elif gate:
            masks = split(self.mask, gate.rows)
            settings |= {"op": "gated", "activation": gate.activation}
        return request_for(masks, device, dtype, **settings)

    def _new_kernel(self, *key: Any) -> Layer:
        layer, device = Layer(self.request(*key), _OPERANDS + " ends" * bool(self.stack)), key[0]
        layer.memory = lasting(lambda: aligned_bytes(layer.weights_bytes, device), device)
        self._pack(self.values, layer)
        return layer

    def _pack(self, values: QuantizedMatrix, layer: Layer) -> None:
        struct, format = values._struct(), self.saved_format
        if format.group and format.matrices == 1:  # the runtime does not fill up a lone expert
            struct.scale_count = values.scales[: format.rows].size
        layer.pack_quantized(struct, layer.memory.data_ptr())

    def dense(self, device: torch.device, dtype: torch.dtype) -> Tensor:
        """What the kernels multiply by. From then on, the device holds the codes too."""
        mask, format = self.mask, self.saved_format
        if device not in self._resident:
            own = [*self.buffers.values()][len(self.meanings) :]
            self._resident[device] = [lasting(partial(each.to, device), device) for each in own]
        codes, scales, *zero_points = self._resident[device]
        if format.quantization == "fp8":
            values = codes.view(E4M3).float() * scales[:, None, None]
            return _blocks.scatter(values.to(dtype), mask)
        rows, cols = (
            (at[:, None] * side + torch.arange(side, device=device)).clamp(max=length - 1)
            for at, side, length in zip(
                _blocks._coordinates(mask, device), mask.block, mask.shape, strict=True
            )
        )
        groups = rows[:, :, None], cols[:, None, :] // format.group
        middle = 8 if format.quantization == "int4" else 128
        steps = unpacked(codes, format).to(dtype) - (
            zero_points[0][groups] if zero_points else middle
        )
        return _blocks.scatter(steps * scales.to(dtype)[groups], mask)

    def forward(
        self,
        x: Tensor,
        x_scales: Tensor | None,
        bias: Tensor | None,
        dtype: torch.dtype,
        gate: Gate | None = None,
        ends: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """The bias has the values of each matrix in turn."""
        rows, cols = gate.rows if gate else self.saved_format.rows, self.mask.shape[1]
        if x.dim() == 0 or x.shape[-1] != cols:
            raise InputError(f"the input is {_describe(x)}, but the layer takes (..., {cols})")
        batch = math.prod(x.shape[:-1])
        pitch = scales_stride(batch)
        scales = offset = 0
        if x_scales is not None:
            wanted = (scales_shape(x.shape), torch.float32, x.device)
            if (
                x.dtype not in (E4M3, torch.uint8)
                or (x_scales.shape, x_scales.dtype, x_scales.device) != wanted
            ):
                raise InputError(
                    f"{_describe(x)} and {_describe(x_scales)} are no FP8 codes and scales"
                )
            if x_scales.stride() != (pitch, 1) or x_scales.data_ptr() % 16:
                x_scales = padded_scales(x_scales)
            scales = x_scales.data_ptr()
        if bias is not None:
            biases = rows * (2 if gate else self.saved_format.matrices)
            if bias.shape != (biases,) or bias.device != x.device:
                raise InputError(f"the bias is {_describe(bias)}, but the input {_describe(x)}")
            bias, offset, _ = _rows(bias.to(dtype), biases)
        y, y_scales = _outputs(x, dtype, rows, self.epilogue.fp8_output)
        x, address, stride = _rows(x, cols)
        runs: list[int] = []
        if ends is not None:
            self._check_ends(ends, x)
            ends, *runs, _ = _rows(ends.contiguous(), len(ends))
        layer = self.kernel(x.device, dtype, gate)
        if captures:
            used = weakref.ref(layer)
            self.guard_graph(id(layer), lambda own: used() in own.layers())
        size = layer.workspace_for(batch)
        stream, workspace, _held = _context(x, size)
        # No kernel writes packed weights, so the launch may be chained.
        layer.launch(
            stream, workspace, size, batch, address, stride, layer.weights, offset, y.data_ptr(),
            True, scales, pitch, y_scales.data_ptr(), pitch, *runs,
        )  # fmt: skip
        return y, y_scales

    def _check_ends(self, ends: Tensor, x: Tensor) -> None:
        experts = self.saved_format.experts
        if ends.shape != (experts,) or ends.dtype is not torch.int32 or ends.device != x.device:
            raise InputError(
                f"the ends are {_describe(ends)}, but must be ({experts},) of int32 on {x.device}"
            )


def _outputs(x: Tensor, dtype: torch.dtype, rows: int, fp8: bool) -> tuple[Tensor, Tensor]:
    shape = (*x.shape[:-1], rows)
    groups, batch = scales_shape(shape) if fp8 else (0, 0)
    scales = x.new_empty((groups, scales_stride(batch)), dtype=torch.float32)
    return x.new_empty(shape, dtype=E4M3 if fp8 else dtype), scales[:, :batch] if fp8 else scales


def _linear(x: Tensor, x_scales: Any, bias: Any, stored: _ops.Stored, *settings: Any) -> Any:
    activation, dtype, _, fp8_output = settings
    packed = _Packed.of(stored, bias is not None, activation, fp8_output)
    return packed.forward(x, x_scales, bias, getattr(torch, dtype))


def _fake_linear(x: Tensor, *others: Any) -> Any:
    dtype, rows, fp8_output = others[-3:]
    return _outputs(x, getattr(torch, dtype), rows, fp8_output)


def _gated(x: Tensor, x_scales: Any, bias: Any, stored: _ops.Stored, *settings: Any) -> Tensor:
    activation, dtype, rows = settings
    packed = _Packed.of(stored, bias is not None, "none", False)
    return packed.forward(x, x_scales, bias, getattr(torch, dtype), Gate(rows, activation))[0]


def _experts(x: Tensor, x_scales: Any, bias: Any, stored: _ops.Stored, *settings: Any) -> Tensor:
    (ends, *own), (activation, dtype, _) = stored, settings
    packed = _Packed.of(own, bias is not None, activation, False)
    return packed.forward(x, x_scales, bias, getattr(torch, dtype), ends=ends)[0]


def _no_gradient(ctx: Any, *gradients: Tensor) -> _ops.Gradients:
    raise Error("a quantized layer has no gradient through Fp8 activations, or once it is exported")


def _matrix(like: Tensor, stored: _ops.Stored, shape: list[int], *settings: Any) -> Tensor:
    return _Packed.of(stored, *settings).dense(like.device, like.dtype)


_ops.define(
    "quantized_matrix(Tensor like, Tensor[] stored, int[] shape, bool bias, str activation, "
    "bool fp8_output) -> Tensor",
    _matrix,
    lambda like, stored, shape, *_: like.new_empty(shape),
)
# The type goes by its name, since the AOTInductor of PyTorch 2.11 passes another ScalarType.
_ops.define(
    "quantized_linear(Tensor x, Tensor? x_scales, Tensor? bias, Tensor[] stored, str activation, "
    "str dtype, int rows, bool fp8_output) -> (Tensor, Tensor)",
    _linear,
    _fake_linear,
    _no_gradient,
)
# The `stored` of experts start with the ends.
for _name, _real in (("gated", _gated), ("grouped", _experts)):
    _ops.define(
        f"quantized_{_name}_linear(Tensor x, Tensor? x_scales, Tensor? bias, Tensor[] stored, "
        "str activation, str dtype, int rows) -> Tensor",
        _real,
        lambda *arguments: _fake_linear(*arguments, False)[0],
        _no_gradient,
    )
