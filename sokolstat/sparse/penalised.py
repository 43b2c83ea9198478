"""Linear regression with an l1 or l2 penalty: single fits and exact paths."""

from typing import Any

import numpy as np
from jax.typing import DTypeLike

from sokolstat.core.options import count
from sokolstat.core.padding import padded_rows
from sokolstat.core.precision import as_float, require
from sokolstat.core.status import Status, growing, settle
from sokolstat.solvers import homotopy
from sokolstat.sparse.calling import Request, request
from sokolstat.sparse.l1_family import Lasso, Settings
from sokolstat.sparse.linear_results import LinearFit, LinearPath
from sokolstat.sparse.ridge_family import Ridge

MOST_ACTIVE = 8192


def lasso_path(
    X: Any,
    y: Any,
    *,
    penalties: Any = None,
    penalty_weights: Any = None,
    l2: Any = None,
    adaptive: bool = False,
    relax: Any = None,
    select: str = "sure",
    folds: Any = None,
    sigma: Any = None,
    weights: Any = None,
    standardize: bool = True,
    intercept: bool = True,
    risk: bool = True,
    capacity: int = homotopy.CAPACITY,
    dtype: DTypeLike | None = None,
    throw: bool = True,
) -> LinearPath:
    """Minimise `RSS / (2 n) + penalty * sum(penalty_weights * |b|) + l2 * sum(b^2) / 2` exactly.

    Among collinear columns it keeps an independent set, so the lasso's df is the number of
    coefficients that are not zero, plus the intercept. The coefficients are differentiable in the
    data, penalties and weights, except where a column enters or leaves.

    Args:
        X: an array (rows, columns), a data frame, or a single column.
        penalties: by default 100, down from the least that zeroes every penalised coefficient.
        penalty_weights: one for each column, or some by name. 0 frees a column, from `l2` too,
            and infinity leaves it out.
        l2: makes it the elastic net.
        adaptive: divide the weights by the size of a pilot fit: least squares, or ridge if X is
            not tall. df allows for the pilot.
        relax: move this share of the way to least squares on the lasso's columns; 1 is lasso-OLS.
            df includes its jumps, and has no derivative in the data.
        select: the `criterion` that `best` minimises: "sure" (Mallows' Cp), "bic", "loo" or "cv".
        folds: for "cv", their number (10), or a label for each row.
        sigma: the noise's standard deviation at weight one. By default it is estimated.
        weights: of the rows in RSS, inversely proportional to their variances.
        standardize: penalise each coefficient times its column's standard deviation. Results are
            in the units of the data either way.
        risk: compute `rss`, `df` and `risk`.
        capacity: room for active columns. A direct call raises it as needed, up to 8,192.

    >>> path = ss.lasso_path([[1, 0], [-1, 0], [0, 1], [0, -1]], [3, -3, 1, -1], sigma=1.0,
    ...                      penalties=[1.0, 0.25], standardize=False)
    >>> print(path.coefs.round(9).tolist(), path.df)
    [[1.0, 0.0], [2.5, 0.5]] [2. 3.]
    """
    asked = request(
        X,
        y,
        weights=weights,
        sigma=sigma,
        intercept=intercept,
        dtype=dtype,
        select=select,
        folds=folds,
        risk=risk,
    )
    settings = _settings(asked, penalty_weights, l2, relax, adaptive)
    levels = asked.penalties(penalties)
    return settle(
        _lasso(asked, levels, settings, standardize, adaptive, capacity, False), throw=throw
    )


def lasso(
    X: Any,
    y: Any,
    penalty: Any = None,
    *,
    penalty_weights: Any = None,
    l2: Any = None,
    adaptive: bool = False,
    relax: Any = None,
    select: str | None = None,
    folds: Any = None,
    sigma: Any = None,
    weights: Any = None,
    standardize: bool = True,
    intercept: bool = True,
    risk: bool = True,
    capacity: int = homotopy.CAPACITY,
    dtype: DTypeLike | None = None,
    throw: bool = True,
) -> LinearFit:
    """`lasso_path` at one `penalty`, or without one at the point that `select` prefers."""
    asked = request(
        X,
        y,
        weights=weights,
        sigma=sigma,
        intercept=intercept,
        dtype=dtype,
        select=_selection(select, "sure", penalty),
        folds=folds,
        risk=risk,
    )
    settings = _settings(asked, penalty_weights, l2, relax, adaptive)
    levels = asked.penalties(penalty, single=True)
    return settle(
        _lasso(asked, levels, settings, standardize, adaptive, capacity, True), throw=throw
    )


