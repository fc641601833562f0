"""`save_pretrained`, `from_pretrained`, and `mft.load` on what they write."""

import json
import shutil

import pytest
import safetensors.torch
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import maskforge
import maskforge.torch as mft
from maskforge import InputError, patterns
from support import dense_twin, on_each_device

transformers = pytest.importorskip("transformers", "5.17")
from architectures import BLOCK, TOKENS, auto_class, new_model, output  # noqa: E402

import maskforge.transformers  # noqa: E402


def sparse_model(name="llama", **options):
    model = new_model(name)
    mft.sparsify(model, BLOCK, 0.5, **options)
    return model


def from_pretrained(folder, **options):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, **options)


@pytest.mark.parametrize("name", ["llama", "vit", "mixtral", "marian"])
@pytest.mark.parametrize(
    ("device", "file"), [("cpu", ""), ("meta", "model.safetensors.index.json")]
)
def test_load_takes_folders_indices_and_empty_models(tmp_path, name, device, file):
    saved = sparse_model(name)
    saved.save_pretrained(tmp_path, max_shard_size="10KB")
    with torch.device(device):
        model = new_model(name, seed=1)
    mft.load(model, tmp_path / file)
    assert torch.equal(output(model), output(saved))


@pytest.mark.parametrize("name", ["vit", "mixtral"])
def test_a_checkpoint_with_former_names_and_no_format_in_its_config(tmp_path, name):
    """As release 0.1 saved it, where experts stayed dense."""
    saved = sparse_model(name, exclude="*.experts" if name == "mixtral" else ())
    del saved.config.quantization_config, saved._weight_conversions
    saved.save_pretrained(tmp_path)
    mft.load(model := new_model(name, seed=1), tmp_path)
    config = maskforge.transformers.MaskforgeConfig()
    for each in (model, auto_class(name).from_pretrained(tmp_path, quantization_config=config)):
        assert torch.equal(output(each), output(saved))


def test_buffers_that_older_checkpoints_have_are_passed_over(tmp_path):
    saved, file = sparse_model(), tmp_path / "model.safetensors"
    former = {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(8)}
    safetensors.torch.save_file(saved.state_dict() | former, file)
    mft.load(model := new_model("llama", seed=1), file)
    assert torch.equal(output(model), output(saved))


def test_a_loaded_model_goes_on_like_the_saved_one(tmp_path):
    saved = sparse_model()
    layer = saved.model.layers[0].mlp.up_proj
    layer.set_capacity(3)
    layer.set_mask(patterns.uniform(layer.mask.shape, BLOCK, 0.75))
    mft.add_gates(layer)
    layer.weight_gates.data.normal_()
    saved.save_pretrained(tmp_path / "first")
    config = json.loads((tmp_path / "first/config.json").read_text())
    assert config["quantization_config"] == {"quant_method": "maskforge", "version": 2}

    model = from_pretrained(tmp_path / "first", device_map="auto").cpu()
    for each in (saved, model):
        output(each).square().mean().backward()
        torch.optim.SGD(each.parameters(), 1).step()
        mft.prune(each, 0.25)
    model.save_pretrained(tmp_path / "second")
    torch.testing.assert_close(
        from_pretrained(tmp_path / "second").state_dict(), saved.state_dict()
    )
    body = transformers.AutoModel.from_pretrained(tmp_path / "second", dtype=torch.float64)
    assert {each.dtype for each in body.parameters()} == {torch.float64}
    assert body.layers[0].mlp.up_proj.mask == layer.mask

    mft.densify(model)
    assert not hasattr(model.config, "quantization_config")


def test_renamed_keys_offloading_and_pipelines(tmp_path):
    saved = sparse_model()
    saved.save_pretrained(tmp_path / "m")
    on_disk = dict.fromkeys(
        ["lm_head", "model.embed_tokens", "model.norm", "model.rotary_emb"], "cpu"
    )
    on_disk["model.layers"] = "disk"
    model = from_pretrained(tmp_path / "m", device_map=on_disk, offload_folder=tmp_path / "disk")
    with torch.no_grad():
        torch.testing.assert_close(output(model), output(saved))

    tokenizers = pytest.importorskip("tokenizers")
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(i): i for i in range(48)}, "0"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words)
    generate = transformers.pipeline(
        "text-generation", str(tmp_path / "m"), tokenizer=tokenizer, device="cpu"
    )
    options = {"max_new_tokens": 4, "do_sample": False}
    (got,) = generate("7", return_tensors=True, **options)
    assert got["generated_token_ids"] == saved.generate(torch.tensor([[7]]), **options)[0].tolist()

    state = {key.replace("mlp", "ffn"): each for key, each in saved.state_dict().items()}
    safetensors.torch.save_file(state, tmp_path / "m/model.safetensors")
    model = from_pretrained(tmp_path / "m", key_mapping={"ffn": "mlp"})
    assert torch.equal(output(model), output(saved))


