"""maskforge as a user meets it: the command tunes, and the installed library's API runs."""

import ctypes
import subprocess
import weakref
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import torch

from problem import Problem
from suites import Case

_TEXT, _POINTER, _NUMBER = ctypes.c_char_p, ctypes.c_void_p, ctypes.c_int64


class Maskforge:
    def __init__(self, build: Path, scratch: Path, seed: int, effort: str) -> None:
        self.program = build / "bin" / "maskforge"
        self.scratch, self.seed, self.effort = scratch, seed, effort
        self.database = scratch / "kernels.db"
        self.bridge = ctypes.CDLL(str(next(build.glob("lib*/libmaskforge_bench_bridge.so"))))
        self.bridge.bridge_open.restype = self.bridge.bridge_run.restype = _TEXT
        self.bridge.bridge_run.argtypes = _POINTER, _NUMBER, _POINTER, _POINTER, _NUMBER, _POINTER

    def _command(self, *words: object) -> None:
        subprocess.run([self.program, *map(str, words)], check=True, stdout=subprocess.DEVNULL)

    def grid_file(self, case: Case) -> Path:
        if isinstance(case.mask, Path):
            return case.mask
        file = self.scratch / f"n{case.mask.size}_b{case.block}_d{case.mask.density}.txt"
        if not file.exists():
            self._command(
                *("mask", "make", "uniform", "--shape", case.mask.size, "--block", case.block),
                *("--density", case.mask.density, "--seed", self.seed, "--grid", "-o", file),
            )
        return file

    def tune(self, cases: Sequence[Case]) -> None:
        files = defaultdict(list)
        for case in cases:
            files[case.block, case.batch].append(self.grid_file(case))
        for (block, batch), paths in files.items():
            self._command(
                *("tune", *paths, "--grid", "--block", block, "--batch", batch),
                *("--effort", self.effort, "--db", self.database),
            )


def _check(error: bytes | None) -> None:
    if error is not None:
        raise RuntimeError(error.decode())


class Layer:
    """A tuned layer with a copy of the weights for each buffer set."""

    def __init__(self, maskforge: Maskforge, case: Case, p: Problem) -> None:
        self.bridge, self.problem, self.handle = maskforge.bridge, p, _POINTER()
        family, values = _TEXT(), p.values.cpu()
        error = self.bridge.bridge_open(
            *(bytes(maskforge.database), bytes(maskforge.grid_file(case))),
            *(_NUMBER(case.block), _NUMBER(case.batch), _POINTER(values.data_ptr())),
            *(_NUMBER(p.sets), ctypes.byref(self.handle), ctypes.byref(family)),
        )
        _check(error)
        weakref.finalize(self, self.bridge.bridge_close, self.handle)
        self.family = (family.value or b"").decode()

    def __call__(self, i: int) -> None:
        p, stream = self.problem, torch.cuda.current_stream().cuda_stream
        x, y = p.x[i].data_ptr(), p.y[i].data_ptr()
        _check(self.bridge.bridge_run(self.handle, i, x, y, p.m, stream))
