"""Attention is right, or refuses, where its lengths, masks and operands do not fit."""

import copy
import math
import pickle
from functools import partial

import pytest
import torch
from torch.autograd import forward_ad

import maskforge
import maskforge.torch as mft
from attention_support import DEVICES, MASK, flex, operands, paged, plain, shown_by, with_gradients
from maskforge import InputError, Mask, patterns

attention = partial(mft.attention, enable_gqa=True)
on_each_device = pytest.mark.parametrize("device", DEVICES)


def assert_refused(device, run, message):
    """A GPU cannot refuse what only it knows, and gives NaN."""
    if device == "cpu":
        with pytest.raises(InputError, match=message):
            run()
    else:
        assert run().isnan().all()


def packed(*tensors):
    return [each[0].transpose(0, 1) for each in tensors]


def all_blocks(rows, cols, device):
    return mft.BlockLists.from_layout(torch.ones(rows, cols, dtype=torch.bool, device=device), 64)


@on_each_device
def test_decoding_past_the_mask_the_lists_or_the_table(device):
    q, k, v = operands(device, 1, 512, 1)
    *pages, table = paged(k, v, 32)
    lengths = torch.tensor([257], device=device)
    for mask, pitch in ((MASK, 16), (all_blocks(1, 4, device), 16), (None, 8)):
        run = partial(mft.paged_attention, q, *pages, table[:, :pitch], attn_mask=mask)
        assert run(lengths - 1).isfinite().all()
        assert_refused(device, partial(run, lengths), "has 257 keys")
        with pytest.raises(InputError, match="has 257 keys"):
            run(lengths.cpu())
    with pytest.raises(InputError, match="keys"):
        run(torch.tensor([2**32 + 5]))


@on_each_device
def test_a_page_past_the_last_is_a_fault_and_a_negative_one_is_hidden(device):
    q, k, v = operands(device, 1, 64, 1)
    *pages, table = paged(k, v, 32)
    run = partial(mft.paged_attention, q, *pages, table, torch.tensor([64]))
    table[0, 0] = -1
    wanted = plain(q, k, v, (torch.arange(64) >= 32)[None])[0]
    torch.testing.assert_close(run().double(), wanted, rtol=0, atol=0.02)
    table[0, 0] = 2
    assert_refused(device, run, "page 2")


@on_each_device
def test_packed_sequences_past_the_mask_the_lists_or_the_tokens(device):
    inputs = packed(*operands(device, 300, 300, 1))
    for end, options in (
        (300, {"attn_mask": MASK}),
        (300, {"attn_mask": all_blocks(3, 5, device)}),
        (300, {"attn_mask": all_blocks(5, 3, device)}),
        (300, {"max_length": 299}),
        (301, {}),
    ):
        offsets = torch.tensor([0, end], device=device)
        run = partial(attention, query_offsets=offsets, **options)
        assert_refused(
            device,
            lambda run=run: torch.cat(with_gradients(run, inputs, inputs[0]), 1),
            "sequence 0",
        )


@on_each_device
def test_padded_sequences_past_their_padding_or_their_lists(device):
    run = partial(attention, *operands(device, sequences=1))
    for length in (-1, 257):
        lengths = torch.tensor([length], device=device)
        assert_refused(device, partial(run, MASK, key_lengths=lengths), f"has {length} keys")
    lists = all_blocks(4, 4, device)
    assert_refused(device, partial(run, lists._replace(counts=lists.counts + 1)), "room for 4")
    lengths = torch.tensor([9], device=device)
    assert_refused(device, partial(run, MASK, align="last", query_lengths=lengths), "first row")
    additive = torch.full((4, 4), -10000, device=device).fill_diagonal_(0)
    assert_refused(device, partial(run, additive), "additive")
    with pytest.raises(InputError, match="additive"):
        mft.AttentionMask(additive, 64)
    with pytest.raises(InputError, match="192 keys"):
        run(all_blocks(4, 3, device))


@on_each_device
@pytest.mark.parametrize("offsets", [[5, 70, 90], [100, 100], [0]])
def test_packed_tokens_in_no_sequence_give_zeros(device, offsets, monkeypatch):
    new_empty = torch.Tensor.new_empty
    monkeypatch.setattr(torch.Tensor, "new_empty", lambda *a, **k: new_empty(*a, **k).fill_(7))
    inputs = packed(*operands(device, 100, 100, 1))
    run = partial(attention, query_offsets=torch.tensor(offsets, device=device))
    is_spare = (torch.arange(100) < offsets[0]) | (torch.arange(100) >= offsets[-1])
    for each in with_gradients(run, inputs, inputs[0]):
        assert torch.equal(~each.flatten(1).any(1).cpu(), is_spare)
    assert (run(*inputs, return_lse=True)[1][:, is_spare] == -math.inf).all()


@on_each_device
@pytest.mark.parametrize("junk", [math.nan, math.inf])
def test_keys_that_no_query_sees_may_hold_anything(device, junk):
    q, k, v = operands(device, 40)
    key = torch.arange(256, device=device)[:, None]

    def spoilt(is_hidden):
        return [each.masked_fill(is_hidden, junk) for each in (k, v)]

    edges = {"is_causal": True, "window": 50, "sinks": 3}
    for options, is_hidden in (
        ({"is_causal": True}, key >= 40),
        ({**edges, "align": "last"}, (key >= 3) & (key <= 216 - 50)),
    ):
        run = partial(attention, **options)
        results = (with_gradients(run, (q, *each), q) for each in ((k, v), spoilt(is_hidden)))
        assert all(map(torch.equal, *results))
    decode = partial(mft.paged_attention, key_lengths=torch.tensor([200, 200]), **edges)
    is_hidden = (key >= 3) & (key < 149) | (key >= 200)
    results = (decode(q[:, :, :2], *paged(*each, 16)) for each in ((k, v), spoilt(is_hidden)))
    assert torch.equal(*results)


