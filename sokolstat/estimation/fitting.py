"""From a problem and a start to estimates with their covariance, differentiably."""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from sokolstat.core.linalg import root_of
from sokolstat.core.loops import in_chunks, is_traced, when
from sokolstat.core.parameters import Layout
from sokolstat.core.status import Status, first_failure, peek
from sokolstat.estimation.covariance import Covariance, covariance, default_recipe, plain
from sokolstat.estimation.least_squares import LeastSquares
from sokolstat.estimation.problem import Frame, Problem
from sokolstat.estimation.rowwise import awake
from sokolstat.solvers import implicit
from sokolstat.solvers.damped import Box, Limits, Minimum, inward


class Task(NamedTuple):
    """Every array that the caller gave."""

    problem: Any
    start: Array
    box: Box | None
    settings: Array  # the tolerance and the most steps
    starters: tuple = ()  # each maps a task to a better start and a status

    @property
    def limits(self) -> Limits:
        return Limits(self.settings[0], self.settings[1])

    def padded(self) -> Task:
        if any(getattr(starter, "counts_rows", False) for starter in self.starters):
            return self
        return Task(self.problem.padded(), *self[1:])


class Totals(NamedTuple):
    value: Array
    rss: Array
    loglik: Array
    observations: Array
    steps: Array


class Outcome(NamedTuple):
    params: Any
    se: Any
    cov: Array
    status: Array
    theta: Array
    totals: Totals
    frame: Frame
    covariance: Covariance
    history: Array | None


def solve(
    problem: Problem, start: Array, box: Box | None, limits: Limits, record: int = 0
) -> Minimum:
    """A quick run, and a careful one from the same start if that fails."""
    quick = problem.minimise(start, box, limits, careful=False, record=record)
    again = partial(problem.minimise, box=box, limits=limits, careful=True, record=record)
    return when((quick.status != 0) & problem.valid(), again, inward(box, start), quick)


def _equations(move: Array, args: tuple[Problem, Array, Frame]) -> Array:
    problem, anchor, frame = args
    theta = anchor + frame.basis @ move
    dormant = problem.dormant(theta) if isinstance(problem, LeastSquares) else 0
    return frame.left.T @ (awake(problem.settled(theta), theta).gradient(theta) + dormant)


def anchored(x: Array, box: Box | None, free: Array) -> Array:
    """`x`, with the entries that are held following their bounds."""
    if box is None:
        return x
    return jnp.where(
        free, x, jnp.where(x == box.lower, box.lower, jnp.where(x == box.upper, box.upper, x))
    )


def attach(problem: Problem, box: Box | None, minimum: Minimum) -> tuple[Array, Frame]:
    """The solution, with its derivatives in the problem and the bounds, and its frame."""
    frame = lax.stop_gradient(problem).frame(minimum)
    free = frame.basis.any(axis=0)
    anchor = anchored(minimum.x, box, free)
    move = implicit.stationary(
        _equations, jnp.zeros_like(anchor), free, None, (problem, anchor, frame)
    )
    return implicit.shortcut(_moved, minimum.x, anchor, frame.basis, move), frame


def _moved(anchor: Array, basis: Array, move: Array) -> Array:
    return anchor + basis @ move


def standard_errors(cov: Array, free: Array, box: Box | None) -> Array:
    """Zero for a fixed parameter, and NaN for one at a bound."""
    se = root_of(jnp.diag(cov))
    return se if box is None else jnp.where(free | (box.lower == box.upper), se, jnp.nan)


def _measures(problem: Problem, theta: Array, frame: Frame) -> tuple[Array, Array, Covariance]:
    value = awake(problem.settled(theta), theta).value(theta)
    rss = (problem.terms(theta) ** 2).sum() if isinstance(problem, LeastSquares) else 2 * value
    return value, rss, covariance(problem, theta, frame, default_recipe(problem))


