"""What a selection keeps, in plain PyTorch. The runtime's kernels do the same."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

LARGEST = 1e30  # of a score. A NaN counts as that, so that attention meets it.


class Tokens(NamedTuple):
    """The queries or the keys. Each sequence's are [start, start + length)."""

    values: Tensor  # (sequences, heads, tokens, head size)
    starts: Tensor | None
    lengths: Tensor | None
    side: int  # of a block

    @property
    def blocks(self) -> int:
        return -(-self.values.shape[2] // self.side)

    def span(self) -> tuple[Tensor, Tensor]:
        """The starts and the lengths, each (sequences, 1)."""
        sequences, _, tokens, _ = self.values.shape
        zeros = self.values.new_zeros(sequences, dtype=torch.int32)
        starts = zeros if self.starts is None else self.starts
        return starts[:, None], (tokens - starts if self.lengths is None else self.lengths)[:, None]


class Rule(NamedTuple):
    blocks: int  # that a row keeps
    share: float  # or 0 for none
    local: int
    first: int
    text_start: int
    causal: bool
    window: int  # or 0 for none
    align_last: bool
    scale: float
    pitch: int  # of the lists


def _pool(tokens: Tokens) -> Tensor:
    """Each block's mean in float32, or zeros if it has no token."""
    x, size = tokens.values, tokens.blocks * tokens.side
    starts, lengths = tokens.span()
    places = torch.arange(size, device=x.device)
    is_token = (places < lengths)[:, None, :, None]
    if tokens.starts is not None:
        index = (starts + places).clamp(0, x.shape[2] - 1)
        x = x.take_along_dim(index[:, None, :, None], 2)
    elif size != x.shape[2]:
        x = pad(x, (0, 0, 0, size - x.shape[2]))
    if tokens.starts is not None or tokens.lengths is not None:
        x = x.where(is_token, 0)
    sums: Tensor = x.unflatten(2, (-1, tokens.side)).sum(3, dtype=torch.float32)
    counts: Tensor = is_token.unflatten(2, (-1, tokens.side)).sum(3)
    return sums / counts.clamp(min=1)


def _visible_and_forced(q: Tokens, k: Tokens, rule: Rule) -> tuple[Tensor, Tensor]:
    """Each (sequences, 1, block rows, block columns)."""
    queries, keys = (each.span()[1][:, :, None, None] for each in (q, k))
    top = torch.arange(q.blocks, device=queries.device)[:, None] * q.side
    left = torch.arange(k.blocks, device=queries.device) * k.side
    shift = keys - queries if rule.align_last else 0
    first, last = top + shift, (top + q.side).minimum(queries) - 1 + shift
    right = (left + k.side).minimum(keys) - 1
    visible = (top < queries) & (left < keys)
    if rule.causal:
        visible = visible & (left <= last)
    if rule.window:
        visible = visible & (right > first - rule.window) & (left < last + rule.window)
    forced = (left < rule.first * k.side) | (right >= rule.text_start) | (last >= rule.text_start)
    if rule.local:
        reach = (rule.local - 1) * k.side
        forced = forced | ((left + k.side > first - reach) & (left <= last + reach))
    return visible, forced & visible


def _pick(scores: Tensor, q: Tokens, k: Tokens, rule: Rule) -> tuple[Tensor, Tensor]:
    """The counts and the ascending indices. Of equal scores, the earlier block wins."""
    visible, forced = _visible_and_forced(q, k, rule)
    scores = (scores * rule.scale).nan_to_num(LARGEST).clamp(-LARGEST, LARGEST)
    scores = scores.masked_fill(~visible, -torch.inf)
    order = scores.masked_fill(forced, torch.inf).argsort(dim=-1, descending=True, stable=True)
    columns = torch.arange(k.blocks, device=scores.device)
    wanted = (columns < rule.blocks).expand_as(order)
    if rule.share:
        weights = scores.softmax(-1).gather(-1, order)
        wanted = wanted & (weights.cumsum(-1) - weights < rule.share)
    kept = (torch.zeros_like(wanted).scatter(-1, order, wanted) | forced) & visible
    indices = columns.where(kept, k.blocks).sort().values[..., : rule.pitch]
    return kept.sum(-1, dtype=torch.int32), indices.where(indices < k.blocks, -1).int()


def select(q: Tokens, k: Tokens, rule: Rule) -> tuple[Tensor, Tensor]:
    queries, keys = _pool(q), _pool(k)
    with torch.autocast(queries.device.type, enabled=False):
        scores = queries.reshape(*keys.shape[:2], -1, keys.shape[3]) @ keys.mT
    return _pick(scores.view(*queries.shape[:3], -1), q, k, rule)
