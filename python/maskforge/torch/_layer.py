"""The block-sparse counterpart of `torch.nn.Linear`."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from .. import _native
from .._errors import InputError
from .._layers import KernelInfo
from .._mask import Mask
from .._matrix import matrix
from . import _blocks
from ._operands import aligned_bytes
from ._ops import linear
from ._sparsity import Sparsity

Optimizers = Optimizer | Iterable[Optimizer] | None

_INDEX_KEYS = ("shape", "row_start", "columns")
# What goes with a layer's values in a state dict, by the end of its name.
COMPANIONS = tuple(f"_{key}" for key in (*_INDEX_KEYS, "gates"))


def is_conv1d(kind: type) -> bool:
    """Hugging Face's, which stores inputs x outputs."""
    return kind.__name__ == "Conv1D" and kind.__module__.startswith("transformers.")


def optimizer_list(optimizer: Optimizers) -> list[Optimizer]:
    if optimizer is None:
        return []
    return list(optimizer) if isinstance(optimizer, Iterable) else [optimizer]


def _checked_capacity(capacity: int | None, mask: Mask) -> int:
    if capacity is None:
        return mask.blocks
    return _native.integer("the capacity", capacity, mask.blocks, math.prod(mask.grid))


def _replace_data(parameter: nn.Parameter, data: Tensor) -> None:
    parameter.grad = None
    # While any old loss lives, autograd expects the old shape. Only a change of type resets that.
    other = torch.float64 if parameter.dtype == torch.float32 else torch.float32
    parameter.data = parameter.new_empty(0, dtype=other)
    parameter.data = data


