"""Keeps one machine's tuning tasks on cores of their own. Ray counts CPUs, but assigns none."""

import fcntl
import os
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ._errors import Error

_POLL_S = 0.2


def _first_sibling(core: int) -> int:
    """Orders the hardware threads of one core side by side."""
    try:
        siblings = Path(f"/sys/devices/system/cpu/cpu{core}/topology/thread_siblings_list")
        return int(siblings.read_text().replace("-", ",").split(",")[0])
    except OSError:
        return core


def _claim(locks: int, cores: list[int], count: int) -> list[int]:
    """All or none. A claim is a lock on the byte with the core's number."""
    claimed = []
    for core in cores:
        try:
            fcntl.lockf(locks, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, core)
        except (BlockingIOError, PermissionError):
            continue
        claimed.append(core)
        if len(claimed) == count:
            return claimed
    fcntl.lockf(locks, fcntl.LOCK_UN)
    return []


@contextmanager
def own_cores(count: int) -> Iterator[None]:
    """Confines this thread, and what it starts, to cores that no other such process has."""
    allowed = os.sched_getaffinity(0)
    if count > len(allowed):
        raise Error(f"a task is to have {count} cores, but its node allows {len(allowed)}")
    cores = sorted(allowed, key=lambda core: (_first_sibling(core), core))
    path = Path(tempfile.gettempdir(), f"maskforge-cores-{os.getuid()}")
    locks = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
    try:
        while not (claimed := _claim(locks, cores, count)):
            time.sleep(_POLL_S)
        os.sched_setaffinity(0, claimed)
        yield
    finally:
        os.sched_setaffinity(0, allowed)
        os.close(locks)
