"""Operands whose memory is not what they seem to hold."""

import numpy as np
import pytest
import torch
from torch.autograd import forward_ad

import maskforge
from maskforge import InputError
from maskforge.torch import BlockSparseLinear
from support import Foreign, on_each_device

WEIGHTS = np.array([[1, 2, 0, 0], [0, 0, 3, 4]], np.float32)


@pytest.fixture(scope="module")
def a():
    return maskforge.matrix(WEIGHTS)


@on_each_device
def test_a_negated_view_counts_with_its_sign(a, device):
    x, both = (torch._neg_view(torch.ones(size, device=device)) for size in (4, 2))
    assert (a @ x).tolist() == [-3, -7]
    assert a.linear(x, both, residual=both).tolist() == [-5, -9]
    with pytest.raises(InputError, match="negated view"):
        a.linear(x, out=both)


@on_each_device
def test_autograd_sees_that_out_was_written(a, device):
    x, out = torch.ones(4, device=device), torch.ones(2, device=device)
    loss = (torch.ones(2, device=device, requires_grad=True) * out).sum()
    assert a.linear(x, out=out).tolist() == [3, 7]
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    with torch.inference_mode():
        assert a.linear(x, out=torch.empty(2, device=device)).tolist() == [3, 7]


def test_a_tangent_is_not_dropped(a):
    with forward_ad.dual_level(), pytest.raises(InputError, match="tangent"):
        a @ forward_ad.make_dual(torch.ones(4), torch.ones(4))


class Copying(Foreign):
    """Copies unless it is told not to."""

    def __dlpack__(self, copy=None, **options):
        return self.array.__dlpack__(copy=copy is None, **options)


class OnlyCopying(Foreign):
    def __dlpack__(self, copy=None, **options):
        if copy is False:
            raise BufferError("it has to be copied")
        return self.array.__dlpack__(copy=True, **options)


class CopyingRegardless(Foreign):
    def __dlpack__(self, max_version=None):
        return self.array.__dlpack__(copy=True, max_version=max_version)


class Old(Foreign):
    def __dlpack__(self, stream=None):
        return self.array.__dlpack__()


@pytest.mark.parametrize("wrap", [Copying, Old])
def test_out_is_written_itself(a, wrap):
    out = np.zeros(2, np.float32)
    a.linear(np.ones(4, np.float32), out=wrap(out))
    assert out.tolist() == [3, 7]


@pytest.mark.parametrize("wrap", [OnlyCopying, CopyingRegardless])
def test_an_out_that_comes_as_a_copy_is_refused(a, wrap):
    with pytest.raises(InputError, match="in place"):
        a.linear(np.ones(4, np.float32), out=wrap(np.zeros(2, np.float32)))


def test_an_array_of_jax_is_never_changed(a):
    jnp = pytest.importorskip("jax.numpy")
    with pytest.raises(InputError, match="leave out `out`"):
        a.linear(jnp.ones(4), out=jnp.zeros(2))


@on_each_device
def test_a_call_is_checked_anew_when_any_operand_differs_from_the_last(device):
    mask = maskforge.patterns.uniform((32, 48), 16, 0.5)
    layer, x = BlockSparseLinear(mask, device=device), torch.randn(48, device=device)
    bias, unaligned = layer.bias.detach(), torch.randn(49, device=device)[1:]
    weight = layer.weight.detach()

    def run(x, **replaced):
        with torch.no_grad():
            layer(unaligned.clone())
            return torch.func.functional_call(layer, replaced, x)

    for each in (x, unaligned, torch._neg_view(x), x.repeat_interleave(2)[::2], x[None]):
        torch.testing.assert_close(run(each), each @ layer.to_dense().T + bias)
    torch.testing.assert_close(run(x, weight=weight.mT.contiguous().mT), run(x))
    torch.testing.assert_close(run(x, bias=torch._neg_view(bias)), run(x) - 2 * bias)
    layer.bias = None
    with pytest.raises(InputError, match="the bias is"):
        run(x, bias=x)
