"""The masks of attention, with their kernels."""

import base64
import copy
import functools
import io
import secrets
import sys
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .. import _native, _numbers, _settings, patterns
from .._errors import Error, InputError
from .._layers import HasKernels, Layer
from .._mask import Mask, Sides
from .._token_masks import check_not_rounded
from . import _flex
from ._attention_pass import Form, attention_pass
from ._block_lists import TYPICAL_DENSITY, BlockLists, checked_layout, refuse_additive
from ._tracking import _graphs
from ._tracking._epochs import Epoch

CACHED_MASKS = 256
_FULL_BLOCK = 128
_SHORTEST_FULL = 4096
_MOST_FULL_BLOCKS = 1 << 18

_all_passes: "weakref.WeakSet[Layer]" = weakref.WeakSet()
# The latest copy of a BlockMask, which keeps the kernels for the next.
_copies: "weakref.WeakKeyDictionary[Any, AttentionMask]" = weakref.WeakKeyDictionary()


def is_block_mask(source: Any) -> bool:
    flex = sys.modules.get("torch.nn.attention.flex_attention")
    return flex is not None and isinstance(source, flex.BlockMask)


def checked_masks(source: Any) -> tuple[Mask, ...]:
    masks = tuple(source) if isinstance(source, (list, tuple)) else (source,)
    if not masks or not all(isinstance(mask, Mask) for mask in masks):
        raise InputError(
            f"the mask is a {type(source).__name__}; pass a Mask or a list of them, an "
            "AttentionMask, BlockLists, a BlockMask or a layout tensor"
        )
    return masks


def _masks_of(grids: Tensor, block: Sides, shape: Sequence[int] | None) -> tuple[Mask, ...]:
    return tuple(Mask.from_grid(grid.numpy(), block, shape) for grid in grids.cpu())


def _masks_of_layout(layout: Tensor, block: Sides, shape: Sequence[int] | None) -> tuple[Mask, ...]:
    if checked_layout(layout).dim() == 4 and len(layout) > 1:
        raise InputError("the sequences have layouts of their own; use BlockLists")
    refuse_additive(layout)
    return _masks_of(layout.reshape(-1, *layout.shape[-2:]) != 0, block, shape)


