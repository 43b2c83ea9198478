"""Nodes and weights for expectations under a density of unknown location and scale."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

SUPPORTS = {"real": (-np.inf, np.inf), "positive": (0.0, np.inf), "count": None}
NODES = 2001
MOST_COUNTS = 10_000


def interval(support: Any) -> tuple[float, float] | None:
    """The ends of a continuous support, or None for the counts."""
    if isinstance(support, str) and support in SUPPORTS:
        return SUPPORTS[support]
    if isinstance(support, tuple) and len(support) == 2 and support[0] < support[1]:
        return float(support[0]), float(support[1])
    raise ValueError(f"support must be one of {tuple(SUPPORTS)} or (low, high), got {support!r}.")


def _from_line(z: Array, low: float, high: float) -> tuple[Array, Array]:
    """The point of the support that `z` stands for, and the log derivative of that map."""
    if np.isinf(low) and np.isinf(high):
        return z, jnp.zeros_like(z)
    if np.isinf(low) or np.isinf(high):
        return (high - jnp.exp(-z), -z) if np.isinf(low) else (low + jnp.exp(z), z)
    stretch = np.log(high - low).item() + jax.nn.log_sigmoid(z) + jax.nn.log_sigmoid(-z)
    return low + (high - low) * jax.nn.sigmoid(z), stretch


def rule(logpdf: Callable, ends: tuple[float, float] | None, dtype: Any) -> tuple[Array, Array]:
    """Points, and the logarithms of the lengths that they stand for. Neither is differentiable.

    The grid is even in asinh about a centre, so it reaches far into the tails. A few rounds move
    that centre and its scale onto the mass.
    """
    if ends is None:
        return jnp.arange(MOST_COUNTS, dtype=dtype), jnp.zeros(MOST_COUNTS, dtype)
    t, step = np.linspace(-20, 20, NODES, retstep=True)
    offsets, lengths = np.sinh(t).astype(dtype), np.log(step * np.cosh(t)).astype(dtype)

    def grid(centre: Array, scale: Array) -> tuple[Array, Array]:
        points, stretch = _from_line(centre + scale * offsets, *ends)
        inside = (points > ends[0]) & (points < ends[1])
        log_lengths = jnp.where(inside, lengths + jnp.log(scale) + stretch, -jnp.inf)
        return jnp.where(inside, points, points[NODES // 2]), log_lengths

    def focus(_: Array, place: tuple[Array, Array]) -> tuple[Array, Array]:
        points, log_lengths = grid(*place)
        masses = lax.stop_gradient(jax.vmap(logpdf)(points)) + log_lengths
        masses = jax.nn.softmax(jnp.where(jnp.isfinite(masses), masses, -jnp.inf))
        low, middle, high = jnp.searchsorted(jnp.cumsum(masses), np.array([0.25, 0.5, 0.75], dtype))
        z = place[0] + place[1] * offsets
        return z[middle], (z[high + 1] - z[jnp.maximum(low - 1, 0)]) / 2

    return grid(*lax.fori_loop(0, 10, focus, (jnp.zeros((), dtype), jnp.ones((), dtype))))
