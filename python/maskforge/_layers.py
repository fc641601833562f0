"""The runtime's two kinds of layer. Each launch is one foreign call, with raw addresses."""

import ctypes
import dataclasses
from collections.abc import Sequence
from typing import Any

from . import _native, _settings
from ._mask import Mask


@dataclasses.dataclass(frozen=True)
class KernelInfo:
    """The kernel that a layer got for one tuning point."""

    product: str  # "forward", "input_gradient" or "weight_gradient"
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
    """What both kinds of layer ask for."""

    mask: Mask
    device: str
    dtype: str
    bias: bool
    batches: Sequence[int] = ()
    name: str = ""

    def create(self, kind: str, struct: Any, **more: Any) -> ctypes.c_void_p:
        batches = self.batches or _settings.current.batches
        options = struct(
            name=self.name.encode(errors="replace"),
            batches=(ctypes.c_int64 * len(batches))(*batches),
            batch_count=len(batches),
            dtype=_native.DTYPES.index(self.dtype),
            bias=self.bias,
            **_settings.current.layer_options(self.device, self.dtype),
            **more,
        )
        library = _settings.library(self.device)
        return _native.create(
            kind, f"{kind}_create", library, self.mask._handle, ctypes.byref(options)
        )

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


class PackedLayer:
    """A layer for inference, with its mask baked in, and its packed weights."""

    def __init__(self, request: Request, activation: str = "none", residual: bool = False) -> None:
        self.handle = request.create(
            "linear",
            _native.LinearOptions,
            activation=_native.number_of("activation", activation, _native.ACTIVATIONS),
            residual=residual,
        )
        info = _native.fill("linear_get_info", _native.LinearInfo(), self.handle)
        self.weights_bytes: int = info.weights_bytes
        self.workspace_bytes: int = info.workspace_bytes
        self.kernels = request.kernels(
            "forward", info.kernel_count, "linear_get_kernel", self.handle
        )
        self.launch = _native.function("linear_run")
        self._shape = (request.mask.blocks, *request.mask.block)

    def pack(self, address: int, dtype: str, memory: int | None = None) -> None:
        """Takes BSR values, and sets `weights` to the operand of that name."""
        values = _native.Values(
            data=address, dtype=_native.DTYPES.index(dtype), rank=3, shape=self._shape
        )
        self._weights = _native.create(
            "weights", "linear_pack", self.handle, ctypes.byref(values), ctypes.c_void_p(memory)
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

    def set_mask(self, mask: Mask) -> None:
        _native.call("live_set_mask", self.handle, mask._handle)
