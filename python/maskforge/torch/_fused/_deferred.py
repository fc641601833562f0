"""Norms that begin in the epilogue of the product that writes X, and end in that of the next."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from ._packed import PackedWeights
from ._product import FEW_TOKENS, Product
from ._weights import QuantizedWeights

_GROUP = 16  # values that share a statistic
_MOST_TOKENS = 32  # above, writing X twice takes as long as a pass for the norm
# Elsewhere no epilogue leaves the statistics, so that a kernel for the whole norm is as quick.
_DEFERRING = {("cuda", torch.bfloat16)}


class DeferredNorm(NamedTuple):
    """Its operands. The first product writes the last two, and the second reads them."""

    weight: Tensor
    weighted: Tensor
    statistics: Tensor


def pays(writer: Product, reader: Product, batch: int) -> bool:
    """A LayerNorm would need W times its weight, which any write to either would outdate."""
    own = writer.weights
    return (
        (own.device.type, own.dtype) in _DEFERRING
        and reader.norms_x
        and not isinstance(reader.norm, nn.LayerNorm)
        and batch <= _MOST_TOKENS
        and (batch > FEW_TOKENS or isinstance(reader.weights, QuantizedWeights))
        and not isinstance(own, PackedWeights)
        and own.masks[0].block[0] % _GROUP == writer.outputs % _GROUP == 0
    )


def deferred_norm(writer: Product, reader: Product, x: Tensor) -> DeferredNorm | None:
    """For the writer's output, which is like `x`."""
    if not (pays(writer, reader, len(x)) and writer.deferring.may_run and reader.deferring.may_run):
        return None
    statistics = x.new_empty((len(x), x.shape[1] // _GROUP), dtype=torch.float32)
    return DeferredNorm(reader.norm.weight, torch.empty_like(x), statistics)
