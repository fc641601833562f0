"""`python -m maskforge.ray` on a real cluster of two nodes, all on the loopback interface."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
import types
from pathlib import Path

import numpy as np
import pytest

from maskforge.ray import _next_done, _parse, _share_of_a_task, _Stop

FLAGS = ["--block", "4", "--batch", "1,8", "--threads", "1", "--effort", "quick"]


@pytest.fixture(scope="module")
def cluster():
    # The folder gets sockets, whose paths must be short.
    with pytest.MonkeyPatch.context() as patch, tempfile.TemporaryDirectory(dir="/tmp") as folder:
        # Despite its name, this keeps every node on 127.0.0.1 on Linux too.
        patch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
        patch.setenv("RAY_USAGE_STATS_ENABLED", "0")
        patch.setenv("RAY_TMPDIR", folder)
        patch.setenv("TMPDIR", folder)
        patch.setenv("HOME", folder)  # gets the cluster's token
        from ray._private.node import Node
        from ray.cluster_utils import Cluster

        # Even with the dashboard and the statistics off, this process calls on cloud providers'
        # metadata services and on Ray's makers.
        patch.setattr(Node, "start_api_server", lambda *args, **kwargs: None)
        cluster = Cluster(shutdown_at_exit=True)
        try:
            cluster.add_node(
                resources={"head": 1},
                include_dashboard=False,
                no_monitor=True,
                _system_config={"health_check_initial_delay_ms": 0, "health_check_period_ms": 200},
            )
            cluster.add_node()
            yield cluster
        finally:
            cluster.shutdown()


@pytest.fixture
def start(cluster, tmp_path):
    """Starts the program in a folder with a model, by paths that mean nothing to a worker."""
    (tmp_path / "model").mkdir()
    for name, seed in {"fc1": 1, "fc2": 2, "tied <to> fc2": 2}.items():
        blocks = np.random.default_rng(seed).random((6, 8)) < 0.4
        np.save(tmp_path / "model" / name, np.kron(blocks, np.ones((4, 4), np.float32)))
    with contextlib.ExitStack() as stack:

        def start(*flags):
            command = [
                sys.executable,
                "-m",
                "maskforge.ray",
                "model",
                *FLAGS,
                "--db",
                "model.db",
                "--json",
            ]
            program = subprocess.Popen(
                [*command, "--address", cluster.address, *flags],
                cwd=tmp_path,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                text=True,
            )
            stack.enter_context(program)
            stack.callback(program.kill)
            return program

        yield start


def finish(program, status=0):
    output, errors = program.communicate(timeout=300)
    assert program.returncode == status, errors
    return json.loads(output) if status == 0 else errors


def report(command, folder, *arguments):
    return json.loads(command(*arguments, "--db", folder / "model.db", "--json").stdout)


def children(pid):
    with contextlib.suppress(OSError):
        return [
            int(child)
            for file in Path(f"/proc/{pid}/task").glob("*/children")
            for child in file.read_text().split()
        ]
    return []


def arguments_of(pid):
    with contextlib.suppress(OSError):
        return Path(f"/proc/{pid}/cmdline").read_text().split("\0")
    return []


def freeze_a_tuner(node, program):
    """Stops a search on the node in its middle. Returns Ray's worker and the command below it."""
    raylet = node.all_processes["raylet"][0].process.pid
    while program.poll() is None:
        for worker in children(raylet):
            for tuner in children(worker):
                if arguments_of(tuner)[1:2] == ["tune"] and children(tuner):
                    os.kill(tuner, signal.SIGSTOP)
                    return worker, tuner
        time.sleep(0.005)
    pytest.fail(f"no search was seen: {program.stderr.read()}")


def test_the_database_is_complete_after_a_worker_and_a_node_are_killed(
    cluster, start, command, tmp_path
):
    [node] = cluster.worker_nodes
    program = start("--verify")
    worker, tuner = freeze_a_tuner(cluster.head_node, program)
    freeze_a_tuner(node, program)
    os.kill(worker, signal.SIGKILL)
    cluster.remove_node(node, allow_graceful=False)
    result = finish(program)
    assert (result["problems"], result["tuned"]) == (4, 4)
    assert result["retries"] >= 2
    assert "tune" not in arguments_of(tuner)

    checked = report(
        command, tmp_path, "tune", tmp_path / "model", *FLAGS, "--device", "cpu", "--check"
    )["results"]
    assert [case["status"] for case in checked] == ["cached"] * 6
    report(command, tmp_path, "db", "verify", "--run")
    names = {tuple(winner["names"]) for winner in report(command, tmp_path, "db", "list")}
    assert names == {("fc1",), ("fc2", "tied <to> fc2")}

    copy = tmp_path / "copy.npy"
    copy.write_bytes(next((tmp_path / "model").glob("fc1.*")).read_bytes())
    again = finish(start(str(copy)))
    assert (again["tuned"], again["cached"]) == (0, 4)
    assert len(report(command, tmp_path, "db", "list", "--name", "copy")) == 2


def test_a_task_that_is_lost_for_good_fails_the_run_and_the_rest_is_kept(
    cluster, start, command, tmp_path
):
    program = start("--retries", "0", "--resource", "head")
    os.kill(freeze_a_tuner(cluster.head_node, program)[1], signal.SIGKILL)
    assert "1 of 4 tasks failed" in finish(program, 1)
    assert len(report(command, tmp_path, "db", "list")) == 3


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["absent.npy"], "absent.npy"),
        (["--shard=0/2"], "--shard is for 'maskforge tune'"),
    ],
)
def test_what_cannot_work_is_refused_before_any_change(start, tmp_path, flags, cause):
    assert cause in finish(start(*flags), 2)
    assert not (tmp_path / "model.db").exists()


def test_a_task_takes_one_gpu_or_a_whole_node():
    nodes = [{"CPU": 4}, {"CPU": 16, "GPU": 8, "H100": 1}, {"CPU": 16, "GPU": 2}]

    def share(*flags):
        return _share_of_a_task(nodes, _parse(["model", *flags])[0])

    assert share("--device", "cuda") == ({"GPU": 1, "CPU": 1}, 10)
    assert share("--device", "cuda", "--resource", "H100")[1] == 8
    assert share("--device", "cpu") == ({"CPU": 16}, 2)
    assert share("--device", "cpu", "--cpus", "4") == ({"CPU": 4}, 9)
    with pytest.raises(_Stop, match="no node of the cluster has A100, 1 GPU"):
        share("--device", "cuda", "--resource", "A100")


def test_waiting_ends_when_no_node_can_take_a_task():
    nodes = [{"Alive": True, "Resources": {"CPU": 4}}, {"Alive": False, "Resources": {"CPU": 16}}]
    answers = iter([([], [])] * 100 + [(["done"], [])] + [([], [])] * 100)
    ray = types.SimpleNamespace(nodes=lambda: nodes, wait=lambda *_, **__: next(answers))
    assert _next_done(ray, ["done"], {"CPU": 4}) == "done"
    with pytest.raises(_Stop, match="no node is left"):
        _next_done(ray, ["never"], {"CPU": 16})
