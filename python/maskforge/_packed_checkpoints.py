"""The weights of GPTQ, AWQ, compressed-tensors and block-scaled FP8 checkpoints."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from . import _native
from ._errors import InputError
from ._frameworks import adopt, to_host

# The field of a word that holds each of eight neighbouring outputs.
_AWQ_FIELDS = (0, 4, 1, 5, 2, 6, 3, 7)


_METHODS = ("gptq", "awq", "compressed-tensors", "fp8")
# The tensors that stand for a layer's weight, in one format or another.
PARTS = (
    *("qweight", "qzeros", "scales", "g_idx", "weight", "weight_scale_inv"),
    *("weight_packed", "weight_scale", "weight_zero_point", "weight_shape", "weight_g_idx"),
)
_ACT_ORDER = (
    "the layer's groups are not runs of columns (act-order); quantize it with desc_act=False, "
    'static_groups=True or actorder="weight"'
)


@dataclasses.dataclass(frozen=True)
class Unpacked:
    """A weight is (code - zero point) * scale. Rows are outputs.

    Attributes:
        tile: The rows and columns that share a scale.
    """

    quantization: Literal["fp8", "int8", "int4"]
    tile: tuple[int, int]
    codes: NDArray[np.uint8]
    scales: NDArray[Any]
    zero_points: NDArray[np.uint8] | None
    dtype: Literal["f16", "bf16", "f32"]

    def steps(self) -> NDArray[Any]:
        """Zero where the weight is."""
        if self.quantization == "fp8":
            return self.codes & 127
        if self.zero_points is None:
            return self.codes ^ (8 if self.quantization == "int4" else 128)
        return self.codes - self.zero_points[:, np.arange(self.codes.shape[1]) // self.tile[1]]

    def scales_for(self, block: tuple[int, int]) -> NDArray[Any]:
        """Of FP8: one for each block of the grid."""
        starts = []
        for length, side, shared in zip(self.codes.shape, block, self.tile, strict=True):
            if shared % side and shared < length:
                raise InputError(
                    f"blocks of {block} would lie across FP8 scales, each for {self.tile}"
                )
            starts.append(np.arange(0, length, side) // shared)
        scales: NDArray[Any] = self.scales[np.ix_(*starts)]
        return scales


class _Tensors:
    """Those of one layer."""

    def __init__(self, tensors: Mapping[str, Any], layer: str) -> None:
        self._all, self._prefix = tensors, layer.removesuffix(".") + "." if layer else ""

    def __contains__(self, part: str) -> bool:
        return self._prefix + part in self._all

    def stored(self, part: str) -> Any:
        if part not in self:
            raise InputError(f"the checkpoint has no tensor {self._prefix + part!r}")
        return self._all[self._prefix + part]

    def __getitem__(self, part: str) -> NDArray[Any]:
        return to_host(self.stored(part))[0]

    def words(self, part: str) -> NDArray[Any]:
        if (words := self[part]).ndim != 2 or words.dtype.name != "int32":
            raise InputError(f"{part} must be one of the matrices of int32, as they are stored")
        return words

    def scales(self, part: str) -> tuple[NDArray[Any], Any]:
        """With the layer's type."""
        scales, dtype = to_host(self.stored(part))
        if scales.dtype.kind != "f":
            raise InputError(f"{part} is {scales.dtype}, and not floating-point")
        return scales, dtype if dtype in ("f16", "bf16") else "f32"


def _method_of(config: Mapping[str, Any]) -> str:
    if (method := str(config.get("quant_method")).lower()) not in _METHODS:
        raise InputError(
            f"the config's quant_method is {config.get('quant_method')!r}, but must be one of "
            f"{', '.join(_METHODS)}; give the quantization_config of the model's config.json"
        )
    return method


def _format_of(config: Mapping[str, Any]) -> str:
    if (method := _method_of(config)) == "gptq":
        name = config.get("checkpoint_format") or config.get("format") or "gptq"
        name = "marlin" if config.get("is_marlin_format") else name
    else:
        name = config.get("version") or config.get("format") or "gemm"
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


