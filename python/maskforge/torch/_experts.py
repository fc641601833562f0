"""The linear layers of experts, in one launch."""

import math
from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from .. import _native
from .._errors import InputError
from .._mask import Mask
from .._multiplier import Activation
from . import _blocks, _fans, _ops
from ._fixed import FixedMaskModule
from ._groups import Groups
from ._operands import gradient_dtype, refuse_tangents
from ._parts import Gate, check_alike
from ._tracking._graphs import exports_to_onnx, is_traced
from ._tracking._module import Record
from ._tracking._slots import Slots
from ._zeros._kept import KeepsZeros, kept_zeros, with_zeros_fixed

MAX_EXPERTS = 1024


def full_masks(experts: int, out_features: int, in_features: int) -> list[Mask]:
    """A dense expert is one block."""
    count = _native.integer("the number of experts", experts, 1, MAX_EXPERTS)
    shape = (out_features, in_features)
    return [Mask.from_indices(shape, shape, [0, 1], [0])] * count


def by_runs(
    x: Tensor, ends: Tensor, width: int, compute: Callable[[int, Tensor], Tensor]
) -> Tensor:
    """Computes each expert's run by itself. It reads the ends, and so waits for the device."""
    runs, begin = [], 0
    for expert, end in enumerate(ends.tolist()):
        if not begin <= end <= len(x):
            raise InputError(f"expert {expert} has the rows from {begin} to {end}, of {len(x)}")
        if end > begin:
            runs.append(compute(expert, x[begin:end]))
        begin = end
    return torch.cat([*runs, (runs[0] if runs else x).new_zeros(len(x) - begin, width)])