def test_loading_never_makes_a_dense_weight(tmp_path):
    saved, sizes = new_model("llama", intermediate_size=512), []
    mft.sparsify(saved, BLOCK, 0.25)
    saved.save_pretrained(tmp_path)

    class Sizes(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, arguments=(), options=None):
            result = function(*arguments, **(options or {}))
            if isinstance(result, torch.Tensor) and result.is_cpu and result.is_floating_point():
                sizes.append(result.numel())
            return result

    with torch.device("meta"):
        empty = new_model("llama", intermediate_size=512)
    with Sizes():
        from_pretrained(tmp_path)
        mft.load(empty, tmp_path)
    assert max(sizes) == 512 * 32 / 4


def test_what_does_not_fit_is_refused(tmp_path):
    sparse_model().save_pretrained(tmp_path)
    with pytest.raises(InputError, match="in the files, but .* in the model"):
        from_pretrained(tmp_path, intermediate_size=64)
    config = tmp_path / "config.json"
    config.write_text(config.read_text().replace('"version": 2', '"version": 3'))
    with pytest.raises(InputError, match="upgrade maskforge"):
        from_pretrained(tmp_path)
    with torch.device("meta"):
        model = torch.nn.Sequential(torch.nn.Linear(2, 2))
        model.register_buffer("table", torch.ones(2), persistent=False)
    mft.save(torch.nn.Sequential(torch.nn.Linear(2, 2)), tmp_path / "plain.safetensors")
    with pytest.raises(InputError, match="table is on the meta device"):
        mft.load(model, tmp_path / "plain.safetensors")


def test_transformers_alone_refuses_sparse_experts(tmp_path):
    saved = sparse_model("mixtral", include="*.experts")
    del saved.config.quantization_config
    saved.save_pretrained(tmp_path)
    with pytest.raises(RuntimeError, match="mismatched"):
        from_pretrained(tmp_path)


def test_a_database_beside_the_model_serves_only_on_request(tmp_path):
    saved = sparse_model(include="*.up_proj")
    saved.save_pretrained(tmp_path)
    with pytest.raises(InputError, match="there is no .*maskforge.db"):
        maskforge.transformers.trust_kernels(tmp_path)
    maskforge.configure(database=tmp_path / "k/maskforge.db")
    mft.tune(saved, TOKENS, freeze=True, effort="quick", budget=1, progress=False)
    shutil.copytree(tmp_path / "k", tmp_path, dirs_exist_ok=True)
    for trust in (
        lambda model: maskforge.transformers.trust_kernels(tmp_path),
        lambda model: mft.load(model, tmp_path, trust_kernels=True),
    ):
        maskforge.configure(
            database=tmp_path / "empty.db", read_only_databases=[], on_miss="fail", batches=[]
        )
        with pytest.raises(maskforge.MissError):
            mft.freeze(from_pretrained(tmp_path))
        trust(model := from_pretrained(tmp_path))
        mft.freeze(model)
        assert {each.origin for each in model.model.layers[0].mlp.up_proj.kernels} == {"tuned"}


@on_each_device
@pytest.mark.parametrize(("density", "kind"), [(0.5, None), (0.5, "int4"), (None, "int8")])
@torch.no_grad()
def test_a_fused_model_is_saved_loaded_and_fused_again(tmp_path, density, kind, device):
    """Its K and V are narrower than Q, so `quantize` gives them lower blocks."""
    changes = {"num_attention_heads": 4, "intermediate_size": 160}
    model, tokens = new_model("qwen2", **changes).to(device), TOKENS.to(device)
    if density:
        mft.sparsify(model, BLOCK, density)
    if kind:
        mft.quantize(model, kind)
    twin = dense_twin(model)
    assert not mft.fuse(model).skipped
    model.save_pretrained(tmp_path)
    loaded = from_pretrained(tmp_path).to(device)
    assert not mft.fuse(loaded).skipped
    for each in (model, loaded):
        torch.testing.assert_close(output(each), output(twin))
    assert torch.equal(*(each.generate(tokens, max_new_tokens=4) for each in (loaded, twin)))


@torch.no_grad()
def test_a_loaded_model_is_exported(tmp_path):
    saved = sparse_model("qwen3_moe")
    saved.save_pretrained(tmp_path)
    program = torch.export.export(from_pretrained(tmp_path, use_cache=False), (TOKENS,))
    torch.export.save(program, tmp_path / "model.pt2")
    got = torch.export.load(tmp_path / "model.pt2").module()(TOKENS).logits
    torch.testing.assert_close(got, output(saved))


def test_the_head_stays_dense_unless_it_is_named():
    model = sparse_model()
    model.resize_token_embeddings(64, mean_resizing=False)
    assert output(model).shape[-1] == 64
    assert "head" in mft.sparsify(model, BLOCK, 0.5).skipped["lm_head"]
    assert [*mft.sparsify(model, BLOCK, 0.5, include="lm_head").converted] == ["lm_head"]


def test_experts_whose_rows_do_not_fill_the_blocks():
    model = new_model("mixtral", intermediate_size=24)
    mft.sparsify(model, BLOCK, 0.5, include="*.experts")
    assert model.model.layers[0].mlp.experts.up.masks[0].block == (8, BLOCK)
    torch.testing.assert_close(output(model), output(dense_twin(model)))
