"""Experts with quantized weights."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .._experts import by_runs
from .._quantized import QuantizedLinear


class QuantizedExperts(nn.Module):
    """Stands in for a `GroupedLinear`, with a launch for each matrix of an expert that has rows.

    Args:
        matrices: In the order of a `GroupedLinear`'s masks.
        former: The experts whose gate and bias it takes.
    """

    bias: nn.Parameter | None

    def __init__(self, matrices: Sequence[QuantizedLinear], former: Any) -> None:
        super().__init__()
        self.matrices: Any = nn.ModuleList(matrices)
        self.experts, self._gate = former.experts, former._gate
        self.out_features, self.in_features = former.out_features, former.in_features
        self.register_parameter("bias", former.bias)

    def forward(self, input: Tensor, ends: Tensor) -> Tensor:
        count = 2 if self._gate else 1

        def product(expert: int, x: Tensor) -> Tensor:
            y = torch.cat([self.matrices[count * expert + i](x) for i in range(count)], -1)
            return y if self.bias is None else y + self.bias[expert].to(y.dtype)

        y = by_runs(input, ends, count * self.out_features, product)
        return self._gate.apply(y) if self._gate else y

    def to_dense(self) -> Tensor:
        """Dequantized, and otherwise as that of a `GroupedLinear`."""
        matrices = torch.stack([each.to_dense() for each in self.matrices])
        return matrices.view(self.experts, -1, self.in_features)

    def refresh(self) -> None:
        for each in self.matrices:
            each.refresh()


def matrices_of_experts(model: nn.Module) -> set[nn.Module]:
    """They are no layers of their own."""
    experts = (each for each in model.modules() if isinstance(each, QuantizedExperts))
    return {matrix for each in experts for matrix in each.matrices}
