"""Ordinary least squares by orthogonal factorisation, on all columns or on nested sets of them."""

from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.linalg import solve_triangular
from jax.typing import DTypeLike

from sokolstat.core.linalg import root_of
from sokolstat.core.loops import compiled_method, is_traced
from sokolstat.core.padding import trimmed
from sokolstat.core.report import changed
from sokolstat.core.status import FitError, Status, first_failure, peek, settle
from sokolstat.core.table import Data
from sokolstat.sparse.calling import request
from sokolstat.sparse.design import Design, as_rows
from sokolstat.sparse.linear_results import LinearFit


def factor(design: Design, order: Array, real: Array) -> tuple[Array, Array]:
    """R and Q'y for the `real` columns of `order`, at unit length. R is the identity elsewhere."""
    x, y = design.loss[:2]
    scaled = x[:, order] * (design.units[order] * real)
    padding = jnp.diag(jnp.append(~real, True).astype(y.dtype))
    r = jnp.linalg.qr(jnp.vstack([jnp.c_[scaled, y] / len(y) ** 0.5, padding]), mode="r")
    return r[:-1, :-1], r[:-1, -1]


def nested_coefs(design: Design, order: Array, r: Array, effects: Array) -> Array:
    """The coefficients of the first 0, 1, 2, ... columns of `order`, in that order."""
    steps = solve_triangular(r, jnp.diag(effects)).T * design.units[order]
    return jnp.cumulative_sum(steps, axis=0, include_initial=True)


def ols(
    X: Any,
    y: Any,
    *,
    weights: Any = None,
    sigma: Any = None,
    intercept: bool = True,
    dtype: DTypeLike | None = None,
    throw: bool = True,
) -> LinearFit:
    """Least squares, with standard errors, df and risk. The options are those of `lasso_path`.

    Collinear columns fail, since their coefficients mean nothing; `ridge` at penalty zero gives
    the smallest of the solutions. Beside an intercept, a constant column gets zero. For tests,
    intervals and sandwiches, write the model for `nls`.

    >>> fit = ss.ols([0, 1, 2, 3], [1.0, 3.5, 4.5, 7.0])
    >>> print(fit.coef.round(6), fit.intercept.round(6), fit.df)
    [1.9] 1.15 2.0
    """
    asked = request(X, y, weights=weights, sigma=sigma, intercept=intercept, dtype=dtype)
    rows, size = asked.data.x.shape
    if size > rows:
        raise ValueError(f"X has {size} columns and only {rows} rows. Use ss.ridge or ss.lasso.")
    fit = asked.checked(_Plan(asked.intercept), (asked.data.padded(), asked.sigma))
    if len(fit.fitted) > rows:
        fit = changed(fit, fitted=trimmed(fit.fitted, rows))
    if throw and peek(fit.status) == Status.COLLINEAR and not is_traced(asked.data):
        name = fit.names[int(np.argmax(_dependent(as_rows(asked.data, asked.intercept))[0]))]
        detail = (
            f"Column {name!r} is a linear combination of earlier ones. Remove it, or use ss.ridge."
        )
        raise FitError(Status.COLLINEAR, fit, detail)
    return settle(fit, throw=throw)


def _dependent(design: Design) -> tuple[Array, Array, Array]:
    r, effects = factor(design, jnp.arange(len(design.spread)), design.spread > 0)
    # Centring leaves rounding errors in proportion to each column's mean.
    floor = jnp.finfo(r.dtype).eps * (
        len(r) ** 0.5 * 30 + 4 * jnp.abs(design.x_mean * design.units).max()
    )
    return jnp.abs(jnp.diag(r)) <= floor, r, effects


@dataclass(frozen=True)
class _Plan:
    intercept: bool

    @compiled_method
    def __call__(self, inputs: tuple[Data, Array | None]) -> LinearFit:
        data, sigma = inputs
        design = as_rows(data, self.intercept)
        dependent, r, effects = _dependent(design)
        coef = solve_triangular(r, effects) * design.units
        rss = design.size * design.loss.mean_square(coef)
        df = jnp.sum(design.spread > 0, dtype=rss.dtype) + self.intercept
        sigma = root_of(rss / (design.size - df)) if sigma is None else sigma
        root = solve_triangular(r, jnp.eye(len(r), dtype=r.dtype))
        se = sigma * design.units * jnp.sqrt((root**2).sum(axis=1) / design.size)
        status = first_failure(
            (design.valid & ~(sigma < 0), Status.BAD_INPUT),
            (~dependent, Status.COLLINEAR),
            (jnp.isfinite(sigma), Status.TOO_FEW_ROWS),
        )
        return LinearFit(
            coef=coef,
            intercept=design.y_mean - design.x_mean @ coef,
            fitted=design.y_mean + (data.x - design.x_mean) @ coef,
            penalty=jnp.zeros_like(rss),
            rss=rss,
            df=df,
            risk=rss + sigma**2 * (2 * df - design.size),
            sigma=sigma,
            se=se,
            path=None,
            status=status,
            columns=None,
            title="Least squares",
        )
