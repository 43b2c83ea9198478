"""Arrays that are spread over several devices, and what differs between kinds of device."""

import functools
import math
from collections.abc import Callable
from typing import Any, cast

import jax
from jax import Array
from jax.core import Tracer
from jax.sharding import AbstractMesh, AxisType, NamedSharding, PartitionSpec

_NO_MESH = AbstractMesh((), ())


def on_cpu() -> bool:
    return jax.default_backend() == "cpu"


def chunk() -> int:
    """How many numbers to work on at once: they stay in a CPU's cache, or keep a GPU busy."""
    return 2**15 if on_cpu() else 2**25


def full_precision() -> Any:
    """A context in which a GPU keeps all digits of float32 products, unless told otherwise."""
    return jax.default_matmul_precision(jax.default_matmul_precision.value or "highest")


def precise[Function: Callable](function: Function) -> Function:
    """The function in `full_precision`, for work that no fit or staged function surrounds."""

    @functools.wraps(function)
    def wrapped(*args: Any) -> Any:
        with full_precision():
            return function(*args)

    return cast(Function, wrapped)


def _placements(tree: Any) -> list[tuple[Array, NamedSharding]]:
    arrays = [x for x in jax.tree.leaves(tree) if isinstance(x, Array)]
    placed = [(x, jax.typeof(x).sharding) for x in arrays]
    return [(x, sharding) for x, sharding in placed if not sharding.mesh.empty]


def shards(*trees: Any) -> int:
    """Over how many devices the arrays may be spread. Inside `shard_map` each has its own."""
    meshes = [sharding.mesh for _, sharding in _placements(trees)]
    spans = (math.prod(m.shape[name] for name in (*m.auto_axes, *m.explicit_axes)) for m in meshes)
    return max(spans, default=1)


def replicated(tree: Any) -> Any:
    """Arrays of the parameters' size, whole on each device.

    Left free, the compiler may spread the parameters as well, and then gathers rows to match.
    """

    def whole(x: Array) -> Array:
        sharding = NamedSharding(jax.typeof(x).sharding.mesh, PartitionSpec())
        return jax.lax.with_sharding_constraint(x, sharding)

    return jax.tree.map(lambda x: whole(x) if shards(x) > 1 else x, tree)


def is_remote(*trees: Any) -> bool:
    """Whether NumPy must leave the values alone, because they are traced or spread."""
    kinds = set(map(type, jax.tree.leaves(trees)))
    if any(issubclass(kind, Tracer) for kind in kinds):
        return True
    return jax.device_count() > 1 and shards(trees) > 1


def is_addressable(*trees: Any) -> bool:
    """Whether this process can fetch every value, as it may to explain a failure."""
    arrays = [x for x in jax.tree.leaves(trees) if isinstance(x, Array)]
    return not any(
        isinstance(x, Tracer) or not (x.is_fully_addressable or x.is_fully_replicated)
        for x in arrays
    )


def without_mesh() -> Any:
    """A context in which a program is traced as if there were one device."""
    return jax.sharding.use_abstract_mesh(_NO_MESH)


def partitioned(compute: Callable[[Any], Any], inputs: Any) -> Any:
    """`compute(inputs)`, divided among the devices by the compiler, on any kind of mesh.

    On explicit axes, results with an entry for each row are spread as the rows were.
    """
    placed = _placements(inputs)
    mesh: Any = placed[0][1].mesh if placed else jax.sharding.get_abstract_mesh()
    if not mesh.explicit_axes:
        return compute(inputs)
    by_rows = {len(x): sharding.spec[0] for x, sharding in placed if x.ndim and sharding.spec[0]}
    automatic = mesh.update_axis_types(dict.fromkeys(mesh.explicit_axes, AxisType.Auto))

    def moved(tree: Any, onto: AbstractMesh, spec: Callable[[Array], PartitionSpec]) -> Any:
        def move(x: Any) -> Any:
            spread = isinstance(x, Array) and not jax.typeof(x).sharding.mesh.empty
            return jax.sharding.reshard(x, spec(x)) if spread else x

        with jax.sharding.use_abstract_mesh(onto):
            return jax.tree.map(move, tree)

    inputs = moved(inputs, automatic, lambda x: PartitionSpec())
    # A backward pass takes up the surrounding mesh, unless its equations name one.
    traced = any(isinstance(x, Tracer) for x in jax.tree.leaves(inputs))
    with jax.sharding.use_abstract_mesh(automatic if traced else _NO_MESH):
        result = compute(inputs)
    return moved(result, mesh, lambda x: PartitionSpec(*(by_rows.get(n) for n in x.shape[:1])))
