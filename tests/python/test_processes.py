"""Forks, and the processes that the package starts."""

import contextlib
import gc
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

import maskforge
from maskforge import _cores

PRODUCT = """
import os, signal, sys, threading, numpy as np, maskforge
maskforge.configure(batches=[1])
def matrix(seed, side=64):
    mask = maskforge.patterns.uniform((side, side), 16, 0.5, seed=seed)
    return maskforge.matrix(np.ones((mask.blocks, 16, 16), "f4"), mask=mask), mask.blocks
def is_right(seed):
    a, blocks = matrix(seed)
    return a.linear(np.ones(64, "f4")).sum() == 256 * blocks
"""


def running_in(session):
    found = []
    for file in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):
            state, _, _, own, *_ = file.read_text().rpartition(")")[2].split()
            if int(own) == session and state != "Z":
                found.append(int(file.parent.name))
    return found


def eventually(condition):
    deadline = time.monotonic() + 120
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.05)
    return condition()


def test_a_child_that_is_forked_during_requests_computes():
    code = """
def request_for_ever():
    for seed in range(1, 10**6):
        maskforge.configure(on_miss="heuristic")  # so that libraries are made too
        is_right(seed)
assert is_right(0)
threading.Thread(target=request_for_ever, daemon=True).start()
for seed in range(8):
    if (child := os.fork()) == 0:
        signal.alarm(100)
        os._exit(0 if is_right(10**7 + seed) else 1)
    assert os.waitpid(child, 0)[1] == 0
os._exit(0)
"""
    subprocess.run([sys.executable, "-c", PRODUCT + code], check=True, timeout=300)


@pytest.mark.parametrize(
    "tuning",
    [
        "matrix(0, 2048)[0].tune([4096], device='cpu', effort='exhaustive')",
        "maskforge.configure(on_miss='tune', batches=[1024, 2048, 4096]); "
        "matrix(0, 2048)[0].linear(np.ones(2048, 'f4'))",
    ],
    ids=["tune", "on_miss"],
)
def test_the_tuner_ends_with_its_parent_even_if_a_fork_lives_on(tuning, tmp_path):
    code = f"""
def tune():
    {tuning}
threading.Thread(target=tune).start()
sys.stdin.readline()
print(os.fork() or signal.pause(), flush=True)
"""
    with subprocess.Popen(
        [sys.executable, "-c", PRODUCT + code],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        start_new_session=True,
        env={**os.environ, "TMPDIR": str(tmp_path), "MASKFORGE_DB": str(tmp_path / "k.db")},
    ) as python:
        try:
            assert eventually(lambda: len(running_in(python.pid)) == 3)  # the tuner and its worker
            for pid in running_in(python.pid):  # so that the search does not end by itself
                if b"tune" in Path(f"/proc/{pid}/cmdline").read_bytes().split(b"\0")[1]:
                    os.kill(pid, signal.SIGSTOP)
            python.stdin.write(b"\n")
            python.stdin.flush()
            fork = int(python.stdout.readline())
            python.kill()
            assert eventually(lambda: running_in(python.pid) == [fork])
        finally:
            os.killpg(python.pid, signal.SIGKILL)


def test_the_kernels_of_dropped_masks_are_unloaded():
    def code_mappings_after(seeds):
        for seed in seeds:
            mask = maskforge.patterns.uniform((128, 128), 16, 0.25, seed=seed)
            values = np.ones((mask.blocks, 16, 16), "f4")
            y = maskforge.matrix(values, mask=mask).linear(np.ones(128, "f4"))
            assert y.sum() == values.size
        gc.collect()
        return Path("/proc/self/maps").read_text().count(" r-xp ")

    assert code_mappings_after(range(2)) >= code_mappings_after(range(2, 8))


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two cores")
def test_tasks_get_cores_of_their_own(monkeypatch, tmp_path):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    allowed = os.sched_getaffinity(0)
    code = f"""
import os
from maskforge._cores import own_cores
print(*os.sched_getaffinity(0))
os.sched_setaffinity(0, {allowed})
with own_cores(1):
    print(*os.sched_getaffinity(0))
"""
    with _cores.own_cores(1):
        inherited, other = map(int, subprocess.check_output([sys.executable, "-c", code]).split())
        assert os.sched_getaffinity(0) == {inherited} != {other}
    assert os.sched_getaffinity(0) == allowed
    with pytest.raises(maskforge.Error, match="its node allows"), _cores.own_cores(10**6):
        pass
