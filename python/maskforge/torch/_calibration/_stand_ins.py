"""Giving every matrix a linear layer of its own, whose inputs can be recorded.

PyTorch's attention and recurrent modules call no layers, and fused experts keep their matrices in
one tensor. Stand-ins lie on the model's memory, so what is written to them is written to the model.
"""

import contextlib
import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from torch import Tensor, nn

from ..._mask import Mask
from .._composites._base import linear_of
from .._composites._experts import DenseExperts
from .._composites._opening import Opening
from .._experts import by_runs
from .._models._report import Pruned
from .._models._swaps import FAST_PATHS, replace
from .._models._ties import Tie, parent_of


@dataclasses.dataclass(eq=False)
class ExpertTie(Tie):
    stack: Tie | None = None  # the experts of one stack get their inputs independently


def _linear_on(weight: Tensor, bias: Tensor | None) -> nn.Linear:
    layer = linear_of(nn.Parameter(weight.detach(), requires_grad=False))
    if bias is not None:
        layer.bias = nn.Parameter(bias.detach(), requires_grad=False)
    return layer


class ExpertLayers(nn.Module):
    """In place of a `DenseExperts`. Its children are the experts."""

    def __init__(self, stack: Any) -> None:
        super().__init__()
        self.experts, self._gate, self._rows = stack.experts, stack._gate, stack.to_dense().shape[1]
        for number, weight in enumerate(stack.to_dense().detach()):
            bias = None if stack.bias is None else stack.bias[number]
            self.add_module(str(number), _linear_on(weight, bias))

    def forward(self, input: Tensor, ends: Tensor) -> Any:
        y = by_runs(input, ends, self._rows, lambda number, x: self.get_submodule(str(number))(x))
        return self._gate.apply(y) if self._gate else y


@contextlib.contextmanager
def _restored(module: nn.Module) -> Iterator[None]:
    """Its class, attributes, parameters and children are put back at the end."""
    kind, state = type(module), dict(vars(module))
    for key in ("_parameters", "_buffers", "_modules"):
        vars(module)[key] = dict(state[key])
    try:
        yield
    finally:
        module.__class__ = kind
        vars(module).clear()
        vars(module).update(state)


def _open(opening: Opening) -> None:
    module: Any = opening.module
    opening.kind.open(
        module, {name: opening.kind.part_of(module, own) for name, own in opening.sources.items()}
    )
    biases: Sequence[Tensor | None] = [None] * len(opening.parts)
    if isinstance(module, nn.MultiheadAttention) and module.in_proj_bias is not None:
        biases, module._parameters["in_proj_bias"] = module.in_proj_bias.chunk(3), None
    for (name, part), bias in zip(opening.parts.items(), biases, strict=True):
        own = _linear_on(part.weight, bias) if isinstance(part, nn.Linear) else part
        module._modules[name] = own


@contextlib.contextmanager
def stand_ins(model: nn.Module, ties: Sequence[Tie]) -> Iterator[dict[Tie, list[Tie]]]:
    """For each weight, its plain linear layers from top to bottom. Only within it do they run."""
    with contextlib.ExitStack() as stack:
        for module in model.modules():
            for kind, switch in FAST_PATHS:
                if isinstance(module, kind):
                    stack.callback(setattr, module, switch, getattr(module, switch))
                    setattr(module, switch, False)
        for opening in dict.fromkeys(tie.opening for tie in ties if tie.opening):
            stack.enter_context(_restored(opening.module))
            _open(opening)
        found: dict[Tie, list[Tie]] = {}
        for tie in ties:
            if not isinstance(tie.first, DenseExperts):
                found[tie] = [Tie({name: model.get_submodule(name) for name in tie.modules})]
                continue
            experts = ExpertLayers(tie.first)
            for name in tie.modules:
                stack.enter_context(_restored(parent_of(model, name)))
                replace(model, name, experts)
            found[tie] = [
                ExpertTie({f"{name}.{number}": layer for name in tie.modules}, stack=tie)
                for number, layer in experts.named_children()
            ]
        yield found


def stacked(parts: Sequence[Pruned]) -> Pruned:
    """One below the other, in lower blocks if some would lie in two."""
    if len(parts) == 1:
        return parts[0]
    (rows, cols), (height, width) = parts[0].mask.shape, parts[0].mask.block
    lower = math.gcd(rows, height)
    grids = [each.mask.to_grid().repeat(height // lower, 0)[: rows // lower] for each in parts]
    return Pruned(
        Mask.from_grid(np.concatenate(grids), (lower, width), (len(parts) * rows, cols)),
        math.hypot(*(each.norm or 0 for each in parts)),
        math.hypot(*(each.kept_norm or 0 for each in parts)),
    )
