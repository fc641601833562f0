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


class _Watch(threading.local):
    forms: set[Form] | None = None


_watch = _Watch()
_kernels: dict[tuple[str, Form, Any], Layer] = {}


@contextlib.contextmanager
def noting_requests(requests: list[Request], trains: bool) -> Iterator[None]:
    """Calls launch nothing, and at the end `requests` has those for their kernels."""
    forms = _watch.forms = set()
    try:
        yield
    finally:
        _watch.forms = None
    for form in forms:
        passes = form.passes(trains)
        requests.append(form.request(passes[0], name="attention", passes=passes))


def is_only_noted(form: Form) -> bool:
    if _watch.forms is not None:
        _watch.forms.add(form)
    return _watch.forms is not None


def kernel_for(product: str, form: Form, operands: str, sizes: str) -> Layer:
    """New settings bring new kernels. The old ones stay, since a graph may use them."""
    key = product, form, _settings.current
    if found := _kernels.get(key):
        return found
    made = _graphs.beside_capture(lambda: Layer(form.request(product), operands, sizes))
    _all_passes.add(made)
    return _kernels.setdefault(key, made)


def power_of_two(number: int) -> int:
    return 1 << max(number - 1, 0).bit_length()
