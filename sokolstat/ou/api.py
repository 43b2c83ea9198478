"""The two entry points."""

import dataclasses
from collections.abc import Hashable, Sequence
from typing import Any, get_args

import jax
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from sokolstat.core import frames
from sokolstat.core.options import (
    count,
    levels_of,
    positive,
    require_choice,
    require_key,
    require_room,
)
from sokolstat.core.precision import as_float, require, working_dtype
from sokolstat.core.status import Status, growing, guarded, settle
from sokolstat.ou.pipeline import Collinear, NetworkPlan, PathPlan
from sokolstat.ou.problem import Inputs, default_tolerance, dependence_threshold
from sokolstat.ou.reading import Reading
from sokolstat.ou.results import Network, Path
from sokolstat.ou.select import Rule
from sokolstat.ou.series import About

DEFAULT_NODES = 24
MOST_NODES = 256


def path(
    series: Any,
    dt: ArrayLike | None = None,
    *,
    times: Any = None,
    groups: Any = None,
    condition: Any = None,
    inputs: Any = None,
    names: Sequence[Hashable] | None = None,
    time_unit: str | None = None,
    shared_course: bool = True,
    penalties: Any = None,
    penalty_weights: Any = None,
    standardize: bool = True,
    fit_mean: bool = True,
    risk: bool = True,
    tolerance: float | None = None,
    nodes: int = DEFAULT_NODES,
    dtype: DTypeLike | None = None,
    throw: bool = True,
) -> Path:
    """The l1 path of the drift B of `dX = B (X - A) dt + sigma dW`.

    With `standardize=False` and `fit_mean=False`, each drift minimises, over n steps,

        sum_k |X_k - exp(dt B) X_(k-1)|^2 / (2 n) + penalty * sum_ij w_ij |B_ij|

    subject to `dt * B_ii >= -5`. `df` is Stein's divergence `tr(J^-1 G)` (Hansen and Sokol, 2014),
    and `risk` estimates the summed squared error of the one-step predictions. Both treat the
    earlier row of each step as fixed. The results are differentiable in `series`, `dt`, `inputs`,
    `penalties` and `penalty_weights`, except where an edge enters or leaves.

    Args:
        series: rows by variables, as an array, a frame or a dictionary. NaN marks a missing cell.
            One too long for memory is a function that returns an iterable of its chunks.
        dt: the time between rows. Leave it out to use `times` or the frame's dates.
        times: each row's time, or the name of that column.
        groups: labels of replicate series: one or several columns, or their names.
        condition: labels of the replicates that share a time course. One of several `groups`
            columns serves as such too, if the course plainly differs between its levels.
        inputs: known outside drivers, such as a treatment, trend or season; numbers or categories.
        names: the variables of an array.
        time_unit: the unit of the rates for dates, from "microsecond" to "year"; "day" by default.
        shared_course: remove the mean course of replicates that share their times.
        penalties: by default 30, from the empty network to below the noise. Their order is kept.
        penalty_weights: w, of shape (p, p); 0 frees an entry and infinity forbids it. By default 1
            off the diagonal.
        standardize: apply the objective to variables of unit variance. B is in the data's units.
        fit_mean: fit A and any shared course; otherwise both are zero.
        risk: compute `df` and `risk`.
        tolerance: on the optimality conditions, relative to the largest useful penalty.
        nodes: step lengths that stand in for irregular ones. A direct call adds more as needed.
        dtype: float64 unless float32 is asked for.
        throw: raise `FitError` on failure; otherwise return NaN and `ok == False`.

    >>> series = ss.datasets.macro()
    >>> path = ss.ou.path(series, time_unit="year", penalties=[1.0, 0.001])
    >>> print(path.drifts.shape, f"{path.df[0]:.1f}")
    (2, 4, 4) 8.0
    """
    dtype = working_dtype(dtype)
    roles = {"times": times, "groups": groups, "condition": condition, "inputs": inputs}
    reading = Reading(dt, names, time_unit, shared_course, bool(fit_mean), dtype, roles)
    rows, about = reading.of(series, "moments")
    plan = PathPlan(count(nodes, "nodes", 2), bool(fit_mean), bool(risk))
    arrays = _inputs(rows, about, dtype, penalty_weights, penalties, standardize, tolerance)
    return settle(dataclasses.replace(_run(plan, arrays, about), about=about), throw=throw)


