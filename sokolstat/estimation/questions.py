"""The compiled work behind a fit's methods. Each returns its answer and a status."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from sokolstat.core.distributions import cutoff
from sokolstat.core.linalg import jacobian, masked_inverse, root_of
from sokolstat.core.parameters import Layout
from sokolstat.core.staging import Staged
from sokolstat.core.status import FitError, Status, first_failure, guarded, peek
from sokolstat.estimation import hypothesis, profile
from sokolstat.estimation.covariance import Form, Recipe, covariance, left_out
from sokolstat.estimation.fitting import Outcome, Task, standard_errors


class Fitted(NamedTuple):
    task: Task
    outcome: Outcome
    recipe: Recipe

    def padded(self) -> Fitted:
        task = self.task.padded()
        return Fitted(task, self.outcome, self.recipe.padded(task.problem.rows))

    def bare(self) -> Fitted:
        """For a question that needs no data, and so should compile once for all."""
        return Fitted(self.task._replace(problem=None), self.outcome, Recipe(self.recipe.form))


class _Answer(NamedTuple):
    value: Any
    status: Array


@dataclass(frozen=True)
class _Question:
    function: Callable
    settings: tuple

    @partial(jax.jit, static_argnums=0)
    def __call__(self, inputs: tuple) -> _Answer:
        value, status = self.function(*inputs, *self.settings)
        return _Answer(value, first_failure(inputs[0].outcome.status, status))


def ask(
    function: Callable, fitted: Fitted, *args: Any, settings: tuple = (), why: Any = None
) -> Any:
    """`function(fitted, *args, *settings)`, which fails as a fit does."""
    answer = guarded(_Question(function, settings), (fitted, *args))
    if status := peek(answer.status):
        raise FitError(status, answer.value, (why or {}).get(status))
    return answer.value


def recovariance(fitted: Fitted, layout: Layout, same_bread: bool) -> tuple:
    task, outcome, recipe = fitted
    naive = outcome.covariance.naive if same_bread else None
    found = covariance(task.problem, outcome.theta, outcome.frame, recipe, naive)
    cov = found.matrix(outcome.frame.basis)
    se = standard_errors(cov, outcome.frame.basis.any(axis=0), task.box)
    status = first_failure((jnp.isfinite(cov) & (jnp.diag(cov) >= 0), Status.NOT_IDENTIFIED))
    changed = outcome._replace(se=layout.unflatten(se), cov=cov, covariance=found)
    return changed._replace(status=first_failure(outcome.status, status)), status


def wald_limits(fitted: Fitted, level: Array, layout: Layout) -> tuple:
    task, outcome, _ = fitted
    se = standard_errors(outcome.cov, outcome.frame.basis.any(axis=0), task.box)
    half = cutoff(level, outcome.covariance.df) * se
    return tuple(layout.unflatten(outcome.theta + sign * half) for sign in (-1, 1)), first_failure()


def profile_limits(fitted: Fitted, level: Array, layout: Layout) -> tuple:
    ends, status = profile.ends(*fitted, cutoff(level, fitted.outcome.covariance.df))
    return tuple(map(layout.unflatten, ends)), status


def delta(
    fitted: Fitted, function: Staged, data: tuple, level: Array, noise: Any, simultaneous: bool
) -> tuple:
    """A function's value, standard error and limits. `noise` is a new row's inverse weight."""
    outcome, found = fitted.outcome, fitted.outcome.covariance
    value, slopes = jacobian(
        lambda theta: function(theta, *data), outcome.theta, outcome.frame.basis
    )
    factor = cutoff(level, found.df, found.parameters if simultaneous else 1)

    if noise is not None:
        scale = fitted.task.problem.settled(outcome.theta).scale
        noise *= found.dispersion if scale is None else scale**2

    def error(slopes: Array) -> Array:
        variance = (slopes * jnp.tensordot(found.inner, slopes, 1)).sum(axis=0)
        return root_of(variance if noise is None else variance + noise)

    se = jax.tree.map(error, slopes)
    limits = (jax.tree.map(lambda x, s, k=k: x + k * factor * s, value, se) for k in (-1, 1))
    return (value, se, *limits, level), first_failure()


def evaluate(fitted: Fitted, function: Staged, data: Any) -> tuple:
    return function(fitted.outcome.theta, data), first_failure()


def fitted_values(fitted: Fitted) -> tuple:
    mean = fitted.task.problem.mean(fitted.outcome.theta)
    return (mean, fitted.task.problem.y - mean), first_failure()


def scale(fitted: Fitted) -> tuple:
    return fitted.task.problem.settled(fitted.outcome.theta).scale, first_failure()


def test(fitted: Fitted, null: Any, method: str) -> tuple:
    task, outcome, recipe = fitted
    if method == "wald" or (method == "f" and not hypothesis.is_pivotal(task, recipe)):
        return hypothesis.wald(outcome, null, method)
    if method == "score":
        return hypothesis.score(task, outcome, recipe, null)
    return hypothesis.ratio(task, outcome, recipe, null, method)


def takeuchi(fitted: Fitted) -> tuple:
    (task, outcome, _), problem = fitted, fitted.task.problem
    found = covariance(problem, outcome.theta, outcome.frame, Recipe(Form("HC0", "hessian")))
    penalty = jnp.vdot(masked_inverse(found.naive, outcome.frame.basis.any(axis=0)), found.inner)
    if problem.kind == "nls" and not task.problem.noise.known:
        # The variance is a parameter too, and its information is orthogonal to the others'.
        count, rss = outcome.totals.observations, outcome.totals.rss
        squares = (problem.terms(outcome.theta) ** 2 * count / rss - 1) * problem.multiplicity()
        rows = squares.reshape(problem.rows, -1).sum(axis=1)
        penalty = penalty * count / rss + rows @ rows / (2 * count)
    return 2 * (penalty - outcome.totals.loglik), first_failure()


def influence(fitted: Fitted) -> tuple:
    task, outcome, recipe = fitted
    found, frame = outcome.covariance, outcome.frame
    scores, leverage = left_out(task.problem.settled(outcome.theta), outcome.theta, frame, recipe)
    moves = -scores @ found.naive.T
    precision = masked_inverse(found.inner, frame.basis.any(axis=0))
    cooks = (moves @ precision * moves).sum(axis=1) / found.parameters
    return (leverage, cooks, moves @ frame.basis.T), first_failure()
