"""Whole models in safetensors files. docs/models.md describes a layer's tensors."""

import os
import secrets
from pathlib import Path

from torch import Tensor, nn

from .. import _native
from .._errors import InputError
from ._convert import sparsify
from ._layer import COMPANIONS, BlockSparseLinear, is_conv1d, saved_mask
from ._penalties import add_gates


def unwrapped(model: nn.Module) -> nn.Module:
    """Without the wrappers that put a prefix before every name."""
    while True:
        if isinstance(model, nn.parallel.DistributedDataParallel | nn.DataParallel):
            model = model.module
        elif "_orig_mod" in model._modules:
            model = model.get_submodule("_orig_mod")
        else:
            return model


def save(model: nn.Module, file: _native.Path) -> None:
    """Writes the model's state dict as safetensors, and replaces the file whole or not at all.

    Tied tensors are written under each of their names, so that every reader finds every layer.
    """
    import safetensors.torch

    state, seen = {}, set()
    for name, tensor in unwrapped(model).state_dict().items():
        address = tensor.untyped_storage().data_ptr()
        state[name] = tensor.to("cpu", copy=address in seen).contiguous()
        seen.add(address)
    partial = Path(file).with_name(f".{Path(file).name}.{secrets.token_hex(4)}")
    try:
        partial.touch()
        mode = partial.stat().st_mode  # safetensors would let only the owner read it
        safetensors.torch.save_file(state, str(partial), metadata={"format": "pt"})
        partial.chmod(mode)
        os.replace(partial, file)
    finally:
        partial.unlink(missing_ok=True)


def _complete_ties(state: dict[str, Tensor], own: dict[str, Tensor]) -> None:
    """Other writers keep only one name of a tied tensor."""
    saved_as = {id(tensor): name for name, tensor in own.items() if name in state}
    for name, tensor in own.items():
        if name not in state and (other := saved_as.get(id(tensor))):
            for suffix in ("", *COMPANIONS):
                if other + suffix in state:
                    state[name + suffix] = state[other + suffix]


def _shapes(state: dict[str, Tensor], transposed: set[str]) -> dict[str, tuple[int, ...]]:
    """As a dense model would have them."""
    shapes = {name: tuple(tensor.shape) for name, tensor in state.items()}
    for name in state:
        if f"{name}_row_start" in state:
            try:
                shapes[name] = saved_mask(state, name).shape[:: -1 if name in transposed else 1]
            except InputError as error:
                raise InputError(f"{name}: {error}") from None
            for suffix in COMPANIONS:
                shapes.pop(name + suffix, None)
    return shapes


def load(model: nn.Module, file: _native.Path) -> None:
    """Loads a checkpoint, after swapping the dense layers that are block-sparse in it.

    A file with other names or shapes than the model's is refused before anything changes.
    """
    import safetensors.torch

    model = unwrapped(model)
    state, own = safetensors.torch.load_file(file), model.state_dict(keep_vars=True)
    _complete_ties(state, own)
    transposed = {
        f"{name}.weight"
        for name, module in model.named_modules(remove_duplicate=False)
        if is_conv1d(getattr(module, "_dense_class", type(module)))
    }
    saved, wanted = _shapes(state, transposed), _shapes(own, transposed)
    for name in saved | wanted:
        if saved.get(name) != wanted.get(name):
            raise InputError(
                f"{name} is {saved.get(name, 'absent')} in {file}, but "
                f"{wanted.get(name, 'absent')} in the model"
            )
    del own  # so that each dense weight is freed when it is swapped

    masks = {
        name: saved_mask(state, f"{name}.weight")
        for name, module in model.named_modules(remove_duplicate=False)
        if f"{name}.weight_row_start" in state and not isinstance(module, BlockSparseLinear)
    }
    sparsify(model, masks=masks)
    for name in masks:
        if f"{name}.weight_gates" in state:
            add_gates(model.get_submodule(name))
    model.load_state_dict(state)
