"""A block-sparse matrix that multiplies the arrays of any framework."""

import math
import os
from typing import Any

import numpy as np
from numpy.typing import NDArray

from . import _native
from ._entries import entries_of, is_sparse
from ._errors import InputError
from ._frameworks import LONG_NAMES, Framework, adopt, short_name, to_host
from ._layers import PackedLayer
from ._mask import Mask, Sides
from ._multiplier import Multiplier

# NumPy has no bfloat16, so such values are held as float32.
_HOST_TYPES = {**LONG_NAMES, "bf16": "float32"}


class Matrix(Multiplier):
    """A mask with its values, which never change. Only `maskforge.matrix` makes one.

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
        super().__init__([mask], dtype)
        self._mask = mask
        self._values = np.ascontiguousarray(values, _HOST_TYPES[dtype])
        self._values.flags.writeable = False
        self._transposed: Matrix | None = None

    @property
    def mask(self) -> Mask:
        return self._mask

    @property
    def values(self) -> NDArray[Any]:
        """The BSR values [blocks, block rows, block columns]."""
        return self._values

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

    def toarray(self) -> NDArray[Any]:
        mask = self._mask
        (rows, cols), (height, width) = mask.grid, mask.block
        dense = np.zeros((rows, height, cols, width), self.dtype)
        row, col = np.divmod(mask._places(), cols)
        dense[row, :, col, :] = self._values
        return dense.reshape(rows * height, cols * width)[: mask.shape[0], : mask.shape[1]]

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

    def _pack(self, layer: PackedLayer) -> None:
        layer.pack([self._values.ctypes.data], short_name(self.dtype.name) or "")


class GatedMatrix(Multiplier):
    """Two matrices whose `linear(x, activation=f)` is `f(x @ gate.T) * (x @ up.T)`, in one kernel.

    They have one shape and block, and each its own mask. There is no bias or residual.
    """

    def __init__(self, gate: Matrix, up: Matrix) -> None:
        if not isinstance(gate, Matrix) or not isinstance(up, Matrix):
            raise InputError("gate and up must be matrices; make them with maskforge.matrix")
        if (gate.shape, gate.mask.block, gate._dtype) != (up.shape, up.mask.block, up._dtype):
            raise InputError(f"the gate is {gate}, but up is {up}; they must be alike")
        super().__init__([gate.mask, up.mask], gate._dtype)
        self._parts = gate, up

    def __reduce__(self) -> tuple[Any, ...]:
        return GatedMatrix, self._parts

    def _pack(self, layer: PackedLayer) -> None:
        addresses = [part.values.ctypes.data for part in self._parts]
        layer.pack(addresses, short_name(self._parts[0].dtype.name) or "")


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
