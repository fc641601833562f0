"""A norm that one product begins and the next ends gives what the whole norm gives."""

import copy

import pytest
import torch
from fused_support import dense_model, fused_and_dense, prompts, prune

import maskforge
import maskforge.torch as mft
from maskforge.torch._fused import _deferred
from maskforge.torch._fused._product import Product
from support import on_each_device


@pytest.fixture(autouse=True)
def ended(monkeypatch):
    """The products that have ended a norm. For these tests, f32 and the CPU defer too."""
    everywhere = {("cpu", torch.float32), ("cuda", torch.float32), *_deferred._DEFERRING}
    monkeypatch.setattr(_deferred, "_DEFERRING", everywhere)
    seen, call = [], Product.__call__

    def noting(product, *operands, deferred=None, **more):
        if deferred is not None and product.norms_x:
            seen.append(product._settings["name"].removeprefix("model.layers."))
        return call(product, *operands, deferred=deferred, **more)

    monkeypatch.setattr(Product, "__call__", noting)
    with torch.no_grad():
        yield seen


def assert_same(model, twin, inputs):
    got, expected = (each(**inputs).logits for each in (model, twin))
    torch.testing.assert_close(got, expected, rtol=1e-4, atol=1e-4)


@on_each_device
@pytest.mark.parametrize("family", ["llama", "qwen2"])
def test_generate_defers_every_norm_but_the_first(family, device, ended):
    model, twin = fused_and_dense(family, device)
    assert_same(model, twin, prompts(7, 7, 7, device=device))
    assert ended == ["0.up", "1.up"]
    ended.clear()
    inputs = prompts(*[3] * 9, device=device) | {"max_new_tokens": 2}
    assert torch.equal(model.generate(**inputs), twin.generate(**inputs))
    assert ended[:6] == ["0.up", "1.qkv", "1.up"] * 2  # the prompt, and a step


@on_each_device
def test_a_step_follows_the_next_blocks_norm(device):
    model, twin = fused_and_dense(device=device)
    inputs = prompts(*[3] * 9, device=device) | {"max_new_tokens": 4}
    first = model.generate(**inputs)
    for each in (model, twin):
        each.model.layers[1].input_layernorm.weight.data.mul_(-2)
    assert torch.equal(model.generate(**inputs), twin.generate(**inputs))
    assert not torch.equal(model.generate(**inputs), first)
    for each in (model, twin):
        block = each.model.layers[1]
        block.input_layernorm = copy.deepcopy(block.post_attention_layernorm)
    assert torch.equal(model.generate(**inputs), twin.generate(**inputs))


@on_each_device
def test_quantized_weights_defer_at_one_token_and_are_tuned_so(device, ended, tmp_path):
    maskforge.configure(database=tmp_path / "kernels.db", batches=[], threads=1)
    model = dense_model(device=device, max_position_embeddings=512)
    prune(model)
    mft.quantize(model, "int8", group=32, exclude="lm_head")
    inputs = prompts(1, device=device)
    expected, tokens = model(**inputs).logits, model.generate(**inputs, max_new_tokens=3)
    assert not mft.fuse(model).skipped
    mft.tune(model, inputs, effort="quick", progress=False)
    maskforge.configure(on_miss="fail")
    assert not mft.fuse(model).skipped
    torch.testing.assert_close(model(**inputs).logits, expected, rtol=1e-4, atol=1e-4)
    ended.clear()
    assert torch.equal(model.generate(**inputs, max_new_tokens=3), tokens)
    assert ended[:3] == ["0.up", "1.qkv", "1.up"]
    assert model(**prompts(40, device=device)).logits.isfinite().all()


def test_a_model_that_may_not_compile_defers_only_what_is_tuned(ended, tmp_path):
    maskforge.configure(database=tmp_path / "kernels.db", batches=[], threads=1)
    model, twin = fused_and_dense(max_position_embeddings=512)
    mft.tune(model, prompts(1), effort="quick", budget=1, progress=False)
    maskforge.configure(on_miss="fail")
    mft.refresh(model)
    assert_same(model, twin, prompts(7, 7, 7))
    assert not ended
