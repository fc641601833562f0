import runpy
import subprocess
from functools import partial
from pathlib import Path
from types import SimpleNamespace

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
from maskforge import InputError, Mask, patterns
from maskforge.jax import _ffi

check_grads = pytest.importorskip("jax.test_util").check_grads
ROOT = Path(__file__).parents[3]
# The second block row of the first one is empty.
HEADS = [Mask.from_grid(grid, 16, (40, 48)) for grid in ([[1, 0, 1], [0] * 3, [1] * 3], np.eye(3))]


@pytest.fixture(autouse=True)
def on_the_host(monkeypatch):
    """XLA's optimisations of the small twins would take much of the time."""
    monkeypatch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
    jax.config.update("jax_disable_most_optimizations", True)
    with jax.default_device(jax.devices("cpu")[0]):
        yield
    jax.config.update("jax_disable_most_optimizations", False)


def sparse(x, values, bias):
    return mfj.linear(x, values, RAGGED, bias)


def dense(x, values, bias):
    return dense_linear(x, values, RAGGED, bias)


def test_check_grads_of_linear():
    with jax.enable_x64():
        given = operands(RAGGED, 2, 3, dtype=np.float64)
        assert_near(sparse(*given), jax.jit(dense)(*given), 1e-14)
        check_grads(sparse, given, order=2)


@pytest.mark.parametrize(
    "axes", [(1, None, None), (None, 0, None), (None, None, 1), (0, 3, 0)], ids=str
)
def test_vmap_of_grad(axes):
    given = [
        each if axis is None else np.stack([each, -2 * each, each + 1], axis)
        for each, axis in zip(operands(RAGGED, 5), axes, strict=True)
    ]
    got, wanted = (jax.vmap(with_gradients(f), axes)(*given) for f in (sparse, dense))
    assert_near(got, wanted)


def test_grad_of_vmap_is_one_launch_for_each_product():
    given, function = operands(RAGGED, 3), with_gradients(jax.vmap(sparse, (0, None, None)))
    assert_near(function(*given), with_gradients(dense)(*given))
    text = function.lower(*given).as_text()
    assert text.count("custom_call @maskforge") == text.count("custom_call") == 3
    assert "while" not in text


def test_scan_over_layers_with_remat_and_donation():
    mask = patterns.uniform((24, 24), 8, 0.5)
    x, stacked = normal((5, 24), (3, mask.blocks, 8, 8))

    def model(linear, x, stacked):
        layer = jax.checkpoint(lambda h, values: (jnp.tanh(linear(h, values / 4, mask)), None))
        return jax.lax.scan(layer, x, stacked)[0]

    got, wanted = (
        with_gradients(partial(model, f))(x, stacked) for f in (mfj.linear, dense_linear)
    )
    assert_near(got, wanted)
    donating = jax.jit(mfj.linear, donate_argnums=0)  # the mask is an ordinary argument
    assert_near(donating(jnp.array(x), stacked[0], mask), dense_linear(x, stacked[0], mask))


def test_masks_that_differ_only_in_their_blocks():
    other = Mask.from_grid(RAGGED.to_grid()[::-1], RAGGED.block, RAGGED.shape)
    x, values, _ = operands(RAGGED, 5)
    both = jax.jit(lambda f: [f(x, values, mask) for mask in (RAGGED, other)], static_argnums=0)
    assert_near(both(mfj.linear), both(dense_linear))


def test_vectors_and_what_is_empty():
    empty = Mask.from_grid(np.zeros((2, 2)), 4)
    for mask, lead in ((RAGGED, ()), (RAGGED, (0,)), (empty, (3,))):
        got, wanted = (
            with_gradients(lambda x, w, b, f=f, mask=mask: f(x, w, mask, b))(*operands(mask, *lead))
            for f in (mfj.linear, dense_linear)
        )
        assert_near(got, wanted)


def test_types_are_promoted_and_jit_may_be_off():
    x, values, bias = operands(RAGGED, 5)
    x = x.astype(jnp.bfloat16)
    with jax.disable_jit():
        y = sparse(x, values, bias)
    assert y.dtype == np.float32
    assert_near(y, jax.jit(dense)(x, values, bias))


def test_the_gradient_of_a_bias_is_summed_in_float32():
    x, values, bias = operands(RAGGED, 1000, dtype=jnp.bfloat16)
    cotangent = normal((1000, 22), dtype=jnp.bfloat16)[0]
    [got] = jax.vjp(partial(sparse, x, values), bias)[1](cotangent)
    assert_near(got, cotangent.astype(np.float64).sum(0), 2**-8)


