"""Tells when a function may have come to compute something else."""

import contextlib
import functools
import types
from typing import Any

from torch import Tensor

_MOST_OBJECTS = 256
# These are often made anew with the same content, so only that counts.
_HOLDERS = (list, tuple, dict, types.MethodType)


class _Same:
    """Compares by identity, and keeps that unique."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and other.value is self.value


def _names_in(code: types.CodeType) -> list[str]:
    inner = (each for each in code.co_consts if isinstance(each, types.CodeType))
    return [*code.co_names, *(name for each in inner for name in _names_in(each))]


def _parts(value: Any, names: dict[str, None]) -> list[Any]:
    """What code may reach through a value, if it uses these names. A function adds its own."""
    parts: list[Any] = []
    if isinstance(value, types.FunctionType):
        own = _names_in(value.__code__)
        names.update(dict.fromkeys(own))
        for cell in value.__closure__ or ():
            with contextlib.suppress(ValueError):  # it is empty
                parts.append(cell.cell_contents)
        return [*parts, value.__defaults__, value.__kwdefaults__, *map(value.__globals__.get, own)]
    if isinstance(value, types.MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, (list, tuple, dict)):
        return [*(value.values() if isinstance(value, dict) else value)]
    if isinstance(value, (Tensor, types.BuiltinFunctionType)):
        return []
    if isinstance(value, types.ModuleType) and value.__name__.split(".")[0] == "torch":
        return []
    if callable(value) and isinstance(call := type(value).__call__, types.FunctionType):
        parts.append(call)
    for name in names:
        with contextlib.suppress(Exception):  # a property may raise anything
            if not isinstance(part := getattr(value, name), types.BuiltinFunctionType):
                parts.append(part)
    return parts


def _reached(function: Any, names: dict[str, None]) -> list[Any] | None:
    found: list[Any] = []
    pending, seen = [function], dict[int, Any]()
    while pending and len(seen) <= _MOST_OBJECTS:
        value = pending.pop()
        if value is None or isinstance(value, (int, float, str)):
            found.append(value)
        elif id(value) not in seen:
            seen[id(value)] = value
            found.append(type(value) if isinstance(value, _HOLDERS) else _Same(value))
            pending += _parts(value, names)
    return None if pending else found


def captured(function: Any) -> object:
    """Compares equal until the function reaches other numbers or objects, or very many objects."""
    names: dict[str, None] = {}
    while True:
        known, found = len(names), _reached(function, names)
        if found is None or len(names) == known:
            return found or object()