class AttentionMask(HasKernels):
    """A mask that is prepared once for `attention`, and holds the kernels for it.

    Args:
        source: A Mask; one for each head or key head; a BlockMask of FlexAttention; or a layout
            tensor, as in DeepSpeed. It is read now, and later changes to it are not followed.
        block: The queries and keys that an entry of a layout stands for.
        live: Lets `set` change the blocks without a compile. Such a mask is also a module, so the
            `state_dict` of a model that holds it has its blocks.
    """

    _layout_grid: tuple[int, int] | None = None  # of a layout tensor that it was made from
    _made_for: tuple[int, int, int] | None = None  # a BlockMask's queries and keys, and how exact
    _with_mod: _flex.Lists | None = None  # a BlockMask whose mask_mod is more than edges

    def __new__(cls, *arguments: Any, live: bool = False, **options: Any) -> Any:
        return super().__new__(LiveAttentionMask if live and cls is AttentionMask else cls)

    def __init__(self, source: Any, block: Sides | None = None, *, live: bool = False) -> None:
        super().__init__()
        self._source = "live" if live else "baked"
        self._edges = _flex.Edges()
        self._lists: BlockLists | None = None  # where the sequences of a BlockMask differ
        if isinstance(source, Tensor) != (block is not None):
            raise InputError("a layout tensor needs a block, and other masks have their own")
        if block is not None:
            self._masks = _masks_of_layout(source, block, None)
            self._layout_grid = self._masks[0].grid
        elif is_block_mask(source):
            self._read(source)
        else:
            self._masks = checked_masks(source)
        self._is_square = self._masks[0].shape[0] == self._masks[0].shape[1]
        self._register()

    @staticmethod
    def _of_source(masks: Sequence[Mask], source: str) -> "AttentionMask":
        made = object.__new__(AttentionMask)
        made.__setstate__({**vars(AttentionMask(masks)), "_source": source})
        return made

    def _register(self) -> None:
        """Equal masks share their kernels. A live one equals no other, since it may change."""
        content = [each._number for each in self._masks]
        self._number = _numbers.register(
            self, self._source, secrets.token_hex() if self._source == "live" else content
        )
        oldest = _numbers.find(self._number)
        self._passes: dict[tuple[Any, ...], Layer] = {} if oldest is self else oldest._passes
        self._epoch = Epoch()

    def _read(self, source: Any) -> None:
        grid, edges = _flex.read(source)
        if edges is not None and bool((grid == grid[:, :1]).all()):
            grid = grid[:, :1]
        self._masks = _masks_of(grid[0], source.BLOCK_SIZE, source.shape[-2:])
        self._made_for = _flex.made_for(source)
        self._edges = edges or _flex.Edges()
        if edges is None:
            self._with_mod = _flex.copy_of(source)
            self._lists = self._with_mod.partial
        elif not bool((grid == grid[:1]).all()):
            self._lists = BlockLists.from_layout(grid, self._masks[0].block)
        if self._lists is None:
            return
        if self._source == "live":
            raise InputError(
                "a live mask is the same for all sequences, and its mask_mod is causal or a "
                "window; pass the BlockMask itself, which may change in every call"
            )
        self._source = "device"

    def set(self, source: Any) -> None:
        """Gives a live mask other blocks, which captured and compiled graphs then use too.

        The number of masks, their shape, their block and their edges stay. It waits for the device.
        A backward pass that is still pending is then refused.
        """
        if self._source != "live":
            raise InputError("the mask is baked into its kernels; make it with live=True")
        old = self._masks[0]
        if isinstance(source, Tensor):
            masks, edges = _masks_of_layout(source, old.block, old.shape), _flex.Edges()
        else:
            new = AttentionMask(source, live=True)
            masks, edges = new._masks, new._edges
        if edges != self._edges:
            raise InputError(f"the live mask has {self._edges}, and cannot take {edges}")
        self._replace(masks)

    def _replace(self, masks: tuple[Mask, ...]) -> None:
        old = self._masks
        masks = masks * len(old) if len(masks) == 1 else masks
        forms = [[(mask.shape, mask.block) for mask in each] for each in (masks, old)]
        if forms[0] != forms[1]:
            raise InputError(
                f"the live mask takes {len(old)} masks of {old[0].shape} in blocks of "
                f"{old[0].block}"
            )
        for key in self._passes:
            _check_not_rounded(masks, Form(*key[3]))
        if masks == old:
            return
        try:
            for each in self._passes.values():
                each.set_masks(masks)
        except BaseException:
            for each in self._passes.values():
                each.set_masks(old)
            raise
        self._masks = masks
        self._epoch.advance()

    def _requested(self) -> list[Layer]:
        return [*self._passes.values()]

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_passes": None, "_epoch": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._register()

    def _follow_writes(self) -> None:
        """For LiveAttentionMask."""

    def _check(self) -> None:
        """Before its kernels run, also in a graph, which so keeps the mask alive."""
        self._follow_writes()
        self._epoch.check()

    def _pass(self, name: str, like: Tensor, form: tuple[Any, ...]) -> Layer:
        """New settings bring new kernels. The old ones stay, since a graph may use them."""
        key = (name, like.device, like.dtype, form, _settings.current)
        if found := self._passes.get(key):
            return found
        _check_not_rounded(self._masks, Form(*form))
        arguments = self._masks, self._source, like, name
        made = _graphs.beside_capture(lambda: attention_pass(Form(*form).request(*arguments)))
        _all_passes.add(made)
        return self._passes.setdefault(key, made)