def test_a_matrix_under_each_transformation():
    weight = np.kron(np.eye(2, dtype="f4"), np.ones((32, 32), "f4")) * normal((64, 64))[0]
    a, x = maskforge.matrix(weight, block=32), jnp.asarray(normal((4, 64))[0])
    wanted = np.asarray(x) @ weight.T
    for function in (
        a.linear,
        jax.jit(a.linear),
        jax.vmap(a.linear),
        lambda x: x @ a.T,
        jax.jit(lambda x: x @ a.T),
        jax.jit(lambda x: (a @ x.T).T),
        jax.jit(lambda _: a.linear(x)),
        jax.jit(lambda x: jax.pure_callback(lambda v: a.linear(np.asarray(v)), x, x)),
    ):
        assert_near(function(x), wanted)
    assert_near(jax.grad(lambda x: a.linear(x).sum())(x), np.ones((4, 64)) @ weight)


def test_a_traced_matrix_has_every_epilogue():
    x, values, bias = operands(RAGGED, 5)
    a, [residual] = maskforge.matrix(values / 4, mask=RAGGED), normal((5, 22))
    with pytest.raises(InputError) as listing:
        a.linear(x, activation="?")
    names = str(listing.value).partition("use ")[2].replace("one of", "").replace(" or ", ",")
    for name in map(str.strip, names.split(",")):
        run = partial(a.linear, activation=name, residual=residual)
        assert_near(jax.jit(run)(x, bias), run(x, bias))
    assert jax.jit(run)(x.astype(jnp.bfloat16), bias).dtype == jnp.bfloat16


def test_check_grads_of_attention():
    def attend(q, k, v):
        o, lse = mfj.attention(q, k, v, HEADS, is_causal=True, return_lse=True)
        return o, jnp.where(lse == -jnp.inf, 0, lse)

    with jax.enable_x64():
        q, k, v = normal((40, 4, 8), (45, 2, 8), (45, 2, 8), dtype=np.float64)
        seen = seen_by(HEADS, 40, 45, causal=True).repeat(2, 0)
        o, lse = jax.jit(attend)(q, k, v)
        assert_near(o, jax.jit(dense_attention)(q, k, v, seen), 1e-13)
        sums = (np.exp(np.einsum("qhd,khd->hqk", q, k.repeat(2, 1)) / 8**0.5) * seen).sum(-1)
        assert_near(lse, np.log(np.where(sums == 0, 1, sums)).T, 1e-13)
        check_grads(jax.jit(attend), (q, k, v), order=2)


def test_attention_with_a_window_lengths_and_a_learned_scale():
    given = *normal((3, 40, 2, 8), (3, 45, 2, 8), (3, 45, 2, 8)), np.float32(-0.3)
    queries, keys = np.array([40, 17, 9]), np.array([33, 45, 0])
    seen = seen_by(HEADS[:1], 40, 45, window=12, sinks=3)
    seen = seen & (np.arange(40)[:, None] < queries[:, None, None, None])
    seen = seen & (np.arange(45) < keys[:, None, None, None])
    options = {"window": 12, "sinks": 3, "query_lengths": queries, "key_lengths": keys}
    functions = (
        lambda q, k, v, scale: mfj.attention(q, k, v, HEADS[0], scale=scale, **options),
        lambda q, k, v, scale: dense_attention(q, k, v, seen, scale),
    )
    assert_near(*(with_gradients(f)(*given) for f in functions))
    assert_near(*(jax.jit(partial(jax.jvp, f))(given, given) for f in functions))


def test_attention_under_vmap_and_scan():
    q, k, v = normal((2, 40, 3, 2, 8), (2, 45, 2, 8), (2, 45, 2, 8))

    def model(attend, q, k, v):
        mapped = jax.vmap(attend, (2, None, None), 2)
        return jax.lax.scan(lambda q, _: (mapped(q, k, v), None), q, length=2)[0]

    ours = with_gradients(partial(model, partial(mfj.attention, mask=HEADS)))
    twin = with_gradients(partial(model, partial(dense_attention, seen=seen_by(HEADS, 40, 45))))
    assert_near(ours(q, k, v), twin(q, k, v))
    assert "stablehlo.exponential" not in ours.lower(q, k, v).as_text()  # kernels do it all


def test_attention_to_no_keys():
    q, k = normal((2, 5, 2, 8), (2, 0, 2, 8))
    o, dq, dk, _ = with_gradients(partial(mfj.attention, mask=HEADS))(q, k, k)
    assert (o.shape, dk.shape) == (q.shape, k.shape) and not o.any() and not dq.any()


