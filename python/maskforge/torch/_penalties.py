"""Terms of a loss that drive whole blocks to zero."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from .._errors import InputError
from . import _blocks
from ._layer import distinct_layers


def _total(terms: Iterable[Tensor], lacking: str) -> Tensor:
    sums = [term.sum(dtype=torch.promote_types(term.dtype, torch.float32)) for term in terms]
    if not sums:
        raise InputError(f"the model has no {lacking}")
    return sum((each.to(sums[0].device) for each in sums[1:]), sums[0])


def group_lasso(model: nn.Module) -> Tensor:
    """The sum of the Frobenius norms of all stored blocks. Add a multiple of it to the loss."""
    # Spare blocks are zero, and so is their gradient. Taking them along keeps every shape fixed.
    norms = (_blocks.norms(layer.weight) for layer in distinct_layers(model))
    return _total(norms, "block-sparse layer; call sparsify")


def add_gates(model: nn.Module) -> None:
    """Gives each block a trained factor that starts at 1: the layers' `weight_gates`.

    Frozen layers get none. Make the optimiser afterwards.
    """
    for layer in distinct_layers(model):
        if layer.weight_gates is None and not layer.frozen:
            gates = nn.Parameter(layer._open_gates())
            for tied in layer._sparsity.layers:
                tied.weight_gates = gates


def gate_penalty(model: nn.Module) -> Tensor:
    """The sum of the gates' magnitudes. Add a multiple of it to the loss."""
    gates = (layer.weight_gates for layer in distinct_layers(model))
    return _total((each.abs() for each in gates if each is not None), "gates; call add_gates")