@torch._disable_dynamo  # type: ignore[attr-defined]
def of_block_mask(source: Any, heads: int, moves_queries: bool) -> _flex.Lists | AttentionMask:
    """Its lists; or if its mask_mod cannot serve the call, a copy, which may need none."""
    can_read = not torch.compiler.is_compiling()
    try:
        own = _flex.lists_of(source)
    except InputError:
        if not can_read:
            raise
    else:
        is_grouped = (1, *own.partial.counts.shape)[-2] not in (1, heads)
        is_misread = (own.mod.uses_query and moves_queries) or (own.mod.uses_head and is_grouped)
        if not (is_misread and can_read):
            return own
    _copies[source] = made = AttentionMask(source)
    return made


def refresh_attention() -> None:
    """Of every mask, since a mask is an argument of a call and need not belong to a module."""
    for each in list(_all_passes):
        each.refresh()


def _check_not_rounded(masks: Sequence[Mask], form: Form) -> None:
    align_last = form.align_last or form.page_size > 0
    for mask in masks:
        check_not_rounded(mask, form.causal, form.window, form.sinks, align_last)


class LiveAttentionMask(AttentionMask, torch.nn.Module):
    """What `AttentionMask(..., live=True)` makes. Its blocks are state, as a layout."""

    _shown: tuple[Tensor, int] | None = None  # in a state_dict, with its version

    def get_extra_state(self) -> Tensor:
        self._follow_writes()
        if self._shown is None:
            with torch.inference_mode(False):
                layout = torch.from_numpy(np.stack([mask.to_grid() for mask in self._masks]))
            self._shown = layout, layout._version
        return self._shown[0]

    def set_extra_state(self, state: Tensor) -> None:
        first = self._masks[0]
        self._replace(_masks_of_layout(state != 0, first.block, first.shape))

    def __setattr__(self, name: str, value: Any) -> None:
        """`functional_call` puts a state dict's entries here for the length of a call."""
        if name == "_extra_state" and not torch.equal(value.cpu() != 0, self.get_extra_state()):
            raise InputError("a live mask takes other blocks only from set or load_state_dict")
        super().__setattr__(name, value)

    def _load_from_state_dict(self, state: Any, prefix: str, *arguments: Any) -> None:
        """A checkpoint without blocks leaves those that the mask has."""
        if prefix + "_extra_state" in state:
            super()._load_from_state_dict(state, prefix, *arguments)

    def _replace(self, masks: tuple[Mask, ...]) -> None:
        super()._replace(masks)
        self._shown = None

    def _follow_writes(self) -> None:
        """Distributed checkpoints and averages write into the tensors of a state_dict."""
        if self._shown is not None and self._shown[0]._version != self._shown[1]:
            layout = self._shown[0]
            self.set_extra_state(layout)
            self._shown = layout, layout._version

    def __getstate__(self) -> dict[str, Any]:
        self._follow_writes()
        return {**super().__getstate__(), "_shown": None}


def of_numbers(numbers: tuple[int, ...], contents: str = "") -> AttentionMask:
    """The kernels of plain Masks live as long as the first of them."""
    first = _numbers.find(numbers[0])
    if isinstance(first, AttentionMask):
        return first
    if first is not None and numbers in first._attention:
        return first._attention[numbers]  # type: ignore[no-any-return]
    if contents:
        return _decoded(contents)
    masks = {number: _numbers.find(number) for number in numbers}
    if any(mask is None for mask in masks.values()):
        raise Error(
            "the attention mask that this graph was traced with is not in this process; make an "
            "equal one and keep it, or export with strict=False, which stores the mask"
        )
    # Copies make no cycle, whose collection could free device memory during a capture.
    copies = {number: copy.copy(mask) for number, mask in masks.items()}
    made = AttentionMask([copies[number] for number in numbers])
    return first._attention.setdefault(numbers, made)  # type: ignore[no-any-return]


