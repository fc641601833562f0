"""Swapping a model's dense layers for block-sparse ones, and back."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..._errors import InputError
from ..._mask import Mask
from .._composites._base import Composite
from .._composites._experts import DenseExperts, Experts
from .._convolution._layer import BlockSparseConv
from .._convolution._norms import unfold
from .._layer import BlockSparseLinear
from .._quantized import QuantizedLinear
from .._saved import is_conv1d
from .._tracking._module import HeldModule
from .._tracking._optimizers import note_replaced
from ._selection import select
from ._swaps import check_not_wrapped, finish_swaps, has_hooks, replace
from ._ties import Tie as Tie
from ._ties import all_ties, is_dense_layer, joined


def find_ties(
    model: nn.Module,
    include: str | Sequence[str],
    exclude: str | Sequence[str],
    *,
    is_pruned: bool,
    is_masked: bool,
    convolutions: bool = False,
) -> list[Tie]:
    """The model's dense weights. Each that is to stay dense has an obstacle."""
    check_not_wrapped(model)
    ties = all_ties(model, convolutions)
    select(model, ties, include, exclude, is_lossy=is_pruned, is_masked=is_masked)
    return ties


def convert(model: nn.Module, chosen: Mapping[Tie, Mask]) -> None:
    for tie, mask in chosen.items():
        tie.convert(model, mask)
    finish_swaps(model)


def swapped_layers(model: nn.Module) -> dict[str, Any]:
    """Those that stand for a dense layer, under all their names."""
    found: dict[str, Any] = {}
    for name, module in model.named_modules(remove_duplicate=False):
        if isinstance(module, Experts):
            parts = {joined(name, own): getattr(module, own) for own in module._sources}
            found |= {own: part for own, part in parts.items() if not is_dense_layer(part)}
        elif isinstance(module, BlockSparseLinear | QuantizedLinear):
            found[name] = module
    return found


def _parameter(values: Tensor | None) -> nn.Parameter | None:
    return values if values is None or isinstance(values, nn.Parameter) else nn.Parameter(values)


def _is_trained(layer: Any) -> bool:
    if isinstance(layer, BlockSparseLinear) and layer.frozen:
        return layer.weight.requires_grad or getattr(layer._sparsity.thaw, "is_trained", True)
    return all(each.requires_grad for key, each in layer.named_parameters() if key == "weight")


def _dense_layer(layer: Any, parent: Any, weights: dict[Any, nn.Parameter]) -> nn.Module:
    """`weights` has those made so far, by the layers' own, so that tied ones stay tied."""
    in_experts = isinstance(parent, Experts)
    transposed = parent.is_transposed if in_experts else is_conv1d(layer._dense_class)
    if (key := layer._parameters.get("weight", layer)) not in weights:
        values = layer.to_dense().mT.contiguous() if transposed else layer.to_dense()
        weights[key] = nn.Parameter(values, _is_trained(layer))
    if in_experts:
        gate = layer._gate and layer._gate.activation
        return DenseExperts(weights[key], _parameter(layer.bias), transposed, gate)
    sides = layer.out_features, layer.in_features
    with torch.device("meta"):
        if isinstance(layer, BlockSparseConv):
            dense = layer._empty_dense()
        else:
            dense = layer._dense_class(*sides[:: 1 if transposed else -1])
    dense.register_parameter("weight", weights[key])
    dense.register_parameter("bias", _parameter(layer.bias))
    return dense


@torch.no_grad()
def swap_back(model: nn.Module, layers: Mapping[str, Any]) -> None:
    """It also closes each module that is then left with dense layers alone."""
    for name, layer in layers.items():
        if isinstance(layer, HeldModule):
            layer._check_whole("densify it")
        if isinstance(layer, QuantizedLinear) and layer.has_epilogue:
            raise InputError(f"{name} has an activation or FP8 output, which would be lost")
        if has_hooks(layer):
            raise InputError(f"{name} has hooks, which would be lost; remove them first")
    weights: dict[Any, nn.Parameter] = {}
    made: dict[nn.Module, nn.Module] = {}
    for name, layer in layers.items():
        path, _, own = name.rpartition(".")
        parent = model.get_submodule(path)
        if layer not in made:
            made[layer] = _dense_layer(layer, parent, weights).train(layer.training)
            source = vars(parent).get("_sources", {}).get(own)
            if (weight := layer._parameters.get("weight")) is not None:
                successor = (parent, source.weight) if source else (made[layer], "weight")
                note_replaced(weight, name, *successor)
        replace(model, name, made[layer])
    for module in list(model.modules()):
        if isinstance(module, Composite):
            names = [*module._sources, *module._modules.keys() & {"out_proj"}]
            if all(is_dense_layer(getattr(module, name)) for name in names):
                module.close()


def densify(model: nn.Module) -> None:
    """Undoes `sparsify` and `quantize`: layers get their former classes, and keep their values."""
    if isinstance(model, BlockSparseLinear | QuantizedLinear):
        raise InputError("a layer cannot be swapped for itself; see its to_dense()")
    check_not_wrapped(model)
    swap_back(model, swapped_layers(model))
    unfold(model)
    finish_swaps(model)
