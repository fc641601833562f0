"""Fused blocks whose layers have zeros within their blocks, and so a packed copy."""

import copy

import pytest
import torch
from fused_support import dense_model, own_code_runs, prompts

import maskforge.torch as mft
from maskforge.torch._fused import _packed
from support import on_each_device


@on_each_device
@pytest.mark.parametrize("layout", ["two_of_four", "bitmap"])
@torch.no_grad()
def test_a_packed_copy_follows_writes(layout, device, monkeypatch):
    monkeypatch.setattr(_packed, "_SKIPPING_DEVICES", (device,))
    sizes = {"intermediate_size": 16384, "hidden_size": 2048} if device == "cuda" else {}
    model = dense_model("llama", device, num_hidden_layers=1, **sizes).half()
    block = model.model.layers[0]
    for weight in (each for each in block.parameters() if each.dim() == 2):
        weight.normal_(0, weight.shape[1] ** -0.5)
        groups = weight.view(-1, 4 if layout == "two_of_four" else weight.shape[1])
        groups.scatter_(1, groups.abs().argsort()[:, : groups.shape[1] // 2], 0)
    twin, inputs = copy.deepcopy(model), prompts(4, device=device)
    mft.sparsify(model)
    assert mft.fuse(model).fused

    def assert_same():
        got, wanted = (each(**inputs).logits.float() for each in (model, twin))
        assert (got - wanted).norm() < 5e-3 * wanted.norm()

    assert_same()
    parts = block.forward.parts()
    assert all(isinstance(each.weights, _packed.PackedWeights) for each in parts.products)
    assert device == "cpu" or parts.up.plain.layer(4).kernels[0].layout == layout
    assert own_code_runs(model, lambda: model.generate(**inputs, max_new_tokens=3)) == 0
    assert block.forward.parts() is parts

    for each in (model, twin):
        each.model.layers[0].mlp.up_proj.weight.data.mul_(-2)
    assert_same()
    for each in (model, twin):
        each.model.layers[0].mlp.up_proj.weight.data.add_(2**-6)
    assert_same()
    assert not isinstance(block.forward.parts().up.weights, _packed.PackedWeights)
