"""Block-sparse attention.

There are three primitives, whose operands all start with the axes of the sequences: the forward
pass; its tangent; and the backward pass, which is the tangent's transpose. Reverse mode needs only
the two passes. The tangent itself, and all second derivatives, come from `_blockwise`.
"""

import functools
import math
import numbers
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import ad, batching
from jax.typing import ArrayLike

from .. import _native
from .._errors import InputError
from .._mask import Mask, checked_mask
from .._products import check_type
from .._token_masks import check_not_rounded
from . import _ffi, _primitives
from ._blockwise import Form, attend

_LONGEST = 2**26


def _like(array: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(array.shape, array.dtype)


def _outputs(form: Form, q: Any, *others: Any) -> list[jax.ShapeDtypeStruct]:
    *lead, queries, heads, _ = q.shape
    wide = jnp.promote_types(q.dtype, jnp.float32)
    return [_like(q), jax.ShapeDtypeStruct((*lead, heads, queries), wide)]


def _gradients(form: Form, *operands: Any) -> list[jax.ShapeDtypeStruct]:
    return [*map(_like, operands[:3])]


def _call(
    platform: str, form: Form, product: str, inputs: dict[str, Any], outputs: dict[str, Any]
) -> list[Any]:
    (*lead, queries, heads, size), (keys, key_heads, _) = inputs["q"].shape, inputs["k"].shape[-3:]
    sequences = math.prod(lead)
    if 0 in (sequences, queries, keys):
        fills = {"lse": -jnp.inf}
        return [
            jnp.full_like(inputs["q"], fills.get(name, 0), each.dtype, each.shape)
            for name, each in outputs.items()
        ]
    # The process's batches count tokens, and its tf32 is for linear layers.
    settings = {"op": "attention", "product": product, "batches": (), "tf32": False}
    settings |= {"heads": heads, "key_heads": key_heads, "head_size": size}
    settings |= {"causal": form.causal, "window": form.window, "sinks": form.sinks}
    scalars = {"scale": int(np.float64(form.scale).view(np.int64))}
    for name, each in (inputs | outputs).items():
        if len(each.shape) == len(lead) + 3:
            scalars |= {f"{name}_token_stride": each.shape[-2] * size, f"{name}_head_stride": size}
    sizes = {"sequences": sequences, "queries": queries, "keys": keys}
    return _ffi.call(platform, form.masks, settings, sizes, scalars, inputs, outputs)


def _lower_forward(platform: str, form: Form, *operands: Any) -> list[Any]:
    inputs = dict(zip([*"qkv", *form.lengths], operands, strict=True))
    outputs = dict(zip(["o", "lse"], _outputs(form, *operands), strict=True))
    return _call(platform, form, "forward", inputs, outputs)


def _lower_backward(platform: str, form: Form, *operands: Any) -> list[Any]:
    inputs = dict(zip([*"qkv", *form.lengths, "o", "lse", "d_o", "d_lse"], operands, strict=True))
    outputs = dict(zip(["dq", "dk", "dv"], _gradients(form, *operands), strict=True))
    return _call(platform, form, "backward", inputs, outputs)


def _blockwise(form: Form, operands: Sequence[Any]) -> Callable[..., Any]:
    """As a function of Q, K and V, from which O and the log-sum-exp among the operands follow."""
    run = functools.partial(attend, form)
    for _ in operands[0].shape[:-3]:
        run = jax.vmap(run)
    return lambda *qkv: run(*qkv, *operands[3 : 3 + len(form.lengths)])


def _plain_tangent(form: Form, *operands: Any) -> Any:
    return jax.jvp(_blockwise(form, operands), operands[:3], operands[-3:])[1]


def _plain_backward(form: Form, *operands: Any) -> Any:
    return [*jax.vjp(_blockwise(form, operands), *operands[:3])[1]([*operands[-2:]])]


_forward = _primitives.define("attention", _outputs, _lower_forward)
_tangent = _primitives.define("attention_tangent", _outputs, lambda _, *all: _plain_tangent(*all))
_backward = _primitives.define("attention_backward", _gradients, _lower_backward)


def _forward_jvp(operands: Sequence[Any], tangents: Sequence[Any], *, form: Form) -> Any:
    outputs = _forward.bind(*operands, form=form)
    own = map(ad.instantiate_zeros, tangents[:3])
    return outputs, _tangent.bind(*operands, *outputs, *own, form=form)


def _plain_jvp(
    plain: Callable[..., Any], operands: Sequence[Any], tangents: Sequence[Any], *, form: Form
) -> Any:
    own = tuple(map(ad.instantiate_zeros, tangents))
    return jax.jvp(functools.partial(plain, form), tuple(operands), own)


def _tangent_transpose(cotangents: Sequence[Any], *operands: Any, form: Form) -> list[Any]:
    saved, own = operands[:-3], map(ad.instantiate_zeros, cotangents)
    pairs = zip(operands[-3:], _backward.bind(*saved, *own, form=form), strict=True)
    return [None] * len(saved) + [d if ad.is_undefined_primal(x) else None for x, d in pairs]


def _batch(
    primitive: Primitive, operands: Sequence[Any], axes: Sequence[int | None], *, form: Form
) -> Any:
    """The mapped axis is more sequences of one launch."""
    mapped = _primitives.mapped_first(operands, axes)
    results = primitive.bind(*_primitives.placed(mapped[0].ndim - 3, mapped), form=form)
    return results, [0] * len(results)


ad.primitive_jvps[_forward] = _forward_jvp
ad.primitive_jvps[_tangent] = functools.partial(_plain_jvp, _plain_tangent)
ad.primitive_jvps[_backward] = functools.partial(_plain_jvp, _plain_backward)
ad.primitive_transposes[_tangent] = _tangent_transpose
for _each in (_forward, _tangent, _backward):
    batching.primitive_batchers[_each] = functools.partial(_batch, _each)


def _check(form: Form, q: Any, k: Any, v: Any, lengths: Sequence[Any]) -> None:
    def refuse(need: str) -> None:
        given = (f"{each.shape} of {each.dtype}" for each in (q, k, v))
        raise InputError("the query is {}, the key {} and the value {}, but ".format(*given) + need)

    if not q.dtype == k.dtype == v.dtype:
        refuse("they need one type")
    check_type(q.dtype.name)
    if min(q.ndim, k.ndim) < 3 or k.shape != v.shape or q.shape[:-3] != k.shape[:-3]:
        refuse("each must be (..., tokens, heads, head size), with the key like the value")
    if q.shape[-1] != k.shape[-1] or 0 in q.shape[-2:] + k.shape[-2:] or q.shape[-2] % k.shape[-2]:
        refuse("they need one head size, and key heads that divide the heads")
    rows, cols = form.masks[0].shape
    if q.shape[-3] > rows or k.shape[-3] > cols:
        refuse(f"the mask has only {rows} queries and {cols} keys")
    if len(form.masks) not in (1, q.shape[-2], k.shape[-2]):
        refuse(f"there are {len(form.masks)} masks; give 1, or one for each head or key head")
    for name, each in zip(form.lengths, lengths, strict=True):
        if each.shape != q.shape[:-3] or not jnp.issubdtype(each.dtype, jnp.integer):
            raise InputError(
                f"{name} is {each.shape} of {each.dtype}, but must be {q.shape[:-3]} of integers"
            )


@_primitives.jit_for_settings(0)
def _attention(form: Form, q: Any, k: Any, v: Any, *lengths: Any) -> Any:
    _check(form, q, k, v, lengths)
    # A length that is too long must stay so.
    narrow = [jnp.clip(x, -1, 2**31 - 1) if x.dtype == np.int64 else x for x in lengths]
    operands = [q, k, v, *(each.astype(jnp.int32) for each in narrow)]
    o, lse = _forward.bind(*_primitives.placed(q.ndim - 3, operands), form=form)
    return o, lse.mT


def attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    mask: Mask | Sequence[Mask],
    *,
    scale: ArrayLike | None = None,
    is_causal: bool = False,
    window: int | None = None,
    sinks: int = 0,
    query_lengths: ArrayLike | None = None,
    key_lengths: ArrayLike | None = None,
    return_lse: bool = False,
) -> Any:
    """`jax.nn.dot_product_attention` that visits only the stored blocks of a mask.

    A query that sees no key gives zeros and zero gradients.

    Args:
        query: (..., queries, heads, head size).
        key: (..., keys, key heads, head size). So is `value`.
        mask: Of at least queries x keys; or one for each head or key head.
        scale: Of the scores; by default 1 / sqrt(head size).
        is_causal: A query sees no later key. The first query stands at the first key.
        window: A query sees only the keys less than so far from it, and the first `sinks`.
        query_lengths: (...), each padded sequence's length; and so is `key_lengths`.
        return_lse: Also returns the log-sum-exp of each query's scores: (..., queries, heads).
    """
    masks = tuple(map(checked_mask, mask if isinstance(mask, list | tuple) and mask else [mask]))
    width = 0 if window is None else min(_native.integer("the window", window, 1), _LONGEST)
    edges = bool(is_causal), width, min(_native.integer("sinks", sinks), _LONGEST)
    for each in masks:
        check_not_rounded(each, *edges, False, "Only those and the lengths hide single tokens")
    q = jnp.asarray(query)
    if scale is None:
        scale = 1 / math.sqrt(max((1, *q.shape)[-1], 1))
    if jnp.ndim(scale) != 0:
        raise InputError(f"the scale is {jnp.shape(scale)}, but must be one number")
    if isinstance(scale, numbers.Real) and float(scale) > 0:
        factor = float(scale)
    else:  # the kernels take no other
        q, factor = (q * scale).astype(q.dtype), 1.0
    given = {"query_lengths": query_lengths, "key_lengths": key_lengths}
    lengths = {name: jnp.asarray(each) for name, each in given.items() if each is not None}
    o, lse = _attention(Form(masks, factor, *edges, (*lengths,)), q, key, value, *lengths.values())
    return (o, lse) if return_lse else o
