"""The kinds of mask that attention takes."""

import copy
import types
import weakref
from functools import partial

import numpy as np
import pytest
import torch

import maskforge
import maskforge.torch as mft
from attention_support import (
    DEVICES,
    HEADS,
    MASK,
    assert_as_good_as_pytorch,
    assert_decoded,
    flex,
    operands,
    paged,
    shown_by,
)
from maskforge import InputError, Mask, patterns
from maskforge.torch._attention_mask import _typical


def check(mask, shown, device="cpu", **options):
    run = partial(mft.attention, attn_mask=mask, enable_gqa=True, **options)
    assert_as_good_as_pytorch(run, operands(device, *shown.shape[-2:]), shown)


def causal(sequence, head, query, key):
    return query >= key


MASK_MODS = {
    "causal": causal,
    "window": lambda b, h, q, k: (q >= k) & (q - k <= 70),
    "sinks": lambda b, h, q, k: (q >= k) & ((q - k < 40) | (k < 3)),
    "both sides": lambda b, h, q, k: (q - k).abs() < 50,
    "causal documents": lambda b, h, q, k: (q >= k) & (q // 64 == k // 64),
    "all": lambda b, h, q, k: b.new_ones((), dtype=torch.bool),
}


@pytest.mark.parametrize("name", MASK_MODS)
def test_block_masks(name):
    sizes = None, None, 200, 230, "cpu"
    block_mask = flex().create_block_mask(MASK_MODS[name], *sizes, BLOCK_SIZE=(64, 32))
    for mask in (block_mask, mft.AttentionMask(block_mask)):
        check(mask, flex().create_mask(MASK_MODS[name], *sizes))


@pytest.mark.parametrize("device", DEVICES)
def test_a_block_mask_for_each_sequence_and_head(device):
    grid = torch.rand(2, HEADS, 4, 4, device=device) < 0.5
    lists = mft.BlockLists.from_layout(grid, 64)
    block_mask = flex().BlockMask.from_kv_blocks(*lists[:2], BLOCK_SIZE=64, mask_mod=causal)
    check(block_mask, grid.repeat_interleave(64, 2).repeat_interleave(64, 3).tril(), device)


def test_a_block_mask_in_compiled_code():
    block_mask = flex().create_block_mask(causal, None, None, 256, 256, "cpu", BLOCK_SIZE=64)
    run = partial(mft.attention, *operands("cpu"), enable_gqa=True)
    for mask, fullgraph in ((block_mask, False), (mft.AttentionMask(block_mask), True)):
        torch.compiler.reset()
        compiled = torch.compile(lambda mask: run(mask), fullgraph=fullgraph, backend="eager")
        assert torch.equal(compiled(mask), run(mask))


def test_decoding_with_a_block_mask():
    def window(queries):
        return flex().create_block_mask(
            MASK_MODS["sinks"], None, None, queries, 256, "cpu", BLOCK_SIZE=64
        )

    q, k, v = operands("cpu", 2)
    lengths = torch.tensor([129, 256])
    decode = partial(mft.paged_attention, q, *paged(k, v, 16), lengths)
    full = patterns.uniform(MASK.shape, 64, 1)
    assert_decoded(decode(window(256)), q, k, v, lengths, full, window=40, sinks=3)
    with pytest.raises(InputError, match="a row for each key"):
        decode(window(2))


def prefix(sequence, head, query, key):
    return (query >= key) | (key < 40)


def documents(sequence, head, query, key):
    return query // 50 == key // 50


def by_head(sequence, head, query, key):
    return (query >= key) & (query - key < 20 + 10 * head)


def strictly_earlier(sequence, head, query, key):
    return query > key


def one_hole(sequence, head, query, key):
    return (query >= key) & ((query != 150) | (key != 77))


@pytest.mark.parametrize("mask_mod", [prefix, documents, by_head, strictly_earlier, one_hole])
def test_other_mask_mods_do_not_pass_for_edges(mask_mod):
    sizes = None, HEADS, 256, 256, "cpu"
    block_mask = flex().create_block_mask(mask_mod, *sizes, BLOCK_SIZE=64)
    with pytest.raises(InputError, match="pass the BlockMask itself"):
        mft.AttentionMask(block_mask, live=True)
    if mask_mod is one_hole:
        check(mft.AttentionMask(block_mask), flex().create_mask(mask_mod, *sizes))


def test_a_full_block_beyond_the_edge_is_no_edge():
    partial_blocks = mft.BlockLists.from_layout(torch.eye(4).int()[None, None], 64)
    full_blocks = mft.BlockLists.from_layout(torch.ones(1, 1, 4, 4).int().triu(3), 64)
    block_mask = flex().BlockMask.from_kv_blocks(*partial_blocks[:2], *full_blocks[:2], 64, causal)
    with pytest.raises(InputError, match="pass the BlockMask itself"):
        mft.AttentionMask(block_mask, live=True)


def test_a_block_mask_follows_its_tensors():
    window = torch.tensor(64)
    lists = mft.BlockLists.from_layout(torch.from_numpy(MASK.to_grid())[None, None], 64)
    block_mask = flex().BlockMask.from_kv_blocks(
        *lists[:2], BLOCK_SIZE=64, mask_mod=lambda b, h, q, k: (q >= k) & (q - k < window)
    )
    check(block_mask, shown_by(MASK, causal=True, window=64))
    window += 30
    check(block_mask, shown_by(MASK, causal=True, window=94))
    block_mask.kv_num_blocks[..., 2] = 0
    shown = shown_by(MASK, causal=True, window=94)
    shown[:, 128:192] = False
    check(block_mask, shown)


def test_a_block_mask_follows_its_numbers():
    window, settings = 64, types.SimpleNamespace(more=0)
    lists = mft.BlockLists.from_layout(torch.from_numpy(MASK.to_grid())[None, None], 64)
    near = flex().and_masks(causal, lambda b, h, q, k: q - k < window + settings.more)
    block_mask = flex().BlockMask.from_kv_blocks(*lists[:2], BLOCK_SIZE=64, mask_mod=near)
    check(block_mask, shown_by(MASK, causal=True, window=64))
    window = 94
    check(block_mask, shown_by(MASK, causal=True, window=94))
    settings.more = -30
    check(block_mask, shown_by(MASK, causal=True, window=64))
    with pytest.raises(InputError, match="0 sinks already"):
        check(mft.AttentionMask(block_mask), shown_by(MASK), sinks=3)


@pytest.mark.parametrize("device", DEVICES)
def test_lists_of_like_length_share_their_kernels(device):
    counts = []
    for rows in (5, 7, 8):
        grid = torch.rand(HEADS, rows, rows, device=device) < 0.5
        shown = grid.repeat_interleave(32, 1).repeat_interleave(32, 2)[:, :-3, :-9]
        check(mft.BlockLists.from_layout(grid, 32), shown, device)
        counts.append(_typical.cache_info().currsize)
    assert len(set(counts)) == 1


def test_a_backward_pass_under_another_mask_is_refused():
    mask = mft.AttentionMask(MASK, live=True)
    o = mft.attention(*(each.requires_grad_() for each in operands("cpu")), mask, enable_gqa=True)
    mask.set(patterns.causal(MASK.shape, 64))
    with pytest.raises(maskforge.Error, match="between"):
        o.sum().backward()


@pytest.mark.parametrize("make", [copy.copy, mft.AttentionMask])
def test_a_mask_that_is_dropped_is_freed(make):
    mask = make(MASK)
    mft.attention(*operands("cpu"), mask, enable_gqa=True)
    held = weakref.ref(mask)
    del mask
    assert held() is None


@pytest.mark.parametrize("device", DEVICES)
def test_layouts(device):
    layout = (torch.rand(HEADS, 4, 4) < 0.5).long()
    shown = shown_by([Mask.from_grid(each, 64) for each in layout], causal=True)
    check(layout, shown, device, is_causal=True)
    if device == "cpu":
        prepared = copy.deepcopy(mft.AttentionMask(layout, 64))
        check(prepared, shown[:, :200, :150], is_causal=True)


def test_no_mask_is_all_blocks():
    shown = shown_by(patterns.uniform(MASK.shape, 64, 1), 30, 200, causal=True, shift=170)
    check(None, shown, is_causal=True, align="last")


def test_a_live_mask_keeps_its_form():
    with pytest.raises(InputError, match="live=True"):
        mft.AttentionMask(MASK).set(MASK)
    mask = mft.AttentionMask(MASK, live=True)
    with pytest.raises(InputError, match="in blocks of"):
        mask.set(patterns.causal(MASK.shape, 32))
    check(mask, shown_by(MASK))


def test_attention_patterns():
    shape = (96, 96)
    assert patterns.causal(shape, 16).blocks == 21
    assert patterns.sliding_window(shape, 16, 17, sinks=1).blocks == 15
    assert patterns.strided(shape, 1, 48).to_grid()[95].nonzero()[0].tolist() == [*range(47, 96)]
    assert patterns.longformer(shape, 16, 2, globals=16).blocks == 24
    assert patterns.bigbird(shape, 16, 2, 16, 1).blocks == 29


@pytest.mark.parametrize(("made_for", "queries"), [(128, 1), (100, 1), (256, 160)])
def test_a_block_mask_for_fewer_cached_keys_is_refused_within_one_block(made_for, queries):
    mask = flex().create_block_mask(
        lambda b, h, q, k: q >= k, None, None, made_for, made_for, "cpu"
    )
    k = torch.randn(1, 1, made_for, 16)
    with pytest.raises(InputError, match=f"made for {made_for} queries"):
        mft.attention(k[:, :, -queries:], k, k, mask)


def test_a_mask_of_tokens_from_a_file_is_not_rounded(tmp_path):
    q, tokens = torch.randn(1, 1, 64, 16), np.tril(np.ones((64, 64), bool))
    np.save(tmp_path / "tokens.npy", tokens)
    mask = Mask.load(tmp_path / "tokens.npy", 16)
    with pytest.raises(InputError, match="hides single tokens"):
        mft.attention(q, q, q, mask)
    wanted = torch.nn.functional.scaled_dot_product_attention(q, q, q, torch.tensor(tokens))
    torch.testing.assert_close(mft.attention(q, q, q, mask, is_causal=True), wanted)


def test_a_functional_call_does_not_ignore_the_blocks_of_a_live_mask():
    class Model(torch.nn.Module):
        def __init__(self, seed):
            super().__init__()
            self.mask = mft.AttentionMask(patterns.uniform((64, 64), 16, 0.5, seed=seed), live=True)

        def forward(self, q):
            return mft.attention(q, q, q, self.mask)

    model, q = Model(0), torch.randn(1, 1, 64, 16)
    assert torch.equal(torch.func.functional_call(model, Model(0).state_dict(), q), model(q))
    with pytest.raises(InputError, match="only from set or load_state_dict"):
        torch.func.functional_call(model, Model(1).state_dict(), q)
