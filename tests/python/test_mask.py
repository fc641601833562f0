import copy
import pickle

import numpy as np
import pytest
import scipy.sparse
import torch

import maskforge
from maskforge import InputError, Mask, patterns

GRID = np.array([[1, 0, 1], [0, 0, 0], [0, 1, 1]], bool)
DENSE = np.kron(GRID, np.full((2, 4), 3.0))


@pytest.mark.filterwarnings("ignore:Sparse .* beta")
@pytest.mark.parametrize(
    "convert",
    [
        np.asarray,
        np.ndarray.tolist,
        torch.tensor,
        lambda a: torch.tensor(a, dtype=torch.bfloat16, requires_grad=True),
        scipy.sparse.csr_array,
        scipy.sparse.coo_matrix,
        scipy.sparse.lil_array,
        lambda a: scipy.sparse.bsr_array(a, blocksize=(2, 4)),
        lambda a: torch.tensor(a).to_sparse(),
        lambda a: torch.tensor(a).to_sparse_csr(),
        lambda a: torch.tensor(a).to_sparse_csc(),
        lambda a: torch.tensor(a).to_sparse_bsr((2, 4)),
        lambda a: torch.tensor(a).to_sparse_bsc((2, 4)),
    ],
)
def test_every_kind_of_matrix_gives_the_same_mask_and_values(convert):
    mask = Mask(convert(DENSE))
    assert (mask.shape, mask.block, mask.grid, mask.blocks) == ((6, 12), (2, 4), (3, 3), 4)
    assert mask.row_start.tolist() == [0, 2, 2, 4]
    assert mask.columns.tolist() == [0, 2, 1, 2]
    assert mask == Mask.from_grid(GRID, (2, 4))
    np.testing.assert_array_equal(maskforge.matrix(convert(DENSE)).toarray(), DENSE)


@pytest.mark.filterwarnings("ignore:Sparse .* beta")
def test_a_stored_block_of_zeros_stays_stored():
    parts = np.zeros((1, 2, 2)), [1], [0, 1]
    assert Mask(scipy.sparse.bsr_array(parts, shape=(2, 4))).columns.tolist() == [1]
    tensor = torch.sparse_bsr_tensor(
        [0, 1], [1], torch.zeros(1, 2, 2), (2, 4), check_invariants=True
    )
    assert Mask(tensor).columns.tolist() == [1]


def test_a_given_block_may_leave_ragged_edges():
    mask = Mask(np.eye(5, 7), (2, 3))
    assert mask.to_grid().astype(int).tolist() == [[1, 0, 0], [1, 1, 0], [0, 1, 0]]
    assert mask == Mask.from_grid(mask.to_grid(), (2, 3), (5, 7))


@pytest.mark.parametrize("density", [0, 0.3, 1])
def test_a_mask_survives_files_and_copies(tmp_path, density):
    mask = patterns.uniform((30, 41), (4, 8), density)
    mask.save(tmp_path / "mask.npz")
    assert Mask.load(tmp_path / "mask.npz", (4, 8)) == mask
    assert {pickle.loads(pickle.dumps(mask)), copy.deepcopy(mask)} == {mask}


@pytest.mark.parametrize(
    ("name", "arguments", "flags"),
    [
        ("uniform", (0.3, 7), "--density 0.3 --seed 7"),
        ("equal_rows", (0.3, 7), "--density 0.3 --seed 7"),
        ("banded", (9,), "--width 9"),
        ("block_diagonal", (4,), "--groups 4"),
        ("barabasi_albert", (2, 7), "--links 2 --seed 7"),
        ("watts_strogatz", (2, 0.4, 7), "--links 2 --rewire 0.4 --seed 7"),
        ("butterfly", (2,), "--levels 2"),
    ],
)
def test_patterns_are_those_of_the_command(tmp_path, command, name, arguments, flags):
    file = tmp_path / "mask.npz"
    pattern = name.replace("_", "-")
    command("mask", "make", pattern, "--shape=64x64", "--block=4", *flags.split(), "-o", file)
    assert getattr(patterns, name)((64, 64), 4, *arguments) == Mask.load(file, 4)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Mask(np.ones(3)), "2 dimensions"),
        (lambda: Mask("fc1.npy"), "array of numbers"),
        (lambda: Mask(DENSE, 0), "from 1"),
        (lambda: Mask(DENSE, 2**64 + 2), "from 1"),
        (lambda: Mask(DENSE, 2.5), "whole number"),
        (lambda: Mask.from_grid(GRID, 2, (9, 9)), "has a grid of"),
        (lambda: Mask.from_indices((4, 4), 2, [0, 1], [0]), "needs 3 row starts"),
        (lambda: Mask.from_indices((4, 4), 2, [0, 1, 9], [0]), "end at the number"),
        (lambda: Mask.from_indices((4, 4), 2, [0, 1, 1], [2**32]), "too large"),
        (lambda: Mask.from_indices((4, 4), 2, [0, 2, 2], [1, 0]), "sort the columns"),
        (lambda: Mask.load("absent.npy"), "absent.npy"),
        (lambda: Mask.load("a\0b"), "null character"),
        (lambda: patterns.uniform((8, 8), 2, 1.5), "from 0 to 1"),
    ],
)
def test_bad_input_is_refused(make, message):
    with pytest.raises(InputError, match=message):
        make()
