"""Refuses a backward pass through products whose mask has changed since the forward pass."""

import threading
from typing import NoReturn

import torch

from ..._errors import Error

_current_node = torch._C._current_autograd_node
_next_number = torch.autograd._get_sequence_nr  # type: ignore[attr-defined]


class _Thread(threading.local):
    """A thread's ident is used again once it has ended, and its identity is not."""

    def __init__(self) -> None:
        self.identity = object()


_thread = _Thread()


def _is_within_function() -> bool:
    """Whether the latest node's forward pass is still running, and so sees the change."""
    return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def refuse_backward() -> NoReturn:
    raise Error(
        "the mask has changed since the forward pass, so its gradients would be wrong; call "
        "backward() before changing, loading or freezing it, or run the forward pass again"
    )


class Epoch:
    """The time since a mask last changed, on autograd's own clock.

    Each thread numbers the nodes that it records. A product that runs within a node from before
    the change is refused, whether it was compiled, offloaded or recomputed for a checkpoint.
    """

    def __init__(self) -> None:
        self._first = 0  # the number of the first node after the change
        self._thread: object = None  # that made the change
        self._elsewhere = 0  # other threads have since recorded nodes with numbers below this

    def advance(self) -> None:
        """Call it when the mask changes."""
        node = _current_node()
        if node is None:
            self._first = _next_number() - _is_within_function()
        else:
            self._first = max(_next_number(), node._sequence_nr() + 1)
        self._thread, self._elsewhere = _thread.identity, 0

    @property
    def has_advanced(self) -> bool:
        return self._first > 0

    def check(self) -> None:
        """Call it before each product, forward or backward."""
        if not self._first:
            return
        node = _current_node()
        if node is not None and self._elsewhere <= node._sequence_nr() < self._first:
            refuse_backward()
        if _thread.identity is not self._thread:
            self._elsewhere = max(self._elsewhere, _next_number())
