"""Keeps each optimiser's state with the blocks that it belongs to.

A hook on all optimisers' steps finds those that train block-sparse layers, so none has to be named.
"""

import dataclasses
import functools
import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch._compile import _disable_dynamo
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

from ..._errors import InputError
from .._sparsity import Sparsity
from . import _graphs
from ._slots import Move, Slots

Optimizers = Optimizer | Iterable[Optimizer] | None

# In a group of parameters, and so in its checkpoint, once it has been trained.
_DIGESTS = "maskforge_slots"

_replaced = WeakIdKeyDictionary()  # each weight that was swapped out, with the name of its layer
_restored: "weakref.WeakSet[Optimizer]" = weakref.WeakSet()  # they have state, but no step yet
_trainings: "weakref.WeakKeyDictionary[Optimizer, _Training]" = weakref.WeakKeyDictionary()


@dataclasses.dataclass
class _Training:
    """What one optimiser trains."""

    parameters: list[int] = dataclasses.field(default_factory=list)  # their ids
    # Each layer, with the number of its group and its own number there.
    layers: "weakref.WeakKeyDictionary[Sparsity, tuple[int, int]]" = dataclasses.field(
        default_factory=weakref.WeakKeyDictionary
    )
    refusal: str | None = None  # the name of a layer whose weight it has lost
    is_hooked: bool = False
    versions: list[int] | None = None  # of its state, while a state dict of that may be written


def _unwrapped(optimizer: Optimizer) -> Optimizer:
    """A wrapper shows the state of another, which must not move twice."""
    for inner in vars(optimizer).values():
        if isinstance(inner, Optimizer) and inner.state is optimizer.state:
            return _unwrapped(inner)
    return optimizer


def optimizer_list(optimizer: Optimizers) -> list[Optimizer]:
    if optimizer is None:
        return []
    return [*map(_unwrapped, optimizer if isinstance(optimizer, Iterable) else [optimizer])]


@functools.cache
def watch_steps() -> None:
    register_optimizer_step_pre_hook(_disable_dynamo(_before_step))
    register_optimizer_step_post_hook(_disable_dynamo(_after_step))
    # The other way to get state is to be loaded, copied or unpickled, and that has no global hook.
    restore = Optimizer.__setstate__

    @functools.wraps(restore)
    def restore_watched(optimizer: Optimizer, state: dict[str, Any]) -> None:
        restore(optimizer, state)
        training = _training(optimizer)
        _hook(optimizer, training)
        training.parameters, training.versions = [], None
        for sparsity in training.layers:
            sparsity.optimizers.pop(optimizer, None)
        _restored.add(optimizer)

    Optimizer.__setstate__ = restore_watched  # type: ignore[method-assign,assignment]


def _training(optimizer: Optimizer) -> _Training:
    return _trainings.get(optimizer) or _trainings.setdefault(optimizer, _Training())


def _hook(optimizer: Optimizer, training: _Training) -> None:
    if not training.is_hooked and hasattr(optimizer, "_optimizer_state_dict_pre_hooks"):
        optimizer.register_state_dict_pre_hook(_before_state_dict)
        training.is_hooked = True


def note_replaced(
    weight: nn.Parameter, name: str, successor: nn.Module, attribute: str = "weight"
) -> None:
    """An optimiser that goes on with the old weight would leave the new one untrained."""
    weight.grad = None
    _replaced[weight] = name, weakref.ref(successor), attribute
    for training in _trainings.values():
        training.parameters = []


def _replaced_among(parameters: list[Tensor], own: set[int]) -> str | None:
    for parameter in parameters:
        if parameter.grad is None and parameter in _replaced:
            name, successor, attribute = _replaced[parameter]
            weight = getattr(successor(), attribute, None)
            if weight is not None and weight.requires_grad and id(weight) not in own:
                return str(name)
    return None


def check(optimizer: Optimizer) -> None:
    if name := track(optimizer).refusal:
        raise InputError(
            f"the optimiser holds the weight that {name} had before sparsify, load or densify "
            "swapped it, so that layer would not train; make the optimiser anew"
        )


def track(optimizer: Optimizer) -> _Training:
    """Finds its layers, unless its parameters are those of last time."""
    parameters = [each for group in optimizer.param_groups for each in group["params"]]
    ids, training = [*map(id, parameters)], _training(optimizer)
    if training.parameters == ids:
        return training
    training.refusal = _replaced_among(parameters, set(ids))
    training.parameters, training.layers = ids, weakref.WeakKeyDictionary()
    owners = {id(each): own for own in Sparsity.all() for each in own.parameters()}
    for number, group in enumerate(optimizer.param_groups):
        digests = frozenset(group.get(_DIGESTS, ()))
        layers = {owners[id(each)]: None for each in group["params"] if id(each) in owners}
        for position, sparsity in enumerate(layers):
            training.layers.setdefault(sparsity, (number, position))
            sparsity.copies.mark_trained()
            sparsity.optimizers.setdefault(optimizer, digests)
    if training.layers:
        _hook(optimizer, training)
    return training


def track_restored() -> None:
    while _restored:
        track(_restored.pop())


def _states(optimizer: Optimizer, sparsity: Sparsity) -> list[dict[str, Any]]:
    return [own for each in sparsity.parameters() if (own := optimizer.state.get(each))]


def _slots_of_state(optimizer: Optimizer, sparsity: Sparsity) -> Slots:
    """Until it is known, the layer holds for it the digests that came with the state."""
    known = sparsity.optimizers[optimizer]
    if isinstance(known, Slots):
        return known
    states = _states(optimizer, sparsity)
    if not states:
        return sparsity.slots
    sizes = {len(each) for each in tree_leaves(states) if isinstance(each, Tensor) and each.dim()}
    thawed = sparsity.thaw and sparsity.thaw.slots
    for slots in filter(None, (sparsity.saved, sparsity.slots, thawed)):
        if slots.digest in known if known else slots.capacity in sizes:
            return slots
    if not known:
        return sparsity.slots
    raise InputError(
        f"the optimiser's state was saved when the blocks of {sparsity.name or 'a layer'} were "
        "other ones, or in another order; save the model and the optimiser at the same time"
    )


