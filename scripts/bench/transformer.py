"""The suite `transformer`: one whole model, pruned and dense, under CUDA graphs."""

import gc
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

import maskforge
import maskforge.torch as mft
from ours import Maskforge
from problem import Replay, check_close, rested_us

LAYERS, WIDTH, HEADS, VOCABULARY, CONTEXT = 12, 3072, 24, 32000, 1024
BLOCK, DENSITY = 64, 0.25
# Sequences, and new tokens in each. A single token attends to a cache of the whole context.
CALLS = {"decode": (1, 1), "prefill": (4, CONTEXT)}
# Rounding to bf16 after each of some hundred operations.
TOLERANCE = 0.03


class Block(nn.Module):
    cache: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.attention_norm, self.mlp_norm = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.qkv, self.output = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)
        self.register_buffer("cache", torch.randn(2, 1, HEADS, CONTEXT, WIDTH // HEADS))

    def forward(self, x: Tensor) -> Tensor:
        qkv = self.qkv(self.attention_norm(x)).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        keys_and_values, is_prefill = qkv[1:], x.shape[1] > 1
        if not is_prefill:
            self.cache[..., -1:, :] = keys_and_values
            keys_and_values = self.cache
        heads = nn.functional.scaled_dot_product_attention(
            qkv[0], keys_and_values[0], keys_and_values[1], is_causal=is_prefill
        )
        x = x + self.output(heads.transpose(1, 2).flatten(2))
        y: Tensor = x + self.down(nn.functional.gelu(self.up(self.mlp_norm(x))))
        return y


class Transformer(nn.Module):
    """Gives the logits of each sequence's next token."""

    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.blocks = nn.Sequential(*(Block() for _ in range(LAYERS)))
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, VOCABULARY, bias=False))

    def forward(self, tokens: Tensor) -> Tensor:
        logits: Tensor = self.head(self.blocks(self.embedding(tokens))[:, -1])
        return logits


def _measure(model: nn.Module, tokens: Tensor) -> tuple[Tensor, dict[str, float]]:
    logits = model(tokens).double()
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    us = rested_us(Replay(lambda _: model(tokens), 1, 2))
    return logits, {"us": us, "mib": round(torch.cuda.max_memory_allocated() / 2**20)}


@torch.no_grad()
def run(ours: Maskforge) -> Iterator[dict[str, Any]]:
    maskforge.configure(database=ours.database, on_miss="fail")
    with torch.device("cuda"):
        model = Transformer().bfloat16().eval()
        inputs = {name: torch.randint(VOCABULARY, shape) for name, shape in CALLS.items()}
    mft.sparsify(model.blocks, block=BLOCK, density=DENSITY)
    effort: Any = ours.effort
    mft.tune(model, list(inputs.values()), freeze=True, effort=effort, progress=False)
    sparse = {name: _measure(model, tokens) for name, tokens in inputs.items()}
    mft.densify(model)
    for name, tokens in inputs.items():
        logits, dense = _measure(model, tokens)
        check_close(sparse[name][0], logits, TOLERANCE)
        yield {"id": name, "tokens": tokens.numel(), **sparse[name][1], "dense": dense}
