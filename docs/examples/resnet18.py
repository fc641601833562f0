"""Prunes ResNet-18's convolutions, folds its batch norms in, and checks it against a dense twin."""

import copy

import torch
from transformers import AutoModelForImageClassification

import maskforge
import maskforge.torch as mft

device = "cuda" if torch.cuda.is_available() else "cpu"
torch.backends.cudnn.allow_tf32 = False  # or the twin would round its operands
model = AutoModelForImageClassification.from_pretrained("microsoft/resnet-18").to(device).eval()
masked = copy.deepcopy(model)

# Without further training, a model bears only light pruning.
report = mft.sparsify(model, block=32, density=0.9, exclude="classifier")
print(report)
maskforge.configure(batches=[4096])  # output pixels
mft.freeze(model)  # mft.tune(model, images, freeze=True) would search for the fastest kernels

with torch.no_grad():
    for name, mask in report.converted.items():
        weight = masked.get_submodule(name).weight
        stored = torch.kron(torch.tensor(mask.to_grid()), torch.ones(mask.block)).to(weight)
        # A mask's columns are the input channels of one tap after the other.
        weight *= stored.unflatten(1, (*weight.shape[2:], -1)).permute(0, 3, 1, 2)
    for size in ((224, 224), (97, 130)):  # the second size compiles nothing
        images = torch.randn(2, 3, *size, device=device).to(memory_format=torch.channels_last)
        torch.testing.assert_close(
            model(images).logits, masked(images).logits, rtol=1e-4, atol=1e-4
        )
print("The logits match those of the masked dense model.")
