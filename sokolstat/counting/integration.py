"""Integrals of intensities between events, by adaptive quadrature."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from sokolstat.core.loops import most_in_batch

BATCH = 256  # panels judged at a time


def _clenshaw_curtis(order: int) -> np.ndarray:
    nodes, degrees = -np.cos(np.pi * np.arange(order + 1) / order), np.arange(0, order + 1, 2)
    moments = np.zeros(order + 1)
    moments[degrees] = 1 / (1 - degrees**2)
    return np.linalg.solve(np.polynomial.chebyshev.chebvander(nodes, order).T, moments)


# Nodes at the ends see the brief surge after an event, which Gauss's would step over.
_NODES = (1 - np.cos(np.pi * np.arange(17) / 16)) / 2
_WEIGHTS = _clenshaw_curtis(16)
_ERROR = _WEIGHTS - np.insert(_clenshaw_curtis(8), np.arange(1, 9), 0)


class _Panels(NamedTuple):
    owner: Array
    left: Array
    width: Array  # zero once a panel has been split


def integrate(
    function: Callable[[Array, Array], Array],
    since: Array,
    until: Array,
    widest: Array,
    capacity: int,
) -> Array:
    """The integrals of the vector `function(k, t)` over each interval k, to about nine digits.

    No panel is wider than `widest`, so that a feature a tenth as wide is seen. The integrals are
    NaN if they take more than `capacity` panels. The panels are not differentiated.
    """
    count, dtype, eps = len(since), since.dtype, jnp.finfo(since.dtype).eps
    size = BATCH * min(max(count // BATCH, 1), 8)  # panels evaluated at a time, if any is in use
    capacity += -capacity % size
    # An intensity may be infinite at an end.
    nodes = _NODES.clip(4 * eps, 1 - 4 * eps).astype(dtype)

    def rule(panel: _Panels) -> tuple[Array, Array]:
        span = until[panel.owner] - since[panel.owner]
        least = lax.stop_gradient(jnp.minimum(2 * eps * jnp.abs(since[panel.owner]), span))
        times = since[panel.owner] + jnp.maximum(span * (panel.left + panel.width * nodes), least)
        values = jax.vmap(function, (None, 0))(panel.owner, times) * span * panel.width
        return values.T @ _WEIGHTS.astype(dtype), values.T @ _ERROR.astype(dtype)

    def refine(state: tuple[_Panels, Array, Array]) -> tuple[_Panels, Array, Array]:
        panels, judged, used = state
        index = judged + jnp.arange(BATCH)
        batch = _Panels(*(x[jnp.minimum(index, used - 1)] for x in panels))
        value, error = lax.stop_gradient(jax.vmap(rule)(batch))
        begin, span = since[batch.owner], (until - since)[batch.owner]
        rough = (jnp.abs(error) > eps**0.45 * (0.01 + jnp.abs(value))).any(axis=1)
        resolved = span * batch.width > 16 * eps * jnp.abs(begin + span * batch.left)
        split = (rough | (span * batch.width > widest)) & resolved & (index < used)
        places = jnp.where(split, used + 2 * jnp.cumsum(split) - 2, capacity)
        panels = panels._replace(width=panels.width.at[jnp.where(split, index, capacity)].set(0))
        for half in (0, 1):
            child = batch.owner, batch.left + half * batch.width / 2, batch.width / 2
            panels = _Panels(
                *(x.at[places + half].set(y) for x, y in zip(panels, child, strict=True))
            )
        return panels, jnp.minimum(judged + BATCH, used), used + 2 * split.sum()

    slots = jnp.arange(capacity)
    whole = _Panels(
        slots * (slots < count), jnp.zeros(capacity, dtype), (slots < count).astype(dtype)
    )
    start = whole, jnp.array(0), jnp.array(count)
    panels, _, used = lax.while_loop(lambda s: (s[1] < s[2]) & (s[2] <= capacity), refine, start)
    # An unused panel stands in the middle of its interval, where the function is finite.
    panels = panels._replace(left=jnp.where(panels.width > 0, panels.left, 0.5))
    batches, most = _Panels(*(x.reshape(-1, size) for x in panels)), most_in_batch(used)
    values_of = jax.vmap(lambda panel: rule(panel)[0])
    zeros = jnp.zeros_like(jax.eval_shape(values_of, _Panels(*(x[0] for x in batches))))

    @jax.checkpoint
    def evaluate(item: tuple[Array, _Panels]) -> Array:
        return lax.cond(item[0] < most, values_of, lambda _: zeros, item[1])

    values = lax.map(evaluate, (jnp.arange(0, capacity, size), batches)).reshape(-1, zeros.shape[1])
    sums = jax.ops.segment_sum(values, batches.owner.ravel(), count)
    return sums + jnp.where(used > capacity, jnp.nan, 0)
