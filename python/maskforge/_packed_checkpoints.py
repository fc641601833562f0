"""The packed integer weights of GPTQ and AWQ checkpoints."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from . import _native
from ._errors import InputError
from ._frameworks import to_host

# The field of a word that holds each of eight neighbouring outputs.
_AWQ_FIELDS = (0, 4, 1, 5, 2, 6, 3, 7)


@dataclasses.dataclass(frozen=True)
class Unpacked:
    """A weight is (code - zero point) * scale. Rows are outputs."""

    bits: int
    group: int
    codes: NDArray[np.uint8]
    scales: NDArray[Any]
    zero_points: NDArray[np.uint8]
    dtype: Literal["f16", "bf16", "f32"]

    def steps(self) -> NDArray[np.uint8]:
        """Each code less its zero point, modulo 256: zero where the weight is."""
        return self.codes - self.zero_points[:, np.arange(self.codes.shape[1]) // self.group]


def _format_of(config: Mapping[str, Any]) -> str:
    method = str(config.get("quant_method")).lower()
    if method == "gptq":
        name = config.get("checkpoint_format") or config.get("format") or "gptq"
        name = "marlin" if config.get("is_marlin_format") else name
    elif method == "awq":
        name = config.get("version") or config.get("format") or "gemm"
    else:
        raise InputError(
            f"the config's quant_method is {config.get('quant_method')!r}, but must be gptq or "
            "awq; give the quantization_config of the model's config.json"
        )
    name = str(name).lower()
    if name not in (("gptq", "gptq_v2") if method == "gptq" else ("gemm",)):
        raise InputError(
            f"the checkpoint's format is {name!r}; only gptq, gptq_v2 and AWQ's gemm are read"
        )
    return name


def _fields(words: NDArray[Any], bits: int, order: Sequence[int]) -> NDArray[np.uint8]:
    """Spreads each word over neighbouring columns."""
    fields = np.empty((*words.shape, len(order)), np.uint8)
    for place, field in enumerate(order):
        fields[..., place] = (words >> (bits * field)) & (2**bits - 1)
    return fields.reshape(len(words), -1)


def unpacked(tensors: Mapping[str, Any], layer: str, config: Mapping[str, Any]) -> Unpacked:
    prefix = layer.removesuffix(".") + "." if layer else ""

    def tensor(part: str) -> tuple[NDArray[Any], str | None]:
        if prefix + part not in tensors:
            raise InputError(f"the checkpoint has no tensor {prefix + part!r}")
        return to_host(tensors[prefix + part])

    name, bits = _format_of(config), config.get("bits")
    if bits != 4 and (bits != 8 or name == "gemm"):
        raise InputError(f"the config's bits are {bits!r}, but must be 4, or for GPTQ 4 or 8")
    (qweight, _), (qzeros, _), (scales, dtype) = map(tensor, ("qweight", "qzeros", "scales"))
    if any(each.ndim != 2 or each.dtype.name != "int32" for each in (qweight, qzeros)):
        raise InputError("qweight and qzeros must be matrices of int32, as they are stored")

    bits = int(bits)
    order = _AWQ_FIELDS if name == "gemm" else range(32 // bits)
    codes = _fields(qweight, bits, order).T if name == "gemm" else _fields(qweight.T, bits, order)
    zero_points = _fields(qzeros, bits, order).T
    if name == "gptq":  # it stores them less one, and 0 as the largest code
        zero_points = (zero_points + 1) & (2**bits - 1)

    rows, cols = codes.shape
    group = _native.integer("the config's group_size", config.get("group_size"), -1)
    group = group if group > 0 else -(-cols // 8) * 8
    wanted = rows, -(-cols // group)
    if scales.T.shape != wanted or zero_points.shape != wanted:
        raise InputError(
            f"qweight {qweight.shape}, qzeros {qzeros.shape} and scales {scales.shape} do not fit "
            f"the config's {bits} bits and groups of {group}"
        )
    if prefix + "g_idx" in tensors:
        reordered = not np.array_equal(tensor("g_idx")[0], np.arange(cols) // group)
    else:
        reordered = bool(config.get("desc_act")) and not config.get("static_groups")
    if reordered and wanted[1] > 1:
        raise InputError(
            "the layer's groups are not runs of columns (act-order); quantize it with "
            "desc_act=False or static_groups=True"
        )
    kind: Any = dtype if dtype in ("f16", "bf16") else "f32"
    return Unpacked(bits, group, codes, scales.T, zero_points, kind)
