"""What a release stored opens whole."""

from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch

import maskforge
import maskforge.torch as mft
from released_model import new_model, new_optimizer, outputs, train

FOLDER = Path(__file__).with_name("released")
FILE = FOLDER / "model.safetensors"


@pytest.fixture
def model():
    model = new_model(20)
    mft.load(model, FILE)
    return model


@pytest.fixture
def results():
    return safetensors.torch.load_file(FOLDER / "results.safetensors")


@pytest.mark.parametrize("pickled", [False, True])
def test_every_layout_loads_computes_and_is_written_again(model, results, pickled, tmp_path):
    model = torch.load(FOLDER / "pickled.pt", weights_only=False) if pickled else model
    del results["trained"]
    torch.testing.assert_close(outputs(model), results)
    mft.save(model, tmp_path / "m.safetensors")
    old, new = map(safetensors.torch.load_file, (FILE, tmp_path / "m.safetensors"))
    kept = [name for name in old if name.startswith(("linear", "frozen", "gated"))]
    assert all(torch.equal(new[name], old[name]) for name in kept)
    mft.load(again := new_model(21), tmp_path / "m.safetensors")
    torch.testing.assert_close(outputs(again), outputs(model), rtol=0, atol=0)


def test_training_resumes(model, results):
    optimizer = new_optimizer(model)
    optimizer.load_state_dict(torch.load(FOLDER / "optimizer.pt", weights_only=True))
    train(model, optimizer)
    torch.testing.assert_close(model.linear.to_dense(), results["trained"])


@pytest.mark.parametrize("name", ["linear", "frozen", "gated.both"])
def test_the_library_reads_them(model, name):
    wanted = model.get_submodule(name).to_dense().detach()
    np.testing.assert_array_equal(maskforge.matrix(f"{FILE}:{name}.weight").toarray(), wanted)
