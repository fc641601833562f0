"""A pass of a layer as a custom call of XLA. runtime/xla/handler.cpp is the other half."""

import base64
import ctypes
import functools
import hashlib
import json
import threading
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from .. import _native, _settings
from .._errors import InputError
from .._frameworks import SHORT_NAMES
from .._layers import Layer, Request
from .._mask import Mask

TARGET = "maskforge"
_CPU = -1  # among the ordinals of GPUs
_LARGEST_POINT = 2**20

# They are kept for good, since nothing tells when the last program that uses one has gone.
_layers: dict[tuple[str, int, _settings.Settings], Layer] = {}
_lock = threading.Lock()


def _device_name(ordinal: int) -> str:
    return "cpu" if ordinal == _CPU else f"cuda:{ordinal}"


def _encoded(mask: Mask) -> list[Any]:
    indices = np.concatenate([np.diff(mask.row_start), mask.columns]).astype("<i4")
    return [mask.shape, mask.block, base64.b64encode(zlib.compress(indices.tobytes())).decode()]


def _decoded(shape: list[int], block: list[int], text: str) -> Mask:
    indices = np.frombuffer(zlib.decompress(base64.b64decode(text)), "<i4")
    counts, columns = np.split(indices, [-(-shape[0] // block[0])])
    return Mask.from_indices(shape, block, np.append(0, counts.cumsum()), columns)


def _provide(request: str, ordinal: int) -> tuple[str, Layer]:
    """Gives the handler the request's layer on a device, under the key that is returned."""
    key = hashlib.sha256(request.encode()).hexdigest()
    with _lock:
        if (place := (key, ordinal, _settings.current)) not in _layers:
            fields = json.loads(request)
            masks, settings = [_decoded(*each) for each in fields["masks"]], fields["settings"]
            own = Request(masks, _device_name(ordinal), settings["dtype"], *settings["passes"])
            own.settings = settings
            layer = _layers[place] = Layer(own, fields["operands"], fields["sizes"])
            _native.call("xla_provide", key.encode(), ordinal, layer.binding)
        return key, _layers[place]


@ctypes.CFUNCTYPE(
    None, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t
)
def _load(request: int, size: int, ordinal: int, message: int, capacity: int) -> None:
    """The handler calls it once for a layer that lowering has not made for that device."""
    try:
        _provide(ctypes.string_at(request, size).decode(), ordinal)
    except Exception as error:
        text = str(error).encode(errors="replace")[:capacity]
        ctypes.memmove(message, text, len(text))


def register() -> None:
    _native.function("xla_set_loader")(_load)
    cpu, cuda = (jax.ffi.pycapsule(_native.function(f"xla_handle_{on}")) for on in ("cpu", "cuda"))
    jax.ffi.register_ffi_target(TARGET, cpu, platform="cpu")
    jax.ffi.register_ffi_target(TARGET, {"initialize": cuda, "execute": cuda}, platform="CUDA")


def _with_tuning_point(request: Request, batch: int) -> Request:
    """Shapes are static, so the layer needs only the kernel that the runtime would pick."""
    points: Any = request.settings.get("batches")
    if not points and _settings.current.on_miss != "tune":  # else the first batch would serve all
        points = request.tuned_batches()
    points = points or [min(1 << (batch - 1).bit_length(), _LARGEST_POINT)]
    request.settings["batches"] = [min((p for p in points if p >= batch), default=max(points))]
    return request


def call(
    platform: str,
    masks: Sequence[Mask],
    settings: Mapping[str, Any],
    sizes: Mapping[str, int],
    scalars: Mapping[str, int],
    inputs: Mapping[str, Any],
    outputs: Mapping[str, Any],
) -> list[Any]:
    """Requests the kernels, and traces their launch. Operands have the runtime's names.

    Args:
        sizes: The scalars that decide the workspace. The first is the batch.
        outputs: Their shapes and types.
    """
    if not all(isinstance(size, int) for size in sizes.values()):
        raise InputError("kernels and workspaces need fixed shapes; export without symbolic ones")
    ordinal = _CPU if platform == "cpu" else jax.local_devices(backend="cuda")[0].local_hardware_id
    dtype = SHORT_NAMES[next(iter(inputs.values())).dtype.name]
    own = Request(masks, _device_name(ordinal), dtype, **settings)
    fields = {
        "settings": _with_tuning_point(own, next(iter(sizes.values()))).settings,
        "masks": [*map(functools.cache(_encoded), masks)],
        "sizes": " ".join(sizes),
        "operands": " ".join([*sizes, *scalars, *inputs, *outputs]),
    }
    request = json.dumps(fields)
    key, layer = _provide(request, ordinal)
    needed = layer.workspace_for(*sizes.values())
    workspace = jax.ShapeDtypeStruct((needed and needed + _native.ALIGNMENT,), np.uint8)
    words = np.array([*sizes.values(), *scalars.values()], np.int64)
    launch = jax.ffi.ffi_call(TARGET, [*outputs.values(), workspace])
    return [*launch(*inputs.values(), key=key, request=request, scalars=words)[:-1]]
