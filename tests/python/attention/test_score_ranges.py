"""The online softmax, where later keys score much higher or lower than earlier ones."""

from functools import partial

import pytest
import torch

import maskforge.torch as mft
from attention_support import DEVICES, GPU, assert_as_good_as_pytorch, operands

QUERIES, KEYS = 256, 1024
KEY = torch.arange(KEYS)
# What is added to each key's scores.
OFFSETS = {
    "ramp": KEY / 16,
    "slow_ramp": KEY / 200,
    "falling": -KEY / 4,
    "plateau": (KEY >= 128) * 1.9,
    "one_key": (KEY == 700) * 6.0,
    "one_dominant_key": (KEY == 700) * 10.0,
    "leap": (KEY >= 600) * 200.0,
    "low_start": (KEY < 300) * -200.0,
}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.bfloat16, pytest.param(torch.float16, id="f16")])
@pytest.mark.parametrize("name", OFFSETS)
def test_offsets(device, dtype, name):
    q, k, v = operands(device, QUERIES, KEYS, 1, dtype)
    q[..., 0], k[..., 0] = 8, OFFSETS[name]
    shown = torch.ones(QUERIES, KEYS, dtype=torch.bool)
    assert_as_good_as_pytorch(lambda *qkv: mft.attention(*qkv, enable_gqa=True), (q, k, v), shown)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("offset", [-(2.0**26), -1.2e8, -(2.0**27), 2.0**27, -3e8])
def test_a_huge_bias_on_all_keys_leaves_a_mean_of_the_values(device, offset):
    """Scores are then rounded to steps of 8 or more, and no weight may pass the range of f16."""
    q, k, v = operands(device, QUERIES, 4096, 1, torch.float16)
    bias = torch.tensor(offset, device=device)
    o = mft.attention(
        2 * q, k, torch.ones_like(v), score_mod=lambda s, *_: s + bias, enable_gqa=True
    )
    torch.testing.assert_close(o, torch.ones_like(o))


@pytest.mark.parametrize("device", [pytest.param("cuda", marks=GPU)])
@pytest.mark.parametrize("score_mod", [None, lambda s, b, h, q, k: s + 0.001 * (k - q)])
def test_a_row_does_not_depend_on_its_neighbours(device, score_mod):
    """Those with wide scores make their warps look for the top score in every step."""
    q, k, v = operands(device, 2048, 4096, 1)
    run = partial(mft.attention, key=k, value=v, enable_gqa=True, score_mod=score_mod)
    expected = run(q)
    q[:, :, ::4] *= 8
    kept = torch.arange(2048) % 4 != 0
    assert torch.equal(run(q)[:, :, kept], expected[:, :, kept])
