"""Runs GPT-2 with block-sparse attention: each token sees the first block and the latest ones."""

from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AutoModelForCausalLM, AutoTokenizer

import maskforge.torch as mft
from maskforge import patterns

NAME = "openai-community/gpt2"
BLOCK = 16
TEXT = "The lighthouse keeper counted the ships as they passed, and wrote each name in a book. " * 8

device = "cuda" if torch.cuda.is_available() else "cpu"
dtype = torch.float16 if device == "cuda" else torch.float32
model = AutoModelForCausalLM.from_pretrained(NAME, dtype=dtype).eval()
model.to(device)
tokens = AutoTokenizer.from_pretrained(NAME)(TEXT, return_tensors="pt").input_ids.to(device)

# One mask serves every length up to its own.
longest = model.config.n_positions
mask = patterns.sliding_window((longest, longest), BLOCK, window=3 * BLOCK, sinks=BLOCK)


def pages_of(cache: Tensor) -> Tensor:
    whole = torch.nn.functional.pad(cache, (0, 0, 0, -cache.shape[2] % BLOCK))
    return torch.unflatten(whole.transpose(1, 2), 1, (-1, BLOCK)).flatten(0, 1)


def sparse_attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, padding: Any, **options: Any
) -> tuple[Tensor, None]:
    """For sequences without padding. Those with padding would pass `key_lengths`."""
    sequences, _, keys, _ = key.shape
    if query.shape[2] == keys:
        output = mft.attention(query, key, value, mask, is_causal=True, scale=options["scaling"])
    else:  # a step of generation, over the model's own cache
        key, value = pages_of(key), pages_of(value)
        table = torch.arange(len(key), device=device).view(sequences, -1)
        lengths = torch.full((sequences,), keys, device=device)
        output = mft.paged_attention(
            query, key, value, table, lengths, mask, scale=options["scaling"]
        )
    return output.transpose(1, 2), None


length = tokens.shape[1]
shown = torch.kron(torch.tensor(mask.to_grid()), torch.ones(mask.block, dtype=torch.bool))
shown = shown[:length, :length].tril().to(device)

with torch.no_grad():
    dense = model(tokens, labels=tokens)
    masked = model(tokens, attention_mask=shown[None, None])
    AttentionInterface.register("maskforge", sparse_attention)
    model.set_attn_implementation("maskforge")
    sparse = model(tokens, labels=tokens)
    cache = model(tokens[:, :-1]).past_key_values
    step = model(tokens[:, -1:], past_key_values=cache)

for got, wanted in ((sparse.logits, masked.logits), (step.logits, masked.logits[:, -1:])):
    torch.testing.assert_close(
        got.float().softmax(-1),
        wanted.float().softmax(-1),
        rtol=0,
        atol=0.05 if dtype == torch.float16 else 1e-4,
    )
share = shown.sum() / (length * (length + 1) / 2)
print(f"With {share:.0%} of the scores, the loss is {sparse.loss:.3f}; with all, {dense.loss:.3f}.")
print("The predictions match those of PyTorch's attention under the same mask.")
