"""The package reads the machine rightly: its cores and its GPU driver."""

import json
import os
import subprocess
import sys

import pytest

import maskforge

BOUND_RUN = """
import json, os, sys
before = sorted(os.sched_getaffinity(0))
import torch, maskforge, maskforge.torch as mft
bound = sorted(os.sched_getaffinity(0))
maskforge.configure(batches=[4])
layer = mft.BlockSparseLinear(maskforge.patterns.uniform((64, 64), 16, 0.5)).eval()
x = torch.randn(4, 64)
mft.tune(layer, [x], effort="quick", progress=False)
maskforge.configure(on_miss="fail")
with torch.no_grad():
    layer(x)
print(json.dumps([before, bound, sorted(os.sched_getaffinity(0))]))
"""

DRIVER = """
static int status(void) { return STATUS; }
int cuGetProcAddress_v2(const char* name, void** function) { *function = status; return 0; }
"""


def test_openmp_binding_leaves_all_cores(tmp_path, command, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS")
    monkeypatch.setenv("MASKFORGE_DB", str(tmp_path / "kernels.db"))
    doctor = json.loads(command("doctor", "--json").stdout)["checks"]["cpu"]["detail"]
    environment = os.environ | {"OMP_PROC_BIND": "true"}
    printed = subprocess.check_output([sys.executable, "-c", BOUND_RUN], env=environment)
    before, bound, after = json.loads(printed)
    assert bound == after == before[:1]
    listed = json.loads(command("db", "list", "--json").stdout)
    (cores,) = {problem["processors"] for problem in listed}
    assert f" {cores} cores" in doctor


@pytest.fixture
def tune_with_driver(tmp_path, command, monkeypatch):
    """Tunes on the default device, with a driver whose calls return a status or that is garbage."""
    if "driver" not in json.loads(command("doctor", "--json").stdout)["checks"]:
        pytest.skip("this build has no GPU back end")
    maskforge.patterns.uniform((32, 32), 16, 0.5).save(tmp_path / "mask.npz")
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)

    def run(answer, *flags, status=0):
        driver = tmp_path / "libcuda.so.1"
        driver.write_text("not a library")
        if answer is not None:
            words = ["cc", "-shared", "-fPIC", f"-DSTATUS={answer}", "-xc", "-", "-o", driver]
            subprocess.run(words, input=DRIVER, text=True, check=True)
        flags = ("--batch", 1, "--no-measure", "--json", "--db", tmp_path / "kernels.db", *flags)
        return command("tune", tmp_path / "mask.npz", *flags, status=status)

    return run


@pytest.mark.parametrize("answer", [803, 999, None])
def test_a_broken_driver_is_an_error(tune_with_driver, monkeypatch, answer):
    for flags in ([], ["--devices", "all"]):
        message = tune_with_driver(answer, *flags, status=1).stderr
        assert str(answer or "libcuda.so.1") in message
        assert "repair the driver, or ask for the device cpu" in message
    assert "x86" in json.loads(tune_with_driver(answer, "--device", "cpu").stdout)["arch"]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert "x86" in json.loads(tune_with_driver(answer).stdout)["arch"]


def test_a_driver_without_devices_means_the_cpu(tune_with_driver):
    assert "x86" in json.loads(tune_with_driver(100).stdout)["arch"]
