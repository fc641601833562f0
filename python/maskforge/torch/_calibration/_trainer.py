"""Adam for a trained model's stored blocks, in units that make one learning rate suit them all.

A trained model's channels differ in scale by orders of magnitude, and have large means. So the
optimiser sees each layer as if its inputs were centred and of unit variance, and as if each of its
rows had values of unit size.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from .. import _blocks
from .._experts import GroupedLinear
from .._layer import BlockSparseLinear
from .._models._pruning import keep_strongest
from .._tracking._slots import SPARE
from .._zeros._kept import keeps_zeros
from ._calls import run, token_rows, widened
from ._pattern import is_two_of_four
from ._watching import input_of

_WARM_UP = 0.1  # of the run
_SURVEY_TOKENS = 1024


def _input_sums(
    model: nn.Module, layers: Sequence[BlockSparseLinear], calls: Sequence[Any]
) -> dict[BlockSparseLinear, Tensor]:
    """[3, inputs]: the count, the sum and the sum of squares, over the first calls."""
    sums = {each: widened(each.weight.new_zeros(3, each.in_features)) for each in layers}
    by_weight = {layer.weight: own for layer, own in sums.items()}

    def add(module: Any, arguments: Any, keywords: Any) -> None:
        x = widened(token_rows(input_of(arguments, keywords), call))
        by_weight[module.weight] += torch.stack([x.pow(power).sum(0) for power in range(3)])

    with contextlib.ExitStack() as stack:
        for module in (each for layer in layers for each in layer._sparsity.modules):
            stack.enter_context(module.register_forward_pre_hook(add, with_kwargs=True))
        for call in calls:
            run(model, call)
            if not sums or max(own[0, 0] for own in sums.values()) >= _SURVEY_TOKENS:
                break
    return sums


class _Scaled:
    """One layer's weight and bias as the optimiser sees them, in float32 or wider."""

    def __init__(self, layer: BlockSparseLinear, sums: Tensor) -> None:
        self.layer = layer
        # Tied layers keep their biases.
        self._bias = layer.bias if len(layer._sparsity.modules) == 1 else None
        places, (height, width) = layer._slots().places, layer.mask.block
        self._rows, columns = (
            torch.from_numpy(each).to(sums.device)
            for each in np.divmod(places.clip(min=0), layer.mask.grid[1])
        )
        mean, squares = sums[1:] / sums[0].clamp(min=1)
        mean *= self._bias is not None
        variance = (squares - mean.square()).clamp(min=0)
        variance += 0.1 * variance.mean().minimum(10 * variance.median()) + 0.01 * squares
        deviation = variance.sqrt().where(variance > 0, 1)
        padding = 0, -len(mean) % width
        self._mean = pad(mean, padding).view(-1, 1, width)[columns]
        self._deviation = pad(deviation, padding, value=1).view(-1, 1, width)[columns]

        values = widened(layer.weight.detach()) * self._is_stored()
        is_kept = width % 4 == 0 and is_two_of_four(values)
        is_kept = is_kept or keeps_zeros(layer._sparsity, layer.weight)
        self._kept = values != 0 if is_kept else None
        counts = self._row_sums((values != 0).to(values.dtype)).clamp(min=1)
        size = (self._row_sums((values * self._deviation).square()) / counts).sqrt()
        size += 0.01 * size.mean() + 1e-20
        self._size = size.view(-1, height, 1)[self._rows]
        self.weight = values * self._deviation / self._size
        self.parameters, self.masters = [layer.weight], [self.weight]
        if self._bias is not None:
            self._bias_size = (size * counts.sqrt())[: layer.out_features]
            self.parameters.append(self._bias)
            self.masters.append((self._bias.detach() + self._shift(values)) / self._bias_size)

    def _is_stored(self) -> Tensor:
        stored = torch.from_numpy(self.layer._slots().places != SPARE)
        return stored.to(self._rows.device)[:, None, None]

    def _row_sums(self, values: Tensor) -> Tensor:
        sums = values.new_zeros(self.layer.mask.grid[0], values.shape[1])
        return sums.index_put_((self._rows,), values.sum(2), accumulate=True).flatten()

    def _shift(self, values: Tensor) -> Tensor:
        """The outputs for the mean input."""
        return self._row_sums(values * self._mean)[: self.layer.out_features]

    def take_gradients(self) -> None:
        gradients = [each.grad for each in self.parameters]
        for each in self.parameters:
            each.grad = None
        if (gradient := gradients[0]) is None:
            return
        gradient = widened(gradient)
        if self._bias is not None and (of_bias := gradients[1]) is not None:
            height = self.layer.mask.block[0]
            by_block = pad(widened(of_bias), (0, -len(of_bias) % height)).view(-1, height, 1)
            gradient.addcmul_(by_block[self._rows], self._mean, value=-1)
            self.masters[1].grad = of_bias * self._bias_size
        gradient.mul_(self._size).div_(self._deviation)
        # Adam never moves a value whose gradients were all zero.
        self.weight.grad = gradient if self._kept is None else gradient.mul_(self._kept)

    def write(self) -> None:
        values = (self.weight * self._size).div_(self._deviation)
        _blocks.clear_padding(values, self.layer._slots())
        self.layer.weight.copy_(values)
        if self._bias is not None:
            shift = self._shift(widened(self.layer.weight.detach()))
            self._bias.copy_(self.masters[1] * self._bias_size - shift)


