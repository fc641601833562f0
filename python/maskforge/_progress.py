"""Progress on standard error: one line that is redrawn on a terminal, and else a line each time."""

import contextlib
import sys
import threading
import time
from collections.abc import Callable, Iterator

_BAR_WIDTH = 24
_PATIENCE = 2.0  # seconds that may pass in silence
_PAUSE = 1.0  # between two steps, after which the second begins new work
_REDRAW, _LOG_LINE = 0.1, 10.0  # seconds between a bar's updates, on a terminal and elsewhere


def _show(line: str) -> None:
    print(line, end="\r" if sys.stderr.isatty() else "\n", file=sys.stderr, flush=True)


def draw_bar(label: str, done: int, total: int, began: float) -> None:
    filled, seconds = "#" * (_BAR_WIDTH * done // total), time.monotonic() - began
    _show(f"{label} [{filled:<{_BAR_WIDTH}}] {done}/{total}, {seconds:.0f} s")


@contextlib.contextmanager
def bar(label: str, total: int, is_shown: bool = True) -> Iterator[Callable[[int], None]]:
    """Gives a function that counts finished steps. The start and the end are always drawn."""
    done, began = 0, time.monotonic()
    drawn, pause = began, _REDRAW if sys.stderr.isatty() else _LOG_LINE

    def advance(steps: int) -> None:
        nonlocal done, drawn
        done += steps
        if is_shown and (done == total or time.monotonic() - drawn >= pause):
            draw_bar(label, done, total, began)
            drawn = time.monotonic()

    is_shown = is_shown and total > 0
    if is_shown:
        draw_bar(label, 0, total, began)
    try:
        yield advance
    finally:
        if is_shown and sys.stderr.isatty():
            print(file=sys.stderr)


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
