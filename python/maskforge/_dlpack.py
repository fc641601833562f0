"""Reading a DLPack capsule, and making one of our own memory."""

import ctypes
import dataclasses
import math
from ctypes import POINTER, c_char_p, c_int32, c_int64, c_uint8, c_uint16, c_uint64, c_void_p
from typing import Any

import numpy as np

from . import _native, _settings
from ._errors import InputError

_DTYPES = {(2, 16): "f16", (4, 16): "bf16", (2, 32): "f32", (2, 64): "f64"}  # by code and bits
_SIZES: dict[str | None, int] = {name: bits // 8 for (_, bits), name in _DTYPES.items()}
_HOST_DEVICES = (1, 3)  # plain and pinned
_CUDA_DEVICES = (2, 13)  # plain and managed
_READ_ONLY, _IS_COPIED = 1, 2


class _Tensor(ctypes.Structure):
    _fields_ = [
        ("data", c_void_p),
        ("device_type", c_int32),
        ("device_id", c_int32),
        ("ndim", c_int32),
        ("code", c_uint8),
        ("bits", c_uint8),
        ("lanes", c_uint16),
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
        ("byte_offset", c_uint64),
    ]


class _Versioned(ctypes.Structure):
    _fields_ = [
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("context", c_void_p),
        ("deleter", c_void_p),
        ("flags", c_uint64),
        ("tensor", _Tensor),
    ]


# Prototypes of our own, since other packages set those that ctypes.pythonapi shares.
_name_of = ctypes.PYFUNCTYPE(c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_pointer_in = ctypes.PYFUNCTYPE(c_void_p, ctypes.py_object, c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


@dataclasses.dataclass(frozen=True)
class View:
    """An array's memory, which lives as long as `owner`."""

    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...] | None  # in elements; None if it is packed
    dtype: str | None  # if it is one of the four types
    device: str
    read_only: bool  # or a copy, so that writing it would not reach the array
    owner: Any

    def row_stride(self) -> int | None:
        """The elements from row to row, if rows are aligned, packed and evenly spaced."""
        length = self.shape[-1]
        if self.address % _SIZES.get(self.dtype, 1):
            return None
        if self.strides is None or math.prod(self.shape) == 0:
            return length
        if length > 1 and self.strides[-1] != 1:
            return None
        axes = list(zip(self.shape[:-1], self.strides[:-1], strict=True))
        axes = [(size, stride) for size, stride in axes if size > 1]
        for (_, outer), (size, inner) in zip(axes, axes[1:], strict=False):
            if outer != size * inner:
                return None
        stride = axes[-1][1] if axes else length
        return stride if stride >= 0 else None


def device_name(kind: int, index: int) -> str:
    if kind in _HOST_DEVICES:
        return "cpu"
    if kind in _CUDA_DEVICES:
        return f"cuda:{index}"
    raise InputError(f"the array is on DLPack device {kind}; maskforge runs on CPUs and CUDA")


def view_of(capsule: Any) -> View:
    """The capsule is left unconsumed, so it releases the memory when the view goes."""
    name = _name_of(capsule)
    read_only = False
    if name == b"dltensor_versioned":
        managed = _Versioned.from_address(_pointer_in(capsule, name))
        if managed.major != 1:
            raise InputError(f"the array speaks DLPack {managed.major}, and maskforge 1")
        tensor, read_only = managed.tensor, bool(managed.flags & (_READ_ONLY | _IS_COPIED))
    else:
        tensor = _Tensor.from_address(_pointer_in(capsule, b"dltensor"))
    return View(
        (tensor.data or 0) + tensor.byte_offset,
        tuple(tensor.shape[: tensor.ndim]),
        tuple(tensor.strides[: tensor.ndim]) if tensor.strides else None,
        _DTYPES.get((tensor.code, tensor.bits)) if tensor.lanes == 1 else None,
        device_name(tensor.device_type, tensor.device_id),
        read_only,
        capsule,
    )


class Buffer:
    """An array in the runtime's memory, without values yet, that any framework can import."""

    def __init__(self, device: str, shape: tuple[int, ...], dtype: str) -> None:
        self._is_bfloat = dtype == "bfloat16"
        kind, start = np.dtype("uint16" if self._is_bfloat else dtype), c_void_p()
        size = math.prod(shape) * kind.itemsize
        arguments = _settings.library(device), c_int64(size), ctypes.byref(start)
        owner = _native.create("memory", "memory_create", *arguments)
        memory: Any = (ctypes.c_char * size).from_address(start.value or 0)
        memory.owner = owner
        # NumPy never reads it. It makes the capsules, whose deleters release the memory.
        self._carrier = np.ndarray(shape, kind, memory)
        self._device = (1, 0) if device == "cpu" else (2, int(device.removeprefix("cuda:")))

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._device

    def __dlpack__(self, **options: Any) -> Any:
        """Whoever writes it waits for that, so no stream has to."""
        capsule = self._carrier.__dlpack__()
        tensor = _Tensor.from_address(_pointer_in(capsule, b"dltensor"))
        tensor.device_type, tensor.device_id = self._device
        if self._is_bfloat:
            tensor.code = 4
        return capsule
