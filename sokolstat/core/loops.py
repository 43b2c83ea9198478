"""Loops whose length depends on values, and loops that show their progress."""

import math
import sys
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any, cast

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.core import Tracer
from jax.custom_derivatives import SymbolicZero
from jax.tree_util import tree_leaves
lazy from tqdm.auto import tqdm

from sokolstat.core.devices import chunk, on_cpu, replicated, shards


def is_traced(*trees: Any) -> bool:
    """Whether any value is hidden from Python by a JAX transformation."""
    return any(issubclass(kind, Tracer) for kind in set(map(type, tree_leaves(trees))))


_nothing = jax.jit(lambda: False)


def is_staging() -> bool:
    """Whether a program is being traced, in which even work on constants gives no value."""
    return isinstance(_nothing(), Tracer)


def compiled_method[Function: Callable](method: Function) -> Function:
    """`jit` for a method of a hashable object."""
    return cast(Function, jax.jit(method, static_argnums=0))


def choose[State](condition: Array, yes: State, no: State) -> State:
    """`jnp.where` over two pytrees."""
    return jax.tree.map(partial(jnp.where, condition), yes, no)


@partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def repeat[State](
    step: Callable[..., State], limit: int, count: Array, state: State, *args: Any
) -> State:
    """Apply `step(index, state, *args)` `count` times. Past `limit`, derivatives are NaN.

    `step` closes over no traced value.
    """
    return lax.fori_loop(0, count, lambda index, state: step(index, state, *args), state)


@partial(repeat.defjvp, symbolic_zeros=True)
def _repeat_jvp(step: Callable, limit: int, primals: tuple, tangents: tuple) -> tuple:
    values, moving, rebuild = moving_parts(primals[1:], tangents[1:])

    # Reverse mode needs a static length, so only derivatives pay for the idle turns.
    def bounded(values: dict) -> Any:
        (state, *args), most = rebuild(values), most_in_batch(primals[0])

        def advance(index: Array, state: Any) -> Any:
            # Under `vmap` a replicate may have finished, and its turn must then leave no trace.
            active, inputs = index < primals[0], (state, args)
            moved, args_ = jax.tree.map(partial(gate, active), inputs)
            return choose(active, step(index, moved, *args_), state)

        def turn(index: Array, state: Any) -> Any:
            return lax.cond(index < most, advance, lambda _, state: state, index, state)

        spoil = jnp.where(primals[0] > limit, jnp.nan, 1)
        state = lax.fori_loop(0, limit, turn, state)
        return jax.tree.map(lambda x: x * spoil if eqx.is_inexact_array(x) else x, state)

    return jax.jvp(bounded, (values,), (moving,))


def gate(active: Array, x: Any) -> Any:
    """`x`, which passes derivatives only while active."""
    return jnp.where(active, x, lax.stop_gradient(x)) if eqx.is_inexact_array(x) else x


@jax.custom_batching.custom_vmap
def most_in_batch(count: Array) -> Array:
    """The largest count in any batch. JAX cannot transpose a `cond` that is batched later."""
    return count


most_in_batch.def_vmap(lambda size, batched, counts: (most_in_batch(counts.max()), False))


def moving_parts(tree: Any, tangents: Any) -> tuple[dict, dict, Callable[[dict], Any]]:
    """The leaves with a tangent, those tangents, and the function that puts such leaves back."""
    leaves, structure = jax.tree.flatten(tree)
    moving = {i: t for i, t in enumerate(tree_leaves(tangents)) if type(t) is not SymbolicZero}

    def rebuild(values: dict) -> Any:
        return structure.unflatten([values.get(i, x) for i, x in enumerate(leaves)])

    return {i: leaves[i] for i in moving}, moving, rebuild


