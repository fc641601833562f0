"""NVML's energy counter, read apart from the tuner's code so that each checks the other."""

import ctypes
import math
import time
from collections import deque
from functools import cache
from typing import Any

import torch

from problem import Replay

BATCH_US = 10_000
BATCHES_AHEAD = 5
POLL_S = 0.001
LONGEST_SILENCE_S = 3


def _call(name: str, *arguments: Any) -> None:
    if status := getattr(_nvml(), name)(*arguments):
        raise RuntimeError(f"{name} failed with status {status}")


@cache
def _nvml() -> ctypes.CDLL:
    return ctypes.CDLL("libnvidia-ml.so.1")


@cache
def _device() -> ctypes.c_void_p:
    uuid = torch.cuda.get_device_properties(torch.cuda.current_device()).uuid
    handle = ctypes.c_void_p()
    _call("nvmlInit_v2")
    _call("nvmlDeviceGetHandleByUUID", f"GPU-{uuid}".encode(), ctypes.byref(handle))
    return handle


def read() -> tuple[float, float]:
    """The time in seconds, and the counter in joules."""
    millijoules = ctypes.c_ulonglong()
    _call("nvmlDeviceGetTotalEnergyConsumption", _device(), ctypes.byref(millijoules))
    return time.perf_counter(), millijoules.value / 1000


class Load:
    """Keeps the device's queue filled with a replay, for as long as its methods run."""

    def __init__(self, replay: Replay) -> None:
        self.graph = replay.graph
        self.replays = math.ceil(BATCH_US / (replay.time_us() * replay.launches))
        self.launches = self.replays * replay.launches  # in a batch
        self.queued: deque[Any] = deque()  # the event after each batch
        self.ended: list[Any] = []

    def run(self, seconds: float) -> None:
        end = time.perf_counter() + seconds
        while time.perf_counter() < end:
            while self.queued and self.queued[0].query():
                self.ended.append(self.queued.popleft())
            while len(self.queued) < BATCHES_AHEAD:
                for _ in range(self.replays):
                    self.graph.replay()
                self.queued.append(torch.cuda.Event(enable_timing=True))
                self.queued[-1].record()
            time.sleep(POLL_S)

    def watts(self, seconds: float, aligned: bool = True) -> float:
        """From one update of the counter to another, or else between two plain readings."""
        reading = self._next_update if aligned else read
        began, before = reading()
        self.run(seconds)
        ended, after = reading()
        return (after - before) / (ended - began)

    def _next_update(self) -> tuple[float, float]:
        began, before = last, joules = read()
        while last < began + LONGEST_SILENCE_S:
            self.run(POLL_S)
            now, joules = read()
            if joules != before:
                return (last + now) / 2, joules
            last = now
        raise RuntimeError("the energy counter stands still")


def measure(replay: Replay, settling_s: float, window_s: float) -> dict[str, float]:
    """The millijoules and microseconds of a launch under sustained load, and the watts."""
    load = Load(replay)
    load.run(settling_s)
    first = len(load.ended)
    watts = load.watts(window_s)
    ends = load.ended[first:]
    torch.cuda.synchronize()
    us = 1000 * ends[0].elapsed_time(ends[-1]) / ((len(ends) - 1) * load.launches)
    return {"mj": round(watts * us / 1000, 2), "watts": round(watts, 1), "us": round(us, 2)}
