"""The suite `decoder`: whole models, pruned and fused, against the dense ones."""

import copy
import gc
import itertools
import multiprocessing
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch
from torch import Tensor

import maskforge
import maskforge.torch as mft
from decoder_cases import (
    BERT_LAYERS,
    NEW_TOKENS,
    Case,
    Work,
    compiled_us,
    dense_model,
    eager_us,
    generate,
    outputs,
    tokens_of,
    wall_us,
)
from floor import floor_us
from ours import Maskforge
from problem import Replay, WrongResult, median_us, rested_us
from suites import data_path

_BLOCK = 64
_PEER_BYTES = 22 << 30  # of the device, for one process that compiles a dense model
_ROOM = 32  # tokens that the timed steps may add
_CHECKED = 2  # sequences


def compiled_peers(works: Sequence[Work]) -> dict[Work, float | None]:
    """Compiling takes most of the time, so as many as fit do that at once."""
    context = multiprocessing.get_context("spawn")
    at_once = max(1, torch.cuda.mem_get_info()[0] // _PEER_BYTES)
    times: dict[Work, float | None] = {}
    for first in range(0, len(works), at_once):
        group = works[first : first + at_once]
        with context.Manager() as manager, ProcessPoolExecutor(len(group), context) as pool:
            ready, turn = manager.Barrier(len(group)), manager.Lock()
            futures = {work: pool.submit(compiled_us, work, ready, turn) for work in group}
            times |= {work: future.result() for work, future in futures.items()}
    return times


def _prune(model: Any, case: Case) -> None:
    if case.work.model != "bert":
        mft.sparsify(model, block=_BLOCK, density=case.density, exclude="lm_head")
        return
    masks = {}
    for index, number in enumerate(BERT_LAYERS):
        for file in data_path("txt/bert_block32").glob(f"layer_{number}_*.txt"):
            name = file.stem.removeprefix(f"layer_{number}_").replace("_", ".")
            masks[f"layer.{index}.{name}"] = maskforge.Mask.load(file, block=32, grid=True)
    mft.sparsify(model, masks=masks)


def _floor(model: Any, work: Work) -> float:
    """It reads the weights and the cache once, or computes the stored blocks and attention."""
    config = model.config
    layers = [each for each in model.modules() if isinstance(each, mft.BlockSparseLinear)]
    weights = sum(each.weight.numel() for each in layers)
    tokens, depth = work.sequences * work.tokens, config.num_hidden_layers
    if work.kind in ("prefill", "encode"):
        attention = (2 if work.kind == "prefill" else 4) * work.tokens * config.hidden_size * depth
        return floor_us(2 * weights, tokens * (2 * weights + attention))
    cache = tokens * depth * 2 * config.num_key_value_heads * config.head_dim
    return floor_us(2 * (weights + model.lm_head.weight.numel() + cache), 0)


def _measure(model: Any, work: Work) -> tuple[float, Tensor, Tensor]:
    """The time, and some tokens with the outputs for them."""
    tokens = tokens_of(work)
    if work.kind == "generate":
        us = wall_us(lambda: generate(model, tokens, NEW_TOKENS)) / NEW_TOKENS
        return us, tokens, outputs(model, work, tokens)
    if work.kind == "prefill":
        return wall_us(lambda: outputs(model, work, tokens)), tokens, outputs(model, work, tokens)
    if work.kind == "encode":
        us = rested_us(Replay(lambda _: outputs(model, work, tokens), 1))
        return us, tokens, outputs(model, work, tokens)
    # The step that `generate` keeps is run again, from where the sequences are one token short.
    tokens = generate(model, tokens[:, :-1], _ROOM)[:, : work.tokens]
    step = model.generate._kept["step"][1]
    lengths = torch.full((work.sequences,), work.tokens - 1, device="cuda")
    step.cache.expect_token(lengths)
    step.chooser.tokens.copy_(tokens[:, -1])
    logits = step.logits()
    us = median_us(Replay(lambda _: step.compute(), 1, 1), _ROOM // 2)
    if not step.logits().isfinite().all():
        raise WrongResult("the timed steps have outrun the cache")
    return us, tokens, logits


def _tune(ours: Maskforge, model: Any, work: Work) -> None:
    """A step needs no kernels for its prompt, which is not timed."""
    effort: Any = ours.effort
    tokens = tokens_of(work)[:, :1] if work.kind == "step" else tokens_of(work)
    call = tokens if work.model == "bert" else {"input_ids": tokens, "logits_to_keep": 1}
    mft.tune(model, call, effort=effort, progress=False)


def _started(ours: Maskforge, case: Case, tunes: bool) -> tuple[Any, float]:
    """The model, and the seconds from `sparsify` to its second token."""
    maskforge.configure(database=ours.database, on_miss="heuristic" if tunes else "fail")
    model = dense_model(case.work.model)
    torch.cuda.synchronize()
    began = time.perf_counter()
    _prune(model, case)
    if (report := mft.fuse(model)).skipped:
        raise WrongResult(str(report))
    if tunes:
        _tune(ours, model, case.work)
    if case.work.kind == "generate":
        generate(model, tokens_of(case.work), 2).cpu()
    return model, round(time.perf_counter() - began, 1)


def _error(result: Tensor, expected: Tensor) -> float:
    return float((result[:_CHECKED].double() - expected).norm() / expected.norm())


def _run_model(
    ours: Maskforge, group: Sequence[Case], compiled: dict[Work, float | None]
) -> Iterator[dict[str, Any]]:
    model, tuned_s = _started(ours, group[0], True)
    start = {}
    if group[0].work.kind == "generate":
        del model
        gc.collect()
        model, stored_s = _started(ours, group[0], False)
        start = {"tuned_s": tuned_s, "stored_s": stored_s}
    maskforge.configure(on_miss="fail")
    for case in group[1:]:
        _tune(ours, model, case.work)
    measured = [_measure(model, case.work) for case in group]
    floors = [_floor(model, case.work) for case in group]
    mft.unfuse(model)
    mft.densify(model)
    wide = copy.deepcopy(model).float()
    for case, (us, tokens, result), floor in zip(group, measured, floors, strict=True):
        expected = outputs(wide, case.work, tokens[:_CHECKED]).double()
        error, dense_error = (
            _error(each, expected)
            for each in (result, outputs(model, case.work, tokens[:_CHECKED]))
        )
        if not error <= 2 * dense_error:
            raise WrongResult(f"{case.id} is off by {error:.3g}, and dense by {dense_error:.3g}")
        peers = {"eager": eager_us(model, case.work), "compiled": compiled.get(case.work)}
        yield {
            "id": case.id,
            "us": round(us, 1),
            "floor_us": floor,
            "peers": {name: time and round(time, 1) for name, time in peers.items()},
            "error_over_dense": round(error / dense_error, 2),
            **(start if case is group[0] else {}),
        }


@torch.no_grad()
def run(ours: Maskforge, cases: Sequence[Case]) -> Iterator[dict[str, Any]]:
    compiled = compiled_peers([*dict.fromkeys(case.work for case in cases)])
    for _, group in itertools.groupby(cases, lambda case: (case.work.model, case.density)):
        yield from _run_model(ours, [*group], compiled)
        gc.collect()
        torch.cuda.empty_cache()
