"""Hugging Face's fused experts, as its `use_experts_implementation` describes them."""

import inspect
import math
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..._mask import Mask
from .._experts import GroupedLinear, by_runs
from .._moe import mix, without_nobodies
from .._parts import Gate, split
from ._base import Composite, Source

# Those that the kernels fuse, by the names of their classes.
_ACTIVATIONS = {
    "SiLU": "silu",
    "SiLUActivation": "silu",
    "GELUActivation": "gelu",
    "GELUTanh": "gelu_tanh",
    "ReLU": "relu",
}


def are_experts(module: nn.Module) -> bool:
    return vars(module).keys() >= {"has_gate", "has_bias", "is_transposed", "is_concatenated"}


def _fused_activation(module: Any) -> str | None:
    is_plain = module.has_gate and module._apply_gate.__name__ == "_default_apply_gate"
    return _ACTIVATIONS.get(type(module.act_fn).__name__) if is_plain else None


def masks_of_stack(mask: Mask, rows: int) -> list[Mask]:
    """Cuts it into matrices of so many rows, in lower blocks if some would lie in two."""
    height = math.gcd(mask.block[0], rows)
    if height != mask.block[0]:
        grid = np.repeat(mask.to_grid(), mask.block[0] // height, 0)[: mask.shape[0] // height]
        mask = Mask.from_grid(grid, (height, mask.block[1]), mask.shape)
    return split(mask, rows)


class DenseExperts(nn.Module):
    """A `GroupedLinear`'s dense counterpart. Its weight is [experts, out, in], or transposed."""

    def __init__(
        self, weight: nn.Parameter, bias: nn.Parameter | None, transposed: bool, gate: str | None
    ) -> None:
        super().__init__()
        self.weight, self.transposed, self.experts = weight, transposed, len(weight)
        self.register_parameter("bias", bias)
        rows, self.in_features = self.to_dense().shape[1:]
        self.out_features = rows // 2 if gate else rows
        self._gate = Gate(self.out_features, gate) if gate else None

    def to_dense(self) -> Tensor:
        return self.weight.mT if self.transposed else self.weight

    def forward(self, input: Tensor, ends: Tensor) -> Tensor:
        weight, bias = self.to_dense(), self._parameters["bias"]

        def product(expert: int, x: Tensor) -> Tensor:
            return nn.functional.linear(x, weight[expert], None if bias is None else bias[expert])

        y = by_runs(input, ends, weight.shape[1], product)
        return self._gate.apply(y) if self._gate else y


def grouped_like(experts: Any, masks: list[Mask], like: Tensor) -> GroupedLinear:
    """With the gate and the bias of other experts, and no values yet."""
    gate = experts._gate
    layer = GroupedLinear(
        masks[::2] if gate else masks,
        masks[1::2] if gate else None,
        gate.activation if gate else "none",
        device="meta",
    )
    layer.weight = nn.Parameter(like.new_empty(layer.weight.shape), like.requires_grad)
    layer.bias = experts.bias
    layer._moved()
    return layer.train(experts.training)


class Experts(Composite):
    """Its `gate_up_proj` or `up_proj` has become `up`, and its `down_proj` has become `down`."""

    up: Any
    down: Any
    act_fn: Any

    @classmethod
    def sources_of(cls, module: Any) -> dict[str, Source]:
        names = {"up": "gate_up_proj" if module.has_gate else "up_proj", "down": "down_proj"}
        return {
            part: Source(name, bias=f"{name}_bias" if module.has_bias else None)
            for part, name in names.items()
        }

    @classmethod
    def part_of(cls, module: Any, source: Source) -> nn.Module:
        bias = getattr(module, source.bias) if source.bias else None
        gate = _fused_activation(module) if source.weight == "gate_up_proj" else None
        return DenseExperts(getattr(module, source.weight), bias, module.is_transposed, gate)

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        count = self.down.experts
        weights, experts = without_nobodies(top_k_weights, top_k_index, count)
        return mix(hidden_states, weights, experts, count, self._compute).to(hidden_states.dtype)

    def _opened(self) -> None:
        """Without maskforge, `from_pretrained` then refuses a shape, and makes up no weights."""
        like = self.down.weight
        self._buffers["down_proj"] = torch.empty(0, device="cpu" if like.is_meta else like.device)

    def _compute(self, rows: Tensor, ends: Tensor, experts: Tensor) -> Any:
        rows = self.up(rows, ends)
        if self.up._gate is None:
            rows = self._apply_gate(rows) if self.has_gate else self.act_fn(rows)
        rows = self.down(rows, ends)
        if vars(self).get("has_post_expert_norm"):
            rows = self._apply_post_expert_norm(rows, experts.long().clamp(max=len(ends) - 1))
        return rows

    def __getattr__(self, name: str) -> Any:
        """It keeps its former class's methods, such as a gate of its own."""
        method = getattr(vars(self).get("_dense_class"), name, None)
        return method.__get__(self) if inspect.isfunction(method) else super().__getattr__(name)


class Llama4Experts(Experts):
    """Each expert takes an equal share of the rows."""

    is_transposed = True

    @classmethod
    def sources_of(cls, module: Any) -> dict[str, Source]:
        return {"up": Source("gate_up_proj"), "down": Source("down_proj")}

    @classmethod
    def part_of(cls, module: Any, source: Source) -> nn.Module:
        return DenseExperts(getattr(module, source.weight), None, True, None)

    def forward(self, hidden_states: Tensor) -> Tensor:  # type: ignore[override]
        rows, count = hidden_states.flatten(0, -2), self.down.experts
        ends = torch.arange(1, count + 1, dtype=torch.int32, device=rows.device)
        ends = ends * (len(rows) // count)
        gate, up = self.up(rows, ends).chunk(2, -1)
        output: Tensor = self.down(up * self.act_fn(gate), ends)
        return output
