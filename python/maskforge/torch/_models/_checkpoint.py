"""Whole models in safetensors files. docs/models.md describes a layer's tensors."""

import json

import torch
from torch import Tensor, nn

from ... import _native
from ..._errors import InputError
from .._layer import BlockSparseLinear
from .._saved import COMPANIONS, is_conv1d, saved_slots
from ._convert import check_not_wrapped
from ._files import replacing
from ._penalties import add_gates
from ._sparsify import sparsify


def unwrapped(model: nn.Module) -> nn.Module:
    """Without the wrappers that put a prefix before every name."""
    while True:
        if isinstance(model, nn.parallel.DistributedDataParallel | nn.DataParallel):
            model = model.module
        elif "_orig_mod" in model._modules:
            model = model.get_submodule("_orig_mod")
        else:
            return model


def _type_name(dtype: torch.dtype) -> str:
    import safetensors.torch

    header = safetensors.torch.save({"empty": torch.empty(0, dtype=dtype, device="cpu")})[8:]
    return str(json.loads(header)["empty"]["dtype"])


def save(model: nn.Module, file: _native.Path) -> None:
    """Writes the model's state dict as safetensors, and replaces the file whole or not at all.

    Tied tensors are written under each of their names, so that every reader finds every layer.
    """
    state = unwrapped(model).state_dict()
    for name, tensor in state.items():
        if hasattr(tensor, "device_mesh"):
            raise InputError(f"{name} is sharded; save it with torch.distributed.checkpoint")
        if not isinstance(tensor, Tensor) or tensor.is_meta or tensor.layout != torch.strided:
            raise InputError(f"{name} is no dense tensor with values, which safetensors needs")
    # The library's own writer needs the whole model on the host, and a file that has a name.
    names = sorted(state, key=lambda name: (-state[name].itemsize, name))
    types = {dtype: _type_name(dtype) for dtype in {each.dtype for each in state.values()}}
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name in names:
        tensor, begin, end = state[name], end, end + state[name].nbytes
        header[name] = {
            "dtype": types[tensor.dtype],
            "shape": [*tensor.shape],
            "data_offsets": [begin, end],
        }
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    with replacing(file) as stream:
        stream.write(len(text).to_bytes(8, "little") + text)
        for name in names:
            copy = torch.empty(state[name].shape, dtype=state[name].dtype, device="cpu")
            stream.write(copy.copy_(state[name]).view(-1).view(torch.uint8).numpy().data)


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
                shapes[name] = saved_slots(state, name).mask.shape[
                    :: -1 if name in transposed else 1
                ]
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

    wrapped, model = model, unwrapped(model)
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
        name: saved_slots(state, f"{name}.weight").mask
        for name, module in model.named_modules(remove_duplicate=False)
        if f"{name}.weight_row_start" in state and not isinstance(module, BlockSparseLinear)
    }
    if masks:
        check_not_wrapped(wrapped)
        sparsify(model, masks=masks)
    for name in masks:
        if f"{name}.weight_gates" in state:
            add_gates(model.get_submodule(name))
    model.load_state_dict(state)
