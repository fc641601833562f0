"""The kernels of calls that have no mask to keep them. They are found by the call's form."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any, Protocol

from ... import _settings
from ..._layers import Layer, Request
from .._attention_mask import _all_passes
from .._tracking import _graphs


class Form(Protocol):
    """What decides a kernel."""

    def passes(self, trains: bool) -> list[str]: ...

    def request(self, product: str, **more: Any) -> Request: ...

    def names(self, product: str) -> tuple[str, str]:
        """Of the operands, and of the sizes among them."""


class _Watch(threading.local):
    forms: set[Form] | None = None


_watch = _Watch()
_kernels: dict[tuple[str, Form, Any], Layer] = {}


@contextlib.contextmanager
def noting_forms() -> Iterator[set[Form]]:
    """Calls launch nothing, and only note their forms."""
    forms = _watch.forms = set()
    try:
        yield forms
    finally:
        _watch.forms = None


def request_to_tune(form: Form, trains: bool) -> Request:
    passes = form.passes(trains)
    return form.request(passes[0], name="attention", passes=passes)


def is_only_noted(form: Form) -> bool:
    if _watch.forms is not None:
        _watch.forms.add(form)
    return _watch.forms is not None


def kernel_for(product: str, form: Form) -> Layer:
    """New settings bring new kernels. The old ones stay, since a graph may use them."""
    key = product, form, _settings.current
    if found := _kernels.get(key):
        return found
    made = _graphs.beside_capture(lambda: Layer(form.request(product), *form.names(product)))
    _all_passes.add(made)
    return _kernels.setdefault(key, made)
