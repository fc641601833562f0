"""Masks and matrices from arrays: the same as from files, and in little memory."""

import tracemalloc

import numpy as np
import pytest
import scipy.sparse
import torch

import maskforge
from maskforge import InputError, Mask, _entries, patterns
from support import needs_gpu

pytestmark = pytest.mark.filterwarnings("ignore:Sparse .* beta")

CAUSAL = np.tril(np.ones((4, 4), bool))
BIAS = np.linspace(-2, 3, 16).reshape(4, 4)


def shuffled(dense):
    coo = scipy.sparse.coo_array(dense)
    order = np.random.default_rng(0).permutation(coo.nnz)
    return scipy.sparse.coo_array((coo.data[order], (coo.row[order], coo.col[order])), coo.shape)


SOURCES = {
    "numpy": np.asarray,
    "column-major": np.asfortranarray,
    "torch": torch.tensor,
    "negated view": lambda a: torch._neg_view(torch.tensor(-a)),
    "csr": scipy.sparse.csr_array,
    "csc": scipy.sparse.csc_array,
    "coo": shuffled,
    "torch coo": lambda a: torch.tensor(a).to_sparse(),
    "torch csc": lambda a: torch.tensor(a).to_sparse_csc(),
}
from_each_source = pytest.mark.parametrize("convert", SOURCES.values(), ids=SOURCES)
MAKERS = Mask, maskforge.matrix, lambda a: Mask(a, 2), lambda a: maskforge.matrix(a, 2)


@pytest.fixture(params=["whole", "in parts"])
def parts(request, monkeypatch):
    if request.param == "in parts":
        monkeypatch.setattr(_entries, "_TILE", 13)
        monkeypatch.setattr(_entries, "_CHUNK", 5)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (np.where(CAUSAL, 0, -np.inf), "is -inf, as in an additive"),
        (np.where(CAUSAL, 0, -1e9), r"every non-zero is -1e\+09, as in an additive"),
        (np.where(CAUSAL, 0, np.finfo("f4").min), "as in an additive"),
        (np.where(CAUSAL, 0, -10000), "every non-zero is -10000, as in"),
        (np.where(CAUSAL, 0, -100.0), "every non-zero is -100, as in"),
        (np.where(CAUSAL, 0, -2e4 + BIAS), "or less, as in an additive"),
        (np.where(CAUSAL, BIAS, -1e9), r"6 of the 16 values are -1e\+09"),
        (np.where(CAUSAL, BIAS, -1e4).astype("f2"), "6 of the 16 values are -10000"),
        (np.where(CAUSAL, BIAS, -1e4).astype("f4"), "6 of the 16 values are -10000"),
        (np.full((4, 4), -1e9), "16 of the 16 values"),
        (np.where(np.arange(16).reshape(4, 4) == 14, np.nan, BIAS), r"\(3, 2\), .* is NaN"),
        (np.where(CAUSAL, np.inf, 0), "is inf, which"),
    ],
)
def test_arrays_are_refused_as_their_files_are(tmp_path, parts, values, message):
    np.save(tmp_path / "m.npy", values)
    with pytest.raises(InputError, match=message):
        Mask.load(tmp_path / "m.npy")
    for array in (values, torch.tensor(values), values.tolist()):
        with pytest.raises(InputError, match=message):
            Mask.from_grid(array, 16)
    for name, convert in SOURCES.items():
        if values.dtype == "f2" and name in ("csr", "csc", "coo"):
            continue  # SciPy has no float16
        for make in MAKERS:
            with pytest.raises(InputError, match=message):
                make(convert(values))


def test_an_additive_mask_in_bfloat16_or_with_stored_zeros(tmp_path):
    additive = np.where(CAUSAL, 0, -1e4)
    blocked = scipy.sparse.bsr_array(additive / 100, blocksize=(4, 4))
    scipy.sparse.save_npz(tmp_path / "m.npz", blocked)
    for source in (torch.tensor(additive).bfloat16(), blocked, tmp_path / "m.npz"):
        with pytest.raises(InputError, match="additive"):
            maskforge.matrix(source)
    assert Mask.from_grid(additive == 0, 16).to_grid().tolist() == CAUSAL.tolist()


@from_each_source
@pytest.mark.parametrize(
    "values",
    [
        -np.eye(4),
        np.diag([-100.0, -200, 0, -100]),
        np.where(CAUSAL, 1e9, -1e9),
        np.diag([-1e6, -1e6, 1, 1]),
        np.full((4, 4), -100.0),
    ],
)
def test_negative_weights_are_weights(tmp_path, parts, convert, values):
    np.save(tmp_path / "m.npy", values)
    made = maskforge.matrix(convert(values))
    assert made.toarray().tolist() == values.tolist()
    assert made.mask == Mask.load(tmp_path / "m.npy")


@from_each_source
def test_with_a_mask_only_its_blocks_count(convert):
    weights = np.diag([-1e9, -1e9, -1e9])
    mask = Mask(weights != 0, 2)
    assert maskforge.matrix(convert(weights), mask=mask).toarray().tolist() == weights.tolist()
    weights[0, 2] = np.nan
    assert maskforge.matrix(convert(weights), mask=mask).toarray()[0].tolist() == [-1e9, 0, 0]
    weights[2, 2] = np.nan
    with pytest.raises(InputError, match=r"\(2, 2\), counted from 0, is NaN"):
        maskforge.matrix(convert(weights), mask=mask)


