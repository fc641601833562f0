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
def test_every_norm_but_the_first_is_deferred(family, device, ended):
    model, twin = fused_and_dense(family, device)
    assert_same(model, twin, prompts(17, 17, 17, device=device))
    assert ended == ["0.up", "1.qkv", "1.up"]
    inputs = prompts(*[4] * 9, device=device) | {"max_new_tokens": 2}
    assert torch.equal(model.generate(**inputs), twin.generate(**inputs))
    assert ended[3:9] == ["0.up", "1.qkv", "1.up"] * 2  # the prompt, and a step


def test_no_norm_begins_where_its_input_may_still_change(ended):
    model, twin = fused_and_dense()
    inputs = prompts(17, 17, 17)

    def steer(_, __, y):
        y.data.add_(1)

    hooks = [each.model.layers[0].register_forward_hook(steer) for each in (model, twin)]
    assert_same(model, twin, inputs)
    assert ended == ["0.up", "1.up"]
    for hook in hooks:
        hook.remove()

    def by_hand(base):
        x = base.embed_tokens(inputs["input_ids"])
        angles = base.rotary_emb(x, torch.arange(17)[None])
        for layer in base.layers:
            x = layer(x, position_embeddings=angles).add_(1)
        return x

    torch.testing.assert_close(by_hand(model.model), by_hand(twin.model), rtol=1e-4, atol=1e-4)
    assert "1.qkv" not in ended


def test_the_next_block_may_change(ended):
    model, twin = fused_and_dense()
    inputs = prompts(17, 17, 17)
    assert_same(model, twin, inputs)
    for each in (model, twin):
        each.model.layers[1].input_layernorm.weight.data.mul_(-2)
    assert_same(model, twin, inputs)
    assert ended.count("1.qkv") == 2
    for each in (model, twin):
        block = each.model.layers[1]
        block.input_layernorm = copy.deepcopy(block.post_attention_layernorm)
    assert_same(model, twin, inputs)
    assert_same(copy.deepcopy(model), twin, inputs)
    mft.unfuse(model)
    assert not any("forward" in vars(each) for each in model.modules())


@on_each_device
def test_quantized_weights_defer_at_one_token_and_are_tuned_so(device, ended, tmp_path):
    maskforge.configure(database=tmp_path / "kernels.db", batches=[], threads=1)
    model = dense_model(device=device, max_position_embeddings=512)
    prune(model)
    mft.quantize(model, "int8", group=32, exclude="lm_head")
    inputs = prompts(1, device=device)
    expected = model(**inputs).logits
    assert not mft.fuse(model).skipped
    mft.tune(model, inputs, effort="quick", progress=False)
    maskforge.configure(on_miss="fail")
    assert not mft.fuse(model).skipped
    ended.clear()
    torch.testing.assert_close(model(**inputs).logits, expected, rtol=1e-4, atol=1e-4)
    assert ended == ["0.up", "1.qkv", "1.up"]


def test_a_model_that_may_not_compile_defers_only_what_is_tuned(ended, tmp_path):
    maskforge.configure(database=tmp_path / "kernels.db", batches=[], threads=1)
    model, twin = fused_and_dense(max_position_embeddings=512)
    mft.tune(model, prompts(1), effort="quick", budget=1, progress=False)
    maskforge.configure(on_miss="fail")
    mft.refresh(model)
    assert_same(model, twin, prompts(17, 17, 17))
    assert not ended
