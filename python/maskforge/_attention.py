"""The runtime's attention layer, a pass at a time. A launch is one foreign call."""

import ctypes
import struct
from collections.abc import Sequence
from ctypes import POINTER, c_char_p, c_int32, c_int64, c_size_t, c_void_p
from typing import Any, NamedTuple

from . import _native, _settings
from ._layers import Request
from ._mask import Mask

PASSES = {"forward": 1, "backward": 2, "decode": 4}
SOURCES = ("baked", "live", "device")

# maskforge_attention_operands, and its start: up to the sizes, and up to the page table.
SIZES = struct.Struct("10q")
OPERANDS = struct.Struct("29qd7q")
GRADIENT_OPERANDS = struct.Struct("29qd27q")


class _Options(_native._Sized):
    _fields_ = [
        ("name", c_char_p),
        ("batches", POINTER(c_int64)),
        ("batch_count", c_size_t),
        *_native._fields(c_int32, "dtype sm_limit threads heads key_heads head_size"),
        *_native._fields(c_int32, "causal align_last"),
        *_native._fields(c_int64, "window sinks"),
        *_native._fields(c_int32, "source passes queries page_size"),
    ]


class _Info(_native._Sized):
    _fields_ = [("kernel_count", c_size_t)]


class Form(NamedTuple):
    """What decides a kernel, beside the masks, the device and the type."""

    heads: int
    key_heads: int
    head_size: int
    causal: bool
    window: int
    sinks: int
    align_last: bool
    queries: int
    page_size: int


def _handles(masks: Sequence[Mask]) -> tuple[Any, c_size_t]:
    return (c_void_p * len(masks))(*(mask._handle for mask in masks)), c_size_t(len(masks))


class AttentionPass:
    """`request.mask` is the first of `masks`."""

    def __init__(
        self, request: Request, masks: Sequence[Mask], source: str, name: str, form: Form
    ) -> None:
        self.settings = _settings.current
        self._number = PASSES[name]
        options = _Options(
            dtype=_native.DTYPES.index(request.dtype),
            source=SOURCES.index(source),
            passes=self._number,
            **self.settings.layer_options(request.device, request.dtype),
            **form._asdict(),
        )
        library = _settings.library(request.device)
        self.handle = _native.create(
            "attention", "attention_create", library, *_handles(masks), ctypes.byref(options)
        )
        count = _native.fill("attention_get_info", _Info(), self.handle, self._number).kernel_count
        self.kernels = request.kernels(
            name, count, "attention_get_kernel", self.handle, self._number
        )
        self.launch = _native.function(f"attention_{name}")
        self._last: tuple[tuple[int, ...], int] = ((), 0)

    def workspace_bytes(self, sizes: tuple[int, ...]) -> int:
        """`sizes` are the operands' fields from `sequences` to `key_tokens`."""
        last = self._last
        if last[0] != sizes:
            operands = SIZES.pack(SIZES.size, 0, 0, 0, *sizes)
            needed = _native.fill(
                "attention_get_workspace_bytes", c_size_t(), self.handle, self._number, operands
            )
            last = self._last = sizes, needed.value
        return last[1]

    def set_masks(self, masks: Sequence[Mask]) -> None:
        _native.call("attention_set_masks", self.handle, *_handles(masks))
