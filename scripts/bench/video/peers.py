"""FlexAttention and FlashAttention-4, whose lists and their transposes are made ahead."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask

import attention_flex
import maskforge.torch as mft
from attention_cases import Attend

from .cases import SETS, Case, Contest


def _full_blocks(grid: Tensor) -> tuple[Tensor, ...]:
    """Both peers take the lists of partial blocks, which are empty, and then those of full ones."""
    counts, indices = mft.BlockLists.from_layout(grid.contiguous(), 1)[:2]
    return torch.zeros_like(counts), torch.zeros_like(indices), counts, indices


def _flex(contest: Contest, setting: Any) -> Attend:
    case: Any = contest.case
    masks = [
        BlockMask.from_kv_blocks(*_full_blocks(contest.grid(i)), BLOCK_SIZE=case.block)
        for i in range(SETS)
    ]
    options = attention_flex._kernel_options(case, setting)
    flex = attention_flex._compiled()
    return lambda i, q, k, v: flex(q, k, v, block_mask=masks[i], kernel_options=options)


def _fa4(contest: Contest, setting: Any) -> Attend:
    from flash_attn.cute import flash_attn_func
    from flash_attn.cute.block_sparsity import BlockSparseTensorsTorch

    def lists(grid: Tensor) -> Any:
        return BlockSparseTensorsTorch(*_full_blocks(grid), block_size=(contest.case.block,) * 2)

    options = [
        {"block_sparse_tensors": lists(grid), "block_sparse_tensors_bwd": lists(grid.mT)}
        for grid in map(contest.grid, range(SETS))
    ]

    def attend(i: int, *operands: Tensor) -> Any:
        by_token = (each.transpose(1, 2) for each in operands)
        return flash_attn_func(*by_token, **options[i])[0].transpose(1, 2)

    return attend


def _run(
    peer: Callable[[Contest, Any], Attend], case: Case, seed: int, setting: Any, timed: bool
) -> float:
    try:
        contest = Contest(case, seed)
        return contest.run(peer(contest, setting), timed)
    except Exception as error:  # not every exception can be pickled
        raise RuntimeError(f"{type(error).__name__}: {error}") from None


class Flex(attention_flex.Flex):
    _run = staticmethod(partial(_run, _flex))

    @staticmethod
    def _variants(case: Any) -> list[tuple[Any, ...]]:
        return [(case, each) for each in attention_flex.SETTINGS[case.kind, case.block]]


class FlashAttention4(attention_flex.Flex):
    name = "fa4"
    _run = staticmethod(partial(_run, _fa4))

    @staticmethod
    def _variants(case: Any) -> list[tuple[Any, ...]]:
        return [(case, None)]
