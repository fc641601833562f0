"""The runtime's layers, a pass at a time. A launch is one foreign call, with raw addresses."""

import ctypes
import dataclasses
import functools
import json
import struct
from collections.abc import Callable, Sequence
from ctypes import c_size_t, c_void_p
from typing import Any

import numpy as np
from numpy.typing import NDArray

from . import _native, _progress, _settings
from ._errors import InputError
from ._mask import Mask

_REALS = ("scale", "epsilon", "share")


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


class Request:
    """One pass of a layer, as the runtime and the tuner take it.

    Args:
        settings: A manifest's, which go before the process's. False and empty ones are left out.
    """

    def __init__(
        self,
        masks: Sequence[Mask],
        device: str,
        dtype: str,
        product: str = "forward",
        name: str = "",
        **settings: Any,
    ) -> None:
        try:
            name.encode()
        except UnicodeEncodeError:
            raise InputError(f"the layer's name {name!a} is not valid Unicode") from None
        self.masks, self.device, self.dtype, self.product = masks, device, dtype, product
        own = {"name": name, "dtype": dtype, "passes": [product]}
        merged = own | _settings.current.layer_settings(device, dtype) | settings
        self.settings = {key: value for key, value in merged.items() if value}

    def tuned_batches(self) -> list[int]:
        """The tuning points that the databases have, ascending."""
        library, text = _settings.library(self.device), json.dumps(self.settings).encode()
        points = _native.fill(
            "layer_get_tuned_batches", ctypes.c_uint64(), library, text, *_handles(self.masks)
        ).value
        return [1 << bit for bit in range(points.bit_length()) if points >> bit & 1]


def _handles(masks: Sequence[Mask]) -> tuple[Any, c_size_t]:
    return (c_void_p * len(masks))(*(mask._handle for mask in masks)), c_size_t(len(masks))


class Layer:
    """One pass of a layer of any operation.

    Args:
        operands: The names of what `launch` takes after the stream, the workspace and its size.
        sizes: The names of what `workspace_for` takes.

    Attributes:
        workspace_bytes: What it needs at any size, which for most layers is all.
        binding: What `launch` calls, for native code that launches it too.
    """

    launch: Callable[..., None]
    workspace_for: Callable[..., int]
    memory: Any  # the caller's, if that holds the packed weights

    def __init__(self, request: Request, operands: str, sizes: str = "batch") -> None:
        self._request, self._product = request, request.product.encode()
        self._operands, self._sizes = operands, sizes
        self._handles: list[c_void_p] = []  # a captured graph may use any of them
        library, text = _settings.library(request.device), json.dumps(request.settings).encode()
        with _progress.step("preparing kernels"):
            handle = _native.create(
                "layer", "layer_create", library, text, *_handles(request.masks)
            )
        self._adopt(handle)

    def refresh(self) -> None:
        """Takes the winners that the databases have now."""
        fresh = _native.create("layer", "layer_refresh", self._handles[-1])
        if self._kernels_of(fresh) != self.kernels:
            self._adopt(fresh)

    def set_masks(self, masks: Sequence[Mask], slots: NDArray[np.int32] | None = None) -> None:
        """`slots` says where a live linear layer's values hold each block; by default, first."""
        if slots is not None and (slots.dtype != np.int32 or slots.shape != (masks[0].blocks,)):
            raise InputError(
                f"the slots are {slots.shape} of {slots.dtype}, but must be {masks[0].blocks} of "
                "int32"
            )
        places = None if slots is None else np.ascontiguousarray(slots).ctypes
        for handle in self._handles:
            _native.call("layer_set_masks", handle, *_handles(masks), places)

    def pack(self, values: Sequence[_native.Values], memory: int | None = None) -> None:
        """Takes each mask's BSR values, and sets `weights` to the operand of that name."""
        pointers = (c_void_p * len(values))(*map(ctypes.addressof, values))
        self._pack("layer_pack", pointers, c_size_t(len(values)), c_void_p(memory))

    def pack_quantized(self, values: _native.QuantizedValues, memory: int | None = None) -> None:
        self._pack("layer_pack_quantized", ctypes.byref(values), c_void_p(memory))

    def _pack(self, function: str, *arguments: Any) -> None:
        self._weights = _native.create("weights", function, self._handles[-1], *arguments)
        self.weights = self._weights.value

    def _info(self, handle: c_void_p) -> Any:
        return _native.fill("layer_get_info", _native.LayerInfo(), handle, self._product)

    def _kernels_of(self, handle: c_void_p) -> list[KernelInfo]:
        infos = [
            _native.fill(
                "layer_get_kernel", _native.KernelInfo(), handle, self._product, c_size_t(i)
            )
            for i in range(self._info(handle).kernel_count)
        ]
        return [
            KernelInfo(
                self._request.product,
                self._request.device,
                self._request.dtype,
                info.batch,
                _native.ORIGINS[info.origin],
                info.family.decode(),
                info.layout.decode(),
                info.time_us or None,
                info.miss.decode(errors="replace"),
            )
            for info in infos
        ]

    def _bind(self, handle: c_void_p, names: str) -> tuple[c_void_p, Callable[..., bytes]]:
        """`struct` lays out words several times as fast as ctypes does."""
        layout = struct.Struct("".join("d" if name in _REALS else "q" for name in names.split()))
        binding = _native.create("binding", "layer_bind", handle, self._product, names.encode())
        return binding, layout.pack

    def _adopt(self, handle: c_void_p) -> None:
        binding, words = self._bind(handle, f"stream workspace workspace_bytes {self._operands}")
        sizing, size_words = self._bind(handle, self._sizes)
        run, former = _native.function("binding_launch"), getattr(self, "launch", None)

        def launch(*operands: float) -> None:
            if status := run(binding, words(*operands)):
                # A call that began before a refresh brings the workspace of the former kernels.
                if former is None or status != _native.INPUT_ERROR:
                    _native.raise_status(status)
                former(*operands)

        @functools.lru_cache(maxsize=1)
        def workspace_for(*sizes: int) -> int:
            needed = c_size_t()
            _native.fill("binding_get_workspace_bytes", needed, sizing, size_words(*sizes))
            return needed.value

        self._handles.append(handle)
        self.binding = binding
        self.weights_bytes: int = self._info(handle).weights_bytes
        self.kernels = self._kernels_of(handle)
        self.launch = launch  # first, so that no thread brings the new size to the former kernels
        self.workspace_for = workspace_for
        self.workspace_bytes = workspace_for(*(0 for _ in self._sizes.split()))


class HasKernels:
    """What requests its layers when its products first need them."""

    @property
    def kernels(self) -> list[KernelInfo]:
        """Those that its products have requested so far."""
        return [kernel for layer in self._requested() for kernel in layer.kernels]

    def refresh(self) -> None:
        """Has those kernels give way to the database's latest winners. It never compiles."""
        for layer in self._requested():
            layer.refresh()

    def _requested(self) -> list[Layer]:
        raise NotImplementedError
