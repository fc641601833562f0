"""Numbers that stand for masks where only numbers can go, as in an operation's arguments.

A number is a digest of its mask's content, so it means the same in every process.
"""

import hashlib
import weakref
from typing import Any


class _Equals(list["weakref.ref[Any]"]):
    """The masks of one number, the oldest first. Each keeps the list alive."""


_by_number: "weakref.WeakValueDictionary[int, _Equals]" = weakref.WeakValueDictionary()


def register(mask: Any, *content: object) -> int:
    digest = hashlib.blake2b(repr(content).encode(), digest_size=8).digest()
    number = int.from_bytes(digest, "little") >> 2
    equals, held = _by_number.setdefault(number, _Equals()), weakref.ref(mask)
    equals.append(held)
    weakref.finalize(mask, equals.remove, held).atexit = False
    return number


def find(number: int) -> Any:
    """None if no such mask exists."""
    for held in tuple(_by_number.get(number, ())):
        if (mask := held()) is not None:
            return mask
    return None
