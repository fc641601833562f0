"""`pool` and `pick` of _rule.py in Triton, which comes with PyTorch for CUDA.

They read Q, K and the scores once, where PyTorch's own reductions and sorts take many passes.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ._rule import LARGEST, Rule, Tokens

MOST_COLUMNS = 8192  # a row of scores stays in registers
_COLUMNS_PER_WARP = 512
_POOLED_AT_ONCE = 8192  # elements


@triton.jit
def _span(
    starts: tl.tensor, lengths: tl.tensor, sequence: tl.tensor, tokens: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """It stays within the tokens, whatever the numbers."""
    start = 0
    if starts is not None:
        start = tl.minimum(tl.maximum(tl.load(starts + sequence), 0), tokens)
    length = tokens - start
    if lengths is not None:
        length = tl.minimum(tl.load(lengths + sequence), length)
    return start, length


@triton.jit(do_not_specialize=["tokens", "blocks", "heads"])
def _pool(
    x: tl.tensor, means: tl.tensor, starts: tl.tensor, lengths: tl.tensor,
    tokens: tl.tensor, blocks: tl.tensor, heads: tl.tensor,
    sequence_stride: tl.tensor, head_stride: tl.tensor, token_stride: tl.tensor, step: tl.tensor,
    SIDE: tl.constexpr, SIZE: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr,
) -> None:  # fmt: skip
    program = tl.program_id(0).to(tl.int64)
    head, block, sequence = program % heads, program // heads % blocks, program // heads // blocks
    start, length = _span(starts, lengths, sequence, tokens)
    count = tl.minimum(length - block * SIDE, SIDE)
    x += sequence * sequence_stride + head * head_stride + (start + block * SIDE) * token_stride
    cols = tl.arange(0, COLS)
    sums = tl.zeros((ROWS, COLS), tl.float32)
    for top in tl.static_range(0, SIDE, ROWS):
        rows = top + tl.arange(0, ROWS)[:, None].to(tl.int64)
        inside = (rows < count) & (cols < SIZE)
        sums += tl.load(x + rows * token_stride + cols * step, inside, 0.0).to(tl.float32)
    means += ((sequence * heads + head) * blocks + block) * SIZE
    tl.store(means + cols, tl.sum(sums, 0) / tl.maximum(count, 1).to(tl.float32), cols < SIZE)


_SIZES = "queries keys rows cols heads count local first text_start causal window align_last pitch"


@triton.jit(do_not_specialize=_SIZES.split())
def _pick(
    scores: tl.tensor, counts: tl.tensor, indices: tl.tensor,
    query_starts: tl.tensor, query_lengths: tl.tensor,
    key_starts: tl.tensor, key_lengths: tl.tensor,
    queries: tl.tensor, keys: tl.tensor, rows: tl.tensor, cols: tl.tensor, heads: tl.tensor,
    count: tl.tensor, share: tl.tensor, local: tl.tensor, first: tl.tensor, text_start: tl.tensor,
    causal: tl.tensor, window: tl.tensor, align_last: tl.tensor, scale: tl.tensor, pitch: tl.tensor,
    HEIGHT: tl.constexpr, WIDTH: tl.constexpr, COLS: tl.constexpr, BY_SHARE: tl.constexpr,
    LARGEST: tl.constexpr,
) -> None:  # fmt: skip
    """One block row. It finds the lowest score that is kept bit by bit, and sorts nothing."""
    row = tl.program_id(0)
    sequence, top, col = row // rows // heads, row % rows * HEIGHT, tl.arange(0, COLS)
    _, queries = _span(query_starts, query_lengths, sequence, queries)
    _, keys = _span(key_starts, key_lengths, sequence, keys)
    shift = (keys - queries) * align_last
    earliest, last = top + shift, tl.minimum(top + HEIGHT, queries) - 1 + shift
    left = col * WIDTH
    right = tl.minimum(left + WIDTH, keys) - 1
    visible = (top < queries) & (left < keys) & ((causal == 0) | (left <= last))
    visible &= (window == 0) | ((right > earliest - window) & (left < last + window))
    reach = (local - 1) * WIDTH
    forced = (local > 0) & (left + WIDTH > earliest - reach) & (left <= last + reach)
    forced |= (col < first) | (right >= text_start) | (last >= text_start)

    row = row.to(tl.int64)
    score = tl.load(scores + row * cols + col, visible, 0.0) * scale
    score = tl.maximum(tl.where(score < LARGEST, score, LARGEST), -LARGEST)
    bits = score.to(tl.int32, bitcast=True)
    rank = tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits)
    rank = tl.where(visible, tl.where(forced, 0x7FFFFFFF, rank), -0x7FFFFFFF)
    if BY_SHARE:
        score = tl.where(visible, score, -LARGEST)
        weight = tl.where(visible, tl.exp(score - tl.max(score)), 0.0)
        needed = share * tl.sum(weight)

    lowest = tl.full((), -0x80000000, tl.int32)
    for bit in tl.static_range(31, -1, -1):
        trial = tl.zeros_like(lowest) if bit == 31 else lowest | (1 << bit)
        suffices = tl.sum((rank >= trial).to(tl.int32)) >= count
        if BY_SHARE:
            suffices |= tl.sum(tl.where(rank >= trial, weight, 0.0)) >= needed
        lowest = tl.where(suffices, trial, lowest)

    above, ties = rank > lowest, rank == lowest
    ties_before = tl.cumsum(ties.to(tl.int32), 0) - 1
    ties &= tl.sum(above.to(tl.int32)) + ties_before < count
    if BY_SHARE:
        ties &= tl.sum(tl.where(above, weight, 0.0)) + ties_before * weight < needed
    kept = visible & (above | ties | forced)
    total = tl.sum(kept.to(tl.int32))
    indices += row * pitch
    tl.store(indices + tl.cumsum(kept.to(tl.int32), 0) - 1, col, kept)
    tl.store(indices + col, -1, (col >= total) & (col < pitch))
    tl.store(counts + row, total)


def pool(tokens: Tokens) -> Tensor:
    x, blocks = tokens.values, tokens.blocks
    sequences, heads, length, size = x.shape
    means = x.new_empty((sequences, heads, blocks, size), dtype=torch.float32)
    cols = triton.next_power_of_2(size)
    rows = min(triton.next_power_of_2(tokens.side), max(_POOLED_AT_ONCE // cols, 1))
    _pool[(sequences * heads * blocks,)](
        x, means, tokens.starts, tokens.lengths, length, blocks, heads, *x.stride(),
        tokens.side, size, rows, cols,
    )  # fmt: skip
    return means


def pick(scores: Tensor, q: Tokens, k: Tokens, rule: Rule) -> tuple[Tensor, Tensor]:
    _, heads, rows, cols = scores.shape
    counts = scores.new_empty(scores.shape[:3], dtype=torch.int32)
    indices = counts.new_empty((*counts.shape, rule.pitch))
    width = max(triton.next_power_of_2(cols), 32)
    _pick[(counts.numel(),)](
        scores, counts, indices, q.starts, q.lengths, k.starts, k.lengths,
        q.values.shape[2], k.values.shape[2], rows, cols, heads,
        rule.count, rule.share, rule.local, rule.first, rule.text_start,
        int(rule.causal), rule.window, int(rule.align_last), rule.scale, rule.pitch,
        q.side, k.side, width, bool(rule.share), LARGEST,
        num_warps=max(width // _COLUMNS_PER_WARP, 1),
    )  # fmt: skip
    return counts, indices
