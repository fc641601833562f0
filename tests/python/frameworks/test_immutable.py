"""Eager products with arrays that never change."""

import gc
import weakref

import numpy as np
import pytest
from jax_support import RAGGED, assert_near, jax, jnp, normal, operands

import maskforge
from maskforge import Fp8, _native, patterns


@pytest.fixture(params=["jax", "tensorflow", "jax_gpu"])
def put(request):
    """Makes the framework's array of a NumPy one."""
    if request.param == "tensorflow":
        return pytest.importorskip("tensorflow").constant
    if request.param == "jax_gpu" and jax.default_backend() != "gpu":
        pytest.skip("it needs JAX with CUDA")
    device = jax.devices("cpu" if request.param == "jax" else "gpu")[0]
    return lambda array: jax.device_put(array, device)


def test_results_are_made_in_our_memory_which_is_then_released(put, monkeypatch):
    create, handles = _native.create, []

    def watched(kind, *arguments):
        handle = create(kind, *arguments)
        if kind == "memory":
            handles.append(weakref.ref(handle))
        return handle

    monkeypatch.setattr(_native, "create", watched)
    x, values, bias = operands(RAGGED, 2, 5)
    a = maskforge.matrix(values, mask=RAGGED)
    given = [x, 2 * x, x[:0], x[0, 0]]
    results = [a.linear(put(each), put(bias)) for each in given]
    assert len(handles) >= len(given)
    np.asarray(results[0] + 1)  # JAX drops Python's objects at a later call
    gc.collect()
    assert sum(handle() is not None for handle in handles) <= 1
    assert {(type(y), y.device) for y in results} == {(type(put(x)), put(x).device)}
    assert_near(results, [each @ a.toarray().T + bias for each in given])


def test_gated_and_quantized_matrices(put):
    mask = patterns.uniform((256, 256), 128, 0.75, seed=1)
    x, values = normal((5, 256), (mask.blocks, 128, 128), dtype=jnp.bfloat16)
    a = maskforge.matrix(values, mask=mask)
    wanted = np.float32(x) @ a.toarray().T
    y = maskforge.GatedMatrix(a, a).linear(put(x))
    assert y.dtype == put(x).dtype
    assert_near(y, wanted**2, 2**-7)

    fp8, given = maskforge.quantize(a, "fp8"), maskforge.quantize_activations(x)
    codes, scales = fp8.linear(Fp8(*map(put, given)), fp8_output=True)
    assert type(codes) is type(scales) is type(y)
    assert_near(maskforge.dequantize_activations(Fp8(codes, scales)), wanted, 0.1)


@pytest.mark.parametrize("put", ["jax", "jax_gpu"], indirect=True)
def test_a_result_can_be_donated(put):
    x, values, _ = operands(RAGGED, 5)
    a = maskforge.matrix(values, mask=RAGGED)
    y = a.linear(put(x))
    assert_near(jax.jit(jnp.negative, donate_argnums=0)(y), -x @ a.toarray().T)
    assert y.is_deleted()
