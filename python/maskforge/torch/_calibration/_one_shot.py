"""One-shot pruning with calibration data. The model is as it was until `Outcome.write`."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from torch import nn

from ... import _native, _progress
from ..._errors import InputError
from ..._mask import Mask
from .. import _blocks
from .._models._convert import Tie
from .._models._magnitude import by_magnitude, dropped_zeroed, zero_dropped
from .._models._ranking import Scope, strongest
from .._models._report import Pruned, grouped
from ._architectures import RESIDUAL
from ._bases import in_bases
from ._calls import evaluating, prediction_of, run, widened
from ._channels import Channels, Permute
from ._equivalence import overwrite
from ._layerwise import Layerwise
from ._pattern import Pattern, block_sums
from ._permutation import Permutation
from ._quality import Quality, measure
from ._replay import Fit, Replay, find_blocks
from ._resume import Store, fingerprint
from ._survey import Usage, survey

_DENSITY_STEPS = 20  # a limit on the loss is met with a multiple of one over this


@dataclasses.dataclass(frozen=True)
class Options:
    pattern: Pattern
    scope: Scope
    permute: Permute


@dataclasses.dataclass
class Outcome:
    pattern: Pattern
    fits: dict[Usage, Fit]
    unfitted: dict[Tie, Pruned]  # by magnitude
    weights: dict[Tie, Pruned]  # of both kinds
    permutation: Permutation
    notes: list[str]
    quality: Quality | None

    def write(self, model: nn.Module) -> None:
        """Puts the pruned values, which hold the heads' new bases, into the dense layers."""
        zero_dropped(self.unfitted, self.pattern.two_of_four)
        for usage, fit in self.fits.items():
            overwrite(usage.tie.matrix, fit.weight)
            if usage.bias is not None and fit.bias is not None:
                overwrite(usage.bias, fit.bias)
        self.permutation.apply()
        for axis, order in self.permutation.by_axis.items():
            if axis.kind == RESIDUAL:
                config: Any = model.config
                former = getattr(config, "maskforge_residual_order", range(axis.size))
                config.maskforge_residual_order = [former[channel] for channel in order.tolist()]


def _pruned(usage: Usage, fit: Fit, block: tuple[int, int]) -> Pruned:
    """The norm that is kept is that of the dense values, before they are refitted."""
    dense = widened(usage.tie.matrix)
    kept = dense * (fit.weight.to(dense.device) != 0)
    mask = Mask.from_grid(fit.grid, block, dense.shape)
    return Pruned(mask, float(dense.norm()), float(kept.norm()))