class BlockSparseLinear(nn.Module):
    """Computes `x @ W.T + bias`, where W has values only in the blocks of a mask.

    Args:
        mask: Of the shape (out_features, in_features).
        bias, device, dtype: As for `nn.Linear`.
        capacity: The most blocks that a later mask may store; by default those of this one.

    Attributes:
        weight: BSR values [capacity, block rows, block columns], with the stored blocks first.
        weight_gates: None, or after `add_gates` a factor for each block.
    """

    weight: nn.Parameter
    bias: nn.Parameter | None
    weight_gates: nn.Parameter | None

    def __init__(
        self,
        mask: Mask,
        bias: bool = True,
        *,
        capacity: int | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        if not isinstance(mask, Mask):
            raise InputError(f"the mask is {type(mask).__name__}; make one with maskforge.Mask")
        super().__init__()
        self.out_features, self.in_features = mask.shape
        sparsity = Sparsity(mask, _checked_capacity(capacity, mask))
        self.weight = nn.Parameter(torch.empty(sparsity.values_shape, device=device, dtype=dtype))
        self.register_parameter(
            "bias", nn.Parameter(self.weight.new_empty(self.out_features)) if bias else None
        )
        self.weight_gates = None
        self._dense_class: type[nn.Module] = nn.Linear  # what `densify` makes of it
        self._share(sparsity)
        self.reset_parameters()

    @classmethod
    def from_dense(
        cls, weight: Any, mask: Mask, bias: Tensor | None = None, *, capacity: int | None = None
    ) -> "BlockSparseLinear":
        """Copies the mask's blocks of a weight [out_features, in_features], and the bias.

        The weight may also be whatever `maskforge.matrix` takes, such as a sparse matrix.
        """
        layer = cls(mask, bias is not None, capacity=capacity, device="meta")
        if not isinstance(weight, Tensor) or weight.layout != torch.strided:
            values = torch.tensor(matrix(weight, mask=mask).values)
            if isinstance(weight, Tensor):
                values = values.to(weight.device, weight.dtype)
            values = _blocks.resized(values, mask.blocks, layer.capacity)
        elif weight.shape == mask.shape:
            values = _blocks.gather(weight.detach(), mask, layer.capacity)
        else:
            raise InputError(f"the weight is {tuple(weight.shape)}, but the mask is {mask.shape}")
        layer.weight = nn.Parameter(values)
        if bias is not None:
            layer.bias = nn.Parameter(bias.detach().to(values, copy=True))
        layer._share(layer._sparsity)
        return layer

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """As `nn.Linear` does, with the mean number of stored inputs as the fan-in."""
        bound = 1 / math.sqrt(max(self.in_features * self.mask.density, 1))
        _blocks.clear_padding(self.weight.uniform_(-bound, bound), self.mask)
        if self.bias is not None:
            self.bias.uniform_(-bound, bound)
        if self.weight_gates is not None:
            self.weight_gates.copy_(self._open_gates())

    @property
    def mask(self) -> Mask:
        return self._sparsity.mask

    @property
    def capacity(self) -> int:
        return self._sparsity.capacity

    @property
    def frozen(self) -> bool:
        return self._sparsity.frozen

    @property
    def kernels(self) -> list[KernelInfo]:
        """Those that its products have requested so far."""
        return self._sparsity.kernels()

    def forward(self, input: Tensor) -> Tensor:
        weight = self.weight if self.weight_gates is None else self._gated()
        return linear(self, input, weight, self.bias)

    def to_dense(self) -> Tensor:
        """W [out_features, in_features], with zeros outside the mask. Gradients flow through it."""
        return _blocks.scatter(self._gated(), self.mask)

    @torch.no_grad()
    def set_mask(self, mask: Mask, optimizer: Optimizers = None) -> None:
        """Takes another mask of the same shape and block, without compiling or tuning.

        Surviving blocks keep their values, gradients, gates and state in the optimisers, and new
        ones start from zero. No tensor changes its address or shape. It waits for the device.
        """
        self._check_like_own(mask)
        if self.frozen:
            raise InputError("the layer is frozen; call unfreeze() before changing its mask")
        if mask.blocks > self.capacity:
            raise InputError(
                f"the mask stores {mask.blocks} blocks, but the layer's capacity is "
                f"{self.capacity}; see set_capacity"
            )
        self._sparsity.check_sole_owner()
        optimizers = optimizer_list(optimizer)
        moving: dict[int, tuple[Tensor, float]] = {}  # by address, since tensors may share memory
        for parameter, start in self._block_parameters().items():
            states = [each.state.get(parameter, {}) for each in optimizers]
            moving[parameter.data_ptr()] = parameter, start
            for other in (parameter.grad, *(value for state in states for value in state.values())):
                if isinstance(other, Tensor) and other.shape[:1] == (self.capacity,):
                    moving.setdefault(other.data_ptr(), (other, 0))
        move = _blocks.Move(self.mask, mask)
        self._sparsity.set_mask(mask)
        for tensor, start in moving.values():
            with torch.inference_mode(tensor.is_inference()), torch.no_grad():
                move(tensor, start)

    def set_capacity(self, capacity: int | None = None) -> None:
        """Makes room for so many blocks, or by default for only those that are stored.

        The values get new memory and a new shape, so make optimisers, DistributedDataParallel and
        graphs afterwards.
        """
        room = _checked_capacity(capacity, self.mask)
        if room == self.capacity:
            return
        with torch.inference_mode(self.weight.is_inference()), torch.no_grad():
            for parameter in self._block_parameters():
                _replace_data(parameter, _blocks.resized(parameter, self.mask.blocks, room))
        self._sparsity.reset(self.mask, room)

    def freeze(self) -> "BlockSparseLinear":
        """Packs the values for inference, for a kernel that has the mask baked in.

        It folds the gates into the values, drops spare capacity, and turns off the weight's
        gradient. The input and the bias still get theirs.
        """
        self._freeze_values()
        for layer in self._sparsity.layers:
            if not layer.weight.is_meta:
                self._sparsity.packed(layer.weight, layer.weight.dtype, layer.bias is not None)
        return self

    def unfreeze(self) -> "BlockSparseLinear":
        """Has the layer read its values in place again, and train them."""
        if self.frozen:
            self._sparsity.frozen = False
            self._sparsity.drop_packed()
            for parameter in self._block_parameters():
                parameter.requires_grad_(True)
        return self

    def extra_repr(self) -> str:
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, "
            f"bias={self.bias is not None}, block={self.mask.block}, "
            f"density={self.mask.density:.3g}{', frozen=True' if self.frozen else ''}"
        )

    def _share(self, sparsity: Sparsity) -> None:
        self._sparsity = sparsity
        self._token = sparsity.token(self.weight.device)
        sparsity.layers.add(self)

    def _gated(self) -> Tensor:
        gates = self.weight_gates
        return self.weight if gates is None else self.weight * gates[:, None, None]

    def _open_gates(self) -> Tensor:
        return _blocks.resized(self.weight.new_ones(self.capacity), self.mask.blocks, self.capacity)

    def _block_parameters(self) -> dict[nn.Parameter, float]:
        """Those of all tied layers that have an item for each block, with a new block's value."""
        found: dict[nn.Parameter, float] = {}
        for layer in self._sparsity.layers:
            found[layer.weight] = 0
            if layer.weight_gates is not None:
                found[layer.weight_gates] = 1
        return found

    def _check_like_own(self, mask: Mask) -> None:
        own = self.mask
        if not isinstance(mask, Mask) or (mask.shape, mask.block) != (own.shape, own.block):
            raise InputError(f"got {mask!r:.80}, but the layer has {own}")

    def _freeze_values(self) -> None:
        if self.frozen:
            return
        with torch.inference_mode(self.weight.is_inference()), torch.no_grad():
            layers = {layer.weight: layer for layer in self._sparsity.layers}
            for weight, layer in layers.items():
                values = layer._gated()[: self.mask.blocks]
                memory = aligned_bytes(values.nbytes, values.device)
                _replace_data(weight, memory.view(values.dtype).view(values.shape).copy_(values))
                weight.requires_grad_(False)
        for layer in self._sparsity.layers:
            del layer.weight_gates
            layer.weight_gates = None
        self._sparsity.reset(self.mask, self.mask.blocks)
        self._sparsity.frozen = True

    def _adopt(self, mask: Mask, capacity: int) -> None:
        """Takes a mask whose values are about to be copied in."""
        self._check_like_own(mask)
        room = mask.blocks if self.frozen else max(capacity, self.capacity)
        self.set_capacity(max(room, self.mask.blocks))
        self._sparsity.drop_packed()
        self._sparsity.set_mask(mask)
        self.set_capacity(room)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "BlockSparseLinear":
        before = self.weight.detach()
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        if self.weight.data_ptr() != before.data_ptr():
            self._sparsity.drop_packed()
        self._share(self._sparsity)
        return self

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self._share(self._sparsity)

    def _save_to_state_dict(
        self, destination: dict[str, Any], prefix: str, keep_vars: bool
    ) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for key, tensor in self._sparsity.index_tensors(self.weight.device).items():
            destination[f"{prefix}weight_{key}"] = tensor

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        name = f"{prefix}weight"
        if name in state_dict:
            try:
                with torch.no_grad():
                    state_dict = self._fitted(state_dict, name)
            except InputError as error:
                error_msgs.append(f"{name}: {error}")
                return
        else:
            missing_keys += [f"{name}_{key}" for key in _INDEX_KEYS if strict]
        super()._load_from_state_dict(
            state_dict, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        )
        self._share(self._sparsity)

    def _fitted(self, state: dict[str, Any], name: str) -> dict[str, Any]:
        """Adopts the saved mask, and gives the state in the shapes of the layer's parameters."""
        values, gates = state[name], state.get(f"{name}_gates")
        if values.dim() == 2:
            values = values.T if is_conv1d(self._dense_class) else values
            if values.shape != self.mask.shape:
                raise InputError(f"the matrix is {tuple(values.shape)}, and not {self.mask.shape}")
            dense, values = values, _blocks.gather(values, self.mask, self.capacity)
            if values.count_nonzero() != dense.count_nonzero():
                raise InputError("the matrix has values outside the mask; load it before sparsify")
            self._adopt(self.mask, self.capacity)
        else:
            self._adopt(saved_mask(state, name), len(values))

        taken = [name + suffix for suffix in COMPANIONS]
        fitted = {key: value for key, value in state.items() if key not in taken}
        blocks = self.mask.blocks
        if self.weight_gates is not None:
            gates = values.new_ones(blocks) if gates is None else gates
            fitted[f"{name}_gates"] = _blocks.resized(gates, blocks, self.capacity)
        elif gates is not None:
            values = values * gates[:, None, None]
        same = len(values) == self.capacity
        fitted[name] = values if same else _blocks.resized(values, blocks, self.capacity)
        return fitted


