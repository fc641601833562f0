"""What the primitives share. Each has one parameter, `form`, and a list of results."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir
from jax.sharding import PartitionSpec

Results = Callable[..., list[jax.ShapeDtypeStruct]]


@functools.partial(jax.jit, static_argnums=(0, 1))
def _compiled(primitive: Primitive, form: Any, *operands: Any) -> Any:
    return primitive.bind(*operands, form=form)


def define(name: str, results: Results, lower: Callable[..., Any]) -> Primitive:
    """`results` takes the form and the operands, and `lower` the platform before those."""
    primitive = Primitive(f"maskforge_{name}")
    primitive.multiple_results = True

    def run(*operands: Any, form: Any) -> Any:
        with jax.disable_jit(False):
            return _compiled(primitive, form, *operands)

    def types(*operands: Any, form: Any) -> list[Any]:
        # Under shard_map, they vary over the same axes as the operands.
        first = operands[0]
        whole = first.sharding.update(spec=PartitionSpec())
        return [
            first.update(shape=each.shape, dtype=each.dtype, weak_type=False, sharding=whole)
            for each in results(form, *operands)
        ]

    def lowered(platform: str, *operands: Any, form: Any) -> Any:
        return lower(platform, form, *operands)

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


def varying_alike(*operands: Any) -> list[Any]:
    """Under shard_map, this makes JAX sum the gradient of an operand that all shards have."""
    all_axes = frozenset().union(*map(_varying_axes, operands))

    def widened(array: Any) -> Any:
        axes = tuple(sorted(all_axes - _varying_axes(array)))
        return jax.lax.pcast(array, axes, to="varying") if axes else array

    return [*map(widened, operands)]


def on_shards(function: Callable[..., Any], leading: int, split: Sequence[Any], *whole: Any) -> Any:
    """Calls `function(*split, *whole)`, on each device's part if the mesh has explicit axes.

    The operands of `split`, and the results, are sharded as the first one's `leading` axes are.
    """
    shardings = [jax.typeof(each).sharding for each in (*split, *whole)]
    mesh = next((each.mesh for each in shardings if each.mesh.explicit_axes), None)
    if mesh is None:
        return function(*varying_alike(*split, *whole))
    if jax.sharding.get_abstract_mesh().empty:
        with jax.sharding.use_abstract_mesh(mesh):
            return on_shards(function, leading, split, *whole)
    parts = PartitionSpec(*tuple(shardings[0].spec)[:leading])
    specs = (parts,) * len(split) + (PartitionSpec(),) * len(whole)
    run: Any = jax.shard_map(
        lambda *local: function(*varying_alike(*local)), in_specs=specs, out_specs=parts
    )
    return run(*jax.sharding.reshard((*split, *whole), specs))
