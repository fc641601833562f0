"""Prunes DistilBERT's feed-forward layers in one line, and classifies sentences with it."""

import copy

import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import maskforge
import maskforge.torch as mft

NAME = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
SENTENCES = ["A warm, funny and beautifully acted film.", "Two dull hours that I want back."]

device = "cuda" if torch.cuda.is_available() else "cpu"
model = AutoModelForSequenceClassification.from_pretrained(NAME).to(device).eval()
inputs = AutoTokenizer.from_pretrained(NAME)(SENTENCES, padding=True, return_tensors="pt").to(
    device
)
masked = copy.deepcopy(model)

# Without further training, a model bears only light pruning.
report = mft.sparsify(model, block=32, density=0.8, include="*.ffn")
print(report)
maskforge.configure(batches=[inputs["input_ids"].numel()])
mft.freeze(model)  # mft.tune(model, inputs, freeze=True) would search for the fastest kernels

with torch.no_grad():
    for name, mask in report.converted.items():
        weight = masked.get_submodule(name).weight
        weight *= torch.kron(torch.tensor(mask.to_grid()), torch.ones(mask.block)).to(weight)
    logits = model(**inputs).logits
    torch.testing.assert_close(logits, masked(**inputs).logits, rtol=1e-4, atol=1e-4)

for sentence, label in zip(SENTENCES, logits.argmax(1).tolist(), strict=True):
    print(f"{model.config.id2label[label]}: {sentence}")
print("The logits match those of the masked dense model.")
