"""`clear` of _kept.py in Triton. It reads the weight and the gradient once."""

import torch
import triton
import triton.language as tl
from torch import Tensor

MOST_VALUES = 128 * 128  # of a block, which stays in registers
_FEWEST_VALUES = 2048  # of a program
_VALUES_PER_WARP = 1024


@triton.jit(do_not_specialize=["blocks"])
def _clear(
    dw: tl.tensor, weight: tl.tensor, blocks: tl.tensor,
    AREA: tl.constexpr, BLOCKS: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    block = tl.program_id(0).to(tl.int64) * BLOCKS + tl.arange(0, BLOCKS)[:, None]
    value = tl.arange(0, WIDTH)[None, :]
    at, is_inside = block * AREA + value, (block < blocks) & (value < AREA)
    is_zero = tl.load(weight + at, is_inside, 0) == 0
    gradient = tl.load(dw + at, is_inside)
    is_new = tl.min(is_zero.to(tl.int32), 1)[:, None] != 0
    tl.store(dw + at, tl.where(is_zero & ~is_new, tl.zeros_like(gradient), gradient), is_inside)


def clear(dw: Tensor, weight: Tensor) -> None:
    """Both are contiguous."""
    blocks, height, cols = weight.shape
    width = triton.next_power_of_2(height * cols)
    count = max(_FEWEST_VALUES // width, 1)
    with torch.cuda.device(dw.device):
        _clear[(triton.cdiv(blocks, count),)](
            dw, weight, blocks, height * cols, count, width,
            num_warps=count * width // _VALUES_PER_WARP,
        )  # fmt: skip
