"""Fused blocks compute what their own code does, whatever happens to the model."""

import copy
import gc
import io
import weakref
from unittest.mock import patch

import pytest
import safetensors.torch
import torch
import transformers
from fused_support import (
    DECODERS,
    ENCODERS,
    dense_model,
    fused_and_dense,
    own_code_runs,
    prompts,
    prune,
)
from torch import nn
from torch.nn import functional as F

import maskforge
import maskforge.torch as mft
from maskforge.torch._fused import _causal
from maskforge.torch._tracking._writes import Snapshot
from support import needs_gpu, on_each_device

SDPA = F.scaled_dot_product_attention


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


def inputs_of(family, device, padded):
    if family == "vit":
        return {"pixel_values": torch.randn(3, 3, 32, 32, device=device)}
    return prompts(17, 9 if padded else 17, 12 if padded else 17, device=device)


def outputs(model, inputs, **more):
    """Those of padding mean nothing."""
    found = model(**inputs, **more)[0]
    return found[inputs["attention_mask"].bool()] if "attention_mask" in inputs else found


def assert_same(model, twin, inputs=None, **more):
    inputs = inputs or prompts(17, 9, 12)
    torch.testing.assert_close(
        outputs(model, inputs, **more), outputs(twin, inputs, **more), rtol=1e-4, atol=1e-4
    )


@on_each_device
@pytest.mark.parametrize("family", [*DECODERS, *ENCODERS])
def test_each_family_gives_its_own_outputs(family, device):
    model, twin = fused_and_dense(family, device)
    for padded in (False, True):
        inputs = inputs_of(family, device, padded)
        assert_same(model, twin, inputs)
        assert own_code_runs(model, lambda inputs=inputs: model(**inputs)) == 0


@on_each_device
@pytest.mark.parametrize("family", ["qwen3", "bert"])
def test_the_error_in_bf16_is_within_twice_the_unfused_models(family, device):
    model, twin = fused_and_dense(family, device)
    model.bfloat16()
    for inputs in (prompts(40, 30, device=device), prompts(1, device=device)):
        exact = outputs(twin.bfloat16().float(), inputs)
        errors = [(outputs(each, inputs) - exact).norm() for each in (model, twin.bfloat16())]
        assert errors[0] < 2 * errors[1]
        assert own_code_runs(model, lambda inputs=inputs: model(**inputs)) == 0


@on_each_device
def test_long_prompts_take_our_attention(device, monkeypatch, tmp_path):
    monkeypatch.setattr(_causal, "_LONG", 20)
    monkeypatch.setattr("maskforge.torch._attention_mask._SHORTEST_FULL", 128)
    monkeypatch.setattr(_causal, "_is_faster", lambda *_: True)
    maskforge.configure(database=tmp_path / "kernels.db")
    model, twin = fused_and_dense("llama", device)
    dtype = torch.bfloat16 if device == "cuda" else torch.float32
    model.to(dtype)
    twin.to(dtype).float()
    rounded = copy.deepcopy(twin).to(dtype)

    def theirs_runs(tokens, **more):
        inputs = prompts(tokens, tokens, device=device)
        exact = outputs(twin, inputs, **more)
        limit = 2 * (outputs(rounded, inputs, **more) - exact).norm() + 1e-5 * exact.norm()
        with patch.object(F, "scaled_dot_product_attention", wraps=SDPA) as theirs:
            assert (outputs(model, inputs, **more) - exact).norm() < limit
        return theirs.called

    assert theirs_runs(19)
    assert not theirs_runs(150)
    assert not theirs_runs(150, use_cache=False)
    assert theirs_runs(150, is_causal=False)
    wider = transformers.DynamicCache(config=model.config)
    wider.early_initialization(2, 1, 64, torch.float64, device)
    with pytest.raises(RuntimeError, match="dtype"):
        model(**prompts(150, 150, device=device), past_key_values=wider)
    if dtype is torch.float32:
        call = prompts(150, 150) | {"max_new_tokens": 3}
        assert torch.equal(model.generate(**call), twin.generate(**call))
    mft.tune(model, prompts(30, 30, device=device), effort="quick", budget=1, progress=False)
    maskforge.configure(on_miss="fail")
    mft.refresh(model)
    assert not theirs_runs(31)
    assert theirs_runs(300)


@on_each_device
def test_dense_layers_fuse_too(device):
    model = dense_model(device=device)
    twin = copy.deepcopy(model)
    assert not mft.fuse(model).skipped
    assert_same(model, twin, prompts(17, 9, 12, device=device))


