"""Choosing how a model's channels are arranged for pruning, and saying what was done."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Literal

from torch import Tensor, nn

from .._models._convert import Tie
from ._architectures import KEYS, RESIDUAL, VALUES, Axis, axes_within, residual_axis
from ._bases import HeadMoments, in_bases
from ._equivalence import sound_axes
from ._pattern import Pattern
from ._permutation import Permutation, search
from ._resume import Store
from ._survey import Usage, survey

Permute = bool | Literal["residual"]


def _kinds(axes: Sequence[Axis]) -> str:
    return ", ".join(dict.fromkeys(axis.kind for axis in axes))


class Channels:
    """A resumed run keeps the bases and orders under which its finished layers were pruned."""

    def __init__(
        self, model: nn.Module, calls: Sequence[Any], ties: Sequence[Tie], permute: Permute
    ) -> None:
        self._model, self._calls, self._ties, self._permute = model, calls, ties, permute
        layers = [tie.first for tie in ties if len(tie.modules) == 1]
        self._axes = axes_within(model, layers) if permute else []
        if permute == "residual" and (residual := residual_axis(model)):
            self._axes.append(residual)
        self.heads = [axis for axis in self._axes if axis.kind in (KEYS, VALUES)]
        self.bases: dict[Axis, Tensor] = {}

    def _kept(
        self, store: Store, name: str, find: Callable[[], Mapping[Axis, Tensor]]
    ) -> dict[Axis, Tensor]:
        if (saved := store.load(name)) is None:
            saved = {str(self._axes.index(axis)): own for axis, own in find().items()}
            store.save(name, saved)
        return {self._axes[int(key)]: saved[key] for key in sorted(saved, key=int)}

    def choose_bases(self, store: Store, advance: Callable[[int], None]) -> None:
        def find() -> dict[Axis, Tensor]:
            moments = HeadMoments(self.heads)
            survey(self._model, self._ties, self._calls, advance, moments.observe)
            found = moments.bases()

            def only(axes: Sequence[Axis]) -> dict[Axis, Tensor]:
                return {axis: found[axis] for axis in axes}

            return only(
                sound_axes(self._model, self._calls[0], [*found], lambda own: in_bases(only(own)))
            )

        if store.has("bases"):
            advance(len(self._calls))
        self.bases = self._kept(store, "bases", find) if self.heads else {}

    def choose_orders(
        self, patterns: Mapping[Usage, Pattern], store: Store
    ) -> tuple[Permutation, list[str]]:
        """With notes for the report. The model must be in its new bases."""
        fitted = {id(each) for usage in patterns for each in usage.tie.first.parameters()}
        axes = [
            axis
            for axis in self._axes
            if all(id(each.tensor) in fitted for each in axis.members)
            or (axis.kind == RESIDUAL and len(patterns) == len(self._ties))
        ]

        def find() -> dict[Axis, Tensor]:
            """An axis that failed the check gets an empty order."""
            found = search(axes, patterns)
            sound = sound_axes(
                self._model, self._calls[0], [*found.by_axis], lambda own: found.only(own).tried()
            )
            return {axis: own if axis in sound else own[:0] for axis, own in found.by_axis.items()}

        orders = self._kept(store, "orders", find)
        permutation = Permutation({axis: own for axis, own in orders.items() if len(own)})
        refused = [axis for axis in orders if axis not in permutation.by_axis]
        return permutation, list(self._notes(axes, [*permutation.by_axis], refused))

    def _notes(self, known: list[Axis], permuted: list[Axis], refused: list[Axis]) -> Iterator[str]:
        if self.bases:
            yield f"Given a new basis: {_kinds([*self.bases])}."
        if permuted:
            yield f"Permuted: {_kinds(permuted)}."
        if refused:
            yield f"Not permuted, since the outputs would change: {_kinds(refused)}."
        if self._permute and not known:
            yield "Not permuted: no known MLP or attention has all its layers pruned."
        if any(axis.kind == RESIDUAL for axis in permuted):
            yield (
                "Embeddings and hidden states now have their channels in the order of "
                "config.maskforge_residual_order."
            )
        elif self._permute == "residual" and all(axis.kind != RESIDUAL for axis in known):
            yield f"Not permuted, in an unknown architecture or with unused layers: {RESIDUAL}."
