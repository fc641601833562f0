"""Reads a BlockMask of FlexAttention, whose `mask_mod` applies within its partial blocks."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from .._errors import InputError
from ._block_lists import BlockLists, grid_of, is_stored
from ._mod_tracer import TracedMod, traced

_ELEMENTS_AT_ONCE = 1 << 22
_FAR = 1 << 40


class Edges(NamedTuple):
    causal: bool = False
    window: int = 0
    sinks: int = 0


class Lists(NamedTuple):
    """A BlockMask as the kernels take it in a call."""

    partial: BlockLists
    full: BlockLists | None
    mod: TracedMod
    made_for: tuple[int, int, int]  # queries and keys, and how exact those are


class _NoEdgesError(Exception):
    """The mask_mod hides something other than causal masking and a window with sinks do."""


class _Uses(TorchFunctionMode):
    """Notes the ids of the tensors whose values some code uses."""

    def __init__(self) -> None:
        super().__init__()
        self.ids: set[int] = set()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        name = getattr(func, "__name__", "")
        takes_no_values = name.startswith("new_") or name.endswith("_like")
        if not takes_no_values and (name != "__get__" or isinstance(result, Tensor)):
            self.ids.update(map(id, tree_leaves((args, kwargs))))
        return result


class _Reader:
    def __init__(self, source: Any) -> None:
        self.source = source
        self.shape: tuple[int, int] = source.shape[-2:]
        self.device = source.kv_indices.device
        self.partial = self._grid(source.kv_num_blocks, source.kv_indices)
        self.full = torch.zeros_like(self.partial)
        if source.full_kv_num_blocks is not None:
            self.full = self._grid(source.full_kv_num_blocks, source.full_kv_indices)
        if bool((self.partial & self.full).any()):
            raise InputError("the BlockMask lists a block as both partial and full")

    def _grid(self, counts: Tensor, indices: Tensor) -> Tensor:
        rows, cols = (
            -(-n // side) for n, side in zip(self.shape, self.source.BLOCK_SIZE, strict=True)
        )
        grid = grid_of(counts, indices, cols)[..., :rows, :]
        if bool((grid.sum(-1) != is_stored(counts, indices, cols).sum(-1)[..., :rows]).any()):
            raise InputError("a block row of the BlockMask lists a block twice")
        return grid[(None,) * (4 - grid.dim())]

    def _blocks(self, grid: Tensor, queries: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Some queries (n, q, 1) and all keys (n, 1, k) of the blocks that any head stores."""
        height, width = self.source.BLOCK_SIZE
        keys = torch.arange(min(width, self.shape[1]), device=self.device)
        places = grid.flatten(0, 1).any(0).nonzero()
        step = max(1, _ELEMENTS_AT_ONCE // (len(queries) * len(keys)))
        for start in range(0, len(places), step):
            rows, cols = places[start : start + step, :, None].unbind(1)
            yield (
                (rows * height + queries).clamp(max=self.shape[0] - 1)[:, :, None],
                (cols * width + keys).clamp(max=self.shape[1] - 1)[:, None, :],
            )

    def _shown(self, queries: Tensor, keys: Tensor) -> Tensor:
        sequence, head = torch.zeros(2, dtype=torch.int64, device=self.device)
        uses = _Uses()

        def evaluate(query: Tensor, key: Tensor) -> Any:
            with uses:
                return self.source.mask_mod(sequence, head, query, key)

        queries, keys = torch.broadcast_tensors(queries, keys)
        try:
            shown: Tensor = torch.vmap(evaluate)(queries.flatten(), keys.flatten())
        except RuntimeError as error:
            raise _NoEdgesError from error
        if id(sequence) in uses.ids or id(head) in uses.ids:
            raise _NoEdgesError
        return shown.reshape(queries.shape).bool()

    def edges(self) -> Edges:
        """The only edges that could hide just what the mask_mod does, if they do.

        It evaluates that at every element of the partial blocks.
        """
        height = min(self.source.BLOCK_SIZE[0], self.shape[0])
        # For each key: how far from it the queries are that see it, and the nearest that do not.
        farthest = torch.full((self.shape[1],), -1, device=self.device)
        hidden_before, hidden_after = torch.full((2, self.shape[1]), _FAR, device=self.device)
        sees_later = False

        def note(table: Tensor, keys: Tensor, values: Tensor, reduce: str) -> None:
            table.scatter_reduce_(0, keys.flatten(), getattr(values, reduce)(1).flatten(), reduce)

        for queries, keys in self._blocks(self.partial, torch.arange(height, device=self.device)):
            shown, back = self._shown(queries, keys), queries - keys
            sees_later |= bool((shown & (back < 0)).any())
            note(farthest, keys, back.abs().where(shown, -1), "amax")
            note(hidden_before, keys, (-back).where(~shown & (back < 0), _FAR), "amin")
            note(hidden_after, keys, back.where(~shown & (back >= 0), _FAR), "amin")
        ends = torch.tensor([0, height - 1], device=self.device)
        for queries, keys in self._blocks(self.full, ends):
            sees_later |= bool((queries < keys).any())
            note(farthest, keys, (queries - keys).abs(), "amax")

        causal = not sees_later and bool(hidden_before.min() < _FAR)
        nearest_hidden = hidden_after if causal else hidden_after.minimum(hidden_before)
        window = int(nearest_hidden.min())
        if window == _FAR:
            return Edges(causal)
        beyond = (farthest >= window).nonzero()
        sinks = int(beyond.max()) + 1 if len(beyond) else 0
        if window == 0 or bool((nearest_hidden[:sinks] < _FAR).any()):
            raise _NoEdgesError
        return Edges(causal, window, sinks)


def read(block_mask: Any) -> tuple[Tensor, Edges | None]:
    """Its grid (sequences, heads, block rows, block columns), and the edges that hide there just
    what the mask_mod does, if any do."""
    reader = _Reader(block_mask)
    try:
        return reader.partial | reader.full, reader.edges()
    except _NoEdgesError:
        return reader.partial | reader.full, None


def made_for(block_mask: Any) -> tuple[int, int, int]:
    """Before PyTorch 2.6, the shape is rounded up to whole blocks."""
    unit = 1 if hasattr(block_mask, "seq_lengths") else max(block_mask.BLOCK_SIZE)
    return block_mask.shape[-2], block_mask.shape[-1], unit


def lists_of(block_mask: Any) -> Lists:
    """With its own tensors, which are not read."""
    sizes, block = made_for(block_mask), tuple(block_mask.BLOCK_SIZE)
    columns = -(-sizes[1] // block[1])
    partial = BlockLists(block_mask.kv_num_blocks, block_mask.kv_indices, block, columns=columns)
    full = None
    if block_mask.full_kv_num_blocks is not None:
        full = partial._replace(
            counts=block_mask.full_kv_num_blocks, indices=block_mask.full_kv_indices
        )
    return Lists(partial, full, traced(block_mask.mask_mod, "mask_mod"), sizes)


def copy_of(block_mask: Any) -> Lists:
    """Its lists have the whole grid's shape."""
    reader, own = _Reader(block_mask), lists_of(block_mask)
    operands = (x.detach().clone() if isinstance(x, Tensor) else x for x in own.mod.operands)
    return own._replace(
        partial=BlockLists.from_layout(reader.partial, own.partial.block),
        full=BlockLists.from_layout(reader.full, own.partial.block),
        mod=own.mod._replace(operands=tuple(operands)),
    )
