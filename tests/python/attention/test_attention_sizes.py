"""Head sizes other than 64 and 128, and another for V."""

from functools import partial

import pytest
import torch

import attention_support
import maskforge.torch as mft
from attention_support import (
    GPU,
    MASK,
    assert_as_good,
    operands,
    paged,
    plain,
    shown_by,
    with_gradients,
)

SIZES = [
    ("cpu", 24, 40),
    ("cpu", 48, 16),
    *(
        pytest.param("cuda", *sizes, marks=GPU)
        for sizes in ((16, 16), (80, 80), (96, 96), (64, 128), (192, 128), (256, 256))
    ),
]


def operands_of(device, size, value_size, queries=256):
    return [*operands(device, queries, size=size)[:2], operands(device, size=value_size)[2]]


def pytorchs(q, k, v, shown):
    """Its fused kernels refuse some of these sizes, so they get zeros up to a common one."""
    wide = (torch.nn.functional.pad(each, (0, 256 - each.shape[-1])) for each in (q, k, v))
    return attention_support.pytorchs(*wide, shown, q.shape[-1] ** -0.5)[..., : v.shape[-1]]


@pytest.mark.parametrize(("device", "size", "value_size"), SIZES)
def test_results_and_gradients(device, size, value_size):
    inputs, shown = operands_of(device, size, value_size), shown_by(MASK, causal=True)
    d_o = operands(device, size=value_size)[0]
    run = partial(mft.attention, attn_mask=MASK, is_causal=True, enable_gqa=True)
    wide = [each.double() for each in inputs]
    for triple in zip(
        with_gradients(run, inputs, d_o),
        with_gradients(partial(pytorchs, shown=shown), inputs, d_o),
        with_gradients(lambda *qkv: plain(*qkv, shown)[0], wide, d_o),
        strict=True,
    ):
        assert_as_good(*triple)


@pytest.mark.parametrize(("device", "size", "value_size"), SIZES)
def test_decoding(device, size, value_size):
    q, k, v = operands_of(device, size, value_size, 2)
    o = mft.paged_attention(q, *paged(k, v, 32), torch.tensor([256, 256]), MASK)
    shown = shown_by(MASK, causal=True)[:, -2:]
    assert_as_good(o, pytorchs(q, k, v, shown), plain(q, k, v, shown)[0])


def test_compiled_code_knows_the_size_of_the_output():
    inputs = [each[0] for each in operands_of("cpu", 24, 40)]
    run = partial(mft.attention, attn_mask=MASK, is_causal=True, enable_gqa=True)
    torch.compiler.reset()
    compiled = torch.compile(lambda *qkv: run(*qkv), fullgraph=True, backend="aot_eager")
    assert torch.equal(compiled(*inputs), run(*inputs))
