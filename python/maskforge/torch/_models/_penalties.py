"""Terms of a loss that drive whole blocks to zero."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from ..._errors import InputError
from .. import _blocks
from .._layer import BlockSparseLinear, distinct_layers
from .._tracking._slots import is_stored, places_of


def _total(terms: Iterable[Tensor], lacking: str) -> Tensor:
    sums = [term.sum(dtype=torch.promote_types(term.dtype, torch.float32)) for term in terms]
    if not sums:
        raise InputError(f"the model has no {lacking}")
    return sum((each.to(sums[0].device) for each in sums[1:]), sums[0])


def _stored(layer: BlockSparseLinear, terms: Tensor) -> Tensor:
    """Spare slots count as zero. Taking them along keeps every shape fixed."""
    if hasattr(terms, "device_mesh"):
        layer._check_whole("use penalties")
    return terms * is_stored(layer.weight_row_start, layer.weight_columns)


def _inside(layer: BlockSparseLinear) -> Tensor:
    """The weight, with zeros past a ragged edge."""
    weight, (height, width) = layer.weight, layer.weight.shape[-2:]
    if layer.out_features % height == 0 and layer.in_features % width == 0:
        return weight
    if hasattr(weight, "device_mesh"):
        layer._check_whole("use penalties")
    across = -(-layer.in_features // width)
    places = places_of(layer.weight_row_start, layer.weight_columns, across)[:, None, None]
    rows = places // across * height + torch.arange(height, device=places.device)[:, None]
    cols = places % across * width + torch.arange(width, device=places.device)
    return weight * ((rows < layer.out_features) & (cols < layer.in_features))


def group_lasso(model: nn.Module) -> Tensor:
    """The sum of the Frobenius norms of all stored blocks. Add a multiple of it to the loss."""
    norms = (_stored(layer, _blocks.norms(_inside(layer))) for layer in distinct_layers(model))
    return _total(norms, "block-sparse layer; call sparsify")


def add_gates(model: nn.Module) -> None:
    """Gives each block a trained factor that starts at 1: the layers' `weight_gates`.

    Frozen layers get none. Make the optimiser afterwards.
    """
    for layer in distinct_layers(model):
        if layer.weight_gates is None and not layer.frozen:
            layer._check_whole("add gates")
            gates = nn.Parameter(layer._open_gates())
            for tied in layer._sparsity.modules:
                tied.weight_gates = gates


def gate_penalty(model: nn.Module) -> Tensor:
    """The sum of the gates' magnitudes. Add a multiple of it to the loss."""
    gates = ((layer, layer.weight_gates) for layer in distinct_layers(model))
    terms = (_stored(layer, own.abs()) for layer, own in gates if own is not None)
    return _total(terms, "gates; call add_gates")
