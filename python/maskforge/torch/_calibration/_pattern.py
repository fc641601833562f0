"""What a pruned matrix may hold: a share of its blocks, and within them 2 of every 4 values."""

import dataclasses

import torch
from torch import Tensor
from torch.nn.functional import pad


def block_sums(values: Tensor, block: tuple[int, int]) -> Tensor:
    """The grid of the blocks' sums. Edge blocks may be ragged."""
    padding = (0, -values.shape[1] % block[1], 0, -len(values) % block[0])
    padded = pad(values, padding) if any(padding) else values
    across = torch.unflatten(padded, 1, (-1, block[1])).sum(2)
    return torch.unflatten(across, 0, (-1, block[0])).sum(1)


def spread(grid: Tensor, block: tuple[int, int], shape: tuple[int, ...]) -> Tensor:
    """Each block's entry for all of its values."""
    tiles = grid[:, None, :, None].expand(-1, block[0], -1, block[1])
    return tiles.reshape(len(grid) * block[0], -1)[: shape[0], : shape[1]]


def top_share(scores: Tensor, share: float) -> Tensor:
    best = scores.flatten().topk(round(share * scores.numel()), sorted=False).indices
    kept = torch.zeros(scores.numel(), dtype=torch.bool, device=scores.device)
    return kept.index_fill_(0, best, True).view(scores.shape)


def _groups_of_four(values: Tensor) -> Tensor:
    return torch.unflatten(pad(values, (0, -values.shape[-1] % 4)), -1, (-1, 4))


def top_of_four(scores: Tensor, count: int = 2) -> Tensor:
    """True for the largest of every four neighbours in a row. Among equals, the earlier wins."""
    groups = _groups_of_four(scores).unbind(-1)
    beaten = [torch.zeros_like(each, dtype=torch.uint8) for each in groups]
    for later in range(4):
        for earlier in range(later):
            wins = groups[later] > groups[earlier]
            beaten[earlier] += wins
            beaten[later] += ~wins
    return (torch.stack(beaten, -1) < count).flatten(-2)[..., : scores.shape[-1]]


def is_two_of_four(values: Tensor) -> bool:
    return bool(values.any() and ((_groups_of_four(values) != 0).sum(-1) <= 2).all())


@dataclasses.dataclass(frozen=True)
class Pattern:
    block: tuple[int, int]
    density: float
    two_of_four: bool = False

    def select(self, scores: Tensor, progress: float = 1) -> tuple[Tensor, Tensor]:
        """The blocks and the values with the largest sum of scores.

        As `progress` goes from 0 to 1, the share that is kept falls along a cubic curve.
        """
        slack = max(1 - progress, 0) ** 3
        within = None
        if self.two_of_four:
            within = top_of_four(scores)
            if slack:
                # The values that will go are dropped from the smallest up, in each row.
                losers = scores.masked_fill(within, 0)
                sample = losers[:, :: max(scores.shape[1] // 256, 1) | 1]
                rank = max(round((1 - slack / 2) * sample.shape[1]), 1)
                within = within | (losers > sample.kthvalue(rank, 1, keepdim=True).values)
            scores = scores * within
        share = self.density + (1 - self.density) * slack
        grid = top_share(block_sums(scores, self.block), share)
        kept = spread(grid, self.block, scores.shape)
        return grid, kept if within is None else kept & within
