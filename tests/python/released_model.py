"""A model with each layout of checkpoint. `released/` has what commit 109f0cb wrote of it.

Run with that commit's package, `released_model.py FOLDER` writes those files.
"""

import sys
from pathlib import Path

import safetensors.torch
import torch
from torch import nn

import maskforge.torch as mft
from maskforge import patterns

SIZE = 16


def mask(seed):
    return patterns.uniform((SIZE, SIZE), (4, 8), 0.5, seed=seed)


def quantized(kind, **options):
    weight, bias = torch.randn(SIZE, SIZE), torch.randn(SIZE)
    return mft.QuantizedLinear.from_dense(weight, mask(5), bias, quantization=kind, **options)


def new_model(seed):
    """The masks of the linear and gated layers depend on the seed too."""
    torch.manual_seed(seed)
    layers = {
        "linear": mft.BlockSparseLinear(mask(seed), capacity=6),
        "frozen": mft.BlockSparseLinear(mask(seed + 1)).freeze(),
        "gated": mft.GatedLinear(mask(seed + 2), mask(seed + 3)),
        "experts": mft.GroupedLinear([mask(1), mask(2)], [mask(3), mask(4)]),
        "int4": quantized("int4", group=8, zero_points=True),
        "int8": quantized("int8", group=8),
        "fp8": quantized("fp8"),
    }
    mft.add_gates(layers["linear"])
    return nn.ModuleDict(layers)


@torch.no_grad()
def outputs(model):
    x, ends = torch.arange(3.0 * SIZE).sin().view(3, SIZE), torch.tensor([1, 3], dtype=torch.int32)
    return {name: each(x, ends) if name == "experts" else each(x) for name, each in model.items()}


def train(model, optimizer):
    optimizer.zero_grad()
    model.linear(torch.arange(float(SIZE)).cos()).square().sum().backward()
    optimizer.step()


def new_optimizer(model):
    return torch.optim.SGD(model.linear.parameters(), 0.1, momentum=0.9)


def main(folder):
    model = new_model(0)
    optimizer = new_optimizer(model)
    train(model, optimizer)
    model.linear.set_mask(mask(9), optimizer)
    train(model, optimizer)
    mft.save(model, folder / "model.safetensors")
    torch.save(optimizer.state_dict(), folder / "optimizer.pt")
    torch.save(model, folder / "pickled.pt")
    results = outputs(model)
    train(model, optimizer)
    results["trained"] = model.linear.to_dense().detach()
    safetensors.torch.save_file(results, folder / "results.safetensors")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
