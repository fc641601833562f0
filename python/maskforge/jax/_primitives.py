"""What the primitives share. Each has one parameter, `form`, and a list of results.

Operands and results are sharded over their leading axes as the first operand is, or not at all.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir
from jax.sharding import NamedSharding, PartitionSpec

from .. import _settings


def jit_for_settings(*static: int) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """`jax.jit` that compiles again after `configure`, so that eager calls follow the settings."""

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        def keyed(settings: _settings.Settings, *arguments: Any) -> Any:
            return function(*arguments)

        keyed.__name__ = keyed.__qualname__ = function.__name__
        jitted = jax.jit(keyed, static_argnums=(0, *(1 + each for each in static)))
        return lambda *arguments: jitted(_settings.current, *arguments)

    return decorate


@jit_for_settings(0, 1)
def _compiled(primitive: Primitive, form: Any, *operands: Any) -> Any:
    return primitive.bind(*operands, form=form)


def _spec(kind: Any) -> PartitionSpec:
    """Up to the last axis that a mesh's explicit axes split."""
    parts = [*kind.sharding.spec]
    while parts and parts[-1] is None:
        parts.pop()
    return PartitionSpec(*parts)


def sharding_of(array: Any) -> NamedSharding | None:
    kind = jax.typeof(array)
    return kind.sharding if _spec(kind) else None


def define(
    name: str,
    results: Callable[..., list[jax.ShapeDtypeStruct]],
    lower: Callable[..., Any],
    is_sum: Callable[[Any], bool] = lambda form: False,
) -> Primitive:
    """Makes one with all rules but those of derivatives and vmap.

    Args:
        results: Takes the form and the operands.
        lower: Takes the platform, the form, and one device's operands.
        is_sum: Whether a form's results are summed over the leading axes.
    """
    primitive = Primitive(f"maskforge_{name}")
    primitive.multiple_results = True

    def run(*operands: Any, form: Any) -> Any:
        # JAX's own check would come here again, to find the operation that is to blame.
        with jax.disable_jit(False), jax.debug_nans(False), jax.debug_infs(False):
            made = _compiled(primitive, form, *operands)
        for kind, is_bad in (("nan", jnp.isnan), ("inf", jnp.isinf)):
            if getattr(jax.config, f"jax_debug_{kind}s") and any(is_bad(x).any() for x in made):
                raise FloatingPointError(f"invalid value ({kind}) encountered in {primitive}")
        return made

    def types(*operands: Any, form: Any) -> list[Any]:
        first = operands[0]  # under shard_map, its type also says over which axes they vary
        sharding = first.sharding.update(spec=PartitionSpec() if is_sum(form) else _spec(first))
        return [
            first.update(shape=each.shape, dtype=each.dtype, weak_type=False, sharding=sharding)
            for each in results(form, *operands)
        ]

    def lowered(platform: str, *operands: Any, form: Any) -> Any:
        kinds = [*map(jax.typeof, operands)]
        if not (parts := _spec(kinds[0])):
            return lower(platform, form, *operands)

        def on_shard(*local: Any) -> Any:
            own = lower(platform, form, *local)
            return jax.lax.psum(own, tuple(jax.tree.leaves([*parts]))) if is_sum(form) else own

        mesh = kinds[0].sharding.mesh
        with jax.sharding.use_abstract_mesh(mesh):
            on_shards: Any = jax.shard_map(
                on_shard,
                in_specs=tuple(map(_spec, kinds)),
                out_specs=PartitionSpec() if is_sum(form) else parts,
                axis_names=frozenset(mesh.explicit_axes),
                check_vma=False,
            )
            return on_shards(*operands)

    primitive.def_impl(run)
    primitive.def_abstract_eval(types)
    for platform in ("cpu", "cuda"):
        rule = mlir.lower_fun(functools.partial(lowered, platform), multiple_results=True)
        mlir.register_lowering(primitive, rule, platform=platform)
    return primitive


def mapped_first(operands: Sequence[Any], axes: Sequence[int | None]) -> list[Any]:
    """For vmap: each operand with the mapped axis in front, over which it may be broadcast."""
    pairs = [*zip(operands, axes, strict=True)]
    size = next(each.shape[axis] for each, axis in pairs if axis is not None)
    return [batching.bdim_at_front(each, axis, size) for each, axis in pairs]


def _varying_axes(array: Any) -> frozenset[Any]:
    kind = jax.typeof(array)
    return frozenset(kind.mat.varying if hasattr(kind, "mat") else kind.vma)


def placed(leading: int, split: Sequence[Any], whole: Sequence[Any] = ()) -> list[Any]:
    """The operands as a primitive takes them on several devices.

    Those of `split` are sharded alike, over their `leading` axes only. Under shard_map all vary
    over the same axes, which makes JAX sum the gradient of an operand that each shard has.
    """
    operands = [*split, *whole]
    kinds = [*map(jax.typeof, operands)]
    if sharded := [each for each in kinds if _spec(each)]:
        specs = [PartitionSpec(*[*_spec(each)][:leading]) for each in kinds[: len(split)]]
        specs = [max(specs, key=any)] * len(split) + [PartitionSpec()] * len(whole)
        mesh = sharded[0].sharding.mesh
        operands = jax.sharding.reshard(operands, [NamedSharding(mesh, each) for each in specs])
    all_axes = frozenset().union(*map(_varying_axes, operands))

    def widened(array: Any) -> Any:
        axes = tuple(sorted(all_axes - _varying_axes(array)))
        return jax.lax.pcast(array, axes, to="varying") if axes else array

    return [*map(widened, operands)]