def saved_mask(state: Any, name: str) -> Mask:
    """The mask of the values that a state dict has under `name`."""
    values, gates = state[name], state.get(f"{name}_gates")
    for key in _INDEX_KEYS:
        if f"{name}_{key}" not in state:
            raise InputError(f"the values mean nothing without {name}_{key}, which is missing")
    shape, row_start, columns = (state[f"{name}_{key}"] for key in _INDEX_KEYS)
    if values.dim() != 3 or shape.dim() != 1 or row_start.dim() != 1 or len(row_start) == 0:
        raise InputError("the values need 3 dimensions, and the shape and the row starts 1")
    if any(each is not None and each.shape != values.shape[:1] for each in (columns, gates)):
        raise InputError(f"columns and gates need one item for each of the {len(values)} blocks")
    stored = columns[: max(int(row_start[-1]), 0)]
    mask = Mask.from_indices(shape.tolist(), tuple(values.shape[1:]), row_start.cpu(), stored.cpu())
    _checked_capacity(len(values), mask)
    return mask


def named_layers(model: nn.Module) -> dict[str, BlockSparseLinear]:
    return {
        name: module
        for name, module in model.named_modules()
        if isinstance(module, BlockSparseLinear)
    }


def distinct_layers(model: nn.Module) -> list[BlockSparseLinear]:
    """One of each set of tied layers."""
    return list({layer._sparsity: layer for layer in named_layers(model).values()}.values())


def freeze(model: nn.Module) -> None:
    """Calls `freeze` on each block-sparse layer."""
    for layer in distinct_layers(model):
        layer.freeze()


def unfreeze(model: nn.Module) -> None:
    """Calls `unfreeze` on each block-sparse layer."""
    for layer in distinct_layers(model):
        layer.unfreeze()
