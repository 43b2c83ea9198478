"""Nodes and weights for expectations under a density of unknown location and scale."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from sokolstat.core.precision import as_float

SUPPORTS: dict[Any, tuple[float, float]] = {"real": (-np.inf, np.inf), "positive": (0.0, np.inf)}
NODES = 2001
MOST_COUNTS = 10_000


def _from_line(z: Array, low: float, high: float) -> tuple[Array, Array]:
    """The point of the support that `z` stands for, and the log derivative of that map."""
    if np.isinf(low) and np.isinf(high):
        return z, jnp.zeros_like(z)
    if np.isinf(low) or np.isinf(high):
        return (high - jnp.exp(-z), -z) if np.isinf(low) else (low + jnp.exp(z), z)
    stretch = np.log(high - low).item() + jax.nn.log_sigmoid(z) + jax.nn.log_sigmoid(-z)
    return low + (high - low) * jax.nn.sigmoid(z), stretch


def to_line(y: Array, low: float, high: float) -> Array:
    """The inverse of `_from_line`."""
    if np.isinf(low):
        return y if np.isinf(high) else -jnp.log(high - y)
    return jnp.log(y - low) - (0 if np.isinf(high) else jnp.log(high - y))


def rule(
    logpdf: Callable, ends: tuple[float, float], place: tuple[Array, Array], nodes: int
) -> tuple[Array, Array]:
    """Points, and the logarithms of the lengths that they stand for. Neither is differentiable.

    The grid is even in asinh about a centre, so it reaches far into the tails. A few rounds move
    that centre and its scale from `place`, on the line, onto the mass.
    """
    reach, dtype = min(20, nodes**0.5), place[0].dtype
    t, step = np.linspace(-reach, reach, nodes, retstep=True)
    offsets, lengths = np.sinh(t).astype(dtype), np.log(step * np.cosh(t)).astype(dtype)

    def grid(centre: Array, scale: Array) -> tuple[Array, Array]:
        points, stretch = _from_line(centre + scale * offsets, *ends)
        inside = (points > ends[0]) & (points < ends[1])
        # Further into an end, the derivatives of a logarithm overflow.
        inside &= (
            jnp.abs(stretch - stretch[nodes // 2]) < -0.42 * np.log(jnp.finfo(dtype).tiny).item()
        )
        log_lengths = jnp.where(inside, lengths + jnp.log(scale) + stretch, -jnp.inf)
        return jnp.where(inside, points, points[nodes // 2]), log_lengths

    def focus(state: tuple) -> tuple:
        centre, scale, turn, _ = state
        points, log_lengths = grid(centre, scale)
        masses = lax.stop_gradient(jax.vmap(logpdf)(points)) + log_lengths
        masses = jax.nn.softmax(jnp.where(jnp.isfinite(masses), masses, -jnp.inf))
        low, middle, high = (jnp.cumsum(masses) < np.array([[0.25], [0.5], [0.75]], dtype)).sum(1)
        z = centre + scale * offsets
        spread = (z[high + 1] - z[jnp.maximum(low - 1, 0)]) / 2
        return z[middle], spread, turn + 1, high - low < min(nodes // 40, 4)

    start = *lax.stop_gradient(place), 0, jnp.array(True)
    return grid(*lax.while_loop(lambda state: state[3] & (state[2] < 30), focus, start)[:2])


def massive(logpdf: Callable, points: Array, log_lengths: Any) -> tuple[Array, Array]:
    """The same rule with its massless points moved to the mode, where every function is finite."""
    masses = lax.stop_gradient(jax.vmap(logpdf)(points) + log_lengths)
    present = jnp.isfinite(masses) & (masses > 2 * np.log(jnp.finfo(points.dtype).eps))
    mode = points[jnp.argmax(jnp.where(present, masses, -jnp.inf))]
    return jnp.where(present, points, mode), jnp.where(present, log_lengths, -jnp.inf).astype(
        points.dtype
    )


def read_support(support: Any, dtype: Any, counts: int) -> tuple[tuple[float, float] | None, Any]:
    """The ends of a continuous support, or else the points of a discrete one."""
    if not isinstance(support, str | tuple):
        return None, as_float(support, "support", dtype).reshape(-1)
    if support == "count":
        return None, np.arange(counts, dtype=dtype)
    if support in SUPPORTS:
        return SUPPORTS[support], None
    if isinstance(support, tuple) and len(support) == 2 and support[0] < support[1]:
        return (float(support[0]), float(support[1])), None
    raise ValueError(
        'support must be "real", "positive", "count", (low, high) or a list of points, '
        f"got {support!r}."
    )
