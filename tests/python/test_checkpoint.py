import errno
import json
import os
import signal
import subprocess
import sys

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

import maskforge
import maskforge.torch as mft
from maskforge import InputError, Mask, patterns
from maskforge.torch import BlockSparseLinear
from support import OTHER, RAGGED, dense_twin, elements, mlp


def model_of(mask=RAGGED, gated=False, **options):
    model = nn.Sequential(BlockSparseLinear(mask, **options))
    if gated:
        mft.add_gates(model)
        model[0].weight_gates.data[: mask.blocks].uniform_(0.5, 2)
    return model


def test_the_layout_is_the_documented_one():
    mask = Mask.from_grid([[0, 1], [0, 0], [1, 1]], (2, 4), (5, 7))
    state = model_of(mask, capacity=4).state_dict()
    assert state.pop("0.weight").shape == (4, 2, 4) and state.pop("0.bias").shape == (5,)
    assert {name: (tensor.dtype, tensor.tolist()) for name, tensor in state.items()} == {
        "0.weight_shape": (torch.int64, [5, 7]),
        "0.weight_row_start": (torch.int64, [0, 1, 1, 3]),
        "0.weight_columns": (torch.int32, [1, 0, 1, 0]),
    }


@pytest.mark.parametrize("saved_gates", [False, True])
@pytest.mark.parametrize(("capacity", "gated"), [(12, False), (16, True), (24, False)])
def test_load_state_dict_adopts_the_saved_mask(capacity, gated, saved_gates):
    saved = model_of(patterns.uniform((22, 27), (4, 8), 0.6), saved_gates, capacity=16)
    model, x = model_of(OTHER, gated, capacity=capacity), torch.randn(3, 27)
    model(x)
    weight, address = model[0].weight, model[0].weight.data_ptr()
    model.load_state_dict(saved.state_dict())
    assert model[0].mask == saved[0].mask and model[0].capacity == max(capacity, 16)
    assert model[0].weight is weight and (capacity < 16 or weight.data_ptr() == address)
    torch.testing.assert_close(model(x), saved(x))


def test_a_state_dict_that_is_kept_stays_whole_when_the_mask_changes():
    model, other = model_of(), model_of()
    state = model.state_dict()
    model[0].set_mask(OTHER)
    other.load_state_dict(state)
    assert torch.equal(other[0].to_dense(), model[0].to_dense())


def test_loading_by_assignment_and_from_a_dense_matrix():
    saved, model = model_of(OTHER), model_of(device="meta")
    model.load_state_dict(saved.state_dict(), assign=True)
    x = torch.randn(27)
    assert torch.equal(model(x), saved(x))

    dense = torch.randn(22, 27)
    with pytest.raises(RuntimeError, match="outside the mask"):
        model.load_state_dict({"0.weight": dense}, strict=False)
    model.load_state_dict({"0.weight": dense * elements(OTHER), "0.bias": torch.zeros(22)})
    assert torch.equal(model[0].to_dense(), dense * elements(OTHER))


@pytest.mark.parametrize("save", [mft.save, safetensors.torch.save_model])
def test_load_converts_a_dense_model_and_keeps_ties_and_gates(tmp_path, save):
    def build():
        model = mlp(16, 16, 16, 8)
        model[2].weight = model[0].weight
        return model

    saved, model, x = build(), build(), torch.randn(2, 16)
    mft.sparsify(saved, 4, 0.75, exclude="4")
    mft.add_gates(saved)
    mft.prune(saved, 0.5)
    save(saved, str(tmp_path / "m.safetensors"))
    mft.load(model, tmp_path / "m.safetensors")
    assert model[0].weight is model[2].weight and model[0].weight_gates is model[2].weight_gates
    torch.testing.assert_close(model.state_dict(), saved.state_dict(), rtol=0, atol=0)
    assert torch.equal(model(x), saved(x))
    assert [file.name for file in tmp_path.iterdir()] == ["m.safetensors"]


