"""One-shot pruning with calibration data. The model is not changed until `Outcome.write`."""

import collections
import dataclasses
from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import nn

from ... import _native
from ..._errors import InputError
from ..._mask import Mask
from .. import _blocks
from .._models._convert import Tie
from .._models._ranking import Scope, strongest
from .._models._report import Pruned, grouped
from . import _architectures, _permutation
from ._architectures import RESIDUAL, Axis
from ._calls import evaluating, prediction_of, run, widened
from ._layerwise import Layerwise
from ._pattern import Pattern, block_sums
from ._permutation import Permutation
from ._progress import progress_bar
from ._quality import Quality, measure
from ._replay import Fit, Replay, find_blocks
from ._residual import keep_visible_order
from ._resume import Store, fingerprint
from ._survey import Usage, survey

Permute = bool | Literal["residual"]
_DENSITY_STEPS = 20  # a limit on the loss is met with a multiple of one over this


@dataclasses.dataclass(frozen=True)
class Options:
    block: tuple[int, int]
    two_of_four: bool
    scope: Scope
    permute: Permute


@dataclasses.dataclass
class Outcome:
    density: float
    fits: dict[Usage, Fit]
    permutation: Permutation
    notes: list[str]
    quality: Quality | None = None

    def weights(self, block: tuple[int, int]) -> dict[Tie, Pruned]:
        """The norm that is kept is that of the dense values, before they are refitted."""
        found = {}
        for usage, fit in self.fits.items():
            dense = widened(usage.tie.matrix)
            kept = dense * (fit.weight.to(dense.device) != 0)
            mask = Mask.from_grid(fit.grid, block, dense.shape)
            found[usage.tie] = Pruned(mask, float(dense.norm()), float(kept.norm()))
        return found

    def write(self, model: nn.Module) -> None:
        """Puts the pruned values into the dense layers, and permutes the model."""
        for usage, fit in self.fits.items():
            with torch.inference_mode(usage.tie.matrix.is_inference()), torch.no_grad():
                usage.tie.matrix.copy_(fit.weight)
                if usage.bias is not None and fit.bias is not None:
                    usage.bias.copy_(fit.bias)
        self.permutation.apply()
        for axis, order in self.permutation.by_axis.items():
            if axis.kind == RESIDUAL:
                keep_visible_order(model, order)


def _usable_axes(model: nn.Module, usages: Sequence[Usage], permute: Permute) -> list[Axis]:
    """An inner axis is left alone if a layer on it is not pruned, or is shared with another."""
    if not permute:
        return []
    layers = [usage.tie.first for usage in usages if len(usage.tie.modules) == 1]
    pruned = {id(tensor) for layer in layers for tensor in layer.parameters()}
    axes = [
        axis
        for axis in _architectures.inner_axes(model)
        if all(id(member.tensor) in pruned for member in axis.members)
    ]
    claims = collections.Counter(
        (id(each.tensor), each.dim, int(each.positions[0, 0]))
        for axis in axes
        for each in axis.members
    )
    axes = [
        axis
        for axis in axes
        if all(claims[id(m.tensor), m.dim, int(m.positions[0, 0])] == 1 for m in axis.members)
    ]
    if permute == "residual" and (residual := _architectures.residual_axis(model)):
        axes.append(residual)
    return axes


