"""A training run with regrowth, in one process or as one of two: `training_run.py FOLDER RANK`."""

import sys
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

import maskforge
import maskforge.torch as mft
from support import mlp

STEPS = 12
HALF_WAY = 6


def new_model(seed):
    torch.manual_seed(seed)
    model = mlp(24, 40, 12, dtype=torch.float64)
    mft.sparsify(model, 4, 0.4)
    return model


def new_optimizer(model):
    return torch.optim.Adam(model.parameters(), 0.02)


def batch(step):
    x = torch.randn(32, 24, dtype=torch.float64, generator=torch.Generator().manual_seed(step))
    return x, (x[:, :12] + x[:, 12:]).abs()


def train(model, optimizer, steps, rank=0, ranks=1):
    regrowth = mft.Regrowth(model, optimizer, end=2 * STEPS, every=2)
    for step in steps:
        x, target = (each.chunk(ranks)[rank] for each in batch(step))
        with regrowth.step(step):
            optimizer.zero_grad()
            torch.nn.functional.mse_loss(model(x), target).backward()
            optimizer.step()


def main(folder, rank):
    maskforge.configure(batches=[32])
    store = dist.FileStore(str(folder / "store"), 2)
    dist.init_process_group(
        "gloo", store=store, rank=rank, world_size=2, timeout=timedelta(minutes=2)
    )
    # The ranks start from different values, and so from different masks.
    model = torch.nn.parallel.DistributedDataParallel(new_model(rank), gradient_as_bucket_view=True)
    optimizer = new_optimizer(model)
    train(model, optimizer, range(HALF_WAY), rank, 2)
    mft.save(model, folder / f"{rank}.safetensors")
    torch.save(optimizer.state_dict(), folder / f"{rank}.optimizer")
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