X, VALUES, BIAS = operands(RAGGED, 5)
Q, LONG = normal((32, 2, 8), (49, 2, 8))
MATRIX = maskforge.matrix(VALUES, mask=RAGGED)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: mfj.linear(X[:, :22], VALUES, RAGGED), r"\(5, 22\), but the mask \(22, 27\)"),
        (lambda: mfj.linear(X, MATRIX.toarray(), RAGGED), "those of a dense"),
        (lambda: mfj.linear(X, VALUES, RAGGED, BIAS[1:]), "the bias is"),
        (lambda: mfj.linear(X, VALUES, RAGGED.to_grid()), "maskforge.Mask"),
        (lambda: mfj.linear(X * 1j, VALUES, RAGGED), "complex64; use one of"),
        (lambda: mfj.attention(Q, LONG, LONG, HEADS), "only 40 queries and 48 keys"),
        (lambda: mfj.attention(Q, Q, Q[1:], HEADS), "like the value"),
        (lambda: mfj.attention(Q, Q, Q.astype("f2"), HEADS), "one type"),
        (lambda: mfj.attention(Q, Q, Q, HEADS * 2), "there are 4 masks"),
        (lambda: mfj.attention(Q, Q, Q, HEADS, key_lengths=[3]), "key_lengths is"),
        (lambda: mfj.attention(Q, Q, Q, HEADS, window=0), "the window is"),
        (lambda: mfj.attention(Q, Q, Q, Mask(np.tri(32), 16)), "hides single tokens"),
        (lambda: mfj.attention(Q, Q, Q, patterns.causal((32, 32), 8)), "16"),
        (lambda: jax.jit(maskforge.matrix)(X), r"maskforge\.jax"),
        (lambda: jax.jit(maskforge.GatedMatrix(MATRIX, MATRIX).linear)(X), r"maskforge\.jax"),
        (lambda: jax.jit(partial(MATRIX.linear, out=np.zeros((5, 22), "f4")))(X), "leave out"),
    ],
)
def test_bad_input_is_refused(call, message):
    with pytest.raises(InputError, match=message):
        call()


def test_a_refusal_at_launch_reaches_the_caller():
    with pytest.raises(jax.errors.JaxRuntimeError, match="33"):
        mfj.attention(Q, Q, Q, HEADS, key_lengths=33).block_until_ready()


def test_winners_are_tuned_and_found_when_a_function_is_lowered(tmp_path):
    maskforge.configure(database=tmp_path / "k.db", batches=[], on_miss="fail")
    with pytest.raises(maskforge.MissError):
        jax.jit(lambda x: sparse(x, VALUES, BIAS))(X)
    for policy, rows in (("tune", 5), ("fail", 2)):
        maskforge.configure(on_miss=policy)
        y = jax.jit(lambda x: sparse(x, VALUES, BIAS))(X[:rows])
        assert_near(y, X[:rows] @ MATRIX.toarray().T + BIAS)
        [kernel] = [*_ffi._layers.values()][-1].kernels
        assert (kernel.origin, kernel.batch) == ("tuned", 8)


def test_eager_calls_follow_the_settings_and_each_batch_is_tuned(tmp_path):
    maskforge.configure(database=tmp_path / "k.db", batches=[])
    sparse(X, VALUES, BIAS)
    maskforge.configure(on_miss="tune")
    for rows, point in ((1, 1), (5, 8)):  # as when Flax makes a model from one example
        sparse(X[:rows], VALUES, BIAS)
        [kernel] = [*_ffi._layers.values()][-1].kernels
        assert (kernel.origin, kernel.batch) == ("tuned", point)


def test_debug_nans_names_the_product():
    with jax.debug_nans(), pytest.raises(FloatingPointError, match="maskforge_linear"):
        sparse(X * np.nan, VALUES, BIAS)


