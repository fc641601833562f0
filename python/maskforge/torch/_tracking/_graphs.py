"""Living with what records operations: tracers, and CUDA graphs."""

import functools
import sys
import warnings
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import torch
from torch import Tensor

from ._writes import Snapshot

_is_compiling = torch.compiler.is_compiling
_dispatch_modes = torch._C._len_torch_dispatch_stack
_is_jit_tracing = getattr(torch._C, "_get_tracing_state", lambda: None)  # it is being retired

_Made = TypeVar("_Made")

Check = Callable[[], None]
Witness = Callable[[Snapshot], bool]


class _Checks:
    """What runs before each replay of one graph."""

    def __init__(self) -> None:
        self.always: dict[Hashable, Check] = {}
        self.after_changes: dict[Hashable, Check] = {}
        self.witnesses: set[Witness] = set()
        self.snapshot = Snapshot()

    def run(self) -> None:
        for check in self.always.values():
            check()
        snapshot = self.snapshot
        if snapshot.holds():
            for check in snapshot.checks:
                check()
            return
        snapshot.clear()
        for check in self.after_changes.values():
            check()
        if all(witness(snapshot) for witness in self.witnesses):
            snapshot.complete()
        else:
            snapshot.clear()


# Of each graph that is being captured, by its id. Launches test this before all else.
captures: dict[int, _Checks] = {}
_forbidding: set[int] = set()  # those captures during which no other thread may allocate


def is_traced(x: Tensor) -> bool:
    """Whether something must see the operation. Otherwise a call may go around the dispatcher."""
    return bool(
        _is_compiling()
        or type(x) is not Tensor
        or x.is_meta
        or _dispatch_modes()
        or _is_jit_tracing()
    )


def _is_exporting() -> bool:
    from torch._dynamo.symbolic_convert import InstructionTranslator

    is_exporting = getattr(torch.compiler, "is_exporting", lambda: False)
    return bool(is_exporting() or InstructionTranslator.current_tx().export)


# As `assume_constant_result` does, which would import the compiler. Traced, `is_exporting` is
# always true before PyTorch 2.14.
_is_exporting._dynamo_marked_constant = True  # type: ignore[attr-defined]


def is_compiling_in_process() -> bool:
    """Whether `torch.compile` is tracing, and not `torch.export`, whose program may leave it."""
    return torch.compiler.is_dynamo_compiling() and not _is_exporting()


def exports_to_onnx() -> bool:
    """ONNX has no block-sparse product, so a layer must then trace as a dense one."""
    if torch.compiler.is_dynamo_compiling() or "torch.onnx" not in sys.modules:
        return False
    if not torch.onnx.is_in_onnx_export():
        return False
    warnings.warn(
        "the ONNX model has the dense equivalent of each maskforge layer, and so not its speed",
        stacklevel=1,
    )
    return True


def is_capturing() -> bool:
    return bool(captures) and torch.cuda.is_current_stream_capturing()


def before_replay(key: Hashable, check: Check, witness: Witness | None = None) -> None:
    """Has the graph that is being captured, if any, call `check` before each of its replays.

    The check may bring tables up to date, or raise. The graph keeps it alive, with all that it
    refers to, and keeps only one for each key. It must refer to no tensor from the graph's pool.

    Args:
        witness: Adds to a snapshot all that the check depends on, and says whether it could. The
            check is skipped for as long as that snapshot holds.
    """
    if is_capturing():
        for checks in list(captures.values()):
            if witness is None:
                checks.always.setdefault(key, check)
            else:
                checks.after_changes.setdefault(key, check)
                checks.witnesses.add(witness)


@functools.cache
def watch_graphs() -> None:
    """Makes `before_replay` work from now on. A replay runs no other code of ours."""
    kind: Any = torch.cuda.CUDAGraph
    begin, end, replay = kind.capture_begin, kind.capture_end, kind.replay

    @functools.wraps(begin)
    def begin_watched(graph: Any, *arguments: Any, **options: Any) -> Any:
        result = begin(graph, *arguments, **options)
        graph._maskforge_checks = captures[id(graph)] = _Checks()
        if options.get("capture_error_mode", "global") == "global":
            _forbidding.add(id(graph))
        return result

    @functools.wraps(end)
    def end_watched(graph: Any, *arguments: Any, **options: Any) -> Any:
        captures.pop(id(graph), None)
        _forbidding.discard(id(graph))
        return end(graph, *arguments, **options)

    @functools.wraps(replay)
    def replay_checked(graph: Any, *arguments: Any, **options: Any) -> Any:
        checks = getattr(graph, "_maskforge_checks", None)
        if checks is not None and (checks.always or checks.witnesses):
            checks.run()
        return replay(graph, *arguments, **options)

    kind.capture_begin, kind.capture_end, kind.replay = begin_watched, end_watched, replay_checked


def beside_capture(make: Callable[[], _Made]) -> _Made:
    """Requests or packs a kernel. During a capture another thread does, if the capture allows that.

    `mode="reduce-overhead"` captures again with no warm-up when a layer has changed, or when the
    same code gets another layer.
    """
    if _forbidding or not is_capturing():
        return make()
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(make).result()


def lasting(make: Callable[[], Tensor], device: torch.device) -> Tensor:
    """Makes a tensor on the device that may outlive the operation which needs it.

    While `mode="reduce-overhead"` warms up, all that its thread allocates lands in the graphs'
    pool, where the next replay would overwrite it. So another thread allocates.
    """
    if device.type != "cuda":
        with torch.inference_mode(False):
            return make()
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(make).result()
