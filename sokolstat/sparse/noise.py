"""The noise of a linear model, estimated whether or not there are more rows than columns."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from sokolstat.core.linalg import inverse, root_of
from sokolstat.solvers import homotopy
from sokolstat.solvers.linear import Moments
from sokolstat.sparse.design import Design

FULLEST = 0.75  # the share of the rows that a fit may use up, and still leave enough for the noise
PILOT_SIZE = 100


def is_tall(design: Design, rows: int) -> bool:
    """Whether least squares on all columns leaves enough rows."""
    return isinstance(design.loss, Moments) and len(design.spread) + 1 <= FULLEST * rows


def least_ridge(size: int, dtype: np.dtype) -> float:
    """Enough, at unit length, to let collinear columns be factored."""
    eps = float(np.finfo(dtype).eps)
    return max(eps**0.75, 10 * size * eps)


def estimate(design: Design, rows: int, intercept: bool) -> Array:
    """`sqrt(RSS / (n - df))`: of least squares, or of the lasso that cross-validates best."""
    if is_tall(design, rows):
        return _from_least_squares(design, intercept)
    capacity = min(design.loss.most, homotopy.CAPACITY)
    lasso, levels, enough = _pilot(design, capacity)
    complete = capacity == design.loss.most
    path = homotopy.solve(lasso, levels, enough, capacity=capacity, complete=complete, knots=False)
    return _from_lasso(design, lasso, levels, path, intercept)


@partial(jax.jit, static_argnums=1)
def _from_least_squares(design: Design, intercept: bool) -> Array:
    gram, target = design.gram(), design.loss.target * design.units
    ridge = least_ridge(len(gram), gram.dtype)
    solved = inverse(gram + ridge * jnp.eye(len(gram), dtype=gram.dtype))
    rank = jnp.round(len(gram) - ridge * jnp.trace(solved))
    coefs = solved @ target
    coefs += solved @ (target - gram @ coefs)
    squares = design.loss.mean_square(coefs * design.units)
    return root_of(squares * design.count / (design.count - rank - intercept))


@partial(jax.jit, static_argnums=1)
def _pilot(design: Design, capacity: int) -> tuple[homotopy.Lasso, Array, Array]:
    units = design.units
    weights = jnp.where(units > 0, 1 / jnp.where(units > 0, units, 1), jnp.inf)
    top = 1.001 * jnp.abs(design.loss.target * units).max()
    # The steps lengthen, since only a nearly noiseless response needs the far end.
    levels = top * (1e-8 ** (np.linspace(0, 1, PILOT_SIZE) ** 2)).astype(top.dtype)
    enough = jnp.clip(FULLEST * design.count, 1, capacity).astype(int)
    return homotopy.Lasso(design.loss, weights, jnp.zeros_like(units)), levels, enough


@partial(jax.jit, static_argnums=4)
def _from_lasso(
    design: Design, lasso: homotopy.Lasso, levels: Array, path: homotopy.Path, intercept: bool
) -> Array:
    left = design.count - intercept - jnp.count_nonzero(path.coefs, axis=1)
    scores = design.loss.mean_square(path.coefs) / left**2
    best = jnp.argmin(jnp.where(path.reached & (left > 0), scores, jnp.inf), keepdims=True)
    coefs = homotopy.differentiable(lasso, levels[best], path.coefs[best])
    return root_of(design.loss.mean_square(coefs) * design.count / left[best])[0]
