"""Giving a model the kinds of layer that a checkpoint has, before the values are loaded."""

import math
from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ..._errors import InputError
from ..._quantized import QuantizedMatrix
from .. import _blocks, _changes
from .._composites._base import Composite, rename
from .._composites._experts import DenseExperts, grouped_like
from .._composites._opening import Opening
from .._composites._quantized import QuantizedExperts
from .._convolution._layer import BlockSparseConv
from .._convolution._norms import drop_norm, folded_in, norms_after, restore_norm
from .._convolution._window import as_matrix, filled_up
from .._experts import GroupedLinear
from .._fixed import FixedMaskModule
from .._format import CODE_SUFFIXES, COMPANIONS, INDEX_SUFFIXES, Format, mask_of, matrix_of, upgrade
from .._layer import BlockSparseLinear
from .._parts import split
from .._quantized import QuantizedLinear
from .._saved import is_conv1d, saved_slots
from .._tracking._holder import Arrays, read, same
from ._convert import swap_back, swapped_layers
from ._penalties import add_gates
from ._quantize import sparse_ties
from ._swaps import check_not_wrapped, finish_swaps
from ._ties import Tie, all_ties, is_convolution, joined, parent_of

State = dict[str, Tensor]
_MEANINGS = (*INDEX_SUFFIXES, "_format")
_EXPERTS = (DenseExperts, GroupedLinear, QuantizedExperts)


def modules_when_open(model: nn.Module) -> Iterator[tuple[str, Any]]:
    for name, module in model.named_modules(remove_duplicate=False):
        yield name, module
        if opening := Opening.of(module):
            yield from ((joined(name, own), part) for own, part in opening.parts.items())


def in_present_names(model: nn.Module, state: State, *, open_all: bool = True) -> State:
    """With those of today's layouts and of open modules, by default as if all were open."""
    state = dict(state)
    for name, module in model.named_modules(remove_duplicate=False):
        prefix = joined(name, "")
        if isinstance(module, Composite):
            rename(state, prefix, module._sources)
        elif open_all and (opening := Opening.of(module)):
            rename(state, prefix, opening.sources)
        elif isinstance(module, FixedMaskModule):
            for key, tensor in upgrade(state, prefix, module._holder().saved_format).items():
                if tensor is None:
                    del state[key]
                else:
                    state[key] = tensor
            if isinstance(module, QuantizedLinear) and f"{prefix}weight_codes" in state:
                state.setdefault(f"{prefix}weight", module.weight)
    return state


def _arrays(state: State, name: str, suffixes: Collection[str]) -> Arrays:
    for suffix in suffixes:
        if name + suffix not in state:
            raise InputError(f"the values mean nothing without {name}{suffix}, which is missing")
    return read([state[name + suffix] for suffix in suffixes])


def _dense_shape(state: State, name: str) -> tuple[int, ...]:
    """Of one layer's matrices, one below the other."""
    if f"{name}_format" in state:
        arrays = _arrays(state, name, _MEANINGS)
        format, shape = Format.decode(arrays[-1]), mask_of(arrays).shape
        return (format.matrices * format.rows, shape[1]) if format.experts else shape
    return saved_slots(state, name).mask.shape


def dense_shapes(model: nn.Module, state: State) -> dict[str, tuple[int, ...]]:
    """They are the same for any masks and quantization. The state has the present names."""
    shapes = {name: tuple(tensor.shape) for name, tensor in state.items()}
    for name in state:
        if f"{name}_row_start" in state:
            try:
                shapes[name] = _dense_shape(state, name)
            except InputError as error:
                raise InputError(f"{name}: {error}") from None
            for suffix in COMPANIONS:
                shapes.pop(name + suffix, None)
    for path, module in modules_when_open(model):
        name = joined(path, "weight")
        is_dense = name in state and f"{name}_row_start" not in state
        if name in state and not is_dense and _convolves(module):
            (rows, cols), kernel = shapes[name], module.kernel_size
            if cols == math.prod(kernel) * filled_up(module.in_channels, state[name].shape[-1]):
                shapes[name] = rows, module.in_channels, *kernel
        if is_dense and _is_transposed(model, path, module):
            shapes[name] = (*shapes[name][:-2], *shapes[name][:-3:-1])
        if is_dense and isinstance(module, _EXPERTS) and len(shapes[name]) == 3:
            shapes[name] = shapes[name][0] * shapes[name][1], shapes[name][2]
    return shapes


def _convolves(module: nn.Module) -> bool:
    return isinstance(module, BlockSparseConv) or is_convolution(module)


def folded_norms(model: nn.Module, state: State) -> dict[str, str]:
    """The model's batch norms that the state has folded away, by their convolutions' names."""
    names = [
        name
        for name, module in model.named_modules()
        if name and _convolves(module) and is_sparse_in(state, name) and f"{name}.bias" in state
    ]
    pairs = norms_after(model, names).items()
    return {name: norm for name, norm in pairs if f"{norm}.running_var" not in state}


def unfolded_norms(model: nn.Module, state: State) -> dict[str, str]:
    """Those that the model has folded away and the state has not, likewise."""
    return {name: norm for norm, name in folded_in(model).items() if f"{norm}.running_var" in state}


def _is_transposed(model: nn.Module, path: str, module: nn.Module) -> bool:
    if isinstance(module, DenseExperts):
        return module.transposed
    if isinstance(module, _EXPERTS):
        return bool(getattr(parent_of(model, path), "is_transposed", False))
    return is_conv1d(getattr(module, "_dense_class", type(module)))


