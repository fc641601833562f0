"""The changes that rearrange a BlockSparseLinear's values, with all that depends on them."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from .._errors import InputError
from .._mask import Mask
from ._sparsity import Sparsity
from ._tracking import _optimizers
from ._tracking._distributed import check_same_on_all_ranks
from ._tracking._module import modules_with
from ._tracking._slots import Move, Slots

if TYPE_CHECKING:
    from ._layer import BlockSparseLinear


@dataclasses.dataclass
class Thaw:
    """A layer as it was before `freeze`."""

    slots: Slots
    shape: tuple[int, ...]  # that autograd may remember of the weight
    is_trained: bool
    gates: nn.Parameter | None = None
    ungated: Tensor | None = None  # on the host


def _replace_data(parameter: nn.Parameter, data: Tensor, resets_autograd: bool) -> None:
    with torch.inference_mode(parameter.is_inference()), torch.no_grad():
        parameter.grad = None
        # While any old loss lives, autograd expects the old shape. Only a change of type resets
        # that, and DistributedDataParallel's hook is then lost.
        if resets_autograd:
            other = torch.float64 if parameter.dtype == torch.float32 else torch.float32
            parameter.data = parameter.new_empty(0, dtype=other)
        parameter.data = data


def _begin(layer: "BlockSparseLinear", action: str, *, is_in_place: bool = False) -> Sparsity:
    if is_in_place:
        layer._check_changeable()
    else:
        layer._check_whole(action)
    if "weight" not in layer._parameters:
        raise InputError(f"the weight is computed; {action} before parametrising it")
    sparsity = layer._reclaim()
    sparsity.copies.prepare()
    return sparsity


def _by_memory(parameters: Iterable[nn.Parameter]) -> list[list[nn.Parameter]]:
    """Tied layers may have several parameters on the same values."""
    found: dict[object, list[nn.Parameter]] = {}
    for each in parameters:
        found.setdefault((each.untyped_storage(), each.storage_offset()), []).append(each)
    return list(found.values())


def _have_moved(sparsity: Sparsity) -> None:
    sparsity.epoch.advance()
    for layer in sparsity.modules:
        layer._moved()


def rearrange(layer: "BlockSparseLinear", slots: Slots) -> None:
    """Moves the values to other slots. Optimisers follow at their next step."""
    sparsity = layer._sparsity
    if slots == sparsity.slots:
        return
    move, starts = Move(sparsity.slots, slots), sparsity.parameters()
    if slots.capacity != sparsity.capacity:
        sparsity.take(slots)
        for tied in _by_memory(starts):
            values = move.copy(tied[0], starts[tied[0]])
            for parameter in tied:
                _replace_data(parameter, values, resets_autograd=True)
        _have_moved(sparsity)
        return
    if sparsity.is_sharded:
        sparsity.take(slots)
        for parameter, start in starts.items():
            move(parameter.data, start)
        return
    if any(each._holder() is not sparsity for each in modules_with(layer.weight)):
        raise InputError(
            "another layer has these values but a mask of its own; use one layer in both places, "
            "tie the dense layers before sparsify, or copy the values"
        )
    if move.reassigns:
        sparsity.copies.find_twins()
    sparsity.former.remember(layer.weight, sparsity.slots, slots)
    sparsity.take(slots)
    for tied in _by_memory(starts):
        move(tied[0], starts[tied[0]])
    sparsity.accept_written()
    sparsity.copies.watch()


def _rearrange_with_optimizers(layer: "BlockSparseLinear", slots: Slots) -> None:
    """At once, since a captured step would not tell them."""
    sparsity = layer._sparsity
    _optimizers.track_restored()
    _optimizers.follow(sparsity, sparsity.optimizers)
    _optimizers.check_can_follow(sparsity, slots)
    rearrange(layer, slots)
    _optimizers.follow(sparsity, sparsity.optimizers)


def set_mask(layer: "BlockSparseLinear", mask: Mask, optimizers: Sequence[Optimizer]) -> None:
    sparsity = _begin(layer, "change its mask", is_in_place=True)
    sparsity.check_like_own(mask)
    if sparsity.is_sharded:
        check_same_on_all_ranks(Slots.bsr(mask).digest, layer.weight.device, sparsity.group)
    if mask == sparsity.mask:
        sparsity.former.samples.clear()
    elif sparsity.frozen:
        raise InputError("the layer is frozen; call unfreeze() before changing its mask")
    if mask.blocks > sparsity.capacity:
        raise InputError(
            f"the mask stores {mask.blocks} blocks, but the layer's capacity is "
            f"{sparsity.capacity}; see set_capacity"
        )
    for optimizer in optimizers:
        if optimizer not in sparsity.optimizers:
            _optimizers.check(optimizer)
    _rearrange_with_optimizers(layer, sparsity.slots.changed_to(mask))


def set_capacity(layer: "BlockSparseLinear", capacity: int | None) -> None:
    sparsity = _begin(layer, "set its capacity")
    slots = Slots.bsr(sparsity.mask, capacity)
    if sparsity.thaw is not None:
        sparsity.thaw.slots, sparsity.thaw.ungated = slots, None
    _rearrange_with_optimizers(layer, slots)


def freeze(layer: "BlockSparseLinear") -> None:
    """Leaves the values in BSR order, in memory of their own. It packs nothing."""
    sparsity, weight = _begin(layer, "freeze it"), layer.weight
    if sparsity.frozen:
        if sparsity.home is not weight or not sparsity.serves_from_packed():
            layer._moved()
        return
    thaw = Thaw(sparsity.slots, weight.shape, weight.requires_grad, layer.weight_gates)
    if thaw.gates is not None and not weight.is_meta:
        thaw.ungated = weight.detach().to("cpu", copy=True)
    slots = Slots.bsr(sparsity.mask)
    sparsity.former.remember(weight, sparsity.slots, slots)
    move, layers = Move(sparsity.slots, slots), {each.weight: each for each in sparsity.modules}
    with torch.inference_mode(weight.is_inference()), torch.no_grad():
        values = [(tied, move.copy(layers[tied[0]]._gated())) for tied in _by_memory(layers)]
    # What views the old values keeps the old mask.
    sparsity.place(sparsity.token.device)
    for tied, own in values:
        for parameter in tied:
            _replace_data(parameter, own, resets_autograd=False)
            parameter.requires_grad_(False)
    for each in sparsity.modules:
        del each.weight_gates
        each.weight_gates = None
    if thaw.gates is not None:
        thaw.gates.grad = None
    sparsity.take(slots)
    sparsity.frozen, sparsity.thaw = True, thaw
    _have_moved(sparsity)


def _restore_gates(layer: "BlockSparseLinear", thaw: Thaw) -> None:
    """They start from 1 if the values have changed since they were folded in."""
    gates, weight = thaw.gates, layer.weight
    if gates is None:
        return
    with torch.inference_mode(weight.is_inference()), torch.no_grad():
        values = layer._open_gates()
        if thaw.ungated is not None and layer._sparsity.slots == thaw.slots:
            ungated, own = thaw.ungated.to(weight), gates.to(weight)
            stored = thaw.slots.in_bsr_order
            if torch.equal(stored(ungated * own[:, None, None]), stored(weight)):
                weight.copy_(ungated)
                values = own
    _replace_data(gates, values.detach(), resets_autograd=values.shape != gates.shape)
    for each in layer._sparsity.modules:
        each.weight_gates = gates


def unfreeze(layer: "BlockSparseLinear") -> None:
    if not layer.frozen:
        return
    sparsity = _begin(layer, "unfreeze it")
    thaw = sparsity.thaw or Thaw(sparsity.slots, layer.weight.shape, True)
    slots = thaw.slots
    if slots.mask != sparsity.mask:  # the buffers were written in place
        slots = sparsity.slots.padded(slots.capacity)
    move = Move(sparsity.slots, slots)
    values = [(tied, move.copy(tied[0])) for tied in _by_memory(sparsity.parameters())]
    sparsity.place(sparsity.token.device)
    for tied, own in values:
        for parameter in tied:
            _replace_data(parameter, own, resets_autograd=own.shape != thaw.shape)
            with torch.inference_mode(parameter.is_inference()):
                parameter.requires_grad_(thaw.is_trained or parameter.requires_grad)
    sparsity.take(slots)
    sparsity.frozen, sparsity.thaw = False, None
    sparsity.copies.watch()
    _restore_gates(layer, thaw)
    _have_moved(sparsity)