def test_an_exported_program_runs_in_a_process_that_never_saw_its_masks(tmp_path):
    def model(q, x, values):
        return mfj.attention(q, q, q, HEADS).sum() * mfj.linear(x, values, RAGGED)

    allowed = [jax.export.DisabledSafetyCheck.custom_call("maskforge")]
    export = partial(jax.export.export, platforms=["cpu"], disabled_checks=allowed)
    function = with_gradients(model)
    (tmp_path / "program").write_bytes(export(function)(Q, X, VALUES).serialize())
    np.savez(tmp_path / "arrays.npz", Q, X, VALUES, *function(Q, X, VALUES))
    code = """
        import pathlib, sys, jax, maskforge.jax, numpy as np, pytest
        folder = pathlib.Path(sys.argv[1])
        program = jax.export.deserialize(bytearray((folder / "program").read_bytes()))
        arrays = [*np.load(folder / "arrays.npz").values()]
        maskforge.configure(database=folder / "empty.db", on_miss="fail")
        with pytest.raises(jax.errors.JaxRuntimeError, match="cannot make the program's layer: ."):
            jax.block_until_ready(program.call(*arrays[:3]))
        maskforge.configure(database="", on_miss="heuristic")
        for got, wanted in zip(program.call(*arrays[:3]), arrays[3:], strict=True):
            np.testing.assert_array_equal(got, wanted)
        maskforge.jax._ffi._provide = None  # no later call comes to Python
        jax.block_until_ready(program.call(*arrays[:3]))"""
    run_python(code, tmp_path, JAX_PLATFORMS="cpu")
    rows = jax.ShapeDtypeStruct(jax.export.symbolic_shape("rows, 27"), np.float32)
    with pytest.raises(InputError, match="fixed shapes"):
        export(jax.jit(sparse))(rows, VALUES, BIAS)


def test_a_program_that_was_made_for_less_workspace(monkeypatch):
    provide, needs = _ffi._provide, []

    def with_none(*arguments):
        key, layer = provide(*arguments)
        return key, SimpleNamespace(
            workspace_for=lambda *n: needs.append(layer.workspace_for(*n)) or 0
        )

    monkeypatch.setattr(_ffi, "_provide", with_none)
    got = jax.jit(partial(mfj.attention, mask=HEADS))(Q, Q, Q)
    assert needs[0] > 0
    assert_near(got, jax.jit(dense_attention)(Q, Q, Q, seen_by(HEADS, 32, 32)))


def test_several_devices():
    code = """
        import re
        from functools import partial
        from jax.sharding import AxisType, PartitionSpec as P
        from jax_support import *
        import maskforge, maskforge.jax as mfj
        mask = patterns.causal((22, 22), 16)

        def model(linear, attend, x, values, bias):
            q = linear(x, values / 4, RAGGED, bias).reshape(len(x), 22, 2, 11)
            return attend(q, q, q)

        ours = partial(model, mfj.linear, partial(mfj.attention, mask=mask))
        twin = partial(model, dense_linear, partial(dense_attention, seen=seen_by([mask], 22, 22)))
        gradients = lambda f: jax.jit(jax.grad(lambda *all: (f(*all) ** 2).sum(), (0, 1, 2)))
        x, *weights = operands(RAGGED, 4, 22)
        wanted = gradients(twin)(x, *weights)
        by_hand = jax.shard_map(ours, in_specs=(P("i"), P(), P()), out_specs=P("i"))
        mapped = jax.vmap(lambda x, *weights: ours(x[None], *weights), (0, None, None))
        auto, explicit = AxisType.Auto, AxisType.Explicit
        for kind, f in ((auto, ours), (auto, by_hand), (explicit, ours), (explicit, mapped)):
            with jax.set_mesh(jax.make_mesh((2,), ("i",), (kind,))):
                specs = P("i"), P(), P() if f is mapped else P("i")
                given = jax.device_put((x, *weights), specs)
                program = gradients(f).lower(*given).compile()
                assert_near(program(*given), wanted)
                is_split = re.search(r"\\(f32\\[2,(1,)?22,27]\\S+ u8", program.as_text())
                assert is_split or (kind, f) == (auto, ours)
        matrix = maskforge.matrix(weights[0], mask=RAGGED)
        second = jax.device_put(x, jax.devices()[1])
        for placed in (second, given[0]):
            y = matrix.linear(placed)
            assert y.devices() == placed.devices()
            assert_near(y, x @ matrix.toarray().T)"""
    run_python(code, JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES="2")


def test_the_handler_lays_out_structs_as_xla_does():
    includes = f"-I{ROOT}", f"-I{jax.ffi.include_dir()}"
    source = Path(__file__).with_name("xla_abi.cc")
    subprocess.run(["c++", "-std=c++20", "-w", "-fsyntax-only", *includes, source], check=True)


def test_the_flax_example():
    pytest.importorskip("flax")
    accuracies = runpy.run_path(str(ROOT / "docs/examples/flax_transformer.py"))["accuracies"]
    assert accuracies[0] < 0.2 and accuracies[-1] > 0.9
