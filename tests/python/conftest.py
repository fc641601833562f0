import functools
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

# The package runs from the source tree, here and in child processes, on the libraries of a build.
ROOT = Path(__file__).parents[2]
os.environ["MASKFORGE_BUILD_DIR"] = os.path.abspath(
    os.environ.get("MASKFORGE_BUILD_DIR") or ROOT / "build"
)
os.environ["PYTHONPATH"] = os.pathsep.join(
    filter(None, [str(ROOT / "python"), str(Path(__file__).parent), os.environ.get("PYTHONPATH")])
)
# OpenMP's threads spin, which is very slow while other tests hold the cores.
os.environ.setdefault("OMP_NUM_THREADS", "1")


@functools.cache
def _gpu_trouble():
    """Why a GPU that is present cannot be used, if that is so."""
    import torch

    import maskforge

    if torch.cuda.is_available() or os.environ.get("CUDA_VISIBLE_DEVICES", "0")[:1] in ("", "-"):
        return None
    doctor = subprocess.run([maskforge.command_path(), "doctor", "--json"], capture_output=True)
    driver = json.loads(doctor.stdout)["checks"].get("driver", {"ok": False, "detail": ""})
    if (
        driver["ok"]
        or "repair the driver" in driver["detail"]
        or any(Path("/dev").glob("nvidia[0-9]*"))
    ):
        return f"PyTorch {torch.__version__} cannot open the GPU; the driver: {driver['detail']}"
    return None


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    """A test that would be skipped for want of a GPU fails where one is present."""
    reasons = (mark.kwargs.get("reason", "") for mark in item.iter_markers("skipif"))
    if any("needs a GPU" in reason for reason in reasons) and (trouble := _gpu_trouble()):
        pytest.fail(f"{trouble}. Set CUDA_VISIBLE_DEVICES= to skip these tests", pytrace=False)


@pytest.fixture(scope="session", autouse=True)
def shared_database(tmp_path_factory):
    """Keeps the tests out of the user's database, and lets them share their binaries."""
    os.environ["MASKFORGE_DB"] = str(tmp_path_factory.mktemp("shared") / "kernels.db")


@pytest.fixture(autouse=True)
def settings(monkeypatch):
    """Each test starts from the same settings, with one tuning point so that it compiles little."""
    from maskforge import _settings

    monkeypatch.setattr(_settings, "current", _settings.Settings(batches=(32,)))
    monkeypatch.setattr(_settings, "_libraries", {})
    if torch := sys.modules.get("torch"):
        torch.manual_seed(0)


@pytest.fixture(scope="session")
def command():
    """Runs the `maskforge` command, expects a status, and returns the process."""
    import maskforge

    def run(*arguments, status=0):
        words = [maskforge.command_path(), *arguments]
        process = subprocess.run(list(map(str, words)), capture_output=True, text=True)
        assert process.returncode == status, process.stderr
        return process

    return run
