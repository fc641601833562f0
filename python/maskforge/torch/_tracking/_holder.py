"""How a module's buffers and its kernels stay in step, and how an operation finds the kernels.

A mask lies in ordinary buffers, so whatever copies, saves or exports a module takes it along. The
holder has the kernels for what the buffers said when it last read them, and reads them again after
any write.
"""

import secrets
import weakref
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..._errors import Error
from ..._layers import Layer
from ..._mask import Mask
from . import _graphs
from ._writes import Snapshot, address, note_change, notes_of, stamp

Arrays = Sequence[NDArray[Any]]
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
                notes_of(new)["maskforge_holder"] = weakref.ref(self)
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
        notes_of(new)["maskforge_holder"] = weakref.ref(self)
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
            (name, buffer, buffer.untyped_storage(), notes_of(buffer), stamp(buffer))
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
        owner = notes_of(tensor).get("maskforge_holder", lambda: None)()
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
        notes = notes_of(stored[-1])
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
