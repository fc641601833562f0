"""Two ranks whose masks may differ. Each runs this file as `test_ranks.py FOLDER RANK`."""

import os
import subprocess
import sys
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import maskforge
import maskforge.torch as mft
from maskforge import InputError, patterns
from support import mlp


def new_model(seed):
    torch.manual_seed(seed)
    model = mlp(16, 16, 16, bias=False)
    mft.sparsify(model, 4, 0.5)
    return model


def mask(seed):
    return patterns.uniform((16, 16), 4, 0.5, seed=seed)


def inputs(rank):
    return torch.randn(3, 16, generator=torch.Generator().manual_seed(rank))


def assert_gradients_are_averaged(wrapped, model, alone, rank):
    for each in (wrapped, alone):
        each.zero_grad()
    wrapped(inputs(rank)).square().sum().backward()
    (alone(torch.cat([inputs(0), inputs(1)])).square().sum() / 2).backward()
    for got, wanted in zip(model.parameters(), alone.parameters(), strict=True):
        whole = got.grad.full_tensor() if hasattr(got, "device_mesh") else got.grad
        torch.testing.assert_close(whole, wanted.grad)


def replicated(rank):
    model, alone = new_model(rank), new_model(0)
    wrapped = DistributedDataParallel(model)
    for change in (
        lambda each: each[0].set_mask(mask(3)),
        lambda each: mft.prune(each, 0.25),
        lambda each: (mft.freeze(each), mft.unfreeze(each)),
    ):
        change(model), change(alone)
        assert_gradients_are_averaged(wrapped, model, alone, rank)
    model[0].set_capacity()
    with pytest.raises(InputError, match="DistributedDataParallel anew"):
        wrapped(inputs(rank))


def masks_that_come_to_differ(rank):
    model = new_model(0)
    wrapped = DistributedDataParallel(model)
    if rank == 1:
        model.load_state_dict(new_model(1).state_dict())
    with pytest.raises(InputError, match="ranks have different masks"):
        wrapped(inputs(rank)).sum().backward()
    with pytest.raises(InputError, match="ranks have different masks"):
        DistributedDataParallel(mft.GroupedLinear([mask(rank)]))
    with pytest.raises(InputError, match="before wrapping"):
        mft.sparsify(DistributedDataParallel(mlp(16, 16)), 4, 0.5)


def broadcast(rank):
    model = new_model(rank)
    model(inputs(0))
    for tensor in model.state_dict().values():
        dist.broadcast(tensor, 0)
    assert torch.equal(model(inputs(0)), new_model(0)(inputs(0)))


def sharded(rank, folder):
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict
    from torch.distributed.fsdp import fully_shard

    mesh = dist.device_mesh.init_device_mesh("cpu", (2,))
    with pytest.raises(InputError, match="ranks have different masks"):
        fully_shard(mft.GroupedLinear([mask(rank)]), mesh=mesh)
    model, resumed, alone = new_model(0), new_model(1), new_model(0)
    for each in (model, alone):
        each[0].set_mask(mask(3))
    for each in (model, resumed):
        fully_shard(each, mesh=mesh)
    dcp.save(get_model_state_dict(model), checkpoint_id=folder / "sharded")
    state = get_model_state_dict(resumed)
    dcp.load(state, checkpoint_id=folder / "sharded")
    set_model_state_dict(resumed, state)
    assert_gradients_are_averaged(resumed, resumed, alone, rank)
    for call in (mft.freeze, mft.densify):
        with pytest.raises(InputError, match="sharded"):
            call(model)


def test_values_of_different_masks_never_mix(tmp_path):
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo"}
    ranks = [
        subprocess.Popen([sys.executable, __file__, tmp_path, rank], env=environment)
        for rank in "01"
    ]
    try:
        assert [rank.wait(300) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()


def main(folder, rank):
    maskforge.configure(batches=[32])
    store = dist.FileStore(str(folder / "store"), 2)
    dist.init_process_group(
        "gloo", store=store, rank=rank, world_size=2, timeout=timedelta(minutes=2)
    )
    replicated(rank)
    masks_that_come_to_differ(rank)
    broadcast(rank)
    if torch.__version__ >= "2.6":
        sharded(rank, folder)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
