"""FSDP2 on two gloo ranks, against one process. Each rank runs this file."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_state_dict,
    set_model_state_dict,
    set_state_dict,
)

import maskforge
import maskforge.torch as mft
from maskforge import InputError, patterns
from support import dense_twin, mlp

pytestmark = pytest.mark.skipif(
    torch.__version__ < "2.6", reason="FSDP2 is public from PyTorch 2.6"
)
X = torch.randn(6, 8, 22, generator=torch.Generator().manual_seed(0), dtype=torch.float64)


def new_model(seed=0):
    """Its edges are ragged, and the ranks get unequal numbers of slots."""
    torch.manual_seed(seed)
    mft.sparsify(model := mlp(22, 22, 22, dtype=torch.float64), 4, 0.47)
    return model


def new_run(model):
    return model, torch.optim.AdamW(model.parameters(), 0.01)


def train(model, optimizer, steps, rows=slice(None)):
    regrowth = mft.Regrowth(model, optimizer, end=20, every=2)
    for step in steps:
        with regrowth.step(step):
            optimizer.zero_grad()
            model(X[step, rows]).square().mean().backward()
            optimizer.step()
        if step == 2:
            model(X[0])  # which leaves the root's parameters gathered
            mft.prune(model, 0.4)


def resumed(model, folder):
    model, optimizer = new_run(model)
    states = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
    dcp.load(states, checkpoint_id=folder)
    set_state_dict(
        model, optimizer, model_state_dict=states["model"], optim_state_dict=states["optimizer"]
    )
    return model, optimizer


def test_two_ranks_match_one_process_through_regrowth_and_resuming(tmp_path):
    train(*new_run(alone := new_model()), range(6))  # first, so that the ranks find its kernels
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo"}
    ranks = [
        subprocess.Popen([sys.executable, __file__, tmp_path, r], env=environment) for r in "01"
    ]
    try:
        assert [rank.wait(300) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    assert not set(alone[0].mask._places()) <= set(new_model()[0].mask._places())
    train(*resumed(on_one_rank := new_model(2), tmp_path / "run"), range(3, 6))
    models = [on_one_rank]
    for name in ("both", "0", "1"):
        models.append(mlp(22, 22, 22, dtype=torch.float64))
        mft.load(models[-1], tmp_path / f"{name}.safetensors")
    for model in models:
        assert [model[i].mask for i in (0, 2)] == [alone[i].mask for i in (0, 2)]
        torch.testing.assert_close(dense_twin(model).state_dict(), dense_twin(alone).state_dict())


def zeros_stay(sharded, folder, rows):
    """Under both FSDPs, and where the layers learn of their zeros only once they are sharded."""
    from torch.distributed.fsdp import FullyShardedDataParallel

    def pruned():
        torch.manual_seed(0)
        mft.sparsify(model := mlp(22, 22, 22, dtype=torch.float64), 4, 0.47, pattern="2:4")
        return model

    def trained_state(model, rows):
        optimizer = torch.optim.AdamW(model.parameters(), 0.01)
        for x in X[:2]:
            optimizer.zero_grad()
            model(x[rows]).square().mean().backward()
            optimizer.step()
        return {key: getattr(x, "full_tensor", x.clone)() for key, x in model.state_dict().items()}

    alone = pruned()
    mft.save(alone, file := folder / f"pruned{rows.start}.safetensors")
    zeros = alone[0].weight == 0
    wanted = trained_state(alone, slice(None))
    assert torch.equal(wanted["0.weight"] == 0, zeros)
    mft.load(loaded := sharded(new_model(1)), file)
    for model in (
        sharded(pruned()),
        loaded,
        *(
            FullyShardedDataParallel(pruned(), device_id=torch.device("cpu"), use_orig_params=keeps)
            for keeps in (False, True)
        ),
    ):
        torch.testing.assert_close(trained_state(model, rows), wanted)


def main(folder, rank):
    from torch.distributed.fsdp import fully_shard

    maskforge.configure(batches=[32])
    dist.init_process_group(
        "gloo", store=dist.FileStore(str(folder / "store"), 2), rank=rank, world_size=2
    )
    mesh, rows = dist.device_mesh.init_device_mesh("cpu", (2,)), slice(rank, None, 2)

    def sharded(model):
        fully_shard(model[0], mesh=mesh)
        return fully_shard(model, mesh=mesh)

    model, optimizer = new_run(sharded(new_model()))
    train(model, optimizer, range(3), rows)
    states = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
    dcp.save(states, checkpoint_id=folder / "run")
    model, optimizer = resumed(sharded(new_model(1)), folder / "run")
    train(model, optimizer, range(3, 6), rows)
    for name in ("both", rank):
        mft.save(model, folder / f"{name}.safetensors")
    with pytest.raises(maskforge.Error, match="rank 0 could not write"):
        mft.save(model, folder / "absent/m.safetensors")
    with pytest.raises(InputError, match="ranks have different masks"):
        model[0].set_mask(patterns.uniform((22, 22), 4, 0.3, seed=rank))

    mft.load(other := sharded(new_model(3)), folder / "both.safetensors")
    torch.testing.assert_close(other(X[0]), model(X[0]))
    other.reshard()
    first = new_model(0)
    options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
    set_model_state_dict(other, {} if rank else first.state_dict(), options=options)
    torch.testing.assert_close(other(X[0]), first(X[0]))
    own = new_model(rank)
    own[0].bias, own[2].bias = new_model(0)[0].bias, new_model(0)[2].bias
    torch.testing.assert_close(sharded(own)(X[0]), first(X[0]))
    zeros_stay(sharded, folder, rows)
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
