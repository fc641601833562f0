"""Whole models in safetensors files. docs/models.md describes a layer's tensors."""

import json
import os
import socket
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ... import _native
from ..._errors import Error, InputError
from .._experts import GroupedLinear
from .._format import COMPANIONS
from .._layer import BlockSparseLinear
from .._tracking import _shards
from .._tracking._module import HeldModule
from .._zeros._kept import note_loaded
from ._files import replacing
from ._foreign import with_our_layers
from ._restore import (
    State,
    dense_shapes,
    folded_norms,
    in_present_names,
    restore_layers,
    unfolded_norms,
)
from ._stored import (
    DATABASE,
    StoredTensors,
    files_of,
    folder_of,
    quantization_config_of,
    use_database,
)
from ._swaps import integration
from ._ties import joined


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


def _in_file_order(state: State) -> list[str]:
    return sorted(state, key=lambda name: (-state[name].itemsize, name))


def _on_host(tensor: Tensor) -> Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor)


def _write(state: State, file: _native.Path, on_host: Callable[[str], Tensor]) -> None:
    # The library's own writer needs the whole model on the host, and a file that has a name.
    names = _in_file_order(state)
    types = {dtype: _type_name(dtype) for dtype in {each.dtype for each in state.values()}}
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name in names:
        tensor = state[name]
        begin, end = end, end + tensor.numel() * tensor.itemsize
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
            stream.write(on_host(name).view(-1).view(torch.uint8).numpy().data)


def _write_together(state: State, file: _native.Path, group: Any) -> None:
    """Each rank sees each tensor whole, in turn. Of those that name one file, the first writes."""
    places: list[Any] = [None] * dist.get_world_size(group)
    dist.all_gather_object(places, place := (socket.gethostname(), os.path.realpath(file)), group)
    left, failure = dict.fromkeys(_in_file_order(state)), None

    def gather(name: str) -> Tensor:
        del left[name]
        return _on_host(_shards.whole(state[name]))

    try:
        if places.index(place) == dist.get_rank(group):
            _write(state, file, gather)
    except (OSError, InputError) as error:
        failure = f"rank {dist.get_rank()} could not write {file}: {error}"
    for name in left:
        _shards.whole(state[name])
    dist.all_gather_object(places, failure, group)
    if failure := next(filter(None, places), None):
        raise Error(failure)


def save(model: nn.Module, file: _native.Path) -> None:
    """Writes the model's state dict as safetensors, and replaces the file whole or not at all.

    Tied tensors are written under each of their names, so that every reader finds every layer.
    If FSDP2 has sharded the model, all its ranks must call this.
    """
    state = unwrapped(model).state_dict()
    for name, tensor in state.items():
        if not isinstance(tensor, Tensor) or tensor.is_meta or tensor.layout != torch.strided:
            raise InputError(f"{name} is no dense tensor with values, which safetensors needs")
    if sharded := [each for each in state.values() if _shards.is_sharded(each)]:
        _write_together(state, file, _shards.group_of(sharded[0]))
    else:
        _write(state, file, lambda name: _on_host(state[name]))


def complete_ties(state: State, own: State) -> None:
    """Other writers keep only one name of a tied tensor."""
    saved_as = {id(tensor): name for name, tensor in own.items() if name in state}
    for name, tensor in own.items():
        if name not in state and (other := saved_as.get(id(tensor))):
            for suffix in ("", *COMPANIONS):
                if other + suffix in state:
                    state[name + suffix] = state[other + suffix]


