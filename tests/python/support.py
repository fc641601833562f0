"""What several test files use. It needs no more than the GPU tests do."""

import copy

import pytest
import torch
from torch import nn

import maskforge.torch as mft
from maskforge import patterns

# Both edges are ragged.
RAGGED = patterns.uniform((22, 27), (4, 8), 0.5, seed=1)
OTHER = patterns.uniform((22, 27), (4, 8), 0.5, seed=2)

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="it needs a GPU")
on_each_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])


def elements(mask, device="cpu"):
    """True at each element of a stored block."""
    grid = torch.from_numpy(mask.to_grid()).to(device)
    whole = grid.repeat_interleave(mask.block[0], 0).repeat_interleave(mask.block[1], 1)
    return whole[: mask.shape[0], : mask.shape[1]]


def as_dense(values, mask):
    """BSR values as a matrix, by other means than the package's."""
    (rows, cols), (height, width) = mask.grid, mask.block
    tiles = values.new_zeros(rows, cols, height, width)
    tiles[torch.from_numpy(mask.to_grid()).to(values.device)] = values.detach()[: mask.blocks]
    return tiles.transpose(1, 2).flatten(2).flatten(0, 1)[: mask.shape[0], : mask.shape[1]]


def dense_of(layer, items=None):
    """The layer's weight, or what has the same shape, as a matrix."""
    return as_dense((layer.weight if items is None else items)[layer.slots], layer.mask)


def products(layer, x, dy, run=None):
    """y, dx, dW as a matrix, and the bias's gradient."""
    x = x.detach().requires_grad_()
    y = (run or layer)(x)
    dx, dw, db = torch.autograd.grad(y, (x, layer.weight, layer.bias), dy)
    return y.detach(), dx, dense_of(layer, dw), db


def masked_dense_products(layer, x, dy):
    """The same in float64, from operands that are rounded to the type of dy."""
    weight, bias, x = (
        each.detach().to(dy.dtype).double().requires_grad_()
        for each in (dense_of(layer), layer.bias, x)
    )
    y = nn.functional.linear(x, weight * elements(layer.mask, x.device), bias)
    return y.detach(), *torch.autograd.grad(y, (x, weight, bias), dy.double())


def assert_near(got, wanted, dtype):
    """Within one rounding to the type, and the error of sums in float32 or wider."""
    sums = 1e-13 if dtype == torch.float64 else 2e-5
    scale = float(wanted.detach().abs().max()) if wanted.numel() else 0
    torch.testing.assert_close(
        got.double(), wanted.double(), rtol=torch.finfo(dtype).eps, atol=sums * scale
    )


def assert_matches_masked_dense(layer, x, dy, run=None):
    pairs = zip(products(layer, x, dy, run), masked_dense_products(layer, x, dy), strict=True)
    for got, wanted in pairs:
        assert_near(got, wanted, dy.dtype)


def dense_twin(model):
    twin = copy.deepcopy(model)
    mft.densify(twin)
    return twin


def mlp(*sizes, bias=True, dtype=torch.float32):
    layers = [nn.Linear(a, b, bias, dtype=dtype) for a, b in zip(sizes, sizes[1:], strict=False)]
    return nn.Sequential(*[each for layer in layers for each in (layer, nn.ReLU())][:-1])


def misaligned(tensor):
    """A copy at an odd address, as when it is mapped from some safetensors files."""
    memory = bytearray(tensor.nbytes + 1)
    return torch.frombuffer(memory, dtype=tensor.dtype, offset=1).view(tensor.shape).copy_(tensor)


class Foreign:
    """An array that speaks nothing but DLPack."""

    def __init__(self, array):
        self.array = array

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()