class _ScaledExperts:
    """Their blocks as the optimiser sees them, in units of each matrix's values."""

    def __init__(self, layer: GroupedLinear) -> None:
        values = widened(layer.weight.detach())
        sizes = [
            (own.norm() / own.count_nonzero().clamp(min=1).sqrt() + 1e-20).expand(len(own))
            for own in values.split([mask.blocks for mask in layer.masks])
        ]
        self._size = torch.cat(sizes)[:, None, None]
        self._kept = values != 0  # which spares padding, and the zeros of 2:4
        self.parameters, self.masters = [layer.weight], [values / self._size]

    def take_gradients(self) -> None:
        gradient, self.parameters[0].grad = self.parameters[0].grad, None
        if gradient is not None:
            self.masters[0].grad = widened(gradient).mul_(self._size).mul_(self._kept)

    def write(self) -> None:
        self.parameters[0].copy_(self.masters[0] * self._size)


class Trainer:
    def __init__(
        self,
        model: nn.Module,
        layers: Sequence[BlockSparseLinear],
        experts: Sequence[GroupedLinear],
        calls: Sequence[Any],
        learning_rate: float,
    ) -> None:
        self._scaled = [_Scaled(*each) for each in _input_sums(model, layers, calls).items()]
        self._all: list[_Scaled | _ScaledExperts] = [*self._scaled, *map(_ScaledExperts, experts)]
        self.parameters = [each for own in self._all for each in own.parameters]
        masters = [each for own in self._all for each in own.masters]
        self._peak = learning_rate
        self._optimizer = torch.optim.Adam(masters, betas=(0.9, 0.98), eps=1e-14, fused=True)
        like = self.parameters[0]
        self._scaler = torch.amp.GradScaler(
            like.device.type, 2.0**10, enabled=like.dtype == torch.float16
        )

    @contextlib.contextmanager
    def training(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for parameter in self.parameters:
                stack.callback(parameter.requires_grad_, parameter.requires_grad)
                stack.callback(setattr, parameter, "grad", parameter.grad)
                parameter.requires_grad_(True).grad = None
            yield

    def step(self, loss: Tensor, progress: float) -> None:
        """The learning rate rises and then falls linearly, as `progress` goes from 0 to 1."""
        with torch.enable_grad():
            self._scaler.scale(loss).backward()
        for own in self._all:
            own.take_gradients()
        factor = min(progress / _WARM_UP, (1 - progress) / (1 - _WARM_UP))
        self._optimizer.param_groups[0]["lr"] = self._peak * max(factor, 0.02)
        self._scaler.step(self._optimizer)
        self._scaler.update()
        self._optimizer.zero_grad()
        self._write()

    def _write(self) -> None:
        for own in self._all:
            own.write()
        torch.clear_autocast_cache()

    def prune(self, density: float) -> None:
        """By each block's cost to second order, with Adam's squared gradients as the curvature."""
        scores = {}
        for own in self._scaled:
            curvature = self._optimizer.state.get(own.weight, {}).get("exp_avg_sq", 1)
            costs = (own.weight.square() * curvature).sum((1, 2))
            scores[own.layer] = _blocks.on_host(costs[own.layer.slots])
        keep_strongest(scores, density, None)
        self._write()  # so that biases take over the dropped blocks' mean outputs
