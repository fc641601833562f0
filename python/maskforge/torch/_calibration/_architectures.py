"""Which channels of a model can be reordered by reordering its weights alone.

Parts are known by the names that transformers, timm and PyTorch give their layers. Nothing found
here is trusted until the permuted model has given the same outputs.
"""

import collections
import dataclasses
import itertools
import re
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .._saved import is_conv1d
from ._stand_ins import ExpertLayers

MLP, VALUES, KEYS = "MLPs' hidden channels", "values within heads", "queries and keys within heads"
RESIDUAL = "the residual stream"

# The layers that write the hidden channels, and then the one that reads them.
_MLPS = (
    ("gate_proj", "up_proj", "down_proj"),
    ("gate_up_proj", "down_proj"),
    ("up_proj", "down_proj"),
    ("w1", "w3", "w2"),
    ("wi_0", "wi_1", "wo"),
    ("wi", "wo"),
    ("c_fc", "c_proj"),
    ("fc1", "fc2"),
    ("fc_in", "fc_out"),
    ("lin1", "lin2"),
    ("linear1", "linear2"),
    ("dense_h_to_4h", "dense_4h_to_h"),
    ("intermediate.dense", "output.dense"),
)
# The query's, key's, value's and output's layers. A fused one holds the three one after another.
_ATTENTIONS = (
    ("q_proj", "k_proj", "v_proj", "o_proj"),
    ("q_proj", "k_proj", "v_proj", "out_proj"),
    ("q_proj", "k_proj", "v_proj", "dense"),
    ("q_lin", "k_lin", "v_lin", "out_lin"),
    ("q", "k", "v", "o"),
    ("self.query", "self.key", "self.value", "output.dense"),
    ("attention.query", "attention.key", "attention.value", "output.dense"),
    ("c_attn", "c_attn", "c_attn", "c_proj"),
    ("qkv_proj", "qkv_proj", "qkv_proj", "o_proj"),
    ("qkv", "qkv", "qkv", "proj"),
)
_HEAD_SIZES = ("head_dim", "attention_head_size", "key_value_proj_dim")
_ELEMENTWISE = (nn.ReLU, nn.LeakyReLU, nn.GELU, nn.SiLU, nn.ELU, nn.Tanh, nn.Sigmoid, nn.Dropout)
# Decoders whose every parameter meets the residual stream as `residual_axis` expects.
_RESIDUAL_TYPES = ("gpt2", "llama", "mistral", "qwen2", "qwen3", "gemma", "gemma2", "phi3")
_RESIDUAL_WRITERS = ("c_proj", "o_proj", "down_proj")


@dataclasses.dataclass(frozen=True, eq=False)
class Member:
    """One dimension of a tensor, along which an axis's channels lie, perhaps several times."""

    tensor: Tensor
    dim: int
    positions: Tensor  # [copies, channels]
    is_dual: bool = False  # a query's or an output's, which meets keys or values in a product


@dataclasses.dataclass(frozen=True, eq=False)
class Axis:
    kind: str
    segment: int  # channels stay within runs of this length, such as heads
    members: list[Member]

    @property
    def size(self) -> int:
        return self.members[0].positions.shape[1]


def is_linear(module: Any) -> bool:
    return isinstance(module, nn.Linear) or is_conv1d(type(module))


def weight_dim(layer: Any, side: int) -> int:
    """Where a layer's weight has its outputs (side 0) or its inputs (side 1)."""
    return 1 - side if is_conv1d(type(layer)) else side


def _width(layer: Any, side: int) -> int:
    return int(layer.weight.shape[weight_dim(layer, side)])


def _members(layer: Any, side: int, positions: Tensor, is_dual: bool = False) -> list[Member]:
    members = [Member(layer.weight, weight_dim(layer, side), positions, is_dual)]
    if side == 0 and layer.bias is not None:
        members.append(Member(layer.bias, 0, positions, is_dual))
    return members


def _layers(owner: nn.Module, table: Sequence[Sequence[str]]) -> list[Any]:
    """Those of the first row that the module has."""
    for names in table:
        try:
            layers = [owner.get_submodule(name) for name in names]
        except AttributeError:
            continue
        return layers if all(map(is_linear, layers)) else []
    return []


def _other_tensors(owner: nn.Module, sizes: Sequence[int]) -> list[str]:
    """The names of whatever else may be indexed by channel, such as a norm's weight."""
    return [
        f"{prefix}.{name}"
        for prefix, module in owner.named_modules()
        if not is_linear(module)
        for name, tensor in (*module.named_parameters("", False), *module.named_buffers("", False))
        if tensor.ndim and tensor.shape[-1] in sizes
    ]