def _selection(select: str | None, default: str, penalty: Any) -> str:
    if penalty is not None and select is not None:
        raise ValueError("Give either a penalty, or select= to choose one.")
    return "sure" if penalty is not None else select or default


def _settings(asked: Request, weights: Any, l2: Any, relax: Any, adaptive: bool) -> Settings:
    def number(value: Any, name: str, most: float, demand: str) -> Any:
        if value is not None:
            if (value := as_float(value, name, asked.data.y.dtype)).ndim:
                raise ValueError(f"{name} must be one number, got shape {value.shape}.")
            require(value, name, lambda x: np.isfinite(x) & (x >= 0) & (x <= most), demand)
        return value

    if relax is not None and (adaptive or l2 is not None):
        raise ValueError("relax= goes with neither l2= nor adaptive=: its df would not be known.")
    l2, relax = number(l2, "l2", np.inf, "finite and >= 0"), number(relax, "relax", 1, "in [0, 1]")
    return Settings(asked.penalty_weights(weights), l2, relax)


def _lasso(
    asked: Request,
    levels: Any,
    settings: Settings,
    standardize: bool,
    adaptive: bool,
    capacity: int,
    single: bool,
) -> Any:
    elastic, relaxed = settings.l2 is not None, settings.relax is not None
    rows, columns = asked.data.x.shape
    most = columns if elastic else min(padded_rows(asked.data, rows, columns) or rows, columns)

    def attempt(size: int) -> Any:
        method = Lasso(bool(standardize), bool(adaptive), elastic, relaxed, size, size == most)
        return asked.attempt(method, levels, settings, single=single)

    limit = min(most, max(MOST_ACTIVE, count(capacity, "capacity", 1)))
    return growing(attempt, capacity, limit, Status.TOO_MANY_COLUMNS)


def ridge_path(
    X: Any,
    y: Any,
    *,
    penalties: Any = None,
    penalty_weights: Any = None,
    select: str = "loo",
    folds: Any = None,
    sigma: Any = None,
    weights: Any = None,
    standardize: bool = True,
    intercept: bool = True,
    risk: bool = True,
    dtype: DTypeLike | None = None,
    throw: bool = True,
) -> LinearPath:
    """Minimise `RSS / (2 n) + penalty * sum(penalty_weights * b^2) / 2` at each penalty.

    The options are those of `lasso_path`. Here "loo" is exact and needs no sigma, so it is the
    default. Its columns keep the scales of the whole table, and RSS its divisor.

    >>> print(ss.ridge_path([-1, -1, 1, 1], [0, 0, 4, 4], penalties=[1.0]).coefs.round(9))
    [[1.]]
    """
    asked = request(
        X,
        y,
        weights=weights,
        sigma=sigma,
        intercept=intercept,
        dtype=dtype,
        select=select,
        folds=folds,
        risk=risk,
    )
    shares = asked.penalty_weights(penalty_weights)
    return asked.run(Ridge(bool(standardize)), asked.penalties(penalties), shares, False, throw)


def ridge(
    X: Any,
    y: Any,
    penalty: Any = None,
    *,
    penalty_weights: Any = None,
    select: str | None = None,
    folds: Any = None,
    sigma: Any = None,
    weights: Any = None,
    standardize: bool = True,
    intercept: bool = True,
    risk: bool = True,
    dtype: DTypeLike | None = None,
    throw: bool = True,
) -> LinearFit:
    """`ridge_path` at one `penalty`, or without one at the point that `select` prefers."""
    asked = request(
        X,
        y,
        weights=weights,
        sigma=sigma,
        intercept=intercept,
        dtype=dtype,
        select=_selection(select, "loo", penalty),
        folds=folds,
        risk=risk,
    )
    levels, shares = asked.penalties(penalty, single=True), asked.penalty_weights(penalty_weights)
    return asked.run(Ridge(bool(standardize)), levels, shares, True, throw)
