"""Tunes a model on a Ray cluster: python -m maskforge.ray PATH... [FLAGS OF maskforge tune]

Only this process reads the model and writes the database. Workers get masks and return winners.
"""

import json
import logging
import math
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from maskforge._command import started
from maskforge._cores import own_cores
from maskforge._errors import Error

__all__: list[str] = []

_FAILURE = 1
_BAD_INPUT = 2
_TASKS_PER_WORKER = 4  # few enough to share searches, and enough to even out their lengths
_POLL_S = 10
_POLLS_WITHOUT_NODE = 30  # time for an autoscaler to replace one
_UNSUITED_FLAGS = re.compile(
    "--(arch|budget|check|devices|miss-file|no-measure|processors|shard|stale)"
)


class _Stop(Error):
    """Ends the program, or a task."""

    def __init__(self, message: str, status: int = _FAILURE) -> None:
        super().__init__(message)
        self.status = status


@dataclass
class _Outcome:
    """What a task returns. One that failed still brings what it finished."""

    device: str = ""
    tuned: int = 0
    database: bytes = b""
    error: str = ""
    lost: bool = False  # its process was killed, so another try may work


def _maskforge(*arguments: str | Path) -> subprocess.CompletedProcess[str]:
    """Runs the command. It dies with this process, so no orphan disturbs a retry's timing."""
    with started(arguments) as process:
        output, errors = process.communicate()
    return subprocess.CompletedProcess(process.args, process.returncode, output, errors)


def _cause(result: subprocess.CompletedProcess[str]) -> str:
    if result.returncode < 0:
        return f"maskforge was ended by signal {-result.returncode}"
    return result.stderr.strip().rpartition("\n")[2].removeprefix("maskforge: error: ")


def _require(result: subprocess.CompletedProcess[str]) -> str:
    if result.returncode != 0:
        raise _Stop(_cause(result), _BAD_INPUT if result.returncode == _BAD_INPUT else _FAILURE)
    return result.stdout


def _find_misses(misses: Path, *arguments: str | Path) -> tuple[Any, str]:
    """Writes what `tune` would have to do into `misses`. Returns its results and its notes."""
    result = _maskforge("tune", *arguments, "--check", "--miss-file", misses, "--json")
    # Status 1 with a report means only that something is missing.
    if result.returncode != _FAILURE or not result.stdout:
        _require(result)
    return json.loads(result.stdout)["results"], result.stderr


def _open_to_write(database: list[str], folder: Path) -> None:
    empty = folder / "nothing.db"
    empty.touch()
    _require(_maskforge("db", "merge", empty, *database))


def _tune(jobs: str, known: bytes, options: Namespace, folder: Path, outcome: _Outcome) -> None:
    """Tunes the jobs for which the database `known` has no winners."""
    flags = ["--device", options.device, "--effort", options.effort]
    asked, held, misses, found = (
        folder / file for file in ("asked.jsonl", "held.db", "misses.jsonl", "found.db")
    )
    asked.write_text(jobs, encoding="utf-8")
    held.write_bytes(known)
    results, _ = _find_misses(misses, asked, "--db", held, *flags)
    outcome.device = f"{results[0]['device']} ({results[0]['processors']} processors)"
    flags += ["--verify"] if options.verify else []
    flags += ["--jobs", options.jobs] if options.jobs else []
    # A problem that has its winners may still lack a layer's name.
    database = held if any(each["status"] == "cached" for each in results) else found
    result = _maskforge("tune", asked, "--db", database, *flags)
    if result.returncode < 0:
        outcome.lost = True
        _open_to_write(["--db", str(database)], folder)  # undoes a half-done write
    outcome.database = database.read_bytes() if database.exists() else b""
    _require(result)
    outcome.tuned = len(_problems(misses))


def _task(jobs: str, known: bytes, options: Namespace, version: str) -> _Outcome:
    """Ray only counts CPUs, so a task that shares its node is confined to that many cores."""
    # Ray sets this to the task's CPUs, but beside a GPU the compiles may use all that are idle.
    if options.cpus or options.device == "cuda":
        os.environ.pop("OMP_NUM_THREADS", None)
    outcome, cores = _Outcome(), own_cores(options.cpus) if options.cpus else nullcontext()
    try:
        with cores, tempfile.TemporaryDirectory(prefix="maskforge-") as folder:
            if (own := _require(_maskforge("--version"))) != version:
                raise _Stop(f"a worker has {own.strip()}, and not {version.strip()}")
            _tune(jobs, known, options, Path(folder), outcome)
    except Error as error:
        outcome.error = str(error)
    return outcome


