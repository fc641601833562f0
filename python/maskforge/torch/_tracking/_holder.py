"""How a module's buffers and its kernels stay in step, and how an operation finds the kernels.

A mask lies in ordinary buffers, so whatever copies, saves or exports a module takes it along. The
holder has the kernels for what the buffers said when it last read them, and reads them again after
any write.
"""

import secrets
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from ..._errors import Error, InputError
from ..._layers import HasKernels, Layer, Request
from ..._mask import Mask
from . import _distributed, _graphs, _shards
from ._writes import STAMP, Snapshot, address, is_marked, note_change, stamp

Arrays = Sequence[NDArray[Any]]
Record = Callable[[torch.dtype, int], None]  # takes the type and the batch of one product
_Kind = TypeVar("_Kind", bound="Holder")

_STALE_GRAPH = (
    "a layer of this CUDA graph has since been moved, frozen, tuned, resized, dropped or given "
    "another mask to bake in; capture the graph again"
)

_holders: "weakref.WeakValueDictionary[int, Holder]" = weakref.WeakValueDictionary()


def read(tensors: Sequence[Tensor]) -> Arrays:
    """Copies on the host. It waits for their device."""
    if any(each.is_cuda for each in tensors) and torch.cuda.is_current_stream_capturing():
        raise Error("the mask was written or copied during a graph capture; do that before")
    copies = [each.detach().to("cpu", copy=True) for each in tensors]
    return [(each.float() if each.is_floating_point() else each).numpy() for each in copies]


def same(first: Arrays, second: Arrays) -> bool:
    return len(first) == len(second) and all(
        np.array_equal(a, b, equal_nan=a.dtype.kind == "f")
        for a, b in zip(first, second, strict=True)
    )


