"""The whole models of the suite `decoder`, and their dense peers."""

import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor

from problem import Replay, check_close, median_us, rested_us

BERT_LAYERS = (0, 1, 3, 4, 6, 7, 9, 10)  # whose masks there are
NEW_TOKENS = 128
_LLAMA: dict[str, Any] = {
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 8192,
}
_SIZES: dict[str, dict[str, Any]] = {
    "8b": {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32},
    "1b": {
        "hidden_size": 2048,
        "intermediate_size": 8192,
        "num_hidden_layers": 16,
        "tie_word_embeddings": True,
    },
}
_STEPS = 16  # that a static cache has room for
# Two ways to round a random model of 32 layers to bf16 differ by a few hundredths.
_PEER_TOLERANCE = 0.2


@dataclass(frozen=True)
class Work:
    """What a model does. `kind` is step, generate, prefill or encode."""

    model: str
    kind: str
    sequences: int
    tokens: int


@dataclass(frozen=True)
class Case:
    id: str
    work: Work
    density: float = 0


def cases() -> list[Case]:
    step = Work("8b", "step", 1, 256)
    return [
        Case("8b/d0.25/generate", Work("8b", "generate", 1, 256), 0.25),
        Case("8b/d0.25/step1", step, 0.25),
        Case("8b/d0.25/step16", Work("8b", "step", 16, 1024), 0.25),
        Case("8b/d0.25/prefill", Work("8b", "prefill", 1, 4096), 0.25),
        Case("8b/d0.5/step1", step, 0.5),
        Case("8b/d1/step1", step, 1),
        Case("1b/d0.25/step1", Work("1b", "step", 1, 256), 0.25),
        Case("bert/encode", Work("bert", "encode", 32, 128)),
    ]


def dense_model(name: str) -> Any:
    torch.manual_seed(0)
    library: Any = transformers
    with torch.device("cuda"):
        if name == "bert":
            config = library.BertConfig(num_hidden_layers=len(BERT_LAYERS))
            return library.AutoModel.from_config(config, dtype=torch.bfloat16).encoder.eval()
        config = library.LlamaConfig(**_LLAMA, **_SIZES[name])
        return library.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def tokens_of(work: Work) -> Tensor:
    """Their ids, or for BERT's layers their states."""
    generator = torch.Generator().manual_seed(1)
    if work.model == "bert":
        return torch.randn(work.sequences, work.tokens, 768, generator=generator).cuda().bfloat16()
    return torch.randint(3, 30000, (work.sequences, work.tokens), generator=generator).cuda()


def outputs(model: Any, work: Work, tokens: Tensor, **more: Any) -> Tensor:
    """An encoder's states, or the logits of each sequence's next token."""
    found: Tensor = (
        model(tokens.to(next(model.parameters()).dtype))[0]
        if work.kind == "encode"
        else model(tokens, logits_to_keep=1, **more).logits[:, -1]
    )
    return found


def generate(model: Any, tokens: Tensor, count: int, **more: Any) -> Tensor:
    made: Tensor = model.generate(
        tokens, max_new_tokens=count, min_new_tokens=count, pad_token_id=0, **more
    )
    return made


def wall_us(run: Callable[[], Any], rounds: int = 3) -> float:
    times = []
    for _ in range(rounds + 1):
        torch.cuda.synchronize()
        began = time.perf_counter()
        run()
        torch.cuda.synchronize()
        times.append(time.perf_counter() - began)
    return sorted(times[1:])[rounds // 2] * 1e6


def _pass_of(model: Any, call: Any, work: Work, is_static: bool) -> Callable[[], Tensor]:
    """`call` is the model, or its compiled form."""
    tokens = tokens_of(work)
    if work.kind != "step":
        return lambda: outputs(call, work, tokens)
    library: Any = transformers
    cache = library.StaticCache(model.config, work.tokens + _STEPS) if is_static else None
    past = model(tokens[:, :-1], logits_to_keep=1, past_key_values=cache).past_key_values

    def step() -> Tensor:
        logits = outputs(call, work, tokens[:, -1:], past_key_values=past)
        if not is_static:  # cuDNN would plan its attention anew for each length
            past.crop(-1)
        return logits

    return step


@torch.no_grad()
def eager_us(model: Any, work: Work) -> float:
    if work.kind == "generate":
        return wall_us(lambda: generate(model, tokens_of(work), NEW_TOKENS), 1) / NEW_TOKENS
    return wall_us(_pass_of(model, model, work, False))


def _compiled(work: Work) -> Callable[[], float]:
    """What measures the compiled dense model."""
    model, tokens = dense_model(work.model), tokens_of(work)
    if work.kind == "generate":
        run: Any = partial(generate, model, tokens, NEW_TOKENS, cache_implementation="static")
        run()
        return lambda: wall_us(run, 1) / NEW_TOKENS
    expected = outputs(model, work, tokens).double()
    if work.kind == "prefill":
        # Traced as a whole, it would spell out the causal mask, which is slow.
        for layer in model.model.layers:
            layer.compile(dynamic=False)
        run = partial(outputs, model, work, tokens, use_cache=False)
    else:
        run = _pass_of(model, torch.compile(model, dynamic=False), work, True)
    check_close(run(), expected, _PEER_TOLERANCE)
    if work.kind == "prefill":
        return partial(wall_us, run)
    if work.kind == "encode":
        return partial(rested_us, Replay(lambda _: run(), 1))
    return partial(median_us, Replay(lambda _: run(), 1, 1))


@torch.no_grad()
def compiled_us(work: Work, ready: Any, turn: Any) -> float | None:
    """In a process of its own: compiles, waits until all are `ready`, and measures in `turn`."""
    with torch.cuda.stream(torch.cuda.Stream()):
        try:
            measure = _compiled(work)
            torch.cuda.synchronize()
        except Exception:
            traceback.print_exc()
            return None
        finally:
            ready.wait()
        with turn:
            return measure()
