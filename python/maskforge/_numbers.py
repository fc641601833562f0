"""Numbers that stand for masks where only numbers can go, as in an operation's arguments."""

import itertools
import weakref
from typing import Any

from ._errors import Error

_next = itertools.count(2)  # torch.compile treats 0 and 1 as special
_by_number: "weakref.WeakValueDictionary[int, Any]" = weakref.WeakValueDictionary()


def register(mask: Any) -> int:
    number = next(_next)
    _by_number[number] = mask
    return number


def find(number: int) -> Any:
    if (mask := _by_number.get(number)) is None:
        raise Error("the mask that this graph was traced with no longer exists")
    return mask
