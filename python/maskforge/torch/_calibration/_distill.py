"""`distill`: training a pruned model's stored blocks to give a teacher's outputs."""

import dataclasses
import itertools
import math
import random
import time
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ... import _native, _progress
from ..._errors import Error, InputError
from .._convolution._layer import BlockSparseConv
from .._experts import GroupedLinear
from .._layer import BlockSparseLinear, distinct_layers
from .._models._ranking import check_share
from .._models._swaps import check_not_wrapped
from ._calls import (
    evaluating,
    logits_of,
    loss_of,
    prediction_of,
    run,
    split_calls,
    token_rows,
    widened,
)
from ._quality import Quality, measure
from ._trainer import Trainer

_PASSES = 3  # over the calls, by default
_PRUNING_ENDS, _PRUNING_ROUNDS = 0.5, 16


@dataclasses.dataclass(frozen=True)
class Distillation:
    """What `distill` did. `before` and `after` compare the model with its teacher."""

    steps: int
    seconds: float
    before: Quality | None
    after: Quality | None
    is_undone: bool = False  # it made the model worse, so the former values are back

    def __str__(self) -> str:
        lines = [f"{self.steps} steps in {self.seconds:.0f} s"]
        if self.before and self.after:
            lines += [f"Before. {self.before}", f"After.  {self.after}"]
        if self.is_undone:
            lines.append(
                "That is worse, so it was undone. Lower learning_rate, or give more calls."
            )
        return "\n".join(lines)


def _is_worse(before: Quality | None, after: Quality | None) -> bool:
    if before is None or after is None or after.output_error <= before.output_error:
        return False
    if before.loss_after is None or after.loss_after is None:
        return True
    return not after.loss_after < before.loss_after


def _divergence(output: Any, wanted: Any, call: Any) -> Tensor:
    """Kullback-Leibler's for logits, and otherwise the relative squared error."""
    logits, goal = logits_of(output), logits_of(wanted)
    has_logits = logits is not None and goal is not None
    if logits is None or goal is None:
        logits, goal = prediction_of(output), prediction_of(wanted)
    if logits.shape != goal.shape:
        raise InputError(
            f"the model's output is {tuple(logits.shape)}, but the teacher's is {tuple(goal.shape)}"
        )
    got, goal = (widened(token_rows(each.to(logits.device), call)) for each in (logits, goal))
    if not has_logits:
        return (got - goal).square().sum() / goal.square().sum().clamp(min=1e-30)
    # Cross entropy differs from the divergence by a constant, and takes fewer passes.
    return nn.functional.cross_entropy(got, goal.softmax(1))


def _shuffled(calls: Sequence[Any]) -> Iterator[Any]:
    for number in itertools.count():
        yield from random.Random(number).sample(list(calls), len(calls))


def _checked_layers(
    model: nn.Module, teacher: nn.Module
) -> tuple[list[BlockSparseLinear], list[GroupedLinear]]:
    check_not_wrapped(model)
    linear = (each for each in distinct_layers(model) if not isinstance(each, BlockSparseConv))
    layers = [layer for layer in linear if layer.mask.blocks]
    grouped = (each for each in model.modules() if isinstance(each, GroupedLinear))
    experts = [each for each in grouped if each.weight.numel()]
    every: list[BlockSparseLinear | GroupedLinear] = [*layers, *experts]
    if not every:
        raise InputError(
            "the model has no stored blocks to train outside convolutions; call sparsify first"
        )
    if any(layer.frozen for layer in layers):
        raise InputError("the model has frozen layers; call unfreeze first")
    if {layer.weight for layer in every} & {*teacher.parameters()}:
        raise InputError("the teacher shares the model's layers; copy the model before sparsify")
    for layer in every:
        layer._check_whole("distill it")
    return layers, experts