def _problems(misses: Path) -> list[str]:
    """Each problem's lines, one for each name. Those that may share a search are neighbours."""
    lines: dict[tuple[int, str, str, str], str] = {}
    misses.touch()
    with misses.open(encoding="utf-8") as file:
        for line in file:
            job = json.loads(line)
            key = (job["batch"], job["op"], json.dumps(job["parameters"]), job["mask_hash"])
            lines[key] = lines.get(key, "") + line
    return [lines[key] for key in sorted(lines, key=lambda key: key[:3])]


def _plan(model: list[str], device: str, folder: Path) -> list[str]:
    """Reads the model. Any architecture of the right kind gives its bare patterns their type."""
    misses = folder / "model.jsonl"
    target = ["--no-measure", "--arch", "x86-64" if device == "cpu" else "sm_80"]
    _, notes = _find_misses(misses, *model, *target, "--db", folder / "empty.db")
    for note in notes.splitlines():
        if not note.startswith("maskforge: error:") and "another device" not in note:
            print(note, file=sys.stderr)
    return _problems(misses)


def _known_winners(database: list[str], folder: Path) -> bytes:
    """Also makes the database, or refuses one that cannot be written, before any work is done."""
    _open_to_write(database, folder)
    exported = folder / "known.db"
    # It fails if there are no winners yet. Whatever else it fails for, they are only tuned again.
    result = _maskforge("db", "export", "-o", exported, *database)
    return exported.read_bytes() if result.returncode == 0 else b""


def _connect(address: str) -> Any:
    try:
        import ray
    except ImportError:
        raise _Stop("Ray is missing; install it with: pip install 'maskforge[ray]'") from None
    try:
        ray.init(address=address, logging_level=logging.ERROR, log_to_driver=False)
    except (ConnectionError, ValueError) as error:
        raise _Stop(f"cannot reach a Ray cluster at {address!r}: {error}") from None
    return ray


def _living_nodes(ray: Any) -> list[dict[str, float]]:
    return [node["Resources"] for node in ray.nodes() if node["Alive"]]


