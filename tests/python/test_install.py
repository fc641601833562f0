import json
import subprocess
import sys

import pytest

import maskforge
from maskforge._install import find_cuda_wheels


def test_the_module_runs_the_command():
    command = [sys.executable, "-m", "maskforge"]
    report = subprocess.run([*command, "doctor", "--json"], capture_output=True, check=True)
    assert json.loads(report.stdout)["can_run"]
    assert subprocess.run([*command, "tune"], capture_output=True).returncode == 2


def test_a_missing_build_is_named(monkeypatch, tmp_path):
    monkeypatch.setenv("MASKFORGE_BUILD_DIR", str(tmp_path))
    with pytest.raises(FileNotFoundError, match="MASKFORGE_BUILD_DIR"):
        maskforge.command_path()


def test_the_newest_cuda_wheels_that_the_driver_runs_are_found(monkeypatch, tmp_path):
    nvrtc12 = tmp_path / "nvidia/cuda_nvrtc/lib/libnvrtc.so.12"
    nvrtc13 = tmp_path / "nvidia/cu13/lib/libnvrtc.so.13"
    cublas12 = tmp_path / "nvidia/cublas/lib/libcublasLt.so.12"
    for file in (nvrtc12, nvrtc13, cublas12):
        file.parent.mkdir(parents=True)
        file.touch()
    monkeypatch.setattr(sys, "path", [str(tmp_path / "absent"), str(tmp_path)])
    assert find_cuda_wheels(0) == {}
    assert find_cuda_wheels(12) == {"MASKFORGE_NVRTC": nvrtc12, "MASKFORGE_CUBLASLT": cublas12}
    assert find_cuda_wheels(14) == {"MASKFORGE_NVRTC": nvrtc13, "MASKFORGE_CUBLASLT": cublas12}
