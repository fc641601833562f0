import os
import subprocess
import sys
from pathlib import Path

import torch

import maskforge.torch as mft
import training_run
from training_run import HALF_WAY, STEPS, batch, new_model, new_optimizer, train


def masks(model):
    return [model[0].mask, model[2].mask]


def assert_alike(model, wanted):
    assert masks(model) == masks(wanted)
    torch.testing.assert_close(model.state_dict(), wanted.state_dict(), rtol=0, atol=1e-9)


def test_train_on_two_ranks_resume_tune_and_run_from_cpp(tmp_path, command):
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo"}
    ranks = [
        subprocess.Popen([sys.executable, training_run.__file__, tmp_path, rank], env=environment)
        for rank in "01"
    ]
    try:
        alone = new_model(0)
        optimizer, first_masks = new_optimizer(alone), masks(alone)
        train(alone, optimizer, range(HALF_WAY))
        assert [rank.wait(300) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    middle_masks = masks(alone)

    # Both ranks have what one process has.
    resumed = new_model(7)
    for rank in "10":
        mft.load(resumed, tmp_path / f"{rank}.safetensors")
        assert_alike(resumed, alone)

    # A resumed run goes on as the one that never stopped.
    resumed_optimizer = new_optimizer(resumed)
    resumed_optimizer.load_state_dict(torch.load(tmp_path / "0.optimizer", weights_only=True))
    train(resumed, resumed_optimizer, range(HALF_WAY, STEPS))
    train(alone, optimizer, range(HALF_WAY, STEPS))
    assert_alike(resumed, alone)
    assert len({*first_masks, *middle_masks, *masks(resumed)}) == 6

    # C++ runs the checkpoint once it is tuned, and refuses to before.
    file, database, x = tmp_path / "model.safetensors", tmp_path / "model.db", batch(STEPS)[0]
    mft.save(resumed.float(), file)
    program = Path(os.environ["MASKFORGE_BUILD_DIR"], "bin", "checkpoint_on_cpu")

    def run_cpp():
        words = [program, database, f"{file}:0.weight", f"{file}:2.weight"]
        numbers = " ".join(map(str, x.flatten().tolist()))
        return subprocess.run(words, input=numbers, capture_output=True, text=True)

    assert "no tuned kernel" in run_cpp().stderr
    command("tune", file, "--device=cpu", "--batch=32", "--effort=quick", "--db", database)
    process = run_cpp()
    assert process.returncode == 0, process.stderr
    y = torch.tensor([float(line) for line in process.stdout.split()]).view(32, 12)
    torch.testing.assert_close(y, alone(x).float())
