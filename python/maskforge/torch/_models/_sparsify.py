"""`sparsify`: choosing a mask for each dense layer of a model."""

import collections
import functools
import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

from torch import nn

from ... import _native
from ..._errors import InputError
from ..._mask import Mask, Sides
from .. import _blocks
from .._calibration._architectures import is_linear
from .._calibration._calls import split_calls
from .._calibration._channels import Permute
from .._calibration._one_shot import OneShot, Options
from .._calibration._pattern import Pattern
from .._calibration._stand_ins import stacked, stand_ins
from .._convolution._norms import fold, foldable
from .._experts import GroupedLinear
from .._layer import BlockSparseLinear
from ._convert import Tie, convert, find_ties
from ._magnitude import by_magnitude, zero_dropped
from ._ranking import Scope, check_scope, check_share
from ._report import Pruned, Report, other_weights
from ._speed import Speed
from ._ties import is_convolution

_DEFAULT_BLOCK = 32
_WITHOUT_DATA = (
    "Pruned by magnitude alone, which ruins a trained model unless it is trained again. To keep it "
    "working, pass `calibration`."
)
_WITHIN_BLOCKS = (
    "The {} zeros lie within stored blocks. A GPU skips them in float16 and bfloat16 once the "
    "layers are frozen, as by `tune(freeze=True)` or `fuse`."
)
_KEPT = (
    "Pruned zeros within blocks get no gradient, unless a layer's `keeps_zeros` is set to False."
)
_TOO_WIDE = (
    "Some weights have 2:4 or unstructured zeros, which a GPU skips within blocks only in float16 "
    "and bfloat16. For that, cast the model before sparsify."
)


def _wide_enough(ties: list[Tie], block: tuple[int, int]) -> list[Tie]:
    for tie in ties:
        tie.width = block[1]
        sides = tie.first.weight.shape[:2] if is_convolution(tie.first) else tie.matrix.shape
        if any(side < least for side, least in zip(sides, block, strict=True)):
            tie.obstacle = "it is narrower than a block"
    return [tie for tie in ties if not tie.obstacle]


def _blocks_of(tie: Tie, block: Sides) -> Mask:
    tie.width = _native.pair("block", block)[1]
    grid = _blocks.non_zero_grid(tie.matrix, _native.pair("block", block))
    return Mask.from_grid(grid, block, tie.matrix.shape)


def _zeros_within(tie: Tie, mask: Mask) -> str:
    """What they are called, if kernels can skip them."""
    if tie.matrix.itemsize != 2 or not is_linear(tie.first):
        return ""
    found = _blocks.zero_pattern(_blocks.gather(tie.matrix.detach(), mask, mask.blocks), mask)
    return "2:4" if "two_of_four" in found else "unstructured" if found else ""


def _is_scattered(tie: Tie) -> bool:
    return is_linear(tie.first) and _blocks.is_scattered(tie.matrix)


def _detected_blocks(tie: Tie) -> Mask:
    if tie.first.weight.itemsize == 2 and _is_scattered(tie):
        tiles = _blocks_of(tie, _blocks.FINE_SIDE)
        if _zeros_within(tie, tiles):
            return tiles
    mask = Mask(tie.matrix)
    if is_convolution(tie.first):  # whose blocks must not straddle taps
        return Mask(tie.matrix, (mask.block[0], math.gcd(mask.block[1], tie.first.in_channels)))
    return mask


def _masks_from_zeros(
    ties: list[Tie], block: Sides | None, max_density: float
) -> tuple[dict[Tie, Mask], dict[Tie, str]]:
    """With the kind of zeros for those that have some within their blocks."""
    masks, kinds = {}, {}
    for tie in ties:
        share = _blocks.count_non_zero(tie.matrix) / tie.matrix.numel()
        if share == 0:
            tie.obstacle = "it has no value but zero"
            continue
        if share > max_density:
            tie.obstacle = f"it is dense: {share:.1%} of its values are not zero"
            continue
        mask = _detected_blocks(tie) if block is None else _blocks_of(tie, block)
        if kind := _zeros_within(tie, mask):
            kinds[tie] = kind
        if mask.density > max_density and not kind:
            tie.obstacle = f"it is dense: {mask.density:.1%} of its blocks are stored"
        else:
            masks[tie] = mask
    return masks, kinds


