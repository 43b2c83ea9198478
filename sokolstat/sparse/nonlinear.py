"""Nonlinear least squares with an l1 penalty, or within an l1 ball."""

from collections.abc import Callable
from typing import Any

import numpy as np
from jax.typing import DTypeLike

from sokolstat.core.loops import is_traced
from sokolstat.core.options import levels_of, positive
from sokolstat.core.parameters import flatten
from sokolstat.core.precision import require, working_dtype
from sokolstat.core.status import guarded, settle
from sokolstat.estimation.calling import require_size
from sokolstat.estimation.diagnosis import require_finite
from sokolstat.estimation.regression import read_curve
from sokolstat.sparse.path import Inputs, Plan
from sokolstat.sparse.results import L1Fit


def l1_nls_path(
    model: Callable,
    x: Any,
    y: Any,
    start: Any,
    *,
    penalties: Any = None,
    radii: Any = None,
    penalty_weights: Any = None,
    weights: Any = None,
    sigma: Any = None,
    risk: bool = True,
    tolerance: Any = 1e-11,
    dtype: DTypeLike | None = None,
    throw: bool = True,
) -> L1Fit:
    """Minimise `RSS / (2 n) + penalty * sum(penalty_weights * |params|)` at each penalty.

    With `radii`, minimise RSS where that sum is at most each radius instead. `df` is Stein's
    divergence, by Theorems III and II of Hansen and Sokol (2014). Results are differentiable in the
    data, penalties, radii and weights, except where a parameter enters or leaves.

    Args:
        penalties: by default 50, down from the least that zeroes every penalised parameter.
        radii: of l1 balls, instead of `penalties`. The order of either is kept.
        penalty_weights: one by default; 0 frees a parameter and infinity holds it at zero. Shaped
            like `start`, or a dictionary of some. The penalty depends on the parameters' units.
        risk: compute `df` and `risk`. Without `sigma`, the noise is estimated from the path.
        tolerance: on each parameter's error, relative to the change that would move the fit by y.

    The other arguments are those of `nls`.

    >>> x, y = [[1, 0], [0, 1], [1, 1]], [2.0, 0.1, 2.0]
    >>> path = ss.l1_nls_path(lambda b, x: x[:, 0] * b[0] + x[:, 1] * b[1], x, y, [0, 0], radii=[1])
    >>> print(path.coefs.round(6), abs(path.df).round(6))
    [[1. 0.]] [0.]
    """
    options = penalty_weights, weights, sigma, risk, tolerance, dtype, throw
    return _fit(model, x, y, start, {"penalties": penalties, "radii": radii}, *options)


def l1_nls(
    model: Callable,
    x: Any,
    y: Any,
    start: Any,
    *,
    penalty: Any = None,
    radius: Any = None,
    penalty_weights: Any = None,
    weights: Any = None,
    sigma: Any = None,
    risk: bool = True,
    tolerance: Any = 1e-11,
    dtype: DTypeLike | None = None,
    throw: bool = True,
) -> L1Fit:
    """`l1_nls_path` at one `penalty` or `radius`."""
    if np.shape(penalty) or np.shape(radius) or (penalty is None and radius is None):
        raise ValueError("Give one number as penalty or radius. l1_nls_path takes several.")
    options = penalty_weights, weights, sigma, risk, tolerance, dtype, throw
    return _fit(model, x, y, start, {"penalty": penalty, "radius": radius}, *options)


def _fit(model: Callable, x: Any, y: Any, start: Any, levels: dict, *options: Any) -> L1Fit:
    penalty_weights, weights, sigma, risk, tolerance, dtype, throw = options
    dtype, given = working_dtype(dtype), [key for key, value in levels.items() if value is not None]
    if len(given) > 1:
        raise ValueError(f"Give either {' or '.join(given)}, not both.")
    theta, layout = flatten(start, "start", dtype)
    require_size(layout)
    require(theta, "start", np.isfinite, "finite")
    problem = read_curve(model, x, y, theta, layout, weights, sigma)[0]
    if not is_traced(problem):
        require_finite(problem, suspects=np.arange(problem.rows), hint="")
    shares = layout.spread(penalty_weights, 1, "penalty_weights", dtype)
    require(shares, "penalty_weights", lambda w: w >= 0, "zero, positive or infinite")
    asked = levels_of(levels[given[0]], given[0], dtype) if given else None
    plan = Plan(layout, given in (["radius"], ["radii"]), "penalty" in levels, bool(risk))
    problem = problem.padded() if problem.rows > layout.size else problem  # else it is wide
    inputs = Inputs(problem, theta, shares, asked, positive(tolerance, "tolerance", dtype))
    return settle(guarded(plan, inputs), throw=throw)
