"""Pruning without data: the blocks of the largest norm stay."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..._mask import Mask
from .. import _blocks
from .._calibration._equivalence import overwrite
from .._calibration._pattern import Pattern, spread, top_of_four
from ._convert import Tie
from ._ranking import Scope, strongest
from ._report import Pruned


def by_magnitude(ties: Sequence[Tie], pattern: Pattern, scope: Scope) -> dict[Tie, Pruned]:
    def norms_under_two_of_four(matrix: Tensor) -> NDArray[np.float64]:
        return _blocks.grid_norms(matrix * top_of_four(matrix.abs()), pattern.block)

    scores = whole = [_blocks.grid_norms(tie.matrix, pattern.block) for tie in ties]
    if pattern.two_of_four:
        scores = [norms_under_two_of_four(tie.matrix) for tie in ties]
    kept = strongest(scores, [len(own) for own in scores], pattern.density, scope)
    return {
        tie: Pruned(
            Mask._of_places((tie.matrix.shape[0], tie.matrix.shape[1]), pattern.block, places),
            float(np.linalg.norm(dense)),
            float(np.linalg.norm(own[places])),
        )
        for tie, dense, own, places in zip(ties, whole, scores, kept, strict=True)
    }


def _values(tie: Tie) -> Tensor:
    """The model's own memory. For stacked experts, `matrix` may be a copy."""
    values: Tensor = tie.matrix if tie.first.weight.ndim == 2 else tie.first.to_dense().detach()
    return values


def zero_dropped(weights: Mapping[Tie, Pruned], two_of_four: bool) -> None:
    """In the dense layers."""
    for tie, pruned in weights.items():
        mask, values = pruned.mask, _values(tie)
        grid = torch.from_numpy(mask.to_grid()).to(values.device)
        kept = spread(grid, mask.block, mask.shape).reshape(values.shape)
        overwrite(values, values * (kept & top_of_four(values.abs()) if two_of_four else kept))


@contextlib.contextmanager
def dropped_zeroed(weights: Mapping[Tie, Pruned], two_of_four: bool) -> Iterator[None]:
    """Only within it. The dense values wait on the host."""
    with contextlib.ExitStack() as stack:
        for values in map(_values, weights):
            stack.callback(overwrite, values, values.to("cpu", copy=True))
        zero_dropped(weights, two_of_four)
        yield
