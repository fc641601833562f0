"""`attn_implementation="maskforge"`, against the SDPA of transformers."""

import copy
import importlib
import sys

import pytest
import torch
from torch.nn.functional import pad

import maskforge.torch as mft
from attention_support import DEVICES
from maskforge import InputError, Mask, patterns
from support import elements

transformers = pytest.importorskip("transformers", "5.17")
from maskforge.transformers import set_attention  # noqa: E402

SIZES = {
    "vocab_size": 64, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2,
    "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 64, "pad_token_id": 0,
    "bos_token_id": None, "eos_token_id": None, "initializer_range": 0.1,
}  # fmt: skip
WINDOW = 40
_GRID = patterns.uniform((128, 128), 16, 0.4, seed=1).to_grid() | torch.eye(8).bool().numpy()
MASK = Mask.from_grid(_GRID, 16)


def new_model(kind="llama", device="cpu", auto=transformers.AutoModelForCausalLM, **more):
    if kind == "mistral":
        more["sliding_window"] = WINDOW
    model = auto.from_config(transformers.AutoConfig.for_model(kind, **SIZES | more)).eval()
    return model.to(device, torch.float16 if device == "cuda" else torch.float32)


def assert_close(got, wanted):
    tolerance = 1e-2 if wanted.dtype is torch.float16 else 1e-4
    assert (got - wanted).double().norm() <= tolerance * wanted.double().norm()


def batch(device="cpu", tokens=100, padding="left"):
    ids = torch.randint(1, 64, (3, tokens), device=device)
    shown = torch.ones_like(ids)
    if padding != "none":
        shown[1, :21] = shown[2, :3] = 0
    if padding == "holes":
        shown[0, 50:75] = shown[2, 30:35] = 0
    return ids, shown.flip(1) if padding == "right" else shown


def alone(model, ids, shown, mask, window=None, causal=True):
    """Each sequence's logits by SDPA, without its padding, under a mask of tokens."""
    logits = []
    for own, is_token in zip(ids, shown.bool(), strict=True):
        count = int(is_token.sum())
        seen = torch.ones(count, count).bool() if mask is None else elements(mask)[:count, :count]
        seen = seen.tril().triu(1 - (window or count)) if causal else seen
        logits.append(model(own[is_token][None], attention_mask=seen.to(ids.device)[None, None])[0])
    return torch.cat(logits, 1)[0]


def in_turns(model, ids, shown, cache, ends, run=None):
    """The logits of the tokens, which are given a few at a time."""
    positions, logits = (shown.cumsum(1) - 1).clamp(min=0), []
    name = mft._fused._probe.cache_name(type(model).forward)
    for start, end in zip((0, *ends), ends, strict=False):
        given = {"attention_mask": shown[:, :end], "position_ids": positions[:, start:end]}
        step = run if run and start else model
        logits.append(step(ids[:, start:end], **given, **{name: cache}).logits)
    return torch.cat(logits, 1)[shown.bool()]


def new_cache(model, kind):
    if kind == "static":
        return transformers.StaticCache(config=model.config, max_cache_len=110)
    return transformers.DynamicCache(config=model.config)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("mask", [None, MASK], ids=["full", "pattern"])
@pytest.mark.parametrize("kind", ["llama", "mistral"])
@torch.no_grad()
def test_prompts_steps_and_a_second_turn(device, kind, mask):
    theirs = new_model(kind, device)
    set_attention(ours := copy.deepcopy(theirs), mask)
    window = WINDOW if kind == "mistral" else None
    for padding in ("none", "left", "right", *(() if window else ("holes",))):
        ids, shown = batch(device, padding=padding)
        wanted = alone(theirs, ids, shown, mask, window)
        for cache in ("dynamic", "static"):
            for ends in ((100,), (10, 30, 31, 35, 70, 71, 99, 100)):
                assert_close(in_turns(ours, ids, shown, new_cache(ours, cache), ends), wanted)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_generate(device, cache):
    model, (ids, shown) = new_model(device=device), batch(device, 50)
    options = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    options |= {"do_sample": False, "cache_implementation": cache, "disable_compile": True}
    theirs = copy.deepcopy(model)
    set_attention(model, MASK)
    output = model.generate(ids, attention_mask=shown, **options)
    wanted = alone(theirs, output.sequences[1:2, :-1], pad(shown[1:2], (0, 2), value=1), MASK)
    assert_close(torch.stack(output.logits)[:, 1].to(wanted), wanted[-3:])


@pytest.mark.parametrize("device", DEVICES)
def test_a_compiled_step_compiles_once(device):
    from torch._dynamo.testing import CompileCounterWithBackend

    model, (ids, shown) = new_model(device=device, num_hidden_layers=1), batch(device, 50)
    set_attention(model, MASK)
    options = {"max_new_tokens": 5, "output_logits": True, "return_dict_in_generate": True}
    options |= {"do_sample": False, "attention_mask": shown}
    counter = CompileCounterWithBackend("eager")
    config = transformers.CompileConfig(fullgraph=True, backend=counter, mode=None)
    config._compile_all_devices = True
    config.to_dict = lambda: {"fullgraph": True, "backend": counter}
    got = model.generate(ids, cache_implementation="static", compile_config=config, **options)
    assert counter.frame_count == 1
    whole = model(got.sequences[:, :-1], attention_mask=pad(shown, (0, 4), value=1)).logits
    assert_close(torch.stack(got.logits, 1).to(whole), whole[:, -5:])


