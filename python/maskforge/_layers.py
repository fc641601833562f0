"""The runtime's kinds of linear layer. Each launch is one foreign call, with raw addresses."""

import ctypes
import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from . import _native, _settings
from ._errors import InputError
from ._mask import Mask


@dataclasses.dataclass(frozen=True)
class KernelInfo:
    """The kernel that a layer got for one tuning point."""

    product: str  # "forward", "input_gradient", "weight_gradient", "backward" or "decode"
    device: str
    dtype: str
    batch: int
    origin: str  # "tuned", "recompiled", "borrowed", "heuristic" or "unmeasured"
    family: str
    layout: str
    time_us: float | None  # as the tuner measured it
    miss: str  # why the lookup missed, if it did


@dataclasses.dataclass(frozen=True)
class Request:
    """What every kind of layer asks for."""

    mask: Mask
    device: str
    dtype: str
    bias: bool
    batches: Sequence[int] = ()
    name: str = ""
    masks: Sequence[Mask] = ()  # of a layer that has several; `mask` is then the first

    def create(self, kind: str, struct: Any, **more: Any) -> ctypes.c_void_p:
        return self.create_by(kind, f"{kind}_create", [self.mask._handle], struct, **more)

    def create_by(
        self, kind: str, function: str, masks: Sequence[Any], struct: Any, **more: Any
    ) -> ctypes.c_void_p:
        """`masks` are the function's arguments between the library and the options."""
        batches = self.batches or _settings.current.batches
        options = struct(
            name=self.name.encode(errors="replace"),
            batches=(ctypes.c_int64 * len(batches))(*batches),
            batch_count=len(batches),
            dtype=_native.DTYPES.index(self.dtype),
            **({"bias": True} if self.bias else {}),
            **_settings.current.layer_options(self.device, self.dtype),
            **more,
        )
        library = _settings.library(self.device)
        return _native.create(kind, function, library, *masks, ctypes.byref(options))

    def kernels(self, product: str, count: int, getter: str, *arguments: Any) -> list[KernelInfo]:
        infos = [
            _native.fill(getter, _native.KernelInfo(), *arguments, ctypes.c_size_t(index))
            for index in range(count)
        ]
        return [
            KernelInfo(
                product,
                self.device,
                self.dtype,
                info.batch,
                _native.ORIGINS[info.origin],
                info.family.decode(),
                info.layout.decode(),
                info.time_us or None,
                info.miss.decode(errors="replace"),
            )
            for info in infos
        ]


def _workspace_bytes(kind: str, handle: ctypes.c_void_p, batch: int) -> int:
    size = ctypes.c_size_t()
    _native.fill(f"{kind}_get_workspace_bytes", size, handle, ctypes.c_int64(batch))
    return size.value


class PackedLayer:
    """A layer for inference, with its mask baked in, and its packed weights.

    With two masks it is gated. The other arguments have the names of a manifest's keys.
    """

    def __init__(
        self,
        request: Request,
        activation: str = "none",
        quantization: str = "none",
        **options: int,
    ) -> None:
        self._masks = request.masks or [request.mask]
        self.handle = request.create_by(
            "linear",
            "linear_create_gated" if request.masks else "linear_create",
            [mask._handle for mask in self._masks],
            _native.LinearOptions,
            activation=_native.number_of("activation", activation, _native.ACTIVATIONS),
            quantization=_native.QUANTIZATIONS.index(quantization),
            **options,
        )
        info = _native.fill("linear_get_info", _native.LinearInfo(), self.handle)
        self.weights_bytes: int = info.weights_bytes
        self.workspace_bytes: int = info.workspace_bytes
        self.kernels = request.kernels(
            "forward", info.kernel_count, "linear_get_kernel", self.handle
        )
        self.launch = _native.function("linear_run")
        self._grows = options.get("fp8_output", False)

    def workspace_for(self, batch: int) -> int:
        return (
            _workspace_bytes("linear", self.handle, batch) if self._grows else self.workspace_bytes
        )

    def pack(self, addresses: Sequence[int], dtype: str, memory: int | None = None) -> None:
        """Takes each mask's BSR values, and sets `weights` to the operand of that name."""
        kind = _native.DTYPES.index(dtype)
        values = [
            _native.Values(data=address, dtype=kind, rank=3, shape=(mask.blocks, *mask.block))
            for mask, address in zip(self._masks, addresses, strict=True)
        ]
        self._pack("linear_pack" if len(values) == 1 else "linear_pack_gated", values, memory)

    def pack_quantized(self, values: _native.QuantizedValues, memory: int | None = None) -> None:
        self._pack("linear_pack_quantized", [values], memory)

    def _pack(self, function: str, values: Sequence[Any], memory: int | None) -> None:
        self._weights = _native.create(
            "weights", function, self.handle, *map(ctypes.byref, values), ctypes.c_void_p(memory)
        )
        self.weights = self._weights.value


class LivePass:
    """One product of training. It reads BSR values in place, and its mask can change."""

    def __init__(
        self, request: Request, product: str, capacity: int, f32_gradient: bool = False
    ) -> None:
        number = _native.PASSES[product]
        self.handle = request.create(
            "live", _native.LiveOptions, passes=number, capacity=capacity, f32_gradient=f32_gradient
        )
        info = _native.fill("live_get_info", _native.LiveInfo(), self.handle, number)
        self.workspace_bytes: int = info.workspace_bytes
        self.kernels = request.kernels(
            product, info.kernel_count, "live_get_kernel", self.handle, number
        )
        self.launch = _native.function(f"live_{product}")

    def set_mask(self, mask: Mask, slots: NDArray[np.int32] | None = None) -> None:
        """`slots` says where the values hold each block; by default they come first."""
        if slots is None:
            _native.call("live_set_mask", self.handle, mask._handle)
            return
        if slots.dtype != np.int32 or slots.shape != (mask.blocks,):
            raise InputError(
                f"the slots are {slots.shape} of {slots.dtype}, but must be {mask.blocks} of int32"
            )
        packed = np.ascontiguousarray(slots)
        _native.call("live_set_mask_slots", self.handle, mask._handle, packed.ctypes)


class ExpertsPass:
    """One product of experts, which reads their BSR values in place."""

    def __init__(
        self, request: Request, product: str, activation: str = "none", **options: bool
    ) -> None:
        number = _native.PASSES[product]
        masks = (ctypes.c_void_p * len(request.masks))(*(mask._handle for mask in request.masks))
        self.handle = request.create_by(
            "experts",
            "experts_create",
            [masks, ctypes.c_size_t(len(masks))],
            _native.ExpertsOptions,
            passes=number,
            activation=_native.ACTIVATIONS.index(activation),
            **options,
        )
        info = _native.fill("experts_get_info", _native.ExpertsInfo(), self.handle, number)
        self.kernels = request.kernels(
            product, info.kernel_count, "experts_get_kernel", self.handle, number
        )
        self.launch = _native.function(f"experts_{product}")

    def workspace_for(self, batch: int) -> int:
        return _workspace_bytes("experts", self.handle, batch)
