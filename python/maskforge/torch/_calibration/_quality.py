"""How a changed model compares with the dense one on held-out calls."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

from torch import nn

from ._calls import loss_of, prediction_of, run, token_rows


@dataclasses.dataclass(frozen=True)
class Quality:
    calls: int
    loss_before: float | None  # None where the model returns none
    loss_after: float | None
    output_error: float  # the norm of the outputs' change, over their norm

    def __str__(self) -> str:
        error = f"the outputs are off by {self.output_error:.1%}"
        title = f"On {self.calls} held-out call{'s' * (self.calls != 1)}"
        if self.loss_before is None or self.loss_after is None:
            return f"{title}: {error}"
        return f"{title}: loss {self.loss_before:.4g} dense, {self.loss_after:.4g} pruned; {error}"


def measure(
    dense: nn.Module, calls: Sequence[Any], changed: Callable[[int], Any]
) -> Quality | None:
    """`changed` gives the other model's output for a call's number. Calls' losses count alike."""
    losses: tuple[list[float], list[float]] = [], []
    error = norm = 0.0
    for number, call in enumerate(calls):
        outputs = run(dense, call), changed(number)
        for output, own in zip(outputs, losses, strict=True):
            if (loss := loss_of(output)) is not None:
                own.append(float(loss))
        wanted, got = (token_rows(prediction_of(output), call) for output in outputs)
        norm += float(wanted.square().sum())
        error += float((got - wanted).square().sum()) if got.shape == wanted.shape else math.nan
    if not calls:
        return None
    before, after = (sum(own) / len(calls) if len(own) == len(calls) else None for own in losses)
    return Quality(len(calls), before, after, math.sqrt(error / norm) if norm else math.nan)