def distill(
    model: nn.Module,
    teacher: nn.Module,
    calls: Any,
    *,
    steps: int | None = None,
    seconds: float | None = None,
    learning_rate: float = 3e-3,
    label_weight: float = 0.5,
    density: float | None = None,
    held_out: Any = None,
    progress: bool = True,
) -> Distillation:
    """Trains the block-sparse layers, in place, to give the teacher's outputs.

    It minimises the Kullback-Leibler divergence of `logits`, or else the squared error of the first
    output. Pruned zeros within blocks stay zero. Without `density`, training that
    leaves the model worse on the held-out calls is undone.

    Args:
        teacher: Usually a copy of the model from before `sparsify`. It may be on another device.
        calls, held_out: As `calibration` and `held_out` of `sparsify`. Each call is one step.
        steps, seconds: It ends with the first to run out; by default after three passes.
        learning_rate: Adam's at its peak, relative to the size of each row's weights.
        label_weight: The share of the objective that is the model's own loss, if it returns one.
        density: Prunes gradually down to this, during the first half.
        progress: Draws a bar on standard error.
    """
    layers, experts = _checked_layers(model, teacher)
    calls, held_out = split_calls("calls", calls, held_out)
    if steps is not None:
        steps = _native.integer("steps", steps, 1, 2**62)
    elif seconds is None:
        steps = _PASSES * len(calls)
    for name, value in (("seconds", seconds), ("learning_rate", learning_rate)):
        if value is not None and not 0 < value < math.inf:
            raise InputError(f"{name} is {value}, but must be positive")
    check_share("label_weight", label_weight)
    start = max((layer.mask.density for layer in layers), default=0)
    if density is not None:
        check_share("the density", density)
        if experts:
            raise InputError("experts' masks are fixed; give the density to sparsify instead")

    def quality() -> Quality | None:
        return measure(teacher, held_out, lambda number: run(model, held_out[number]))

    def loss_on(call: Any) -> Tensor:
        wanted = run(teacher, call)
        with torch.enable_grad():
            output = run(model, call)
            divergence, own = _divergence(output, wanted, call), loss_of(output)
            if own is None or not label_weight:
                return divergence
            return (1 - label_weight) * divergence + label_weight * own

    with evaluating(model), evaluating(teacher):
        before, trainer = quality(), Trainer(model, layers, experts, calls, learning_rate)
        may_undo = before is not None and density is None
        former = {
            each: each.detach().to("cpu", copy=True) for each in trainer.parameters if may_undo
        }
        done, share, rounds, began = 0, 0.0, 0, time.monotonic()
        with trainer.training(), _progress.bar("distilling", 100, progress) as advance:
            try:
                for call in _shuffled(calls):
                    if not (loss := loss_on(call)).isfinite():
                        raise Error(f"the loss of step {done} is not finite; lower learning_rate")
                    if not loss.requires_grad:
                        raise InputError("the model's output has no gradient for its blocks")
                    done += 1
                    trainer.step(loss, share)
                    elapsed = time.monotonic() - began
                    percent = int(100 * share)
                    share = min(max(done / (steps or math.inf), elapsed / (seconds or math.inf)), 1)
                    due = int(min(share / _PRUNING_ENDS, 1) * _PRUNING_ROUNDS)
                    if density is not None and due > rounds:
                        rounds, left = due, (1 - due / _PRUNING_ROUNDS) ** 3
                        trainer.prune(density + max(start - density, 0) * left)
                    advance(int(100 * share) - percent)
                    if share == 1:
                        break
            except BaseException:
                if done:
                    message = f"distill stopped in step {done}; the model keeps its training so far"
                    warnings.warn(message, RuntimeWarning, stacklevel=2)
                raise
        for layer in layers if density is not None else ():
            layer.set_capacity()
        after = quality()
        is_undone = may_undo and _is_worse(before, after)
        for parameter, values in former.items() if is_undone else ():
            parameter.copy_(values)
        return Distillation(done, elapsed, before, after, is_undone)
