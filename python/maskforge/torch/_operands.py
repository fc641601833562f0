"""Tensors as the operands of a launch, and the request for its kernels."""

import functools
import math
import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd import forward_ad

from .._errors import Error, InputError
from .._layers import Request
from .._mask import Mask
from .._native import ALIGNMENT
from ._tracking import _graphs, _writes

DTYPES = {torch.float16: "f16", torch.bfloat16: "bf16", torch.float32: "f32", torch.float64: "f64"}
VALUES_ALIGNMENT = 16
_guards: Any = torch._C._dynamo.guards

# What the three products on BSR values in place take.
PRODUCT_OPERANDS = {
    "forward": "batch x x_stride values bias y",
    "input_gradient": "batch dy dy_stride values dx",
    "weight_gradient": "batch x x_stride dy dy_stride dw accumulate",
}

Shape = tuple[int, ...]
Layout = tuple[int, Shape, Shape]  # the batch, and the output's shape and strides

# The public torch.cuda.current_stream takes several microseconds.
_current_stream: Callable[[int], int] = getattr(
    torch._C, "_cuda_getCurrentRawStream", lambda i: torch.cuda.current_stream(i).cuda_stream
)


def aligned_bytes(size: int, device: torch.device) -> Tensor:
    """Aligned as packed weights must be. PyTorch's allocator for CUDA does that by itself."""
    if device.type != "cpu" or size == 0:
        return torch.empty(size, dtype=torch.uint8, device=device)
    memory = np.empty(size + ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % ALIGNMENT
    return torch.from_numpy(memory[start : start + size])


def gradient_dtype(dtype: torch.dtype, wanted: torch.dtype) -> torch.dtype:
    """The nearest to `wanted` that a kernel for operands of `dtype` writes."""
    return dtype if wanted is dtype or dtype is torch.float64 else torch.float32


def _rows(tensor: Tensor, length: int) -> tuple[Tensor, int, int]:
    """The tensor or a copy that kernels can read, with its address and the stride of its rows."""
    address = tensor.data_ptr()
    # Tensors that are mapped from a safetensors file may start at any byte.
    if (not address & 7 or not address % tensor.itemsize) and not tensor.is_neg():
        if tensor.is_contiguous():
            return tensor, address, length
        tensor = tensor.reshape(-1, length)
        stride, step = tensor.stride()
        if step == 1 and stride >= length:
            return tensor, tensor.data_ptr(), stride
    tensor = tensor.clone(memory_format=torch.contiguous_format)
    return tensor, tensor.data_ptr(), length


class _HostWorkspace(threading.local):
    """A product on the CPU is over when its call returns, so each thread needs only one."""

    size = 0
    context: tuple[int, int, Tensor | None] = (0, 0, None)


_host_workspace = _HostWorkspace()


def _context(like: Tensor, workspace_bytes: int) -> tuple[int, int, Tensor | None]:
    """The current stream, and a workspace's address with the tensor that holds it."""
    if like.is_cuda:
        stream = _current_stream(like.get_device())
        if workspace_bytes == 0:
            return stream, 0, None
        memory = aligned_bytes(workspace_bytes, like.device)
        return stream, memory.data_ptr(), memory
    if workspace_bytes > _host_workspace.size:
        memory = aligned_bytes(workspace_bytes, like.device)
        _host_workspace.context = (0, memory.data_ptr(), memory)
        _host_workspace.size = workspace_bytes
    return _host_workspace.context


def _readable(weight: Tensor, dtype: torch.dtype) -> tuple[Tensor, int]:
    """The tensor or a copy that kernels can read, with its address."""
    if weight.dtype is dtype and weight.is_contiguous() and not weight.is_neg():
        address = _writes.address(weight)
        if not address % VALUES_ALIGNMENT:
            return weight, address
    copy = weight.to(dtype, memory_format=torch.contiguous_format, copy=True)
    return copy, copy.data_ptr()


@functools.lru_cache(256)
def product_layout(shape: torch.Size, taken: int, given: int) -> Layout | None:
    """None unless the last size is `taken`."""
    if shape[-1:] != (taken,):
        return None
    sizes = (*shape[:-1], given)
    strides = [math.prod(max(size, 1) for size in sizes[i + 1 :]) for i in range(len(sizes))]
    return math.prod(shape[:-1]), sizes, tuple(strides)


def matcher(*tensors: Tensor) -> Callable[..., bool]:
    """Tells in one call whether others have their types, devices, shapes, strides and signs."""
    guards = _guards.TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)
    return guards.check  # type: ignore[no-any-return]


def empty(shape: Shape, strides: Shape, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Allocates as compiled code does, which saves a microsecond on the dispatcher."""
    index = device.index
    if index is None:
        return _guards._empty_strided_cpu(shape, strides, dtype)
    if index == torch._C._cuda_getDevice():
        return _guards._empty_strided_cuda(shape, strides, dtype)  # type: ignore[no-any-return]
    return torch.empty_strided(shape, strides, dtype=dtype, device=device)


def request_for(
    masks: Sequence[Mask], device: torch.device, dtype: torch.dtype, **settings: Any
) -> Request:
    if device.type not in ("cpu", "cuda") or (device.type == "cuda" and not torch.version.cuda):
        raise InputError(f"the layer is on {device}, but maskforge runs on CPUs and NVIDIA's GPUs")
    if dtype not in DTYPES:
        raise InputError(f"the type is {dtype}; use one of {', '.join(map(str, DTYPES))}")
    if device.type == "cuda":
        if torch.cuda.is_current_stream_capturing():
            raise Error(
                "kernels cannot be requested during a graph capture; run the step once before"
            )
        _graphs.watch_graphs()
    return Request(masks, str(device), DTYPES[dtype], **settings)


def operands_for(request: Request, names: str) -> str:
    """Those of a convolution end with the size of its input."""
    return f"{names} height width" if request.settings.get("op") == "conv" else names


def _describe(tensor: Tensor) -> str:
    return f"{tuple(tensor.shape)} of {tensor.dtype} on {tensor.device}"


def refuse_tangents(*operands: Any) -> None:
    """Kernels see only the primal, so a tangent would be lost."""
    if forward_ad._current_level >= 0 and any(
        isinstance(each, Tensor) and forward_ad.unpack_dual(each).tangent is not None
        for each in operands
    ):
        raise Error("maskforge has no forward-mode derivatives; use backward() or autograd.grad")
