"""Whole models in safetensors files. docs/models.md describes a layer's tensors."""

import os
import secrets
from pathlib import Path

import torch
from torch import nn

from .. import _native
from .._errors import InputError
from ._convert import sparsify
from ._layer import BlockSparseLinear, saved_mask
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
        safetensors.torch.save_file(state, str(partial), metadata={"format": "pt"})
        os.replace(partial, file)
    finally:
        partial.unlink(missing_ok=True)


def load(model: nn.Module, file: _native.Path) -> None:
    """Loads a checkpoint, after swapping the dense layers that are block-sparse in it."""
    import safetensors.torch

    model = unwrapped(model)
    state = safetensors.torch.load_file(file)
    modules = dict(model.named_modules(remove_duplicate=False))
    masks = {}
    for name, module in modules.items():
        if f"{name}.weight_row_start" in state and not isinstance(module, BlockSparseLinear):
            try:
                masks[name] = saved_mask(state, f"{name}.weight")
            except InputError as error:
                raise InputError(f"{file}: {name}.weight: {error}") from None
    with torch.no_grad():
        sparsify(model, masks=masks)
    for name in masks:
        if f"{name}.weight_gates" in state:
            add_gates(model.get_submodule(name))
    model.load_state_dict(state)
