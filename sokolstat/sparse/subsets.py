"""Least squares on chosen columns, with degrees of freedom that count the choice."""

from typing import Any

from jax.typing import DTypeLike

from sokolstat.core.options import count, require_key
from sokolstat.core.precision import require
from sokolstat.risk.perturbation import pairs_in
from sokolstat.sparse.calling import request
from sokolstat.sparse.enumeration import MOST_COLUMNS, BestSubset
from sokolstat.sparse.greedy import Screening, Stepwise
from sokolstat.sparse.linear_results import LinearPath

STEPS = 30


def screening_path(
    X: Any,
    y: Any,
    *,
    penalties: Any = None,
    select: str = "sure",
    folds: Any = None,
    sigma: Any = None,
    weights: Any = None,
    intercept: bool = True,
    risk: bool = True,
    dtype: DTypeLike | None = None,
    throw: bool = True,
) -> LinearPath:
    """Least squares on the standardised columns for which `|x' y| / n` exceeds each penalty.

    `df` includes the boundary term. The options are those of `lasso_path`.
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
    return asked.run(Screening(), asked.penalties(penalties), None, False, throw)


def stepwise_path(
    X: Any,
    y: Any,
    *,
    key: Any = None,
    steps: int = STEPS,
    draws: int = 200,
    select: str = "sure",
    folds: Any = None,
    sigma: Any = None,
    weights: Any = None,
    intercept: bool = True,
    risk: bool = True,
    dtype: DTypeLike | None = None,
    throw: bool = True,
) -> LinearPath:
    """Forward selection: each of the `steps` adds the column that most reduces RSS.

    `df` comes from `draws` perturbations of y, for which it needs a `key`, and has no derivatives.
    The other options are those of `lasso_path`.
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
    if risk:
        require_key(key, "Unless risk=False, stepwise_path perturbs y to find its df, so it")
    steps = min(count(steps, "steps", 1), *asked.data.x.shape)
    return asked.run(Stepwise(steps, pairs_in(draws)), None, key, False, throw)


def best_subset_path(
    X: Any,
    y: Any,
    *,
    sizes: Any = None,
    penalties: Any = None,
    select: str = "sure",
    folds: Any = None,
    sigma: Any = None,
    weights: Any = None,
    intercept: bool = True,
    risk: bool = True,
    dtype: DTypeLike | None = None,
    throw: bool = True,
) -> LinearPath:
    """The best subset of each size, or that which minimises `RSS / (2 n) + penalty * size`.

    It tries every subset of up to 20 columns, by default for every size. `df` counts the jumps
    between subsets, also those of equal size. The options are those of `lasso_path`.

    >>> X, y = [[1, 0, 1], [0, 1, 1], [0, 0, 1], [1, 1, 0]], [2.0, 0.0, 0.0, 2.0]
    >>> print(ss.sparse.best_subset_path(X, y, sizes=[1], risk=False).coefs.round(9))
    [[2. 0. 0.]]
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
    if (size := asked.data.x.shape[1]) > MOST_COLUMNS:
        raise ValueError(
            f"X has {size} columns, and so 2^{size} subsets. The limit is {MOST_COLUMNS} columns; "
            "use stepwise_path, or lasso_path with relax=1."
        )
    if sizes is not None and penalties is not None:
        raise ValueError("Give either sizes or penalties, not both.")
    levels = asked.penalties(penalties if sizes is None else sizes)
    if sizes is not None:
        require(levels, "sizes", lambda k: (k % 1 == 0) & (k <= size), f"whole, and at most {size}")
    return asked.run(BestSubset(penalties is None), levels, None, False, throw)
