"""A BlockSparseLinear's entries in a state dict. docs/models.md describes them."""

from typing import TYPE_CHECKING, Any

from torch import Tensor

from .._errors import InputError
from . import _blocks, _changes
from ._format import COMPANIONS, INDEX_SUFFIXES
from ._sparsity import Sparsity
from ._tracking._holder import read
from ._tracking._slots import Move, Slots

if TYPE_CHECKING:
    from ._layer import BlockSparseLinear


def is_conv1d(kind: type) -> bool:
    """Hugging Face's, which stores inputs x outputs."""
    return kind.__name__ == "Conv1D" and kind.__module__.startswith("transformers.")


def saved_slots(state: Any, name: str) -> Slots:
    """Of the values that a state dict has under `name`."""
    values, gates = state[name], state.get(f"{name}_gates")
    for suffix in INDEX_SUFFIXES:
        if name + suffix not in state:
            raise InputError(f"the values mean nothing without {name}{suffix}, which is missing")
    indices = [state[name + suffix] for suffix in INDEX_SUFFIXES]
    if values.dim() != 3:
        raise InputError("the values need 3 dimensions")
    if any(each is not None and each.shape != values.shape[:1] for each in (indices[-1], gates)):
        raise InputError(f"columns and gates need one item for each of the {len(values)} blocks")
    return Slots.decode(read(indices), tuple(values.shape[1:]))


def _of_dense(layer: "BlockSparseLinear", dense: Tensor) -> tuple[Tensor, Slots]:
    mask = layer.mask
    dense = dense.T if is_conv1d(layer._dense_class) else dense
    values = _blocks.gather(dense, mask, mask.blocks)
    if values.count_nonzero() != dense.count_nonzero():
        raise InputError("the matrix has values outside the mask; load it before sparsify")
    return values, Slots.bsr(mask)


def _adopt(layer: "BlockSparseLinear", saved: Slots) -> None:
    """Takes slots for values that are about to be copied in."""
    sparsity = layer._sparsity
    sparsity.check_like_own(saved.mask)
    slots = Slots.bsr(saved.mask) if sparsity.frozen else saved.padded(sparsity.capacity)
    if slots.capacity != saved.capacity or slots.capacity != sparsity.capacity:
        layer._check_whole("load another capacity")
    if sparsity.thaw is not None:
        sparsity.thaw.slots = saved.padded(sparsity.thaw.slots.capacity)
    if slots.capacity == sparsity.capacity:
        sparsity.take(slots)
    else:
        _changes.rearrange(layer, slots)
    sparsity.saved = saved


def _averaged(
    layer: "BlockSparseLinear", values: Tensor, gates: Tensor | None
) -> tuple[Tensor, Tensor | None, Slots]:
    """Values that were blended slot by slot, as they would be had it been done in place."""
    layer.weight.copy_(values)
    own_gates = None if gates is None else layer.weight_gates
    if gates is not None and own_gates is not None:
        own_gates.copy_(gates)
    slots = layer._slots()
    return layer.weight.clone(), gates if own_gates is None else own_gates.clone(), slots


def fitted(layer: "BlockSparseLinear", state: dict[str, Any], name: str) -> dict[str, Any]:
    """Adopts the saved mask, and gives the entries in the layer's own shapes and order."""
    sparsity = layer._sparsity
    if name not in state:
        if any(name + suffix in state for suffix in COMPANIONS):
            raise InputError("its mask or gates cannot be loaded without it")
        return {}
    if f"{name}_codes" in state:
        raise InputError("it is quantized; maskforge.torch.load swaps such layers")
    values, gates = state[name], state.get(f"{name}_gates")
    if values.dim() == 2:
        values, saved = _of_dense(layer, values)
    else:
        # The dict may be a view of another layer, which is then right only once it has looked.
        if source := Sparsity.owner_of(state.get(f"{name}_columns", values)):
            source.copies.settle()
        saved = saved_slots(state, name)
        if source is sparsity:
            values = values.clone()
        if sparsity.copies.is_update(values, saved):
            values, gates, saved = _averaged(layer, values, gates)
        sparsity.copies.prepare()
        _adopt(layer, saved)
        sparsity.former.samples.clear()
        if source is not None:
            sparsity.copies.join(source.copies.name())
        sparsity.copies.may_average = not sparsity.optimizers

    if layer.weight_gates is None and gates is not None:
        values, gates = values * gates[:, None, None], None
    elif layer.weight_gates is not None and gates is None:
        gates = values.new_ones(saved.capacity)
    if saved != sparsity.slots:
        move = Move(saved, sparsity.slots)
        values, gates = move.copy(values), None if gates is None else move.copy(gates)
    sparsity.write()
    indices = {name.removesuffix("weight") + key: own for key, own in sparsity.buffers.items()}
    return {name: values, f"{name}_gates": gates, f"{name}_format": layer._format(), **indices}
