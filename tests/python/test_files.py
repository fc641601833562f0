"""Files as other programs save them, and as people type them."""

import json
import struct

import numpy as np
import pytest
import safetensors.numpy
import scipy.sparse

import maskforge
from maskforge import InputError, Mask

WIDE = np.array([[1, 0, 2, 0, 0, 0], [0, 0, 0, 3, 0, 4]], np.float32)
SQUARE = np.triu(np.arange(1.0, 17).reshape(4, 4))


def loaded(path):
    return maskforge.matrix(path, 1).toarray().tolist()


def arrays_of(matrix, prefix):
    names = ("row", "col") if matrix.format == "coo" else ("indices", "indptr")
    return {prefix + name: getattr(matrix, name) for name in ("data", "shape", *names)}


@pytest.mark.parametrize("prefix", ["", "adj_", "adj_matrix."])
@pytest.mark.parametrize(
    "matrix",
    [
        scipy.sparse.csr_array(SQUARE),
        scipy.sparse.csr_array(WIDE),
        scipy.sparse.csc_array(WIDE),
        scipy.sparse.coo_array(WIDE),
        scipy.sparse.bsr_array(WIDE, blocksize=(2, 3)),
    ],
)
def test_the_arrays_of_a_sparse_matrix_may_be_saved_one_by_one(tmp_path, matrix, prefix):
    np.savez(tmp_path / "m.npz", labels=np.arange(3), **arrays_of(matrix, prefix))
    assert loaded(tmp_path / "m.npz") == matrix.toarray().tolist()


def test_one_of_several_sparse_matrices_is_named(tmp_path, command):
    file = tmp_path / "graph.npz"
    adjacency, features = scipy.sparse.csr_array(SQUARE), scipy.sparse.csc_array(SQUARE)
    parts = arrays_of(adjacency, "adj_") | arrays_of(features, "attr_")
    np.savez(file, **parts, attr_format="csc", dense=WIDE)
    assert loaded(f"{file}:adj") == loaded(f"{file}:attr") == SQUARE.tolist()
    assert loaded(f"{file}:dense") == WIDE.tolist()
    assert "taken for CSR" in command("mask", "info", f"{file}:adj").stderr
    with pytest.raises(InputError, match="'adj', 'attr'; name one as FILE:NAME"):
        Mask.load(file)


@pytest.mark.parametrize("name", ["m.safetensors", "m.weights"])
def test_a_safetensors_header_may_start_with_blanks(tmp_path, name):
    clean = safetensors.numpy.save({"w": WIDE})
    padded = struct.pack("<Q", struct.unpack("<Q", clean[:8])[0] + 8) + b"   \n\t   " + clean[8:]
    assert safetensors.numpy.load(padded)["w"].tolist() == WIDE.tolist()
    (tmp_path / name).write_bytes(padded)
    assert loaded(tmp_path / name) == WIDE.tolist()


def test_shards_may_hold_more_than_their_index_lists(tmp_path):
    index = tmp_path / "m.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": {"a": "1.safetensors", "b": "2.safetensors"}}))
    first = {"a": WIDE, "b": 9 * WIDE, "extra": SQUARE, "both": WIDE}
    safetensors.numpy.save_file(first, tmp_path / "1.safetensors")
    safetensors.numpy.save_file({"b": 2 * WIDE, "both": WIDE}, tmp_path / "2.safetensors")
    for name, wanted in {"a": WIDE, "b": 2 * WIDE, "extra": SQUARE, "both": WIDE}.items():
        assert loaded(f"{index}:{name}") == wanted.tolist()

    safetensors.numpy.save_file({"b": WIDE, "both": 3 * WIDE}, tmp_path / "2.safetensors")
    with pytest.raises(InputError, match="'both' differs between 1.safetensors and 2.safetensors"):
        Mask.load(f"{index}:both")


@pytest.mark.parametrize(("largest", "dtype"), [(2**24, np.float32), (2**24 + 1, np.float64)])
def test_integers_are_not_rounded_unasked(tmp_path, command, largest, dtype):
    np.save(tmp_path / "w.npy", [[largest, 0], [0, 1]])
    np.save(tmp_path / "x.npy", [1.0, 0.0])
    made = maskforge.matrix(tmp_path / "w.npy")
    assert made.dtype == dtype and made.toarray().tolist() == [[largest, 0], [0, 1]]
    run = "run", tmp_path / "w.npy", "--device=cpu", "--input", tmp_path / "x.npy"
    run += "--output", tmp_path / "y.npy"
    if dtype == np.float64:
        assert "f32 would round its integers" in command(*run, status=2).stderr
        run += ("--dtype=f64",)
    command(*run)
    assert np.load(tmp_path / "y.npy").tolist() == [largest, 0]


def test_a_character_that_looks_like_another_is_named(tmp_path):
    (tmp_path / "w.csv").write_text("1.5,0\n0,\N{MINUS SIGN}2.5\n", encoding="utf-8")
    with pytest.raises(InputError, match="line 2: .* outside ASCII"):
        Mask.load(tmp_path / "w.csv")