class OneShot:
    def __init__(
        self,
        model: nn.Module,
        ties: Sequence[Tie],
        calls: list[Any],
        held_out: list[Any],
        options: Options,
        progress: bool,
    ) -> None:
        self._model, self._ties, self._calls, self._held_out = model, ties, calls, held_out
        self._options, self._progress = options, progress
        self._store = Store()
        self._usages: list[Usage] = []
        self._unseen: list[Tie] = []
        self._notes: list[str] = []

    def run(self, max_loss: float | None, checkpoint: _native.Path | None) -> Outcome:
        ties, density = self._ties, self._options.pattern.density
        with evaluating(self._model):
            if max_loss is not None:
                self._check_limit(max_loss)
            elif self._held_out:  # so that a bad call fails before the work
                prediction_of(run(self._model, self._held_out[0]))
            if checkpoint is not None:
                settings = self._options, [list(tie.modules) for tie in ties]
                owner = fingerprint(self._model, self._calls, settings)
                self._store = Store.open(checkpoint, owner)
            drops_blocks = density < 1 or max_loss is not None
            self._prepare(drops_blocks)
            outcome = self._prune(density) if max_loss is None else self._prune_within(max_loss)
        outcome.notes += self._notes
        if not self._held_out:
            outcome.notes.append("The quality was not measured, since no call was held out.")
        return outcome

    def _prepare(self, drops_blocks: bool) -> None:
        model, calls, ties = self._model, self._calls, self._ties
        self._channels = Channels(model, calls, ties, drops_blocks and self._options.permute)
        passes = 2 if self._channels.heads else 1
        with _progress.bar("surveying", passes * len(calls), self._progress) as advance:
            self._channels.choose_bases(self._store, advance)
            with in_bases(self._channels.bases):
                self._usages, trouble = survey(model, ties, calls, advance)
        self._blocks = find_blocks(model, calls[0], self._usages)
        if trouble:
            self._notes.append(f"All outputs of a layer count alike, since {trouble}.")
        if few := [each.name for each in self._usages if each.is_underdetermined]:
            self._notes.append(
                "More calls are needed, since these layers saw fewer tokens than they have "
                f"inputs: {', '.join(grouped(few))}."
            )
        seen = {usage.tie for usage in self._usages}
        self._unseen = [tie for tie in self._ties if tie not in seen]
        if names := ", ".join(grouped(next(iter(tie.modules)) for tie in self._unseen)):
            self._notes.append(f"Pruned by magnitude, since no call reaches them: {names}.")

    def _quality(self, fits: dict[Usage, Fit], unfitted: dict[Tie, Pruned]) -> Quality | None:
        replay = Replay(self._model, self._held_out, self._usages, fits, memoize=False)

        def pruned(number: int) -> Any:
            with dropped_zeroed(unfitted, self._options.pattern.two_of_four):
                return replay.run(number, {})

        return measure(self._model, self._held_out, pruned)

    def _patterns(self, density: float) -> dict[Usage, Pattern]:
        block, shares = self._options.pattern.block, [density] * len(self._usages)
        if self._options.scope == "global":
            grids = (block_sums(usage.saliency(), block) for usage in self._usages)
            scores = [_blocks.on_host(grid.flatten()) for grid in grids]
            kept = strongest(scores, [len(own) for own in scores], density, "global")
            shares = [len(own) / len(every) for own, every in zip(kept, scores, strict=True)]
        return {
            usage: dataclasses.replace(self._options.pattern, density=share)
            for usage, share in zip(self._usages, shares, strict=True)
        }

    def _prune(self, density: float) -> Outcome:
        store, title = self._store.part(f"{density:g}"), f"pruning to {density:g}"
        pattern = dataclasses.replace(self._options.pattern, density=density)
        layerwise = Layerwise(self._model, self._calls, self._usages, self._blocks)
        with (
            _progress.bar(title, len(self._usages), self._progress) as advance,
            in_bases(self._channels.bases),
        ):
            patterns = self._patterns(density)
            permutation, notes = self._channels.choose_orders(patterns, store)
            fits = layerwise.fit(patterns, permutation, store, advance)
            fitted = {own.tie: _pruned(own, fit, pattern.block) for own, fit in fits.items()}
        unfitted = by_magnitude(self._unseen, pattern, self._options.scope)
        weights = {tie: fitted.get(tie) or unfitted[tie] for tie in self._ties}
        quality = self._quality(fits, unfitted)
        return Outcome(pattern, fits, unfitted, weights, permutation, notes, quality)

    def _check_limit(self, max_loss: float) -> None:
        if not self._held_out:
            raise InputError("max_loss needs held-out calls; give held_out, or two calls or more")
        quality = self._quality({}, {})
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
        failing, passing = 0, _DENSITY_STEPS + self._options.pattern.two_of_four
        while passing - failing > 1:
            middle = (failing + passing) // 2
            outcome = self._prune(middle / _DENSITY_STEPS)
            assert outcome.quality and outcome.quality.loss_after is not None
            if outcome.quality.loss_after <= max_loss:
                best, passing = outcome, middle
            else:
                failing = middle
                nearest = f"{outcome.pattern.density:g} gives {outcome.quality.loss_after:.4g}"
            del outcome
        if best is None:
            raise InputError(
                f"no density keeps the loss within {max_loss:g}: {nearest}. Raise max_loss, or "
                "use smaller blocks or more calls"
            )
        best.notes.append(
            f"Density {best.pattern.density:g} is the lowest, in steps of {1 / _DENSITY_STEPS:g}, "
            f"with a loss within {max_loss:g}."
        )
        return best
