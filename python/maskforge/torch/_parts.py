"""Layers of several matrices: their masks, and the gate between two of them."""

import dataclasses
import functools
from collections.abc import Callable, Sequence

import numpy as np
from torch import Tensor
from torch.nn import functional

from .. import _native
from .._errors import InputError
from .._mask import Mask

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "none": lambda z: z,
    "relu": functional.relu,
    "gelu": functional.gelu,
    "gelu_tanh": functools.partial(functional.gelu, approximate="tanh"),
    "silu": functional.silu,
}


def check_alike(masks: Sequence[Mask]) -> None:
    for mask in masks:
        if not isinstance(mask, Mask):
            raise InputError(f"a mask is {type(mask).__name__}; make one with maskforge.Mask")
        if (mask.shape, mask.block) != (masks[0].shape, masks[0].block):
            raise InputError(f"the masks must be alike, but one is {masks[0]}, and one {mask}")


def stacked(masks: Sequence[Mask]) -> Mask:
    """One below the other, each filled up to whole blocks."""
    check_alike(masks)
    first = masks[0]
    lengths = np.concatenate([np.diff(mask.row_start) for mask in masks])
    return Mask.from_indices(
        (len(lengths) * first.block[0], first.shape[1]),
        first.block,
        np.concatenate([[0], lengths.cumsum()]),
        np.concatenate([mask.columns for mask in masks]),
    )


@dataclasses.dataclass(frozen=True)
class Gate:
    """Makes `activation(x G^T) * (x U^T)` of a product with G stacked above U."""

    rows: int
    activation: str

    def __post_init__(self) -> None:
        _native.number_of("activation", self.activation, _native.ACTIVATIONS)

    def apply(self, both: Tensor) -> Tensor:
        gate, up = both.chunk(2, dim=-1)
        if gate.shape[-1] != self.rows:
            gate, up = gate[..., : self.rows], up[..., : self.rows]
        return ACTIVATIONS[self.activation](gate) * up

    def split(self, both: Mask) -> list[Mask]:
        half, shape = both.grid[0] // 2, (self.rows, both.shape[1])
        return [
            Mask.from_indices(shape, both.block, at - at[0], both.columns[at[0] : at[-1]])
            for at in (both.row_start[: half + 1], both.row_start[half:])
        ]