def march[State](
    step: Callable[..., State], size: int, count: Array, state: State, *args: Any
) -> State:
    """`repeat` for up to `size ** 2` turns, whose gradient keeps only `2 * size` states."""

    def turn(index: Array, state: State, first: Array, *args: Any) -> State:
        return jax.checkpoint(step)(first + index, state, *args)

    def block(index: Array, state: State, count: Array, *args: Any) -> State:
        first = index * size
        return repeat(turn, size, jnp.minimum(count - first, size), state, first, *args)

    return repeat(jax.checkpoint(block), size, -(-count // size), state, count, *args)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def without_derivative(reason: str, value: Any) -> Any:
    """The value. Differentiating it is an error, where zero would be a wrong answer."""
    return value


@without_derivative.defjvp
def _refuse(reason: str, primals: tuple, tangents: tuple) -> tuple:
    raise ValueError(reason)


def when[State](
    condition: Array, compute: Callable[[Array], State], x: Array, otherwise: State
) -> State:
    """`lax.cond` that, under `vmap`, still costs nothing unless some replicate needs it."""

    def once(state: tuple[Array, State]) -> tuple[Array, State]:
        # Work that did not depend on the state would be hoisted out of the loop, and always done.
        return jnp.array(False), compute(jnp.where(state[0], x, jnp.nan))

    return lax.while_loop(lambda state: state[0], once, (condition, otherwise))[1]


def in_chunks[State](function: Callable[..., State], width: int) -> Callable[..., State]:
    """A loop that `vmap` runs on a CPU for a few replicates of `width` numbers at a time.

    They then stay in the cache, and wait only for the slowest among themselves. It has no
    derivatives.
    """
    if not on_cpu():
        return function
    chunked = jax.custom_batching.custom_vmap(function)

    @chunked.def_vmap
    def _(count: int, batched: list, *args: Any) -> tuple:
        moving, shared = eqx.partition(list(args), batched)
        size = max(chunk() // width, 1)
        results = mapped(lambda one: function(*eqx.combine(one, shared)), moving, size)
        return results, jax.tree.map(lambda _: True, results)

    return chunked


def iterate[State](
    step: Callable[[Any, State], tuple[State, Array]], args: Any, state: State
) -> State:
    """Repeat `state, more = step(args, state)` while `more` holds.

    A direct call loops in Python, so that `step` reuses functions that are already compiled.
    """
    if is_traced(args, state):
        start = state, jnp.array(True)
        return lax.while_loop(lambda pair: pair[1], lambda pair: step(args, pair[0]), start)[0]
    more = True
    while more:
        state, more = step(args, state)
    return state


def watched() -> bool:
    """Whether someone would see a progress bar."""
    return sys.stderr.isatty() or "ipykernel" in sys.modules


def progress_bar(label: str, items: Any = None) -> Any:
    with warnings.catch_warnings(action="ignore"):  # that a notebook has no widgets
        return tqdm(items, desc=label, delay=2, leave=False, disable=not watched())


def progress(items: Any, label: str) -> Any:
    """The items, with a progress bar for someone who is watching."""
    return progress_bar(label, items) if watched() else items


def roomy(size: int, per_octave: int = 4) -> int:
    """One of a few sizes that holds `size`, so that padded arrays share compiled code."""
    return max(math.ceil(2 ** (math.ceil(per_octave * math.log2(max(size, 1))) / per_octave)), 16)


def scan(step: Callable, args: Any, state: Any, items: Any, *, label: str) -> Any:
    """Stack the outputs of `state, output = step(args, state, item)`, for a jitted `step`.

    Someone watching a direct call in a terminal or notebook gets a progress bar.
    """
    if not watched() or is_traced(args, state, items):
        return _scan(step, args, state, items)

    items, outputs = jax.device_get(items), []
    for index in progress(range(len(jax.tree.leaves(items)[0])), label):
        state, output = step(args, state, jax.tree.map(lambda leaf, i=index: leaf[i], items))
        outputs.append(jax.block_until_ready(output))
    return _stack(outputs)


@partial(jax.jit, static_argnums=0)
def _scan(step: Callable, args: Any, state: Any, items: Any) -> Any:
    return lax.scan(partial(step, args), state, items)[1]


@jax.jit
def _stack(trees: list) -> Any:
    return jax.tree.map(lambda *leaves: jnp.stack(leaves), *trees)


def mapped[State](function: Callable[[Any], State], items: Any, batch: int) -> State:
    """`vmap` in batches of at most `batch`. They are equal, so that one program serves them all."""
    count = len(jax.tree.leaves(items)[0])
    if batch == 1:
        return lax.map(function, items)
    if batch >= count:
        return jax.vmap(function)(items)
    batches = -(-count // batch)
    index = jnp.minimum(jnp.arange(batches * -(-count // batches)), count - 1).reshape(batches, -1)
    results = lax.map(jax.vmap(function), jax.tree.map(lambda x: jnp.asarray(x)[index], items))
    return jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:])[:count], results)


def total[State](term: Callable[[Any], State], items: Any) -> State:
    """The sum of `term` over the leading axis of `items`, one item in memory at a time."""
    first = jax.tree.map(lambda leaf: leaf[0], items)
    if len(jax.tree.leaves(items)[0]) == 1:
        return term(first)

    def add(running: State, item: Any) -> tuple[State, None]:
        return jax.tree.map(jnp.add, running, term(item)), None

    return lax.scan(add, jax.tree.map(jnp.zeros_like, jax.eval_shape(term, first)), items)[0]


def over_blocks[State](sums: Callable[[Any], State], rows: Any, width: int) -> State:
    """The total of `sums` over blocks of `rows` that stay in the cache at `width` numbers a row."""
    parts = math.gcd(length := len(jax.tree.leaves(rows)[0]), shards(rows))
    count, size = length // parts, max(4 * chunk() // width, 256)
    if count <= 4 * size:
        return replicated(sums(rows))
    if parts > 1:  # each device takes blocks of its own rows
        rows = jax.tree.map(lambda x: x.reshape(parts, count, *x.shape[1:]), rows)
        each = jax.vmap(partial(_over_blocks, sums, count, size))(rows)
        return replicated(jax.tree.map(lambda x: x.sum(axis=0), each))
    return _over_blocks(sums, count, size, rows)


def _over_blocks[State](sums: Callable[[Any], State], count: int, size: int, rows: Any) -> State:
    def block(start: Array) -> State:
        return sums(jax.tree.map(lambda x: lax.dynamic_slice_in_dim(x, start, size), rows))

    whole = total(block, jnp.arange(count // size) * size)
    if not count % size:
        return whole
    return jax.tree.map(jnp.add, whole, sums(jax.tree.map(lambda x: x[-(count % size) :], rows)))
