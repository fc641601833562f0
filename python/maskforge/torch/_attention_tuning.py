"""Attention's part in `tune`."""

import collections
import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor

from .. import _settings
from .._tuning import Job
from ._attention_launch import watch
from ._attention_mask import AttentionMask
from ._attention_pass import Form
from ._operands import request_for


class AttentionCalls:
    """The calls of attention that a model makes. With `freeze`, they need no backward pass."""

    def __init__(self, freeze: bool) -> None:
        self._passes = ["forward"] if freeze else ["forward", "backward"]
        self._calls: list[tuple[AttentionMask, Tensor, tuple[Any, ...], int]] = []

    @contextlib.contextmanager
    def recorded(self) -> Iterator[None]:
        """Meanwhile attention gives zeros, so nothing is compiled."""
        watch.calls = self._calls
        try:
            yield
        finally:
            watch.calls = None

    def _passes_of(self, form: Sequence[Any]) -> list[str]:
        return ["decode"] if Form(*form).page_size else self._passes

    def jobs(self) -> list[Job]:
        batches = collections.defaultdict(set)
        for mask, like, form, sequences in self._calls:
            own = mask._masks, mask._source, like.device, like.dtype, Form(*form)
            batches[own].add(max(sequences, 1))
        jobs = []
        for (masks, source, device, dtype, form), sizes in batches.items():
            request = request_for(
                masks[0], device, dtype, False, batches=[*sizes], name="attention", masks=masks
            )
            # Without the settings' own batches, which count tokens.
            settings = form.settings(source) | {
                "passes": self._passes_of(form),
                "batches": [*sizes],
            }
            jobs.append(Job(request, settings))
        return jobs

    def request_kernels(self) -> None:
        if self._calls:
            _settings.configure()  # kernels belong to the settings that they were requested under
        for mask, like, form, _ in self._calls:
            for name in self._passes_of(form):
                mask._pass(name, like, form)
