"""Runs GPT-2 with block-sparse attention: each token sees the first block and the latest ones."""

from typing import Any, cast

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers import (
    AttentionInterface,
    AttentionMaskInterface,
    AutoModelForCausalLM,
    AutoTokenizer,
)
from transformers.masking_utils import sdpa_mask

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


def visible_keys(**options: Any) -> Tensor:
    """Without a mask function, transformers tells an attention function nothing about padding."""
    always = {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
    return cast(Tensor, sdpa_mask(**(options | always)))


def attend(query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
    """For one sequence (heads, tokens, head size), whose queries are its last tokens."""
    keys, first = key.shape[1], key.shape[1] - query.shape[1]
    if query.shape[1] == 1:  # a step of generation, over the model's own cache
        key, value = (
            pad(each, (0, 0, 0, -keys % BLOCK)).transpose(0, 1).unflatten(0, (-1, BLOCK))
            for each in (key, value)
        )
        table, lengths = torch.arange(len(key))[None], torch.tensor([keys])
        output = mft.paged_attention(query[None], key, value, table, lengths, mask, scale=scale)[0]
    else:  # each query takes the mask's row for its position
        query = pad(query, (0, 0, first, 0))
        output = mft.attention(
            query, key, value, mask, is_causal=True, scale=scale, enable_gqa=True
        )[:, first:]
    return cast(Tensor, output)


def sparse_attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, visible: Tensor | None, **options: Any
) -> tuple[Tensor, None]:
    """Leaves out each sequence's padding, and the unused end of a static cache."""
    window = options.get("sliding_window")
    if window is not None and key.shape[2] >= window:
        raise ValueError("the model's own window drops keys, whose positions the mask needs")
    for name in ("dropout", "softcap", "s_aux", "position_bias"):
        if isinstance(options.get(name), Tensor) or options.get(name):
            raise ValueError(f"this attention has no {name}")
    if visible is None or visible.dtype != torch.bool or visible.shape[1] != 1:
        raise ValueError("this attention needs the mask of visible_keys; register that too")
    output = torch.zeros_like(query)
    for index, seen in enumerate(visible[:, 0].expand(len(query), -1, -1)):
        # A query that is no padding sees one key more than the query before it: its own.
        is_key, counts = seen[-1], seen.sum(1)
        steps = counts.diff(prepend=(counts[:1] - 1).clamp(min=0))
        is_query, earlier = steps == 1, is_key & (is_key.cumsum(0) <= counts[:, None])
        if not (
            torch.equal(seen, earlier) and (is_query | (steps == 0)).all() and module.is_causal
        ):
            raise ValueError("this attention takes a causal mask with padding, and no other")
        if is_query.any():
            own = query[index][:, is_query], key[index][:, is_key], value[index][:, is_key]
            output[index][:, is_query] = attend(*own, options["scaling"])
    return output.transpose(1, 2), None


AttentionInterface.register("maskforge", sparse_attention)
AttentionMaskInterface.register("maskforge", visible_keys)

length = tokens.shape[1]
shown = torch.kron(torch.tensor(mask.to_grid()), torch.ones(mask.block, dtype=torch.bool))
shown = shown[:length, :length].tril().to(device)

with torch.no_grad():
    dense = model(tokens, labels=tokens)
    masked = model(tokens, attention_mask=shown[None, None])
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
