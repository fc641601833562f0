import runpy
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from jax_support import (
    RAGGED,
    assert_near,
    dense_attention,
    dense_linear,
    jax,
    jnp,
    normal,
    operands,
    run_python,
    seen_by,
    with_gradients,
)

import maskforge
import maskforge.jax as mfj
from maskforge import patterns
from maskforge.jax import _ffi

SQUARE = patterns.uniform((512, 512), 64, 0.4, seed=1)


@pytest.fixture(autouse=True)
def needs_cuda():
    if jax.default_backend() != "gpu":
        pytest.skip("it needs JAX with CUDA")
    maskforge.configure(batches=[])


def widened(arrays):
    return [each.astype(np.float32) for each in arrays]


def test_check_grads():
    check_grads = pytest.importorskip("jax.test_util").check_grads
    with jax.enable_x64():
        x, values, bias = operands(RAGGED, 2, 3, dtype=np.float64)
        y = mfj.linear(x, values, RAGGED, bias)
        assert_near(y, x @ maskforge.matrix(values, mask=RAGGED).toarray().T + bias, 1e-14)
        check_grads(lambda x, w, b: mfj.linear(x, w, RAGGED, b), (x, values, bias), order=2)


def test_tensor_cores_under_vmap():
    given = operands(SQUARE, 3, 100, dtype=np.float16)
    ours = with_gradients(jax.vmap(lambda x, w, b: mfj.linear(x, w, SQUARE, b), (0, None, None)))
    twin = with_gradients(lambda x, w, b: dense_linear(x, w, SQUARE, b))
    assert_near(ours(*given), twin(*widened(given)), 2**-10)


def test_command_buffers_and_scan_follow_new_arrays_without_python(monkeypatch):
    x, stacked = normal((300, 512), (6, SQUARE.blocks, 64, 64), dtype=np.float16)

    def model(linear, unroll, x, stacked):
        def layer(h, values):
            return jnp.tanh(linear(h, values / 16, SQUARE)), None

        return jax.lax.scan(layer, x, stacked, unroll=unroll)[0]

    twin = with_gradients(partial(model, dense_linear, 1))
    programs = [
        with_gradients(partial(model, mfj.linear, unroll))
        .lower(x, stacked)
        .compile({"xla_gpu_graph_min_graph_size": 1})
        for unroll in (1, 6)
    ]
    monkeypatch.setattr(_ffi, "_provide", None)
    inputs = [
        (jnp.asarray(np.roll(x, i, 0)), jnp.asarray(np.roll(stacked, i, 0))) for i in range(4)
    ]
    results = [[program(*each) for each in inputs] for program in programs]
    for given, *all_got in zip(inputs, *results, strict=True):
        for got in all_got:
            assert_near(got, twin(*widened(given)), 0.01)


def test_attention():
    masks = [patterns.bigbird((320, 320), 64, 64, 1, 1), patterns.causal((320, 320), 64)]
    given = normal((2, 300, 4, 64), (2, 310, 2, 64), (2, 310, 2, 64), dtype=np.float16)
    keys = np.array([310, 129])
    seen = seen_by(masks, 300, 310, True).repeat(2, 0) & (
        np.arange(310) < keys[:, None, None, None]
    )
    ours = partial(mfj.attention, mask=masks, is_causal=True, key_lengths=keys)
    twin = with_gradients(partial(dense_attention, seen=seen))
    assert_near(with_gradients(ours)(*given), twin(*widened(given)), 0.005)
    with pytest.raises(maskforge.InputError, match="f16"):
        ours(*widened(given))


def test_a_matrix_eagerly_and_traced():
    x, values, _ = operands(RAGGED, 5)
    maskforge.configure(batches=[8])
    a = maskforge.matrix(values, mask=RAGGED)
    for function in (a.linear, jax.jit(a.linear), jax.jit(lambda x: x @ a.T)):
        assert_near(function(jnp.asarray(x)), x @ a.toarray().T)


def test_an_exported_program_makes_its_layers_before_it_is_captured(tmp_path):
    x, values, _ = operands(SQUARE, 300, dtype=np.float16)
    function = with_gradients(lambda x, w: mfj.linear(x, w, SQUARE))
    allowed = [jax.export.DisabledSafetyCheck.custom_call("maskforge")]
    exported = jax.export.export(function, disabled_checks=allowed)(x, values)
    (tmp_path / "program").write_bytes(exported.serialize())
    np.savez(tmp_path / "arrays.npz", x, values, *function(x, values))
    code = """
        import pathlib, sys, jax, maskforge.jax, numpy as np
        folder = pathlib.Path(sys.argv[1])
        program = jax.export.deserialize(bytearray((folder / "program").read_bytes()))
        arrays = [*np.load(folder / "arrays.npz").values()]
        run = jax.jit(program.call, compiler_options={"xla_gpu_graph_min_graph_size": 1})
        for _ in range(3):
            for got, wanted in zip(run(*arrays[:2]), arrays[2:], strict=True):
                assert (np.asarray(got) == wanted).all()"""
    run_python(code, tmp_path)


def test_the_flax_example():
    pytest.importorskip("flax")
    example = runpy.run_path(str(Path(__file__).parents[3] / "docs/examples/flax_transformer.py"))
    assert example["accuracies"][-1] > 0.9