MODDED = {
    "gemma2": {"attn_logit_softcapping": 0.5, "query_pre_attn_scalar": 4, "sliding_window": WINDOW},
    "gpt_oss": {"num_local_experts": 2, "num_experts_per_tok": 2, "sliding_window": WINDOW},
    "deepseek_v3": {
        "num_key_value_heads": 2, "q_lora_rank": 16, "kv_lora_rank": 16, "qk_rope_head_dim": 16,
        "head_dim": 16, "qk_nope_head_dim": 48, "v_head_dim": 32,
    },
}  # fmt: skip


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("kind", MODDED)
def test_softcap_learned_sinks_and_another_head_size_for_values(device, kind):
    theirs, (ids, shown) = new_model(kind, device, **MODDED[kind]), batch(device)
    theirs.set_attn_implementation("eager")
    ours, wanted = copy.deepcopy(theirs), in_turns(theirs, ids, shown, None, (100,))
    with torch.no_grad():
        for mask, cache in ((patterns.causal((128, 128), 16), "static"), (None, "dynamic")):
            set_attention(ours, mask)
            assert_close(in_turns(ours, ids, shown, new_cache(ours, cache), (50, 99, 100)), wanted)
    if device == "cpu":
        for logits in (wanted, in_turns(ours, ids, shown, None, (100,))):
            logits.square().sum().backward()
        for own, other in zip(ours.parameters(), theirs.parameters(), strict=True):
            assert_close(own.grad, other.grad)


@pytest.mark.parametrize("device", DEVICES)
@torch.no_grad()
def test_a_mask_of_tokens(device):
    model, (ids, _) = new_model(device=device), batch(device)
    seen = (torch.rand(3, 1, 100, 100) < 0.5).to(device)
    wanted = model(ids, attention_mask=seen).logits
    set_attention(model, None)
    for mask in (seen, seen.to(model.dtype).log()):
        assert_close(model(ids, attention_mask=mask).logits, wanted)
    set_attention(model, MASK)
    with pytest.raises(InputError, match="custom attention_mask"):
        model(ids, attention_mask=seen)


def test_gradients_with_padding_and_a_pattern_for_one_layer():
    theirs, (ids, shown) = new_model(), batch()
    set_attention(ours := copy.deepcopy(theirs), {1: [MASK, MASK]})
    getattr(ours.train(), "activation_checkpointing_enable", ours.gradient_checkpointing_enable)()
    attention = theirs.model.layers[1].self_attn

    def with_pattern(_, arguments, options):
        seen = options["attention_mask"]
        seen = seen & elements(MASK)[: seen.shape[2], : seen.shape[3]]
        return arguments, options | {"attention_mask": seen}

    attention.register_forward_pre_hook(with_pattern, with_kwargs=True)
    alone(theirs, ids, shown, None).square().sum().backward()
    ours(ids, attention_mask=shown).logits[shown.bool()].square().sum().backward()
    for got, wanted in zip(ours.parameters(), theirs.parameters(), strict=True):
        assert_close(got.grad, wanted.grad)


@pytest.mark.parametrize("device", DEVICES)
@torch.no_grad()
def test_a_selector_is_blind_to_padding_and_exact_if_it_keeps_all(device):
    theirs, (ids, shown) = new_model(device=device, num_hidden_layers=1), batch(device)
    dense, ours = alone(theirs, ids, shown, None), copy.deepcopy(theirs)
    set_attention(ours, mft.BlockSelector(16, count=8))
    assert_close(in_turns(ours, ids, shown, new_cache(ours, "static"), (50, 99, 100)), dense)
    set_attention(ours, mft.BlockSelector(16, count=2))
    sparse = ours(ids[1:2, 21:]).logits[0]
    assert (sparse - dense[100:179]).norm() > 0.1 * sparse.norm()
    assert_close(in_turns(ours, ids, shown, None, (100,))[100:179], sparse)


@pytest.mark.parametrize("device", DEVICES)
@torch.no_grad()
def test_a_selector_is_blind_to_right_padding_and_to_a_caches_capacity(device):
    model = new_model(device=device, num_hidden_layers=1)
    ids, shown = batch(device, padding="right")
    shown[1, 68:] = 0
    set_attention(model, mft.BlockSelector(16, count=2))
    for past in ((), (32,)):
        padded = in_turns(model, ids, shown, new_cache(model, "dynamic"), (*past, 100))[100:168]
        own = ids[1:2, :68], shown[1:2, :68]
        assert_close(padded, in_turns(model, *own, new_cache(model, "dynamic"), (*past, 68)))
    set_attention(model, mft.BlockSelector(16, density=0.5))
    caches = (new_cache(model, kind) for kind in ("static", "dynamic"))
    assert_close(*(in_turns(model, ids, shown, each, (32, 64, 100)) for each in caches))