def test_on_the_cpu_a_nan_reaches_only_the_queries_that_see_it():
    q, k, v = operands("cpu", 100, 100, dtype=torch.float32, size=20)
    run = partial(attention, is_causal=True, window=10)
    wanted = run(q, k, v)
    v[:, :, 45, 18] = wanted[:, :, 45:55, 18] = math.nan
    torch.testing.assert_close(run(q, k, v), wanted, rtol=0, atol=0, equal_nan=True)


@on_each_device
def test_a_million_tokens(device):
    length, size = 2**20, 4 if device == "cpu" else 64
    q = torch.randn(1, 1, length, size, device=device).bfloat16()
    assert patterns.causal((length, length), 4096).blocks == 256 * 257 // 2
    shown = torch.ones(99, 99, dtype=torch.bool).tril().triu(-7)
    wanted = plain(*3 * [q[:, :, -99:]], shown)[0][:, :, 8:]
    for mask in (None, patterns.sliding_window((length, length), 64, 8)):
        o = mft.attention(q, q, q, mask, is_causal=True, window=8)
        torch.testing.assert_close(o[:, :, -91:].double(), wanted, rtol=0.01, atol=0.02)


def test_a_mask_of_tokens_is_exact_or_refused():
    q, k, v = operands("cpu", 64, 64, dtype=torch.float32, size=8)
    run = partial(attention, q, k, v)
    causal = torch.ones(64, 64, dtype=torch.bool).tril()
    documents = (torch.arange(64) >= 23)[:, None] == (torch.arange(64) >= 23)
    longer = torch.ones(128, 128, dtype=torch.bool).tril()
    for mask in (
        causal.int(),
        mft.AttentionMask(causal, 16),
        mft.AttentionMask(longer, 16),
        mft.BlockLists.from_layout(causal, 16),
        Mask(causal, 16),
        pickle.loads(pickle.dumps(Mask(documents, 16))),
        copy.deepcopy(mft.AttentionMask(Mask(documents, 16))),
    ):
        with pytest.raises(InputError, match="create_block_mask"):
            run(mask)
    band = causal.triu(-20) | (causal & (torch.arange(64) < 2))
    advised = flex().create_block_mask(lambda b, h, i, j: band[i, j], None, None, 64, 64, "cpu", 16)
    rounded = Mask.from_grid(Mask(documents, 16).to_grid(), 16)
    whole = shown_by(rounded, 64, 64)[0]
    for o, shown in (
        (run(advised), band),
        (run(band), band),
        (run(Mask(band, 16), is_causal=True, window=21, sinks=2), band),
        (run(Mask(causal, 16), is_causal=True, window=21, sinks=2), band),
        (run(rounded), whole),
        (run(Mask(whole, 16)), whole),
    ):
        torch.testing.assert_close(o, plain(q, k, v, shown)[0].float())


def test_a_block_mask_for_other_lengths_is_refused():
    mask = flex().create_block_mask(lambda b, h, i, j: i >= j, None, None, 256, 256, "cpu", 64)
    with pytest.raises(InputError, match="made for 256 queries and 256 keys"):
        attention(*operands("cpu", 1, 200), mask)


def test_a_prompt_is_not_decoded():
    pages, table = torch.zeros(2, 16, 1, 16), torch.tensor([[0, 1]], dtype=torch.int32)
    with pytest.raises(InputError, match="not 17; use attention for a prompt"):
        mft.paged_attention(torch.zeros(1, 1, 17, 16), pages, pages, table, table.new_tensor([20]))


def test_tangents_are_refused():
    q, k, v = operands("cpu")
    with forward_ad.dual_level():
        assert torch.equal(attention(q, k, v, MASK), attention(q, k, v, MASK))
        with pytest.raises(maskforge.Error, match="forward-mode"):
            attention(q, k, forward_ad.make_dual(v, v), MASK)
        with pytest.raises(maskforge.Error, match="forward-mode"):
            dual = forward_ad.make_dual(q[:, :, :1], q[:, :, :1])
            mft.paged_attention(dual, *paged(k, v, 16), torch.tensor([9, 9]))
    with pytest.raises(maskforge.Error, match="forward-mode"):
        torch.func.jvp(lambda q: attention(q, k, v, MASK), (q,), (q,))


def test_a_backward_pass_through_decoding_is_refused():
    q, k, v = operands("cpu", 1)
    cache, lengths = paged(k, v, 16), torch.tensor([9, 9])
    wanted = mft.paged_attention(q, *cache, lengths)
    torch.compiler.reset()
    for run in (
        mft.paged_attention,
        torch.compile(mft.paged_attention, fullgraph=True, backend="aot_eager"),
    ):
        o = run(q.requires_grad_(), *cache, lengths)
        assert torch.equal(o, wanted)
        with pytest.raises(maskforge.Error, match="no gradients"):
            (o + q).sum().backward()


def test_negated_views_and_integers():
    inputs = operands("cpu")
    run = partial(attention, attn_mask=MASK)
    views = [torch._neg_view(-each) for each in inputs]
    results = with_gradients(run, views, views[0]), with_gradients(run, inputs, inputs[0])
    assert all(map(torch.equal, *results))
    with torch.autocast("cpu", torch.bfloat16), pytest.raises(InputError, match="int64"):
        run(*(each.long() for each in inputs))
