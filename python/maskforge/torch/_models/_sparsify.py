"""`sparsify`: choosing a mask for each dense layer of a model."""

import dataclasses
from collections.abc import Mapping, Sequence

from torch import nn

from ... import _native
from ..._errors import InputError
from ..._mask import Mask, Sides
from .. import _blocks
from ._convert import Tie, convert, find_ties
from ._ranking import Scope, check_scope, check_share, strongest

_DEFAULT_BLOCK = 32


@dataclasses.dataclass(frozen=True)
class Report:
    """What `sparsify` did, by the layers' names. It prints as a table."""

    converted: dict[str, Mask]
    skipped: dict[str, str]  # with the reason

    def __str__(self) -> str:
        width = max(map(len, [*self.converted, *self.skipped]), default=0)
        lines = [
            f"{name:<{width}}  {mask.shape[0]}x{mask.shape[1]} in blocks of "
            f"{mask.block[0]}x{mask.block[1]}, {mask.density:.1%} stored"
            for name, mask in self.converted.items()
        ]
        lines += [f"{name:<{width}}  skipped: {reason}" for name, reason in self.skipped.items()]
        return "\n".join([*lines, f"{len(self.converted)} converted, {len(self.skipped)} skipped"])


def _masks_by_magnitude(
    ties: list[Tie], block: tuple[int, int], density: float, scope: Scope
) -> dict[Tie, Mask]:
    for tie in ties:
        if any(side < least for side, least in zip(tie.matrix.shape, block, strict=True)):
            tie.obstacle = "it is narrower than a block"
    ties = [tie for tie in ties if not tie.obstacle]
    scores = [_blocks.grid_norms(tie.matrix, block) for tie in ties]
    kept = strongest(scores, [len(own) for own in scores], density, scope)
    return {
        tie: Mask._of_places((tie.matrix.shape[0], tie.matrix.shape[1]), block, places)
        for tie, places in zip(ties, kept, strict=True)
    }


def _masks_from_zeros(ties: list[Tie], block: Sides | None, max_density: float) -> dict[Tie, Mask]:
    masks = {}
    for tie in ties:
        share = _blocks.count_non_zero(tie.matrix) / tie.matrix.numel()
        if share == 0:
            tie.obstacle = "it has no value but zero"
            continue
        if share > max_density:
            tie.obstacle = f"it is dense: {share:.1%} of its values are not zero"
            continue
        if block is None:
            mask = Mask(tie.matrix)
        else:
            grid = _blocks.non_zero_grid(tie.matrix, _native.pair("block", block))
            mask = Mask.from_grid(grid, block, tie.matrix.shape)
        if mask.density > max_density:
            tie.obstacle = f"it is dense: {mask.density:.1%} of its blocks are stored"
        else:
            masks[tie] = mask
    return masks


def _masks_as_given(ties: list[Tie], masks: Mapping[str, Mask]) -> dict[Tie, Mask]:
    by_name = {name: tie for tie in ties for name in tie.modules}
    chosen: dict[Tie, Mask] = {}
    for name, mask in masks.items():
        tie = by_name.get(name)
        if tie is None or tie.obstacle:
            reason = tie.obstacle if tie else "the model has no such dense layer"
            raise InputError(f"cannot convert {name!r}: {reason}")
        if not isinstance(mask, Mask) or tie.matrix.shape != mask.shape:
            raise InputError(f"{name!r} is {tuple(tie.matrix.shape)}, but got {mask!r:.80}")
        if chosen.setdefault(tie, mask) != mask:
            raise InputError(f"{name!r} is tied to a layer with another mask")
    for tie in ties:
        if tie not in chosen:
            tie.obstacle = tie.obstacle or "it was given no mask"
    return chosen


def sparsify(
    model: nn.Module,
    block: Sides | None = None,
    density: float | None = None,
    *,
    scope: Scope = "layer",
    masks: Mapping[str, Mask] | None = None,
    include: str | Sequence[str] = "*",
    exclude: str | Sequence[str] = (),
    max_density: float = 0.9,
) -> Report:
    """Swaps the model's `nn.Linear` and Hugging Face `Conv1D` layers for `BlockSparseLinear`.

    Tied layers stay tied. One that is tied to something else, such as an embedding, stays dense.
    So do routers and LoRA adapters, unless `include` or `masks` names them. Make the optimiser
    afterwards.

    Args:
        block: By default 32 with `density`, and otherwise detected for each layer.
        density: Keeps this share of the blocks, those of the largest norm. Without it, the blocks
            that are all zeros are dropped, so the model computes what it did.
        scope: Whether `density` holds for each layer, or for all together.
        masks: In place of `block` and `density`: the mask of each layer to convert, by its name.
        include, exclude: Shell patterns for the names of layers, or of modules that hold them.
        max_density: Without `density`, layers with more of their blocks stored stay dense.
    """
    check_scope(scope)
    check_share("max_density", max_density)
    ties = find_ties(
        model, include, exclude, is_pruned=density is not None, is_masked=masks is not None
    )
    open_ties = [tie for tie in ties if not tie.obstacle]
    if masks is not None:
        if block is not None or density is not None:
            raise InputError("give either masks, or block and density")
        chosen = _masks_as_given(ties, masks)
    elif density is not None:
        check_share("the density", density)
        sides = _native.pair("block", _DEFAULT_BLOCK if block is None else block)
        chosen = _masks_by_magnitude(open_ties, sides, density, scope)
    else:
        chosen = _masks_from_zeros(open_ties, block, max_density)

    report = Report(
        {name: mask for tie, mask in chosen.items() for name in tie.modules},
        {name: tie.obstacle for tie in ties if tie.obstacle for name in tie.modules},
    )
    convert(model, chosen)
    return report
