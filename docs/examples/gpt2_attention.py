"""Runs GPT-2 with block-sparse attention: each token sees the first block and the latest ones."""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import maskforge.transformers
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

length = tokens.shape[1]
shown = torch.kron(torch.tensor(mask.to_grid()), torch.ones(mask.block, dtype=torch.bool))
shown = shown[:length, :length].tril().to(device)

with torch.no_grad():
    dense = model(tokens, labels=tokens)
    masked = model(tokens, attention_mask=shown[None, None])
    maskforge.transformers.set_attention(model, mask)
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
