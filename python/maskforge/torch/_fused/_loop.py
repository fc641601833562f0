"""The host's part of generation: it queues steps ahead, and reads their tokens behind."""

import collections
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ._cache import capacity_for
from ._step import Step

_AHEAD = 2  # steps that a GPU has queued while the host looks at a token


class Loop:
    """
    Args:
        step: Its chooser has the first token, and its cache the prompt.
        grow: Makes a step with a cache of that capacity.
        cached: The tokens in the longest sequence's cache.
        count: The most new tokens.
    """

    def __init__(self, step: Step, grow: Callable[[int], Step], cached: int, count: int) -> None:
        self.step, self._grow, self._cached, self._count = step, grow, cached, count

    def _advance(self, number: int, length: int) -> None:
        """Queues the new token of that number, which follows `length` tokens."""
        if self._cached + number > self.step.cache.capacity:
            smaller = self.step.cache
            self.step = self._grow(capacity_for(self._cached + number, self._cached + self._count))
            self.step.cache.take_over(smaller)
        if length == self.step.chooser.rules.min_length:
            self.step.chooser.lift_bar()
        self.step()

    def _tokens(self, prompt_length: int) -> Iterator[list[int]]:
        tokens = self.step.chooser.tokens
        ahead = _AHEAD if tokens.is_cuda else 0
        shape = ahead + 1, len(tokens)
        ring = torch.empty(
            shape, dtype=tokens.dtype, device="cpu", pin_memory=tokens.is_cuda
        ).unbind()
        queued: collections.deque[tuple[Tensor, Any]] = collections.deque()
        for number in range(self._count + ahead):
            if number < self._count:
                if number > 0:
                    self._advance(number, prompt_length + number)
                own = ring[number % len(ring)].copy_(tokens, non_blocking=True)
                queued.append((own, torch.cuda.current_stream().record_event() if ahead else None))
            if number >= ahead:
                own, copied = queued.popleft()
                if copied is not None:
                    copied.synchronize()
                yield own.tolist()

    def run(self, prompt: Tensor, criteria: Sequence[Any], streamer: Any) -> Tensor:
        """Gives the prompt with the new tokens. `criteria` are those that the rules lack."""
        rules, sequences = self.step.chooser.rules, prompt
        rows: list[list[int]] = []
        has_stopped = [False] * len(prompt)
        for row in self._tokens(prompt.shape[1]):
            if rules.stops and rules.pad is not None:
                row[:] = (
                    rules.pad if stop else token
                    for token, stop in zip(row, has_stopped, strict=True)
                )
            rows.append(row)
            stops = [token in rules.stops for token in row]
            if criteria:
                sequences = torch.cat([sequences, prompt.new_tensor(row)[:, None]], 1)
                asked = torch.tensor(stops, device=prompt.device)
                for criterion in criteria:
                    asked = asked | criterion(sequences, None)
                stops = asked.tolist()
            has_stopped = [old or new for old, new in zip(has_stopped, stops, strict=True)]
            if streamer is not None:
                streamer.put(torch.tensor(row, device="cpu"))
            if all(has_stopped):
                break
        return torch.cat([prompt, torch.tensor(rows, device=prompt.device).T], 1)
