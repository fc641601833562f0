"""One pass over the dense model: in which order layers run, and how much their channels matter."""

import collections
import dataclasses
import functools
import math
import random
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..._errors import InputError
from .._models._convert import Tie
from ._calls import loss_of, prediction_of, run, token_rows, widened
from ._watching import ResidualWatch, input_of, replaced

_ENOUGH_TOKENS = 8192  # for figures of single channels
_ENOUGH_FOR_OBSERVER = 4096
# It gets a layer, the call, and the layer's input and output, through which gradients will flow.
Observer = Callable[[nn.Module, Any, Tensor, Tensor], None]


@dataclasses.dataclass(eq=False)
class Usage:
    """How the dense model uses one weight."""

    tie: Tie
    input_sum: Tensor
    input_squares: Tensor
    gradient_squares: Tensor
    tokens: int = 0
    runs_once: bool = True  # in each call
    is_added: bool = True  # its output goes straight into a sum, as into the residual stream
    shares_input_with: "Usage | None" = None  # the layer that ran just before it

    @property
    def name(self) -> str:
        return next(iter(self.tie.modules))

    @property
    def is_underdetermined(self) -> bool:
        return self.tokens < min(len(self.input_sum), _ENOUGH_TOKENS)

    @property
    def variance(self) -> Tensor:
        """Of each input. It is taken around zero where no bias can make up for the mean."""
        squares = self.input_squares / self.tokens
        if self.bias is None:
            return squares
        return (squares - (self.input_sum / self.tokens).square()).clamp(min=0)

    @property
    def importance(self) -> Tensor:
        """Of each output's squared error: the diagonal of the empirical Fisher matrix."""
        squares = self.gradient_squares
        if not squares.isfinite().all() or not squares.any():
            return torch.ones_like(squares)
        return squares + 1e-3 * squares.mean()

    @property
    def bias(self) -> Tensor | None:
        """The bias that is refitted with the weight. Tied layers keep theirs."""
        bias: Tensor | None = self.tie.first.bias
        return bias if len(set(self.tie.modules.values())) == 1 else None

    def saliency(self) -> Tensor:
        """What dropping each weight alone would add to the loss."""
        return widened(self.tie.matrix).square().mul_(self.variance).mul_(self.importance[:, None])


class _Surveyor:
    def __init__(self, model: nn.Module, ties: Sequence[Tie], observer: Observer | None) -> None:
        self.model, self.ties, self._observer = model, ties, observer
        self.usages: dict[Tie, Usage] = {}  # in the order of their first use
        self.trouble: str | None = None
        if any(each.is_inference() for each in model.parameters()):
            self.trouble = "the model was made in inference mode, and has no gradients"
        self._previous: tuple[Usage, Tensor] | None = None  # the last layer, with its input
        self._generator = torch.Generator().manual_seed(0)

    def _usage(self, tie: Tie, x: Tensor) -> Usage:
        previous = self._previous[0] if self._previous and self._previous[1] is x else None
        if tie not in self.usages:
            like = widened(tie.matrix[:0])
            outputs, inputs = map(like.new_zeros, tie.matrix.shape)
            usage = Usage(tie, inputs, inputs.clone(), outputs, shares_input_with=previous)
            self.usages[tie] = usage
        usage = self.usages[tie]
        if usage.shares_input_with is not previous:
            usage.shares_input_with = None
        self._previous = usage, x
        return usage

    def _forward(self, tie: Tie, module: nn.Module, *arguments: Any, **keywords: Any) -> Tensor:
        x = input_of(arguments, keywords)
        usage, rows = self._usage(tie, x), widened(token_rows(x.detach(), self._call))
        usage.tokens += len(rows)
        usage.input_sum += rows.sum(0)
        usage.input_squares += rows.square().sum(0)
        self._runs[usage] += 1

        def add_gradient(dy: Tensor) -> None:
            usage.gradient_squares += widened(token_rows(dy, self._call)).square().sum(0)

        y: Tensor = type(module).forward(module, x)
        y = y + self._anchor
        if y.requires_grad:
            y.register_hook(add_gradient)
        if self._observer:
            self._observer(module, self._call, x, y)
        self._watch.follow(y, lambda _: self._added.add(usage))
        return y

    def _objective(self, output: Any) -> Tensor:
        """Without a loss, a random projection weighs errors by their effect on the outputs."""
        if (loss := loss_of(output)) is not None:
            return loss
        values = token_rows(prediction_of(output), self._call)
        signs = torch.randint(2, values.shape, generator=self._generator, dtype=torch.int8)
        return (values * (2 * signs.to(values.device) - 1)).sum() / math.sqrt(values.numel() or 1)

    def visit(self, call: Any) -> None:
        self._call, self._watch = call, ResidualWatch()
        self._previous = None
        self._runs: collections.Counter[Usage] = collections.Counter()
        self._added: set[Usage] = set()
        # Every layer's output depends on it, so a backward pass needs no weight's gradient.
        self._anchor = torch.zeros((), requires_grad=self.trouble is None)
        forwards = {
            module: functools.partial(self._forward, tie, module)
            for tie in self.ties
            for module in tie.modules.values()
        }
        with torch.set_grad_enabled(self.trouble is None):
            with replaced(forwards), self._watch:
                output = run(self.model, call)
            objective = self._objective(output)
        del output
        if not objective.isfinite():
            raise InputError(
                "the dense model's loss or output is not finite on a calibration call; check its "
                "labels, or use bfloat16 or float32"
            )
        if self._runs and not self.trouble:
            try:
                torch.autograd.grad(objective, self._anchor)
            except torch.cuda.OutOfMemoryError:
                raise
            except RuntimeError as error:  # a model that is meant for inference alone
                self.trouble = f"the model has no gradients ({str(error).splitlines()[0]:.80})"
        for usage in self.usages.values():
            usage.runs_once &= self._runs[usage] <= 1
            usage.is_added &= usage in self._added or not self._runs[usage]

    def has_enough(self) -> bool:
        tokens = (usage.tokens for usage in self.usages.values())
        enough = _ENOUGH_FOR_OBSERVER if self._observer else _ENOUGH_TOKENS
        return len(self.usages) == len(self.ties) and min(tokens, default=0) >= enough


def survey(
    model: nn.Module,
    ties: Sequence[Tie],
    calls: Sequence[Any],
    advance: Callable[[int], None],
    observer: Observer | None = None,
) -> tuple[list[Usage], str | None]:
    """The layers that got inputs, in order, and why outputs are not weighted, if they are not."""
    surveyor = _Surveyor(model, ties, observer)
    for call in random.Random(0).sample(list(calls), len(calls)):
        if not surveyor.has_enough():
            surveyor.visit(call)
        advance(1)
    for usage in surveyor.usages.values() if surveyor.trouble else ():
        usage.gradient_squares.zero_()
    return [usage for usage in surveyor.usages.values() if usage.tokens], surveyor.trouble
