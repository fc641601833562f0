"""A layer's mask with its kernels."""

import functools
import weakref
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from .._errors import InputError
from .._layers import Layer, Request
from .._mask import Mask
from . import _blocks
from ._format import INDEX_NAMES
from ._frozen import Frozen
from ._linear._live import LivePass
from ._operands import request_for
from ._parts import Gate, split
from ._tracking._averages import Copies, weight_of
from ._tracking._epochs import Epoch
from ._tracking._graphs import beside_capture, is_capturing
from ._tracking._holder import Arrays, Holder
from ._tracking._slots import Move, Slots
from ._tracking._stale import FormerValues
from ._tracking._writes import Snapshot


class Sparsity(Holder):
    """What tied layers share beside their values. Its `kernel`s are the live ones.

    Attributes:
        gate: Of a GatedLinear's G above U, whose packed kernel is then the fused one.
        home: The weight of frozen layers.
        thaw: What `unfreeze` restores.
        saved: The slots at the last load or checkpoint, which an optimiser's loaded state has too.
        keeps_zeros: Those within its blocks. None until the values have been looked at.
        observer: Sees each x with its dy, and a convolution's window.
        last_call: What the forward product has checked of its last operands.
        forms: The settings of a convolution's kernels, for each size of input that it has met.
    """

    def __init__(
        self,
        mask: Mask,
        capacity: int,
        frozen: bool = False,
        name: str = "",
        gate: Gate | None = None,
    ) -> None:
        super().__init__()
        self.rows, self.cols = mask.shape
        self.frozen, self.name, self.gate = frozen, name, gate
        self.home: nn.Parameter | None = None
        self.has_packed_copy = False
        self.keeps_zeros: bool | None = False
        self.thaw: Any = None
        self.saved: Slots | None = None
        self.observer: Callable[..., None] | None = None
        self.forms: dict[Any, dict[tuple[int, int], Any]] = {}
        self.optimizers: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
        self.copies = Copies(self, mask)
        self.former = FormerValues()
        self.epoch = Epoch()
        self._packed: dict[tuple[Any, ...], Frozen] = {}
        self._set_slots(Slots.bsr(mask, capacity))

    def __reduce__(self) -> tuple[Any, ...]:
        arguments = self.mask, self.capacity, self.frozen, self.name, self.gate
        state = self.slots.places, self.thaw, self.copies.name(), self.keeps_zeros
        return Sparsity, arguments, state

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        places, self.thaw, original, self.keeps_zeros = state
        self._set_slots(Slots(self.mask, places))
        self.saved = self.slots
        self.copies.join(original)

    def arrays(self) -> dict[str, NDArray[Any]]:
        return dict(zip(INDEX_NAMES, self.slots.encode(), strict=True))

    def settings(self) -> tuple[Any, ...]:
        return self.mask.block

    def digest(self) -> int:
        return self.slots.digest

    @classmethod
    def _of_arrays(cls, arrays: Arrays, *settings: Any) -> "Sparsity":
        slots = Slots.decode(arrays, settings)
        sparsity = cls(slots.mask, slots.capacity)
        sparsity._set_slots(slots)
        sparsity.keeps_zeros = None
        return sparsity

    def _overwritten(self, arrays: Arrays) -> None:
        if self.copies.explain(arrays):
            self.write()
            return
        try:
            slots = Slots.decode(arrays, self.mask.block)
            self.check_like_own(slots.mask)
        except InputError as error:
            raise InputError(
                f"the buffers {', '.join(INDEX_NAMES)} were overwritten with what is no mask of "
                f"this layer ({error}); copy them whole, and leave them out of sums and averages"
            ) from None
        self.take(slots)
        self.saved = slots
        self.former.samples.clear()
        self.copies.watch()

    def check_written(self) -> None:
        """Refuses values that belong to earlier slots."""
        if self.former.samples and (weight := weight_of(self)) is not None:
            self.former.check(weight, self.slots)

    def accept_written(self) -> None:
        if self.former.samples and (weight := weight_of(self)) is not None:
            self.former.accept(weight)

    def check_like_own(self, mask: Mask) -> None:
        own = self.mask
        if not isinstance(mask, Mask) or (mask.shape, mask.block) != (own.shape, own.block):
            raise InputError(f"got {mask!r:.80}, but the layer has {own}")

    def parameters(self) -> dict[nn.Parameter, float]:
        """Those of all tied layers that have an item for each slot, with a new block's value."""
        found: dict[nn.Parameter, float] = {}
        for layer in self.modules:
            found[layer.weight] = found[layer._shard_of("weight")] = 0
            if layer.weight_gates is not None:
                found[layer.weight_gates] = found[layer._shard_of("weight_gates")] = 1
        return found

    @property
    def is_flattened(self) -> bool:
        """By the first FSDP, whose shards are no runs of slots."""
        return self.is_sharded and not any(layer._sharded for layer in self.modules)

    def take(self, slots: Slots) -> None:
        """Has kernels, buffers and gradients follow. The caller moves or loads the values."""
        old = self.slots
        if slots == old:
            return
        if slots.capacity != old.capacity:
            self._kernels = {}
        self._kernels = {key: own for key, own in self._kernels.items() if own.suits(slots.mask)}
        try:
            self._follow(slots)
        except BaseException:
            self._follow(old)
            raise
        self._set_slots(slots)
        self.epoch.advance()
        self.drop_packed()
        move = Move(old, slots)
        for parameter in [] if self.is_flattened else self.parameters():
            if parameter.is_leaf and parameter.grad is not None:
                parameter.grad = move(parameter.grad) if slots.capacity == old.capacity else None
        if len(self.buffers[INDEX_NAMES[-1]]) == slots.capacity:
            self.write()
        else:
            self.place(self.token.device)

    def _set_slots(self, slots: Slots) -> None:
        self.slots, self.mask, self.capacity = slots, slots.mask, slots.capacity
        self.values_shape = (slots.capacity, *slots.mask.block)
        self.last_call: Any = None

    def _follow(self, slots: Slots) -> None:
        if self._kernels:
            # Planning takes milliseconds for each, and releases the GIL.
            with ThreadPoolExecutor() as pool:
                list(pool.map(lambda kernel: kernel.follow(slots), self._kernels.values()))

    def layers(self) -> list[Layer]:
        return [*self._packed.values(), *self._kernels.values()]

    def drop_packed(self) -> None:
        if self._packed:
            self._packed, self.has_packed_copy = {}, False
            self.renew_token()

    def renew(self) -> None:
        self.drop_packed()
        self.forms = {}
        super().renew()

    def _new_kernel(self, *key: Any) -> LivePass:
        """`extra` is the forward product's bias, or whether dW is float32."""
        product, device, dtype, extra, *form = key
        option = dict(*form) | {"bias" if product == "forward" else "f32_gradient": extra}
        return LivePass(self.slots, product, device, dtype, name=self.name, **option)

    def packed(self, weight: Tensor, dtype: torch.dtype, bias: bool, *form: Any) -> Frozen | None:
        """The baked kernel, if one can compute with this very tensor."""
        key = (weight.device, dtype, bias, *form)
        if (kernel := self._packed.get(key)) is None:
            home = self.home
            if home is None or home.device != weight.device or not weight.is_set_to(home):
                return None
            request = functools.partial(self.packed_request, weight.device, dtype, bias, weight)
            made = beside_capture(lambda: Frozen(request(**dict(*form)), weight, self.slots))
            kernel = self._packed.setdefault(key, made)
            self.has_packed_copy |= kernel.is_copy and dtype is weight.dtype
        if kernel.serves(weight):
            return kernel
        if not kernel.has_lost_zeros or is_capturing():
            return None
        self.drop_packed()
        return self.packed(weight, dtype, bias, *form)

    def serves_from_packed(self) -> bool:
        home = self.home
        return home is not None and all(each.serves(home) for each in self._packed.values())

    def packed_request(
        self,
        device: torch.device,
        dtype: torch.dtype,
        bias: bool,
        weight: Tensor | None = None,
        **more: Any,
    ) -> Request:
        """For kernels that skip the zeros which `weight` has within its blocks."""
        masks, more = [self.mask], {"name": self.name} | more
        if self.gate is not None:
            masks = split(self.mask, self.gate.rows)
            more |= {"op": "gated", "activation": self.gate.activation}
        if weight is not None and dtype.itemsize == 2 and more.get("op") != "conv":
            values, elements = self.slots.in_bsr_order(weight), sum(map(_blocks.covered, masks))
            more |= _blocks.zero_pattern(values, self.mask, elements)
            # Large batches would otherwise tip the choice to a dense copy, at the cost of decoding.
            more["compact"] = "nonzero_percent" in more
        return request_for(masks, device, dtype, bias=bias, **more)

    def is_pruned_within(self, weight: Tensor) -> bool:
        rows = self.gate.rows if self.gate else self.rows
        return _blocks.is_pruned_within(self.slots.in_bsr_order(weight), self.mask, rows)

    def add_to(self, snapshot: Snapshot) -> bool:
        if self.epoch.has_advanced:
            snapshot.checks.append(self.epoch.check)
        if self.home is not None and any(each.is_copy for each in self._packed.values()):
            snapshot.add_stamped(self.home)
        return super().add_to(snapshot) and not self.copies.waiting

    def guard(self, kernel: Frozen | LivePass) -> None:
        """A graph follows new masks and values, and keeps a live kernel that tuning replaces."""
        live = kernel if isinstance(kernel, LivePass) else None
        packed, capacity = weakref.ref(kernel), self.capacity

        def is_current(own: Sparsity) -> bool:
            if own.copies.waiting:
                own.copies.settle()
            own.epoch.check()
            if live is None:
                return any(
                    each is packed() and own.home is not None and each.serves(own.home)
                    for each in own._packed.values()
                )
            if own.capacity == capacity:
                live.follow(own.slots)
            return own.capacity == capacity

        self.guard_graph(id(kernel), is_current)
