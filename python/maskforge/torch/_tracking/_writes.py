"""Notices any write to a tensor, also through `.data`, in inference mode or by a collective.

A tensor's version misses those. But PyTorch can mark memory as copy-on-write, and whatever then
asks for a pointer to write through takes the mark off. No other tensor shares the memory, so
nothing is ever copied.
"""

import contextlib
import itertools
import operator
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

_stamps = itertools.count()
is_marked = torch._C._is_cow_tensor
_storage_address = torch._C._data_address  # type: ignore[attr-defined]

STAMP = "maskforge_stamp"  # among a storage's attributes

_snapshots: "weakref.WeakSet[Snapshot]" = weakref.WeakSet()  # those that may still hold


def note_change() -> None:
    """Call it after any change that a Snapshot cannot see."""
    while _snapshots:
        _snapshots.pop().clear()


class Snapshot:
    """Tells that many tensors are as they were, without running Python code for each.

    Attributes:
        checks: Cheap ones for what it cannot tell.
    """

    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        """It no longer holds, and keeps no tensor alive."""
        self.checks: list[Callable[[], None]] = []
        self._is_complete = False
        self._unwritten: list[Tensor] = []
        self._unmoved: list[Tensor] = []
        self._addresses: list[int] = []
        self._tables: list[dict[str, Any]] = []
        self._names: list[str] = []
        self._entries: list[Any] = []
        self._views: list[Tensor] = []
        self._offsets: list[Any] = []

    def complete(self) -> None:
        self._is_complete = True
        _snapshots.add(self)

    def add_stamped(self, tensor: Tensor) -> None:
        self._unwritten.append(tensor)
        self._unmoved.append(tensor)
        self._addresses.append(_storage_address(tensor))

    def add_entry(self, table: dict[str, Any], name: str) -> None:
        """It may not be replaced."""
        self._tables.append(table)
        self._names.append(name)
        self._entries.append(table[name])

    def add_weight(self, parameters: dict[str, Any], name: str = "weight") -> None:
        """A module's, which may be written, but neither moved nor replaced."""
        self.add_entry(parameters, name)
        weight = parameters[name]
        if weight.nbytes < weight.untyped_storage().nbytes():
            self._views.append(weight)
            self._offsets.append(weight.storage_offset())
        self._unmoved.append(weight)
        self._addresses.append(_storage_address(weight))

    def holds(self) -> bool:
        present = map(dict.get, self._tables, self._names)
        return (
            self._is_complete
            and all(map(is_marked, self._unwritten))
            and all(map(operator.is_, present, self._entries))
            and [*map(_storage_address, self._unmoved)] == self._addresses
            and [*map(Tensor.storage_offset, self._views)] == self._offsets
        )


def notes_of(tensor: Tensor) -> dict[str, Any]:
    """They last as long as the tensor's memory, and no copy gets them."""
    return vars(tensor.untyped_storage())


def stamp(tensor: Tensor) -> int:
    """A number that stays the same for as long as nothing can have written the tensor's storage.

    `data_ptr()` counts as a write, so read the tensor first and take its stamp afterwards.
    Memory that PyTorch did not allocate gets a new stamp each time.
    """
    storage = tensor.untyped_storage()
    if is_marked(tensor) and (known := storage.__dict__.get(STAMP)) is not None:
        return known  # type: ignore[no-any-return]
    storage.__dict__[STAMP] = new = next(_stamps)
    note_change()
    with contextlib.suppress(RuntimeError):  # the memory is not PyTorch's own
        torch._lazy_clone(tensor.detach())
    return new


def is_watchable(tensor: Tensor) -> bool:
    """False if NumPy, a file or another process shares the memory, and may write it unseen."""
    storage = tensor.untyped_storage()
    return storage.resizable() and not (tensor.is_cpu and storage.is_shared())


def _address(tensor: Tensor) -> int:
    start: int = _storage_address(tensor)
    offset: Any = tensor.storage_offset()
    return start + int(offset) * tensor.itemsize if offset else start


# `data_ptr()` for those who only read.
address = getattr(Tensor, "const_data_ptr", _address)
