"""Maximum likelihood, M-estimation and estimating equations."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from sokolstat.core import frames
from sokolstat.core.devices import shards
from sokolstat.core.options import count, require_key
from sokolstat.core.parameters import flatten
from sokolstat.core.precision import working_dtype
from sokolstat.estimation import calling
from sokolstat.estimation import data as reading
from sokolstat.estimation.estimate import Estimate
from sokolstat.estimation.fitting import Task
from sokolstat.estimation.response import read_weights
from sokolstat.estimation.rowwise import Kind, Rowwise
from sokolstat.estimation.starts import PILOT_ROWS, Descent, Pilot


def mle(
    logpdf: Callable,
    data: Any,
    start: Any,
    *,
    weights: Any = None,
    bounds: tuple[Any, Any] | None = None,
    fixed: Any = None,
    starts: int = 1,
    optimizer: Any = None,
    optimizer_steps: int = 1000,
    batch_size: int | None = None,
    key: Array | None = None,
    missing: str = "raise",
    history: bool = False,
    tolerance: Any = calling.TOLERANCE,
    max_steps: int = calling.MOST_STEPS,
    dtype: DTypeLike | None = None,
    throw: bool = True,
) -> Estimate:
    """Maximise `sum(weights * logpdf(params, row))` over independent rows, by Newton's method.

    The covariance is the inverse observed information; `robust` gives sandwiches. The fit is
    differentiable in the data, the weights, the bounds and whatever `logpdf` closes over.

    Args:
        logpdf: `logpdf(params, row)`, one number for one row.
        data: an array, a frame or any pytree of arrays, rows first.
        start: the parameters, as any pytree.
        weights: they count as repeated rows, except in a sandwich, where they are sampling weights.
        optimizer: any optax optimiser, run on the mean loss before Newton's method finishes.
        optimizer_steps: how many steps it takes.
        batch_size: the rows that it draws for each step, which needs a `key`; by default all.

    The other arguments are those of `nls`.

    >>> from jax.scipy.stats import poisson
    >>> fit = ss.mle(lambda rate, k: poisson.logpmf(k, rate), [3, 5, 4, 4], 1.0)
    >>> print(f"{fit.params:.2f} +- {fit.se:.2f}")
    4.00 +- 1.00
    """
    return _fit(
        "mle",
        logpdf,
        data,
        start,
        weights=weights,
        bounds=bounds,
        fixed=fixed,
        missing=missing,
        history=history,
        tolerance=tolerance,
        max_steps=max_steps,
        dtype=dtype,
        throw=throw,
        starts=starts,
        key=key,
        optimizer=optimizer,
        optimizer_steps=optimizer_steps,
        batch_size=batch_size,
    )


def m_estimate(
    loss: Callable,
    data: Any,
    start: Any,
    *,
    weights: Any = None,
    bounds: tuple[Any, Any] | None = None,
    fixed: Any = None,
    starts: int = 1,
    optimizer: Any = None,
    optimizer_steps: int = 1000,
    batch_size: int | None = None,
    key: Array | None = None,
    missing: str = "raise",
    history: bool = False,
    tolerance: Any = calling.TOLERANCE,
    max_steps: int = calling.MOST_STEPS,
    dtype: DTypeLike | None = None,
    throw: bool = True,
) -> Estimate:
    """Minimise `sum(weights * loss(params, row))`, with the sandwich covariance HC0.

    The loss needs a second derivative, so a quantile's must be smoothed. The other arguments are
    those of `mle`.

    >>> fit = ss.m_estimate(lambda mean, y: (y - mean) ** 2, [1, 2, 3, 6], 0.0)
    >>> print(f"{fit.params:.2f} +- {fit.se:.2f}")
    3.00 +- 0.94
    """
    return _fit(
        "m_estimate",
        loss,
        data,
        start,
        weights=weights,
        bounds=bounds,
        fixed=fixed,
        missing=missing,
        history=history,
        tolerance=tolerance,
        max_steps=max_steps,
        dtype=dtype,
        throw=throw,
        starts=starts,
        key=key,
        optimizer=optimizer,
        optimizer_steps=optimizer_steps,
        batch_size=batch_size,
    )


def z_estimate(
    equations: Callable,
    data: Any,
    start: Any,
    *,
    weights: Any = None,
    bounds: tuple[Any, Any] | None = None,
    fixed: Any = None,
    missing: str = "raise",
    history: bool = False,
    tolerance: Any = calling.TOLERANCE,
    max_steps: int = calling.MOST_STEPS,
    dtype: DTypeLike | None = None,
    throw: bool = True,
) -> Estimate:
    """Solve `sum(weights * equations(params, row)) == 0`, with the sandwich covariance HC0.

    `equations` returns any pytree with one number for each parameter. Stack the equations of
    several stages, and the errors of the later ones allow for the earlier. A fixed parameter's
    equation is dropped. The other arguments are those of `mle`.

    >>> def moments(p, y):
    ...     return {"mean": y - p["mean"], "var": (y - p["mean"]) ** 2 - p["var"]}
    >>> print(f"{ss.z_estimate(moments, [1, 2, 3, 6], {'mean': 0, 'var': 1}).params['var']:.2f}")
    3.50
    """
    return _fit(
        "z_estimate",
        equations,
        data,
        start,
        weights=weights,
        bounds=bounds,
        fixed=fixed,
        missing=missing,
        history=history,
        tolerance=tolerance,
        max_steps=max_steps,
        dtype=dtype,
        throw=throw,
    )


@dataclass(frozen=True)
class _Term:
    """Arranges what the function returns as a row's loss, or as its equations."""

    kind: str
    parameters: int
    keys: tuple | None  # by which equations must be paired with parameters

    def __call__(self, value: Any) -> Array:
        parts = [jnp.ravel(leaf) for leaf in jax.tree.leaves(value)]
        size = sum(part.size for part in parts)
        if self.kind == "z_estimate":
            if size != self.parameters:
                raise ValueError(f"There are {size} equations for {self.parameters} parameters.")
            named = isinstance(value, dict) and set(value) == set(self.keys or ())
            if self.keys is not None and not named:
                raise ValueError(f"With fixed=, return the equations by name: {self.keys}.")
            return jnp.concatenate(parts)
        if size != 1:
            raise ValueError(
                f"The function must return one number for one row, but returns {size}. Put "
                "every array with rows into the data, as in (X, y), and read it from the second "
                "argument. Sum only over the parts of that one row."
            )
        return -parts[0][0] if self.kind == "mle" else parts[0][0]