def is_truncated(arrays: Arrays, own: Arrays) -> bool:
    """Whether they are what averaging integers with themselves in floating point leaves."""
    if [each.shape for each in arrays] != [each.shape for each in own]:
        return False
    new, old = (np.concatenate(each).astype(np.int64) for each in (arrays, own))
    lost = np.abs(old) - np.abs(new)
    return bool(
        np.all((lost <= 1 + np.abs(old) // 100) & (lost >= -(np.abs(old) >> 22)))
        and np.unique([old, new], axis=1).shape[1] == len(np.unique(old))
    )


def _notes(tensor: Tensor) -> dict[str, Any]:
    """They last as long as the tensor's memory, and no copy gets them."""
    return vars(tensor.untyped_storage())


def modules_with(values: Tensor) -> list[Any]:
    """Those whose values start where these do."""
    homes = {each: each._home() for each in _notes(values).get("maskforge_modules", ())}
    return [
        module
        for module, home in homes.items()
        if home.untyped_storage() is values.untyped_storage()
        and home.storage_offset() == values.storage_offset()
    ]


class Holder:
    """The kernels of a module, or of several tied ones. They are requested when first needed.

    Attributes:
        buffers: By their names in the modules. They keep their identity, though not their memory.
        token: Stands for the holder under `torch.compile`, since CUDA graphs would take a pointer
            to each buffer at each replay, which counts as a write. It holds a random number, so a
            copy of it finds this holder or none.
    """

    on_host: ClassVar[bool] = False  # whether the buffers stay there
    mask: Mask  # those of several matrices are stacked

    def __init__(self) -> None:
        self.modules: weakref.WeakSet[Any] = weakref.WeakSet()
        self.buffers: dict[str, Tensor] = {}
        self.group: Any = None  # of the DistributedDataParallel or FSDP2 that has the modules
        self.is_sharded = self.is_copy = False
        self._kernels: dict[tuple[Any, ...], Any] = {}
        self.watched: list[tuple[str, Tensor, torch.UntypedStorage, dict[str, Any], int]] = []
        self._number = secrets.randbits(63)
        with torch.inference_mode(False):
            self.token = torch.tensor([self._number], device="cpu")
        _holders[self._number] = self
        own = weakref.ref(self)
        self._witness: _graphs.Witness = lambda to: (
            (alive := own()) is not None and alive.add_to(to)
        )
        weakref.finalize(self, note_change)

    def arrays(self) -> dict[str, NDArray[Any]]:
        """What the buffers should hold."""
        raise NotImplementedError

    def settings(self) -> tuple[Any, ...]:
        """What else decides the kernels."""
        raise NotImplementedError

    @classmethod
    def _of_arrays(cls: type[_Kind], arrays: Arrays, *settings: Any) -> _Kind:
        raise NotImplementedError

    def _overwritten(self, arrays: Arrays) -> None:
        """Takes what the buffers have come to hold, or refuses it."""
        raise NotImplementedError

    def _new_kernel(self, *key: Any) -> Layer:
        raise NotImplementedError

    def digest(self) -> int:
        """Of what ranks that train one model must have in common."""
        raise NotImplementedError

    def kernel(self, *key: Any) -> Any:
        if kernel := self._kernels.get(key):
            return kernel
        return self._kernels.setdefault(key, _graphs.beside_capture(lambda: self._new_kernel(*key)))

    def layers(self) -> list[Layer]:
        """Those that its products have requested so far."""
        return [*self._kernels.values()]

    def renew(self) -> None:
        """Has each kernel requested anew, so that it is the database's latest winner."""
        self._kernels = {}
        self.renew_token()

    def place(self, device: torch.device) -> None:
        """Gives the buffers new memory. What views the old, such as a state dict, stays whole."""
        device = torch.device("cpu") if device.type == "meta" else device
        with torch.inference_mode(False):
            for name, array in self.arrays().items():
                new = torch.tensor(array, device="cpu" if self.on_host else device)
                self.buffers.setdefault(name, new).data = new
                _notes(new)["maskforge_holder"] = weakref.ref(self)
        self._watch()
        self.renew_token(device)

    def write(self) -> None:
        """Brings the buffers up to date, in place."""
        with torch.inference_mode(False):
            for buffer, array in zip(self.buffers.values(), self.arrays().values(), strict=False):
                buffer.copy_(torch.tensor(array, device="cpu"))
        self._watch()

    def renew_token(self, device: torch.device | None = None) -> None:
        """At a new address, so that `mode="reduce-overhead"` captures its graphs again."""
        place = device or self.token.device
        new = _graphs.lasting(lambda: torch.tensor([self._number], device=place), place)
        _notes(new)["maskforge_holder"] = weakref.ref(self)
        self.token.data = new
        note_change()

    def sync(self) -> None:
        """Follows any write to the buffers."""
        for _, buffer, _, _, known in self.watched:
            if stamp(buffer) != known:
                arrays = read([*self.buffers.values()])
                if not self.describes(arrays):
                    self._overwritten(arrays)
                self._watch()
                return

    def describes(self, arrays: Arrays) -> bool:
        return same(arrays, [*self.arrays().values()])

    def guard_graph(self, key: Any, is_current: Callable[[Any], bool]) -> None:
        """Has the graph that is being captured refuse a replay unless `is_current(self)`."""
        if not _graphs.is_capturing():
            return
        # The token's address must not be used again while the graph lives.
        own, token, addresses = weakref.ref(self), self.token.untyped_storage(), self._addresses()

        def check(_held: Any = token) -> None:
            if (holder := own()) is not None:
                holder.sync()
                if holder._addresses() == addresses and is_current(holder):
                    return
                holder.renew_token()
            raise Error(_STALE_GRAPH)

        _graphs.before_replay((self._number, key), check, self._witness)

    def add_to(self, snapshot: Snapshot) -> bool:
        """Adds what its graphs depend on, and says whether that is all."""
        for _, buffer, _, _, _ in self.watched:
            snapshot.add_stamped(buffer)
        for module in () if self.is_sharded else self.modules:
            if "weight" in module._parameters:
                snapshot.add_weight(module._parameters)
            elif "weight" not in module._buffers:  # it is computed
                return False
        return True

    def _addresses(self) -> set[int]:
        return set() if self.is_sharded else {address(each._home()) for each in self.modules}

    def _watch(self) -> None:
        # Nothing writes a shape without the rest.
        self.watched = [
            (name, buffer, buffer.untyped_storage(), _notes(buffer), stamp(buffer))
            for name, buffer in self.buffers.items()
            if not name.endswith(("shape", "format"))
        ]
        note_change()

    @classmethod
    def all(cls: type[_Kind]) -> list[_Kind]:
        return [each for each in list(_holders.values()) if isinstance(each, cls)]

    @classmethod
    def numbered(cls: type[_Kind], number: int) -> _Kind | None:
        found = _holders.get(number)
        return found if isinstance(found, cls) else None

    @classmethod
    def owner_of(cls: type[_Kind], tensor: Tensor) -> _Kind | None:
        """The holder whose buffer or token has, or once had, this memory."""
        owner = _notes(tensor).get("maskforge_holder", lambda: None)()
        return owner if isinstance(owner, cls) else None

    @classmethod
    def of(cls: type[_Kind], stored: Sequence[Tensor], *settings: Any) -> _Kind:
        """For an operation's arguments: a token, or buffers with their settings."""
        owner = cls.owner_of(stored[-1])
        if len(stored) == 1:
            owner = owner or cls.numbered(int(stored[0].item()))
            if owner is None:
                raise Error("the layer that this graph was compiled for no longer exists")
        elif (
            owner is None
            or owner.settings() != settings
            or [each.untyped_storage() for each in stored]
            != [each.untyped_storage() for each in owner.buffers.values()]
        ):
            return cls._of_content(stored, settings)
        owner.sync()
        return owner

    @classmethod
    def _of_content(
        cls: type[_Kind], stored: Sequence[Tensor], settings: tuple[Any, ...], likely: Any = None
    ) -> _Kind:
        """For buffers that are no holder's own, as those of an exported program."""
        notes = _notes(stored[-1])
        stamps, found = notes.get("maskforge_content", (None, None))
        if found is None or found.settings() != settings or stamps != [*map(stamp, stored)]:
            arrays = read(stored)
            if likely is not None and likely.describes(arrays):
                return likely  # type: ignore[no-any-return]
            if found is None or found.settings() != settings or not found.describes(arrays):
                found = cls._of_arrays(arrays, *settings)
            notes["maskforge_content"] = [*map(stamp, stored)], found
        if _graphs.is_capturing():
            own = weakref.ref(found)

            def check() -> None:
                if cls._of_content(stored, settings) is not own():
                    raise Error(_STALE_GRAPH)

            _graphs.before_replay((found._number, "content"), check)
        return found  # type: ignore[no-any-return]


class HeldModule(HasKernels, nn.Module):
    """A module whose mask is in the buffers of a Holder."""

    in_features: int
    out_features: int
    weight: nn.Parameter
    _sharded: Mapping[str, nn.Parameter] = {}  # FSDP2's parameters, by their names

    def extra_repr(self) -> str:
        mask = self._current().mask
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, "
            f"bias={self.bias is not None}, block={mask.block}, density={mask.density:.3g}"
        )

    def _holder(self) -> Any:
        raise NotImplementedError

    def _requested(self) -> list[Layer]:
        return [*self._holder().layers()]

    def _home(self) -> Tensor:
        """Its values, or a tensor that goes wherever they go."""
        return self.weight

    def _fans(self) -> tuple[float, float]:
        """The mean numbers of stored inputs and outputs."""
        density = self._current().mask.density
        return max(self.in_features * density, 1), max(self.out_features * density, 1)

    def _stand_in(self, record: Record, *inputs: Any, **more: Any) -> Any:
        """Does what `forward` does, but without kernels. It serves `tune`, as the next two do."""
        raise NotImplementedError

    def _requests(self, dtype: torch.dtype, freeze: bool, **more: Any) -> list[Request]:
        """For the products that were recorded. With `freeze`, only those of inference."""
        raise NotImplementedError

    def _request_kernels(self, dtype: torch.dtype, freeze: bool) -> None:
        """Those that `_requests` were for."""
        raise NotImplementedError

    def _attach(self) -> None:
        holder = self._holder()
        if not holder.buffers:
            holder.place(self._home().device)
        self._buffers.update(holder.buffers)
        self._token = holder.token
        holder.modules.add(self)
        self._note_home()
        _distributed.watch_wrappers()

    def _note_home(self) -> None:
        _notes(self._home()).setdefault("maskforge_modules", weakref.WeakSet()).add(self)
        note_change()

    def _stored(self) -> list[Tensor]:
        """What stands for the mask among an operation's arguments."""
        own = self._holder().buffers
        stored: list[Any] = [self._buffers[name] for name in own]
        if _graphs.is_compiling_in_process() and all(
            self._buffers[name] is buffer for name, buffer in own.items()
        ):
            return [self._token]
        return stored

    def _current(self) -> Any:
        """The holder of what its buffers say now. `functional_call`, for one, puts others there."""
        holder = self._holder()
        buffers: dict[str, Any] = self._buffers
        for name, own, storage, notes, known in holder.watched:
            if buffers[name] is not own:
                return self._of_other_buffers()
            # As `stamp(own) != known`, which each call would pay twice as much for.
            if not is_marked(own) or own.untyped_storage() is not storage or notes[STAMP] != known:
                holder.sync()
        return holder

    def _of_other_buffers(self) -> Any:
        holder = self._holder()
        holder.sync()
        stored: list[Any] = [self._buffers[name] for name in holder.buffers]
        if any(each.is_meta for each in stored):
            return holder
        return holder._of_content(stored, holder.settings(), holder)

    def _reclaim(self) -> Any:
        """Its own holder, after that has taken over from any buffers that were assigned."""
        holder, current = self._holder(), self._current()
        if current is not holder:
            holder._overwritten([*current.arrays().values()])
            holder.place(self._home().device)
        self._attach()
        return holder

    def _check_whole(self, action: str) -> None:
        if self._holder().is_sharded:
            raise InputError(f"the layer is sharded among ranks; {action} before sharding it")

    def _check_changeable(self) -> None:
        """FSDP2 shards values by slot, so masks can change. Its predecessor flattens them."""
        if not self._sharded:
            self._check_whole("change its mask")

    def _shard_of(self, name: str) -> Any:
        """The parameter that optimisers see, also while FSDP2 has a gathered one in its place."""
        present = getattr(self, name)
        return present if _shards.is_sharded(present) else self._sharded.get(name, present)

    def _moved(self) -> None:
        """Its values have new memory."""
        self._holder().place(self._home().device)
        self._note_home()

    def _take_from_first_rank(self, group: Any) -> None:
        """Adopts or checks that rank's mask, whose values are about to arrive."""
        raise NotImplementedError

    def _agree_before_sharding(self, shards: Tensor) -> None:
        """If it can, gives ranks with different masks the first one's, with its values."""

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        holder, before = self._reclaim(), self._home().detach()
        # Casts and `to_empty` must not reach the mask.
        self._buffers.update(dict.fromkeys(holder.buffers))
        try:
            super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        finally:
            self._attach()
        home = self._home()
        if home.untyped_storage() is not before.untyped_storage():
            self._moved()
        if home.is_cpu and not (holder.is_sharded or holder.on_host) and home.is_shared():
            for buffer in holder.buffers.values():
                buffer.share_memory_()
        return self

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("weight", "weight_gates") and _shards.is_sharded(value):
            if not self._holder().is_sharded:
                self._agree_before_sharding(value)
                mesh = value.device_mesh
                _distributed.shard(self, mesh.device_type, mesh.get_all_groups())
                self._holder().group = _shards.group_of(value)
            vars(self).setdefault("_sharded", {})[name] = value
        super().__setattr__(name, value)
        if name == "weight" and "_token" in vars(self) and not self._holder().is_sharded:
            self._note_home()

    def __getstate__(self) -> dict[str, Any]:
        self._reclaim()
        buffers = self._buffers | dict.fromkeys(self._holder().buffers)
        state: dict[str, Any] = super().__getstate__()  # type: ignore[no-untyped-call]
        return state | {"_buffers": buffers, "_token": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self._holder().is_copy = True
        self._attach()

    def _save_to_state_dict(self, *arguments: Any, **options: Any) -> None:
        self._current()
        super()._save_to_state_dict(*arguments, **options)

    def _fitted(self, state: dict[str, Any], prefix: str) -> dict[str, Any]:
        """Adopts or checks the saved mask, and gives the entries to load in place of those saved.

        An entry of None is dropped.
        """
        raise NotImplementedError

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *others: Any) -> None:
        error_messages = others[-1]
        before = self._home().untyped_storage()
        self._attach()
        try:
            with torch.no_grad():
                fitted = state | self._fitted(state, prefix)
        except InputError as error:
            error_messages.append(str(error))
            return
        fitted = {key: value for key, value in fitted.items() if value is not None}
        super()._load_from_state_dict(fitted, prefix, *others)
        if self._home().untyped_storage() is not before:
            self._moved()
        self._attach()
