"""Layers of several matrices: their masks, and the gate between two of them."""

import dataclasses
import functools
from collections.abc import Callable, Sequence

import numpy as np
from torch import Tensor
from torch.nn import functional

from .. import _native
from .._errors import InputError
from .._mask import Mask, checked_mask

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "none": lambda z: z,
    "relu": functional.relu,
    "gelu": functional.gelu,
    "gelu_tanh": functools.partial(functional.gelu, approximate="tanh"),
    "silu": functional.silu,
    "relu2": lambda z: functional.relu(z).square(),
}


def check_alike(masks: Sequence[Mask]) -> None:
    for mask in map(checked_mask, masks):
        if (mask.shape, mask.block) != (masks[0].shape, masks[0].block):
            raise InputError(f"the masks must be alike, but one is {masks[0]}, and one {mask}")


def stacked(masks: Sequence[Mask]) -> Mask:
    """One below the other, each filled up to whole blocks."""
    check_alike(masks)
    return concatenated(masks, len(masks) * masks[0].grid[0] * masks[0].block[0])


def concatenated(masks: Sequence[Mask], rows: int | None = None) -> Mask:
    """The block rows of masks that are equally wide. By default none is filled up."""
    first = masks[0]
    lengths = np.concatenate([np.diff(mask.row_start) for mask in masks])
    return Mask.from_indices(
        (rows or sum(mask.shape[0] for mask in masks), first.shape[1]),
        first.block,
        np.concatenate([[0], lengths.cumsum()]),
        np.concatenate([mask.columns for mask in masks]),
    )


def split(whole: Mask, rows: int) -> list[Mask]:
    """Undoes `stacked`, for masks of so many rows."""
    height, shape = -(-rows // whole.block[0]), (rows, whole.shape[1])
    starts = (whole.row_start[at : at + height + 1] for at in range(0, whole.grid[0], height))
    return [
        Mask.from_indices(shape, whole.block, at - at[0], whole.columns[at[0] : at[-1]])
        for at in starts
    ]


@dataclasses.dataclass(frozen=True)
class Gate:
    """Makes `activation(x G^T) * (x U^T)` of a product with G stacked above U."""

    rows: int
    activation: str

    def __post_init__(self) -> None:
        _native.number_of("activation", self.activation, [*ACTIVATIONS])

    def apply(self, both: Tensor) -> Tensor:
        gate, up = self.halves(both)
        return ACTIVATIONS[self.activation](gate) * up

    def halves(self, both: Tensor) -> tuple[Tensor, Tensor]:
        """Without what fills them up to whole blocks."""
        gate, up = both.chunk(2, dim=-1)
        if gate.shape[-1] == self.rows:
            return gate, up
        return gate[..., : self.rows], up[..., : self.rows]
