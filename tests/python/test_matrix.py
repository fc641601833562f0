import pickle
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
import scipy.sparse
import scipy.sparse.linalg
import torch

import maskforge
from maskforge import InputError, patterns
from support import Foreign, misaligned

RANDOM = np.random.default_rng(0)
MASK = patterns.uniform((22, 27), (4, 8), 0.5)
FULL = RANDOM.standard_normal(MASK.shape).astype(np.float32)
DENSE = FULL * np.kron(MASK.to_grid(), np.ones(MASK.block, np.float32))[:22, :27]


@pytest.fixture(scope="module")
def a():
    return maskforge.matrix(FULL, mask=MASK)


def normal(*shape):
    return RANDOM.standard_normal(shape).astype(np.float32)


def assert_close(got, wanted):
    assert tuple(got.shape) == wanted.shape
    np.testing.assert_allclose(np.asarray(got), wanted, atol=2e-5)


@pytest.mark.parametrize(
    "x",
    [
        normal(27),
        normal(27, 5),
        normal(27, 1),
        normal(27, 0),
        normal(5, 27).T,
        normal(54, 9)[::-2, ::3],
        normal(27).astype(">f4"),
        normal(27, 3).astype(np.float64),
        normal(27).astype(np.float16),
        np.arange(27),
        np.arange(27, dtype=np.int8) % 3,
        list(range(27)),
    ],
)
def test_products_have_the_values_shape_and_type_that_scipy_gives(a, x):
    wanted = scipy.sparse.csr_array(DENSE) @ x
    got = a @ x
    assert type(got) is np.ndarray and got.dtype == wanted.dtype
    assert_close(got, wanted)


def test_both_sides_and_the_transposed_matrix(a):
    left, right = normal(3, 22), normal(2, 27, 3)
    assert_close(left @ a, left @ DENSE)
    assert_close(a.T @ left[0], DENSE.T @ left[0])
    assert_close(a @ right, DENSE @ right)
    assert_close(torch.from_numpy(left) @ a, left @ DENSE)
    assert_close(misaligned(torch.from_numpy(left)) @ a, left @ DENSE)
    assert a.T.T is a
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(a.T)).toarray(), DENSE.T)


def test_scipy_solves_with_it():
    system = scipy.sparse.diags([-1.0, 4.0, -2.0], [-1, 0, 1], shape=(40, 40))
    b = np.arange(40.0)
    x = scipy.sparse.linalg.lsqr(maskforge.matrix(system, 4), b, atol=1e-12, btol=1e-12)[0]
    np.testing.assert_allclose(system @ x, b, atol=1e-8)


def test_duplicates_add_up_and_integers_become_float64():
    a = maskforge.matrix(scipy.sparse.coo_array(([2, 3, 4], ([0, 0, 1], [1, 1, 0])), shape=(2, 2)))
    assert a.dtype == np.float64
    assert (a @ [1, 10]).tolist() == [50, 4]


def test_block_values_and_files(tmp_path, a):
    np.testing.assert_array_equal(maskforge.matrix(a.values, mask=MASK).toarray(), DENSE)
    np.save(tmp_path / "w.npy", DENSE)
    loaded = maskforge.matrix(tmp_path / "w.npy", MASK.block)
    assert loaded.mask == MASK
    np.testing.assert_array_equal(loaded.values, a.values)


def test_the_epilogue_and_out(a):
    x, bias, residual = normal(2, 3, 27), normal(22), normal(2, 3, 22)
    wanted = np.maximum(x @ DENSE.T + bias, 0) + residual
    assert a.linear(x, bias, activation="relu", residual=residual, out=residual) is residual
    assert_close(residual, wanted)

    wide = np.full((4, 30), 7, np.float32)
    same_rows = np.broadcast_to(x[0, 0], (4, 27))
    a.linear(same_rows, out=wide[:, 3:25])
    assert_close(wide[:, 3:25], same_rows @ DENSE.T)
    assert (wide[:, :3] == 7).all() and (wide[:, 25:] == 7).all()


