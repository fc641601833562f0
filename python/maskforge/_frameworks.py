"""What DLPack leaves out: making arrays of the caller's kind, and knowing their stream.

No framework is imported here. One whose array is given has been imported already.
"""

import contextlib
import importlib
import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ._dlpack import Buffer, View, device_name, view_of
from ._errors import InputError

LONG_NAMES = {"f16": "float16", "bf16": "bfloat16", "f32": "float32", "f64": "float64"}
SHORT_NAMES = {long: short for short, long in LONG_NAMES.items()}
_DEFAULT_STREAM = 1  # DLPack's number for CUDA's legacy default stream


def _exported(array: Any, stream: int | None, **newer: Any) -> View:
    """`newer` are options that producers older than DLPack 1.0 do not know."""
    on_gpu = device_name(*array.__dlpack_device__()) != "cpu"
    options = {"stream": stream or _DEFAULT_STREAM} if on_gpu else {}
    for extra in (newer, {}):
        with contextlib.suppress(TypeError):
            return view_of(array.__dlpack__(max_version=(1, 0), **options, **extra))
    return view_of(array.__dlpack__(**options))


class Framework:
    """One that follows the array API standard, and hides its streams."""

    def __init__(self, module: Any) -> None:
        self.module = module

    def tracing_front(self, array: Any) -> Any:
        """If the framework must see what is done with the array, our module that lets it."""
        return None

    def stream(self, like: Any) -> int | None:
        """The stream that orders its work on a GPU. Without one, a product is waited for."""
        return None

    def view(self, array: Any, stream: int | None) -> View:
        """Work on the stream, or on the default one, comes after the work that makes the array."""
        return _exported(array, stream)

    def writable_view(self, array: Any, stream: int | None) -> View:
        """Of the array's own memory, which is about to be written."""
        try:
            return _exported(array, stream, copy=False)
        except BufferError as error:
            raise InputError(f"out cannot be written in place: {error}") from error

    def empty(self, like: Any, shape: tuple[int, ...], dtype: str) -> Any:
        """Memory for `writable_view`, on the device of `like`."""
        return self.module.empty(shape, dtype=getattr(self.module, dtype), device=like.device)

    def filled(self, like: Any, written: Any) -> Any:
        """The array that has the values of what `empty` gave."""
        return written

    def convert(self, array: Any, dtype: str) -> Any:
        return self.module.astype(array, getattr(self.module, dtype))

    def packed(self, array: Any) -> Any:
        return self.module.reshape(self.module.reshape(array, (-1,), copy=True), array.shape)

    def swap_last_axes(self, array: Any) -> Any:
        return self.module.matrix_transpose(array)

    def to_host(self, array: Any) -> NDArray[Any]:
        return np.asarray(array)

    def type_name(self, array: Any) -> str:
        """As NumPy names it."""
        return str(getattr(array.dtype, "name", array.dtype)).rpartition(".")[2]