@on_each_device
def test_quantized_layers_fuse_too(device):
    model, twin = dense_model("qwen2", device), dense_model("qwen2", device)
    twin.load_state_dict(model.state_dict())
    for name, mask in prune(model).converted.items():
        layer = model.get_submodule(name)
        own = mft.QuantizedLinear.from_dense(
            layer.to_dense(), mask, layer.bias, quantization="int4", group=32, zero_points=True
        )
        model.set_submodule(name, own)
        twin.get_submodule(name).weight.copy_(torch.tensor(own.matrix.dequantize().toarray()))
    assert not mft.fuse(model).skipped
    inputs = prompts(17, 9, 12, device=device)
    assert_same(model, twin, inputs)
    assert torch.equal(*(each.generate(**inputs, max_new_tokens=5) for each in (model, twin)))


def test_there_is_one_copy_under_the_unfused_names(tmp_path):
    model = dense_model("qwen2")
    prune(model)
    before = {name: each.clone() for name, each in model.state_dict().items()}
    assert not mft.fuse(model).skipped
    model(**prompts(17, 9, 12))
    state = model.state_dict()
    assert [*state] == [*before] and all(torch.equal(state[name], before[name]) for name in state)
    storages = {
        each.untyped_storage().data_ptr(): each.untyped_storage().nbytes()
        for each in model.parameters()
    }
    assert sum(storages.values()) == sum(each.nbytes for each in model.parameters())

    mft.save(model, tmp_path / "model.safetensors")
    loaded = dense_model("qwen2")
    mft.load(loaded, tmp_path / "model.safetensors")
    mft.densify(loaded)
    assert_same(model, loaded)
    former = weakref.ref(model.model.layers[0].mlp.up_proj.weight.untyped_storage())
    del state
    model.double()
    gc.collect()
    assert former() is None


def test_a_dense_fused_model_is_saved_whole(tmp_path):
    model = dense_model()
    assert not mft.fuse(model).skipped
    model.save_pretrained(tmp_path)
    assert_same(model, transformers.AutoModelForCausalLM.from_pretrained(tmp_path))
    safetensors.torch.save_model(model, tmp_path / "whole")
    assert safetensors.torch.load_file(tmp_path / "whole").keys() == model.state_dict().keys()


def test_norms_of_pytorch_fuse_if_they_have_an_epsilon():
    model = dense_model()
    for block, epsilon in zip(model.model.layers, (1e-3, None), strict=True):
        block.input_layernorm = nn.RMSNorm(128, epsilon)
    twin = copy.deepcopy(model)
    assert mft.fuse(model).skipped == {"model.layers.1": "a norm has no positive epsilon"}
    assert_same(model, twin)


def test_it_follows_writes_new_masks_and_copies():
    model, twin = fused_and_dense()
    for each in (model, twin):
        each.model.layers[0].self_attn.k_proj.weight.data.mul_(2)
        each.model.layers[1].input_layernorm.weight = nn.Parameter(torch.full((128,), 0.5))
        each.model.layers[1].mlp.act_fn = nn.GELU()
    assert_same(model, twin)

    other, twin = fused_and_dense()
    model.model.layers[1].mlp.act_fn = nn.SiLU()
    model.load_state_dict(other.state_dict())
    assert_same(model, twin)
    file = io.BytesIO()
    torch.save(model, file)
    file.seek(0)
    for duplicate in (copy.deepcopy(model), torch.load(file, weights_only=False)):
        model.model.layers[0].mlp.down_proj.weight.data.zero_()
        assert_same(duplicate, twin)
        assert own_code_runs(duplicate, lambda own=duplicate: own(**prompts(17, 9, 12))) == 0


def test_what_needs_more_runs_the_blocks_own_code():
    model, twin = fused_and_dense()
    inputs = prompts(17, 9, 12)
    states = [each(**inputs, output_hidden_states=True).hidden_states for each in (model, twin)]
    torch.testing.assert_close(states[0][1][0], states[1][1][0], rtol=1e-4, atol=1e-4)
    assert own_code_runs(model, lambda: model(**inputs)) == 0

    for each in (model, twin):
        each.set_attn_implementation("eager")
    assert_same(model, twin)
    weights = [each(**inputs, output_attentions=True).attentions for each in (model, twin)]
    torch.testing.assert_close(weights[0][1][0], weights[1][1][0], rtol=1e-4, atol=1e-4)
    with torch.enable_grad():
        for each in (model, twin):
            outputs(each, inputs).square().sum().backward()
    torch.testing.assert_close(
        *(each.model.embed_tokens.weight.grad for each in (model, twin)), rtol=1e-3, atol=1e-2
    )
    for each in (model, twin):
        each.model.layers[0].mlp.register_forward_hook(lambda module, x, y: 2 * y)
    assert_same(model, twin)
    mft.unfuse(model)
    assert all(each.untyped_storage().resizable() for each in model.parameters())
    assert "generate" not in vars(model) and own_code_runs(model, lambda: model(**inputs)) == 14


