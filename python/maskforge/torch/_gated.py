"""The first half of a SwiGLU or GeGLU block."""

from typing import Any

import torch
from torch import Tensor, nn

from .._errors import InputError
from .._layers import HasKernels, Layer
from .._mask import Mask
from .._multiplier import Activation
from . import _ops
from ._layer import BlockSparseLinear
from ._linear._products import forward
from ._operands import refuse_tangents
from ._parts import Gate, stacked
from ._quantized import QuantizedLinear
from ._sparsity import Sparsity
from ._tracking._graphs import is_traced
from ._tracking._module import Record


class GatedLinear(HasKernels, nn.Module):
    """Computes `activation(x @ G.T) * (x @ U.T)`, where G and U each have their own mask.

    Once frozen or quantized, and where no gradient is needed, that is one kernel.

    Args:
        bias: Adds one to each of the two products.

    Attributes:
        both: The BlockSparseLinear that holds G, filled up to whole blocks, above U. `quantize`
            makes it a QuantizedLinear.
    """

    def __init__(
        self,
        gate_mask: Mask,
        up_mask: Mask,
        activation: Activation = "silu",
        *,
        bias: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        mask = stacked([gate_mask, up_mask])
        self.out_features, self.in_features = gate_mask.shape
        self._gate = Gate(self.out_features, activation)
        self._hold(BlockSparseLinear(mask, bias, device=device, dtype=dtype))

    @classmethod
    def from_dense(
        cls,
        gate: Tensor,
        up: Tensor,
        gate_mask: Mask,
        up_mask: Mask,
        activation: Activation = "silu",
        *,
        bias: tuple[Tensor, Tensor] | None = None,
    ) -> "GatedLinear":
        """Copies the masks' blocks of two weights [out_features, in_features], and their biases."""
        layer = cls(gate_mask, up_mask, activation, device="meta")
        rows = layer.out_features
        if bias is not None and [each.shape for each in bias] != [(rows,)] * 2:
            raise InputError(f"the bias must be a pair of tensors ({rows},): that of G, and of U")

        def joined(parts: tuple[Tensor, Tensor]) -> Tensor:
            padding = (0, 0) * (parts[0].dim() - 1) + (0, layer.both.out_features // 2 - rows)
            return torch.cat([nn.functional.pad(each.detach(), padding) for each in parts])

        both_biases = None if bias is None else joined(bias)
        layer._hold(BlockSparseLinear.from_dense(joined((gate, up)), layer.both.mask, both_biases))
        return layer

    def forward(self, input: Tensor) -> Tensor:
        both: Any = self.both
        if (
            isinstance(both, QuantizedLinear)
            and both._fused_gate
            and "forward" not in both.__dict__
        ):
            fused = both._gated(input, self._gate)
            return self._gate.apply(both(input)) if fused is None else fused
        fuses = (
            isinstance(both, BlockSparseLinear) and both.frozen and both._sparsity.gate is not None
        )
        if not fuses or _ops.needs_gradient(input, both.weight, both.bias):
            return self._gate.apply(both(input))
        x = _ops.in_product_type(input, both.weight)
        refuse_tangents(both.bias)
        bias = None if both.bias is None else both.bias.to(x.dtype)
        if not is_traced(x):
            sparsity: Sparsity = both._current()
            return forward(sparsity, x, both.weight, bias, sparsity.gate or self._gate)
        weight, stored = _ops.traced_operands(both, x, both.weight)
        if len(stored) > 1:  # the buffers alone say nothing of the gate
            return self._gate.apply(both(input))
        y: Tensor = torch.ops.maskforge.gated_linear(x, weight, bias, stored, self.out_features)
        return y

    def extra_repr(self) -> str:
        return f"out_features={self.out_features}, activation={self._gate.activation}"

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "both" and isinstance(value, QuantizedLinear) and not value.has_epilogue:
            value._fuse_gate(self._gate)
        super().__setattr__(name, value)

    def _requested(self) -> list[Layer]:
        return self.both._requested()

    def _hold(self, both: BlockSparseLinear) -> None:
        both._sparsity.gate = self._gate
        both._format()
        self.both = both

    def _stand_in(self, record: Record, *inputs: Any, **more: Any) -> Tensor:
        """`both` records itself, and is tuned for the gate."""
        return self._gate.apply(self.both(*inputs, **more))
