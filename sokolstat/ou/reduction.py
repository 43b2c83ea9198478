"""A long series reduced to its moments a block at a time, so that it need not fit in memory."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from sokolstat.core.devices import full_precision
from sokolstat.core.loops import is_traced
from sokolstat.ou import series, volatility
from sokolstat.ou.chunks import Block, Chunks
from sokolstat.ou.loss import Nodes
from sokolstat.ou.problem import Inputs, Summary, default_tolerance, pilot, pose
from sokolstat.ou.steps import Interpolation
from sokolstat.ou.transitions import Gaps, Transitions, Units


class Reduced(NamedTuple):
    """All that a fit needs of the rows."""

    summary: Summary
    tail: Transitions  # the last rows with data, from a complete one
    spells: volatility.Spells | None = None


@partial(jax.jit, static_argnums=3)
def _transitions(block: Block, centre: Array, scale: Array, constant: bool) -> Transitions:
    values = jnp.where(block.complete[:, None], (block.values - centre) / scale, 0)
    counted = (block.complete[1:] & block.complete[:-1]).astype(values.dtype)
    one, forcing = jnp.ones(1, values.dtype), jnp.ones((len(counted), int(constant)), values.dtype)
    nodes = Interpolation(one, counted[:, None], 0 * one)
    return Transitions(values, forcing, counted, None, nodes, None, jnp.array(len(values)))


class _Sums(NamedTuple):
    """About a rough centre."""

    steps: Array  # the products of (before, 1, after)
    rows: Array  # of each variable: the count, the sum and the sum of squares


@jax.jit
def _added(sums: _Sums, block: Block, origin: Array) -> _Sums:
    data = _transitions(block, origin, jnp.ones_like(origin), True)
    [zz], [yz], [yy] = data.moments()[2:]
    count, new = data.counted.sum(), data.values[1:]
    steps = jnp.where(count > 0, count * jnp.block([[zz, yz.T], [yz, yy]]), 0)
    present = block.complete[1:].astype(new.dtype)
    rows = jnp.stack([jnp.full_like(origin, present.sum()), present @ new, present @ new**2])
    return _Sums(sums.steps + steps, sums.rows + rows)


@partial(jax.jit, static_argnums=4)
def _standardised(
    sums: _Sums, origin: Array, tail: Array, missing: Array | None, fit_mean: bool
) -> Reduced:
    p, (count, total, squares) = len(origin), sums.rows
    shift = total / count if fit_mean else -origin
    scale = jnp.sqrt((squares - 2 * shift * total) / count + shift**2)
    change = jnp.diag(jnp.concatenate([1 / scale, jnp.ones_like(scale[:1]), 1 / scale]))
    change -= jnp.outer(jnp.insert(jnp.tile(shift / scale, 2), p, 0), jnp.arange(2 * p + 1) == p)
    steps = sums.steps[p, p]
    joint, m = (change @ sums.steps @ change.T / steps)[None], p + fit_mean
    one, none = jnp.ones_like(scale[:1]), scale[:0]
    nodes = Nodes(one, one, joint[:, :m, :m], joint[:, -p:, :m], joint[:, -p:, -p:])
    units = Units(origin + shift, scale, none, none, one[0])
    summary = Summary(nodes, steps, units, jnp.ones_like(nodes.yz[0]), 0 * one, jnp.array(True))
    ending = Block(jnp.where(jnp.isnan(tail), units.centre, tail), jnp.ones(len(tail), bool))
    gaps = None if missing is None else Gaps.unfilled(missing, scale.dtype)
    return Reduced(summary, _transitions(ending, units.centre, scale, fit_mean)._replace(gaps=gaps))


def reduce(
    source: Callable[[], Iterable], names: Any, dtype: np.dtype, fit_mean: bool
) -> tuple[Reduced, Chunks, int]:
    """One pass over the chunks, which also counts the steps. The unit of time is one step."""
    chunks, sums, origin, steps = Chunks(source, names), None, None, 0
    with full_precision():
        for values, complete in chunks:
            if not len(present := np.flatnonzero(complete)):
                continue
            if sums is None:
                origin, p = values[present].mean(axis=0).astype(dtype), values.shape[1]
                sums = _Sums(*(np.zeros(x, dtype) for x in ((2 * p + 1,) * 2, (3, p))))  # pyright: ignore
            steps += int(np.count_nonzero(complete[1:] & complete[:-1]))
            block = Block(values.astype(dtype, copy=False), complete)
            sums = _added(_finished(sums), block, origin)
        series.require_steps(steps, series.FEWEST_STEPS, chunks.rows)
        absent = np.isnan(tail := chunks.tail().astype(dtype))
        missing = series.missing_columns(absent) if absent.any() else None
        return _standardised(sums, origin, tail, missing, fit_mean), chunks, steps


def _finished(sums: Any) -> Any:
    """Waiting for each block keeps a queue of them from filling the memory."""
    return sums if is_traced(sums) else jax.block_until_ready(sums)


@partial(jax.jit, static_argnums=4)
def _more_spells(spells: Any, block: Block, problem: Any, theta: Array, fit_mean: bool) -> Any:
    data = _transitions(block, problem.units.centre, problem.units.scale, fit_mean)
    return jax.tree.map(jnp.add, spells, volatility.spells(data, problem, theta))


def with_spells(reduced: Reduced, chunks: Chunks, fit_mean: bool) -> Reduced:
    """A second pass, for the residuals of a pilot fit."""
    p, m = reduced.summary.available.shape
    dtype = reduced.summary.available.dtype
    with full_precision():
        plain: Any = 1 - np.eye(p, dtype=dtype), None, np.True_, dtype.type(default_tolerance(p))
        problem = pose(reduced.summary, Inputs(None, *plain))
        theta, sums = pilot(problem), volatility.Spells.zero(p, m, dtype)
        for values, complete in chunks:
            block = Block(values.astype(dtype, copy=False), complete)
            sums = _more_spells(_finished(sums), block, problem, theta, fit_mean)
    return reduced._replace(spells=sums)