def _saved_matrix(state: State, name: str, like: Tensor) -> QuantizedMatrix:
    suffixes = CODE_SUFFIXES if f"{name}_zero_points" in state else CODE_SUFFIXES[:-1]
    arrays = _arrays(state, name, (*_MEANINGS, *suffixes))
    return matrix_of(arrays, {torch.float16: "f16", torch.bfloat16: "bf16"}.get(like.dtype, "f32"))


def _quantized_linear(
    state: State, name: str, like: Tensor, bias: Tensor | None
) -> QuantizedLinear:
    format: Any = Format.decode(*_arrays(state, name, ["_format"])).of_codes()
    return QuantizedLinear(
        _saved_matrix(state, name, like),
        bias,
        format.activation,
        fp8_output=format.fp8_output,
        device=like.device,
        dtype=like.dtype,
    )


def fits(layer: Any, state: State, path: str) -> bool:
    """Whether the layer can load what is saved for it."""
    name = f"{path}.weight"
    if isinstance(layer, FixedMaskModule):
        holder = layer._holder()
        keys = {f"weight{suffix}" for suffix in COMPANIONS if name + suffix in state}
        if keys != holder.buffers.keys():
            return False
        *indices, format = _arrays(state, name, _MEANINGS)
        is_alike = Format.decode(format).of_codes()[:7] == holder.saved_format[:7]
        return is_alike and same(indices, [*holder.meanings.values()][:3])
    if f"{name}_row_start" in state:
        return isinstance(layer, BlockSparseLinear) and f"{name}_codes" not in state
    if isinstance(layer, BlockSparseLinear) and not layer.weight.is_meta:
        dense = state[name].T if is_conv1d(layer._dense_class) else state[name]
        if isinstance(layer, BlockSparseConv):
            dense = as_matrix(dense, layer.mask.block[1])
        stored = _blocks.gather(dense, layer.mask, layer.mask.blocks)
        return bool(stored.count_nonzero() == dense.count_nonzero())
    return name in state and not isinstance(layer, BlockSparseLinear)


def _successor(layer: Any, state: State, path: str) -> nn.Module:
    """For experts, or a layer that is saved quantized."""
    name, like = f"{path}.weight", layer.weight
    if isinstance(layer, _EXPERTS) and f"{name}_codes" in state:
        return QuantizedExperts._like_experts(layer, _saved_matrix(state, name, like))
    if isinstance(layer, _EXPERTS):
        masks = split(mask_of(_arrays(state, name, _MEANINGS)), layer.out_features)
        experts = grouped_like(layer, masks, like)
        experts._groups.keeps_zeros = None
        return experts
    made = _quantized_linear(state, name, like, layer.bias)
    made._dense_class = getattr(layer, "_dense_class", type(layer))
    return made


def is_sparse_in(state: State, path: str) -> bool:
    return f"{path}.weight_row_start" in state


def _misfits(model: nn.Module, state: State) -> list[tuple[Tie, str]]:
    """Each with a name under which the state has its successor."""
    ties = [*all_ties(model, convolutions=True), *sparse_ties(model)]
    ties += [
        Tie({name: layer})
        for name, layer in model.named_modules()
        if name and isinstance(layer, QuantizedLinear | QuantizedExperts)
    ]
    found = []
    for tie in ties:
        path = next((name for name in tie.modules if is_sparse_in(state, name)), None)
        if path is not None and not fits(tie.first, state, path):
            if tie.obstacle:
                raise InputError(f"cannot convert {path!r}: {tie.obstacle}")
            found.append((tie, path))
    return found


@torch.no_grad()
def restore_layers(model: nn.Module, state: State, wrapped: nn.Module | None = None) -> None:
    """Swaps the layers that cannot load their entries. The state has the present names.

    Args:
        wrapped: The model with the wrappers that it was taken from.
    """
    if isinstance(model, nn.Linear):
        return
    backwards = {
        path: layer
        for path, layer in swapped_layers(model).items()
        if path
        and f"{path}.weight" in state
        and f"{path}.weight_codes" not in state
        and (isinstance(layer, QuantizedLinear) or not is_sparse_in(state, path))
        and not fits(layer, state, path)
    }
    misfits, folded = _misfits(model, state), folded_norms(model, state)
    unfolded = unfolded_norms(model, state)
    if not (backwards or misfits or folded or unfolded):
        return
    check_not_wrapped(model if wrapped is None else wrapped)
    for convolution, norm in folded.items():
        drop_norm(model, convolution, norm)
    for convolution, norm in unfolded.items():
        restore_norm(model, convolution, norm)
    if backwards:
        swap_back(model, backwards)
        misfits = _misfits(model, state)
    for tie, path in misfits:
        if isinstance(tie.first, _EXPERTS) or f"{path}.weight_codes" in state:
            layers = set(tie.modules.values())
            tie.swap(model, {each: _successor(each, state, path) for each in layers})
            continue
        slots = saved_slots(state, f"{path}.weight")
        tie.convert(model, slots.mask)
        layer: Any = model.get_submodule(path)
        _changes.rearrange(layer, slots)
        layer._sparsity.keeps_zeros = None
        if f"{path}.weight_gates" in state:
            add_gates(layer)
    finish_swaps(model)
