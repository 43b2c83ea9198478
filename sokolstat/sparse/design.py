"""A linear model's data, centred and weighted, as a least-squares problem."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from sokolstat.core.devices import is_remote, on_cpu
from sokolstat.core.loops import is_traced
from sokolstat.core.table import Data
from sokolstat.solvers.linear import Linear, Moments, Rows

MOST_MOMENTS = 2048  # columns whose inner products are worth forming
BLOCK = 2**19  # numbers that NumPy centres while they are in the cache


class Design(NamedTuple):
    loss: Linear  # RSS / (2 count)
    x_mean: Array
    y_mean: Array
    spread: Array  # each column's deviation about its mean, if there is one; zero if constant
    size: Array  # the number of rows with weight

    @property
    def valid(self) -> Array:
        return jnp.isfinite(self.loss.squares.sum() + self.loss.magnitude)

    @property
    def units(self) -> Array:
        """What brings each column to unit length; zero for a constant one."""
        varies = self.spread > 0
        return varies * jax.lax.rsqrt(jnp.where(varies, self.loss.squares, 1))

    def gram(self) -> Array:
        """The inner products of the columns at unit length."""
        loss = self.loss
        gram = loss.gram if isinstance(loss, Moments) else loss.x.T @ loss.x / len(loss.y)
        return gram * jnp.outer(self.units, self.units)


def _spread(squares: Any, mean: Any, mean_weight: Any, xp: Any) -> Any:
    """A column that varies only by rounding counts as constant."""
    varies = squares / mean_weight > (4 * np.finfo(squares.dtype).eps * mean) ** 2
    return varies * xp.sqrt(xp.where(varies, squares / mean_weight, 1))


def as_rows(data: Data, intercept: bool) -> Design:
    if intercept or data.weights is not None:
        return _as_rows(data, intercept)
    # Compiled code would return a copy of the table.
    design = _as_rows(data._replace(x=(x := jax.device_put(data.x))), intercept)
    return design._replace(loss=design.loss._replace(x=x))


@partial(jax.jit, static_argnums=1)
def _as_rows(data: Data, intercept: bool) -> Design:
    x, y, given = data
    weights = jnp.ones_like(y) if given is None else given
    count, x_mean, y_mean = (weights > 0).sum(dtype=y.dtype), jnp.zeros_like(x[0]), y[0] * 0
    if intercept:
        # Subtracting a row first makes a constant column exactly zero.
        first, shares = jnp.argmax(weights), weights / weights.sum()
        x_mean, y_mean = (a[first] + shares @ (a - a[first]) for a in (x, y))
        x, y = x - x_mean, y - y_mean
    if given is not None:
        roots = (given != 0) * jnp.sqrt(jnp.where(given != 0, given, 1) * len(y) / count)
        x, y = roots[:, None] * x, roots * y
    squares = (x**2).mean(axis=0)
    spread = _spread(squares, x_mean, weights.sum() / count, jnp)
    changed: Any = None if x is data.x else x
    return Design(Rows(changed, y, squares, y @ x / len(y)), x_mean, y_mean, spread, count)


def _as_moments(data: Data, intercept: bool, xp: Any) -> Design:
    x, y, given = data
    weights = xp.ones_like(y) if given is None else given
    first, step = weights.argmax(), len(y) if xp is jnp or not intercept else BLOCK // x.shape[1]
    x_mean, y_mean = x[first] * intercept, y[first] * intercept
    sides = xp.stack([weights * (y - y_mean), weights])
    gram = sums = 0
    for rows in (slice(start, start + step) for start in range(0, len(y), step)):
        block = x[rows] - x_mean if intercept else x[rows]
        gram = gram + (block if given is None else block * weights[rows, None]).T @ block
        sums = sums + sides[:, rows] @ block
    target, shift = sums[0], sums[1] / weights.sum() * intercept  # pyright: ignore[reportIndexIssue]
    count, level = (weights > 0).sum().astype(y.dtype), sides[0].sum() / weights.sum() * intercept
    gram = (gram - weights.sum() * xp.outer(shift, shift)) / count
    magnitude = xp.where(weights.min() < 0, np.nan, weights @ (y - y_mean - level) ** 2 / count)
    loss = Moments(gram, magnitude, xp.diag(gram), (target - sides[0].sum() * shift) / count)
    spread = _spread(loss.squares, x_mean + shift, weights.sum() / count, xp)
    return Design(loss, x_mean + shift, y_mean + level, spread, count)


_as_moments_compiled = jax.jit(partial(_as_moments, xp=jnp), static_argnums=1)


def as_design(data: Data, intercept: bool) -> Design:
    """The moments of a tall table, and the rows of a wide one."""
    rows, columns = data.x.shape
    if rows <= columns or columns > MOST_MOMENTS:
        return as_rows(data.padded(), intercept)
    if is_remote(data) or not on_cpu():
        return _as_moments_compiled(data, intercept)
    # NumPy reads the table where it lies, and uses the symmetry of X'X, which XLA does not.
    with np.errstate(all="ignore"):
        return _as_moments(jax.tree.map(np.asarray, data), intercept, np)


def mean_squares(data: Data, design: Design, coefs: Array, intercept: bool) -> Array:
    """Of the residuals. For a close fit they need the rows, since the moments cancel."""
    if isinstance(design.loss, Moments) and not is_traced(design, coefs):
        found = _mean_square(design.loss, coefs)
        if np.min(np.asarray(found)) > np.finfo(coefs.dtype).eps ** 0.4 * np.asarray(
            design.loss.magnitude
        ):
            return found
    return _mean_square(with_rows(data, design, intercept).loss, coefs)


def with_rows(data: Data, design: Design, intercept: bool) -> Design:
    return design if isinstance(design.loss, Rows) else as_rows(data.padded(), intercept)


@jax.jit
def _mean_square(loss: Linear, coefs: Array) -> Array:
    return loss.mean_square(coefs)
