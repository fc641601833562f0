"""Progress on standard error: one line that is redrawn on a terminal, and else a line each time."""

import contextlib
import sys
import threading
import time
from collections.abc import Iterator

_BAR_WIDTH = 24
_PATIENCE = 2.0  # seconds that may pass in silence
_PAUSE = 1.0  # between two steps, after which the second begins new work


def _show(line: str) -> None:
    print(line, end="\r" if sys.stderr.isatty() else "\n", file=sys.stderr, flush=True)


def draw_bar(label: str, done: int, total: int, began: float) -> None:
    filled, seconds = "#" * (_BAR_WIDTH * done // total), time.monotonic() - began
    _show(f"{label} [{filled:<{_BAR_WIDTH}}] {done}/{total}, {seconds:.0f} s")


class _Work:
    """Steps that follow each other closely."""

    def __init__(self) -> None:
        self.began = self.shown = self.ended = time.monotonic()
        self.done = 0

    def show(self, label: str) -> None:
        self.shown = time.monotonic()
        _show(f"maskforge: {label}, {self.done} done, {self.shown - self.began:.0f} s")


_latest: dict[str, _Work] = {}


@contextlib.contextmanager
def step(label: str) -> Iterator[None]:
    """One of an unknown number. It says nothing unless they keep the user waiting together."""
    work = _latest.get(label)
    if work is None or time.monotonic() - work.ended > _PAUSE:
        work = _latest[label] = _Work()
    timer = threading.Timer(work.shown + _PATIENCE - time.monotonic(), work.show, [label])
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
        timer.join()
        work.done, work.ended = work.done + 1, time.monotonic()
