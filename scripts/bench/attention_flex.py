"""FlexAttention as a peer. Each variant has a process of its own, so that all compile at once, and
one that faults takes nothing with it."""

import dataclasses
import gc
import multiprocessing
import sys
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor, wait
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention

import attention_cases
from attention_cases import Attend, Case, Contest

COMPILE_SECONDS = 120

# The tile, stages and warps. First come PyTorch's defaults for Hopper, where the block allows them.
SETTINGS = {
    ("fwd", 128): (None, (128, 128, 2, 8), (128, 128, 3, 8), (64, 64, 3, 4)),
    ("fwd", 64): ((64, 64, 3, 4), (64, 64, 2, 4)),
    ("bwd", 128): (None, (64, 64, 3, 4)),
    ("bwd", 64): ((64, 64, 3, 4), (32, 64, 3, 4)),
}
Setting = tuple[int, int, int, int] | None


def _kernel_options(case: Case, setting: Setting) -> dict[str, int]:
    if setting is None:
        return {}
    m, n, stages, warps = setting
    if case.kind == "fwd":
        return {"BLOCK_M": m, "BLOCK_N": n, "num_stages": stages, "num_warps": warps}
    tiles = {"BLOCK_M1": m, "BLOCK_N1": n, "BLOCK_M2": n, "BLOCK_N2": m}
    return {"BLOCK_M": 64, "BLOCK_N": 64, **tiles, "num_stages": stages, "num_warps": warps}


def _in_window(sequence: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
    return (key <= query) & (query - key < attention_cases.WINDOW)


def block_mask(contest: Contest) -> BlockMask:
    """Only the blocks that an edge cuts are partial."""
    case, stored = contest.case, contest.grid
    full = stored
    if case.window:
        index = torch.arange(len(stored), device=stored.device)
        back = index[:, None] - index
        full = stored & (back > 0) & ((back + 1) * case.block <= case.window)

    def lists(grid: Tensor) -> tuple[Tensor, Tensor]:
        ones = grid[None, None].int()
        return ones.sum(-1).int(), ones.argsort(dim=-1, descending=True, stable=True).int()

    return BlockMask.from_kv_blocks(
        *lists(stored & ~full),
        *lists(full),
        BLOCK_SIZE=(128 if case.kind == "decode" else case.block, case.block),
        mask_mod=_in_window if case.window else None,
        seq_lengths=case.shape,
    )


@cache
def _compiled() -> Any:
    torch._functorch.config.donated_buffer = False  # the backward pass runs many times
    return torch.compile(flex_attention, dynamic=False)


def _attend(contest: Contest, setting: Setting) -> Attend:
    case = contest.case
    options = {
        "block_mask": block_mask(contest),
        "enable_gqa": case.key_heads != attention_cases.HEADS,
        "kernel_options": _kernel_options(case, setting),
    }
    return lambda _, q, k, v: _compiled()(q, k, v, **options)


def _shrink_default_tiles() -> None:
    """Some versions give up if their default tiles exceed the block, whatever the options."""
    from torch._inductor.choices import InductorChoices

    defaults = InductorChoices.get_flex_attention_bwd_configs
    tiles = dict.fromkeys(("block_m1", "block_n1", "block_m2", "block_n2"), 64)
    InductorChoices.get_flex_attention_bwd_configs = lambda *given, **more: [
        dataclasses.replace(each, **tiles) for each in defaults(*given, **more)
    ]


def _start(case: Case) -> None:
    import torch._functorch.config
    import torch._inductor.config

    torch._inductor.config.compile_threads = 1
    if case.kind == "bwd" and case.block < 128:
        _shrink_default_tiles()
    torch.cuda.set_stream(torch.cuda.Stream())
    gc.disable()


def _run(case: Case, seed: int, setting: Setting, timed: bool) -> float:
    try:
        contest = Contest(case, seed)
        attend = _attend(contest, setting)
        if timed:
            return contest.time_us(attend)
        contest.launcher(attend)(0)
        torch.cuda.synchronize()
        return 0
    except Exception as error:  # not every exception can be pickled
        raise RuntimeError(f"{type(error).__name__}: {error}") from None


def _release() -> None:
    gc.collect(1)
    torch.cuda.empty_cache()


class Flex:
    """Compiles every variant that the cases need. A mask is data to it."""

    name = "flex"
    _run: Any = staticmethod(_run)

    def __init__(self, cases: Sequence[Case], seed: int) -> None:
        self._seed = seed
        self._workers: dict[Any, ProcessPoolExecutor] = {}
        context = multiprocessing.get_context("spawn")
        compiles = {}
        for case in cases:
            for variant in self._variants(case):
                if variant not in self._workers:
                    worker = self._workers[variant] = ProcessPoolExecutor(
                        1, context, _start, (case,)
                    )
                    compiles[variant] = worker.submit(self._run, case, seed, variant[-1], False)
                    worker.submit(_release)
        wait(compiles.values(), COMPILE_SECONDS)
        for variant, compile in compiles.items():
            if error := (compile.exception() if compile.done() else "the compile takes too long"):
                self._drop(variant, error)

    @staticmethod
    def _variants(case: Case) -> list[tuple[Any, ...]]:
        settings = SETTINGS.get((case.kind, case.block), (None,))
        return [(case.kind, case.block, case.window, case.key_heads, each) for each in settings]

    def _drop(self, variant: Any, reason: object = None) -> None:
        if reason:
            print(f"  {self.name} {variant}: {str(reason)[:300]}", file=sys.stderr)
        worker = self._workers.pop(variant)
        for process in list(worker._processes.values()):
            process.kill()
        worker.shutdown(wait=False, cancel_futures=True)

    def best_us(self, case: Case) -> float | None:
        times = []
        for variant in self._variants(case):
            if worker := self._workers.get(variant):
                try:
                    task = worker.submit(self._run, case, self._seed, variant[-1], True)
                    times.append(task.result(COMPILE_SECONDS))
                    worker.submit(_release).result()
                    print(f"  {self.name} {variant[-1]}: {times[-1]}", file=sys.stderr)
                except Exception as error:  # a setting that a peer cannot run is a result too
                    self._drop(variant, repr(error))
        return min(times, default=None)

    def close(self) -> None:
        for variant in list(self._workers):
            self._drop(variant)
