"""Keeps a mask of single tokens from passing for one of blocks."""

import numpy as np

from ._errors import InputError
from ._mask import Mask

REMEDY = (
    "For a mask of tokens, pass FlexAttention's create_block_mask(lambda b, h, q, k: mask[q, k], "
    "...), which is applied exactly or refused"
)
_ROWS_AT_ONCE = 1 << 18


def _pairs_shown(mask: Mask, causal: bool, window: int, sinks: int, shift: int) -> int:
    """Of a query and a key, in the stored blocks and within the edges."""
    (rows, cols), (height, width) = mask.shape, mask.block
    block_rows = np.repeat(np.arange(mask.grid[0]), np.diff(mask.row_start))
    step, pairs = max(1, _ROWS_AT_ONCE // height), 0
    for start in range(0, mask.blocks, step):
        query = block_rows[start : start + step, None] * height + np.arange(min(height, rows))
        first = mask.columns[start : start + step, None].astype(np.int64) * width
        position = query + shift
        end = np.where(query < rows, np.minimum(first + width, cols), first)
        if causal:
            end = np.minimum(end, position + 1)
        if window:
            pairs += int((np.minimum(end, sinks) - first).clip(0).sum())
            first = np.maximum(np.maximum(first, sinks), position - window + 1)
            end = np.minimum(end, position + window)
        pairs += int((end - first).clip(0).sum())
    return pairs


def check_not_rounded(
    mask: Mask, causal: bool, window: int, sinks: int, align_last: bool, remedy: str = REMEDY
) -> None:
    """If its source had gaps within the blocks, some of the call's edges must make just as many."""
    if mask._entries is None:
        return
    shift = mask.shape[1] - mask.shape[0] if align_last else 0
    edges = {(False, 0), (causal, 0), (False, window), (causal, window)}
    if all(_pairs_shown(mask, *each, sinks, shift) != mask._entries for each in edges):
        raise InputError(
            f"the Mask was made from an array that hides single tokens within its blocks of "
            f"{mask.block}, and is_causal and window do not hide the same. {remedy}. To attend to "
            "the whole blocks, pass Mask.from_grid(mask.to_grid(), mask.block, mask.shape)"
        )


def check_layout_is_no_token_mask(grid: tuple[int, int], queries: int, keys: int) -> None:
    if 1 < keys <= grid[1] and queries <= grid[0]:
        raise InputError(
            f"the layout {grid} has an entry for each of these {queries} queries and {keys} keys, "
            f"like a mask of tokens, but its entries would stand for whole blocks. {REMEDY}. If "
            "they are blocks, pass Mask.from_grid(layout, block)"
        )
