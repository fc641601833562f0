"""Keeps averages of a model's weights right when its mask changes.

An average is a copy of the model into which the model's values are blended slot by slot, by code
that knows nothing of masks. Once the model has given a slot to a new block, that blends two
unrelated blocks. No copy says that it is an average, and one that is not must be left alone. So a
sample of each copy's values is kept. If they are next seen to have gone one and the same share of
the way to the model's, the copy takes the model's mask, and the blend is made anew block by block.
"""

import contextlib
import dataclasses
import secrets
import weakref
from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from ..._errors import InputError
from ..._mask import Mask
from . import _graphs
from ._holder import Arrays, is_truncated, read
from ._slots import Move, Slots
from ._stale import are_alike
from ._writes import note_change, stamp

if TYPE_CHECKING:
    from .._sparsity import Sparsity

_SAMPLES = 256
_ROUNDINGS = 4  # that an average's arithmetic may make
_PARTS = 3  # writes, of which one update may consist

_by_name: "weakref.WeakValueDictionary[Hashable, weakref.WeakSet[Sparsity]]" = (
    weakref.WeakValueDictionary()
)
# By the hash of a mask: the layers that began with it, and one that has it out of BSR order.
_by_start: "weakref.WeakValueDictionary[str, weakref.WeakSet[Sparsity]]" = (
    weakref.WeakValueDictionary()
)
_reordered: "weakref.WeakValueDictionary[str, Sparsity]" = weakref.WeakValueDictionary()


@dataclasses.dataclass
class _Sample:
    positions: Tensor
    values: Tensor
    stamp: int
    earlier: tuple[Tensor, ...] = ()  # values before writes that were no whole update


def weight_of(sparsity: "Sparsity") -> Tensor | None:
    for layer in () if sparsity.is_sharded else sparsity.modules:
        weight: Tensor = layer.weight.detach()
        # The first FSDP frees it before the layer learns that it is sharded.
        is_freed = type(weight) is Tensor and weight.numel() and not weight.untyped_storage().size()
        if not (weight.is_meta or is_freed) and weight.shape == sparsity.values_shape:
            return weight
    return None


def _at(weight: Tensor, positions: Tensor) -> Tensor:
    return weight.reshape(-1).index_select(0, positions.to(weight.device))


def _fit(old: Tensor, new: Tensor, target: Tensor) -> tuple[float, float] | None:
    """How far `new` has gone from `old` to `target`, and the misfit; None if it went elsewhere."""
    own_eps, target_eps = torch.finfo(new.dtype).eps, torch.finfo(target.dtype).eps
    old, new, target = (each.cpu().double() for each in (old, new, target))
    way, step = target - old, new - old
    share = float(step @ way / (way @ way)) if way.any() else 0.0
    size = torch.maximum(old.abs(), target.abs())
    error = _ROUNDINGS * (own_eps + abs(share) * target_eps) * (size + size.mean() / _SAMPLES)
    # Steps below the rounding error say nothing, but for their direction.
    far = way.abs() > size / 4
    misfit = (step - share * way).abs()
    fits = (misfit <= error).all() and (step * way >= 0)[far].all()
    if not fits or share > 1 + _ROUNDINGS * own_eps:
        return None
    return min(max(share, 0), 1) if step[far].any() else 0, float(misfit.sum())


