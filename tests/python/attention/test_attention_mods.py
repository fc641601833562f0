"""What changes scores and hides single keys."""

import copy
import math
from functools import partial

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

import maskforge.torch as mft
from attention_support import (
    DEVICES,
    GPU,
    HEADS,
    MASK,
    assert_as_good,
    assert_as_good_as_pytorch,
    flex,
    operands,
    paged,
    shown_by,
    with_gradients,
)
from maskforge import Error, InputError
from maskforge.torch._attention_mask import _all_passes

attention = partial(mft.attention, enable_gqa=True)
QUERIES, KEYS = 150, 200


def dense(q, k, v, score_mod=None, mask_mod=None, sinks=None, shown=None, shift=0):
    """As FlexAttention's eager mode computes it: products in the operands' type."""
    k, v = (each.repeat_interleave(q.shape[1] // k.shape[1], 1) for each in (k, v))
    scores = (q @ k.mT).to(torch.promote_types(q.dtype, torch.float32)) * q.shape[-1] ** -0.5
    b, h, i, j = torch.meshgrid(
        *(torch.arange(n, device=q.device) for n in scores.shape), indexing="ij"
    )
    if score_mod is not None:
        scores = score_mod(scores, b, h, i + shift, j)
    seen = scores > -1e38
    if mask_mod is not None:
        seen = seen & mask_mod(b, h, i + shift, j)
    if shown is not None:
        seen = seen & shown.to(q.device)
    scores = scores.where(seen, -1e38)
    if sinks is not None:
        scores = torch.cat([scores, sinks[:, None, None].expand(*scores.shape[:3], 1)], -1)
    return (scores.softmax(-1)[..., : k.shape[2]] * seen).to(q.dtype) @ v


def check(run, reference, inputs):
    d_o = torch.randn(*inputs[0].shape[:-1], inputs[2].shape[-1]).to(inputs[0])
    ours, theirs = (with_gradients(each, inputs, d_o) for each in (run, reference))
    exact = with_gradients(reference, [each.double() for each in inputs], d_o)
    errors = {
        name: [float((each.double() - truth).norm()) for each in pair]
        for name, *pair, truth in zip(
            ("o", "dq", "dk", "dv", "sinks"), ours, theirs, exact, strict=False
        )
    }
    assert all(own <= 2 * other for own, other in errors.values()), str(errors)


class Captured:
    def __init__(self, device):
        self.slopes = 2.0 ** -torch.arange(2, 2 + HEADS, device=device)
        self.bias = torch.randn(HEADS, 400, device=device).bfloat16()
        self.table = torch.randn(2, KEYS, 256, device=device).half().mT
        self.documents = (torch.rand(2, 256, device=device) < 0.03).cumsum(1)
        self.prefix = torch.tensor([40, 111], dtype=torch.int32, device=device)
        self.keep = torch.rand(2, KEYS, device=device) < 0.8
        self.keep[:, :128] = True
        self.width = torch.tensor(30, device=device)
        self.stamps = torch.arange(256, device=device) * 2**33
        self.steps = torch.arange(1, HEADS + 1, dtype=torch.uint8, device=device)


def t5(t, score, b, h, q, k):
    distance = (q - k).abs()
    far = 8 + (torch.log(distance.clamp(min=8) / 7.7) * 3.1).long()
    return score + t.bias[h, torch.where(distance < 8, distance, far.clamp_max(15))]


def neighbourhood(t, b, h, q, k):
    return ((q // 14 - k // 14).abs() <= 2) & (torch.abs(q % 14 - k % 14) <= 3)


# Each takes the captured tensors first.
SCORE_MODS = {
    "alibi": lambda t, s, b, h, q, k: s + t.slopes[h] * (k - q),
    "alibi_by_power": lambda t, s, b, h, q, k: s - torch.exp2(-(h + 1) * 0.7) * abs(q - k),
    "softcap": lambda t, s, b, h, q, k: 2 * torch.tanh(s / 2),
    "negative_index": lambda t, s, b, h, q, k: s + t.bias[h, q - k],
    "strided_table": lambda t, s, b, h, q, k: s * (1 + 0.1 * t.table[b, q, k].float()),
    "t5": t5,
    "minus_infinity": lambda t, s, b, h, q, k: torch.where(q - 20 >= k, s, -math.inf),
    "huge_bias": lambda t, s, b, h, q, k: (
        s + torch.where(k % 64 < 40, -1e30, 0.0).where(k < 192, 0.0)
    ),
    "gate": lambda t, s, b, h, q, k: s * torch.sigmoid(s) + 0.1 * s.clamp(-1, 1) ** 2,
    "log": lambda t, s, b, h, q, k: torch.log(1 + s.exp()) / (h + 1) + (s * s + 1).sqrt(),
    "length": lambda t, s, b, h, q, k: s * torch.log2(q + 2.0) * 0.25 - (k / 64).floor(),
    "no_score": lambda t, s, b, h, q, k: s * 0 + (q % 3 == k % 3).to(s.dtype),
}
MASK_MODS = {
    "documents": lambda t, b, h, q, k: (q >= k) & (t.documents[b, q] == t.documents[b, k]),
    "prefix": lambda t, b, h, q, k: (q >= k) | (k < t.prefix[b]),
    "keys": lambda t, b, h, q, k: t.keep[b, k],
    "by_head": lambda t, b, h, q, k: (q >= k) & (q - k < t.width + 10 * h),
    "edges": lambda t, b, h, q, k: (
        (k - q <= 9) & (q - k <= 37) & (k - q > -20) ^ (q - k > 5)
        | (q < 3) & (t.stamps[1] > k) & (k >= 131)
        | (t.prefix[b] <= q) & (k > 190)
    ),
    "strictly_earlier": lambda t, b, h, q, k: q > k,
    "dilated": lambda t, b, h, q, k: (q - k) % t.steps[h] == 0,
    "powers": lambda t, b, h, q, k: (
        ((q - k) % 3**h == 0) | t.keep[0, 0].where(k < 2 ** (h + 2), False)
    ),
    "neighbourhood": neighbourhood,
    "table_of_documents": lambda t, b, h, q, k: (
        (t.table[b, t.documents[b, q], k] > 0) | (q // 24 == k // 24) & (k % 3 != q % 3)
    ),
    "wide_integers": lambda t, b, h, q, k: t.stamps[q] - t.stamps[k] > 2**35,
    "bits": lambda t, b, h, q, k: ~((((q >> 2) ^ (k * 2654435761)) & 3) == 1),
    "negative_division": lambda t, b, h, q, k: (
        (k - q) // 7 % 3 != torch.div(k - q, 50, rounding_mode="trunc")
    ),
}


def mod_of(name, device):
    kind, mods = ("score_mod", SCORE_MODS) if name in SCORE_MODS else ("mask_mod", MASK_MODS)
    return {kind: partial(mods[name], Captured(device))}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", [*SCORE_MODS, *MASK_MODS])
def test_mods(device, name):
    mod, inputs = mod_of(name, device), operands(device, QUERIES, KEYS)
    reference = partial(dense, shown=shown_by(MASK, QUERIES, KEYS), **mod)
    check(partial(attention, attn_mask=MASK, **mod), reference, inputs)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", ["documents", "by_head"])
def test_block_masks_are_taken_as_they_are(device, name):
    mod, inputs = mod_of(name, device), operands(device, QUERIES, KEYS)
    block_mask = flex().create_block_mask(
        lambda b, h, q, k: mod["mask_mod"](b, h, q, k), 2, HEADS, QUERIES, KEYS, device, (64, 16)
    )
    check(partial(attention, attn_mask=block_mask), partial(dense, **mod), inputs)
    prepared = copy.deepcopy(mft.AttentionMask(block_mask))
    check(partial(attention, attn_mask=prepared), partial(dense, **mod), inputs)


@pytest.mark.parametrize("device", DEVICES)
def test_only_a_block_masks_own_mod_spares_its_full_blocks(device):
    diagonal = torch.eye(2, dtype=torch.int32, device=device)[None, None]
    lists = (mft.BlockLists.from_layout(each, 128)[:2] for each in (diagonal, 1 - diagonal))
    block_mask = flex().BlockMask.from_kv_blocks(
        *next(lists), *next(lists), 128, lambda b, h, q, k: q >= k
    )
    run = partial(attention, attn_mask=block_mask, mask_mod=lambda b, h, q, k: k % 5 != 0)

    def shown(b, h, q, k):
        return ((q >= k) | (q // 128 != k // 128)) & (k % 5 != 0)

    check(run, partial(dense, mask_mod=shown), operands(device))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.bfloat16, pytest.param(torch.float16, id="f16")])
def test_softcap_and_learned_sinks(device, dtype):
    q, k, v = operands(device, QUERIES, KEYS, dtype=dtype)
    q = torch.randn(2, 32, *q.shape[2:]).to(q)  # enough sinks for the norm of an error to be steady
    inputs = [q, k, v, torch.randn(32, device=device) + 3]
    lengths, shown = torch.tensor([QUERIES, 99]), shown_by(MASK, QUERIES, KEYS, causal=True)[0]
    shown = shown & (torch.arange(QUERIES)[:, None] < lengths[:, None, None, None])
    options = {"is_causal": True, "softcap": 1.5, "query_lengths": lengths}

    def reference(q, k, v, sinks):
        return dense(q, k, v, lambda s, *place: 1.5 * (s / 1.5).tanh(), None, sinks, shown)

    check(lambda q, k, v, s: attention(q, k, v, MASK, sink_logits=s, **options), reference, inputs)


def test_sinks_of_packed_sequences_and_of_the_log_sum_exp():
    q, k, v = torch.randn(3, 9, 2, 4, dtype=torch.float64).unbind()
    run = partial(mft.attention, q, k, v, query_offsets=torch.tensor([0, 3, 9]), return_lse=True)
    sinks = torch.randn(2, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(lambda sinks: run(sink_logits=sinks), sinks)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("shape", [(QUERIES, KEYS), (2, 1, 1, KEYS), (2, HEADS, QUERIES, KEYS)])
@pytest.mark.parametrize("is_additive", [False, True])
def test_masks_of_sdpa(device, shape, is_additive):
    shown = torch.rand(shape, device=device) < 0.6
    shown[..., :70] = False
    if shape[-2] > 1:
        shown[..., 5, :] = False
    inputs = operands(device, QUERIES, KEYS)
    bias = torch.randn(shape, device=device).bfloat16() * is_additive
    mask = bias.masked_fill(~shown, torch.finfo(bias.dtype).min) if is_additive else shown
    reference = partial(dense, score_mod=lambda s, *place: s + bias, shown=shown)
    check(partial(attention, attn_mask=mask), reference, inputs)


@pytest.mark.parametrize("device", DEVICES)
def test_a_large_boolean_mask_skips_its_empty_blocks(device):
    shown = torch.ones(1030, 1100, dtype=torch.bool, device=device).tril().triu(-400)
    run = partial(attention, attn_mask=shown)
    assert_as_good_as_pytorch(run, operands(device, 1030, 1100, 1), shown)
    q, k, v = operands(device, 1030, 1100, 1)
    v[:, :, :128] = torch.nan
    assert attention(q, k, v, shown)[:, :, 640:].isfinite().all()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("lengths", [[64, 1, 0, 40], [[64, 64, 33, 64], [9, 64, 64, 63]]])
def test_block_lengths(device, lengths):
    lengths, grid = torch.tensor(lengths, device=device), torch.rand(HEADS, 4, 4) < 0.7
    filled = (torch.arange(64) < lengths.cpu()[..., None]).reshape(-1, 1, 1, 256)
    shown = grid.repeat_interleave(64, 1).repeat_interleave(64, 2) & filled
    lists = mft.BlockLists.from_layout(grid.to(device), 64)
    run = partial(attention, attn_mask=lists, block_lengths=lengths)
    assert_as_good_as_pytorch(run, operands(device), shown)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("in_block_mask", [False, True])
def test_decoding(device, in_block_mask):
    q, k, v = operands(device, 3)
    mods = mod_of("alibi", device) | mod_of("documents", device)
    sinks, lengths = torch.randn(HEADS, device=device), torch.tensor([130, 256], device=device)
    options = dict(mods)
    if in_block_mask:
        shows = options.pop("mask_mod")
        options["attn_mask"] = flex().create_block_mask(
            lambda b, h, q, k: shows(b, h, q, k), 2, None, 256, 256, device, 16
        )
    o = mft.paged_attention(q, *paged(k, v, 32), lengths, sink_logits=sinks, **options)
    reference = partial(dense, sinks=sinks, shift=lengths.view(2, 1, 1, 1) - 3, **mods)
    assert_as_good(o, reference(q, k, v), reference(q.double(), k.double(), v.double()))


@pytest.mark.parametrize("device", DEVICES)
def test_other_captured_values_and_block_masks_need_no_other_kernel(device):
    inputs, counts = operands(device), set()
    for window in (9, 77, 200):
        documents = torch.arange(256 + window, device=device) // window

        def shows(b, h, q, k, window=window, documents=documents):
            return (documents[q] == documents[k]) & (q - k < window - 3)

        def scaled(score, b, h, q, k, window=window):
            return score * (window / 100)

        block_mask = flex().create_block_mask(
            lambda b, h, q, k: shows(b, h, q, k), None, None, 256, 256, device, 64
        )
        run = partial(attention, attn_mask=block_mask, score_mod=scaled)
        check(run, partial(dense, score_mod=scaled, mask_mod=shows), inputs)
        counts.add(frozenset(_all_passes))
    assert len(counts) == 1


@GPU
def test_a_block_mask_never_waits_for_the_gpu():
    inputs, shows = operands("cuda"), mod_of("documents", "cuda")["mask_mod"]
    block_mask = flex().create_block_mask(
        lambda b, h, q, k: shows(b, h, q, k), 2, None, 256, 256, "cuda"
    )
    run = partial(attention, attn_mask=block_mask, **mod_of("alibi", "cuda"))
    with_gradients(run, inputs, inputs[0])
    torch.cuda.set_sync_debug_mode("error")
    try:
        with_gradients(run, inputs, inputs[0])
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_mods_in_compiled_and_exported_code():
    inputs, alibi = operands("cpu", QUERIES, KEYS), mod_of("alibi", "cpu")["score_mod"]
    inputs.append(torch.randn(HEADS))
    keys = Captured("cpu").keep[:, None, None]

    def run(q, k, v, sinks, score_mod):
        return attention(q, k, v, keys, score_mod=score_mod, softcap=3.0, sink_logits=sinks)

    wanted = with_gradients(partial(run, score_mod=alibi), inputs, inputs[0])
    for score_mod, fullgraph in ((alibi, False), (mft.trace_mod(alibi), True)):
        torch.compiler.reset()
        compiled = torch.compile(run, fullgraph=fullgraph, backend="aot_eager")
        got = with_gradients(partial(compiled, score_mod=score_mod), inputs, inputs[0])
        torch.testing.assert_close(got, wanted)

    class Model(torch.nn.Module):
        def forward(self, *inputs):
            return run(*inputs, alibi)

    program = torch.export.export(Model(), tuple(inputs), strict=False)
    assert torch.equal(program.module()(*inputs), wanted[0])
    torch.testing.assert_close(with_gradients(program.module(), inputs, inputs[0]), wanted)


def test_indices_one_at_a_time_and_outside_the_tensor():
    q, k, v = operands("cpu", 20, 20, dtype=torch.float32, size=8)
    bias = torch.randn(HEADS, 20, 10)
    wanted = dense(q, k, v, lambda s, b, h, q, k: s + bias[h, q, k.clamp_max(9)])
    for score_mod in (
        lambda s, b, h, q, k: s + bias[h][q][k],
        lambda s, b, h, q, k: bias[:, q][h, k] + s,
    ):
        torch.testing.assert_close(attention(q, k, v, score_mod=score_mod), wanted)


def small():
    return operands("cpu", 40, 40, dtype=torch.float32, size=8)


BYTES, ROW = torch.arange(40, dtype=torch.uint8), torch.tensor(1)
TABLE = torch.linspace(-2, 2, 120).view(3, 40)
TYPED = {
    "device_and_type": lambda s, b, h, q, k: s + (k / 7).to(s.device, torch.int32),
    "negative_power": lambda s, b, h, q, k: s + (2**-h + 3**-h + 2.0**-h) * k / 9,
    "large_powers": lambda s, b, h, q, k: s + (3 ** (h + 30) + 2 ** (h + 40) + k) % 5,
    "bytes_wrap": lambda s, b, h, q, k: s + (BYTES[q] - BYTES[k]) / 99 + ~BYTES[k] / 50,
    "narrow_types": lambda s, b, h, q, k: s + (k * 9).to(torch.int8) / 99,
    "products_of_int32": lambda s, b, h, q, k: s + (k.int() * 1103515245) % 7,
    "filled_integers": lambda s, b, h, q, k: s + (k % 3).masked_fill(k > q, 2.5),
    "computed_dtype": lambda s, b, h, q, k: torch.full_like(q - k, 2.5) * s.type_as(s * 2),
    "real_quotients": lambda s, b, h, q, k: s + (k / 8 // 3.0 + (q - k) // 0.5 % 7) / 9,
    "index_without_dimensions": lambda s, b, h, q, k: s + TABLE[ROW, k],
}


@pytest.mark.parametrize("name", TYPED)
def test_types_are_those_of_pytorch(name):
    inputs = small()
    got = attention(*inputs, score_mod=TYPED[name])
    torch.testing.assert_close(got, dense(*inputs, TYPED[name]))


@pytest.mark.parametrize("divisor", [0.1, torch.tensor(0.1)])
def test_a_divisor_that_would_round_otherwise_is_refused(divisor):
    for mod in (lambda s, b, h, q, k: s + k // divisor, lambda s, b, h, q, k: s + k % divisor):
        with pytest.raises(InputError, match="divisor"):
            mft.trace_mod(mod)


def test_a_kept_trace_follows_its_tensors_or_is_refused():
    inputs, width, slopes = small(), torch.tensor(3), torch.rand(2, HEADS)

    def score_mod(s, b, h, q, k):
        slope = slopes[1][h] * (torch.tensor([1.0, 2.0]) / 2)[b]
        return torch.where(q - k < 2 * width + 1, s + slope * (k - q), 1 - width)

    kept = mft.trace_mod(score_mod)
    width.fill_(9), slopes.mul_(0.5)
    torch.testing.assert_close(attention(*inputs, score_mod=kept), dense(*inputs, score_mod))
    for stale in (lambda b, h, q, k: (-slopes)[b, h], lambda b, h, q, k: k < int(width)):
        with pytest.raises(InputError, match="trace_mod would then miss"):
            mft.trace_mod(stale)


def test_block_masks_whose_mod_cannot_serve_are_read():
    def made(mask_mod, heads=None, queries=64):
        return flex().create_block_mask(mask_mod, None, heads, queries, 64, "cpu", 16)

    def untraceable(b, h, q, k):
        return (q - k).sign() >= 0

    def of_blocks(b, h, q, k):
        return q // 16 + h >= k // 16

    q, k, v = inputs = operands("cpu", 64, 64, dtype=torch.float32, size=8)
    group = HEADS // k.shape[1]
    for block_mask, align, shows in (
        (made(untraceable), "first", untraceable),
        (made(of_blocks, HEADS), "last", of_blocks),
        (made(of_blocks, k.shape[1]), "first", lambda b, h, q, k: of_blocks(b, h // group, q, k)),
    ):
        got = attention(*inputs, block_mask, align=align)
        torch.testing.assert_close(got, dense(*inputs, mask_mod=shows))
    step = q[:, :, :1], *paged(k, v, 16), torch.tensor([64, 64]), made(of_blocks, HEADS, 16)
    torch.testing.assert_close(mft.paged_attention(*step), dense(step[0], k, v, None, of_blocks))
    for block_mask, message in (
        (made(lambda b, h, q, k: q - k > h, k.shape[1]), "the h of its mask_mod"),
        (made(lambda b, h, q, k: (q - k).sign() > 0), "uses sign"),
    ):
        with pytest.raises(InputError, match=message):
            attention(*inputs, block_mask)


def test_a_block_mask_from_inference_mode_serves_in_training():
    inputs = small()
    with torch.inference_mode():
        causal = flex().create_block_mask(lambda b, h, q, k: q >= k, None, None, 40, 40, "cpu", 16)
    runs = partial(attention, attn_mask=causal), partial(attention, is_causal=True)
    torch.testing.assert_close(*(with_gradients(each, inputs, inputs[0]) for each in runs))


def test_a_checkpoint_compares_the_mods_of_both_passes():
    inputs, slope, table = small(), [0.1], TABLE.clone()
    table[1] = torch.nan

    def run(q, k, v, sinks=None):
        def score_mod(s, b, h, q, k):
            return s + slope[0] * (table * 2)[0, k]

        return attention(q, k, v, score_mod=score_mod, sink_logits=sinks)

    inputs.append(torch.randn(HEADS))
    runs = run, partial(checkpoint, run, use_reentrant=False)
    torch.testing.assert_close(*(with_gradients(each, inputs, inputs[0]) for each in runs))
    o = runs[1](inputs[0].requires_grad_(), *inputs[1:])
    slope[0] = 0.5
    with pytest.raises(Error, match="a mod.* changed"):
        o.sum().backward()


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_a_bias_loses_no_tangent():
    with forward_ad.dual_level(), pytest.raises(Error, match="forward-mode"):
        attention(*small(), forward_ad.make_dual(*torch.ones(2, 40, 40)))


def test_a_boolean_for_each_head():
    inputs, shown = small(), torch.arange(HEADS).view(HEADS, 1, 1) % 2 == 0
    torch.testing.assert_close(attention(*inputs, shown), dense(*inputs, shown=shown))


def test_packed_sequences_need_all_their_block_lengths():
    x, lengths = torch.randn(200, 1, 8), torch.tensor([64, 9])
    run = partial(attention, x, x, x, mft.BlockLists.from_layout(torch.ones(4, 4).bool(), 64))
    with pytest.raises(InputError, match="each of 4 blocks"):
        run(query_offsets=torch.tensor([0, 200]), block_lengths=lengths)
    run(query_offsets=torch.tensor([0, 100, 200]), block_lengths=lengths, max_length=100)


COLUMN = torch.arange(256)[:, None] // 30
LEARNED, WIDE = torch.ones(HEADS, requires_grad=True), torch.ones(HEADS, dtype=torch.float64)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"score_mod": lambda s, b, h, q, k: torch.sin(s)}, "score_mod <lambda> .* uses sin"),
        ({"score_mod": lambda s, b, h, q, k: s.cumsum(0)}, "uses cumsum"),
        ({"score_mod": lambda s, b, h, q, k: s if q > k else 0}, "a branch"),
        ({"score_mod": lambda s, b, h, q, k: s + [1, 2][h]}, "index a tensor"),
        ({"score_mod": lambda s, b, h, q, k: s + WIDE}, "several elements"),
        ({"mask_mod": lambda b, h, q, k: COLUMN[q] == COLUMN[k]}, "several elements"),
        ({"mask_mod": lambda b, h, q, k: (q >= k) | (h in {0, 1})}, "key of a set"),
        ({"score_mod": lambda s, b, h, q, k: s.type(torch.LongTensor)}, "the type"),
        ({"score_mod": lambda s, b, h, q, k: s + WIDE[h]}, "f64"),
        ({"score_mod": lambda s, b, h, q, k: s + LEARNED[h]}, "needs a gradient"),
        ({"mask_mod": lambda s, b, h, q, k: s}, "mask_mod <lambda> cannot be traced"),
        ({"attn_mask": torch.zeros(256, 256, requires_grad=True)}, "attn_mask .* gradient"),
        ({"attn_mask": torch.zeros(4, 4)}, "must broadcast"),
        ({"softcap": 0}, "must be positive"),
        ({"sink_logits": torch.zeros(3)}, "each of 4 heads"),
        ({"block_lengths": torch.ones(4).int()}, "attn_mask of blocks"),
        ({"block_lengths": torch.ones(3).int(), "attn_mask": MASK}, "each of 4 blocks"),
    ],
)
def test_refusals_name_their_cause(options, message):
    with pytest.raises(InputError, match=message):
        attention(*operands("cpu"), **options)