class _NumPy(Framework):
    def view(self, array: Any, stream: int | None) -> View:
        """NumPy's own DLPack refuses bfloat16, and before 2.1 also read-only arrays."""
        strides = tuple(stride // array.itemsize for stride in array.strides)
        if not (array.flags.aligned and array.dtype.isnative):
            strides = (-1,) * array.ndim  # nothing reads it in place
        dtype = SHORT_NAMES.get(array.dtype.name)
        read_only = not array.flags.writeable
        return View(array.ctypes.data, array.shape, strides, dtype, "cpu", read_only, array)

    writable_view = view

    def empty(self, like: Any, shape: tuple[int, ...], dtype: str) -> Any:
        return np.empty(shape, dtype)

    def convert(self, array: Any, dtype: str) -> Any:
        return array.astype(dtype, order="C")

    def packed(self, array: Any) -> Any:
        return self.convert(array, array.dtype.name)

    def swap_last_axes(self, array: Any) -> Any:
        return array.swapaxes(-1, -2)


class _CuPy(_NumPy):
    view, writable_view = Framework.view, Framework.writable_view

    def stream(self, like: Any) -> int | None:
        with like.device:
            return int(self.module.cuda.get_current_stream().ptr)

    def empty(self, like: Any, shape: tuple[int, ...], dtype: str) -> Any:
        with like.device:
            return self.module.empty(shape, dtype)

    def convert(self, array: Any, dtype: str) -> Any:
        with array.device:
            return super().convert(array, dtype)

    def to_host(self, array: Any) -> NDArray[Any]:
        return np.asarray(array.get())


class _Torch(Framework):
    def stream(self, like: Any) -> int | None:
        return self.module.cuda.current_stream(like.device).cuda_stream if like.is_cuda else None

    def view(self, array: Any, stream: int | None) -> View:
        if array.requires_grad and self.module.is_grad_enabled():
            raise InputError("the tensor requires a gradient; detach it, or use maskforge.torch")
        if self.module.autograd.forward_ad.unpack_dual(array).tangent is not None:
            raise InputError("the tensor has a forward-mode tangent, which would be lost")
        # DLPack gives the memory of a negated view, without its sign.
        array = array.detach().resolve_neg()
        if stream == self.stream(array):
            return view_of(self.module.utils.dlpack.to_dlpack(array))
        return super().view(array, stream)

    def writable_view(self, array: Any, stream: int | None) -> View:
        if array.is_neg():
            raise InputError("out is a negated view, which cannot be written in place")
        view = self.view(array, stream)
        # Autograd then refuses a backward pass that saved the old values.
        if not array.is_inference():
            self.module.autograd.graph.increment_version(array)
        return view

    def convert(self, array: Any, dtype: str) -> Any:
        return array.to(getattr(self.module, dtype))

    def packed(self, array: Any) -> Any:
        return array.clone(memory_format=self.module.contiguous_format)

    def swap_last_axes(self, array: Any) -> Any:
        return array.mT

    def to_host(self, array: Any) -> NDArray[Any]:
        array = array.detach().cpu().resolve_conj().resolve_neg()
        numpy_lacks_it = self.type_name(array).startswith(("bfloat", "float8"))
        return np.asarray(array.float() if numpy_lacks_it else array)


class _Immutable(Framework):
    """Results are written into memory of our own, and then copied into the framework's pool.

    That pool has reserved most of a GPU, so results that last would soon fill the rest.
    """

    def empty(self, like: Any, shape: tuple[int, ...], dtype: str) -> Any:
        return Buffer(self.view(like, None).device, shape, dtype)

    def writable_view(self, array: Buffer, stream: int | None) -> View:
        return view_of(array.__dlpack__())


class _Jax(_Immutable):
    def __init__(self, module: Any) -> None:
        super().__init__(module.numpy)
        self._jax = module

    def tracing_front(self, array: Any) -> Any:
        if isinstance(array, self._jax.core.Tracer) or len(array.devices()) > 1:
            return importlib.import_module(".jax", __package__)
        return None

    def filled(self, like: Any, written: Buffer) -> Any:
        [device] = like.devices()
        with self._jax.ensure_compile_time_eval():  # `like` may be a constant of a traced function
            borrowed = self.module.from_dlpack(written, device=device)
            return borrowed.copy().block_until_ready()

    def view(self, array: Any, stream: int | None) -> View:
        return super().view(self._concrete(array), stream)

    def to_host(self, array: Any) -> NDArray[Any]:
        return np.asarray(self._concrete(array))

    def _concrete(self, array: Any) -> Any:
        if isinstance(array, self._jax.core.Tracer):
            raise InputError(
                "the array is traced, and has no values yet; use maskforge.jax.linear(x, values, "
                "mask), with a mask that is made outside of the traced function"
            )
        return array


class _TensorFlow(_Immutable):
    def tracing_front(self, array: Any) -> Any:
        # No public function tells of the tapes and forward accumulators that watch a tensor.
        watchers = sys.modules["tensorflow.python.ops.gradients_util"].PossibleTapeGradientTypes
        tf = self.module
        if tf.executing_eagerly() and not watchers([tf.convert_to_tensor(array)]):
            return None
        return importlib.import_module(".tensorflow", __package__)

    def view(self, array: Any, stream: int | None) -> View:
        capsule = self.module.experimental.dlpack.to_dlpack(self.module.convert_to_tensor(array))
        view = view_of(capsule)
        if view.device != "cpu":
            self.module.test.experimental.sync_devices()
        return view

    def filled(self, like: Any, written: Buffer) -> Any:
        borrowed = self.module.experimental.dlpack.from_dlpack(written.__dlpack__())
        with self.module.device(like.device):
            copied = self.module.raw_ops.Snapshot(input=borrowed)
        self.view(copied, None)  # waits for the copy
        return copied

    def convert(self, array: Any, dtype: str) -> Any:
        return self.module.cast(array, dtype)

    def swap_last_axes(self, array: Any) -> Any:
        return self.module.linalg.matrix_transpose(array)


_KNOWN = (
    ("numpy", "ndarray", _NumPy),
    ("torch", "Tensor", _Torch),
    ("cupy", "ndarray", _CuPy),
    ("jax", "Array", _Jax),
    ("tensorflow", "Tensor", _TensorFlow),
    ("tensorflow", "Variable", _TensorFlow),
)


def _is_instance(array: Any, module: str, kind: str) -> bool:
    return isinstance(array, getattr(sys.modules.get(module), kind, ()))


def _known_framework(array: Any) -> Framework | None:
    for name, kind, framework in _KNOWN:
        if _is_instance(array, name, kind):
            return framework(sys.modules[name])
    return None


def tracing_front(*arrays: Any) -> Any:
    """maskforge.jax or maskforge.tensorflow, if that framework traces one of them; else None."""
    for array in arrays:
        framework = None if array is None else _known_framework(array)
        if framework and (front := framework.tracing_front(array)):
            return front
    return None


def framework_of_out(out: Any) -> Framework:
    """Of an array that the caller gives to be written."""
    framework = _known_framework(out)
    if isinstance(framework, _Immutable):
        raise InputError("JAX and TensorFlow share arrays' memory, so leave out `out`")
    if framework is None and not hasattr(out, "__dlpack__"):
        raise InputError(f"got {type(out).__name__}, but it must be an array")
    return framework or Framework(None)


def adopt(array: Any) -> tuple[Any, Framework]:
    """The array with its framework. What has none becomes NumPy's, without a copy if it can."""
    if _is_instance(array, "numpy.ma", "MaskedArray") and np.ma.is_masked(array):
        raise InputError("the array has masked entries, whose values would count; use `.filled(0)`")
    if framework := _known_framework(array):
        return np.asarray(array) if framework.module is np else array, framework
    if not hasattr(array, "__dlpack__"):
        converted = np.asarray(array)
        if converted.dtype.kind not in "biufc":
            raise InputError(f"expected an array of numbers, but got {type(array).__name__}")
        return converted, _NumPy(np)
    if hasattr(array, "__array_namespace__"):
        return array, Framework(array.__array_namespace__())
    if device_name(*array.__dlpack_device__()) == "cpu":
        return np.from_dlpack(array), _NumPy(np)
    for name in ("torch", "cupy"):
        if module := sys.modules.get(name):
            return adopt(module.from_dlpack(array))
    raise InputError(f"{type(array).__name__} cannot make GPU arrays; import PyTorch or CuPy first")


def to_host(source: Any) -> tuple[NDArray[Any], str | None]:
    """An array's values, with bfloat16 widened, and its type if that is one of the four."""
    array, framework = adopt(source)
    dtype = SHORT_NAMES.get(framework.type_name(array))
    host = framework.to_host(array)
    if host.dtype.kind == "V" and np.can_cast(host.dtype, np.float32):  # the types of ml_dtypes
        host = host.astype(np.float32)
    if host.dtype.kind not in "biufc":
        raise InputError(f"expected an array of numbers, but got one of {host.dtype}")
    return host, dtype


def sliceable(source: Any) -> Any:
    """An array whose slices are views, so that `to_host` can take it a part at a time."""
    array, framework = adopt(source)
    return array if isinstance(framework, _NumPy | _Torch) else framework.to_host(array)
