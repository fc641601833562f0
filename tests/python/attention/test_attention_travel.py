"""Attention's mask goes wherever its model does, and no pass runs under a stale one."""

import copy
import gc
import io
import pickle
import subprocess
import sys
import types
import weakref
from functools import partial

import numpy as np
import pytest
import torch
from torch.utils.checkpoint import checkpoint

import maskforge
import maskforge.torch as mft
from attention_support import flex
from maskforge import patterns
from maskforge.torch import _attention_ops


def uniform(seed):
    return patterns.uniform((60, 60), 16, 0.5, seed=seed)


class Model(torch.nn.Module):
    def __init__(self, mask):
        super().__init__()
        self.mask = mask

    def forward(self, x):
        return mft.attention(x, x, x, self.mask)


def live(seed):
    return Model(mft.AttentionMask(uniform(seed), live=True))


@pytest.fixture
def x():
    return torch.randn(1, 2, 60, 8)


def test_a_live_mask_is_copied_saved_and_loaded(x):
    model, wanted = live(0), Model(uniform(1))(x)
    model(x)
    model.mask.set(uniform(1))
    loaded, written, old = live(2), live(3), live(1)
    loaded.load_state_dict(model.state_dict())
    for name, tensor in written.state_dict().items():
        tensor.copy_(model.state_dict()[name])
    old.load_state_dict({})
    copies = [copy.deepcopy(model), pickle.loads(pickle.dumps(model))]
    model.mask.set(uniform(4))
    for each in (loaded, written, old, *copies):
        assert torch.equal(each(x), wanted)
    smaller = Model(mft.AttentionMask(patterns.causal((32, 32), 16), live=True))
    with pytest.raises(maskforge.InputError, match="grid"):
        smaller.load_state_dict(model.state_dict())


def test_compiled_code_follows_a_live_mask(x):
    torch.compiler.reset()
    models = live(0), live(0)
    compiled = [torch.compile(each, fullgraph=True, backend="aot_eager") for each in models]
    assert torch.equal(compiled[0](x), compiled[1](x))
    models[1].mask.set(uniform(1))
    for seed, each in enumerate(compiled):
        assert torch.equal(each(x), Model(uniform(seed))(x))


def test_an_exported_program_takes_its_masks_along(x, tmp_path):
    model = torch.nn.Sequential(live(0), Model([uniform(1), uniform(2)]))
    torch.export.save(torch.export.export(model, (x,), strict=False), tmp_path / "model.pt2")
    torch.save((x, model(x)), tmp_path / "results.pt")
    script = """
import torch, maskforge, maskforge.torch
others = [maskforge.patterns.uniform((60, 60), 16, 0.5, seed=seed) for seed in range(9, 29)]
x, wanted = torch.load("results.pt")
assert torch.equal(torch.export.load("model.pt2").module()(x), wanted)
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)


def test_a_traced_graph_finds_an_equal_mask_or_refuses(x):
    model = Model(uniform(5))
    wanted, file = model(x), io.BytesIO()
    torch.export.save(torch.export.export(model, (x,), strict=True), file)
    del model
    torch.compiler.reset()
    gc.collect()
    file.seek(0)
    loaded, other = torch.export.load(file).module(), Model(uniform(6))
    with pytest.raises(maskforge.Error, match="not in this process"):
        loaded(x)
    other.mask = uniform(5)
    assert torch.equal(loaded(x), wanted)


def test_compiled_code_keeps_a_mask_only_until_the_backward_pass(x):
    torch.compiler.reset()
    run = torch.compile(lambda x, mask: mft.attention(x, x, x, mask), backend="aot_eager")
    mask = mft.AttentionMask(uniform(7))
    (wanted,) = torch.autograd.grad(Model(mask)(x.requires_grad_()).sum(), x)
    o, held = run(x, mask), weakref.ref(mask)
    del mask
    _attention_ops._latest.clear()
    assert torch.equal(torch.autograd.grad(o.sum(), x)[0], wanted)
    del o
    gc.collect()
    assert held() is None


def offloaded(model, x):
    with torch.autograd.graph.save_on_cpu():
        return model(x)


def compiled(model, x):
    torch.compiler.reset()
    return torch.compile(model, fullgraph=True, backend="aot_eager")(x)


recomputed = partial(checkpoint, use_reentrant=False)


@pytest.mark.parametrize(
    "run", [offloaded, compiled, recomputed, partial(checkpoint, use_reentrant=True)]
)
def test_a_live_mask_that_changes_before_the_backward_pass(x, run):
    model = live(0)
    o = run(model, x.requires_grad_())
    model.mask.set(uniform(1))
    with pytest.raises(maskforge.Error, match="changed"):
        o.sum().backward()
    run(model, x).sum().backward()
    assert torch.equal(x.grad, torch.autograd.grad(Model(uniform(1))(x).sum(), x)[0])


def test_other_masks_that_change_before_the_backward_pass():
    x = torch.randn(1, 2, 64, 8, requires_grad=True)
    ones = torch.ones(4, 4, dtype=torch.bool)
    for run, mask, change in (
        (offloaded, mft.BlockLists.from_layout(ones, 16), lambda it: it.mask.counts.sub_(1)),
        (recomputed, ones.clone(), lambda it: it.mask.tril_()),
        (
            recomputed,
            patterns.causal((64, 64), 16),
            lambda it: setattr(it, "mask", patterns.banded((64, 64), 16, 1)),
        ),
    ):
        model = Model(mask)
        run(model, x).sum().backward()
        o = run(model, x)
        change(model)
        with pytest.raises(maskforge.Error, match="changed"):
            o.sum().backward()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_block_mask_is_never_read_stale(mode):
    x = torch.randn(1, 2, 128, 8)
    with mode():
        array, tensor, table = np.array([50]), torch.tensor(50), torch.full((128,), 50)
        shared, config = np.array([50]), types.SimpleNamespace(window=50)
        view = torch.from_numpy(shared)
        for width, change in (
            (lambda i: int(array[0]), lambda: array.fill(20)),
            (lambda i: view[0], lambda: shared.fill(20)),
            (lambda i: tensor, lambda: tensor.data.fill_(20)),
            (lambda i: table[i], lambda: table.data.fill_(20)),
            (lambda i: getattr(config, "window", 0), lambda: setattr(config, "window", 20)),
        ):
            lists = mft.BlockLists.from_layout(torch.ones(1, 1, 4, 4, dtype=torch.bool), 32)
            mask = flex().BlockMask.from_kv_blocks(
                *lists[:2],
                BLOCK_SIZE=32,
                mask_mod=lambda b, h, i, j, width=width: (i >= j) & (i - j < width(i)),
            )
            for window in (50, 20):
                wanted = mft.attention(x, x, x, is_causal=True, window=window)
                torch.testing.assert_close(mft.attention(x, x, x, mask), wanted)
                change()
        mask.kv_num_blocks.data.zero_()
        assert not mft.attention(x, x, x, mask).any()