class GroupedLinear(FixedMaskModule):
    """Linear layers of one shape, each of which takes its own run of the input's rows.

    Args:
        masks: One for each expert, of the shape (out_features, in_features).
        up_masks: Makes the experts gated: each then computes `activation(x @ G.T) * (x @ U.T)`,
            and `masks` are those of G.
        activation: Of gated experts.
        bias: Adds one to each product.

    Attributes:
        weight: The BSR values of each mask in turn, and of gated experts G's before U's. For dense
            experts that is [experts, out, in], or [2 * experts, out, in].
        bias: None, or [experts, out], or [experts, 2 * out] with G's before U's.
    """

    bias: nn.Parameter | None

    def __init__(
        self,
        masks: Sequence[Mask],
        up_masks: Sequence[Mask] | None = None,
        activation: Activation = "silu",
        *,
        bias: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        if isinstance(masks, Mask) or isinstance(up_masks, Mask):
            raise InputError("experts take a list of masks, with one for each")
        self.experts = _native.integer("the number of experts", len(masks), 1, MAX_EXPERTS)
        if up_masks is not None and len(up_masks) != len(masks):
            raise InputError(f"there are {len(masks)} masks for G, but {len(up_masks)} for U")
        parts = [*(masks if up_masks is None else chain(*zip(masks, up_masks, strict=True)))]
        check_alike(parts)
        self.out_features, self.in_features = parts[0].shape
        self._gate = None if up_masks is None else Gate(self.out_features, activation)
        self._groups = Groups(parts, self._gate)
        self._rows = self._groups.rows
        self.weight = nn.Parameter(
            torch.empty(self._groups.values_shape, device=device, dtype=dtype)
        )
        length = len(parts) // self.experts * self.out_features
        self.register_parameter(
            "bias", nn.Parameter(self.weight.new_empty(self.experts, length)) if bias else None
        )
        self._attach()
        self.reset_parameters()

    @classmethod
    def dense(
        cls,
        experts: int,
        in_features: int,
        out_features: int,
        *,
        gate: Activation | None = None,
        bias: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> "GroupedLinear":
        """Experts without sparsity. `gate` is the activation of gated ones."""
        masks = full_masks(experts, out_features, in_features)
        return cls(
            masks, masks if gate else None, gate or "none", bias=bias, device=device, dtype=dtype
        )

    @property
    def masks(self) -> list[Mask]:
        """In the order of the values."""
        return list(self._current().parts)

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """As `nn.Linear` does, with each mask's mean number of stored inputs as the fan-in."""
        for mask, values in self._parts():
            bound = 1 / math.sqrt(max(self.in_features * mask.density, 1))
            _blocks.clear_padding(values.uniform_(-bound, bound), Slots.bsr(mask))
        if self.bias is not None:
            bound = 1 / math.sqrt(self._fans()[0])
            self.bias.uniform_(-bound, bound)

    def forward(self, input: Tensor, ends: Tensor) -> Tensor:
        """Multiplies the rows of `input` from `ends[i - 1]` up to `ends[i]` by expert i.

        `ends` is int32, on the input's device. Rows after the last end are zero, in the output and
        in the input's gradient.
        """
        x, weight, ops = _ops.in_product_type(input, self.weight), self.weight, torch.ops.maskforge
        bias, needs_gradient = self.bias, _ops.needs_gradient(x, weight, self.bias)
        refuse_tangents(bias)
        if not needs_gradient and not is_traced(x):
            groups: Groups = self._current()
            return groups.forward(x, weight, bias, ends, fused=True)
        if exports_to_onnx():
            raise InputError("ONNX has no product for experts; use torch.export, or densify them")
        activation = self._gate.activation if self._gate else None
        layer = [ends, *self._stored()], self.out_features, activation
        if not needs_gradient and (self._gate is not None or bias is not None):
            fused: Tensor = ops.grouped_fused_linear(x, weight, bias, *layer, self.out_features)
            return fused
        y: Tensor = ops.grouped_linear(x, weight, None, *layer, self._rows)
        if bias is not None:
            if self._gate is not None and self._rows != 2 * self.out_features:
                y = torch.cat(self._gate.halves(y), dim=-1)
            y = ops.grouped_add_bias(y, bias.to(y.dtype), [ends])
        return y if self._gate is None else self._gate.apply(y)

    def to_dense(self) -> Tensor:
        """[experts, out, in], or [experts, 2 * out, in] with G above U. It has a gradient."""
        weight: Tensor = self.weight
        if _ops.needs_gradient(weight) and not is_traced(weight.detach()):
            weight = with_zeros_fixed(weight, kept_zeros(self._current(), weight))
        parts = [_blocks.scatter(values, mask) for mask, values in self._parts(weight)]
        return torch.stack(parts).view(self.experts, -1, self.in_features)

    @torch.no_grad()
    def copy_dense(self, weight: Tensor) -> None:
        """Copies the masks' blocks from a weight like that of `to_dense`."""
        parts = self._parts()
        shape = (self.experts, len(parts) // self.experts * self.out_features, self.in_features)
        if weight.shape != shape:
            raise InputError(f"the weight is {tuple(weight.shape)}, but the experts are {shape}")
        dense = weight.reshape(len(parts), self.out_features, self.in_features)
        for (mask, values), matrix in zip(parts, dense, strict=True):
            values.copy_(_blocks.gather(matrix, mask, mask.blocks))

    def extra_repr(self) -> str:
        gate = f", gate={self._gate.activation}" if self._gate else ""
        return f"experts={self.experts}, {super().extra_repr()}{gate}"

    def __setstate__(self, state: dict[str, Any]) -> None:
        state["_parameters"].setdefault("bias", None)
        super().__setstate__(state)

    def _parts(self, weight: Tensor | None = None) -> list[tuple[Mask, Tensor]]:
        masks, values = self._current().parts, self.weight if weight is None else weight
        return list(zip(masks, values.split([mask.blocks for mask in masks]), strict=True))

    def _holder(self) -> Groups:
        return self._groups

    def _attach(self) -> None:
        super()._attach()
        _fans.watch_initializers()

    keeps_zeros = KeepsZeros()

    def _stand_in(self, record: Record, input: Tensor, ends: Tensor) -> Tensor:
        x = _ops.in_product_type(input, self.weight)
        record(x.dtype, len(x))
        y = x.new_zeros(len(x), self.out_features)
        parts, begin = iter(self._parts()), 0
        for expert, end in enumerate(ends.cummax(0).values.clamp(min=0).tolist()):
            own = [next(parts) for _ in range(2 if self._gate else 1)]
            both = torch.cat([x[begin:end] @ _blocks.scatter(v, m).T for m, v in own], dim=1)
            both = both if self.bias is None else both + self.bias[expert].to(both.dtype)
            y[begin:end], begin = self._gate.apply(both) if self._gate else both, end
        return y

    def _products(self, dtype: torch.dtype, freeze: bool) -> list[tuple[Any, ...]]:
        bias = self.bias is not None
        names = [self._groups.inference(bias)]
        if not freeze and self.weight.requires_grad:
            names += ["forward", "input_gradient", "weight_gradient"]
        wider = gradient_dtype(dtype, self.weight.dtype) != dtype
        device = self.weight.device
        return [
            (name, device, dtype, {"fused": bias, "weight_gradient": wider}.get(name, False))
            for name in dict.fromkeys(names)
        ]
