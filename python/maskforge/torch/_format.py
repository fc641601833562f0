"""The tensors that all kinds of layer have in a state dict. docs/models.md describes them."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from .. import _native
from .._errors import InputError
from .._mask import Mask
from .._quantized import QuantizedMatrix
from ._parts import ACTIVATIONS, Gate
from ._tracking._holder import Arrays, read
from ._tracking._slots import Slots

INDEX_SUFFIXES = ("_shape", "_row_start", "_columns")
CODE_SUFFIXES = ("_codes", "_scales", "_zero_points")
# What goes with a layer's values, by the end of its name.
COMPANIONS = (*INDEX_SUFFIXES, "_format", *CODE_SUFFIXES, "_gates", "_window")
INDEX_NAMES = tuple(f"weight{suffix}" for suffix in INDEX_SUFFIXES)
FORMAT = "weight_format"


class Format(NamedTuple):
    """What a layer is, if it is more than one plain matrix."""

    block_rows: int
    block_cols: int
    rows: int  # of one matrix
    experts: int = 0
    gated: bool = False
    quantization: str = "none"
    group: int = 0
    activation: str = "none"
    fp8_output: bool = False

    @staticmethod
    def of(mask: Mask, gate: Gate | None = None, experts: int = 0) -> "Format":
        if gate is None:
            return Format(*mask.block, mask.shape[0], experts)
        return Format(*mask.block, gate.rows, experts, True, activation=gate.activation)

    @staticmethod
    def decode(array: NDArray[Any]) -> "Format":
        if array.shape != (len(Format._fields),) or array.dtype.kind not in "iu":
            raise InputError(f"the format must be {len(Format._fields)} whole numbers")
        height, width, rows, experts, gated, kind, group, activation, fp8_output = array.tolist()
        kinds, activations = _native.QUANTIZATIONS, [*ACTIVATIONS]
        if not (0 <= kind < len(kinds) and 0 <= activation < len(activations) and rows > 0):
            raise InputError(f"the format {array.tolist()} is unknown; a later release may read it")
        return Format(
            height, width, rows, experts, bool(gated),
            kinds[kind], group, activations[activation], bool(fp8_output),
        )  # fmt: skip

    @property
    def matrices(self) -> int:
        return max(self.experts, 1) * (2 if self.gated else 1)

    def array(self) -> NDArray[np.int64]:
        numbers = self._asdict() | {
            "quantization": _native.QUANTIZATIONS.index(self.quantization),
            "activation": [*ACTIVATIONS].index(self.activation),
        }
        return np.array([*numbers.values()], np.int64)

    def of_codes(self) -> "Format":
        """That of a quantized gated layer's `both`, whose codes are one matrix. Others stay."""
        if not self.gated or self.experts or self.quantization == "none":
            return self
        rows = 2 * -(-self.rows // self.block_rows) * self.block_rows
        return self._replace(rows=rows, gated=False, activation="none")

    def check_same_values(self, saved: Tensor, name: str) -> None:
        """A layer keeps its own epilogue."""
        other = Format.decode(*read([saved])).of_codes()
        if other._replace(activation=self.activation, fp8_output=self.fp8_output) != self:
            what = "mask" if other[:5] != self[:5] else "quantization or group"
            raise InputError(f"{name}: the values were saved with another {what}")


def mask_of(arrays: Arrays) -> Mask:
    """From the three indices and the format."""
    return Slots.decode(arrays[:3], Format.decode(arrays[3])[:2]).mask


def _packed(codes: Tensor, quantization: str) -> Tensor:
    if quantization != "int4":
        return codes
    if codes.numel() and codes.max() > 15:
        raise InputError("the codes of int4 must be from 0 to 15")
    pairs = torch.nn.functional.pad(codes, (0, codes.shape[-1] % 2))
    return pairs[..., ::2] | pairs[..., 1::2] << 4


def unpacked(codes: Tensor, format: Format) -> Tensor:
    """With a byte for each. INT4 has two in a byte, the first in its low half."""
    if format.quantization != "int4":
        return codes
    return torch.stack([codes & 15, codes >> 4], -1).flatten(-2)[..., : format.block_cols]


def arrays_of(values: QuantizedMatrix) -> dict[str, NDArray[Any]]:
    """The buffers that follow the format."""
    codes = _packed(torch.tensor(values.codes, device="cpu"), values.quantization).numpy()
    pairs = zip(CODE_SUFFIXES, (codes, values.scales, values.zero_points), strict=True)
    return {f"weight{suffix}": array for suffix, array in pairs if array is not None}


def matrix_of(arrays: Arrays, dtype: Any) -> QuantizedMatrix:
    """From all of a quantized layer's buffers but `weight`."""
    format, (codes, *others) = Format.decode(arrays[3]), arrays[4:]
    if codes.ndim != 3 or codes.dtype != np.uint8:
        raise InputError(f"the codes are {codes.shape} of {codes.dtype}, and no blocks of bytes")
    kind: Any = format.quantization
    whole = unpacked(torch.from_numpy(codes), format).numpy()
    return QuantizedMatrix(mask_of(arrays), kind, whole, *others, group=format.group, dtype=dtype)


def upgrade(state: Mapping[str, Tensor], prefix: str, own: Format) -> dict[str, Tensor | None]:
    """The entries for a layer that release 0.1 saved, and None for each that they replace."""
    names = (
        "mask_shape",
        "mask_row_start",
        "mask_columns",
        "format",
        "codes",
        "scales",
        "zero_points",
    )
    old = {name: state[prefix + name] for name in names if prefix + name in state}
    new = {f"weight_{name.removeprefix('mask_')}": tensor for name, tensor in old.items()}
    if "format" in old:
        kind, group, _ = old["format"].tolist()
        own = own._replace(quantization=_native.QUANTIZATIONS[kind], group=group)
    if "codes" in old:
        new["weight_codes"] = _packed(old["codes"], own.quantization)
    if "mask_shape" in old:
        new["weight_shape"], (height, width) = old["mask_shape"][:2], old["mask_shape"][2:].tolist()
        own = own._replace(block_rows=height, block_cols=width)
    if old:
        new[FORMAT] = torch.from_numpy(own.array())
    return {prefix + name: tensor for name, tensor in (dict.fromkeys(old) | new).items()}
