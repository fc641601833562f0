"""Attention through maskforge.torch, on the CPU and on a GPU."""

import math
import random
from functools import partial

import pytest
import torch

import maskforge
import maskforge.torch as mft
from attention_support import (
    DEVICES,
    HEADS,
    KEY_HEADS,
    MASK,
    assert_as_good_as_pytorch,
    assert_decoded,
    operands,
    paged,
    plain,
    shown_by,
    with_gradients,
)
from maskforge import InputError, Mask, patterns

attention = partial(mft.attention, enable_gqa=True)
on_each_device = pytest.mark.parametrize("device", DEVICES)


@on_each_device
@pytest.mark.parametrize("seed", range(4))
def test_random_masks_and_lengths_within_twice_the_error_of_pytorch(device, seed):
    draw = random.Random(seed)
    dtype = (torch.bfloat16, torch.float16, torch.float32 if device == "cpu" else torch.bfloat16)
    dtype, size = dtype[seed % 3], (64, 128)[seed // 2]
    block = ((128, 128), (64, 64), (16, 32), (128, 48))[seed]
    count = (1, HEADS, KEY_HEADS, 1)[seed]
    edges = ({"causal": True}, {}, {"window": 90, "sinks": 5}, {"causal": True, "window": 200})[
        seed
    ]
    options = {"is_causal" if key == "causal" else key: value for key, value in edges.items()}
    align = ("first", "last")[seed // 2]

    def random_masks():
        density = draw.choice([0.3, 0.6, 0.9])
        return [
            patterns.uniform((400, 450), block, density, draw.randrange(99)) for _ in range(count)
        ]

    mask = mft.AttentionMask(random_masks(), live=True)
    for _ in range(4):
        masks = random_masks()
        mask.set(masks)
        queries, keys = draw.randint(200, 400), draw.randint(200, 450)
        lengths = [
            (queries, keys),
            *((draw.randint(0, queries), draw.randint(0, keys)) for _ in "ab"),
        ]
        shown = torch.zeros(3, HEADS, queries, keys, dtype=torch.bool)
        for own, (rows, cols) in zip(shown, lengths, strict=True):
            shift = cols - rows if align == "last" else 0
            own[:, :rows, :cols] = shown_by(masks, rows, cols, shift=shift, **edges)
        given = dict(zip(("query_lengths", "key_lengths"), torch.tensor(lengths).T, strict=True))
        run = partial(attention, attn_mask=mask, align=align, **options, **given)
        assert_as_good_as_pytorch(run, operands(device, queries, keys, 3, dtype, size), shown)
    assert {kernel.product for kernel in mask.kernels} == {"forward", "backward"}


@on_each_device
def test_packed_sequences(device):
    starts, lengths = (0, 200, 200, 237), (200, 0, 37, 256)
    total = sum(lengths) + 7  # the last tokens are in no sequence
    shown = torch.zeros(HEADS, total, total, dtype=torch.bool)
    for start, n in zip(starts, lengths, strict=True):
        shown[:, start : start + n, start : start + n] = shown_by(MASK, n, n)
    offsets = torch.tensor([*starts, sum(lengths)])

    def run(*inputs):
        packed = (each[0].transpose(0, 1) for each in inputs)
        o, lse = attention(*packed, MASK, query_offsets=offsets, return_lse=True)
        torch.testing.assert_close(lse.double(), plain(*inputs, shown)[1][0], rtol=0, atol=1e-4)
        return o.transpose(0, 1)[None]

    assert_as_good_as_pytorch(run, operands(device, total, total, 1), shown)


def test_packed_queries_and_keys_have_their_own_longest():
    q, k, v = operands("cpu", 20, 200, 1)
    offsets = {"query_offsets": torch.tensor([0, 20]), "key_offsets": torch.tensor([0, 200])}
    run = partial(attention, *(each[0].transpose(0, 1) for each in (q, k, v)), MASK, **offsets)
    assert torch.equal(run(max_length=(20, 200)), attention(q, k, v, MASK)[0].transpose(0, 1))
    with pytest.raises(InputError, match=r"\(queries, keys\)"):
        run(max_length=20)
    short = mft.BlockLists.from_layout(torch.ones(5, 7, dtype=torch.bool), 32)
    with pytest.raises(InputError, match="up to 160"):
        attention(
            *3 * [k[0].transpose(0, 1)], short, query_offsets=offsets["key_offsets"], max_length=200
        )


@on_each_device
def test_operands_that_repeat_a_head_or_a_token(device):
    q, k, v = operands(device)
    repeated = q[:, :, :1].expand_as(q), k[:, :1].expand_as(k), v[:, :1].expand_as(v)
    run, d_o = partial(attention, attn_mask=MASK), q[:, :1].expand_as(q)
    expected = with_gradients(run, [each.contiguous() for each in repeated], d_o.contiguous())
    assert all(map(torch.equal, with_gradients(run, repeated, d_o), expected))


@on_each_device
def test_strided_misaligned_and_broadcast_operands(device):
    def run(q, k, v):
        fused = torch.cat([q, k], 1).transpose(1, 2).contiguous().transpose(1, 2)
        odd = torch.cat([v[..., :1], v], -1)[..., 1:]
        o = attention(fused[:, :HEADS], fused[:, HEADS:], odd, MASK)
        assert o.transpose(1, 2).is_contiguous()
        return o.mT.contiguous().mT

    q, k, v = operands(device)
    assert_as_good_as_pytorch(run, (q, k, v), shown_by(MASK))
    expected = attention(q, k[:1].repeat(2, 1, 1, 1), v[:1].repeat(2, 1, 1, 1), MASK)
    assert torch.equal(attention(q, k[:1], v[:1], MASK), expected)
    assert torch.equal(attention(q[0], k[0], v[0], MASK), expected[0])
    assert torch.equal(attention(q[None], k[None, :1], v[None, :1], MASK), expected[None])
    ones = with_gradients(partial(attention, attn_mask=MASK), (q, k, v), torch.ones_like(q))
    attention(q.requires_grad_(), k, v, MASK).sum().backward()
    assert torch.equal(q.grad, ones[1])


@on_each_device
@pytest.mark.parametrize("scale", [0.3, -0.125])
def test_scale(device, scale):
    run = partial(attention, attn_mask=MASK, scale=scale)
    assert_as_good_as_pytorch(run, operands(device), shown_by(MASK), scale)


@on_each_device
def test_a_few_keys_that_outweigh_the_rest_and_each_the_one_before(device):
    q, k, v = operands(device)
    q[..., 0], k[..., 0] = 4, 0
    k[..., ::64, 0] = 16 + 3.5 * torch.arange(4, device=device)
    shown = torch.ones(MASK.shape, dtype=torch.bool, device=device)
    assert_as_good_as_pytorch(attention, (q, k, v), shown)


@on_each_device
def test_queries_without_keys_give_zeros(device):
    q, k, v = (each.requires_grad_() for each in operands(device))
    o, lse = attention(q, k, v, MASK, key_lengths=torch.tensor([0, 256]), return_lse=True)
    gradients = torch.autograd.grad((o, lse), (q, k, v), (torch.ones_like(o), torch.ones_like(lse)))
    assert (lse[0] == -math.inf).all()
    for each in (o, *gradients):
        assert not each[0].any() and each[1].any() and each.isfinite().all()


@on_each_device
@pytest.mark.parametrize("sizes", [(0, 9, 2), (9, 0, 2), (9, 9, 0)])
def test_empty_operands(device, sizes):
    inputs = operands(device, *sizes)
    results = with_gradients(partial(attention, attn_mask=MASK), inputs, torch.ones_like(inputs[0]))
    for result, like in zip(results, (inputs[0], *inputs), strict=True):
        assert result.shape == like.shape and not result.any()


def test_gradcheck_with_the_log_sum_exp():
    mask = Mask.from_grid([[1, 0], [1, 1]], 16, (19, 21))
    inputs = [each.requires_grad_() for each in operands("cpu", 19, 21, 1, torch.float64, 2)]
    run = partial(attention, attn_mask=mask, is_causal=True, return_lse=True)
    assert torch.autograd.gradcheck(run, inputs)
    for got, wanted in zip(run(*inputs), plain(*inputs, shown_by(mask, 19, 21, True)), strict=True):
        torch.testing.assert_close(got, wanted, rtol=0, atol=1e-14)
    (dq,) = torch.autograd.grad(run(*inputs)[0].square().sum(), inputs[0], create_graph=True)
    with pytest.raises(maskforge.Error, match="second derivative"):
        dq.sum().backward()


@on_each_device
def test_autocast(device):
    def run(*inputs):
        with torch.autocast(device, torch.bfloat16):
            o = attention(*inputs, MASK)
        assert o.dtype == torch.bfloat16
        return o

    inputs = operands(device, dtype=torch.float32)
    assert_as_good_as_pytorch(run, inputs, shown_by(MASK), dtype=torch.bfloat16)


@on_each_device
def test_compile(device):
    def run(q, k, v, mask):
        o, lse = mft.attention(q, k, v, mask, enable_gqa=True, return_lse=True)
        return o * lse.clamp(min=0)[..., None].to(o.dtype)

    torch.compiler.reset()
    compiled = torch.compile(run, fullgraph=True, backend="aot_eager")
    other = patterns.uniform(MASK.shape, 64, 0.5, seed=4)
    layout = torch.from_numpy(other.to_grid()).to(device)
    more = [other, None, [MASK, other], mft.AttentionMask(MASK)] if device == "cpu" else []
    for index, mask in enumerate([MASK, layout, *more]):
        inputs = operands(device, 256 if index < 2 else 100 + index)
        d_o = torch.randn_like(inputs[0])
        results = (
            with_gradients(partial(each, mask=mask), inputs, d_o) for each in (run, compiled)
        )
        for eager, traced in zip(*results, strict=True):
            assert torch.equal(eager, traced)


def test_compiled_code_takes_lists_of_any_length_and_masks_that_are_dropped():
    torch.compiler.reset()
    compiled = torch.compile(attention, fullgraph=True, dynamic=True, backend="aot_eager")
    # PyTorch 2.4 cannot evaluate its own guard on the scale, and so compiles for each call.
    with torch._dynamo.config.patch(cache_size_limit=3 if torch.__version__ >= "2.5" else 8):
        for rows in (9, 17, 32, 33):
            lists = mft.BlockLists.from_layout(torch.rand(rows, rows) < 0.5, 16)
            inputs = operands("cpu", 16 * rows, 16 * rows, size=8)
            assert torch.equal(compiled(*inputs, lists), attention(*inputs, lists))
    inputs = operands("cpu")
    results = (
        with_gradients(lambda *qkv, run=run: run(*qkv, mft.AttentionMask(MASK)), inputs, inputs[0])
        for run in (attention, compiled)
    )
    assert all(map(torch.equal, *results))


def test_the_operation_keeps_pytorchs_rules():
    q, k, v = (each.mT.contiguous().mT.requires_grad_() for each in operands("cpu", 70, 80))
    call = (None, None, None, None, None, [MASK._number], [], 0.0, [], False, 0, 0, False, 0.1)
    torch.library.opcheck(torch.ops.maskforge.attention, (q, k, v, *call))


@on_each_device
@pytest.mark.parametrize("queries", [1, 3])
def test_decoding(device, queries):
    mask = patterns.sliding_window(MASK.shape, 64, 100, sinks=4)
    q, k, v = operands(device, queries, sequences=3)
    lengths = torch.tensor([256, 129, 3])
    o = mft.paged_attention(q, *paged(k, v, 32), lengths, mask, window=100, sinks=4)
    assert_decoded(o, q, k, v, lengths, mask, window=100, sinks=4)


def test_decoding_without_a_mask_and_with_lists():
    q, k, v = operands("cpu", 1)
    lengths = torch.tensor([200, 256])
    decode = partial(mft.paged_attention, q, *paged(k, v, 16), lengths)
    assert_decoded(decode(), q, k, v, lengths, patterns.uniform(MASK.shape, 64, 1))
    lists = mft.BlockLists(torch.tensor([2]), torch.tensor([[3, 1]]), 64)
    assert_decoded(decode(lists), q, k, v, lengths, Mask.from_grid([[0, 1, 0, 1]] * 4, 64))


def test_tuning(tmp_path):
    class Model(torch.nn.Module):
        mask = mft.AttentionMask(patterns.causal((64, 64), 32))
        live = mft.AttentionMask([MASK, MASK], live=True)

        def forward(self, q, k, v):
            o = attention(q, k, v, self.mask, is_causal=True)
            o = attention(attention(o, k, v, self.live), k, v, torch.ones(2, 2, dtype=torch.int64))
            return o, mft.paged_attention(
                q[:, :, :1], *paged(k, v, 16), torch.tensor([9, 64]), MASK
            )

    maskforge.configure(database=tmp_path / "kernels.db", on_miss="fail", threads=1)
    inputs = tuple(each.requires_grad_() for each in operands("cpu", 64, 64, size=8))
    with pytest.raises(maskforge.MissError):
        Model()(*inputs)
    results = mft.tune(Model(), inputs, effort="quick", budget=2, progress=False)
    products = sorted(result.product for result in results)
    assert products == ["backward"] * 3 + ["decode"] + ["forward"] * 3
    Model()(*inputs)[0].sum().backward()
    assert {(kernel.origin, kernel.batch) for kernel in Model.mask.kernels} == {("tuned", 2)}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dropout_p": 0.1}, "no dropout"),
        ({"enable_gqa": False}, "enable_gqa"),
        ({"attn_mask": patterns.uniform((64, 256), 64, 1)}, "up to 64 and 256"),
        ({"attn_mask": patterns.uniform((256, 256), 8, 1)}, "multiples of 16"),
        ({"attn_mask": [MASK] * 3}, "3 masks"),
        ({"attn_mask": "causal"}, "is a str"),
        ({"attn_mask": torch.ones(256, 256).int()}, "single tokens"),
        ({"attn_mask": torch.zeros(4, 4)}, "must broadcast"),
        ({"attn_mask": mft.BlockLists(torch.ones(4).int(), torch.ones(3, 2).int(), 64)}, "indices"),
        (
            {"attn_mask": mft.BlockLists(torch.ones(3).int(), torch.ones(3, 2).int(), 64)},
            "up to 192",
        ),
        ({"key_lengths": torch.tensor([1, 2, 3])}, r"key_lengths is \(3,\)"),
        ({"query_offsets": torch.tensor([0, 2])}, "offsets take"),
        ({"window": 0}, "window"),
        ({"sinks": 3}, "only with a window"),
        ({"scale": math.nan}, "scale"),
        ({"align": "left"}, "align"),
        ({"align": "last", "query": torch.zeros(2, 4, 9, 64).bfloat16()}, "first row"),
        ({"value": torch.zeros(2, 2, 256, 64)}, "one type"),
        ({"value": torch.zeros(2, 2, 128, 64).bfloat16()}, "one shape"),
    ],
)
def test_refusals(options, message):
    given = dict(zip(("query", "key", "value"), operands("cpu"), strict=True), attn_mask=MASK)
    with pytest.raises(InputError, match=message):
        attention(**(given | options))
