"""Reordering channels so that the weights that matter share blocks."""

import collections
import contextlib
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ._architectures import Axis, Member, weight_dim
from ._equivalence import overwrite
from ._pattern import Pattern, block_sums, top_share
from ._survey import Usage

_ROUNDS = 3  # of choosing masks for an order, and an order for the masks
_EXCHANGES = 256  # at most, in one round
_Place = tuple[int, int]  # a tensor's identity, and one of its dimensions


class Permutation:
    """For each axis, the channel of the dense model that comes to lie at each position."""

    def __init__(self, orders: Mapping[Axis, Tensor]) -> None:
        self.by_axis = dict(orders)
        self._members: dict[_Place, list[tuple[Axis, Member]]] = collections.defaultdict(list)
        for axis in orders:
            for member in axis.members:
                self._members[id(member.tensor), member.dim].append((axis, member))

    def only(self, axes: Sequence[Axis]) -> "Permutation":
        return Permutation({axis: self.by_axis[axis] for axis in axes})

    def _index(self, tensor: Tensor, dim: int) -> Tensor:
        index = torch.arange(tensor.shape[dim])
        for axis, member in self._members.get((id(tensor), dim), ()):
            index[member.positions] = member.positions[:, self.by_axis[axis]]
        return index.to(tensor.device)

    def orders(self, usage: Usage) -> tuple[Tensor, Tensor]:
        """Of a layer's outputs and inputs."""
        layer = usage.tie.first
        rows, cols = (self._index(layer.weight, weight_dim(layer, side)) for side in (0, 1))
        return rows, cols

    def _moves(self) -> Iterator[tuple[Tensor, int, Tensor]]:
        for (_, member), *_ in self._members.values():
            yield member.tensor, member.dim, self._index(member.tensor, member.dim)

    def apply(self) -> None:
        for move in self._moves():
            _reorder(*move)

    @contextlib.contextmanager
    def tried(self) -> Iterator[None]:
        """The model is permuted only within it."""
        with contextlib.ExitStack() as stack:
            for tensor, dim, index in self._moves():
                inverse = index.argsort()
                _reorder(tensor, dim, index)
                stack.callback(_reorder, tensor, dim, inverse)
            yield


def _reorder(tensor: Tensor, dim: int, index: Tensor) -> None:
    overwrite(tensor, tensor.detach().index_select(dim, index))


class _Search:
    """Sorts channels by saliency, then alternates between masks and exchanges of channels."""

    def __init__(self, axes: Sequence[Axis], patterns: Mapping[Usage, Pattern]) -> None:
        self._patterns = patterns
        by_weight = {id(usage.tie.first.weight): usage for usage in patterns}
        self._uses: dict[Axis, list[tuple[Usage, int, Tensor]]] = {}
        self._cells: dict[Axis, int] = {}  # so many neighbours lie in one block in every layer
        for axis in axes:
            uses = [
                (usage, side, member.positions)
                for member in axis.members
                if (usage := by_weight.get(id(member.tensor)))
                for side in [weight_dim(usage.tie.first, member.dim)]
                if patterns[usage].block[side] > 1 and 0 < patterns[usage].density < 1
            ]
            cell = math.gcd(axis.segment, *(patterns[use[0]].block[use[1]] for use in uses))
            if cell < axis.segment:
                self._uses[axis], self._cells[axis] = uses, cell
        self.permutation = Permutation({axis: torch.arange(axis.size) for axis in self._uses})
        self._generator = torch.Generator().manual_seed(0)

    def _costs(self, axis: Axis, by_cell: bool) -> Tensor:
        """Each channel's saliency, or [channels, cells] what it would lose in each cell."""
        total: Any = 0
        for usage, side, positions in self._uses[axis]:
            pattern, orders = self._patterns[usage], self.permutation.orders(usage)
            saliency = usage.saliency().T if side else usage.saliency()
            saliency = block_sums(saliency[:, orders[1 - side]], (1, pattern.block[1 - side]))
            saliency /= saliency.sum().clamp(min=torch.finfo(saliency.dtype).tiny)
            positions, height = positions.to(saliency.device), pattern.block[side]
            if by_cell:
                scores = block_sums(saliency[orders[side]], (height, 1))
                dropped = (~top_share(scores, pattern.density)).to(saliency.dtype)
                of_cells = dropped[positions[:, :: self._cells[axis]] // height]
                own = torch.einsum("jcb,jgb->cg", saliency[positions], of_cells)
            else:
                own = saliency.sum(1)[positions].sum(0)
            total = total + own
        costs: Tensor = total
        return costs

    def sort(self, axis: Axis) -> None:
        ranks = self._costs(axis, by_cell=False).view(-1, axis.segment).argsort(stable=True)
        starts = torch.arange(0, axis.size, axis.segment)[:, None]
        self.permutation.by_axis[axis] = (starts + ranks.cpu()).flatten()

    def exchange(self, axis: Axis) -> None:
        """Random pairs of cells pool their channels, and split them in the cheapest way."""
        costs, cell = self._costs(axis, by_cell=True), self._cells[axis]
        count = axis.segment // cell
        cells = self.permutation.by_axis[axis].view(-1, cell).to(costs.device)
        shuffles = torch.rand(
            min(2 * count, _EXCHANGES), count, generator=self._generator
        ).argsort()
        pairs = shuffles[:, : count // 2 * 2].unflatten(1, (2, 1, -1))
        pairs = (pairs + torch.arange(0, len(cells), count)[:, None]).flatten(2)
        for left, right in pairs.to(costs.device):
            both = torch.cat([cells[left], cells[right]], 1)
            ranks = (costs[both, left[:, None]] - costs[both, right[:, None]]).argsort(stable=True)
            cells[left], cells[right] = both.gather(1, ranks).chunk(2, 1)
        self.permutation.by_axis[axis] = cells.flatten().cpu()


def search(axes: Sequence[Axis], patterns: Mapping[Usage, Pattern]) -> Permutation:
    """Leaves out the axes whose order makes no difference to these patterns."""
    state = _Search(axes, patterns)
    for step in (state.sort, *[state.exchange] * _ROUNDS):
        for axis in state.permutation.by_axis:
            step(axis)
    return state.permutation
