"""A fused model's `generate` gives what transformers' own loop gives."""

import copy
import os
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import transformers
from fused_support import DECODERS, VOCABULARY, fused_and_dense, prompts
from transformers import masking_utils

import maskforge
import maskforge.torch as mft
from maskforge.torch._fused._choice import _argmax
from maskforge.torch._fused._step import Step
from support import needs_gpu, on_each_device


@pytest.fixture
def steps(monkeypatch):
    """The capacity of the cache in each fused step."""
    seen, call = [], Step.__call__
    monkeypatch.setattr(
        Step, "__call__", lambda step: seen.append(step.cache.capacity) or call(step)
    )
    return seen


def assert_same(model, twin, inputs, **options):
    got, expected = (each.generate(**inputs, **options) for each in (model, twin))
    assert got.tolist() == expected.tolist()
    return got


class Streamer:
    def __init__(self):
        self.seen = []

    def put(self, tokens):
        self.seen.append(tokens.tolist())

    def end(self):
        self.seen.append("end")


@on_each_device
@pytest.mark.parametrize("family", DECODERS)
def test_greedy_tokens_with_padding_and_a_second_turn(family, device, steps):
    model, twin = fused_and_dense(family, device)
    assert_same(model, twin, prompts(9, device=device), max_new_tokens=12)
    assert len(steps) == 11

    inputs, more = prompts(17, 9, 12, device=device), prompts(4, 4, 4, device=device)["input_ids"]
    results = []
    for each in (model, twin):
        cache = transformers.DynamicCache(config=each.config)
        first = each.generate(**inputs, max_new_tokens=8, past_key_values=cache)
        mask = torch.nn.functional.pad(inputs["attention_mask"], (0, 12), value=1)
        second = each.generate(
            torch.cat([first, more], 1),
            attention_mask=mask,
            max_new_tokens=8,
            past_key_values=cache,
            return_dict_in_generate=True,
        )
        assert second.past_key_values is cache
        results.append((second.sequences, cache.layers[1].keys[0]))
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-3)
    assert len(steps) == 11 + 14


@on_each_device
def test_sequences_stop_unevenly_and_stream(device, steps):
    model, twin = fused_and_dense(device=device)
    inputs = prompts(17, 9, 12, device=device)
    free = twin.generate(**inputs, max_new_tokens=12)[:, 17:]
    stops = [int(free[0, 2]), int(free[1, 5]), int(free[2, 8])]
    for more in ({}, {"min_new_tokens": 7}, {"repetition_penalty": 1.7}):
        outcomes = []
        for each in (model, twin):
            streamer = Streamer()
            result = each.generate(
                **inputs,
                max_new_tokens=40,
                eos_token_id=stops,
                streamer=streamer,
                return_dict_in_generate=True,
                **more,
            )
            outcomes.append(
                (
                    result.sequences.tolist(),
                    streamer.seen,
                    result.past_key_values.layers[1].values[0],
                )
            )
        assert outcomes[0][:2] == outcomes[1][:2]
        torch.testing.assert_close(outcomes[0][2], outcomes[1][2], rtol=1e-3, atol=1e-3)

    def criterion(tokens, scores):
        return tokens.shape[1] > torch.tensor([19, 23, 21], device=tokens.device)

    steps.clear()
    got = assert_same(
        model,
        twin,
        inputs,
        max_new_tokens=40,
        eos_token_id=VOCABULARY - 1,
        stopping_criteria=[criterion],
    )
    assert got.shape[1] == 24 and steps
    assert_same(model, twin, inputs, max_new_tokens=1)


@on_each_device
def test_the_cache_grows(device, steps):
    model, twin = fused_and_dense(device=device)
    assert_same(model, twin, prompts(505, 300, 20, device=device), max_new_tokens=16)
    assert steps == [512] * 7 + [1024] * 8