class Copies:
    """One layer's view of the layers that are copies of it, or stand in its place in a like model.

    Attributes:
        waiting: Shared by all: those whose slots differ from another's, with their samples.
        may_average: False once the layer is known to be trained, or written in another way.
    """

    def __init__(self, own: "Sparsity", mask: Mask) -> None:
        self._own = weakref.ref(own)
        self._all: weakref.WeakSet[Sparsity] = weakref.WeakSet([own])
        self.waiting: dict[weakref.ref[Sparsity], _Sample] = {}
        self.may_average = True
        self._names: list[Hashable] = []
        self._peers = _by_start.setdefault(mask.hash, weakref.WeakSet())
        self._peers.add(own)

    def name(self) -> Hashable:
        """By which a copy joins these layers, in this process only."""
        if not self._names:
            self.join(secrets.randbits(63))
        return self._names[0]

    def join(self, name: Hashable) -> None:
        """Makes one set of these layers and of those that joined under that name."""
        other = next((each.copies for each in _by_name.get(name, ())), self)
        if other._all is not self._all:
            other.waiting.update(self.waiting)
            other._names += self._names
            for each in list(self._all):
                own = each.copies
                own._all, own.waiting, own._names = other._all, other.waiting, other._names
                other._all.add(each)
        if name not in self._names:
            self._names.append(name)
        _by_name.update(dict.fromkeys(self._names, self._all))

    def join_reordered(self) -> None:
        """For a new layer, which may be about to get the values of one that has its mask."""
        own = self._own()
        if own and (other := _reordered.get(own.mask.hash)) and other.mask == own.mask:
            self.join(other.copies.name())
            self.watch()

    def find_twins(self) -> None:
        """Joins the layers that were built apart, but were given this trained one's values."""
        own = self._own()
        if own is None or self.may_average or own not in self._peers:
            return
        if (weight := weight_of(own)) is None:
            return
        self._peers.discard(own)
        for peer in list(self._peers):
            if peer.copies.may_average and peer not in self._all:
                theirs = weight_of(peer)
                if (
                    theirs is not None
                    and theirs.shape == weight.shape
                    and are_alike(weight, theirs)
                ):
                    peer.copies.join(self.name())

    def mark_trained(self) -> None:
        self.may_average = False
        self.waiting.pop(self._own, None)

    def prepare(self) -> None:
        """Call it before the layer's slots or values change."""
        for each in list(self._all):
            if each is not self._own() and each.copies.may_average and each.buffers:
                with contextlib.suppress(InputError):  # it is refused when that layer is used
                    each.sync()
        self.settle()

    def watch(self, *, only_others: bool = False) -> None:
        """Call it once the layer's slots or values have changed."""
        own, members = self._own(), list(self._all)
        if own is not None and not own.slots.is_bsr:
            _reordered[own.mask.hash] = own
        for each in members:
            if each is own:
                if not only_others:
                    self._sample(members)
            elif each.copies._own not in self.waiting or _could_blend(each, own):
                each.copies._sample([own])

    def _sample(self, models: Sequence[Any]) -> None:
        own = self._own()
        self.waiting.pop(self._own, None)
        if own is None or not self.may_average:
            return
        model = next((each for each in models if _could_blend(own, each)), None)
        if model is None or (weight := weight_of(own)) is None:
            return
        random, size = np.random.default_rng(0), weight[0].numel()
        differing = np.flatnonzero(own.slots.places != model.slots.places)
        slots = [random.choice(differing, _SAMPLES), random.choice(own.capacity, _SAMPLES)]
        positions = np.concatenate(slots) * size + random.integers(size, size=2 * _SAMPLES)
        index = torch.from_numpy(positions).to(weight.device)
        self.waiting[self._own] = _Sample(index, _at(weight, index), stamp(weight))
        note_change()

    def settle(self) -> None:
        """Looks at all copies that have been written. Call it before the model's values change."""
        for key in list(self.waiting):
            if (copy := key()) is None:
                self.waiting.pop(key, None)
            else:
                copy.copies.settle_own()

    def settle_own(self) -> None:
        """Call it before the layer's values are used."""
        sample, own = self.waiting.get(self._own), self._own()
        if sample is None or own is None or _graphs.is_capturing():
            return
        if (weight := weight_of(own)) is None:
            del self.waiting[self._own]
        elif type(weight) is Tensor and stamp(weight) != sample.stamp:  # an export fakes it
            self._follow(own, has_new_buffers=False)

    def is_update(self, values: Tensor, slots: Slots) -> bool:
        """Whether loading these would make the layer an average of itself and of a model."""
        sample, own = self.waiting.get(self._own), self._own()
        if sample is None or own is None or values.shape != own.values_shape or values.is_meta:
            return False
        fits = self._fits(own, sample, _at(values, sample.positions))
        return any(0 < share < 1 and slots in (own.slots, model.slots) for share, _, model in fits)

    def explain(self, arrays: Arrays) -> bool:
        """Whether an average's update wrote this into the buffers. The layer is then right."""
        own = self._own()
        if own is None or not self.may_average:
            return False
        if self._own in self.waiting and self._follow(own, has_new_buffers=True):
            return True
        has_twin = any(each is not own and each.slots == own.slots for each in self._all)
        return own.is_copy and has_twin and is_truncated(arrays, own.slots.encode())

    def _fits(
        self, copy: "Sparsity", sample: _Sample, new: Tensor
    ) -> list[tuple[float, float, "Sparsity"]]:
        """The share and the misfit for each model that the copy has moved towards, best first."""
        fits = []
        for model in self._all:
            target = weight_of(model) if model is not copy else None
            if target is not None and target.shape == copy.values_shape:
                values = _at(target, sample.positions)
                for old in (sample.values, *sample.earlier):
                    fit = _fit(old, new, values)
                    fits += [] if fit is None else [(*fit, model)]
        # Models with equal values may differ in blocks that are still zero.
        return sorted(fits, key=lambda fit: (not fit[0], fit[1], fit[2].copies.may_average))

    def _follow(self, copy: "Sparsity", has_new_buffers: bool) -> bool:
        sample, weight = self.waiting.pop(self._own), weight_of(copy)
        if weight is None:
            return False
        new = _at(weight, sample.positions)
        fits = self._fits(copy, sample, new)
        if has_new_buffers:
            arrays = read([*copy.buffers.values()])
            fits = [fit for fit in fits if fit[2].describes(arrays)] or [
                fit for fit in fits if fit[0] or not _is_mask(arrays, copy)
            ]
        if fits and (fits[0][0] or has_new_buffers):
            share, _, model = fits[0]
            if copy.slots != model.slots:
                _blend_anew(copy, model, share)
                self.watch(only_others=True)
            return True
        if fits:
            self.waiting[self._own] = _Sample(sample.positions, new, stamp(weight))
        elif not has_new_buffers:
            before = copy.slots
            with contextlib.suppress(InputError):  # it is refused when that layer is used
                copy.sync()
            if copy.slots is not before:
                return False
            earlier = (sample.values, *sample.earlier)
            self.may_average = len(earlier) < _PARTS
            if self.may_average:
                self.waiting[self._own] = _Sample(sample.positions, new, stamp(weight), earlier)
        return False


def _is_mask(arrays: Arrays, like: "Sparsity") -> bool:
    try:
        Slots.decode(arrays, like.mask.block)
    except InputError:
        return False
    return True


def _could_blend(copy: "Sparsity", model: Any) -> bool:
    return bool(
        copy.values_shape == model.values_shape
        and copy.mask.shape == model.mask.shape
        and copy.slots != model.slots
    )


@torch.no_grad()
def _blend_anew(copy: "Sparsity", model: "Sparsity", share: float) -> None:
    move = Move(copy.slots, model.slots)
    differing = torch.from_numpy(np.flatnonzero(copy.slots.places != model.slots.places))
    own_layer, model_layer = (next(iter(each.modules)) for each in (copy, model))
    for name, start in (("weight", 0), ("weight_gates", 1)):
        own: Any = getattr(own_layer, name)
        if own is None or (target := getattr(model_layer, name)) is None:
            continue
        part = share * target.to(own.device, torch.promote_types(own.dtype, torch.float32))
        blend = move(own - part, start * (1 - share)).add_(part)
        index = differing.to(own.device)
        with torch.inference_mode(own.is_inference()), torch.no_grad():
            own.index_copy_(0, index, blend.index_select(0, index).to(own.dtype))
    copy.take(model.slots)
