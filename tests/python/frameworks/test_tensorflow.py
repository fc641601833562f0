import numpy as np
import pytest

import maskforge
from maskforge import InputError, Mask, patterns

MASK = patterns.uniform((22, 27), (4, 8), 0.5, seed=1)
OTHER = Mask.from_grid(MASK.to_grid()[::-1], MASK.block, MASK.shape)
RANDOM = np.random.default_rng(0)
X, VALUES, BIAS = map(RANDOM.standard_normal, [(2, 3, 27), (MASK.blocks, 4, 8), 22])
MATRIX = maskforge.matrix(VALUES, mask=MASK)


@pytest.fixture(autouse=True)
def frameworks():
    """Collecting the tests does not wait for TensorFlow."""
    global tf, keras, mtf
    tf, keras, mtf = map(pytest.importorskip, ["tensorflow", "keras", "maskforge.tensorflow"])
    keras.utils.set_random_seed(0)


def model_of(mask, **options):
    return keras.Sequential([keras.Input((27,)), mtf.BlockSparseDense(mask, **options)])


def dense_linear(x, values, mask, bias):
    tiles = tf.scatter_nd(np.argwhere(mask.to_grid()), values, (*mask.grid, *mask.block))
    weight = tf.reshape(tf.transpose(tiles, (0, 2, 1, 3)), (24, 32))[:22, :27]
    return tf.einsum("...k,nk->...n", x, weight) + bias


@pytest.mark.parametrize("is_traced", [False, True])
def test_first_and_second_gradients(is_traced):
    def derivatives(linear, *given):
        with tf.GradientTape() as outer:
            outer.watch(given)
            with tf.GradientTape() as inner:
                inner.watch(given)
                y = linear(*given[:2], MASK, given[2])
                loss = tf.reduce_sum(tf.sin(tf.gather(y, [1])))
            first = inner.gradient(loss, given)
            penalty = sum(tf.reduce_sum(each**2) for each in first)
        return y, *first, *outer.gradient(penalty, given)

    given = [*map(tf.constant, (X, VALUES, BIAS))]
    got = (tf.function(derivatives) if is_traced else derivatives)(mtf.linear, *given)
    for own, wanted in zip(got, derivatives(dense_linear, *given), strict=True):
        np.testing.assert_allclose(own, wanted, rtol=1e-10, atol=1e-10)


def test_a_model_trains_and_is_saved_with_its_mask(tmp_path):
    x = RANDOM.standard_normal((250, 27), np.float32)
    y = np.float32(x @ MATRIX.toarray().T + BIAS)
    model = model_of(MASK)
    model.compile(keras.optimizers.Adam(0.2, 0.6), "mse")
    losses = model.fit(x, y, epochs=8, verbose=0).history["loss"]
    assert not model.run_eagerly and losses[-1] < losses[0] / 100
    wanted = model(x)

    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert loaded.layers[0].mask == keras.models.clone_model(model).layers[0].mask == MASK
    np.testing.assert_array_equal(loaded(x), wanted)

    model.export(tmp_path / "exported", verbose=False)
    assert b"PyFunc" not in (tmp_path / "exported" / "saved_model.pb").read_bytes()
    served = tf.saved_model.load(tmp_path / "exported")
    np.testing.assert_allclose(served.serve(x), wanted, atol=1e-4)


@pytest.mark.parametrize("way", ["file", "list", "checkpoint"])
def test_weights_take_their_mask_along_even_into_a_traced_model(tmp_path, way):
    source, target, x = model_of(MASK), model_of(OTHER), np.float32(X[0])
    traced = tf.function(target)
    traced(x)
    if way == "file":
        source.save_weights(tmp_path / "a.weights.h5")
        target.load_weights(tmp_path / "a.weights.h5")
    elif way == "list":
        target.set_weights(source.get_weights())
    else:
        tf.train.Checkpoint(target).read(tf.train.Checkpoint(source).write(tmp_path / "a"))
    assert target.layers[0].mask == MASK
    np.testing.assert_array_equal(traced(x), source(x))


def test_mixed_precision():
    layer = mtf.BlockSparseDense(MASK, "relu", use_bias=False, dtype="mixed_bfloat16")
    with tf.GradientTape() as tape:
        y = layer(X)
    assert (y.dtype, tape.gradient(y, layer.kernel).dtype) == (tf.bfloat16, tf.float32)
    wanted = np.maximum(X @ maskforge.matrix(layer.kernel.numpy(), mask=MASK).toarray().T, 0)
    np.testing.assert_allclose(tf.cast(y, tf.float32), wanted, atol=0.02 * wanted.max())


def test_a_matrix_under_a_tape_and_in_a_graph():
    x = tf.Variable(X)
    with tf.GradientTape() as tape:
        y = MATRIX.linear(x)
    np.testing.assert_allclose(tape.gradient(y, x), np.ones(y.shape) @ MATRIX.toarray())
    for name in mtf._ACTIVATIONS:
        traced = tf.function(MATRIX.linear, autograph=False)(x, BIAS, activation=name, residual=y)
        wanted = MATRIX.linear(X, BIAS, activation=name, residual=y.numpy())
        np.testing.assert_allclose(traced, wanted, atol=1e-12)


def test_forward_mode():
    def tangents(x):
        with tf.autodiff.ForwardAccumulator(x, 2 * x) as accumulator:
            results = [MATRIX.linear(x), mtf.linear(x, VALUES, MASK)]
        return accumulator.jvp(results)

    x = tf.constant(X)
    for tangent in tangents(x):
        np.testing.assert_allclose(tangent, 2 * X @ MATRIX.toarray().T, atol=1e-12)
    with pytest.raises(tf.errors.OpError):  # rather than tangents of zero
        tf.function(tangents, autograph=False)(x)


@pytest.mark.parametrize(
    ("name", "variance"), [("he_normal", 2 / 64), ("glorot_uniform", 2 / (64 + 128))]
)
def test_initializers_get_the_fans_of_the_mask(name, variance):
    layer = mtf.BlockSparseDense(patterns.equal_rows((512, 256), (16, 8), 0.25), None, False, name)
    layer.build((None, 256))
    assert layer.kernel.numpy().var() == pytest.approx(variance, rel=0.05)


def test_bad_input_is_refused():
    with pytest.raises(InputError, match=r"the mask \(22, 27\) takes 27 columns"):
        mtf.BlockSparseDense(MASK).build((None, 22))
    with pytest.raises(InputError, match="those of a dense"):
        mtf.linear(X, MATRIX.toarray(), MASK)
    with pytest.raises(InputError, match=r"maskforge\.tensorflow"):
        tf.function(maskforge.GatedMatrix(MATRIX, MATRIX).linear, autograph=False)(tf.constant(X))
    unknown = [tf.TensorSpec((None, None), tf.float64)]
    with pytest.raises(tf.errors.OpError, match=r"x is \(3, 20\)"):
        tf.function(lambda x: mtf.linear(x, VALUES, MASK), unknown)(X[0, :, :20])
    with pytest.raises(InputError, match="jit_compile=False"):
        tf.function(lambda x: mtf.linear(x, VALUES, MASK), jit_compile=True, autograph=False)(X)
    model = model_of(MASK)
    model.layers[0].places.assign(np.zeros(MASK.blocks))
    with pytest.raises(InputError, match="is no mask"):
        model(X[0])
