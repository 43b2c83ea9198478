"""Many runs of one function, in batches of bounded memory that are dealt to the devices."""

import contextlib
import functools
from functools import partial
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.extend.core import Jaxpr
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jax.tree_util import Partial

from sokolstat.core.dependence import equations
from sokolstat.core.devices import chunk, partitioned, precise
from sokolstat.core.loops import is_staging, is_traced, mapped, progress

_AXIS = "replicates"


@jax.jit
@precise
def _one(function: Partial, item: Any) -> Any:
    return function(item)


@functools.lru_cache(64)
def _footprint(jaxpr: Jaxpr) -> int:
    """The size of the largest array that one run makes."""
    return max((x.aval.size for step in equations(jaxpr) for x in step.outvars), default=1)  # pyright: ignore


def _side_by_side(function: Partial, items: Any) -> Any:
    # Alone, a run skips the branches that it does not need.
    alone = len(jax.tree.leaves(items)[0]) == 1
    one = partial(_one, function)
    return jax.lax.map(one, items) if alone else jax.vmap(one)(items)


@partial(jax.jit, static_argnums=0)
def _batch(mesh: Mesh | None, function: Partial, items: Any) -> Any:
    if mesh is None:
        return _side_by_side(function, items)
    whole, dealt = PartitionSpec(), PartitionSpec(_AXIS)
    each = jax.shard_map(
        _side_by_side, mesh=mesh, in_specs=(whole, dealt), out_specs=dealt, check_vma=False
    )
    return jax.lax.with_sharding_constraint(each(function, items), NamedSharding(mesh, whole))


def _width(function: Partial, items: Any) -> int:
    item = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype), items)
    return max(chunk() // _footprint(_one.trace(function, item).jaxpr), 1)


def run_traced(function: Partial, items: Any, width: int | None) -> Any:
    """`run_all` as a part of the caller's program."""
    return mapped(partial(_one, function), items, width or _width(function, items))


def run_all(function: Partial, items: Any, *, label: str, width: int | None = None) -> Any:
    """`function(item)` for each entry of the leading axis of `items`, stacked.

    Each device runs `width` of them side by side. A direct call shows its progress, and collects
    the results in NumPy arrays.
    """
    if is_traced(function, items) or is_staging():
        return partitioned(lambda function: run_traced(function, items, width), function)
    arrays = [x for x in jax.tree.leaves(function) if isinstance(x, Array)]
    if not all(x.is_fully_replicated for x in arrays):  # each run keeps every device busy
        return partitioned(
            lambda function: _run_on([None], function, items, label, width), function
        )
    with contextlib.nullcontext() if jax.sharding.get_abstract_mesh().empty else jax.set_mesh(None):
        function = jax.tree.map(_local, function)
        return _run_on(jax.local_devices(), function, items, label, width)


def _run_on(devices: list, function: Partial, items: Any, label: str, width: int | None) -> Any:
    count, width = len(jax.tree.leaves(items)[0]), width or _width(function, items)
    mesh = Mesh(devices, _AXIS) if len(devices := devices[:count]) > 1 else None
    size = len(devices) * min(width, 1 << ((count - 1) // len(devices)).bit_length())
    items, function = jax.device_get(items), _placed(function, mesh, PartitionSpec())

    def start(first: int) -> Any:
        rows = np.arange(first, first + size).clip(max=count - 1)
        batch = _placed(jax.tree.map(lambda x: x[rows], items), mesh, PartitionSpec(_AXIS))
        return _batch(mesh, function, batch)

    running = start(0)
    stacked = jax.tree.map(lambda x: np.empty((count, *x.shape[1:]), x.dtype), running)
    for first in progress(range(0, count, size), label):
        # The devices work on the next batch while this one is fetched.
        done, running = running, start(first + size) if first + size < count else None
        for whole, part in zip(jax.tree.leaves(stacked), jax.tree.leaves(done), strict=True):
            whole[first : first + size] = np.asarray(part)[: count - first]
    return stacked


def _local(x: Any) -> Any:
    """One copy of an array that every device holds."""
    return x.addressable_data(0) if isinstance(x, Array) else x


def _placed(tree: Any, mesh: Mesh | None, spec: PartitionSpec) -> Any:
    return jax.device_put(tree, None if mesh is None else NamedSharding(mesh, spec))


def run_keyed(function: Partial, key: Array, count: int, **options: Any) -> Any:
    """`run_all` on `count` keys. Each comes from `key` and its own position alone."""
    return run_all(Partial(_keyed, function, key), np.arange(count), **options)


def _keyed(function: Partial, key: Array, index: Array) -> Any:
    return function(key_at(key, index))


def key_at(key: Array, index: Array) -> Array:
    """`fold_in`, with the kind of key whose draws do not depend on the batch."""
    own = jax.random.wrap_key_data(jax.random.key_data(key)[:2], impl="threefry2x32")
    return jax.random.fold_in(own, index)