def _group(size: Any, cols: int) -> int:
    group = _native.integer("the config's group_size", size, -1)
    return group if group > 0 else -(-cols // 8) * 8


def _gptq_or_awq(tensors: _Tensors, config: Mapping[str, Any]) -> Unpacked:
    name, bits = _format_of(config), config.get("bits")
    if bits != 4 and (bits != 8 or name == "gemm"):
        raise InputError(f"the config's bits are {bits!r}, but must be 4, or for GPTQ 4 or 8")
    qweight, qzeros = tensors.words("qweight"), tensors.words("qzeros")
    scales, dtype = tensors.scales("scales")

    bits = int(bits)
    order = _AWQ_FIELDS if name == "gemm" else range(32 // bits)
    codes = _fields(qweight, bits, order).T if name == "gemm" else _fields(qweight.T, bits, order)
    zero_points = _fields(qzeros, bits, order).T
    if name == "gptq":  # it stores them less one, and 0 as the largest code
        zero_points = (zero_points + 1) & (2**bits - 1)

    rows, cols = codes.shape
    group = _group(config.get("group_size"), cols)
    wanted = rows, -(-cols // group)
    if scales.T.shape != wanted or zero_points.shape != wanted:
        raise InputError(
            f"qweight {qweight.shape}, qzeros {qzeros.shape} and scales {scales.shape} do not fit "
            f"the config's {bits} bits and groups of {group}"
        )
    if "g_idx" in tensors:
        reordered = not np.array_equal(tensors["g_idx"], np.arange(cols) // group)
    else:
        reordered = bool(config.get("desc_act")) and not config.get("static_groups")
    if reordered and wanted[1] > 1:
        raise InputError(_ACT_ORDER)
    return Unpacked(
        "int4" if bits == 4 else "int8", (1, group), codes, scales.T, zero_points, dtype
    )


def _fp8(tensors: _Tensors, scale: str, tile: Sequence[int] | None) -> Unpacked:
    """Without a tile, there is one scale."""
    weight, framework = adopt(tensors.stored("weight"))
    if (kind := framework.type_name(weight)) != "float8_e4m3fn" or len(weight.shape) != 2:
        raise InputError(f"the weight is {tuple(weight.shape)} of {kind}, and no matrix of e4m3")
    codes = to_host(weight.view(framework.module.uint8))[0]
    height, width = _native.pair("the config's block", tile or codes.shape)
    scales, dtype = tensors.scales(scale)
    scales = scales.reshape(1, 1) if scales.size == 1 else scales
    if scales.shape != (-(-len(codes) // height), -(-codes.shape[1] // width)):
        raise InputError(
            f"the weight {codes.shape} and its scales {scales.shape} do not fit the config's "
            f"blocks of {(height, width)}"
        )
    return Unpacked(
        "fp8", (height, width), codes, scales, None, "bf16" if dtype == "f32" else dtype
    )


def _scheme_of(config: Mapping[str, Any]) -> tuple[str, Mapping[str, Any]]:
    """Of compressed-tensors: the format, and how the weights are quantized."""
    for key in ("kv_cache_scheme", "transform_config"):
        if config.get(key):
            raise InputError(f"the config has a {key}, which is not read")
    if (sparse := (config.get("sparsity_config") or {}).get("format", "dense")) != "dense":
        raise InputError(f"the checkpoint's format is {sparse!r}, which is not read")
    schemes = [*(config.get("config_groups") or {}).values()]
    if len(schemes) != 1 or not isinstance(schemes[0], Mapping) or not schemes[0].get("weights"):
        raise InputError("the config's config_groups must be one group, with `weights`")
    scheme, weights = schemes[0], schemes[0]["weights"]
    inputs = scheme.get("input_activations")
    is_dynamic_fp8 = inputs and inputs.get("dynamic") is True and inputs.get("type") == "float"
    if scheme.get("output_activations") or (
        inputs and not (is_dynamic_fp8 and weights.get("type") == "float")
    ):
        raise InputError(
            "of quantized activations, only dynamic FP8 ones with FP8 weights are read"
        )
    return scheme.get("format") or config.get("format", ""), weights


def _compressed_tensors(tensors: _Tensors, config: Mapping[str, Any]) -> Unpacked:
    name, weights = _scheme_of(config)
    kind = weights.get("type"), weights.get("num_bits")
    strategy, is_symmetric = weights.get("strategy"), weights.get("symmetric", True)
    if name in ("float-quantized", "naive-quantized") and kind == ("float", 8) and is_symmetric:
        if strategy not in ("block", "tensor"):
            raise InputError(f"FP8 scales are read for each block or tensor, not each {strategy}")
        return _fp8(tensors, "weight_scale", weights.get("block_structure"))
    if name != "pack-quantized" or kind not in (("int", 4), ("int", 8)):
        raise InputError(
            f"the checkpoint's format is {name!r} with {kind[0]}{kind[1]}; only pack-quantized "
            "int4 and int8, and float-quantized FP8, are read"
        )
    if strategy not in ("group", "channel"):
        raise InputError(
            f"integers' scales are read for each group or channel, not each {strategy}"
        )
    bits, (rows, cols) = kind[1], _native.pair("weight_shape", tensors["weight_shape"].tolist())
    group = _group(weights.get("group_size") if strategy == "group" else -1, cols)
    # Its signed codes and zero points are stored plus half their range, which is how ours are.
    codes = _fields(tensors.words("weight_packed"), bits, range(32 // bits))[:, :cols]
    zero_points = None
    if not is_symmetric:
        zero_points = _fields(tensors.words("weight_zero_point").T, bits, range(32 // bits)).T[
            :rows
        ]
    scales, dtype = tensors.scales("weight_scale")
    if codes.shape != (rows, cols) or scales.shape != (rows, -(-cols // group)):
        raise InputError(
            f"weight_packed and weight_scale {scales.shape} do not fit the shape {(rows, cols)} "
            f"and the config's {bits} bits and groups of {group}"
        )
    if "weight_g_idx" in tensors and not np.array_equal(
        tensors["weight_g_idx"], np.arange(cols) // group
    ):
        raise InputError(_ACT_ORDER)
    return Unpacked("int4" if bits == 4 else "int8", (1, group), codes, scales, zero_points, dtype)


def unpacked(tensors: Mapping[str, Any], layer: str, config: Mapping[str, Any]) -> Unpacked:
    own, method = _Tensors(tensors, layer), _method_of(config)
    if method == "compressed-tensors":
        return _compressed_tensors(own, config)
    if method != "fp8":
        return _gptq_or_awq(own, config)
    if (scheme := config.get("activation_scheme", "dynamic")) != "dynamic":
        raise InputError(f"the config's activation_scheme is {scheme!r}; only dynamic is read")
    # Despite its name, the codes are multiplied by it.
    scale = "weight_scale" if "weight_scale" in own else "weight_scale_inv"
    return _fp8(own, scale, config.get("weight_block_size"))


def layer_names(tensors: Mapping[str, Any], config: Mapping[str, Any]) -> list[str]:
    """Of the layers that are quantized."""
    _method_of(config)
    ends = (name.rpartition(".") for name in tensors)
    return [path for path, _, own in ends if own in ("qweight", "weight_scale", "weight_scale_inv")]
