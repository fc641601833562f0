"""Prunes GPT-2, whose layers are Conv1D and whose head is tied, and generates text with it."""

import copy

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import maskforge
import maskforge.torch as mft

NAME = "openai-community/gpt2"

device = "cuda" if torch.cuda.is_available() else "cpu"
tokenizer = AutoTokenizer.from_pretrained(NAME)
model = AutoModelForCausalLM.from_pretrained(NAME).eval()
model.to(device)
inputs = tokenizer("The best way to learn a language is", return_tensors="pt").to(device)
masked = copy.deepcopy(model)

# Without further training, a model bears only light pruning.
report = mft.sparsify(model, block=16, density=0.9, exclude="*.attn")
print(report)
maskforge.configure(batches=[1, 8])  # for each new token, and for the prompt

with torch.no_grad():
    for name, mask in report.converted.items():
        weight = masked.get_submodule(name).weight.T  # Conv1D stores inputs x outputs
        weight *= torch.kron(torch.tensor(mask.to_grid()), torch.ones(mask.block)).to(weight)

sparse, dense = (
    each.generate(
        **inputs,
        max_new_tokens=16,
        do_sample=False,
        pad_token_id=tokenizer.eos_token_id,
        output_logits=True,
        return_dict_in_generate=True,
    )
    for each in (model, masked)
)
torch.testing.assert_close(sparse.sequences, dense.sequences)
torch.testing.assert_close(sparse.logits, dense.logits, rtol=1e-4, atol=1e-3)
print(tokenizer.decode(sparse.sequences[0]))
print("The text and its logits match those of the masked dense model.")
