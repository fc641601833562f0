"""A frozen layer computes with the weights that it shows, and thaws as it was."""

import contextlib
import copy

import pytest
import torch
from torch import nn

import maskforge
import maskforge.torch as mft
from maskforge import patterns
from maskforge._layers import Layer
from maskforge.torch import BlockSparseLinear
from support import OTHER, RAGGED

MASK = patterns.uniform((64, 64), 16, 0.5)

WRITES = {
    "in place": lambda layer: layer.weight.mul_(2),
    "data": lambda layer: layer.weight.data.mul_(2),
    "view": lambda layer: layer.weight.data.view(-1)[5:].zero_(),
    "state dict": lambda layer: layer.state_dict()["weight"].mul_(2),
    "numpy": lambda layer: layer.weight.numpy().fill(0.5),
    "new data": lambda layer: setattr(layer.weight, "data", layer.weight.data * 2),
    "transposed": lambda layer: setattr(layer.weight, "data", layer.weight.data.mT),
    "parameter": lambda layer: setattr(layer, "weight", nn.Parameter(layer.weight * 2, False)),
}


def check(layer, autocast):
    """Autocast needs a second copy of the values."""
    x = torch.randn(4, 64).bfloat16().float()
    with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
        y = layer(x)
    wanted = x @ layer.to_dense().to(y.dtype).float().T
    torch.testing.assert_close(y, wanted.to(y.dtype))


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.inference_mode])
def test_every_write_is_followed(write, autocast, mode):
    with mode():
        layer = BlockSparseLinear(MASK, bias=False).freeze()
        for _ in range(2):
            check(layer, autocast)
            WRITES[write](layer)
        check(layer, autocast)


def test_a_write_through_an_older_array_is_followed():
    layer = BlockSparseLinear(MASK, bias=False).freeze()
    check(layer, autocast=True)
    array = layer.weight.numpy()
    for _ in range(2):
        check(layer, autocast=True)
        array *= 2


def test_values_are_packed_again_only_after_a_write(monkeypatch):
    layer, packs = BlockSparseLinear(MASK, bias=False).freeze(), []
    check(layer, autocast=True)
    pack = Layer.pack
    monkeypatch.setattr(Layer, "pack", lambda *given: packs.append(pack(*given)))
    for _ in range(2):
        with torch.autocast("cpu", torch.bfloat16):
            layer(torch.randn(64, requires_grad=True)).sum().backward()
        copy.deepcopy(layer.state_dict())
    assert not packs
    maskforge.configure(on_miss="fail")
    layer.weight.mul_(2)
    for _ in range(2):
        check(layer, autocast=True)
    assert len(packs) == 1


def test_a_fixed_weight_stays_fixed():
    layer = BlockSparseLinear(MASK).requires_grad_(False)
    assert not layer.freeze().unfreeze().weight.requires_grad


@pytest.mark.parametrize("gated", [False, True])
def test_training_goes_on_as_if_the_layer_had_not_been_frozen(gated):
    first = BlockSparseLinear(RAGGED, capacity=16)
    if gated:
        mft.add_gates(first)
    layers = first, copy.deepcopy(first)
    optimizers = [torch.optim.Adam(each.parameters(), 0.1) for each in layers]
    for x in torch.randn(3, 4, 27):
        for layer, optimizer in zip(layers, optimizers, strict=True):
            optimizer.zero_grad()
            layer(x).square().sum().backward()
            optimizer.step()
            layer.set_mask(OTHER)
        torch.testing.assert_close(first.freeze()(x), layers[1](x))
        first.unfreeze()
        torch.testing.assert_close(first.state_dict(), layers[1].state_dict(), rtol=0, atol=0)


def test_values_that_were_written_while_frozen_stay_when_it_thaws():
    layer = BlockSparseLinear(RAGGED, capacity=16)
    mft.add_gates(layer)
    layer.weight_gates.data *= 3
    layer.freeze().weight.mul_(2)
    wanted = layer.to_dense()
    assert torch.equal(layer.unfreeze().to_dense(), wanted)
    assert layer.capacity == 16 and layer.weight_gates.requires_grad


def test_a_state_dict_from_before_stays_whole():
    layer, other = BlockSparseLinear(RAGGED), BlockSparseLinear(RAGGED)
    layer.set_mask(OTHER)
    wanted = layer.to_dense()
    for change in (layer.freeze, layer.unfreeze, layer.double):
        state = layer.state_dict()
        change()
        other.load_state_dict(state)
        assert torch.equal(other.to_dense(), wanted)
