"""Layers take the winners that another process has stored since their request."""

import copy

import numpy as np
import pytest
import torch

import maskforge
import maskforge.torch as mft
from maskforge import patterns
from maskforge._layers import Layer, Request

MASK = patterns.uniform((32, 32), 16, 0.5)
QUICK = {"effort": "quick", "budget": 1, "progress": False}


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.live = mft.BlockSparseLinear(MASK)
        self.gated = mft.GatedLinear(MASK, MASK, bias=True)
        self.quantized = mft.QuantizedLinear.from_dense(
            torch.randn(32, 32), MASK, quantization="int8", group=16
        )
        self.moe = mft.MoE(32, 16, 2, 1, bias=True)
        self.mask = mft.AttentionMask(patterns.causal((32, 32), 16))
        mft.freeze(self.gated)

    def forward(self, x):
        heads = self.moe(self.quantized(self.gated(self.live(x))))[None, None]
        return mft.attention(heads, heads, heads, self.mask, is_causal=True)

    def origins(self):
        layers = self.live, self.gated, self.quantized, self.moe.gate_up, self.moe.down, self.mask
        return [kernel.origin for layer in layers for kernel in layer.kernels]


@torch.no_grad()
def test_every_layer_of_a_model_refreshes(tmp_path):
    maskforge.configure(database=tmp_path / "own.db", threads=1)
    model, x = Model().requires_grad_(False), torch.randn(32, 32)
    before = model(x)
    mft.refresh(model)
    assert model.origins() == ["heuristic"] * 6
    twin = copy.deepcopy(model)
    mft.tune(twin, x, **QUICK)
    mft.refresh(model)
    # The twin's mask shares its kernels, so the two that `tune` requested show too.
    assert model.origins() == ["tuned"] * 8
    torch.testing.assert_close(model(x), before)

    model.live.set_mask(patterns.uniform((32, 32), 16, 0.5, seed=5))
    torch.testing.assert_close(model.live(x), x @ model.live.to_dense().T + model.live.bias)


@torch.no_grad()
def test_masks_that_no_module_holds_refresh(tmp_path):
    maskforge.configure(database=tmp_path / "own.db", threads=1)
    mask, q = patterns.causal((48, 48), 16), torch.randn(1, 1, 48, 16)

    class Attend(torch.nn.Module):
        def forward(self, q):
            return mft.attention(q, q, q, [mask])

    before = Attend()(q)
    mft.tune(Attend(), q, freeze=True, **QUICK)
    shared = mft.AttentionMask(mask)
    assert [kernel.origin for kernel in shared.kernels] == ["heuristic", "tuned"]
    mft.refresh(Attend())
    assert [kernel.origin for kernel in shared.kernels] == ["tuned", "tuned"]
    torch.testing.assert_close(Attend()(q), before)


def test_a_name_that_is_not_unicode_is_refused():
    model = torch.nn.Sequential()
    model.add_module("a\udc80", torch.nn.Linear(32, 32))
    mft.sparsify(model, 16, 0.5)
    for run in (model, lambda x: mft.tune(model, x)):
        with pytest.raises(maskforge.InputError, match="not valid Unicode"):
            run(torch.randn(32))


def test_a_matrix_refreshes(tmp_path):
    maskforge.configure(database=tmp_path / "own.db", threads=1)
    weight, x = np.random.default_rng(0).normal(size=(2, 32, 32))
    matrix = maskforge.matrix(weight, mask=MASK)
    before = matrix.linear(x)
    maskforge.matrix(weight, mask=MASK).tune([32], device="cpu", **QUICK)
    assert [kernel.origin for kernel in matrix.kernels] == ["heuristic"]
    matrix.refresh()
    assert [kernel.origin for kernel in matrix.kernels] == ["tuned"]
    np.testing.assert_allclose(matrix.linear(x), before, atol=1e-12)


def test_a_call_that_began_before_a_refresh_ends_rightly(tmp_path):
    maskforge.configure(database=tmp_path / "own.db", threads=1, batches=[1])
    weight, x = np.random.default_rng(0).normal(size=(2, 32, 32))
    matrix = maskforge.matrix(weight, mask=MASK)
    before = matrix.linear(x)
    (layer,) = matrix._requested()
    # Stands for kernels that need more workspace than the call has brought.
    greedy = Layer(Request([MASK], "cpu", "f64", batches=[4096]), layer._operands)
    size = layer.workspace_for(32)
    assert greedy.workspace_for(32) > size
    layer._adopt(greedy._handles[0])
    layer.workspace_for = lambda _: size
    np.testing.assert_array_equal(matrix.linear(x), before)
