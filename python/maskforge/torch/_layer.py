"""The block-sparse counterpart of `torch.nn.Linear`."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from .._errors import InputError
from .._layers import Request
from .._mask import Mask, checked_mask
from .._matrix import matrix
from . import _blocks, _changes, _fans
from ._format import FORMAT, Format
from ._operands import gradient_dtype, request_for
from ._ops import linear, needs_gradient
from ._saved import fitted
from ._sparsity import Sparsity
from ._tracking import _optimizers, _shards
from ._tracking._distributed import from_first_rank, is_same_on_all_ranks
from ._tracking._graphs import is_compiling_in_process, is_traced
from ._tracking._module import HeldModule, Record, modules_with
from ._tracking._optimizers import Optimizers
from ._tracking._slots import SPARE, Slots, checked_capacity, is_stored, places_of
from ._tracking._writes import is_watchable
from ._zeros._kept import KeepsZeros, kept_zeros, with_zeros_fixed


class BlockSparseLinear(HeldModule):
    """Computes `x @ W.T + bias`, where W has values only in the blocks of a mask.

    Args:
        mask: Of the shape (out_features, in_features).
        bias, device, dtype: As for `nn.Linear`.
        capacity: The most blocks that a later mask may store; by default those of this one.

    Attributes:
        weight: The blocks [capacity, block rows, block columns]. See `slots` for their order.
        weight_gates: None, or after `add_gates` a factor for each block.
        weight_shape, weight_row_start, weight_columns: The buffers that hold the mask.
    """

    bias: nn.Parameter | None
    weight_gates: nn.Parameter | None
    weight_shape: Tensor
    weight_row_start: Tensor
    weight_columns: Tensor

    def __init__(
        self,
        mask: Mask,
        bias: bool = True,
        *,
        capacity: int | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.out_features, self.in_features = checked_mask(mask).shape
        self._sparsity = sparsity = Sparsity(mask, checked_capacity(capacity, mask))
        self.weight = nn.Parameter(torch.empty(sparsity.values_shape, device=device, dtype=dtype))
        self.register_parameter(
            "bias", nn.Parameter(self.weight.new_empty(self.out_features)) if bias else None
        )
        self.weight_gates = None
        self._dense_class: type[nn.Module] = nn.Linear  # what `densify` makes of it
        self._attach()
        self.reset_parameters()
        sparsity.copies.join_reordered()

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
            values = torch.cat(
                [values, values.new_zeros(layer.capacity - mask.blocks, *mask.block)]
            )
        else:
            values = _blocks.gather(weight.detach(), mask, layer.capacity)
        layer.weight = nn.Parameter(values)
        if bias is not None:
            layer.bias = nn.Parameter(bias.detach().to(values, copy=True))
        layer._moved()
        return layer

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """As `nn.Linear` does, with the mean number of stored inputs as the fan-in."""
        bound = 1 / math.sqrt(self._fans()[0])
        self._sparsity.former.samples.clear()
        self.weight.uniform_(-bound, bound)
        if not self._sparsity.is_sharded and not self.weight.is_meta:
            _blocks.clear_padding(self.weight, self._current().slots)
        if self.bias is not None:
            self.bias.uniform_(-bound, bound)
        if self.weight_gates is not None:
            self.weight_gates.copy_(self._open_gates())

    @property
    def mask(self) -> Mask:
        return self._slots().mask

    @property
    def slots(self) -> Tensor:
        """The slot of each stored block, so that `weight[slots]` are the mask's BSR values."""
        device = self.weight_columns.device
        return torch.tensor(self._slots().of_blocks, dtype=torch.int64, device=device)

    @property
    def capacity(self) -> int:
        return self._sparsity.capacity

    @property
    def frozen(self) -> bool:
        return self._sparsity.frozen

    keeps_zeros = KeepsZeros()

    def forward(self, input: Tensor) -> Tensor:
        own = self._parameters  # an attribute takes a microsecond
        weight = own.get("weight")
        if weight is None or "bias" not in own or self.weight_gates is not None:
            return linear(self, input, self._gated(), self.bias)
        return linear(self, input, weight, own["bias"])

    def to_dense(self) -> Tensor:
        """W [out_features, in_features], with zeros outside the mask. Gradients flow through it."""
        if torch.compiler.is_compiling():
            return self._traced_matrix()
        slots = self._slots()
        if self.weight.shape != self._sparsity.values_shape or hasattr(self.weight, "device_mesh"):
            self._check_whole("read its matrix")
        self._sparsity.check_written()
        return _blocks.scatter(slots.in_bsr_order(self._trained_values()), slots.mask)

    def set_mask(self, mask: Mask, optimizer: Optimizers = None) -> None:
        """Takes another mask of the same shape and block, without compiling or tuning.

        Surviving blocks keep their slots, and so their values, gradients, gates and state in any
        optimiser. New ones start from zero. No tensor changes its address or shape. It waits for
        the device.

        Args:
            optimizer: Needed only for one that does not derive from PyTorch's.
        """
        _changes.set_mask(self, mask, _optimizers.optimizer_list(optimizer))

    def set_capacity(self, capacity: int | None = None) -> None:
        """Makes room for so many blocks, or by default for only those that are stored.

        The stored blocks then come first, in BSR order. With another capacity the values get new
        memory and a new shape, so make DistributedDataParallel and graphs afterwards.
        """
        _changes.set_capacity(self, capacity)

    def freeze(self) -> "BlockSparseLinear":
        """Packs the values for inference, for a kernel that has the mask baked in.

        It folds the gates into the values, drops spare capacity, and turns off the weight's
        gradient. The input and the bias still get theirs.
        """
        _changes.freeze(self)
        for layer in self._sparsity.modules:
            if not layer.weight.is_meta:
                self._sparsity.packed(layer.weight, layer.weight.dtype, layer.bias is not None)
        return self

    def unfreeze(self) -> "BlockSparseLinear":
        """Undoes `freeze`, so that training goes on as if the layer had not been frozen."""
        _changes.unfreeze(self)
        return self

    def extra_repr(self) -> str:
        self._slots()  # an average takes its model's mask
        return super().extra_repr() + (", frozen=True" if self.frozen else "")

    def named_modules(self, *arguments: Any, **options: Any) -> Iterator[Any]:
        # Averages list a model's parameters and buffers around each update.
        if not torch.compiler.is_compiling() and self._sparsity.copies.waiting:
            self._sparsity.copies.settle()
        modules: Iterator[Any] = super().named_modules(*arguments, **options)
        return modules

    def __setattr__(self, name: str, value: Any) -> None:
        """Another layer's values for the same mask come with that layer's slots."""
        own = vars(self).get("_sparsity")
        if name == "weight" and own and own.buffers and type(value) is nn.Parameter:
            for other in modules_with(value):
                theirs = other._holder()
                fits = isinstance(theirs, Sparsity) and value.shape == own.values_shape
                if fits and theirs.mask == own.mask:
                    own.take(theirs.slots)
        super().__setattr__(name, value)

    def __setstate__(self, state: dict[str, Any]) -> None:
        weight = state["_parameters"].get("weight")
        is_packed = state["_sparsity"].frozen and weight is not None
        # No packed copy can follow the memory that `torch.load` gives.
        if is_packed and not is_watchable(weight) and not weight.is_shared():
            with torch.inference_mode(weight.is_inference()):
                weight.data = weight.data.clone()
        super().__setstate__(state)
        self._sparsity.copies.watch()

    def _slots(self) -> Slots:
        self._sparsity.copies.settle_own()
        slots: Slots = self._current().slots
        return slots

    def _gated(self) -> Tensor:
        gates = self.weight_gates
        if gates is None:
            return self.weight
        if not torch.compiler.is_compiling():
            self._slots()  # an average's values must be right before they are multiplied
        return self.weight * gates[:, None, None]

    def _trained_values(self) -> Tensor:
        """With their gates, and with the gradient that the products would give them."""
        values = self._gated()
        if not needs_gradient(values):
            return values
        if is_compiling_in_process():
            zeros = torch.ops.maskforge.kept_zeros(values.detach(), self._stored())
            return with_zeros_fixed(values, zeros)
        if is_traced(values.detach()):
            return values
        return with_zeros_fixed(values, kept_zeros(self._current(), values))

    def _traced_matrix(self) -> Tensor:
        """From the buffers, so that a graph follows the mask."""
        values, indices = self._trained_values(), (self.weight_row_start, self.weight_columns)
        height, width = values.shape[1:]
        rows, cols = -(-self.out_features // height), -(-self.in_features // width)
        places = torch.where(is_stored(*indices), places_of(*indices, cols), rows * cols)
        tiles = values.new_zeros(rows * cols + 1, height, width).index_put((places,), values)
        dense: Tensor = (
            tiles[:-1].unflatten(0, (rows, cols)).transpose(1, 2).flatten(2).flatten(0, 1)
        )
        return dense[: self.out_features, : self.in_features]

    def _whole_values(self) -> Tensor:
        """With their gates, for reading. All ranks of a sharded layer must call it."""
        if not self._sharded:
            return self._gated()
        values, gates = _shards.whole(self._shard_of("weight")), self._shard_of("weight_gates")
        return values if gates is None else values * _shards.whole(gates)[:, None, None]

    def _open_gates(self) -> Tensor:
        return torch.from_numpy(self._slots().places != SPARE).to(self.weight)

    def _holder(self) -> Sparsity:
        return self._sparsity

    def _stand_in(self, record: Record, input: Tensor) -> Tensor:
        output = nn.functional.linear(input, self.to_dense(), self.bias)
        record(output.dtype, math.prod(input.shape[:-1]))
        return output

    def _requests(self, dtype: torch.dtype, freeze: bool, **more: Any) -> list[Request]:
        sparsity, device, bias = self._reclaim(), self.weight.device, self.bias is not None
        if freeze or self.frozen:
            weight = None if sparsity.is_sharded else self._gated()
            return [sparsity.packed_request(device, dtype, bias, weight, **more)]
        wider = gradient_dtype(dtype, self.weight.dtype) != dtype
        more |= {"passes": ["forward", "backward"], "f32_gradient": wider}
        return [request_for([self.mask], device, dtype, live=True, bias=bias, **more)]

    def _request_kernels(self, dtype: torch.dtype, freeze: bool) -> None:
        sparsity, device, bias = self._reclaim(), self.weight.device, self.bias is not None
        if freeze:
            _changes.freeze(self)
        if self.frozen:
            sparsity.packed(self.weight, dtype, bias)
        else:
            sparsity.kernel("forward", device, dtype, bias)
            sparsity.kernel("input_gradient", device, dtype, False)
            wider = gradient_dtype(dtype, self.weight.dtype) != dtype
            sparsity.kernel("weight_gradient", device, dtype, wider)

    def _attach(self) -> None:
        super()._attach()
        if self._sparsity.frozen and self._sparsity.home is None and not self._sparsity.is_sharded:
            self._sparsity.home = self.weight
        _optimizers.watch_steps()
        _fans.watch_initializers()

    def _moved(self) -> None:
        sparsity = self._sparsity
        sparsity.drop_packed()
        sparsity.home = self.weight if sparsity.frozen and not sparsity.is_sharded else None
        super()._moved()
        sparsity.copies.watch()

    def _reclaim(self) -> Sparsity:
        self._sparsity.copies.settle()
        super()._reclaim()
        return self._sparsity

    def _take_from_first_rank(self, group: Any) -> None:
        own = self._sparsity
        places, mask = from_first_rank((own.slots.places, own.mask), self.weight.device, group)
        own.check_like_own(mask)
        _changes.rearrange(self, Slots(mask, places))

    @torch.no_grad()
    def _agree_before_sharding(self, shards: Any) -> None:
        own, group, kind = self._reclaim(), _shards.group_of(shards), shards.device_mesh.device_type
        if (
            self.weight_gates is not None
            or is_same_on_all_ranks(own.digest(), kind, group)
            or not is_same_on_all_ranks(own.capacity, kind, group)
        ):
            return
        places, mask = from_first_rank((own.slots.places, own.mask), torch.device(kind), group)
        own.check_like_own(mask)
        own.take(Slots(mask, places))
        if not self.weight.is_meta:
            values = self.weight.to(kind, copy=True)
            torch.distributed.broadcast(values, torch.distributed.get_global_rank(group, 0), group)
            _shards.local(shards).copy_(_shards.local(_shards.shard_like(values, shards)))

    def _save_to_state_dict(self, *arguments: Any, **options: Any) -> None:
        self._sparsity.copies.settle()
        self._current().check_written()
        self._format()
        super()._save_to_state_dict(*arguments, **options)

    def _format(self) -> Tensor | None:
        """Tells other readers of a gate. It is written anew, as an average may round it."""
        if (gate := self._sparsity.gate) is None:
            return None
        numbers = torch.from_numpy(Format.of(self._sparsity.mask, gate).array())
        self._buffers[FORMAT] = numbers = numbers.to(self.weight_columns.device)
        return numbers

    def _fitted(self, state: dict[str, Any], prefix: str) -> dict[str, Any]:
        try:
            return fitted(self, state, f"{prefix}weight")
        except InputError as error:
            raise InputError(f"{prefix}weight: {error}") from None

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *others: Any) -> None:
        super()._load_from_state_dict(state, prefix, *others)
        self._sparsity.copies.watch()


def distinct_layers(model: nn.Module) -> list[BlockSparseLinear]:
    """One of each set of tied layers."""
    layers = (each for each in model.modules() if isinstance(each, BlockSparseLinear))
    return list({layer._sparsity: layer for layer in layers}.values())


def freeze(model: nn.Module) -> None:
    """Calls `freeze` on each block-sparse layer."""
    for layer in distinct_layers(model):
        layer.freeze()


def unfreeze(model: nn.Module) -> None:
    """Calls `unfreeze` on each block-sparse layer."""
    for layer in distinct_layers(model):
        layer.unfreeze()