def _state_for(model: nn.Module, saved: State, file: _native.Path) -> State:
    """Under the model's names. It refuses other names or shapes than the model's."""
    own = model.state_dict(keep_vars=True)
    if transformers := integration(model, "transformers"):
        saved = transformers.in_models_names(model, saved)
    saved = with_our_layers(saved, quantization_config_of(file), own)
    complete_ties(saved, own)
    state, own = in_present_names(model, saved), in_present_names(model, own)
    found, wanted = dense_shapes(model, state), dense_shapes(model, own)
    for convolution, norm in folded_norms(model, state).items():
        wanted[f"{convolution}.bias"] = wanted[f"{norm}.bias"]
        wanted = {name: shape for name, shape in wanted.items() if not name.startswith(f"{norm}.")}
    for convolution, norm in unfolded_norms(model, state).items():
        folded: Any = model.get_submodule(norm)
        tensors = folded.former[0].state_dict(prefix=f"{norm}.")
        wanted |= {name: tuple(tensor.shape) for name, tensor in tensors.items()}
        if not folded.had_bias:
            del wanted[f"{convolution}.bias"]
    for name in found | wanted:
        if found.get(name) != wanted.get(name):
            raise InputError(
                f"{name} is {found.get(name, 'absent')} in {file}, but "
                f"{wanted.get(name, 'absent')} in the model"
            )
    return saved


def _compute_unsaved_buffers(model: nn.Module) -> None:
    """Of a model on the meta device."""
    for path, module in model.named_modules():
        buffers = ((key, module._buffers.get(key)) for key in module._non_persistent_buffers_set)
        if names := [key for key, buffer in buffers if buffer is not None and buffer.is_meta]:
            transformers = integration(model, "transformers")
            if transformers and transformers.compute_buffers(model, path, names):
                continue
            raise InputError(
                f"{joined(path, names[0])} is on the meta device, and in no checkpoint; give it "
                "its values, as accelerate's init_empty_weights does"
            )


def _leave_meta(model: nn.Module, state: State, stored: StoredTensors) -> None:
    """Gives each tensor on the meta device its saved values, which the state then has too."""
    made: dict[Tensor, Tensor] = {}
    for path, module in model.named_modules(remove_duplicate=False):
        for table in (module._parameters, module._buffers):
            for key, own in table.items():
                name = joined(path, key)
                if own is None or not own.is_meta or name not in state:
                    continue
                if own not in made:
                    if own.shape == state[name].shape:
                        values = state[name] = stored.copy(state[name], dtype=own.dtype)
                    else:  # a layer's capacity
                        values = torch.zeros_like(own, device="cpu")
                    is_trained = own.requires_grad
                    is_parameter = isinstance(own, nn.Parameter)
                    made[own] = nn.Parameter(values, is_trained) if is_parameter else values
                elif own.shape == state[name].shape:
                    state[name] = made[own]
                table[key] = made[own]
        if made and isinstance(module, HeldModule):
            module._moved()
        elif made and type(module) in (nn.LSTM, nn.GRU, nn.RNN):
            module._init_flat_weights()


def load(model: nn.Module, file: _native.Path, *, trust_kernels: bool = False) -> None:
    """Loads a checkpoint, after swapping the layers that are of another kind in it.

    One with other names or shapes than the model's is refused before anything changes. A model on
    the meta device gets its tensors on the CPU, and never holds the dense weights.

    Args:
        file: A safetensors file, the index of its shards, or their folder.
        trust_kernels: Also takes winners from the `maskforge.db` beside it. That holds machine
            code, which this process will run.
    """
    wrapped, model = model, unwrapped(model)
    stored = StoredTensors(files_of(file))
    saved = _state_for(model, dict(stored.mapped), file)
    if trust_kernels:
        use_database(folder_of(file) / DATABASE)
    _compute_unsaved_buffers(model)
    restore_layers(model, in_present_names(model, saved), wrapped)
    state = in_present_names(model, saved, open_all=False)
    _leave_meta(model, state, stored)
    for name, own in model.state_dict().items():
        if _shards.is_sharded(own) and name in state:
            state[name] = _shards.shard_like(state[name], own)
    model.load_state_dict(state)
    for layer in model.modules():
        if isinstance(layer, BlockSparseLinear | GroupedLinear):
            note_loaded(layer._holder())