def _fit(
    kind: str,
    function: Callable,
    data: Any,
    start: Any,
    *,
    weights: Any,
    bounds: tuple[Any, Any] | None,
    fixed: Any,
    missing: str,
    history: bool,
    tolerance: Any,
    max_steps: int,
    dtype: DTypeLike | None,
    throw: bool,
    starts: int = 1,
    key: Array | None = None,
    optimizer: Any = None,
    optimizer_steps: int = 1,
    batch_size: int | None = None,
) -> Estimate:
    dtype = working_dtype(dtype)
    theta, layout = flatten(start, "start", dtype)
    reader = reading.Reader(dtype)
    index, data = frames.row_keys(data), reader.read(data, "data")
    shapes = {name: leaf.shape for name, leaf in reading.named_leaves(data, True, "data").items()}
    if len(lengths := {shape[:1] for shape in shapes.values()}) != 1 or lengths & {(), (0,)}:
        raise ValueError(
            f"Every array in data must have the same rows, but the shapes are {shapes}."
        )
    term = _Term(kind, layout.size, None if fixed is None else layout.keys)
    staged = reading.stage_on(function, layout, term, theta, reading.one_row(data))
    if not any(jax.tree.leaves(staged.used[1])):
        raise ValueError("The function ignores its second argument. Write it for that one row.")
    [rows] = lengths
    if (weights := read_weights(reader, weights, None, rows)) is not None and not weights.ndim:
        weights = jnp.broadcast_to(weights, rows)
    problem, kept = calling.complete(Rowwise(staged, data, weights, Kind(kind)), missing)
    reading.require_indices(staged, Rowwise.terms, problem, theta)

    box, settings = (
        calling.box_of(layout, theta, bounds, fixed),
        calling.settings_of(tolerance, max_steps, dtype),
    )
    task = Task(problem, theta, box, settings, calling.search_of(starts, key))
    if batch_size is not None:
        if optimizer is None:
            raise ValueError("batch_size is for an optimizer, such as optimizer=optax.adam(0.01).")
        count(batch_size, "batch_size", 1)
        require_key(key, "batch_size=")
    if optimizer is not None:
        first = Descent.of(
            optimizer, task, key, count(optimizer_steps, "optimizer_steps", 1), batch_size
        )
        task = task._replace(starters=(first, *task.starters))
    elif not task.starters and problem.rows >= 16 * PILOT_ROWS and shards(problem) == 1:
        task = task._replace(starters=(Pilot(),))
    return calling.run(Estimate, task, layout, kept, max_steps * history, throw, index)
