"""However an average or a backup is written, it is right under new masks, or refused."""

import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import maskforge
import maskforge.torch as mft
from maskforge import patterns
from maskforge.torch import BlockSparseLinear
from support import elements, on_each_device

MASKS = [patterns.uniform((64, 64), 8, 0.5, seed=seed) for seed in range(4)]


def trained(device="cpu"):
    layer = BlockSparseLinear(MASKS[0], device=device)
    optimizer = torch.optim.Adam(layer.parameters(), 1e-3)

    def step():
        optimizer.zero_grad()
        (layer(torch.randn(8, 64, device=device)) - 1).square().mean().backward()
        optimizer.step()

    step()
    return layer, step


def with_state_dict(average, layer):
    for name, own in average.named_parameters():
        own.mul_(0.9).add_(layer.state_dict()[name], alpha=0.1)


def in_two_passes(average, layer):
    torch._foreach_mul_([*average.parameters()], 0.9)
    torch._foreach_add_([*average.parameters()], [*layer.parameters()], alpha=0.1)


def by_loading(average, layer, integers_of):
    own, theirs = average.state_dict(), layer.state_dict()
    blend = {key: own[key].lerp(theirs[key], 0.1) for key in ("weight", "bias")}
    average.load_state_dict(integers_of.state_dict() | blend)


def built_apart(layer):
    twin = BlockSparseLinear(layer.mask)
    twin.weight.data.copy_(layer.weight)
    return twin


@pytest.mark.parametrize("make", [copy.deepcopy, built_apart])
@pytest.mark.parametrize(
    "update",
    [
        with_state_dict,
        in_two_passes,
        lambda average, layer: by_loading(average, layer, average),
        lambda average, layer: by_loading(average, layer, layer),
    ],
)
def test_an_average_by_hand_follows_new_masks(make, update):
    layer, step = trained()
    average, wanted = make(layer), layer.to_dense().detach()
    for mask in MASKS:
        layer.set_mask(mask)
        step()
        with torch.no_grad():
            update(average, layer)
            wanted = wanted.lerp(layer.to_dense(), 0.1) * elements(mask)
    assert average.mask == MASKS[-1]
    torch.testing.assert_close(average.to_dense(), wanted, rtol=0, atol=1e-6)


def test_a_new_layer_takes_the_weight_of_one_that_has_left_bsr_order():
    layer, step = trained()
    layer.set_mask(MASKS[1])
    step()
    assert torch.equal(built_apart(layer).to_dense(), layer.to_dense())


@on_each_device
@pytest.mark.parametrize("use", ["forward", "to_dense", "state_dict"])
@pytest.mark.parametrize("share", [1, 0.7])
def test_values_from_before_a_change_are_refused(device, use, share):
    layer, step = trained(device)
    shadow = layer.weight.detach().clone()
    for mask in MASKS[1:3]:
        layer.set_mask(mask)
        step()
    own, wanted = layer.weight.detach().clone(), layer.to_dense().detach()
    layer.weight.data.lerp_(shadow, share)
    arguments = [torch.ones(64, device=device)] if use == "forward" else []
    with pytest.raises(maskforge.Error, match="from before its mask"):
        getattr(layer, use)(*arguments)
    layer.weight.data.copy_(own)
    assert torch.equal(layer.to_dense(), wanted)


def test_values_from_before_freezing_are_refused_unless_they_are_meant():
    layer, step = trained()
    layer.set_mask(MASKS[1])
    for _ in range(3):
        step()
    shadow = layer.weight.detach().clone()
    layer.freeze().weight.data.copy_(shadow)
    with pytest.raises(maskforge.Error, match="from before its mask"):
        layer.to_dense()
    layer.set_mask(layer.mask)
    assert torch.equal(layer.state_dict()["weight"], shadow)


@pytest.mark.parametrize("values", ["tiled", "random", "descent"])
def test_other_writes_after_a_change_are_taken(values):
    layer, x = BlockSparseLinear(MASKS[0], False), torch.randn(4, 64)
    tile = torch.randn(8, 8)
    if values == "tiled":
        layer.weight.data.copy_(tile)
    for mask in MASKS[1:]:
        layer.set_mask(mask)
        for _ in range(5):
            (gradient,) = torch.autograd.grad(layer(x).square().sum(), layer.weight)
            new = {"tiled": tile, "random": torch.randn_like(gradient)}
            layer.weight.data.copy_(new.get(values, layer.weight - 0.01 * gradient))
            torch.testing.assert_close(layer(x), x @ layer.to_dense().T, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("compiled", [False, True])
def test_the_first_backward_pass_through_an_updated_average_is_right(compiled):
    layer = BlockSparseLinear(MASKS[0], False)
    average, x = copy.deepcopy(layer), torch.randn(4, 64, requires_grad=True)
    run = torch.compile(average, backend="aot_eager", fullgraph=True) if compiled else average
    run(x).sum().backward()
    layer.set_mask(MASKS[1])
    average.weight.data.lerp_(layer.weight, 0.1)
    if compiled and torch.__version__ < "2.5":  # its operations hide when the pass began
        with pytest.raises(maskforge.Error, match="run the forward pass again"):
            run(x).sum().backward()
    (gradient,) = torch.autograd.grad(run(x).sum(), x)
    assert average.mask == MASKS[1]
    torch.testing.assert_close(gradient, average.to_dense().sum(0).expand(4, -1))


@pytest.mark.parametrize("quantization", ["int8", "int4"])
def test_an_average_of_buffers_leaves_quantized_codes_as_they_are(quantization):
    mask, x = patterns.uniform((128, 128), 64, 0.5), torch.randn(4, 128)
    weight = maskforge.matrix(
        np.random.default_rng(0).normal(size=(2, 64, 64)).astype("f4"), mask=mask
    )
    layer = mft.QuantizedLinear(maskforge.quantize(weight, quantization, group=64))
    average = AveragedModel(nn.Sequential(layer), None, None, get_ema_multi_avg_fn(0.9), True)
    for _ in range(30):
        average.update_parameters(nn.Sequential(layer))
    torch.testing.assert_close(average(x), layer(x))
