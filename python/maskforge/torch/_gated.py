"""The first half of a SwiGLU or GeGLU block."""

from typing import Any

import torch
from torch import Tensor, nn

from .._mask import Mask
from .._multiplier import Activation
from . import _ops
from ._layer import BlockSparseLinear
from ._models._tunable import Record, Tunable
from ._parts import Gate, stacked
from ._sparsity import Sparsity
from ._tracking._graphs import is_traced


def _fused(x: Tensor, weight: Tensor | None, stored: _ops.Stored, rows: int) -> Tensor:
    sparsity, values = _ops.resolve(weight, stored)
    return sparsity.forward(x, values, None, sparsity.gate)


_ops.define(
    "gated_linear(Tensor x, Tensor? weight, Tensor[] stored, int rows) -> Tensor",
    _fused,
    _ops.fake_product,
)


class GatedLinear(Tunable):
    """Computes `activation(x @ G.T) * (x @ U.T)`, where G and U each have their own mask.

    Once frozen, and where no gradient is needed, that is one kernel.

    Attributes:
        both: The BlockSparseLinear that holds G, filled up to whole blocks, above U.
    """

    def __init__(
        self,
        gate_mask: Mask,
        up_mask: Mask,
        activation: Activation = "silu",
        *,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        mask = stacked([gate_mask, up_mask])
        self.out_features, self.in_features = gate_mask.shape
        self._gate = Gate(self.out_features, activation)
        self._hold(BlockSparseLinear(mask, bias=False, device=device, dtype=dtype))

    @classmethod
    def from_dense(
        cls,
        gate: Tensor,
        up: Tensor,
        gate_mask: Mask,
        up_mask: Mask,
        activation: Activation = "silu",
    ) -> "GatedLinear":
        """Copies the masks' blocks of two weights [out_features, in_features]."""
        layer = cls(gate_mask, up_mask, activation, device="meta")
        padding = (0, 0, 0, layer.both.out_features // 2 - layer.out_features)
        dense = torch.cat([nn.functional.pad(each.detach(), padding) for each in (gate, up)])
        layer._hold(BlockSparseLinear.from_dense(dense, layer.both.mask))
        return layer

    def forward(self, input: Tensor) -> Tensor:
        both = self.both
        fuses = (
            isinstance(both, BlockSparseLinear) and both.frozen and both._sparsity.gate is not None
        )
        if not fuses or _ops.needs_gradient(input, both.weight):
            return self._gate.apply(both(input))
        x = _ops.in_product_type(input, both.weight)
        if not is_traced(x):
            sparsity: Sparsity = both._current()
            return sparsity.forward(x, both.weight, None, sparsity.gate or self._gate)
        weight, stored = _ops.traced_operands(both, x, both.weight)
        if len(stored) > 1:  # the buffers alone say nothing of the gate
            return self._gate.apply(both(input))
        y: Tensor = torch.ops.maskforge.gated_linear(x, weight, stored, self.out_features)
        return y

    def extra_repr(self) -> str:
        return f"out_features={self.out_features}, activation={self._gate.activation}"

    def _hold(self, both: BlockSparseLinear) -> None:
        both._sparsity.gate = self._gate
        self.both = both

    def _stand_in(self, record: Record, *inputs: Any, **more: Any) -> Tensor:
        """`both` records itself, and is tuned for the gate."""
        return self._gate.apply(self.both(*inputs, **more))