def fit(
    series: Any,
    dt: ArrayLike | None = None,
    *,
    times: Any = None,
    groups: Any = None,
    condition: Any = None,
    inputs: Any = None,
    names: Sequence[Hashable] | None = None,
    time_unit: str | None = None,
    shared_course: bool = True,
    select: Rule = "network",
    bootstrap: int = 0,
    key: Array | None = None,
    penalties: Any = None,
    penalty_weights: Any = None,
    standardize: bool = True,
    fit_mean: bool = True,
    tolerance: float | None = None,
    nodes: int = DEFAULT_NODES,
    capacity: int | None = None,
    dtype: DTypeLike | None = None,
    throw: bool = True,
) -> Network:
    """Learn which variable drives which, in the model `dX = B (X - A) dt + sigma dW`.

    The edges are causal if the drift is linear and every common driver is a variable, an input or
    a shared course. Estimates are differentiable as in `path`, with the chosen edges held fixed.

    Args:
        select: "network" finds the edges: it refits supports from the path by generalised least
            squares, then moves single edges while an extended BIC that allows for hubs falls.
            "sure" and "cv" return the penalised fit that predicts best, by Stein's estimate or
            over five blocks of time.
        bootstrap: how many block resamples to repeat the choice on, for `frequencies`.
        key: the random key that the bootstrap needs.
        capacity: room for entries in the search and the standard errors. A direct call adds more
            as needed; a traced one fails with `Status.TOO_MANY_EDGES`.

    The other arguments are those of `path`.

    >>> net = ss.ou.fit(ss.datasets.macro(), time_unit="year")
    >>> net.drift.shape, len(net.edges(all=True))
    ((4, 4), 12)
    """
    require_choice(select, "select", get_args(Rule))
    if count(bootstrap, "bootstrap", 0):
        require_key(key, "The bootstrap")
    dtype = working_dtype(dtype)
    roles = {"times": times, "groups": groups, "condition": condition, "inputs": inputs}
    reading = Reading(dt, names, time_unit, shared_course, bool(fit_mean), dtype, roles)
    rows, about = reading.of(series, "rows" if bootstrap or select == "cv" else "residuals")
    if capacity is None:
        per_row = 8 + 3 * len(about.inputs)
        capacity = max(256 if select == "network" else 1024, per_row * len(about.names))
    sizes = count(capacity, "capacity", 1), bootstrap
    plan = NetworkPlan(count(nodes, "nodes", 2), bool(fit_mean), True, select, *sizes)
    arrays = _inputs(rows, about, dtype, penalty_weights, penalties, standardize, tolerance)
    net = _run(plan, arrays._replace(key=key if bootstrap else None), about)
    net = dataclasses.replace(net, path=dataclasses.replace(net.path, about=about))
    return settle(net, throw=throw)


def _inputs(
    rows: Any,
    about: About,
    dtype: np.dtype,
    weights: Any,
    penalties: Any,
    standardize: bool,
    tolerance: Any,
) -> Inputs:
    p = len(about.names)
    weights = as_float(
        1 - np.eye(p) if weights is None else _aligned(weights, about), "penalty_weights", dtype
    )
    if weights.shape != (p, p):
        raise ValueError(f"penalty_weights must have shape {(p, p)}, got {weights.shape}.")
    require(weights, "penalty_weights", lambda w: w >= 0, "zero, positive or infinite")
    if penalties is not None:
        penalties = levels_of(penalties, "penalties", dtype)
        require_room(3 * len(penalties) * p**2, "The path", "Give fewer penalties.")
    tolerance = positive(
        default_tolerance(p) if tolerance is None else tolerance, "tolerance", dtype
    )
    return Inputs(rows, weights, penalties, np.asarray(standardize, bool), tolerance)  # pyright: ignore


def _aligned(weights: Any, about: About) -> Any:
    """A frame of weights whose labels are the variables, put in their order."""
    table = frames.columns(weights, "penalty_weights")
    if table is None:
        return weights
    matrix = frames.matrix(table, "penalty_weights")
    if matrix.shape[0] != matrix.shape[1]:
        return matrix
    labels = frames.row_labels(weights) or list(range(len(table)))
    labels = list(table) if labels == list(range(len(table))) else labels
    return matrix[
        np.ix_(*(frames.positions(x, about.names, "penalty_weights") for x in (labels, table)))
    ]


def _run(plan: PathPlan, inputs: Inputs, about: About) -> Any:
    def run(nodes: int) -> Any:
        return guarded(dataclasses.replace(plan, nodes=nodes), inputs)

    limit = min(about.distinct_steps or plan.nodes, max(plan.nodes, MOST_NODES))
    try:
        return growing(run, plan.nodes, limit, Status.TOO_FEW_NODES)
    except Collinear as error:
        raise ValueError(_dependence(jax.device_get(error.args[0]), about.names)) from None


def _dependence(moments: np.ndarray, names: tuple) -> str:
    """Name the variable that is best explained by those before it, and them."""
    p, threshold = len(names), dependence_threshold(moments)
    variances = np.diag(moments)[:p]
    if variances.min() <= threshold:
        return (
            f"Column {names[variances.argmin()]!r} is the same in all replicates, so nothing is "
            "left without their shared course. Remove it, or name it in times= or condition=."
        )
    likeness = np.tril(np.abs(moments[:p, :p]) / np.sqrt(np.outer(variances, variances)), -1)
    copy, original = np.unravel_index(likeness.argmax(), likeness.shape)
    if likeness[copy, original] > 1 - threshold:
        return f"Column {names[copy]!r} duplicates {names[original]!r}, up to scale. Remove one."
    forcing = np.linalg.pinv(moments[p:, p:], hermitian=True, rtol=1e-10)
    partial = moments[:p, :p] - moments[:p, p:] @ forcing @ moments[p:, :p]
    loadings = np.abs(np.linalg.eigh(partial)[1][:, 0])
    involved = [names[j] for j in np.flatnonzero(loadings > 1e-3 * loadings.max())]
    given = "the inputs and a constant" if len(moments) > p + 1 else "a constant"
    return f"Columns {involved} are linearly dependent, given {given}. Remove one of them."
