"""The block-sparse product, with derivatives of any order."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.interpreters import ad, batching
from jax.typing import ArrayLike

from .._mask import Mask, checked_mask
from .._products import FORWARD, Product, check_shapes, check_type
from . import _ffi, _primitives


class _Form(NamedTuple):
    """The operands are the product's two, and after those of FORWARD perhaps a bias."""

    product: Product
    mask: Mask


def _results(form: _Form, first: Any, *others: Any) -> list[jax.ShapeDtypeStruct]:
    return [jax.ShapeDtypeStruct(form.product.shape(form.mask, first.shape), first.dtype)]


def _lower(platform: str, form: _Form, *operands: Any) -> list[Any]:
    [result], batch = _results(form, *operands), math.prod(operands[0].shape[:-1])
    if batch == 0 or result.size == 0:
        return [jnp.zeros_like(operands[0], shape=result.shape)]
    *names, output = form.product.operands.split()
    inputs = dict(zip([*names, "bias"], operands, strict=False))
    settings = {"product": form.product.name, "live": True, "bias": "bias" in inputs}
    sizes = {"batch": batch}
    return _ffi.call(platform, [form.mask], settings, sizes, {}, inputs, {output: result})


_product = _primitives.define(
    "linear", _results, _lower, lambda form: form.product.gives == "values"
)


def _apply(form: _Form, *operands: Any) -> Any:
    return _product.bind(*operands, form=form)[0]


def _jvp(operands: Sequence[Any], tangents: Sequence[Any], *, form: _Form) -> Any:
    result, terms = _apply(form, *operands), []
    for index, tangent in enumerate(tangents):
        if isinstance(tangent, ad.Zero):
            continue
        if index == 2:  # the transpose is a sum, whose accumulators must not have 16 bits
            wide = tangent.astype(jnp.promote_types(result.dtype, jnp.float32))
            terms.append(
                jnp.broadcast_to(
                    wide, result.shape, out_sharding=_primitives.sharding_of(result)
                ).astype(result.dtype)
            )
        else:
            terms.append(_apply(form, *(tangent if i == index else operands[i] for i in (0, 1))))
    return [result], [functools.reduce(jnp.add, terms)]


def _transpose(cotangents: Sequence[Any], *operands: Any, form: _Form) -> list[Any]:
    cotangent = ad.instantiate_zeros(cotangents[0])

    def of_operand(index: int) -> Any:
        if index == 2:
            return cotangent.sum(range(cotangent.ndim - 1))
        product, own = form.product.transposed(index, operands, cotangent)
        return _apply(_Form(product, form.mask), *own)

    return [of_operand(i) if ad.is_undefined_primal(x) else None for i, x in enumerate(operands)]


def _batch(operands: Sequence[Any], axes: Sequence[int | None], *, form: _Form) -> Any:
    """Where the values are shared, the mapped axis is more rows of one launch. Else it loops."""
    if form.product.gives != "values" and all(axis is None for axis in axes[1:]):
        [first] = _primitives.mapped_first(operands[:1], axes[:1])
        return [_apply(form, first, *operands[1:])], [0]

    def step(own: dict[int, Any]) -> Any:
        return _apply(form, *(own.get(i, each) for i, each in enumerate(operands)))

    mapped = {i: jnp.moveaxis(operands[i], at, 0) for i, at in enumerate(axes) if at is not None}
    return [jax.lax.map(step, mapped)], [0]


ad.primitive_jvps[_product] = _jvp
ad.primitive_transposes[_product] = _transpose
batching.primitive_batchers[_product] = _batch


@_primitives.jit_for_settings(0)
def _linear(mask: Mask, x: jax.Array, values: jax.Array, bias: jax.Array | None) -> Any:
    check_shapes(mask, x, values, bias)
    operands = [x, values] if bias is None else [x, values, bias]
    dtype = jnp.result_type(*operands)
    check_type(dtype.name)
    x, *weights = (each.astype(dtype) for each in operands)
    return _apply(_Form(FORWARD, mask), *_primitives.placed(x.ndim - 1, [x], weights))


def linear(x: ArrayLike, values: ArrayLike, mask: Mask, bias: ArrayLike | None = None) -> jax.Array:
    """Computes `x @ W.T + bias` for a block-sparse W. Types are promoted as by `@`.

    Args:
        x: (..., the mask's columns).
        values: W's stored blocks in the mask's order: (blocks, block rows, block columns). What
            lies past a ragged edge must be finite, has no effect, and gets a gradient of 0.
        bias: (the mask's rows).
    """
    y: jax.Array = _linear(checked_mask(mask), x, values, bias)
    return y


# For Matrix.linear on traced arrays.
_ACTIVATIONS: dict[str, Callable[[Any], Any]] = {
    "none": lambda y: y,
    "relu": jax.nn.relu,
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "gelu_tanh": functools.partial(jax.nn.gelu, approximate=True),
    "silu": jax.nn.silu,
    "relu2": lambda y: jnp.square(jax.nn.relu(y)),
}


def _in_type_of(like: Any, values: Any) -> Any:
    dtype = jnp.result_type(like)
    check_type(dtype.name)
    return values.astype(dtype, copy=False)
