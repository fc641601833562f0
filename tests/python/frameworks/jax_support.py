"""Dense twins of maskforge.jax's functions."""

import os
import subprocess
import sys
import textwrap

import numpy as np
import pytest

from maskforge import patterns

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # other tests need the GPU too
jax = pytest.importorskip("jax")
jnp = jax.numpy

RAGGED = patterns.uniform((22, 27), (4, 8), 0.5, seed=1)


def normal(*shapes, dtype=np.float32):
    random = np.random.default_rng(0)
    return [random.standard_normal(shape).astype(dtype) for shape in shapes]


def operands(mask, *lead, dtype=np.float32):
    """x, the values and the bias."""
    rows, cols = mask.shape
    return normal((*lead, cols), (mask.blocks, *mask.block), (rows,), dtype=dtype)


def dense_linear(x, values, mask, bias=0):
    (rows, cols), (height, width) = mask.grid, mask.block
    tiles = jnp.zeros((rows, cols, height, width), values.dtype)
    tiles = tiles.at[np.nonzero(mask.to_grid())].set(values).swapaxes(1, 2)
    weight = tiles.reshape(rows * height, cols * width)[: mask.shape[0], : mask.shape[1]]
    return jnp.matmul(x, weight.T, precision="highest") + bias


def seen_by(masks, queries, keys, causal=False, window=None, sinks=0):
    """(masks, queries, keys)."""
    i, j = np.ogrid[:queries, :keys]
    seen = np.stack([mask.to_grid()[i // mask.block[0], j // mask.block[1]] for mask in masks])
    return seen & ((j <= i) | (not causal)) & ((abs(i - j) < (window or np.inf)) | (j < sinks))


def dense_attention(q, k, v, seen, scale=None):
    k, v = (jnp.repeat(each, q.shape[-2] // k.shape[-2], -2) for each in (k, v))
    scores = jnp.einsum("...qhd,...khd->...hqk", q, k, precision="highest")
    scores *= q.shape[-1] ** -0.5 if scale is None else scale
    weights = jax.nn.softmax(jnp.where(seen, scores, -1e30)) * seen
    return jnp.einsum("...hqk,...khd->...qhd", weights, v, precision="highest")


def with_gradients(function):
    """Its result, and the gradients of all arguments for a fixed cotangent."""

    def run(*arguments):
        result, pull = jax.vjp(function, *arguments)
        [cotangent] = normal(result.shape, dtype=jnp.bfloat16)
        return result, *pull(jnp.asarray(cotangent, result.dtype))

    return jax.jit(run)


def assert_near(got, wanted, share=1e-5):
    """Within a share of each array's largest entry."""
    for own, other in zip(jax.tree.leaves(got), jax.tree.leaves(wanted), strict=True):
        own, other = np.asarray(own, np.float64), np.asarray(other, np.float64)
        assert own.shape == other.shape and np.isfinite(own).all()
        np.testing.assert_allclose(own, other, rtol=0, atol=share * np.abs(other).max(initial=0))


def run_python(code, *arguments, **variables):
    path = os.pathsep.join([os.path.dirname(__file__), os.environ["PYTHONPATH"]])
    command = [sys.executable, "-c", textwrap.dedent(code), *map(str, arguments)]
    subprocess.run(command, check=True, env=os.environ | {"PYTHONPATH": path} | variables)
