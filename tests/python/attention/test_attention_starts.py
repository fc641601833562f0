"""Padding on either side."""

from functools import partial

import pytest
import torch

import maskforge.torch as mft
from attention_support import (
    DEVICES,
    MASK,
    assert_as_good_as_pytorch,
    operands,
    shown_by,
    with_gradients,
)
from maskforge import InputError

attention = partial(mft.attention, attn_mask=MASK, is_causal=True, enable_gqa=True)
QUERY_STARTS, KEY_STARTS = torch.tensor([0, 37, 200, 256]), torch.tensor([5, 37, 130, 0])


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("lengths", [None, torch.tensor([100, 219, 1, 0])])
def test_sequences_count_from_their_starts(device, lengths):
    shown = torch.zeros(4, 4, 256, 256, dtype=torch.bool)
    for i, (row, col) in enumerate(zip(QUERY_STARTS.tolist(), KEY_STARTS.tolist(), strict=True)):
        rows, cols = (256 - row, 256 - col) if lengths is None else 2 * [int(lengths[i])]
        shown[i, :, row : row + rows, col : col + cols] = shown_by(MASK, rows, cols, causal=True)

    def padding(starts):
        token = torch.arange(256) - starts[:, None]
        outside = (token < 0) | (token >= (256 if lengths is None else lengths[:, None]))
        return outside[:, None, :, None].to(device)

    def run(q, k, v):
        q = q.masked_fill(padding(QUERY_STARTS), torch.nan)
        k, v = (each.masked_fill(padding(KEY_STARTS), torch.nan) for each in (k, v))
        starts = {"query_starts": QUERY_STARTS.to(device), "key_starts": KEY_STARTS.to(device)}
        o, lse = attention(
            q, k, v, query_lengths=lengths, key_lengths=lengths, return_lse=True, **starts
        )
        assert torch.equal(lse.isfinite().cpu(), shown.any(-1))
        return o

    assert_as_good_as_pytorch(run, operands(device, sequences=4), shown)


def test_starts_in_compiled_code():
    inputs, run = operands("cpu", sequences=4), partial(attention, key_starts=KEY_STARTS)
    torch.compiler.reset()
    compiled = torch.compile(lambda *qkv: run(*qkv), fullgraph=True, backend="aot_eager")
    results = (with_gradients(each, inputs, inputs[0]) for each in (run, compiled))
    assert all(map(torch.equal, *results))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("start", "length"), [(-1, 5), (257, 0), (200, 57)])
def test_a_sequence_that_leaves_the_operands_is_refused(device, start, length):
    run = partial(attention, *operands(device), key_lengths=torch.tensor([9, length]))
    with pytest.raises(InputError, match="operands"):
        run(key_starts=torch.tensor([0, start]))
    if device == "cuda":
        o = run(key_starts=torch.tensor([0, start], device=device))
        assert o[0].isfinite().all() and o[1].isnan().all()
