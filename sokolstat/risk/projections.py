"""Nearest points in sets that are not convex. Each jumps where two points are equally near."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from sokolstat.core import frames
from sokolstat.core.options import count, positive
from sokolstat.core.precision import as_float, require
from sokolstat.risk.calling import read_signal
from sokolstat.solvers.implicit import stationary

MOST_ENTRIES = 200
BRACKETS = 64


def _read(y: Any) -> Any:
    require(y := read_signal(y, "y"), "y", np.isfinite, "finite")
    return y


def project_finite(y: Any, points: Any) -> Array:
    """The nearest of `points`, which are shaped like `y` after a leading axis."""
    frames.require_same_columns(frames.row_labels(y), points, "points")
    points = as_float(points, "points", (y := _read(y)).dtype)
    if points.shape[1:] != y.shape or not points.size or not points.ndim:
        raise ValueError(f"points must have shape (count, *{y.shape}), got {points.shape}.")
    require(points, "points", np.isfinite, "finite")
    return _nearest_point(y, points)


@jax.jit
def _nearest_point(y: Array, points: Array) -> Array:
    return points[jnp.argmin(((points - y) ** 2).reshape(len(points), -1).sum(axis=1))]


def project_sparse(y: Any, size: int) -> Array:
    """The nearest array with at most `size` entries that are not zero."""
    y = _read(y)
    size = min(count(size, "size", 0), y.size)
    if isinstance(y, np.ndarray) and size:  # NumPy selects a hundred times faster
        sizes = np.abs(y).ravel()
        cut = np.partition(sizes, -size)[-size]
        kept = sizes > cut
        kept[np.flatnonzero(sizes == cut)[: size - kept.sum()]] = True
        return jax.device_put(np.where(kept.reshape(y.shape), y, 0))
    kept = lax.top_k(jnp.abs(y).ravel(), size)[1]
    return jnp.where(jnp.zeros(y.size, bool).at[kept].set(True).reshape(y.shape), y, 0)


def project_lq(y: Any, radius: Any, q: float) -> Array:
    """The nearest array with `sum(|x|^q) <= radius^q`, for 0 < q < 1 and up to 200 entries.

    >>> print(ss.risk.project_lq([3.0, 0.5], 1.0, 0.5).round(9))
    [1. 0.]
    """
    y = _read(y)
    if not 0 < q < 1:
        raise ValueError(f"q must be between 0 and 1, got {q}.")
    if y.size > MOST_ENTRIES:
        raise ValueError(f"y has {y.size} entries, and the search is limited to {MOST_ENTRIES}.")
    radius = positive(radius, "radius", y.dtype)
    return radius * jnp.sign(y) * _unit_ball(jnp.abs(y).ravel() / radius, float(q)).reshape(y.shape)


@partial(jax.jit, static_argnums=1)
def _unit_ball(y: Array, q: float) -> Array:
    order = jnp.argsort(y, descending=True)
    outside = jnp.sum(lax.stop_gradient(y) ** q) > 1
    point = _nearest(lax.stop_gradient(y[order]), q)
    free = outside & jnp.append(point[:-1] > 0, True)
    x = stationary(partial(_conditions, q), point, free, None, y[order])[:-1]
    return jnp.where(outside, x[jnp.argsort(order)], y)


def _conditions(q: float, point: Array, y: Array) -> Array:
    kept, multiplier = point[:-1] > 0, point[-1]
    x = jnp.where(kept, point[:-1], 1)
    return jnp.append(x - y + multiplier * x ** (q - 1), jnp.sum(kept * x**q) - 1)


def _nearest(y: Array, q: float) -> Array:
    """The projection of a falling `y`, followed by its multiplier m.

    The support is the first few entries, where `x + m x^(q - 1) = y`. All but the last take the
    larger root, so that last entry determines the rest, and each support is a search on a line.
    """
    entries, sizes = jnp.arange(len(y)), jnp.where(y > 0, y, 1)

    def point(last: Array, share: Array) -> Array:
        smallest = y[last] * share ** (1 / q)
        multiplier = (y[last] - smallest) * smallest ** (1 - q)

        def newton(_: Array, x: Array) -> Array:
            pull = multiplier * x ** (q - 1)
            step = (x + pull - y) / (1 - (1 - q) * pull / x)
            return jnp.where((entries < last) & (step > 0) & (step < x), x - step, x)

        x = jnp.where(entries < last, lax.fori_loop(0, 25, newton, sizes), 0)
        return jnp.append(x.at[last].set(smallest), multiplier)

    def beyond(last: Array, share: Array) -> Array:
        return jnp.sum(point(last, share)[:-1] ** q) > 1

    def candidates(last: Array) -> tuple[Array, Array]:
        shares = jnp.linspace(0, 1, BRACKETS + 1, dtype=y.dtype)
        over = jax.vmap(partial(beyond, last))(shares)
        rising = ~over[:-1] & over[1:]  # a falling crossing is a saddle

        def halve(_: Array, ends: Array) -> Array:
            return jnp.where(
                beyond(last, ends.mean()) == np.array([False, True]), ends.mean(), ends
            )

        def refine(k: Array) -> Array:
            return point(last, lax.fori_loop(0, 48, halve, lax.dynamic_slice(shares, [k], [2]))[0])

        found = jax.vmap(refine)(jnp.stack([rising.argmax(), BRACKETS - 1 - rising[::-1].argmax()]))
        distance = jnp.sum(found[:, :-1] * (found[:, :-1] - 2 * y), axis=1)
        return found, jnp.where(rising.any() & (y[last] > 0), distance, jnp.inf)

    found, distances = lax.map(candidates, entries)
    return found.reshape(-1, len(y) + 1)[distances.argmin()]