@pytest.mark.parametrize("wrap", [np.asarray, torch.from_numpy, Foreign])
def test_operands_are_not_copied(a, wrap):
    x, out = normal(20_000, 40)[:, 5:32], np.empty((20_000, 22), np.float32)
    a.linear(x[:1])
    tracemalloc.start()
    with torch.profiler.profile(profile_memory=True) as profile:
        tracemalloc.reset_peak()
        before = tracemalloc.get_traced_memory()[0]
        a.linear(wrap(x), out=wrap(out))
        peak = tracemalloc.get_traced_memory()[1] - before
    tracemalloc.stop()
    peak += sum(max(event.self_cpu_memory_usage, 0) for event in profile.events())
    assert peak < x.nbytes / 4
    assert_close(out, x @ DENSE.T)


def test_pytorch_in_bfloat16():
    weight = torch.from_numpy(DENSE).bfloat16()
    x = torch.from_numpy(normal(27, 4)).bfloat16()
    y = maskforge.matrix(weight.to_sparse(), MASK.block) @ x
    torch.testing.assert_close(y, (weight.double() @ x.double()).bfloat16())


@pytest.mark.parametrize("name", ["jax.numpy", "tensorflow"])
def test_frameworks_whose_arrays_never_change(a, name):
    module = pytest.importorskip(name)
    convert = getattr(module, "asarray", None) or module.constant
    x = normal(27, 4)
    first, second = a @ convert(x), a @ convert(2 * x)
    assert type(first) is type(convert(x))
    assert_close(first, DENSE @ x)
    assert_close(second, DENSE @ (2 * x))
    assert maskforge.matrix(convert(DENSE), MASK.block).mask == MASK


def test_tuning_and_the_miss_policies(tmp_path, capsys):
    maskforge.configure(database=tmp_path / "k.db", on_miss="fail", batches=[])
    a, x = maskforge.matrix(DENSE, MASK.block), normal(27)
    with pytest.raises(maskforge.MissError, match=MASK.hash):
        a @ x
    [result] = a.tune([1], device="cpu", effort="quick")
    assert (result.batch, result.status) == (1, "tuned") and result.time_us > 0
    assert "1/1" in capsys.readouterr().err
    assert_close(a @ x, DENSE @ x)
    assert [(kernel.batch, kernel.origin) for kernel in a.kernels] == [(1, "tuned")]

    maskforge.configure(database=tmp_path / "empty.db", read_only_databases=[tmp_path / "k.db"])
    assert_close(maskforge.matrix(DENSE, MASK.block) @ x, DENSE @ x)
    with pytest.raises(InputError, match="effort"):
        a.tune([1], device="cpu", effort="none")


def read_only(array):
    array.flags.writeable = False
    return array


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda a: a @ normal(22), "cannot multiply"),
        (lambda a: a @ 2.0, "cannot multiply"),
        (lambda a: a @ np.ones(27, complex), "real"),
        (lambda a: a @ torch.ones(27, requires_grad=True), "requires a gradient"),
        (lambda a: a.linear(np.ones(27, int)), "use one of"),
        (lambda a: a.linear(normal(27), normal(21)), "bias is"),
        (lambda a: a.linear(normal(27), np.ones(22)), "bias is"),
        (lambda a: a.linear(normal(2, 27), residual=normal(22)), "residual is"),
        (lambda a: a.linear(normal(27), out=normal(44)[::2]), "out must"),
        (lambda a: a.linear(normal(27), out=read_only(normal(22))), "out must"),
        (lambda a: a.linear(normal(27), out=[0.0] * 22), "must be an array"),
        (lambda a: a.linear(x := normal(27), out=x[:22]), "overlaps"),
        (lambda a: a.linear(normal(27), activation="tanh"), "unknown activation"),
        (lambda a: maskforge.matrix(FULL.T, mask=MASK), "the mask is"),
        (lambda a: maskforge.matrix(a.values[1:], mask=MASK), "the mask takes"),
        (lambda a: maskforge.matrix(FULL * 1j), "complex"),
        (lambda a: maskforge.configure(on_miss="guess"), "unknown miss policy"),
        (lambda a: maskforge.configure(batches=[0]), "from 1"),
    ],
)
def test_bad_input_is_refused(a, call, message):
    with pytest.raises(InputError, match=message):
        call(a)


def test_the_core_imports_no_framework():
    code = """if True:
        import sys, maskforge
        assert (maskforge.matrix([[2.0]]) @ [3.0])[0] == 6 and maskforge.__version__[0].isdigit()
        assert not {"torch", "scipy", "jax"} & set(sys.modules)"""
    subprocess.run([sys.executable, "-c", code], check=True)