@on_each_device
@pytest.mark.parametrize(
    "options",
    [
        {"top_k": 5, "temperature": 0.7},
        {"top_k": 0, "top_p": 0.6},
        {"top_k": 12, "top_p": 0.8, "min_p": 0.2},
    ],
)
def test_samples_follow_the_distribution(options, device):
    """Within five standard deviations, and never a token that was cut off."""
    model, twin = fused_and_dense(device=device)
    count, prompt = 2000, prompts(1, device=device)
    options |= {"do_sample": True, "output_scores": False}
    with torch.no_grad():
        expected = (
            twin.generate(
                **prompt,
                max_new_tokens=1,
                return_dict_in_generate=True,
                **options | {"output_scores": True},
            )
            .scores[0][0]
            .softmax(0)
        )
    drawn = torch.cat(
        [
            model.generate(**prompt, max_new_tokens=1, num_return_sequences=100, **options)[:, 1]
            for _ in range(count // 100)
        ]
    )
    shares = drawn.bincount(minlength=VOCABULARY) / count
    assert ((shares - expected).abs() <= 5 * (expected * (1 - expected) / count).sqrt()).all()

    runs = []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        runs.append(model.generate(**prompt, max_new_tokens=30, **options))
    assert torch.equal(runs[0], runs[1]) and not torch.equal(runs[0], runs[2])
    with torch.no_grad():
        logits = twin(runs[2][:, :-1]).logits[0]
    ranks = (logits > logits.gather(1, runs[2][0, 1:, None])).sum(1)
    assert 0 < ranks.max() < (options["top_k"] or VOCABULARY // 2)


@on_each_device
def test_all_else_takes_the_loop_of_transformers(device, steps):
    model, twin = fused_and_dense(device=device)
    inputs = prompts(17, 9, 12, device=device)
    right_padded = {name: each.flip(1) for name, each in inputs.items()}
    assert_same(model, twin, right_padded, max_new_tokens=4)
    for options in (
        {"num_beams": 2},
        {"no_repeat_ngram_size": 1},
        {"use_cache": False},
        {"cache_implementation": "static", "disable_compile": True},
    ):
        assert_same(model, twin, inputs, max_new_tokens=4, **options)
    for each in (model, twin):
        each.model.layers[0].register_forward_hook(lambda module, x, y: -y)
    assert_same(model, twin, inputs, max_new_tokens=4)
    assert not steps


@on_each_device
@pytest.mark.parametrize("vocabulary", [97, 96, 128256])
def test_the_first_of_the_best_scores_wins(vocabulary, device):
    scores = torch.randn(5, vocabulary, device=device).round().bfloat16()
    scores[3], scores[4, 70] = -torch.inf, torch.nan
    chosen = torch.empty(5, dtype=torch.int64, device=device)
    _argmax(scores, chosen)
    assert torch.equal(chosen, scores.argmax(1))


class Halved(transformers.LlamaForCausalLM):
    def prepare_inputs_for_generation(self, input_ids, **more):
        inputs = super().prepare_inputs_for_generation(input_ids, **more)
        return inputs | {"position_ids": inputs["position_ids"] // 2}


class Wrapped(transformers.LlamaForCausalLM):
    def generate(self, *arguments, **options):
        return super().generate(*arguments, **options)


def with_own_attention_in_one_block(model):
    def sharper(module, q, *others, **more):
        return transformers.AttentionInterface()["sdpa"](module, 2 * q, *others, **more)

    transformers.AttentionInterface.register("sharper", sharper)
    attention = model.model.layers[1].self_attn
    attention.config = copy.deepcopy(attention.config)
    attention.config._attn_implementation = "sharper"


def with_a_prefix_mask(model):
    def prefix(mask_function, **more):
        more["allow_is_causal_skip"] = False
        function = masking_utils.or_masks(mask_function, lambda b, h, q, k: k < 10)
        return masking_utils.sdpa_mask(mask_function=function, **more)

    transformers.AttentionInterface.register("prefix", transformers.AttentionInterface()["sdpa"])
    transformers.AttentionMaskInterface.register("prefix", prefix)
    model.set_attn_implementation("prefix")


def with_own_rope(model):
    stock = model.model.rotary_emb.forward
    model.model.rotary_emb.forward = lambda x, position_ids: stock(
        x, 8 * position_ids / position_ids.max()
    )


@pytest.mark.parametrize(
    "change",
    [
        lambda model: setattr(model.model, "layers", model.model.layers[::-1]),
        lambda model: setattr(model.model, "norm", torch.nn.LayerNorm(128)),
        lambda model: setattr(model.model, "norm", torch.nn.Identity()),
        lambda model: setattr(model.config, "sliding_window", 4),
        lambda model: setattr(model, "__class__", Halved),
        lambda model: setattr(model, "__class__", Wrapped),
        lambda model: setattr(model.config, "is_causal", False),
        lambda model: setattr(model.model.layers[0].self_attn, "is_causal", False),
        lambda model: setattr(
            model.model, "embed_tokens", torch.nn.Sequential(model.model.embed_tokens)
        ),
        with_own_attention_in_one_block,
        with_a_prefix_mask,
        with_own_rope,
    ],
)
def test_a_changed_model_takes_the_loop_of_transformers(change, steps):
    model, twin = fused_and_dense()
    for each in (model, twin):
        change(each)
    tokens = prompts(17)["input_ids"]
    assert torch.equal(*(each.generate(tokens, max_new_tokens=8) for each in (model, twin)))
    assert not steps


def test_angles_for_half_a_head_never_reach_the_kernels():
    rope = {"rope_type": "linear", "rope_theta": 1e4, "factor": 2.0, "partial_rotary_factor": 0.5}
    model, _ = fused_and_dense(rope_parameters=rope)
    assert "whole heads" in model.generate.describe()


@needs_gpu
def test_a_prompt_may_stay_on_the_host(steps):
    assert_same(*fused_and_dense(device="cuda"), prompts(9, 9), max_new_tokens=4)
    assert steps


def test_a_penalty_after_padded_embeddings():
    model, twin = fused_and_dense(tie_word_embeddings=True)
    for _ in range(3):
        inputs = {
            "inputs_embeds": torch.randn(3, 17, 128),
            "attention_mask": prompts(17, 9, 12)["attention_mask"],
        }
        assert_same(model, twin, inputs, max_new_tokens=12, repetition_penalty=1.3)


@on_each_device
def test_a_kept_step_follows_the_model_and_serves_one_thread(device, steps):
    model, twin = fused_and_dense(device=device)
    calls = [prompts(17, 9, 12, device=device) for _ in range(3)]
    assert_same(model, twin, calls[0], max_new_tokens=6)
    head = torch.nn.Linear(128, VOCABULARY, device=device)
    for each in (model, twin):
        each.model.rotary_emb.inv_freq *= 3
        each.model.layers[1].self_attn.scaling *= 2
        each.lm_head = head
    with torch.inference_mode():
        assert_same(model, twin, calls[0], max_new_tokens=6)
    with ThreadPoolExecutor(3) as pool:
        got = [*pool.map(lambda call: model.generate(**call, max_new_tokens=6).tolist(), calls)]
    assert got == [twin.generate(**call, max_new_tokens=6).tolist() for call in calls]
    embedded = {
        "inputs_embeds": model.model.embed_tokens(calls[0]["input_ids"]),
        "attention_mask": calls[0]["attention_mask"],
    }
    assert_same(model, twin, embedded, max_new_tokens=6)
    assert len(steps) == 6 * 5

    head.bias.data[0] = torch.nan
    with pytest.raises(maskforge.Error, match="NaN"):
        model.generate(**calls[0], max_new_tokens=2, do_sample=True)


@needs_gpu
@pytest.mark.parametrize("family", DECODERS)
@pytest.mark.parametrize("lengths", [(9,), (500, 9, 12), (30,) * 17])
def test_steps_in_bf16_choose_the_best_tokens_within_rounding(family, lengths, steps):
    """One near tie would part two runs for good, so each token is judged after its own past."""
    model, twin = fused_and_dense(family, "cuda")
    inputs = prompts(*lengths, device="cuda")
    tokens = model.bfloat16().generate(**inputs, max_new_tokens=40)
    mask = torch.nn.functional.pad(inputs["attention_mask"], (0, 39), value=1)
    with torch.no_grad():
        rough, exact = (
            twin.to(dtype)(tokens[:, :-1], mask, (mask.cumsum(1) - 1).clamp(min=0))
            .logits[:, -40:]
            .float()
            for dtype in (torch.bfloat16, torch.float32)
        )
    regret = exact.amax(2) - exact.gather(2, tokens[:, -40:, None])[..., 0]
    assert len(steps) == 39 and regret.max() <= 2 * (rough - exact).abs().max()


def test_smollm2_from_the_hub(steps):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
    twin = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    model = copy.deepcopy(twin)
    assert len(mft.fuse(model).fused) == 30
    chats = [
        [{"role": "user", "content": text}] for text in ("What is the capital of France?", "Hi")
    ]
    for some in (chats[:1], chats):
        inputs = tokenizer.apply_chat_template(
            some, add_generation_prompt=True, padding=True, return_tensors="pt"
        )
        with torch.no_grad():
            logits = [each(**inputs).logits[inputs.attention_mask.bool()] for each in (model, twin)]
        torch.testing.assert_close(*logits, rtol=1e-3, atol=2e-3)
        tokens = assert_same(
            model, twin, inputs, max_new_tokens=12, stop_strings=["Paris"], tokenizer=tokenizer
        )
        assert "Paris" in tokenizer.decode(tokens[0])
    assert steps


@on_each_device
def test_the_example_in_cpp_generates_from_a_tuned_database(device, tmp_path):
    database = tmp_path / "kernels.db"
    maskforge.configure(database=database, batches=[])
    model, _ = fused_and_dense("qwen3", device, max_position_embeddings=512)
    model.to(torch.bfloat16 if device == "cuda" else torch.float32)
    inputs = prompts(1, device=device)
    mft.tune(model, inputs, effort="quick", progress=False)
    expected = model.generate(**inputs, max_new_tokens=6)[0].tolist()
    model.config.save_pretrained(tmp_path)
    mft.save(model, tmp_path / "model.safetensors")

    def run(*flags):
        program = Path(os.environ["MASKFORGE_BUILD_DIR"]) / "bin" / "generate"
        hidden = {"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {}
        words = [program, *flags, tmp_path, database, 6, expected[0]]
        return subprocess.run(
            [*map(str, words)], capture_output=True, text=True, env=os.environ | hidden
        )

    assert "no tuned kernel" in run().stderr  # for the head, which PyTorch computes itself
    assert run("--tune").returncode == 0
    assert [*map(int, run().stdout.split())] == expected[1:]