def _mlp_axis(layers: Sequence[Any], is_interleaved: bool = False) -> Iterator[Axis]:
    *writers, reader = layers
    size = _width(reader, 1)
    if all(_width(each, 0) in (size, 2 * size) for each in writers):
        members = _members(reader, 1, torch.arange(size)[None])
        for each in writers:
            rows = torch.arange(_width(each, 0))
            positions = rows.view(size, -1).T if is_interleaved else rows.view(-1, size)
            members += _members(each, 0, positions)
        yield Axis(MLP, size, members)


def _head_size(owner: nn.Module) -> int | None:
    sizes = (
        getattr(each, name, None) for each in (owner, *owner.children()) for name in _HEAD_SIZES
    )
    return next((size for size in sizes if isinstance(size, int) and size > 0), None)


def _head_axes(owner: nn.Module, layers: Sequence[Any], is_rotary: bool) -> Iterator[Axis]:
    query, key, value, output = layers
    head, width = _head_size(owner), _width(output, 1)
    is_fused = query is value
    shared = (_width(value, 0) - width) // 2 if is_fused else _width(value, 0)
    if not head or shared <= 0 or shared % head or width % shared:
        return
    # Under grouped-query attention, each of a group's heads has the order of their key and value.
    grouped = torch.arange(width).view(shared // head, -1, head).transpose(0, 1).flatten(1)
    own = torch.arange(shared)[None]
    # BERT's attention also holds the norm of the residual stream.
    others = [
        name for name in _other_tensors(owner, (head, shared, width)) if "output." not in name
    ]
    if all(re.search(r"\b[qk]_(layer)?norm\b", name) for name in others):
        values = _members(value, 0, own + is_fused * (width + shared))
        yield Axis(VALUES, head, values + _members(output, 1, grouped, is_dual=True))
    fits = is_fused or (_width(query, 0), _width(key, 0)) == (width, shared)
    if fits and not others and not is_rotary:
        keys = _members(key, 0, own + is_fused * width)
        yield Axis(KEYS, head, keys + _members(query, 0, grouped, is_dual=True))


def _sequential_axes(owner: nn.Sequential) -> Iterator[Axis]:
    parts = [each for each in owner if type(each) not in _ELEMENTWISE]
    for pair in itertools.pairwise(parts):
        if all(map(is_linear, pair)) and _width(pair[0], 0) == _width(pair[1], 1):
            yield from _mlp_axis(pair)


def _expert_axes(owner: nn.Module) -> Iterator[Axis]:
    up, down = (owner._modules.get(name) for name in ("up", "down"))
    if isinstance(up, ExpertLayers) and isinstance(down, ExpertLayers):
        for pair in zip(up.children(), down.children(), strict=True):
            yield from _mlp_axis(pair, not vars(owner).get("is_concatenated", True))


def inner_axes(model: nn.Module) -> Iterator[Axis]:
    """Those that no caller of the model sees."""
    is_rotary = any(re.search("rotary|rope", name) for name, _ in model.named_modules())
    for owner in model.modules():
        if type(owner) is nn.Sequential:
            yield from _sequential_axes(owner)
        yield from _expert_axes(owner)
        mlp = _layers(owner, _MLPS)
        if mlp and not _other_tensors(owner, [_width(mlp[-1], 1)]):
            yield from _mlp_axis(mlp)
        if attention := _layers(owner, _ATTENTIONS):
            yield from _head_axes(owner, attention, is_rotary)


def axes_within(model: nn.Module, layers: Sequence[nn.Module]) -> list[Axis]:
    """The inner axes that touch only these layers, and share no channels with another."""

    def places(axis: Axis) -> list[tuple[int, int, int]]:
        return [(id(each.tensor), each.dim, int(each.positions[0, 0])) for each in axis.members]

    own = {id(tensor) for layer in layers for tensor in layer.parameters()}
    axes = list(inner_axes(model))
    claims = collections.Counter(place for axis in axes for place in places(axis))
    return [
        axis
        for axis in axes
        if all(place[0] in own and claims[place] == 1 for place in places(axis))
    ]


def residual_axis(model: nn.Module) -> Axis | None:
    config: Any = getattr(model, "config", None)
    if getattr(config, "model_type", None) not in _RESIDUAL_TYPES:
        return None
    if not hasattr(model, "base_model") or getattr(config, "add_cross_attention", False):
        return None
    positions = torch.arange(config.hidden_size)[None]
    members = []
    for name, module in model.named_modules():
        own = name.rpartition(".")[2]
        if is_linear(module):
            members += _members(module, int(own not in _RESIDUAL_WRITERS), positions)
        elif own not in ("q_norm", "k_norm"):
            members += [Member(each, each.ndim - 1, positions) for each in module.parameters(False)]
    if any(each.tensor.shape[each.dim] != config.hidden_size for each in members):
        return None
    distinct = {(id(each.tensor), each.dim): each for each in members}  # a tied head counts once
    return Axis(RESIDUAL, config.hidden_size, list(distinct.values()))