def test_hugging_faces_files_with_transposed_and_tied_weights(tmp_path):
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(n_layer=1, n_embd=16, n_head=2, vocab_size=20, n_positions=8)
    saved, model = (transformers.GPT2LMHeadModel(config).eval() for _ in range(2))
    mft.sparsify(saved, 4, 0.5)
    tokens = torch.randint(20, (2, 8))
    for each in (saved, dense_twin(saved)):
        each.save_pretrained(tmp_path)
        mft.load(model, tmp_path / "model.safetensors")
        assert torch.equal(model(tokens).logits, saved(tokens).logits)


@pytest.mark.parametrize("sizes", [(8, 8), (8, 8, 6), (8, 8, 4, 4)])
def test_the_checkpoint_of_another_model_changes_nothing(tmp_path, sizes):
    saved, model = mlp(8, 8, 4), mlp(*sizes)
    mft.sparsify(saved, 4, 0.5)
    mft.save(saved, tmp_path / "m.safetensors")
    with pytest.raises(InputError, match="in the model"):
        mft.load(model, tmp_path / "m.safetensors")
    assert type(model[0]) is nn.Linear


@pytest.mark.parametrize(("dtype", "gated"), [(torch.float32, True), (torch.bfloat16, False)])
def test_the_library_reads_what_pytorch_wrote(tmp_path, dtype, gated):
    model = model_of(gated=gated, capacity=20, dtype=dtype)
    model[0].weight.data[1] = 0  # as a block that has just been grown
    file = tmp_path / "m.safetensors"
    mft.save(model, file)
    assert Mask.load(file) == Mask.load(f"{file}:0.weight") == RAGGED
    wanted = model[0].to_dense().detach().float()
    np.testing.assert_array_equal(maskforge.matrix(f"{file}:0.weight").toarray(), wanted)


def test_the_command_tunes_each_layer_with_its_own_block_type_and_bias(tmp_path, command):
    def build():
        full = patterns.uniform((8, 8), 2, 1)
        layers = BlockSparseLinear(RAGGED), BlockSparseLinear(full, False, dtype=torch.float64)
        return nn.Sequential(*layers)

    file, database = tmp_path / "m.safetensors", tmp_path / "k.db"
    mft.save(build(), file)
    flags = "--device=cpu", "--batch=1", "--effort=quick", "--json", f"--db={database}"
    report = json.loads(command("tune", file, *flags).stdout)
    assert [each["name"] for each in report["results"]] == ["0.weight", "1.weight"]
    assert [each["name"] for each in report["skipped"]] == ["0.bias"]

    maskforge.configure(database=database, on_miss="fail", batches=[])
    model = build()
    mft.load(model, file)
    mft.freeze(model)
    assert [kernel.origin for layer in model for kernel in layer.kernels] == ["tuned"] * 2


@pytest.mark.parametrize(
    ("key", "change"),
    [
        ("weight_shape", None),
        ("weight_columns", None),
        ("weight_shape", lambda t: t * 2),
        ("weight_shape", lambda t: -t),
        ("weight_shape", lambda t: t[:1]),
        ("weight_row_start", lambda t: t[1:]),
        ("weight_row_start", lambda t: t[:0]),
        ("weight_row_start", lambda t: t * 2),
        ("weight_row_start", lambda t: -t),
        ("weight_row_start", lambda t: t.float()),
        ("weight_columns", lambda t: t + 4),
        ("weight_columns", lambda t: t.long() + 2**32),
        ("weight_columns", lambda t: t * 0),
        ("weight_columns", lambda t: t[1:]),
        ("weight_gates", lambda t: t[1:]),
        ("weight", lambda t: t[1:]),
        ("weight", lambda t: t[:, :0]),
    ],
)
def test_a_damaged_checkpoint_is_refused_by_both_readers(tmp_path, key, change):
    state, file = model_of(gated=True).state_dict(), tmp_path / "m.safetensors"
    tensor = state.pop(f"0.{key}")
    if change:
        state[f"0.{key}"] = change(tensor).clone()
    safetensors.torch.save_file(state, file)
    with pytest.raises(InputError, match="0.weight"):
        maskforge.matrix(f"{file}:0.weight")

    model = model_of(OTHER)
    before = model[0].to_dense()
    with pytest.raises(RuntimeError, match="0.weight: "):
        model.load_state_dict(state)
    assert torch.equal(model[0].to_dense(), before)


