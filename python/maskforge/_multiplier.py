"""What plain, gated and quantized matrices share: products with the arrays of any framework."""

import math
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

from . import _native, _settings, _tuning
from ._dlpack import View
from ._errors import InputError
from ._frameworks import LONG_NAMES, SHORT_NAMES, Framework, adopt, framework_of_out, tracing_front
from ._layers import HasKernels, Layer, Request
from ._mask import Mask

Activation = str  # the runtime knows the names, and lists them if it is given another


_OPERANDS = (
    "weights batch bias x x_stride y y_stride residual residual_stride x_scales x_scales_stride "
    "y_scales y_scales_stride"
)


class Fp8(NamedTuple):
    """Activations in FP8.

    Attributes:
        codes: [..., columns] of e4m3, or of uint8 with those bits.
        scales: [ceil(columns / 128), rows of all leading axes] of float32.
    """

    codes: Any
    scales: Any


def scales_shape(shape: Sequence[int]) -> tuple[int, int]:
    return -(-shape[-1] // _native.FP8_GROUP), math.prod(shape[:-1])


def scales_stride(batch: int) -> int:
    """The fastest kernels want each group's scales at a multiple of 16 bytes."""
    return (batch + 3) // 4 * 4


class Epilogue(NamedTuple):
    bias: bool
    activation: str
    residual: bool
    fp8_output: bool = False


class Multiplier(HasKernels):
    def __init__(self, masks: Sequence[Mask], dtype: str, **settings: Any) -> None:
        """`settings` are those of a manifest that all of its layers have."""
        self._masks, self._dtype, self._settings = masks, dtype, settings
        self._layers: dict[tuple[str, str, Epilogue], Layer] = {}
        self._replaced: list[Layer] = []  # work in a stream or a graph may still use them

    @property
    def shape(self) -> tuple[int, int]:
        return self._masks[0].shape

    def linear(
        self,
        x: Any,
        bias: Any = None,
        *,
        activation: Activation = "none",
        residual: Any = None,
        out: Any = None,
        fp8_output: bool = False,
    ) -> Any:
        """Computes `activation(x @ self.T + bias) + residual` in x's type, for x of any rank.

        Operands are read in place where their rows are packed and evenly spaced. `out` must be so,
        and may be the residual. A matrix in FP8 takes `Fp8` activations, and with `fp8_output`
        gives such.
        """
        x, x_scales, dtype = self._input(x, fp8_output)
        if front := tracing_front(x, bias, residual):
            if out is not None:
                raise InputError("a traced product gives a new array; leave out `out`")
            return self._traced(front, x, bias, activation, residual)
        if fp8_output and out is not None:
            raise InputError("FP8 output is always a new array; leave out `out`")
        x, framework = adopt(x)
        rows, cols = self.shape
        if len(x.shape) == 0 or x.shape[-1] != cols:
            raise InputError(f"x has the shape {tuple(x.shape)}, but the matrix has {cols} columns")
        dtype = dtype or SHORT_NAMES.get(framework.type_name(x))
        if dtype is None:
            raise InputError(f"x is {x.dtype}; use one of {', '.join(LONG_NAMES.values())}")
        stream = framework.stream(x)
        source = _readable(x, stream)
        device, shape = source.device, (*source.shape[:-1], rows)
        offset, addend, scales = (
            None if each is None else _readable(each, stream) for each in (bias, residual, x_scales)
        )
        batch = math.prod(shape[:-1])
        new_scales: Any = None
        writer = framework if out is None else framework_of_out(out)
        if fp8_output:
            out = framework.empty(x, shape, "uint8")
            new_scales = framework.empty(
                x, (scales_shape(shape)[0], scales_stride(batch)), "float32"
            )
        elif out is None:
            out = framework.empty(x, shape, LONG_NAMES[dtype])
        target = _writable(out, writer, stream)
        target_scales = None if new_scales is None else _writable(new_scales, framework, stream)
        _check("bias", offset, (len(self._masks) * rows,), dtype, device)
        _check("residual", addend, shape, dtype, device)
        _check("out", None if fp8_output else target, shape, dtype, device)
        _check("scales", scales, scales_shape(source.shape), "f32", device)

        epilogue = Epilogue(offset is not None, activation, addend is not None, bool(fp8_output))
        layer = self._layer(device, dtype, epilogue)
        workspace_bytes = layer.workspace_for(batch)
        workspace = None
        if workspace_bytes:
            memory = framework.empty(x, (workspace_bytes + _native.ALIGNMENT,), "uint8")
            workspace = framework.writable_view(memory, stream)
        layer.launch(
            stream or 0,
            -(-workspace.address // _native.ALIGNMENT) * _native.ALIGNMENT if workspace else 0,
            workspace_bytes,
            layer.weights,
            batch,
            offset.address if offset else 0,
            *_address_and_stride(source),
            *_address_and_stride(target),
            *_address_and_stride(addend),
            *_address_and_stride(scales),
            *_address_and_stride(target_scales),
        )
        if stream is None and device != "cpu":
            _native.call("library_synchronize", _settings.library(device))
        out = writer.filled(x, out)
        return Fp8(out, framework.filled(x, new_scales)[:, :batch]) if fp8_output else out

    def tune(
        self,
        batches: Sequence[int],
        *,
        device: str = "",
        dtype: Literal["f16", "bf16", "f32", "f64"] | None = None,
        bias: bool = False,
        activation: Activation = "none",
        residual: bool = False,
        fp8_output: bool = False,
        effort: _tuning.Effort = "normal",
        budget: float | None = None,
        progress: bool = True,
    ) -> list[_tuning.TuneResult]:
        """Finds the fastest kernels, stores them in the database, and uses them from now on.

        Args:
            batches: The rows of x in `linear(x)`, or its columns in `self @ x`.
            device: "cpu", "cuda" or "cuda:N". By default the first GPU, else the CPU.
            dtype: That of the operands; by default the matrix's.
            bias, activation, residual, fp8_output: What `linear` will be given.
            effort: How far to search.
            budget: Cuts the searches short, to end in about so many seconds.
            progress: Draws a bar on standard error.
        """
        epilogue = Epilogue(bool(bias), activation, bool(residual), bool(fp8_output))
        key = _settings.full_name(device), dtype or self._dtype, epilogue
        request = self._request(*key, batches=_tuning.points(batches))
        results = _tuning.tune([request], effort, budget, progress)
        if key in self._layers:
            self._replaced.append(self._layers.pop(key))
        self._layer(*key)
        return results

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_layers": {}, "_replaced": []}

    def _input(self, x: Any, fp8_output: bool) -> tuple[Any, Any, str | None]:
        """x; or its FP8 codes, with their scales and the type of the other operands."""
        if isinstance(x, Fp8) or fp8_output:
            raise InputError("FP8 activations need FP8 weights")
        return x, None, None

    def _traced(self, front: Any, x: Any, bias: Any, activation: str, residual: Any) -> Any:
        raise InputError(
            f"a {type(self).__name__} cannot be traced, differentiated or sharded; use "
            f"{front.__name__}.linear(x, values, mask), or a plain Matrix"
        )

    def _requested(self) -> list[Layer]:
        return [*self._layers.values()]

    def _pack(self, layer: Layer) -> None:
        raise NotImplementedError

    def _request(self, device: str, dtype: str, epilogue: Epilogue, **more: Any) -> Request:
        return Request(self._masks, device, dtype, **self._settings, **epilogue._asdict(), **more)

    def _layer(self, device: str, dtype: str, epilogue: Epilogue) -> Layer:
        key = (device, dtype, epilogue)
        if key in self._layers:
            return self._layers[key]
        if not (epilogue.activation and isinstance(epilogue.activation, str)):
            raise InputError(f"the activation is {epilogue.activation!r}, but must be a name")
        layer = Layer(self._request(*key), _OPERANDS)
        self._pack(layer)
        return self._layers.setdefault(key, layer)


def _readable(operand: Any, stream: int | None) -> View:
    array, framework = adopt(operand)
    view = framework.view(array, stream)
    if view.shape and view.row_stride() is None:
        view = framework.view(framework.packed(array), stream)
    return view


def _writable(out: Any, framework: Framework, stream: int | None) -> View:
    view = framework.writable_view(out, stream)
    if view.read_only or not view.shape or view.row_stride() is None:
        raise InputError(
            "out must be writable in place, with rows that are packed and evenly spaced"
        )
    return view


def _check(name: str, view: View | None, shape: tuple[int, ...], dtype: str, device: str) -> None:
    if view and (view.shape, view.dtype, view.device) != (shape, dtype, device):
        raise InputError(
            f"{name} is {view.shape} of {view.dtype or 'another type'} on {view.device}, but must "
            f"be {shape} of {dtype} on {device}"
        )


def _address_and_stride(view: View | None) -> tuple[int, int]:
    if view is None:
        return 0, 0
    stride = view.row_stride()
    if stride is None:
        raise InputError("the array's framework cannot give it in row-major order")
    return view.address, stride
