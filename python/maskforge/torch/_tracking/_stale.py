"""Refuses values that were copied before their slots went to other blocks, and written back after.

A bare copy of `weight`, such as a master weight or a list of shadow tensors, has no mask with it.
So a sample is kept of what those slots held. If a later write, other than an optimiser's step,
brings much the same back, the values stand in the wrong places.
"""

import collections
import math
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..._errors import Error
from . import _graphs
from ._slots import SPARE, Slots
from ._writes import stamp

_CHANGES = 8  # that are remembered
_SLOTS, _VALUES = 128, 64  # in a sample, and of each slot
_LEAST_CORRELATION, _LEAST_DEVIATIONS = 0.5, 8


class _Sample(NamedTuple):
    capacity: int
    slots: NDArray[np.int64]
    places: NDArray[np.int64]  # of the blocks that they held
    values: Tensor


def _values_at(weight: Tensor, slots: NDArray[np.int64]) -> Tensor:
    blocks = weight.detach().index_select(0, torch.from_numpy(slots).to(weight.device)).flatten(1)
    return blocks[:, :: max(blocks.shape[1] // _VALUES, 1) | 1].clone()


def _are_alike(first: Tensor, second: Tensor) -> bool:
    """Beyond chance, and beyond what all blocks, or all values of a block, have in common."""
    a, b = (each - each.mean(0) for each in (first.cpu().double(), second.cpu().double()))
    a, b = (each - each.mean(1, keepdim=True) for each in (a, b))
    freedom = (len(a) - 1) * (a.shape[1] - 1)
    if freedom <= 0 or a.norm() <= 1e-6 * first.norm().item():
        return False
    least = max(_LEAST_CORRELATION, _LEAST_DEVIATIONS / math.sqrt(freedom))
    return bool((a * b).sum() > least * a.norm() * b.norm())


def are_alike(first: Tensor, second: Tensor) -> bool:
    """Whether one of two weights of one shape was copied from the other, slot by slot."""
    slots = np.arange(0, len(first), max(len(first) // _SLOTS, 1))
    return _are_alike(_values_at(first, slots), _values_at(second, slots))


class FormerValues:
    """Of one layer.

    Attributes:
        samples: Empty until a slot has gone to another block.
    """

    def __init__(self) -> None:
        self.samples: collections.deque[_Sample] = collections.deque(maxlen=_CHANGES)
        self._stamp = -1  # of the weight, when it was last known to be right

    def remember(self, weight: Tensor, old: Slots, new: Slots) -> None:
        """Call it before the values move."""
        if old.capacity != new.capacity or weight.is_meta:
            return
        slots = np.flatnonzero((old.places != new.places) & (old.places != SPARE))
        slots = slots[:: len(slots) // _SLOTS + 1]
        if len(slots) > 1:
            values = _values_at(weight, slots)
            self.samples.append(_Sample(old.capacity, slots, old.places[slots], values))

    def accept(self, weight: Tensor) -> None:
        """Takes what it holds now for right."""
        self._stamp = stamp(weight)

    def check(self, weight: Tensor, present: Slots) -> None:
        """It waits for the device if the weight has been written."""
        if _graphs.is_capturing() or type(weight) is not Tensor or stamp(weight) == self._stamp:
            return
        for sample in self.samples:
            if sample.capacity == present.capacity:
                now = present.places[sample.slots]
                given_away = (now != sample.places) & (now != SPARE)
                former = sample.values[torch.from_numpy(given_away).to(sample.values.device)]
                if _are_alike(former, _values_at(weight, sample.slots[given_away])):
                    raise Error(
                        "the weight was overwritten with values from before its mask or order "
                        "changed, which now stand in other blocks; keep averages and backups as "
                        "copies of the model or its state dict, and use autocast in place of "
                        "master weights. If these values are meant, call set_mask(layer.mask)"
                    )
        self.accept(weight)
