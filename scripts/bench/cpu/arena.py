"""Each rival lives in a process of its own, which is stopped whenever it is not its turn. So every
library keeps its own OpenMP and its own spinning threads, and none takes a core from another."""

import multiprocessing
import os
import signal
import sys
import warnings
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from statistics import median
from time import perf_counter_ns
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cpu.cases import Case, Problem
from cpu.rivals import RIVALS, Launch, Setup

TRIAL_MS = 4
MIN_US = 0.01  # on a busy host, the time that is subtracted can exceed a tiny product's
# Operands that nearly fill a cache are faster on some physical pages than on others.
PLACEMENTS = 8


def _median_us(function: Callable[..., object], arguments: tuple[object, ...], ms: float) -> float:
    times = []
    after = perf_counter_ns()
    end = after + ms * 1e6
    while after < end:
        before = perf_counter_ns()
        function(*arguments)
        after = perf_counter_ns()
        times.append(after - before)
    return median(times) / 1e3


class _Contestant:
    def __init__(self, name: str, setup: Setup) -> None:
        self.name, self.setup = name, setup
        self._earlier: list[Launch] = []

    def _time(self, launch: Launch, ms: float) -> float:
        launch.prepare()
        _median_us(launch.function, launch.arguments, ms / 4)  # wakes threads and warms caches
        us = _median_us(launch.function, launch.arguments, ms)
        if launch.native:
            us -= _median_us(self.setup.library("bridge").do_nothing, launch.arguments, 0.2)
        return max(us, MIN_US)

    def _is_right(self, launch: Launch, p: Problem, expected: NDArray[np.float64]) -> bool:
        p.y.fill(np.nan)
        launch.prepare()
        try:
            result = launch.function(*launch.arguments)
        except RuntimeError as error:  # a setting that a peer cannot run is a result too
            print(f"  {self.name} {launch.label}: {str(error)[:80]}", file=sys.stderr)
            return False
        y = p.y if launch.native else np.asarray(result).reshape(p.y.shape)
        if self.name == "read" or np.abs(y - expected).max() <= 1e-5 * np.abs(expected).max():
            return True
        print(f"  {self.name} {launch.label}: wrong or no result", file=sys.stderr)
        return False

    def enter(self, case: Case, mask_file: Path, expected: NDArray[np.float64]) -> str | None:
        """Picks the fastest launch that gives the right result, and returns its label."""
        p = Problem(case, mask_file)
        right = [x for x in RIVALS[self.name](self.setup, p) if self._is_right(x, p, expected)]
        if not right:
            return None
        trials = sorted((self._time(launch, TRIAL_MS), i) for i, launch in enumerate(right))
        finalists = [right[i] for us, i in trials[:3] if us <= 2 * trials[0][0]]
        rounds = [[self._time(launch, TRIAL_MS) for launch in finalists] for _ in range(2)]
        self.launch = finalists[int(np.min(rounds, axis=0).argmin())]
        return self.launch.label

    def move(self, case: Case, mask_file: Path, expected: NDArray[np.float64]) -> None:
        """Enters again with operands in other memory, which the earlier launches keep taken."""
        self._earlier = [*self._earlier[-PLACEMENTS:], self.launch]
        self.enter(case, mask_file, expected)

    def time(self, ms: float) -> float:
        return self._time(self.launch, ms)


def _serve(name: str, setup: Setup, pipe: Connection) -> None:
    warnings.filterwarnings("ignore", message="Sparse .*")
    contestant = _Contestant(name, setup)
    while True:
        method, *arguments = pipe.recv()
        pipe.send(getattr(contestant, method)(*arguments))


class Rival:
    def __init__(self, name: str, setup: Setup) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, name=name, args=(name, setup, theirs))
        self._process.start()

    def put(self, method: str, *arguments: object) -> None:
        assert self._process.pid is not None
        os.kill(self._process.pid, signal.SIGCONT)
        self._pipe.send((method, *arguments))

    def take(self) -> Any:  # noqa: ANN401
        assert self._process.pid is not None
        try:
            answer = self._pipe.recv()
        except (EOFError, ConnectionError):
            self._process.join()
            raise SystemExit(f"{self._process.name} ended with {self._process.exitcode}") from None
        os.kill(self._process.pid, signal.SIGSTOP)
        return answer

    def ask(self, method: str, *arguments: object) -> Any:  # noqa: ANN401
        self.put(method, *arguments)
        return self.take()

    def time(self, ms: float) -> float:
        self.put("time", ms)
        return float(self.take())

    def run_on(self, cores: set[int]) -> None:
        assert self._process.pid is not None
        os.sched_setaffinity(self._process.pid, cores)

    def close(self) -> None:
        self._process.kill()


class Control:
    """Independent runs of the one-thread kernel, one on each core and all at once. They share
    nothing but the machine, so they show what its cores are worth together at that moment."""

    def __init__(self, setup: Setup) -> None:
        self._cores = sorted(os.sched_getaffinity(0))
        self._copies = [Rival("one_thread", setup) for _ in self._cores[: setup.threads]]

    def ask(self, method: str, *arguments: object) -> None:
        for copy, core in zip(self._copies, self._cores, strict=False):
            copy.run_on(set(self._cores))  # a winner's key counts the cores
            copy.ask(method, *arguments)
            copy.run_on({core})

    def time(self, ms: float) -> float:
        """The time for each product, at the rate of all of them together."""
        for copy in self._copies:
            copy.put("time", ms)
        return 1 / sum(1 / float(copy.take()) for copy in self._copies)

    def close(self) -> None:
        for copy in self._copies:
            copy.close()
