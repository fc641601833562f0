"""The C API of maskforge_c.h, for ctypes."""

import contextlib
import ctypes
import operator
import os
import weakref
from collections.abc import Iterator, Sequence
from ctypes import POINTER, c_char_p, c_double, c_int32, c_int64, c_size_t, c_uint64, c_void_p
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from ._errors import Error, InputError, MissError
from ._install import library_path

Path = str | os.PathLike[str]

# The names of the C API's constants, in their order.
DTYPES = ("", "f16", "bf16", "f32", "f64")
QUANTIZATIONS = ("none", "fp8", "int8", "int4")
MISS_POLICIES = ("heuristic", "tune", "fail")
ORIGINS = ("tuned", "recompiled", "borrowed", "heuristic", "unmeasured")
FP8_GROUP = 128  # the activations that share a scale
ALIGNMENT = 256  # of workspaces and packed weights

INPUT_ERROR = 2
_ERRORS = {INPUT_ERROR: InputError, 3: MissError, 4: MemoryError}


def _fields(kind: Any, names: str) -> list[tuple[str, Any]]:
    return [(name, kind) for name in names.split()]


class Shape(ctypes.Structure):
    _fields_ = _fields(c_int64, "rows cols")


class _Sized(ctypes.Structure):
    _fields_ = _fields(c_size_t, "struct_size")

    def __init__(self, **fields: Any) -> None:
        super().__init__(struct_size=ctypes.sizeof(self), **fields)


class MaskInfo(_Sized):
    _fields_ = [
        *_fields(Shape, "shape block grid"),
        ("blocks", c_int64),
        *_fields(c_void_p, "row_start columns"),
        ("hash", c_char_p),
        ("entries", c_int64),
    ]


class LoadOptions(_Sized):
    _fields_ = [("block", Shape), *_fields(c_int32, "grid transpose")]


class Volume(ctypes.Structure):
    _fields_ = _fields(c_int64, "frames height width")


class Pattern(_Sized):
    _fields_ = [
        ("name", c_char_p),
        *_fields(Shape, "shape block"),
        ("count", c_int64),
        ("share", c_double),
        ("seed", c_uint64),
        *_fields(c_int64, "globals random_blocks"),
        *_fields(Volume, "video tile window"),
    ]


class Values(_Sized):
    _fields_ = [("data", c_void_p), *_fields(c_int32, "dtype rank"), ("shape", c_int64 * 3)]

    def __init__(self, address: int = 0, dtype: str = "", shape: tuple[int, ...] = ()) -> None:
        super().__init__(data=address, dtype=DTYPES.index(dtype), rank=len(shape), shape=shape)


class QuantizedValues(_Sized):
    _fields_ = [
        *_fields(c_int32, "quantization group"),
        ("rank", c_int64),
        ("shape", c_int64 * 3),
        *_fields(c_void_p, "codes scales"),
        ("scale_count", c_size_t),
        ("zero_points", c_void_p),
    ]


class LibraryOptions(_Sized):
    _fields_ = [
        ("database", c_char_p),
        ("read_only_databases", POINTER(c_char_p)),
        ("read_only_database_count", c_size_t),
        ("device", c_char_p),
        ("on_miss", c_int64),
        ("miss_file", c_char_p),
    ]


class KernelInfo(_Sized):
    _fields_ = [
        *_fields(c_int64, "batch origin"),
        *_fields(c_char_p, "family layout"),
        ("time_us", c_double),
        ("miss", c_char_p),
    ]


class LinearOptions(_Sized):
    """The quantizer's."""

    _fields_ = [
        *_fields(c_void_p, "name batches batch_count"),
        *_fields(c_int32, "dtype bias sm_limit threads tf32 activation residual compact"),
        ("layouts", c_int64),
        *_fields(c_int32, "quantization group zero_points fp8_output"),
    ]


class LayerInfo(_Sized):
    _fields_ = _fields(c_size_t, "weights_bytes kernel_count")


_library: ctypes.CDLL | None = None


def function(name: str) -> Any:
    """Takes ctypes objects, bytes, None and 32-bit integers. A call releases the GIL."""
    global _library
    if _library is None:
        _library = ctypes.CDLL(str(library_path()))
    return getattr(_library, "maskforge_" + name)


def text_from(name: str) -> str:
    getter = function(name)
    getter.restype = c_char_p
    return str(getter().decode(errors="replace"))


def raise_status(status: int) -> NoReturn:
    raise _ERRORS.get(status, Error)(text_from("last_error"))


def call(name: str, *arguments: Any) -> None:
    if status := function(name)(*arguments):
        raise_status(status)


@contextlib.contextmanager
def unpinned() -> Iterator[None]:
    """A child that this thread starts gets all of the process's cores, even under OMP_PROC_BIND."""
    before = os.sched_getaffinity(0)
    call("thread_unpin")
    try:
        yield
    finally:
        os.sched_setaffinity(0, before)


def fill(name: str, result: Any, *arguments: Any) -> Any:
    """Calls a function whose last argument is its result."""
    call(name, *arguments, ctypes.byref(result))
    return result


def create(kind: str, name: str, *arguments: Any) -> c_void_p:
    """A handle that is destroyed with the object that is returned."""
    handle: c_void_p = fill(name, c_void_p(), *arguments)
    destroy = weakref.finalize(handle, function(f"{kind}_destroy"), c_void_p(handle.value))
    destroy.atexit = False  # other threads may still be using it
    return handle


def integer(name: str, value: Any, least: int = 0, most: int = 2**31 - 1) -> int:
    """ctypes would wrap a number that is too large."""
    try:
        number = operator.index(value)
    except TypeError:
        raise InputError(f"{name} is {value!r}, but must be a whole number") from None
    if not least <= number <= most:
        raise InputError(f"{name} is {number}, but must be from {least} to {most}")
    return number


def pair(name: str, value: int | Sequence[int]) -> tuple[int, int]:
    """Rows and columns, or one number for both."""
    sides = value if isinstance(value, Sequence) else (value, value)
    if len(sides) != 2:
        raise InputError(f"the {name} is {value!r}, but must be (rows, columns)")
    rows, cols = (integer(f"a side of the {name}", side, 1, 2**26) for side in sides)
    return rows, cols


def number_of(what: str, name: str, names: Sequence[str]) -> int:
    if name not in names:
        raise InputError(f"unknown {what} {name!r}; use one of {', '.join(names)}")
    return names.index(name)


def path_bytes(path: Path) -> bytes:
    encoded = os.fsencode(path)
    if b"\0" in encoded:
        raise InputError(f"the path {path!r} holds a null character")
    return encoded


def load_options(block: int | Sequence[int] | None, grid: bool, transpose: bool) -> Any:
    sides = (0, 0) if block is None else pair("block", block)
    return ctypes.byref(LoadOptions(block=sides, grid=grid, transpose=transpose))


def view(owner: Any, address: int | None, dtype: Any, count: int) -> NDArray[Any]:
    """Of memory that never changes, and lives as long as its owner."""
    memory: Any = (ctypes.c_char * (count * np.dtype(dtype).itemsize)).from_address(address or 0)
    memory.owner = owner
    return np.frombuffer(memoryview(memory).toreadonly() if count else b"", dtype)
