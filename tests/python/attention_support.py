"""Attention by plain PyTorch, and the comparison with it."""

import math

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from maskforge import Mask, patterns
from support import elements

GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
DEVICES = ["cpu", pytest.param("cuda", marks=GPU)]

# Most tests share these, and so their kernels.
HEADS, KEY_HEADS, SIZE = 4, 2, 64
MASK = patterns.uniform((256, 256), 64, 0.6, seed=3)


def flex():
    """It skips the test before PyTorch 2.5."""
    return pytest.importorskip("torch.nn.attention.flex_attention")


def operands(device, queries=256, keys=256, sequences=2, dtype=torch.bfloat16, size=SIZE):
    shapes = (HEADS, queries), (KEY_HEADS, keys), (KEY_HEADS, keys)
    return [torch.randn(sequences, *shape, size, device=device).to(dtype) for shape in shapes]


def shown_by(masks, queries=256, keys=256, causal=False, window=None, sinks=0, shift=0):
    """(heads, queries, keys), with query i at position i + shift."""
    masks = [masks] if isinstance(masks, Mask) else masks
    shown = torch.stack([elements(mask)[:queries, :keys] for mask in masks])
    key = torch.arange(keys)
    back = torch.arange(queries)[:, None] + shift - key
    shown &= (back >= 0) | (not causal)
    shown &= (back.abs() < (window or math.inf)) | (key < sinks)
    return shown.repeat_interleave(HEADS // len(masks), 0)


def _for_each_head(tensor, like):
    return tensor.repeat_interleave(like.shape[-3] // tensor.shape[-3], -3)


def plain(q, k, v, shown, scale=None):
    """O and the log-sum-exp in float64."""
    q, k, v = (_for_each_head(each.double(), q) for each in (q, k, v))
    shown = shown.to(q.device)
    scores = q @ k.mT * (q.shape[-1] ** -0.5 if scale is None else scale)
    scores = scores.masked_fill(~shown, -1e300)
    sees = shown.any(-1)
    return scores.softmax(-1) @ v * sees[..., None], scores.logsumexp(-1).where(sees, -math.inf)


def pytorchs(q, k, v, shown, scale=None):
    """Some of its kernels give NaN for a query without keys."""
    shown = shown.to(q.device)
    sees = shown.any(-1, keepdim=True)
    mask = (shown | ~sees).expand(*q.shape[:-1], -1).contiguous()
    k, v = _for_each_head(k, q), _for_each_head(v, q)
    with sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION if q.is_cuda else SDPBackend.FLASH_ATTENTION):
        return scaled_dot_product_attention(q, k, v, mask, scale=scale) * sees


def with_gradients(run, inputs, d_o):
    inputs = [each.detach().requires_grad_() for each in inputs]
    o = run(*inputs)
    return o.detach(), *torch.autograd.grad(o, inputs, d_o.to(o.dtype))


def assert_as_good(got, theirs, exact):
    """Within twice the error of PyTorch's, in norm."""
    assert got.shape == theirs.shape and got.dtype == theirs.dtype
    assert (got.double() - exact).norm() <= 2 * (theirs.double() - exact).norm()


def assert_as_good_as_pytorch(run, inputs, shown, scale=None, dtype=None):
    """For the result and all three gradients. `dtype` is that of autocast."""
    rounded = [each.to(dtype or each.dtype) for each in inputs]
    d_o = torch.randn_like(rounded[0])
    ours = [each.to(d_o.dtype) for each in with_gradients(run, inputs, d_o)]
    theirs = with_gradients(lambda *qkv: pytorchs(*qkv, shown, scale), rounded, d_o)
    wide = [each.double() for each in rounded]
    exact = with_gradients(lambda *qkv: plain(*qkv, shown, scale)[0], wide, d_o)
    for triple in zip(ours, theirs, exact, strict=True):
        assert_as_good(*triple)


def paged(k, v, page_size):
    """The pages of K and of V in a random order, and their table."""
    sequences, _, keys, _ = k.shape
    order = torch.randperm(sequences * keys // page_size, device=k.device)
    pages = [each.transpose(1, 2).unflatten(1, (-1, page_size)).flatten(0, 1) for each in (k, v)]
    return *(each[order].contiguous() for each in pages), order.argsort().int().view(sequences, -1)


def assert_decoded(o, q, k, v, lengths, masks, **edges):
    """The masks are square."""
    shown = shown_by(masks, causal=True, **edges)
    shown = torch.stack([shown[:, n - q.shape[2] : n] for n in lengths.tolist()])
    assert_as_good(o, pytorchs(q, k, v, shown), plain(q, k, v, shown)[0])