@torch.no_grad()
def test_encoders_and_cross_attention():
    theirs = new_model("bert", auto=transformers.AutoModel)
    ids, shown = batch(padding="right")
    for mask in (None, MASK):
        set_attention(ours := copy.deepcopy(theirs), mask)
        wanted = alone(theirs, ids, shown, mask, causal=False)
        assert_close(ours(ids, attention_mask=shown)[0][shown.bool()], wanted)

    bart = {"d_model": 64, "encoder_layers": 1, "decoder_layers": 1, "init_std": 0.2}
    bart |= {"decoder_attention_heads": 2, "encoder_ffn_dim": 64, "decoder_ffn_dim": 64}
    for kind, more in (("bart", bart), ("modernbert", {"local_attention": 20, "head_dim": 32})):
        theirs = new_model(kind, auto=transformers.AutoModel, **more)
        set_attention(ours := copy.deepcopy(theirs), None)
        for padding in ("left", "right", *(["holes"] if kind == "bart" else [])):
            ids, shown = batch(padding=padding)
            given = {"decoder_input_ids": ids} if kind == "bart" else {}
            got, wanted = (each(ids, attention_mask=shown, **given)[0] for each in (ours, theirs))
            kept = shown.bool() | (kind == "bart")
            assert_close(got[kept], wanted[kept])


@torch.no_grad()
def test_a_mask_that_no_layer_uses_is_not_refused():
    sizes = {"moe_intermediate_size": 8, "shared_expert_intermediate_size": 8, "num_experts": 4}
    model, ids = new_model("qwen2_moe", **sizes), batch()[0]
    wanted = model(ids).logits
    set_attention(model, None)
    assert_close(model(ids).logits, wanted)


@torch.no_grad()
def test_a_fused_model_keeps_its_pattern():
    model, (ids, shown) = new_model(), batch(tokens=60)
    options = {"attention_mask": shown, "max_new_tokens": 6, "do_sample": False}
    dense = model.generate(ids, **options)
    set_attention(model, MASK)
    wanted = model(ids).logits, model.generate(ids, **options)
    assert not torch.equal(dense, wanted[1])
    report = mft.fuse(model)
    assert len(report.fused) == 2 and "not the stock one" in report.generate
    assert_close(model(ids).logits, wanted[0])
    assert torch.equal(model.generate(ids, **options), wanted[1])


@torch.no_grad()
def test_smollm2_matches_sdpa():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
    model = transformers.AutoModelForCausalLM.from_pretrained(
        name, attn_implementation="maskforge", dtype=torch.float32
    )
    texts = ["The capital of France is", "Water boils at sea level at a temperature of about"]
    inputs = tokenizer(texts, padding=True, return_tensors="pt")
    options = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    outputs = [model.generate(**inputs, **options)]
    set_attention(model, patterns.causal((64, 64), 16))
    outputs.append(model.generate(**inputs, **options, cache_implementation="static"))
    model.set_attn_implementation("sdpa")
    wanted = model.generate(**inputs, **options)
    assert "Paris" in tokenizer.decode(wanted.sequences[0])
    for got in outputs:
        assert_close(torch.stack(got.logits), torch.stack(wanted.logits))


@torch.no_grad()
def test_what_it_cannot_give_is_refused_by_name():
    ids, holes = batch(padding="holes")
    packed = {"position_ids": torch.arange(100)[None] % 50, "use_cache": False}
    for kind, config, given, words in (
        ("llama", {}, packed, "packed position_ids"),
        ("llama", {}, {"output_attentions": True}, "output_attentions"),
        ("llama", {"attention_dropout": 0.1}, {}, "dropout"),
        ("mistral", {}, {"attention_mask": holes}, "holes"),
    ):
        set_attention(model := new_model(kind, **config).train(), None)
        with pytest.raises(InputError, match=words):
            model(ids, **given)
    model = new_model()
    for choice, words in (
        ({2: MASK}, "layers 0 to 1"),
        ("causal", "takes a Mask"),
        (patterns.causal((16, 32), 16), "square"),
        (patterns.causal((16, 16), 8), "multiples of 16"),
    ):
        with pytest.raises(InputError, match=words):
            set_attention(model, choice)
    assert model.config._attn_implementation == "sdpa"
    set_attention(model, patterns.causal((64, 64), 16))
    with pytest.raises(InputError, match="100 tokens, but the layer's mask is for 64"):
        model(ids)


def test_an_old_transformers_is_named(monkeypatch):
    monkeypatch.setattr(sys.modules["transformers"], "__version__", "4.57.1")
    monkeypatch.delitem(sys.modules, "maskforge.transformers")
    with pytest.raises(ImportError, match=r"needs transformers 5\.17 or later, and not 4\.57\.1"):
        importlib.import_module("maskforge.transformers")