class OneShot:
    def __init__(
        self,
        model: nn.Module,
        calls: list[Any],
        held_out: list[Any],
        options: Options,
        progress: bool,
    ) -> None:
        self._model, self._calls, self._held_out = model, calls, held_out
        self._options, self._progress = options, progress
        self._store = Store()
        self.usages: list[Usage] = []
        self.notes: list[str] = []

    def run(
        self,
        ties: Sequence[Tie],
        density: float,
        max_loss: float | None,
        checkpoint: _native.Path | None,
    ) -> Outcome:
        """It has no fit for a tie whose inputs could not be recorded."""
        if not ties:
            raise InputError("the model has no layer to prune; sparsify(model) says why")
        if max_loss is not None:
            self._check_limit(max_loss)
        elif self._held_out:
            with evaluating(self._model):  # so that a bad call fails before the work
                prediction_of(run(self._model, self._held_out[0]))
        if checkpoint is not None:
            settings = self._options, density, [list(tie.modules) for tie in ties]
            self._store = Store.open(checkpoint, fingerprint(self._model, self._calls, settings))
        self.prepare([tie for tie in ties if _architectures.is_linear(tie.first)])
        seen = {usage.tie for usage in self.usages}
        if unseen := [next(iter(tie.modules)) for tie in ties if tie not in seen]:
            names = ", ".join(grouped(unseen))
            if max_loss is not None:
                raise InputError(
                    f"max_loss cannot allow for layers whose inputs are not recorded: {names}. "
                    "Exclude them, or give a density"
                )
            self.notes.append(
                f"Pruned by magnitude, since no inputs could be recorded for them: {names}."
            )
        outcome = self.prune(density) if max_loss is None else self._prune_within(max_loss)
        outcome.notes += self.notes
        if not self._held_out:
            outcome.notes.append("The quality was not measured, since no call was held out.")
        return outcome

    def prepare(self, ties: Sequence[Tie]) -> None:
        """Afterwards `usages` has the layers that got inputs, which are all that it can prune."""
        with evaluating(self._model):
            with progress_bar("surveying", len(self._calls), "call", self._progress) as bar:
                self.usages, trouble = survey(self._model, ties, self._calls, bar.update)
            self._blocks = find_blocks(self._model, self._calls[0], self.usages)
        self._axes = _usable_axes(self._model, self.usages, self._options.permute)
        if trouble:
            self.notes.append(f"All outputs of a layer count alike, since {trouble}.")
        if few := [each.name for each in self.usages if each.is_underdetermined]:
            self.notes.append(
                f"More calls are needed, since these layers saw fewer tokens than they have "
                f"inputs: {', '.join(grouped(few))}."
            )

    def quality(self, fits: dict[Usage, Fit]) -> Quality | None:
        pruned = Replay(self._model, self._held_out, self.usages, memoize=False)
        pruned.fits = fits
        with evaluating(self._model):
            return measure(self._model, self._held_out, lambda number: pruned.run(number, {}))

    def _patterns(self, density: float) -> dict[Usage, Pattern]:
        block, shares = self._options.block, [density] * len(self.usages)
        if self._options.scope == "global":
            grids = (block_sums(usage.saliency(), block) for usage in self.usages)
            scores = [_blocks.on_host(grid.flatten()) for grid in grids]
            kept = strongest(scores, [len(own) for own in scores], density, "global")
            shares = [len(own) / len(every) for own, every in zip(kept, scores, strict=True)]
        return {
            usage: Pattern(block, share, self._options.two_of_four)
            for usage, share in zip(self.usages, shares, strict=True)
        }

    def _permutation(
        self, patterns: dict[Usage, Pattern], store: Store
    ) -> tuple[Permutation, list[str]]:
        """A resumed run keeps the order under which its finished layers were pruned."""
        if (saved := store.load("orders")) is None:
            found = _permutation.search(self._axes, patterns)
            sound = _permutation.verified(found, self._model, self._calls[0]).by_axis
            saved = {
                str(self._axes.index(axis)): order if axis in sound else order[:0]
                for axis, order in found.by_axis.items()
            }
            store.save("orders", saved)
        orders = {self._axes[int(key)]: saved[key] for key in sorted(saved, key=int)}
        permutation = Permutation({axis: own for axis, own in orders.items() if len(own)})
        refused = dict.fromkeys(axis.kind for axis, own in orders.items() if not len(own))
        notes = [f"Permuted: {', '.join(permutation.kinds)}."] if permutation.kinds else []
        if refused:
            notes.append(f"Not permuted, since the outputs would change: {', '.join(refused)}.")
        if self._options.permute and not self._axes:
            notes.append("Not permuted: no known MLP or attention has all its layers pruned.")
        elif self._options.permute == "residual" and self._axes[-1].kind != RESIDUAL:
            notes.append(f"Not permuted, since the architecture is unknown: {RESIDUAL}.")
        return permutation, notes

    def prune(self, density: float) -> Outcome:
        store, title = self._store.part(f"{density:g}"), f"pruning to {density:g}"
        layerwise = Layerwise(self._model, self._calls, self.usages, self._blocks)
        with (
            evaluating(self._model),
            progress_bar(title, len(self.usages), "layer", self._progress) as bar,
        ):
            patterns = self._patterns(density)
            permutation, notes = self._permutation(patterns, store)
            fits = layerwise.fit(patterns, permutation, store, bar.update)
        return Outcome(density, fits, permutation, notes, self.quality(fits))

    def _check_limit(self, max_loss: float) -> None:
        if not self._held_out:
            raise InputError("max_loss needs held-out calls; give held_out, or two calls or more")
        quality = self.quality({})
        if quality is None or quality.loss_before is None:
            raise InputError("max_loss needs a model that returns a loss; put labels in the calls")
        if not quality.loss_before <= max_loss:
            raise InputError(
                f"max_loss is {max_loss:g}, but the dense model's loss on the held-out calls is "
                f"already {quality.loss_before:.4g}"
            )

    def _prune_within(self, max_loss: float) -> Outcome:
        """Bisects, on the assumption that the loss falls as the density rises."""
        best, nearest = None, ""
        failing, passing = 0, _DENSITY_STEPS + self._options.two_of_four
        while passing - failing > 1:
            middle = (failing + passing) // 2
            outcome = self.prune(middle / _DENSITY_STEPS)
            assert outcome.quality and outcome.quality.loss_after is not None
            if outcome.quality.loss_after <= max_loss:
                best, passing = outcome, middle
            else:
                failing = middle
                nearest = f"{outcome.density:g} gives {outcome.quality.loss_after:.4g}"
            del outcome
        if best is None:
            raise InputError(
                f"no density keeps the loss within {max_loss:g}: {nearest}. Raise max_loss, or "
                "use smaller blocks or more calls"
            )
        best.notes.append(
            f"Density {best.density:g} is the lowest, in steps of {1 / _DENSITY_STEPS:g}, with a "
            f"loss within {max_loss:g}."
        )
        return best
