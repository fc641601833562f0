"""A block-sparse matrix that multiplies the arrays of any framework."""

import math
import os
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from . import _native, _settings, _tuning
from ._dlpack import View
from ._entries import entries_of, is_sparse
from ._errors import InputError
from ._frameworks import LONG_NAMES, Framework, adopt, short_name, to_host, view_in_place
from ._layers import KernelInfo, PackedLayer, Request
from ._mask import Mask, Sides

Activation = Literal["none", "relu", "gelu", "gelu_tanh", "silu"]

# NumPy has no bfloat16, so such values are held as float32.
_HOST_TYPES = {**LONG_NAMES, "bf16": "float32"}


class Matrix:
    """A mask with its values, which never change. `maskforge.matrix` makes one.

    A product runs on its operand's device, and returns an array of the operand's kind. The first
    one for a device and a type requests the kernels, and packs the values there.
    """

    ndim = 2
    # These make `array @ matrix` come here.
    __array_ufunc__ = None
    __array_priority__ = 1000

    def __init__(self, mask: Mask, values: NDArray[Any], dtype: str) -> None:
        if values.shape != (mask.blocks, *mask.block):
            raise InputError(
                f"the values have the shape {values.shape}, but the mask takes {mask.shape} or "
                f"{(mask.blocks, *mask.block)}"
            )
        self._mask = mask
        self._values = np.ascontiguousarray(values, _HOST_TYPES[dtype])
        self._values.flags.writeable = False
        self._dtype = dtype
        self._layers: dict[tuple[str, str, bool, str, bool], PackedLayer] = {}
        self._replaced: list[PackedLayer] = []  # work in a stream or a graph may still use them
        self._transposed: Matrix | None = None

    @property
    def mask(self) -> Mask:
        return self._mask

    @property
    def values(self) -> NDArray[Any]:
        """The BSR values [blocks, block rows, block columns]."""
        return self._values

    @property
    def shape(self) -> tuple[int, int]:
        return self._mask.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        """That of `values`, which is float32 for a bfloat16 matrix."""
        return self._values.dtype

    @property
    def T(self) -> "Matrix":
        """The transposed matrix, which has values and kernels of its own."""
        if self._transposed is None:
            mask = self._mask
            rows, cols = np.divmod(mask._places(), mask.grid[1])
            places = cols * mask.grid[0] + rows
            flipped = Mask._of_places(mask.shape[::-1], mask.block[::-1], places)
            values = self._values[np.argsort(places)].swapaxes(1, 2)
            self._transposed = Matrix(flipped, values, self._dtype)
            self._transposed._transposed = self
        return self._transposed

    @property
    def kernels(self) -> list[KernelInfo]:
        """Those that its products have requested so far."""
        return [kernel for layer in self._layers.values() for kernel in layer.kernels]

    def toarray(self) -> NDArray[Any]:
        mask = self._mask
        (rows, cols), (height, width) = mask.grid, mask.block
        dense = np.zeros((rows, height, cols, width), self.dtype)
        row, col = np.divmod(mask._places(), cols)
        dense[row, :, col, :] = self._values
        return dense.reshape(rows * height, cols * width)[: mask.shape[0], : mask.shape[1]]

    def linear(
        self,
        x: Any,
        bias: Any = None,
        *,
        activation: Activation = "none",
        residual: Any = None,
        out: Any = None,
    ) -> Any:
        """Computes `activation(x @ self.T + bias) + residual` in x's type, for x of any rank.

        Operands are read in place where their rows are packed and evenly spaced. `out` must be so,
        and may be the residual.
        """
        x, framework = adopt(x)
        rows, cols = self.shape
        if len(x.shape) == 0 or x.shape[-1] != cols:
            raise InputError(f"x has the shape {tuple(x.shape)}, but the matrix has {cols} columns")
        dtype = short_name(framework.type_name(x))
        if dtype is None:
            raise InputError(f"x is {x.dtype}; use one of {', '.join(LONG_NAMES.values())}")
        stream = framework.stream(x)
        source = _readable(x, stream)
        shape = (*source.shape[:-1], rows)
        offset = None if bias is None else _readable(bias, stream)
        addend = None if residual is None else _readable(residual, stream)
        if out is None:
            out = framework.empty(x, shape, LONG_NAMES[dtype])
        target = _writable(out, stream)
        _check_like("bias", offset, source, (rows,))
        _check_like("residual", addend, source, shape)
        _check_like("out", target, source, shape)

        layer = self._layer(source.device, dtype, bias is not None, activation, addend is not None)
        workspace = _workspace(framework, x, layer.workspace_bytes, stream)
        operands = _native.LINEAR_OPERANDS.pack(
            _native.LINEAR_OPERANDS.size,
            stream or 0,
            -(-workspace.address // _native.ALIGNMENT) * _native.ALIGNMENT if workspace else 0,
            layer.workspace_bytes,
            math.prod(shape[:-1]),
            *_address_and_stride(source),
            layer.weights,
            offset.address if offset else 0,
            *_address_and_stride(target),
            *_address_and_stride(addend),
            False,
        )
        _native.call("linear_run", layer.handle, operands)
        if stream is None and source.device != "cpu":
            _native.call("library_synchronize", _settings.library(source.device))
        return out

    def __matmul__(self, x: Any) -> Any:
        x, framework = self._promoted(x)
        if len(x.shape) == 0 or x.shape[-min(len(x.shape), 2)] != self.shape[1]:
            raise InputError(f"cannot multiply the shapes {self.shape} and {tuple(x.shape)}")
        if len(x.shape) == 1:
            return self.linear(x)
        return framework.swap_last_axes(self.linear(framework.swap_last_axes(x)))

    def __rmatmul__(self, x: Any) -> Any:
        return self.T.linear(self._promoted(x)[0])

    # SciPy's names. Its solvers take any object with a shape and these.
    dot = matvec = __matmul__

    def rmatvec(self, x: Any) -> Any:
        return self.T @ x

    def tune(
        self,
        batches: Sequence[int],
        *,
        device: str = "",
        dtype: Literal["f16", "bf16", "f32", "f64"] | None = None,
        bias: bool = False,
        activation: Activation = "none",
        residual: bool = False,
        effort: _tuning.Effort = "normal",
        budget: float | None = None,
        progress: bool = True,
    ) -> list[_tuning.TuneResult]:
        """Finds the fastest kernels, stores them in the database, and uses them from now on.

        Args:
            batches: The rows of x in `linear(x)`, or its columns in `self @ x`.
            device: "cpu", "cuda" or "cuda:N". By default the first GPU, else the CPU.
            dtype: That of the operands; by default the matrix's.
            bias, activation, residual: What `linear` will be given.
            effort: How far to search.
            budget: Cuts the searches short, to end in about so many seconds.
            progress: Draws a bar on standard error.
        """
        device, kind = _settings.full_name(device), dtype or self._dtype
        request = Request(self._mask, device, kind, bias, _settings.checked_batches(batches))
        job = _tuning.Job(request, {"activation": activation, "residual": residual})
        results = _tuning.tune([job], effort, budget, progress)
        key = (device, kind, bias, activation, residual)
        if key in self._layers:
            self._replaced.append(self._layers.pop(key))
        self._layer(*key)
        return results

    def __reduce__(self) -> tuple[Any, ...]:
        return Matrix, (self._mask, self._values, self._dtype)

    def __repr__(self) -> str:
        return f"Matrix({self._mask}, dtype={LONG_NAMES[self._dtype]})"

    def _promoted(self, x: Any) -> tuple[Any, Framework]:
        """x in the type of the product, by NumPy's rules."""
        x, framework = adopt(x)
        name = framework.type_name(x)
        if short_name(name) == self._dtype:
            return x, framework
        own = np.float32 if name == "bfloat16" else name
        common = np.promote_types(self.dtype, own).name
        if short_name(common) is None:
            raise InputError(f"x is {name}, but products are real and at most float64")
        return x if common == name else framework.convert(x, common), framework

    def _layer(
        self, device: str, dtype: str, bias: bool, activation: str, residual: bool
    ) -> PackedLayer:
        key = (device, dtype, bias, activation, residual)
        if key in self._layers:
            return self._layers[key]
        layer = PackedLayer(Request(self._mask, device, dtype, bias), activation, residual)
        layer.pack(self._values.ctypes.data, short_name(self.dtype.name) or "")
        return self._layers.setdefault(key, layer)


def _readable(operand: Any, stream: int | None) -> View:
    array, framework = adopt(operand)
    view = framework.view(array, stream)
    if view.shape and view.row_stride() is None:
        view = framework.view(framework.packed(array), stream)
    return view


def _writable(out: Any, stream: int | None) -> View:
    view = view_in_place(out, stream)
    if view.read_only or not view.shape or view.row_stride() is None:
        raise InputError("out must be writable, with rows that are packed and evenly spaced")
    return view


def _check_like(name: str, view: View | None, x: View, shape: tuple[int, ...]) -> None:
    if view and (view.shape, view.dtype, view.device) != (shape, x.dtype, x.device):
        raise InputError(
            f"{name} is {view.shape} of {view.dtype or 'another type'} on {view.device}, but must "
            f"be {shape} of {x.dtype} on {x.device}"
        )


def _address_and_stride(view: View | None) -> tuple[int, int]:
    if view is None:
        return 0, 0
    stride = view.row_stride()
    if stride is None:
        raise InputError("the array's framework cannot give it in row-major order")
    return view.address, stride or _native.BROADCAST


def _workspace(framework: Framework, like: Any, size: int, stream: int | None) -> View | None:
    if size == 0:
        return None
    return framework.view(framework.empty(like, (size + _native.ALIGNMENT,), "uint8"), stream)


def _from_file(file: _native.Path, block: Sides | None) -> Matrix:
    options = _native.load_options(block, grid=False, transpose=False)
    handle = _native.create("matrix", "matrix_load", _native.path_bytes(file), options, 0)
    mask = Mask._create("matrix_copy_mask", handle)
    values = _native.fill("matrix_get_values", _native.Values(), handle)
    dtype = _native.DTYPES[values.dtype]
    kind = np.dtype(np.uint16 if dtype == "bf16" else _HOST_TYPES[dtype])
    shape = tuple(values.shape)
    host = np.frombuffer(_native.copy_of(values.data, math.prod(shape) * kind.itemsize), kind)
    if dtype == "bf16":
        host = (host.astype(np.uint32) << 16).view(np.float32)
    return Matrix(mask, host.reshape(shape), dtype)


def _real_type(values: NDArray[Any], dtype: str | None) -> str:
    if values.dtype.kind == "c":
        raise InputError("the values are complex, which serve as a mask but not as a matrix")
    return dtype or "f64"


def matrix(source: Any, block: Sides | None = None, *, mask: Mask | None = None) -> Matrix:
    """Makes a block-sparse matrix, so that `matrix(A) @ x` works as `A @ x` does in SciPy.

    Args:
        source: An array of any framework; a sparse matrix of SciPy or PyTorch; a weight file, or
            a checkpoint's tensor as "FILE:NAME"; or with `mask`, its BSR values. Integers become
            float64.
        block: By default a BSR source's own, else it is detected.
        mask: The blocks to keep. By default, all that hold an entry.
    """
    if mask is not None and block is not None and _native.pair("block", block) != mask.block:
        raise InputError(f"the block is {block}, but the mask has blocks of {mask.block}")
    if isinstance(source, str | os.PathLike):
        loaded = _from_file(source, block)
        return loaded if mask is None else matrix(loaded.toarray(), mask=mask)
    if mask is not None and not is_sparse(source) and len(adopt(source)[0].shape) == 3:
        blocks, kind = to_host(source)
        return Matrix(mask, blocks.copy(), _real_type(blocks, kind))

    entries = entries_of(source)
    dtype = _real_type(entries.values, entries.dtype)
    mask = mask or Mask._of_entries(entries, block)
    if entries.shape != mask.shape:
        raise InputError(f"the matrix is {entries.shape}, but the mask is {mask.shape}")
    index = mask._find(entries.places(mask.block))
    kept = index >= 0
    values = np.zeros((mask.blocks, *mask.block), _HOST_TYPES[dtype])
    where = index[kept], entries.rows[kept] % mask.block[0], entries.cols[kept] % mask.block[1]
    np.add.at(values, where, entries.values[kept])
    return Matrix(mask, values, dtype)