def test_the_library_reads_blocks_in_any_slots(tmp_path):
    model, file = model_of(gated=True, capacity=14), tmp_path / "m.safetensors"
    model[0].set_mask(OTHER)
    model[0].reset_parameters()
    mft.save(model, file)
    assert (safetensors.torch.load_file(file)["0.weight_columns"] < 0).all()
    wanted = model[0].to_dense().detach()
    np.testing.assert_array_equal(maskforge.matrix(f"{file}:0.weight").toarray(), wanted)


@pytest.mark.parametrize(
    "columns", [[-3, -3, -1], [-3, -2, 0], [-3, -6, -1], [-3, -4, -1], [-3, -1, -1]]
)
def test_slots_that_disagree_with_the_rows_are_refused(columns):
    layer = BlockSparseLinear(Mask.from_grid([[1, 1], [0, 0]], 2), capacity=3)
    state = layer.state_dict() | {"weight_columns": torch.tensor(columns)}
    with pytest.raises(RuntimeError, match="distinct blocks"):
        layer.load_state_dict(state)


def test_a_mask_is_not_loaded_without_its_values():
    model, state = model_of(), model_of(OTHER).state_dict()
    del state["0.weight"]
    with pytest.raises(RuntimeError, match="without it"):
        model.load_state_dict(state, strict=False)
    assert model[0].mask == RAGGED


def test_save_writes_every_kind_of_tensor_as_the_library_does(tmp_path):
    model = nn.Module()
    tensors = [
        torch.tensor(3),
        torch.ones(0, 2),
        torch.rand(3) > 0.5,
        torch.rand(2, 3).bfloat16().T,
    ]
    for number, tensor in enumerate([*tensors, torch.rand(5).to(torch.float8_e4m3fn)]):
        model.register_buffer(f'"é{number}', tensor)
    mft.save(model, tmp_path / "m.safetensors")
    loaded = safetensors.torch.load_file(tmp_path / "m.safetensors")
    torch.testing.assert_close(loaded, dict(model.state_dict()), rtol=0, atol=0)


def test_save_keeps_the_mode_and_a_link(tmp_path):
    file, link, model = tmp_path / "m.safetensors", tmp_path / "latest", model_of(OTHER)
    mft.save(model_of(), file)
    file.chmod(0o600)
    link.symlink_to(file.name)
    mft.save(model, link)
    assert link.is_symlink() and file.stat().st_mode & 0o777 == 0o600
    assert Mask.load(file) == OTHER


def test_a_killed_save_leaves_the_old_file_and_nothing_else(tmp_path):
    file = tmp_path / "m.safetensors"
    mft.save(model_of(), file)
    code = """if True:
        import os, sys, torch, maskforge.torch as mft
        os.fsync = lambda _: os.kill(os.getpid(), 9)
        mft.save(torch.nn.Linear(4, 4), sys.argv[1])"""
    assert subprocess.run([sys.executable, "-c", code, file]).returncode == -signal.SIGKILL
    assert [*tmp_path.iterdir()] == [file] and Mask.load(file) == RAGGED


def test_where_files_need_names_the_next_save_removes_what_was_left(tmp_path, monkeypatch):
    def open_named(path, flags, *more, real=os.open):
        if flags & os.O_TMPFILE == os.O_TMPFILE:
            raise OSError(errno.EOPNOTSUPP, "as on NFS")
        return real(path, flags, *more)

    monkeypatch.setattr(os, "open", open_named)
    file = tmp_path / "m.safetensors"
    (tmp_path / ".m.safetensors.0123.partial").write_text("of a killed writer")
    mft.save(model_of(), file)
    assert [*tmp_path.iterdir()] == [file] and Mask.load(file) == RAGGED
