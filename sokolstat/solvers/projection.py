"""Variable projection (Golub and Pereyra, 1973): the linear parameters are solved for exactly."""

import dataclasses
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array

from sokolstat.core.linalg import gram, inverse_root, jacobian
from sokolstat.solvers.damped import QUICK_STEPS, Box, Limits, clip, minimise
from sokolstat.solvers.objectives import Squares

type Linear = tuple[int, ...]


def _columns(function: Callable, x: Array, linear: Linear, box: Box | None) -> tuple[Array, ...]:
    """`x` with the linear entries at zero unless fixed, the value there, and its slopes in them."""
    moving = np.isin(np.arange(len(x)), linear) & (box is None or box.lower < box.upper)
    origin = jnp.where(moving, 0, x)
    directions = (jnp.eye(len(x), dtype=x.dtype) * moving)[:, linear]
    return origin, *jacobian(lambda x: function(x).ravel(), origin, directions)


def project(residuals: Callable, x: Array, linear: Linear, box: Box | None = None) -> tuple:
    """`x` with the best values of its `linear` entries, and the residuals there."""
    origin, offset, slopes = _columns(residuals, x, linear, box)
    moments, info = gram(slopes), jnp.finfo(x.dtype)
    # The nudge lets coinciding or vanishing columns share a finite answer.
    nudge = 1e3 * info.eps * jnp.diag(moments) + (jnp.diag(moments) < info.tiny**0.5)
    root = inverse_root(moments + jnp.diag(nudge))
    best = -root @ (root.T @ (slopes @ offset))
    return origin.at[np.array(linear)].add(best), offset + best @ slopes


def refine(objective: Squares, x: Array, linear: Linear, box: Box | None) -> tuple[Array, Array]:
    """A minimum near `x`, to a thousandth of a standard error, and its value."""
    rest = np.setdiff1d(np.arange(len(x)), linear)

    def projected(nonlinear: Array) -> tuple[Array, Array]:
        return project(objective.residuals, x.at[rest].set(nonlinear), linear, box)

    best = x[rest]
    if len(rest):
        reduced = dataclasses.replace(objective, residuals=lambda x: projected(x)[1])
        limits = Limits(jnp.array(1e-3, x.dtype), jnp.array(QUICK_STEPS))
        inner = None if box is None else Box(box.lower[rest], box.upper[rest])
        best = minimise(reduced, best, inner, limits, careful=False).x
    x, residuals = projected(best)
    return clip(box, x), residuals @ residuals / 2


def least(points: Array, values: Array) -> Array:
    return points[jnp.argmin(jnp.where(jnp.isfinite(values), values, jnp.inf))]


def is_linear(function: Callable, x: Array, linear: Linear) -> Array:
    """Whether `function` agrees with its linear part at `x`, and at another point like it."""
    origin, offset, slopes = _columns(function, x, linear, None)
    values, index = x[np.array(linear)], np.array(linear)
    other = jnp.where(values == 0, 1, values) * np.cos(np.arange(1, len(index) + 1)).astype(x.dtype)
    holds = jnp.array(True)
    for point in (values, other):
        error = function(origin.at[index].set(point)).ravel() - offset - point @ slopes
        size = jnp.abs(offset) + jnp.abs(point) @ jnp.abs(slopes)
        holds &= (jnp.abs(error) <= jnp.finfo(x.dtype).eps ** 0.5 * size.max()).all()
    # A function that fails wherever it is tried has a bad start, not a false claim.
    return holds | ~jnp.isfinite(function(origin.at[index].set(jnp.abs(other)))).all()