def _masks_as_given(ties: list[Tie], masks: Mapping[str, Mask]) -> dict[Tie, Mask]:
    by_name = {name: tie for tie in ties for name in tie.modules}
    chosen: dict[Tie, Mask] = {}
    for name, mask in masks.items():
        tie = by_name.get(name)
        if tie is None or tie.obstacle:
            reason = tie.obstacle if tie else "the model has no such dense layer"
            raise InputError(f"cannot convert {name!r}: {reason}")
        tie.width = mask.block[1] if isinstance(mask, Mask) else 1
        if not isinstance(mask, Mask) or tie.matrix.shape != mask.shape:
            shape = f"{tuple(tie.matrix.shape)}"
            if is_convolution(tie.first):
                shape = f"{tuple(tie.first.weight.shape)}, which `as_matrix` makes {shape}"
            raise InputError(f"{name!r} is {shape}, but got {mask!r:.80}")
        if chosen.setdefault(tie, mask) != mask:
            raise InputError(f"{name!r} is tied to a layer with another mask")
    for tie in ties:
        if tie not in chosen:
            tie.obstacle = tie.obstacle or "it was given no mask"
    return chosen


def _check_arguments(
    block: Sides | None,
    density: float | None,
    masks: Mapping[str, Mask] | None,
    pattern: str | None,
    permute: Permute,
    calibration: Any,
    with_data: Mapping[str, Any],
) -> None:
    max_loss = with_data["max_loss"]
    if masks is not None and any(each is not None for each in (block, density)):
        raise InputError("give either masks, or block and density")
    if masks is not None and any(each is not None for each in (pattern, calibration)):
        raise InputError("masks leave nothing to choose; give no pattern or calibration with them")
    if density is not None:
        check_share("the density", density)
    if pattern not in (None, "2:4"):
        raise InputError(f"unknown pattern {pattern!r}; use '2:4'")
    if pattern and block is not None and (width := _native.pair("block", block)[1]) % 4:
        raise InputError(f"2:4 needs blocks whose width is a multiple of 4, and not {width}")
    if permute not in (True, False, "residual"):
        raise InputError(f"permute is {permute!r}; use True, False or 'residual'")
    if calibration is None:
        for name, value in {**with_data, "permute": permute == "residual" or None}.items():
            if value is not None:
                raise InputError(f"{name} needs data; pass calibration, a list of calls")
    elif density is None and max_loss is None and pattern is None:
        raise InputError("calibration needs a goal; give density, max_loss or pattern")
    if density is not None and max_loss is not None:
        raise InputError("give either density or max_loss")


def _check_any_open(ties: Sequence[Tie]) -> None:
    if all(tie.obstacle for tie in ties):
        example = f"; {next(iter(ties[0].modules))} stays dense: {ties[0].obstacle}" if ties else ""
        raise InputError(f"the model has no layer to prune{example}")


