"""The noise of a linear model, estimated whether or not there are more rows than columns."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from sokolstat.core.linalg import inverse, root_of
from sokolstat.core.loops import is_traced
from sokolstat.core.table import Data
from sokolstat.solvers import homotopy
from sokolstat.solvers.linear import Moments
from sokolstat.sparse.design import Design, as_design, with_rows
from sokolstat.sparse.folds import even_folds, held_out
from sokolstat.sparse.ridge_family import Ridge

FULLEST = 0.75  # the share of the rows that a fit may use up, and still leave enough for the noise
PILOT_SIZE = 100
FOLDS, HELD_OUT = 10, 200  # once this many rows have been predicted, the other folds are skipped


def is_tall(data: Data) -> bool:
    """Whether least squares on all columns leaves enough rows."""
    rows = (
        len(data.y)
        if data.weights is None or is_traced(data.weights)
        else np.count_nonzero(data.weights)
    )
    return bool(data.x.shape[1] + 1 <= FULLEST * rows)


def least_ridge(size: int, dtype: np.dtype) -> float:
    """Enough, at unit length, to let collinear columns be factored."""
    eps = float(np.finfo(dtype).eps)
    return max(eps**0.75, 10 * size * eps)


def estimate(data: Data, design: Design, intercept: bool, tall: bool) -> Array:
    """`sqrt(RSS / (n - df))`: of least squares, or of the lasso that cross-validates best."""
    if tall and isinstance(design.loss, Moments) and not is_traced(design):
        sigma, trusted = _from_moments(design, intercept)
        if trusted:
            return sigma
    if tall:
        return _from_rows(with_rows(data, design, intercept), intercept)
    levels, rows = pilot_levels(design := as_design(data, intercept)), len(data.y)

    def fit(data: Data) -> tuple[Design, Array, Array]:
        path = pilot_path(design := as_design(data, intercept), lax.stop_gradient(levels))
        return design, path.coefs, path.reached

    number, path = min(FOLDS, -(-FOLDS * HELD_OUT // rows), rows), pilot_path(design, levels)
    errors, reached = held_out(fit, lax.stop_gradient(data), even_folds(rows, FOLDS), number, ())
    return _from_lasso(design, levels, path, errors, reached, intercept)


@partial(jax.jit, static_argnums=1)
def _from_moments(design: Design, intercept: bool) -> tuple[Array, Array]:
    """The estimate, and whether the columns and the residuals leave it enough digits."""
    varies, loss = design.spread > 0, design.loss
    solved = inverse(design.gram(), varies)
    squares = loss.mean_square(solved @ (loss.target * design.units) * design.units)
    trusted = jnp.trace(solved) * loss.magnitude * jnp.finfo(squares.dtype).eps ** 0.6 < squares
    return root_of(squares * design.size / (design.size - varies.sum() - intercept)), trusted


@partial(jax.jit, static_argnums=1)
def _from_rows(design: Design, intercept: bool) -> Array:
    method, zero = Ridge(standardize=True), jnp.zeros(1, design.size.dtype)
    points: Any = method.points(method.prepare(design, None, True), zero, None)
    left = design.size - jnp.round(points.divergence[0]) - intercept
    sigma = root_of(design.loss.mean_square(points.coefs[0]) * design.size / left)
    return jnp.where(
        left >= (1 - FULLEST) * design.size - 0.5, sigma, jnp.nan
    )  # under traced weights


def pilot_path(design: Design, levels: Array) -> homotopy.Path:
    """The standardised lasso, as far as it leaves rows for the noise."""
    capacity = min(design.loss.most, homotopy.CAPACITY)
    weights, l2, enough = _pilot(design.units, design.size, capacity)
    sizes = {"capacity": capacity, "complete": capacity == design.loss.most, "knots": False}
    return homotopy.solve(homotopy.Lasso(design.loss, weights, l2), levels, enough, **sizes)


@jax.jit
def pilot_levels(design: Design) -> Array:
    top = 1.001 * jnp.abs(design.loss.target * design.units).max()
    # The steps lengthen, since only a nearly noiseless response needs the far end.
    return top * (1e-8 ** (np.linspace(0, 1, PILOT_SIZE) ** 2)).astype(top.dtype)


@jax.jit
def _pilot(units: Array, count: Array, capacity: Any) -> tuple[Array, Array, Array]:
    """The standardised lasso's weights and l2, and the active columns at which to stop."""
    weights = jnp.where(units > 0, 1 / jnp.where(units > 0, units, 1), jnp.inf)
    return weights, jnp.zeros_like(units), jnp.clip(FULLEST * count, 1, capacity).astype(int)


@partial(jax.jit, static_argnums=5)
def _from_lasso(
    design: Design,
    levels: Array,
    path: homotopy.Path,
    errors: Array,
    reached: Array,
    intercept: bool,
) -> Array:
    left = design.size - intercept - jnp.count_nonzero(path.coefs, axis=1)
    usable = path.reached & reached.all(axis=0) & (left > 0)
    best = jnp.argmin(jnp.where(usable, errors, jnp.inf), keepdims=True)
    lasso = homotopy.Lasso(design.loss, *_pilot(design.units, design.size, 1)[:2])
    coefs = homotopy.differentiable(lasso, levels[best], path.coefs[best], path.free)
    return root_of(design.loss.mean_square(coefs) * design.size / left[best])[0]
