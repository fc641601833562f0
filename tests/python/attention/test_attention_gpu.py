"""What attention promises only on a GPU."""

import gc
import weakref
from functools import partial

import pytest
import torch

import maskforge.torch as mft
from attention_support import (
    GPU,
    HEADS,
    MASK,
    assert_as_good,
    assert_decoded,
    flex,
    operands,
    paged,
    plain,
    pytorchs,
    with_gradients,
)
from maskforge import Error, InputError, patterns

pytestmark = GPU
attention = partial(mft.attention, enable_gqa=True)


def captured(run):
    """A graph, and what its replays write."""
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        run()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        results = run()
    return graph, results


def test_a_graph_of_decoding_follows_lengths_and_pages():
    mask = patterns.sliding_window(MASK.shape, 64, 100, sinks=4)
    q, k, v = operands("cuda", 1, sequences=3)
    cache = paged(k, v, 32)
    lengths = torch.ones(3, dtype=torch.int32, device="cuda")
    graph, o = captured(lambda: mft.paged_attention(q, *cache, lengths, mask, window=100, sinks=4))
    for _ in range(3):
        lengths.random_(2, 257)
        for held, moved in zip(cache, paged(k, v, 32), strict=True):
            held.copy_(moved)
        graph.replay()
        assert_decoded(o, q, k, v, lengths, mask, window=100, sinks=4)


def test_a_graph_of_training_follows_block_lists():
    inputs = operands("cuda")
    d_o = torch.randn_like(inputs[0])
    layout = torch.ones(2, HEADS, 4, 4, dtype=torch.bool, device="cuda")
    run = partial(attention, attn_mask=layout, is_causal=True)
    graph, results = captured(lambda: with_gradients(run, inputs, d_o))
    for _ in range(3):
        layout.bernoulli_(0.5)
        graph.replay()
        shown = layout.repeat_interleave(64, 2).repeat_interleave(64, 3).tril()
        theirs = with_gradients(partial(pytorchs, shown=shown), inputs, d_o)
        wide = [each.double() for each in inputs]
        exact = with_gradients(lambda *qkv, shown=shown: plain(*qkv, shown)[0], wide, d_o)
        for triple in zip(results, theirs, exact, strict=True):
            assert_as_good(*triple)


def test_a_graph_outlives_its_mask():
    inputs, masks = operands("cuda"), [mft.AttentionMask(MASK, live=True)]
    graph, o = captured(lambda: attention(*inputs, masks[0]))
    expected, kernel = attention(*inputs, masks[0]), weakref.ref(*masks[0]._passes.values())
    masks.clear()
    assert kernel() is not None
    graph.replay()
    assert torch.equal(o, expected)
    del graph
    gc.collect()
    assert kernel() is None


def test_a_graph_follows_the_tensors_of_a_block_mask():
    inputs, window = operands("cuda"), torch.tensor(100, device="cuda")
    mask = flex().create_block_mask(
        lambda b, h, q, k: (q >= k) & (q - k < window), None, None, 256, 256, "cuda", 64
    )
    graph, o = captured(lambda: attention(*inputs, mask))
    graph.replay()
    assert torch.equal(o, attention(*inputs, mask))
    window.data.fill_(90)
    before = o.clone()
    graph.replay()
    assert torch.equal(o, attention(*inputs, mask)) and not torch.equal(o, before)


def test_reduced_overhead_follows_a_live_mask_and_refuses_a_late_backward_pass():
    mask, inputs = mft.AttentionMask(MASK, live=True), operands("cuda")
    torch.compiler.reset()
    run = partial(attention, attn_mask=mask)
    compiled = torch.compile(lambda *qkv: run(*qkv), fullgraph=True, mode="reduce-overhead")
    for seed in range(5):
        mask.set(patterns.uniform(MASK.shape, 64, 0.6, seed=seed))
        torch.compiler.cudagraph_mark_step_begin()
        results = (with_gradients(each, inputs, inputs[0]) for each in (run, compiled))
        assert all(map(torch.equal, *results))
    torch.compiler.cudagraph_mark_step_begin()
    leaves = [each.detach().requires_grad_() for each in inputs]
    o = compiled(*leaves)
    mask.set(MASK)
    with pytest.raises(Error, match="changed"):
        torch.autograd.grad(o, leaves, inputs[0])


def test_gradients_repeat_bit_for_bit():
    inputs = operands("cuda", sequences=64)
    d_o = torch.randn_like(inputs[0])
    first, *others = (
        with_gradients(partial(attention, attn_mask=MASK), inputs, d_o) for _ in "abcd"
    )
    for other in others:
        assert all(map(torch.equal, first, other))


@pytest.mark.parametrize("in_lists", [False, True])
def test_128k_tokens_take_memory_in_proportion(in_lists):
    length, window, span = 131072, 1024, 3072
    mask = patterns.sliding_window((length, length), 128, window)
    if in_lists:
        rows = torch.arange(length // 16, dtype=torch.int32, device="cuda")
        back = rows[: window // 16 + 1]
        mask = mft.BlockLists(torch.full_like(rows, len(back)), rows[:, None] - back, 16)
    inputs = operands("cuda", length, length, 1, size=128)
    d_o = torch.randn_like(inputs[0])
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    run = partial(attention, attn_mask=mask, is_causal=True, window=window)
    results = with_gradients(run, inputs, d_o)
    assert torch.cuda.max_memory_allocated() - before < 1.5 * sum(each.nbytes for each in results)

    # The middle of a span has the same results without the tokens outside it.
    ones = torch.ones(span, span, dtype=torch.bool, device="cuda")
    shown = ones.tril() & ones.triu(1 - window)
    for start in (0, 70001, length - span):
        *part, own_d_o = (each[:, :, start : start + span].contiguous() for each in (*inputs, d_o))
        theirs = with_gradients(partial(pytorchs, shown=shown), part, own_d_o)
        wide = [each.double() for each in part]
        exact = with_gradients(lambda *qkv: plain(*qkv, shown)[0], wide, own_d_o)
        rows = slice(window if start else 0, span if start + span == length else span - window)
        for ours, *others in zip(results, theirs, exact, strict=True):
            own = ours[:, :, start : start + span]
            assert_as_good(*(each[:, :, rows] for each in (own, *others)))


@pytest.mark.parametrize(
    ("options", "message"),
    [({"dtype": torch.float32}, "f16 or bf16"), ({"size": 72}, "multiples of 16")],
)
def test_limits_are_named(options, message):
    with pytest.raises(InputError, match=message):
        attention(*operands("cuda", **options), MASK)
