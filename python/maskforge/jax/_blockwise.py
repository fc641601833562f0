"""Attention over the stored blocks in JAX's own operations, for derivatives that no kernel has.

It holds all scores of the stored blocks at once.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from .._mask import Mask


class Form(NamedTuple):
    masks: tuple[Mask, ...]
    scale: float
    causal: bool
    window: int
    sinks: int
    lengths: tuple[str, ...]  # the names of those that follow Q, K and V as operands


def _within_edges(form: Form, query: Any, key: Any) -> Any:
    near = (abs(query - key) < form.window) | (key < form.sinks) if form.window else True
    return near & ((key <= query) | (not form.causal))


def _gathered(array: Any, tokens: Any, length: Any, heads: int) -> tuple[Any, Any]:
    """(blocks, heads, tokens of a block, head size), and which are no padding."""
    is_valid = jnp.less(tokens[:, None], len(array) if length is None else length)
    blocks = array[np.minimum(tokens, len(array) - 1)].swapaxes(1, 2)
    blocks = jnp.repeat(blocks, heads // array.shape[1], axis=1)
    wide = jnp.promote_types(array.dtype, jnp.float32)
    return jnp.where(is_valid[..., None], blocks, 0).astype(wide), is_valid


def attend(form: Form, q: Any, k: Any, v: Any, *lengths: Any) -> list[Any]:
    """One sequence's output and log-sum-exp, as the forward kernel gives them."""
    (queries, heads, size), (height, width) = q.shape, form.masks[0].block
    count, given = -(-queries // height), dict(zip(form.lengths, lengths, strict=True))
    grids = np.stack([mask.to_grid()[:count, : -(-len(k) // width)] for mask in form.masks])
    rows, cols = np.nonzero(grids.any(0))
    query, key = (
        rows[:, None] * height + np.arange(height),
        cols[:, None] * width + np.arange(width),
    )
    qs, has_query = _gathered(q, query, given.get("query_lengths"), heads)
    ks, has_key = _gathered(k, key, given.get("key_lengths"), heads)
    vs, _ = _gathered(v, key, given.get("key_lengths"), heads)
    stored = np.repeat(grids[:, rows, cols], heads // len(grids), axis=0).T[..., None, None]
    edges = _within_edges(form, jnp.asarray(query)[:, :, None], jnp.asarray(key)[:, None])
    seen = edges[:, None] & stored & has_query[..., None] & has_key[..., None, :]

    scores = form.scale * jnp.matmul(qs, ks.mT, precision="highest")
    peaks = jax.lax.stop_gradient(jnp.where(seen, scores, -jnp.inf).max(-1))
    peak = jax.ops.segment_max(peaks, rows, count)
    weights = jnp.exp(jnp.where(seen, scores - peak[rows][..., None], -jnp.inf))
    total = jax.ops.segment_sum(weights.sum(-1), rows, count)
    total = jnp.where(total == 0, 1, total)
    o = jax.ops.segment_sum(jnp.matmul(weights, vs, precision="highest"), rows, count)
    o = (o / total[..., None]).swapaxes(1, 2).reshape(-1, heads, size)
    lse = (peak + jnp.log(total)).swapaxes(0, 1).reshape(heads, -1)
    return [o[:queries].astype(q.dtype), lse[:, :queries]]