def _workers(nodes: list[dict[str, float]], share: dict[str, float]) -> int:
    return sum(
        min(int(node.get(name, 0) // amount) for name, amount in share.items()) for node in nodes
    )


def _next_done(ray: Any, running: list[Any], share: dict[str, float]) -> Any:
    """Ray itself would wait for ever for a node that can take a task."""
    polls = 0
    while not (done := ray.wait(running, timeout=_POLL_S)[0]):
        polls = 0 if _workers(_living_nodes(ray), share) else polls + 1
        if polls == _POLLS_WITHOUT_NODE:
            raise _Stop("no node is left that can take a task, and all that was finished is merged")
    return done[0]


def _share_of_a_task(
    nodes: list[dict[str, float]], options: Namespace
) -> tuple[dict[str, float], int]:
    """Ray's resources for one task, and how many such tasks the nodes can run at once."""
    # A sliver selects the nodes that have a resource, and takes next to none of it.
    share = dict.fromkeys(options.resource, 0.001)
    if options.device == "cuda":
        share |= {"GPU": 1, "CPU": options.cpus or 1}
    else:
        # A whole node, since a neighbour would disturb the timing.
        cores = [node["CPU"] for node in nodes if "CPU" in node and share.keys() <= node.keys()]
        share["CPU"] = options.cpus or max(cores, default=1)
    workers = _workers(nodes, share)
    if workers == 0:
        wanted = ", ".join(
            name if amount < 1 else f"{amount:g} {name}" for name, amount in share.items()
        )
        raise _Stop(f"no node of the cluster has {wanted}")
    return share, workers


def _spread(
    ray: Any, tasks: list[str], share: dict[str, float], known: bytes, options: Namespace
) -> Iterator[_Outcome]:
    """Yields each task's outcome as it comes, as lost if it runs again.

    Retries are ours, so that they can be reported.
    """
    others = {name: amount for name, amount in share.items() if name not in ("CPU", "GPU")}
    remote = ray.remote(
        num_cpus=share["CPU"], num_gpus=share.get("GPU", 0), resources=others, max_retries=0
    )(_task)
    shared = (ray.put(known), options, _require(_maskforge("--version")))
    running = {remote.remote(jobs, *shared): (jobs, 0) for jobs in tasks}
    while running:
        done = _next_done(ray, list(running), share)
        jobs, losses = running.pop(done)
        try:
            outcome = ray.get(done)
        except ray.exceptions.RayError as error:
            cause = getattr(error, "cause", None) or type(error).__name__
            outcome = _Outcome(error=str(cause), lost=True)
        if outcome.lost and losses < options.retries:
            print(f"A task was lost, and runs again: {outcome.error}", file=sys.stderr)
            running[remote.remote(jobs, *shared)] = (jobs, losses + 1)
        elif outcome.lost:
            outcome.error = f"a task was lost, and has no retries left: {outcome.error}"
            outcome.lost = False
        yield outcome


def _run(options: Namespace, model: list[str], folder: Path) -> dict[str, Any]:
    ray = _connect(options.address)
    nodes = _living_nodes(ray)
    options.device = options.device or ("cuda" if any("GPU" in node for node in nodes) else "cpu")
    share, workers = _share_of_a_task(nodes, options)
    problems = _plan(model, options.device, folder)
    database = [] if options.db is None else ["--db", options.db]
    known = _known_winners(database, folder)

    size = max(1, math.ceil(len(problems) / (_TASKS_PER_WORKER * workers)))
    tasks = ["".join(problems[start : start + size]) for start in range(0, len(problems), size)]
    ended: list[_Outcome] = []
    retries = 0
    for outcome in _spread(ray, tasks, share, known, options):
        if outcome.database:
            (folder / "part.db").write_bytes(outcome.database)
            _require(_maskforge("db", "merge", folder / "part.db", *database))
        if outcome.lost:
            retries += 1
            continue
        ended.append(replace(outcome, database=b""))
        news = outcome.error or f"{outcome.tuned} tuned on {outcome.device}"
        print(f"[{len(ended)}/{len(tasks)}] {news}", file=sys.stderr)
    tuned = sum(each.tuned for each in ended)
    return {
        "device": _device_of_all(ended),
        "problems": len(problems),
        "tuned": tuned,
        "cached": len(problems) - tuned,
        "tasks": len(tasks),
        "retries": retries,
    }


def _device_of_all(outcomes: list[_Outcome]) -> str | None:
    """Stops unless all tasks succeeded, on one kind of device."""
    if errors := [each.error for each in outcomes if each.error]:
        raise _Stop(
            f"{len(errors)} of {len(outcomes)} tasks failed, and all that was finished is merged; "
            f"the first cause: {errors[0]}"
        )
    devices = sorted({each.device for each in outcomes})
    if len(devices) > 1:
        raise _Stop(
            f"the tasks ran on {' and '.join(devices)}, so each has only some of its winners; run "
            "again for each kind, and choose its nodes with --resource"
        )
    return devices[0] if devices else None


def _parse(arguments: list[str] | None) -> tuple[Namespace, list[str]]:
    parser = ArgumentParser(
        prog="python -m maskforge.ray",
        usage="%(prog)s PATH... [FLAGS]",
        description="Tunes a model on a Ray cluster. The paths, and the flags that describe the "
        "model, such as --batch and --block, are those of 'maskforge tune'.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("--db", metavar="FILE", help="the database on this machine that gets the results")
    add(
        "--address",
        default="auto",
        help="of the cluster; by default $RAY_ADDRESS, else the local one",
    )
    add("--device", choices=["cpu", "cuda"], help="by default cuda, if the cluster has a GPU")
    add(
        "--resource",
        metavar="NAME",
        action="append",
        default=[],
        help="use only nodes that have it, such as accelerator_type:H100",
    )
    add(
        "--cpus",
        metavar="N",
        type=int,
        help="confine each task to N cores of its own; on the CPU it tunes for N cores",
    )
    add("--retries", metavar="N", type=int, default=3, help="of a lost task; 3 by default")
    add("--effort", choices=["quick", "normal", "exhaustive"], default="normal")
    add("-j", "--jobs", metavar="N", help="compiles at a time in each task")
    add("--verify", action="store_true", help="each task then runs and checks its layers")
    add("--json", action="store_true", help="print JSON")
    options, model = parser.parse_known_args(arguments)
    for argument in model:
        if _UNSUITED_FLAGS.fullmatch(flag := argument.partition("=")[0]):
            parser.error(f"{flag} is for 'maskforge tune' on one machine")
    if not model:
        parser.error("a path is required")
    if options.retries < 0 or (options.cpus is not None and options.cpus < 1):
        parser.error("--retries counts from 0, and --cpus from 1")
    return options, model


def _main(arguments: list[str] | None = None) -> int:
    options, model = _parse(arguments)
    # Ray prints its warnings, such as that of a lost node, whenever they come.
    output, sys.stdout = sys.stdout, sys.stderr
    began = time.monotonic()
    try:
        with tempfile.TemporaryDirectory(prefix="maskforge-") as folder:
            result = _run(options, model, Path(folder))
    except _Stop as stop:
        print(f"maskforge: error: {stop}", file=sys.stderr)
        return stop.status
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    result["seconds"] = round(time.monotonic() - began, 1)
    text = "\n".join(f"{key}: {value}" for key, value in result.items())
    print(json.dumps(result, indent=2) if options.json else text, file=output)
    return 0


if __name__ == "__main__":
    sys.exit(_main())