def _loglik(problem: Problem, value: Array, rss: Array, count: Array) -> Array:
    if not isinstance(problem, LeastSquares):
        return -value
    weights = 1.0 if problem.weights is None else jnp.where(problem.weights > 0, problem.weights, 1)
    deviance = rss if problem.noise.known else count * (jnp.log(rss / count) + 1)
    jacobian = (problem.multiplicity() * jnp.log(weights)).sum()
    return (jacobian - deviance - count * math.log(2 * math.pi)) / 2


def _finish(layout: Layout, task: Task, minimum: Minimum, started: Array) -> Outcome:
    problem, box = task.problem, task.box
    theta, frame = attach(problem, box, minimum)
    if problem.kind == "mle" or (problem.kind == "nls" and problem.is_plain):
        # The solver's last expansion already holds all this.
        value = jnp.maximum(minimum.value, 0) if problem.kind == "nls" else minimum.value
        known = value, 2 * value, plain(lax.stop_gradient(problem), value, frame)
        value, rss, found = implicit.shortcut(_measures, known, problem, theta, frame)
    else:
        value, rss, found = _measures(problem, theta, frame)
    cov, count = found.matrix(frame.basis), problem.observed().sum(dtype=theta.dtype)
    se = standard_errors(cov, frame.basis.any(axis=0), box)

    valid = problem.valid() & jnp.isfinite(task.start).all() & (task.settings > 0).all()
    unknowns = len(theta) if box is None else (box.lower < box.upper).sum()
    status = first_failure(
        (valid & (box is None or (box.lower <= box.upper).all()), Status.BAD_INPUT),
        (count >= rows_needed(problem, unknowns), Status.TOO_FEW_ROWS),
        started,
        minimum.status,
        (jnp.isfinite(cov), Status.NOT_IDENTIFIED),
    )
    steps = minimum.steps.astype(theta.dtype)
    totals = Totals(value, rss, _loglik(problem, value, rss, count), count, steps)
    params, se = layout.unflatten(theta), layout.unflatten(se)
    return Outcome(params, se, cov, status, theta, totals, frame, found, minimum.history)


def rows_needed(problem: Problem, unknowns: Any) -> Any:
    if isinstance(problem, LeastSquares):
        return 1 if problem.ridge is not None else unknowns + (not problem.noise.known)
    return 1 if problem.kind == "mle" else 2


@jax.jit
def _begin(task: Task) -> tuple[Array, Array]:
    task, status = lax.stop_gradient(task), first_failure()
    for starter in task.starters:
        start, failure = starter(task)
        task = task._replace(start=jnp.where(jnp.isfinite(start).all(), start, task.start))
        status = first_failure(status, failure)
    return task.start, status


@dataclass(frozen=True)
class Plan:
    layout: Layout
    record: int

    def __call__(self, task: Task) -> Outcome:
        begun = _begin(task) if task.starters else None
        task = task._replace(starters=()) if task.starters else task
        if not is_traced(task):
            # A direct call compiles the careful run only once a fit needs it.
            for careful in (False, True):
                outcome = _run(self, careful, task, begun)
                if (status := peek(outcome.status)) is None:
                    break
                if careful or status not in _WORTH_CARE:
                    return outcome
        return _run(self, None, task, begun)


_WORTH_CARE = Status.NOT_CONVERGED, Status.NOT_IDENTIFIED, Status.NO_ROOT, Status.BAD_START


@partial(jax.jit, static_argnums=(0, 1))
def _run(plan: Plan, careful: bool | None, task: Task, begun: tuple | None) -> Outcome:
    start, started = begun or (task.start, first_failure())
    args = lax.stop_gradient((task.problem, start, task.box, task.limits))
    if careful is None:
        width = task.problem.rows * len(start)
        minimum = in_chunks(partial(solve, record=plan.record), width)(*args)
    else:
        problem, start, box, limits = args
        start = inward(box, start) if careful else start
        minimum = problem.minimise(start, box, limits, careful=careful, record=plan.record)
    return _finish(plan.layout, task, minimum, started)
