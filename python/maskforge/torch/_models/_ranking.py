"""Choosing blocks by their scores. Among equals, the earlier one wins."""

from collections.abc import Sequence
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from ..._errors import InputError

Scope = Literal["layer", "global"]


def check_share(name: str, share: float) -> None:
    if not 0 <= share <= 1:
        raise InputError(f"{name} is {share}, but must be from 0 to 1")


def check_scope(scope: Scope) -> None:
    if scope not in ("layer", "global"):
        raise InputError(f"unknown scope {scope!r}; use layer or global")


def largest(scores: NDArray[np.float64], count: int) -> NDArray[np.int64]:
    return np.argsort(-scores, kind="stable")[:count]


def strongest(
    scores: Sequence[NDArray[np.float64]], totals: Sequence[int], density: float, scope: Scope
) -> list[NDArray[np.int64]]:
    """For each layer, which of its scores stay, if `density` of all its blocks may."""
    if scope == "layer" or not scores:
        pairs = zip(scores, totals, strict=True)
        return [largest(own, round(density * total)) for own, total in pairs]
    kept = np.zeros(sum(map(len, scores)), bool)
    kept[largest(np.concatenate(scores), round(density * sum(totals)))] = True
    ends = np.cumsum([len(own) for own in scores])
    return [np.flatnonzero(own) for own in np.split(kept, ends[:-1])]
