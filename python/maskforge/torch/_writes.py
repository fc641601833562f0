"""Notices any write to a tensor, also through `.data`, in inference mode or by a collective.

A tensor's version misses those. But PyTorch can mark memory as copy-on-write, and whatever then
asks for a pointer to write through takes the mark off. No other tensor shares the memory, so
nothing is ever copied.
"""

import contextlib
import itertools

import torch
from torch import Tensor

_stamps = itertools.count()
_is_marked = torch._C._is_cow_tensor


def stamp(tensor: Tensor) -> int:
    """A number that stays the same for as long as nothing can have written the tensor's storage.

    `data_ptr()` counts as a write, so read the tensor first and take its stamp afterwards.
    Memory that PyTorch did not allocate gets a new stamp each time.
    """
    storage = tensor.untyped_storage()
    if _is_marked(tensor) and (known := storage.__dict__.get("maskforge_stamp")) is not None:
        return known  # type: ignore[no-any-return]
    storage.__dict__["maskforge_stamp"] = new = next(_stamps)
    with contextlib.suppress(RuntimeError):  # the memory is not PyTorch's own
        torch._lazy_clone(tensor.detach())
    return new


def is_watchable(tensor: Tensor) -> bool:
    """False if NumPy, a file or another process shares the memory, and may write it unseen."""
    storage = tensor.untyped_storage()
    return storage.resizable() and not (tensor.is_cpu and storage.is_shared())


def _address(tensor: Tensor) -> int:
    start: int = torch._C._data_address(tensor)  # type: ignore[attr-defined]
    return start + int(tensor.storage_offset()) * tensor.itemsize


# `data_ptr()` for those who only read.
address = getattr(Tensor, "const_data_ptr", _address)