def _is_per_slot(value: Any, capacity: int) -> bool:
    return isinstance(value, Tensor) and value.shape[:1] == (capacity,)


def _can_follow(optimizer: Optimizer, sparsity: Sparsity, move: Move) -> bool:
    """False if the state cannot follow, but need not. Raises if it would have to."""
    plain = all(
        (_is_per_slot(value, move.old.capacity) and value.is_floating_point())
        or all(not isinstance(each, Tensor) or each.numel() == 1 for each in tree_leaves(value))
        for state in _states(optimizer, sparsity)
        for value in state.values()
    )
    if plain and not (isinstance(optimizer, torch.optim.LBFGS) and optimizer.state):
        return True
    if move.reassigns:
        raise InputError(
            f"the state of {type(optimizer).__name__} is not one floating-point item for each "
            "block, so it cannot follow blocks that grow or move; clear its `state` first"
        )
    return False


def check_can_follow(sparsity: Sparsity, slots: Slots) -> None:
    for optimizer in list(sparsity.optimizers):
        _can_follow(optimizer, sparsity, Move(_slots_of_state(optimizer, sparsity), slots))


def _starts(optimizer: Optimizer, sparsity: Sparsity) -> dict[str, float]:
    """A new block's state, where that is not zero."""
    number, _ = _trainings[optimizer].layers.get(sparsity, (0, 0))
    group = optimizer.param_groups[number]
    if isinstance(optimizer, torch.optim.Rprop):
        return {"step_size": float(group["lr"])}
    return {"sum": group.get("initial_accumulator_value", 0)}


def follow(sparsity: Sparsity, optimizers: Iterable[Optimizer]) -> None:
    """Moves their state for one layer to its present slots."""
    for optimizer in list(optimizers):
        if sparsity.optimizers[optimizer] is sparsity.slots:
            continue
        _notice_writes(optimizer)
        old = _slots_of_state(optimizer, sparsity)
        if old != sparsity.slots and not sparsity.is_flattened:
            move = Move(old, sparsity.slots)
            if _can_follow(optimizer, sparsity, move):
                starts = _starts(optimizer, sparsity)
                for state in _states(optimizer, sparsity):
                    for key, value in state.items():
                        if key != "step" and _is_per_slot(value, old.capacity):
                            state[key] = move(value, starts.get(key, 0))
        sparsity.optimizers[optimizer] = sparsity.slots
        _record_digest(optimizer, sparsity)


def _record_digest(optimizer: Optimizer, sparsity: Sparsity) -> None:
    layers = _trainings[optimizer].layers
    if sparsity not in layers:
        return
    number, position = layers[sparsity]
    group = optimizer.param_groups[number]
    if position < len(group.get(_DIGESTS, ())):
        group[_DIGESTS][position] = sparsity.slots.digest
    elif _DIGESTS in group or not sparsity.slots.is_bsr:
        _record_group(optimizer, number)


def _record_group(optimizer: Optimizer, number: int) -> None:
    layers = _trainings[optimizer].layers
    own = {at: each for each, (other, at) in layers.items() if other == number}
    digests = optimizer.param_groups[number][_DIGESTS] = [0] * (max(own) + 1)
    for at, each in own.items():
        digests[at] = _slots_of_state(optimizer, each).digest


def _versions(optimizer: Optimizer) -> list[int]:
    leaves = tree_leaves([*optimizer.state.values()])
    return [
        each._version for each in leaves if isinstance(each, Tensor) and not each.is_inference()
    ]


def _notice_writes(optimizer: Optimizer) -> None:
    """A distributed checkpoint is loaded by writing into a state dict."""
    training = _trainings[optimizer]
    if training.versions is not None and training.versions != _versions(optimizer):
        for sparsity in training.layers:
            sparsity.optimizers[optimizer] = None
    training.versions = None


def _settle(optimizer: Optimizer) -> _Training:
    training = track(optimizer)
    for sparsity in training.layers:
        sparsity.sync()
        if sparsity.copies.waiting:
            sparsity.copies.settle()
        if sparsity.optimizers[optimizer] is not sparsity.slots:
            follow(sparsity, [optimizer])
    training.versions = None
    return training


def _before_step(optimizer: Optimizer, *_: Any) -> None:
    optimizer = _unwrapped(optimizer)
    training = _settle(optimizer)
    if training.refusal:
        check(optimizer)
    if training.layers and _graphs.is_capturing():
        own = weakref.ref(optimizer)

        def settle() -> None:
            if (alive := own()) is not None:
                _settle(alive)

        _graphs.before_replay(own, settle)


def _after_step(optimizer: Optimizer, *_: Any) -> None:
    optimizer = _unwrapped(optimizer)
    training = _trainings.get(optimizer)
    if training is None or not training.layers or _graphs.is_capturing():
        return
    for sparsity, (number, _position) in training.layers.items():
        sparsity.accept_written()
        # Distributed checkpoints make their state by a step of size zero, and then demand each
        # key that they see, also of a checkpoint that lacks it.
        group = optimizer.param_groups[number]
        if _DIGESTS not in group and group.get("lr") != 0:
            _record_group(optimizer, number)


def _before_state_dict(optimizer: Optimizer) -> None:
    training = _settle(optimizer)
    if training.layers:
        training.versions = _versions(optimizer)
    for sparsity in training.layers:
        sparsity.saved = sparsity.slots
