"""`select_blocks`, against a choice made block by block."""

import gc
import itertools
import math
import random
import sys
import tracemalloc

import numpy as np
import pytest
import torch

import maskforge
import maskforge.torch as mft
from attention_support import DEVICES, GPU, assert_as_good_as_pytorch, operands
from maskforge import InputError
from maskforge.torch import _attention_mask
from maskforge.torch._block_lists import grid_of
from maskforge.torch._selector import _forms, _launch, _rule


def random_call(seed, device):
    """Its means are exact and often equal, if its blocks are whole."""
    draw, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    block, queries, keys = draw.choice([(16, 16), (48, 32)]), draw.randint(1, 130), 200
    q, k = (
        torch.randint(-1, 2, (2, tokens, heads, 32), generator=generator).transpose(1, 2) * 4.0
        for heads, tokens in ((2, queries), (1, keys))
    )
    options = {
        "local": draw.randint(0, 2),
        "first": draw.randint(0, 1),
        "is_causal": seed % 2 == 1,
        "align": draw.choice(["first", "last"]),
        "window": draw.choice([None, None, 70]),
        "text_start": draw.choice([None, None, 120]),
        **[{"count": 4}, {"share": 0.61}, {"count": 5, "share": 0.83}][seed % 3],
    }
    if seed % 4 > 1:
        for name, x in (("query", q), ("key", k)):
            start = draw.randint(0, x.shape[2] // 2)
            length = draw.randint(0, x.shape[2] - start)
            x[1, :, :start] = x[1, :, start + length :] = math.nan
            options[f"{name}_starts"] = torch.tensor([0, start])
            options[f"{name}_lengths"] = torch.tensor([x.shape[2], length])
    if seed % 5 == 0:
        k[0] = 1
    return q.to(device, torch.bfloat16), k.to(device, torch.bfloat16), block, options


def expected_lists(q, k, block, options):
    """For each row, its blocks; or None where rounding may decide."""
    for sequence, head in itertools.product(range(2), range(2)):
        own = []
        for name, x in (("query", q[sequence, head]), ("key", k[sequence, 0])):
            start = int(options.get(f"{name}_starts", [0, 0])[sequence])
            length = int(options.get(f"{name}_lengths", [len(x)] * 2)[sequence])
            own.append(x[start : start + length].double().cpu())
        shift = len(own[1]) - len(own[0]) if options["align"] == "last" else 0
        for row, top in enumerate(range(0, q.shape[2], block[0])):
            queries, scores, forced = own[0][top : top + block[0]], {}, set()
            at = torch.arange(len(queries)) + top + shift
            for col, left in enumerate(range(0, len(own[1]) if len(at) else 0, block[1])):
                keys = own[1][left : left + block[1]]
                back = at[:, None] - torch.arange(left, left + len(keys))
                seen = (back >= 0) | (not options["is_causal"])
                if (seen & (back.abs() < (options["window"] or math.inf))).any():
                    scores[col] = float(queries.mean(0) @ keys.mean(0)) / math.sqrt(32)
                    is_text = max(at[-1], left + len(keys) - 1) >= (options["text_start"] or 1e9)
                    is_local = (at // block[1] - col).abs().min() < options["local"]
                    if is_text or is_local or col < options["first"]:
                        forced.add(col)
            weights = {col: math.exp(score) for col, score in scores.items()}
            needed, kept = options.get("share", 2) * sum(weights.values()), set(forced)
            others = sorted(scores.keys() - forced, key=lambda col: (-scores[col], col))
            for col in others:
                if len(kept) < options.get("count", 99) and sum(map(weights.get, kept)) < needed:
                    kept.add(col)
            is_close = any(
                abs(scores[a] - scores[b]) < 1e-6 and (a in kept) != (b in kept)
                for a, b in itertools.pairwise(others)
            )
            is_exact = block == (16, 16) and len(queries) == 16 and len(own[1]) % 16 in (0, 8)
            yield (sequence, head, row), None if is_close and not is_exact else sorted(kept)


def check_selection(seed, device):
    q, k, block, options = random_call(seed, device)
    counts, indices = (each.cpu() for each in mft.select_blocks(q, k, block, **options)[:2])
    rows = [each for each in expected_lists(q, k, block, options) if each[1] is not None]
    assert rows
    for row, kept in rows:
        assert indices[row].tolist() == kept + [-1] * (indices.shape[3] - len(kept)), (seed, row)
        assert counts[row] == len(kept)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("seeds", [range(start, 36, 4) for start in range(4)])
def test_it_keeps_the_forced_blocks_and_then_the_best(device, seeds):
    for seed in seeds:
        check_selection(seed, device)


def test_the_kernels_of_the_cpu_keep_the_same(monkeypatch):
    monkeypatch.setattr(_launch, "suits_gpu", lambda *_: True)
    monkeypatch.setattr(_rule, "select", None)
    for seed in range(36):
        check_selection(seed, "cpu")


@pytest.mark.parametrize("device", DEVICES)
def test_tuning_covers_a_selection(device, monkeypatch, tmp_path):
    class Selects(torch.nn.Module):
        def forward(self, q, k):
            return mft.select_blocks(q, k, 96, count=3, local=0)

    monkeypatch.setattr(_launch, "suits_gpu", lambda *_: True)
    q, k, _ = operands(device, 3000, 3000)
    maskforge.configure(database=tmp_path / "kernels.db", on_miss="fail")
    with pytest.raises(maskforge.MissError):
        Selects()(q, k)
    mft.tune(Selects(), (q, k), effort="quick", progress=False)
    monkeypatch.setattr(_forms, "Layer", None)
    for length in (3000, 2000):
        assert (Selects()(q[:, :, :length], k[:, :, :length]).counts == 3).all()


def test_wrapped_tensors_and_small_integers_select_the_same(monkeypatch):
    monkeypatch.setattr(_launch, "suits_gpu", lambda *_: True)
    q, k, _ = operands("cpu")

    def select(keys):
        return mft.select_blocks(q, keys, 16, count=1, local=np.uint8(200)).counts

    assert (select(k) == 16).all()
    assert (torch.vmap(select)(k[None]) == 16).all()


@pytest.mark.parametrize("device", DEVICES)
def test_attention_over_a_selection(device):
    q, k, v = operands(device)
    lists = mft.select_blocks(q, k, 64, density=0.5, is_causal=True)
    assert lists.counts[0, 0].tolist() == [1, 2, 2, 2]
    shown = grid_of(lists.counts, lists.indices, 4).repeat_interleave(64, 2)
    assert_as_good_as_pytorch(
        lambda *qkv: mft.attention(*qkv, lists, is_causal=True, enable_gqa=True),
        (q, k, v),
        shown.repeat_interleave(64, 3).tril(),
    )


@pytest.mark.parametrize("device", DEVICES)
def test_a_nan_is_not_hidden(device):
    q, k, _ = operands(device)
    k[:, :, 130] = math.nan
    assert (mft.select_blocks(q, k, 64, count=1, local=0).indices == 2).all()


@pytest.mark.parametrize("device", DEVICES)
def test_a_thousand_selections_compile_nothing_and_keep_nothing(device, monkeypatch):
    seen = set()

    def call():
        q, k, v = torch.randn(3, 1, 1, 128, 64, device=device).bfloat16()
        lists = mft.select_blocks(q, k, 16, share=0.4)
        mft.attention(q, k, v, lists)
        return lists

    def compile_(*_, **__):
        raise AssertionError("a kernel was requested")

    def in_use():
        gc.collect()
        return torch.cuda.memory_allocated() if device == "cuda" else 0

    call()
    monkeypatch.setattr(_attention_mask, "attention_pass", compile_)
    monkeypatch.setattr(_forms, "Layer", compile_)
    before = in_use()
    for _ in range(1100):  # Python 3.10 allocates caches at the 1024th call
        seen.add(hash(tuple(call().indices.flatten().tolist())))
    tracemalloc.start()
    try:
        for _ in range(100):
            call()
        sys._clear_type_cache()  # it keeps the last names that were looked up
        gc.collect()
        assert tracemalloc.get_traced_memory()[0] < 8192
    finally:
        tracemalloc.stop()
    assert in_use() == before  # which itself allocates on the host
    assert len(seen) > 1040


@GPU
def test_long_rows_on_the_gpu_in_a_graph():
    """With one query and small integers, scores are exact."""
    for cols in (512, 1500):
        q = torch.randint(-3, 4, (1, 3, 1, 64), device="cuda").bfloat16()
        k = torch.zeros(1, 3, 16 * cols, 64, device="cuda", dtype=torch.bfloat16)
        mft.select_blocks(q, k, 16, count=64)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            lists = mft.select_blocks(q, k, 16, count=64)
        k.random_(-3, 4)
        graph.replay()
        expected = mft.select_blocks(q.cpu(), k.cpu(), 16, count=64)
        assert torch.equal(lists.indices.cpu(), expected.indices)


def test_it_compiles_whole():
    q, k, _ = operands("cpu")
    selector = mft.BlockSelector(32, share=0.5)
    compiled = torch.compile(
        selector.__call__, fullgraph=torch.__version__ >= "2.11", backend="aot_eager"
    )
    assert torch.equal(compiled(q, k).indices, selector(q, k).indices)


def test_refusals():
    q, k, _ = operands("cpu")
    for arguments, options, words in (
        ((q, k, 64), {}, "count, density or share"),
        ((q, k, 24), {"count": 1}, "multiples of 16"),
        ((q, k, 64), {"count": 0}, "count is 0"),
        ((q, k, 64), {"share": 90}, "share is 90"),
        ((q, k, 64), {"count": 1, "density": 0.5}, "either count or density"),
        ((q[0], k[0], 64), {"count": 1}, "sequences, heads, tokens"),
        ((q, k, 64), {"count": 1, "key_lengths": torch.tensor([1])}, "tensor of 2 integers"),
    ):
        with pytest.raises(InputError, match=words):
            mft.select_blocks(*arguments, **options)