def _largest_kind(chosen: Mapping[Tie, Pruned], two_of_four: bool) -> Speed | None:
    """A layer of the shape that holds the most weights."""
    kinds = collections.defaultdict(list)
    for tie, pruned in chosen.items():
        if is_linear(tie.first) and tie.matrix.device.type in ("cpu", "cuda"):
            kinds[pruned.mask.shape].append(tie)
    if not kinds:
        return None
    ties = kinds[max(kinds, key=lambda shape: math.prod(shape) * len(kinds[shape]))]
    tie = sorted(ties, key=lambda each: chosen[each].mask.blocks)[len(ties) // 2]
    return Speed(chosen[tie].mask, tie.matrix.device, tie.matrix.dtype, two_of_four)


def _dropped(tie: Tie, pruned: Pruned) -> int:
    if is_convolution(tie.first):
        return pruned.dropped(math.prod(tie.first.kernel_size), tie.first.in_channels)
    return pruned.dropped()


def _frozen_norms(model: nn.Module, chosen: Mapping[Tie, Pruned]) -> dict[str, str]:
    """Those to fold, each with its convolution."""
    alone = (tie for tie in chosen if len(tie.modules) == 1 and is_convolution(tie.first))
    names = [name for tie in alone for name in tie.modules if not tie.first.weight.is_meta]
    return {norm: name for name, norm in foldable(model, names).items()}


def _convert_and_report(
    model: nn.Module,
    ties: list[Tie],
    chosen: Mapping[Tie, Pruned],
    fold_norms: bool,
    write: Callable[[], None] | None,
    keeps_zeros: bool | None,
    notes: Sequence[str],
    **more: Any,
) -> Report:
    """The only step that changes the model for good. `write` gives the layers their new values.

    If `keeps_zeros` is None, each layer's values decide it.
    """
    weights = {name: pruned for tie, pruned in chosen.items() for name in tie.modules}
    skipped = {name: tie.obstacle for tie in ties if tie.obstacle for name in tie.modules}
    keeping = []
    before = sum(each.numel() for each in model.parameters())
    dropped = sum(_dropped(tie, pruned) for tie, pruned in chosen.items())
    folded = _frozen_norms(model, chosen) if fold_norms else {}
    try:
        if write:
            write()
        convert(model, {tie: pruned.mask for tie, pruned in chosen.items()})
        for name, layer in model.named_modules():
            if name in weights and isinstance(layer, BlockSparseLinear | GroupedLinear):
                layer._holder().keeps_zeros = keeps_zeros
                keeping.append(layer.keeps_zeros)
        dropped += sum(each.numel() for each in model.parameters())
        for norm, convolution in folded.items():
            fold(model, convolution, norm)
        dropped -= sum(each.numel() for each in model.parameters())
    except BaseException:
        message = "sparsify stopped while it was changing the model; load the model again"
        warnings.warn(message, RuntimeWarning, stacklevel=3)
        raise
    return Report(
        {name: pruned.mask for name, pruned in weights.items()},
        skipped,
        folded=folded,
        other_weights=other_weights(model, skipped, before),
        parameters_before=before,
        parameters_after=before - dropped,
        notes=(*notes, *([_KEPT] if any(keeping) else [])),
        _weights=weights,
        **more,
    )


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
    fold_norms: bool = True,
    pattern: Literal["2:4"] | None = None,
    calibration: Any = None,
    held_out: Any = None,
    max_loss: float | None = None,
    permute: Permute = True,
    checkpoint: _native.Path | None = None,
    progress: bool = True,
) -> Report:
    """Swaps the model's `nn.Linear` and Hugging Face `Conv1D` layers for `BlockSparseLinear`.

    `nn.Conv1d` and `nn.Conv2d` become block-sparse too, but not with `calibration` or `pattern`.
    Tied layers stay tied. One that is tied to something else, such as an embedding, stays dense.
    So do routers and LoRA adapters, unless `include` or `masks` names them. Make the optimiser
    afterwards. docs/pruning.md describes pruning with data.

    Args:
        block: By default 32 when pruning, and otherwise detected for each layer. Weights of
            16 bits that are 2:4 or unstructured get blocks of 64, with their zeros inside.
        density: Keeps this share of the blocks: without `calibration`, those of the largest norm.
            With no density, pattern or limit, the blocks that are all zeros are dropped, so the
            model computes what it did.
        scope: Whether `density` holds for each layer, or for all together.
        masks: In place of `block` and `density`: the mask of each layer to convert, by its name.
        include, exclude: Shell patterns for the names of layers, or of modules that hold them.
        max_density: Without `density`, layers with more of their blocks stored stay dense,
            unless kernels can skip the zeros within those.
        fold_norms: A batch norm in evaluation mode that alone reads a converted convolution's
            output becomes part of that convolution.
        pattern: "2:4" also zeroes two of every four neighbours in each row of the stored blocks.
        calibration: Calls of the model, as `tune` takes them, best with labels. Blocks are then
            chosen, and weights refitted, so that each layer's outputs change least.
        held_out: The calls on which the result is measured; by default the last eighth of
            `calibration`, which is then not pruned with. `[]` is none.
        max_loss: In place of `density`: finds the lowest with at most this held-out loss.
        permute: Whether calibration may reorder channels within MLPs and heads, which keeps the
            model's function. "residual" also reorders the residual stream.
        checkpoint: A folder for finished layers, from which the same call goes on.
        progress: Draws bars on standard error while it calibrates.
    """
    check_scope(scope)
    check_share("max_density", max_density)
    with_data = {"held_out": held_out, "max_loss": max_loss, "checkpoint": checkpoint}
    _check_arguments(block, density, masks, pattern, permute, calibration, with_data)
    is_pruned = any(each is not None for each in (density, pattern, max_loss))
    ties = find_ties(
        model,
        include,
        exclude,
        is_pruned=is_pruned,
        is_masked=masks is not None,
        convolutions=calibration is None and pattern is None,
    )
    open_ties = [tie for tie in ties if not tie.obstacle]
    if not is_pruned:
        kinds: dict[Tie, str] = {}
        remarks = []
        if masks is None:
            found, kinds = _masks_from_zeros(open_ties, block, max_density)
            if any(tie.first.weight.itemsize > 2 and _is_scattered(tie) for tie in open_ties):
                remarks.append(_TOO_WIDE)
            chosen = {tie: Pruned(mask, 1, 1) for tie, mask in found.items()}
        else:
            chosen = {tie: Pruned(mask) for tie, mask in _masks_as_given(ties, masks).items()}
        names = " and ".join(sorted({*kinds.values()}))
        remarks += [_WITHIN_BLOCKS.format(names)] if kinds else []
        keeps = None if masks is None else False
        return _convert_and_report(model, ties, chosen, fold_norms, None, keeps, remarks)

    sides = _native.pair("block", _DEFAULT_BLOCK if block is None else block)
    goal = Pattern(sides, 1.0 if density is None else density, pattern is not None)
    open_ties, write, quality = _wide_enough(open_ties, sides), None, None
    if calibration is None:
        chosen = by_magnitude(open_ties, goal, scope)
        notes = [_WITHOUT_DATA] if chosen and (goal.density < 1 or pattern) else []
        if notes and any(is_convolution(tie.first) for tie in chosen):
            notes[0] += " That prunes only the linear layers."
        if pattern:
            write = functools.partial(zero_dropped, chosen, two_of_four=True)
    else:
        calls = split_calls("calibration", calibration, held_out)
        _check_any_open(ties)
        with stand_ins(model, open_ties) as parts:
            layers = [layer for own in parts.values() for layer in own]
            one_shot = OneShot(model, layers, *calls, Options(goal, scope, permute), progress)
            outcome = one_shot.run(max_loss, checkpoint)
        chosen = {tie: stacked([outcome.weights[each] for each in parts[tie]]) for tie in parts}
        notes, quality = outcome.notes, outcome.quality
        write = functools.partial(outcome.write, model)
    notes += [_WITHIN_BLOCKS.format("2:4")] if pattern and chosen else []
    speed = _largest_kind(chosen, goal.two_of_four)
    more = {"quality": quality, "_speed": speed}
    # Without a pattern, the kept blocks may still have the zeros of an earlier pruning.
    keeps = True if pattern else None
    return _convert_and_report(model, ties, chosen, fold_norms, write, keeps, notes, **more)
