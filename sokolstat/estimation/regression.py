"""Nonlinear least squares."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from jax import Array
from jax.typing import DTypeLike

from sokolstat.core import frames
from sokolstat.core.devices import shards
from sokolstat.core.loops import is_traced
from sokolstat.core.options import positive, require_choice, require_room
from sokolstat.core.parameters import Layout, flatten
from sokolstat.core.precision import require, working_dtype
from sokolstat.core.staging import call
from sokolstat.estimation import calling, data
from sokolstat.estimation import groups as grouping
from sokolstat.estimation.balance import response_weights
from sokolstat.estimation.curve_fit import CurveFit
from sokolstat.estimation.curves import Curve
from sokolstat.estimation.fitting import Task
from sokolstat.estimation.least_squares import LeastSquares, Noise
from sokolstat.estimation.losses import LOSSES
from sokolstat.estimation.response import read_response, read_weights
from sokolstat.estimation.starts import Guess


def nls(
    model: Any,
    x: Any,
    y: Any,
    start: Any = None,
    *,
    weights: Any = None,
    sigma: Any = None,
    bounds: tuple[Any, Any] | None = None,
    fixed: Any = None,
    linear: Any = None,
    loss: str = "squares",
    scale: Any = None,
    ridge: Any = None,
    groups: Any = None,
    starts: int = 1,
    key: Array | None = None,
    missing: str = "raise",
    history: bool = False,
    tolerance: Any = calling.TOLERANCE,
    max_steps: int = calling.MOST_STEPS,
    dtype: DTypeLike | None = None,
    throw: bool = True,
) -> Any:
    """Minimise `sum(weights * (y - model(params, x)) ** 2) + sum(ridge * params ** 2)`.

    The result is a `CurveFit`, or with `groups` a `GroupedFit`. It is differentiable in the data,
    the weights, the bounds, the ridge and whatever the model closes over. Standard errors assume
    that the model is right and the noise independent; `robust` drops those assumptions.

    Args:
        model: `model(params, x)`, written with `jax.numpy` for all rows at once.
        x: the predictors: an array, a frame or any pytree of arrays.
        y: the response, rows first. If the noise of several responses clearly differs, they are
            refitted with a weight for each, unless `weights`, `sigma` or `ridge` is given.
        start: the parameters, as any pytree. One of `ss.curves` needs none.
        weights: in proportion to the inverse variances. A row of weight zero does not count.
        sigma: known standard deviations, instead of `weights`.
        bounds: `(lower, upper)`, each shaped like `start`, one number, or a dictionary of some.
        fixed: names or positions of parameters held at their start, or `{name: value}`.
        linear: names or positions of parameters in which the model is linear. They need no start.
        loss: "squares", or the robust "huber", "soft_l1", "cauchy" or "bisquare".
        scale: of a robust loss. By default the residuals' median, refitted; one with `sigma`.
        ridge: one number, or as for `bounds`.
        groups: labels, or the names of columns of `x`: fit one curve to each group.
        starts: how many starts to try: the one given, and random ones, which need a `key`.
        key: the random key for `starts`.
        missing: "raise" at a missing value, or "drop" its row.
        history: keep each step, in `history`.
        tolerance: the error left in the estimates, in standard errors.
        max_steps: the most steps.
        dtype: float64 unless float32 is asked for.
        throw: raise `FitError` on failure; otherwise return NaN and `ok == False`.

    >>> import jax.numpy as jnp
    >>> decay = lambda p, t: p["size"] * jnp.exp(-p["rate"] * t)
    >>> fit = ss.nls(decay, [0, 1, 2, 3], [8.1, 3.9, 2.1, 0.9], {"size": 1, "rate": 1})
    >>> print(f"{fit.params['rate']:.2f} +- {fit.se['rate']:.2f}")
    0.71 +- 0.02
    """
    dtype = working_dtype(dtype)
    require_choice(loss, "loss", LOSSES)
    guessed = start is None and isinstance(model, Curve)
    if isinstance(model, Curve) and not (guessed or hasattr(start, "keys")):
        raise ValueError(f"This curve's start is a dictionary of {list(model.blank())}, or None.")
    theta, layout = flatten(model.blank() if guessed else _completed(start, linear), "start", dtype)
    problem, reader = read_curve(model, x, y, theta, layout, weights, sigma)
    if loss != "squares" or scale is not None or ridge is not None:
        problem = _with_terms(problem, layout, loss, scale, ridge)

    positions = () if linear is None else tuple(layout.positions(linear, "linear"))
    starters = (*[Guess(model)] * guessed, *calling.search_of(starts, key, positions))
    box = calling.box_of(layout, theta, bounds, fixed)
    settings = calling.settings_of(tolerance, max_steps, dtype)
    complete, kept = calling.complete(problem, missing)
    task = Task(complete, theta, box, settings, starters)
    if groups is not None:
        labels = grouping.read_labels(groups, x, problem.rows, reader, kept)
        return grouping.fit_groups(task, layout, labels, kept, max_steps * history)
    index = reader.index and frames.row_keys(y, x)
    fit = calling.run(CurveFit, task, layout, kept, max_steps * history, throw, index)
    if problem.y.size > problem.rows and problem.weights is None and ridge is None:
        found = response_weights(complete, fit.outcome.theta, fit.ok)
        if is_traced(found) or np.ptp(np.asarray(found)):
            task = task._replace(problem=complete._replace(weights=found))
            return calling.run(CurveFit, task, layout, kept, max_steps * history, throw, index)
    return fit


def read_curve(
    model: Callable, x: Any, y: Any, theta: Any, layout: Layout, weights: Any, sigma: Any
) -> tuple[LeastSquares, data.Reader]:
    """The model with its data, checked against each other."""
    reader = data.Reader(theta.dtype)
    x, (y, response) = reader.read(x, "x"), read_response(reader, y)
    if not len(y):
        raise ValueError("y has no rows.")
    staged = data.stage_on(model, layout, response, theta, x)
    data.require_indices(staged, call, staged, theta, x)
    if staged.result.shape not in (y.shape, ()):
        raise ValueError(
            f"The model returns shape {staged.result.shape}, but y has shape {y.shape}. "
            "Do x and y have the same rows?"
        )
    fix = "Write the model for one row, since mle and m_estimate take a block of rows at a time."
    require_room(y.size * layout.size // shards(y), "The Jacobian", fix)
    weights = read_weights(reader, weights, sigma, y.shape, response.names)
    return LeastSquares(staged, x, y, weights, _SQUARES[sigma is not None]), reader


_SQUARES = Noise("squares", False), Noise("squares", True)


def _completed(start: Any, linear: Any) -> Any:
    """The start, with any linear parameter that it leaves out."""
    names = [linear] if isinstance(linear, str) else list(() if linear is None else linear)
    if start is None and not names:
        raise ValueError("Give a start, or use a self-starting model from ss.curves.")
    if not names or not (start is None or isinstance(start, Mapping)):
        return start
    start = dict(start or {})
    plain = [name for name in names if isinstance(name, str) and not {"[", "."} & set(name)]
    return start | {name: 0.0 for name in plain if start.get(name) is None}


def _with_terms(problem: LeastSquares, layout: Layout, loss: str, scale: Any, ridge: Any) -> Any:
    dtype, known = problem.y.dtype, problem.noise.known
    if loss == "squares" and scale is not None:
        raise ValueError("scale belongs to a robust loss. Known errors are sigma=.")
    if loss != "squares" and (known or scale is not None):
        scale = positive(1 if scale is None else scale, "scale", dtype).reshape(())
    if ridge is not None:
        ridge = layout.spread(ridge, 0, "ridge", dtype)
        require(ridge, "ridge", lambda x: np.isfinite(x) & (x >= 0), "finite and not negative")
    return problem._replace(noise=Noise(loss, known), scale=scale, ridge=ridge)