def stored(numbers: Sequence[int]) -> tuple[list[int], str]:
    """The numbers and the contents for a program that is saved, with the blocks as they are now."""
    mask = of_numbers(tuple(numbers))
    mask._follow_writes()
    masks = mask._masks
    file = io.BytesIO()
    np.savez_compressed(
        file,
        sides=[masks[0].shape, masks[0].block],
        in_lists=mask._source == "device",
        entries=[-1 if each._entries is None else each._entries for each in masks],
        row_start=[each.row_start for each in masks],
        columns=np.concatenate([each.columns for each in masks]),
    )
    contents = base64.b64encode(file.getvalue()).decode()
    return [_decoded(contents)._number], contents


@functools.lru_cache(CACHED_MASKS)
def _decoded(contents: str) -> AttentionMask:
    with np.load(io.BytesIO(base64.b64decode(contents))) as arrays:
        (shape, block), starts = arrays["sides"].tolist(), arrays["row_start"]
        columns = np.split(arrays["columns"], starts[:-1, -1].cumsum())
        masks = [
            Mask.from_indices(shape, block, *lists)._with_entries(None if count < 0 else count)
            for *lists, count in zip(starts, columns, arrays["entries"].tolist(), strict=True)
        ]
        return AttentionMask._of_source(masks, "device" if arrays["in_lists"] else "baked")


def power_of_two(least: int) -> int:
    """Sizes are rounded up, so that a few kernels serve all calls."""
    return 1 << (max(least, 1) - 1).bit_length()


@functools.lru_cache(CACHED_MASKS)
def _typical(count: int, grid: tuple[int, int], block: Sides, per_row: int) -> AttentionMask:
    shape = [blocks * side for blocks, side in zip(grid, _native.pair("block", block), strict=True)]
    mask = patterns.uniform(shape, block, per_row / grid[1])
    return AttentionMask._of_source([mask] * count, "device")


def for_lists(
    indices: Sequence[int], keys: int, block: Sequence[int], density: float
) -> AttentionMask:
    """For lists of the shape (masks, rows, pitch). Its blocks only decide the choice of kernels."""
    (count, rows, pitch), (height, width) = indices, block
    cols = power_of_two(-(-keys // width))
    per_row = power_of_two(min(pitch, round(density * cols), cols))
    return _typical(count, (power_of_two(rows), cols), (height, width), per_row)


@functools.lru_cache(CACHED_MASKS)
def for_shape(count: int, shape: tuple[int, int], block: tuple[int, int]) -> AttentionMask:
    """For lists in decoding, where the exact shape decides a query's row."""
    mask = patterns.uniform(shape, block, TYPICAL_DENSITY)
    return AttentionMask._of_source([mask] * count, "device")


def _full_block(scores: int) -> int:
    """Blocks grow so that they stay few. The kernels skip what the edges hide within them."""
    side = _FULL_BLOCK
    while scores > _MOST_FULL_BLOCKS * side * side:
        side *= 2
    return side


@functools.lru_cache(CACHED_MASKS)
def _full(shape: tuple[int, int]) -> AttentionMask:
    return AttentionMask(patterns.uniform(shape, _full_block(shape[0] * shape[1]), 1))


@functools.lru_cache(CACHED_MASKS)
def _band(length: int, window: int, sinks: int) -> AttentionMask:
    side = _full_block(length * (2 * window + 2 * sinks))
    return AttentionMask(patterns.longformer((length, length), side, 2 * window, sinks))


def full(queries: int, keys: int, decodes: bool, window: int, sinks: int) -> AttentionMask:
    """All blocks; or those that matter, under a `window` that counts from the first key."""
    rows, cols = (max(_SHORTEST_FULL, power_of_two(n)) for n in (queries, keys))
    if decodes:
        return _full((1, cols))
    if window and _full_block(rows * cols) > _FULL_BLOCK and 8 * (window + sinks) < cols:
        return _band(max(rows, cols), window, sinks)
    return _full((rows, cols))