def test_an_old_transformers_is_refused(monkeypatch):
    model = dense_model(num_hidden_layers=1)
    monkeypatch.setattr("transformers.__version__", "4.57.6")
    with pytest.raises(maskforge.InputError, match="transformers 5.17 or later, and not 4.57.6"):
        mft.fuse(model)


def test_dropout_is_not_lost():
    model, _ = fused_and_dense("bert")
    inputs = prompts(17, 9, 12)
    assert own_code_runs(model.train(), lambda: model(**inputs)) == 12


def test_a_changed_architecture_is_left_alone(monkeypatch):
    source = transformers.models.llama.modeling_llama

    class Scaled(source.LlamaRMSNorm):
        def forward(self, x):
            return 1.001 * super().forward(x)

    model = dense_model(num_hidden_layers=4)
    prune(model)
    first, second, third, _ = model.model.layers
    first.input_layernorm = Scaled(128)
    second.mlp.act_fn = nn.Tanh()
    mft.densify(third.self_attn)
    mft.sparsify(third.self_attn, block=32, density=0.5, include="q_proj")
    report = mft.fuse(model)
    assert report.fused == ["model.layers.3"] and not first.mlp.up_proj.frozen
    for words in (
        "input_layernorm is a Scaled",
        "activation, Tanh",
        "only some layers",
        "not all blocks",
    ):
        assert words in str(report)

    def interleaved(x):
        return torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2)

    monkeypatch.setattr(source, "rotate_half", interleaved)
    for dtype in (torch.float32, torch.bfloat16):
        assert "differs by" in mft.fuse(model.to(dtype)).skipped["model.layers.3"]
    with pytest.raises(maskforge.InputError, match="no block to fuse"):
        mft.fuse(nn.Sequential(nn.Linear(2, 2)))


def test_tuning_serves_a_model_that_may_not_compile(tmp_path, capsys):
    maskforge.configure(database=tmp_path / "kernels.db", batches=[], threads=1)
    model = dense_model(num_hidden_layers=1, max_position_embeddings=512)
    prune(model)
    mft.fuse(model)
    inputs = prompts(40)
    expected = model.generate(**inputs, max_new_tokens=4)
    model.generation_config.stop_strings = ["the timing has no tokenizer"]
    results = mft.tune(model, inputs, effort="quick")
    model.generation_config.stop_strings = None
    assert {(each.product, each.batch) for each in results} == {
        ("forward", 1),
        ("forward", 64),
        ("decode", 1),
    }
    assert "a generated token takes" in capsys.readouterr().err
    maskforge.configure(on_miss="fail")
    assert not mft.fuse(model).skipped
    assert torch.equal(model.generate(**inputs, max_new_tokens=4), expected)
    assert model(**prompts(300, 200)).logits.isfinite().all()


@needs_gpu
def test_a_graph_of_fused_blocks_follows_writes_and_refuses_moves():
    model, twin = fused_and_dense("bert", "cuda")
    tokens, graph = prompts(17, 17, device="cuda")["input_ids"], torch.cuda.CUDAGraph()
    model(tokens)
    with torch.cuda.graph(graph):
        result = model(tokens)[0]
    for each in (model, twin):
        each.encoder.layer[0].output.dense.weight.mul_(2)
    graph.replay()
    torch.testing.assert_close(result, twin(tokens)[0], rtol=1e-3, atol=1e-3)
    model.half()
    with pytest.raises(maskforge.Error, match="capture it again"):
        graph.replay()


@pytest.mark.parametrize(
    "change",
    [
        lambda output: output.half(),
        lambda output: setattr(output, "LayerNorm", nn.LayerNorm(128)),
        lambda output: setattr(output.LayerNorm, "bias", nn.Parameter(torch.zeros(128))),
        lambda output: output.dense.unfreeze(),
        lambda output: output.dense.load_state_dict(
            fused_and_dense("bert")[0].encoder.layer[0].output.dense.state_dict()
        ),
    ],
)
def test_what_spares_a_graph_its_checks_ends_with_a_change(change):
    block, snapshot = fused_and_dense("bert")[0].encoder.layer[0], Snapshot()
    assert block.forward._witness(snapshot)
    snapshot.complete()
    block.output.dense.weight.mul_(2)
    assert snapshot.holds()
    change(block.output)
    assert not snapshot.holds()


def test_a_prompt_leaves_the_cache_that_its_own_code_would():
    model, twin = fused_and_dense("qwen3")
    inputs, token = prompts(17, 17), prompts(1, 1)["input_ids"]
    results = []
    for each in (model, twin):
        cache = each(**inputs).past_key_values
        logits = each(token, past_key_values=cache).logits
        results.append((logits, cache.layers[1].keys, cache.layers[1].values))
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-3)