def test_block_values_must_be_finite_inside_the_matrix():
    mask, blocks = Mask(np.eye(3), 2), np.ones((2, 2, 2))
    blocks[1, 1, 1] = np.nan
    assert (maskforge.matrix(blocks, mask=mask) @ np.ones(3)).tolist() == [2, 2, 1]
    blocks[0, 1, 0] = np.inf
    with pytest.raises(InputError, match=r"\(1, 0\), counted from 0, is inf"):
        maskforge.matrix(blocks, mask=mask)


@pytest.mark.parametrize("seed", range(24))
def test_every_source_gives_the_mask_and_values_of_the_file(tmp_path, parts, seed):
    random = np.random.default_rng(seed)
    shape, block = random.integers(1, 40, 2).tolist(), random.integers(1, 7, 2).tolist()
    grid = patterns.uniform(shape, block, [0, 0.2, 0.6, 1][seed % 4], seed).to_grid()
    dense = np.kron(grid, np.ones(block))[: shape[0], : shape[1]] * random.uniform(1, 2, shape)
    dense[random.random(shape) < [0, 0.005, 0.1][seed % 3]] = 0
    np.save(tmp_path / "w.npy", dense)
    other = patterns.uniform(shape, (3, 2), 0.5, seed)
    kept = dense * np.kron(other.to_grid(), np.ones((3, 2)))[: shape[0], : shape[1]]
    for given in (None, (2, 5)):
        wanted = maskforge.matrix(tmp_path / "w.npy", given)
        for name, convert in SOURCES.items():
            made = maskforge.matrix(convert(dense), given)
            assert made.mask == wanted.mask, name
            np.testing.assert_array_equal(made.values, wanted.values, name)
    for convert in (*SOURCES.values(), lambda _: tmp_path / "w.npy"):
        np.testing.assert_array_equal(maskforge.matrix(convert(dense), mask=other).toarray(), kept)


def test_repeated_booleans_are_true(parts):
    places = [[0] * 7 + [1], [1] * 7 + [0]]
    truths = np.array([True] * 6 + [False] * 2)
    for edges in (
        scipy.sparse.coo_array((truths, places), (2, 2)),
        scipy.sparse.csr_array((truths, places[1], [0, 7, 8]), (2, 2)),
        torch.sparse_coo_tensor(places, truths, (2, 2), check_invariants=True),
    ):
        assert maskforge.matrix(edges).toarray().tolist() == [[0, 1], [0, 0]]


def test_tensors_that_numpy_cannot_view():
    assert Mask(torch.eye(2, dtype=torch.complex64).conj()) == Mask(np.eye(2))
    small = torch.tensor([[0, 1.5], [0, 0]]).to(torch.float8_e4m3fn)
    assert maskforge.matrix(small).toarray().tolist() == [[0, 1.5], [0, 0]]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (np.array([["0", "1"]]), "array of numbers"),
        (np.array([[None, 1]]), "array of numbers"),
        (np.ma.masked_equal([[1, -999]], -999), "masked entries"),
        (scipy.sparse.coo_array(([1e308, 1e308], ([0, 0], [0, 0]))), "is inf"),
    ],
)
def test_arrays_that_would_be_misread_are_refused(source, message):
    with pytest.raises(InputError, match=message):
        maskforge.matrix(source)


@pytest.mark.parametrize("block", [32, None])
@pytest.mark.parametrize(
    "convert",
    [
        np.asarray,
        np.asfortranarray,
        lambda a: a.astype(np.float16),
        lambda a: torch.tensor(a).bfloat16(),
        scipy.sparse.csr_array,
        lambda a: scipy.sparse.bsr_array(a, blocksize=(32, 32)),
    ],
)
def test_the_peak_of_memory_follows_the_stored_values(convert, block):
    random = np.random.default_rng(0)
    mask = patterns.uniform((2048, 2048), 32, 0.15)
    dense = np.kron(mask.to_grid(), np.ones((32, 32), "f4"))
    dense *= random.integers(0, 1000, mask.shape, np.int16)  # with zeros by chance
    source = convert(dense)
    stored = mask.blocks * 32 * 32 * source.dtype.itemsize
    for make in (Mask, lambda *arguments: maskforge.matrix(*arguments).mask):
        tracemalloc.start()
        try:
            made = make(source, block)
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
        assert made == mask
        assert peak < 3 * stored


def test_the_indices_of_a_mask_outlive_it():
    columns = Mask(np.eye(1000), 1).columns
    assert Mask(np.eye(1000)[::-1], 1).columns[0] == 999
    assert columns.tolist() == list(range(1000)) and not columns.flags.writeable


@needs_gpu
def test_a_tensor_on_a_gpu():
    mask = patterns.uniform((512, 640), 32, 0.3)
    dense = torch.tensor(np.kron(mask.to_grid(), np.full((32, 32), 3.0))).bfloat16()
    for source in (dense.cuda(), dense.cuda().to_sparse_csr()):
        made = maskforge.matrix(source)
        assert made.mask == mask
        np.testing.assert_array_equal(made.toarray(), dense.float().numpy())
