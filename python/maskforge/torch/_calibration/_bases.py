"""A basis for each attention head in which few channels carry most of what matters.

Values meet only the output's weights, and keys only queries. So any invertible matrix can be folded
into the one, and its inverse into the other. The one chosen makes both sides' moments diagonal.
"""

import collections
import contextlib
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ._architectures import KEYS, Axis, Member
from ._calls import token_rows, widened
from ._equivalence import overwrite

_DAMPING = 1e-4  # bounds a basis's condition number


class HeadMoments:
    """Of keys and of queries, or of attention's outputs and of their gradients."""

    def __init__(self, axes: Sequence[Axis]) -> None:
        self._sums: dict[Axis, list[Any]] = {axis: [0, 0] for axis in axes}
        self._members = collections.defaultdict(list)
        for axis in axes:
            for member in axis.members:
                self._members[id(member.tensor)].append((axis, member))

    def _add(self, axis: Axis, member: Member, call: Any, side: int, values: Tensor) -> None:
        rows = widened(token_rows(values.detach(), call))
        rows = rows[:, member.positions.to(rows.device)]
        if side == 0:  # softmax ignores the keys' mean, and a bias can stand in for the outputs'
            rows = rows - rows.mean(0)
        heads = rows.flatten(0, 1).unflatten(1, (-1, axis.segment)).transpose(0, 1)
        with torch.autocast(rows.device.type, enabled=False):
            self._sums[axis][side] += heads.mT @ heads

    def observe(self, layer: Any, call: Any, x: Tensor, y: Tensor) -> None:
        for axis, member in self._members.get(id(layer.weight), ()):
            add = functools.partial(self._add, axis, member, call)
            if axis.kind == KEYS:
                add(int(member.is_dual), y)
            elif member.is_dual:
                add(0, x)
                if x.requires_grad:
                    x.register_hook(functools.partial(add, 1))

    def bases(self) -> dict[Axis, Tensor]:
        """[heads, new channel, old channel], for the axes whose moments were seen."""
        found = {}
        for axis, sums in self._sums.items():
            if all(isinstance(each, Tensor) and each.isfinite().all() for each in sums):
                own, dual = (each.cpu().double() for each in sums)
                floor = _DAMPING * own.diagonal(0, 1, 2).mean(1, keepdim=True) + 1e-30
                own.diagonal(0, 1, 2).add_(floor)
                root = torch.linalg.cholesky(own)
                vectors = torch.linalg.eigh(root.mT @ dual @ root).eigenvectors
                basis = torch.linalg.solve_triangular(root, vectors.mT, upper=False, left=False)
                found[axis] = basis / basis.norm(dim=2, keepdim=True)
        return found


def _rebased(member: Member, basis: Tensor) -> Tensor:
    values = widened(member.tensor.detach()).movedim(member.dim, 0).clone()
    if member.is_dual:
        basis = torch.stack([head.inverse().T for head in basis])
    matrix = basis.to(values)
    places = member.positions.to(values.device).unflatten(1, basis.shape[:2])
    with torch.autocast(values.device.type, enabled=False):
        values[places] = torch.einsum("hno,jho...->jhn...", matrix, values[places])
    return values.movedim(0, member.dim)


@contextlib.contextmanager
def in_bases(bases: Mapping[Axis, Tensor]) -> Iterator[None]:
    """The model has them only within it. Its own values wait on the host."""
    tensors = {member.tensor for axis in bases for member in axis.members}
    with contextlib.ExitStack() as stack:
        for tensor in tensors:
            stack.callback(overwrite, tensor, tensor.detach().to("cpu", copy=True))
        for axis, basis in bases.items():
            for member in axis.members:
                overwrite(member.tensor, _rebased(member, basis))
        yield
