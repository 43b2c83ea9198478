"""Wald, score, likelihood-ratio and F tests. Each is as robust as the fit's covariance."""

import jax.numpy as jnp
from jax import Array, lax

from sokolstat.core.distributions import f_tail, weighted_chi2_tail
from sokolstat.core.linalg import inverse_root, jacobian
from sokolstat.core.staging import Staged
from sokolstat.core.status import Status, first_failure
from sokolstat.estimation.covariance import Recipe, covariance
from sokolstat.estimation.fitting import Outcome, Task, attach, solve
from sokolstat.estimation.problem import Problem
from sokolstat.estimation.profile import full_box, pinned
from sokolstat.estimation.rowwise import awake

METHODS = ("wald", "score", "lr", "f")
type Verdict = tuple[tuple[Array, Array], Array]  # the statistic with its p-value, and a status


def _chi2(gap: Array, slopes: Array, inner: Array) -> tuple[Array, Array]:
    """The squared length of `gap` in its own standard errors, and whether those are defined."""
    variance = slopes @ inner @ slopes.T
    root = inverse_root(variance)
    regular = (root**2 * jnp.diag(variance)[:, None]).sum() < jnp.finfo(gap.dtype).eps ** -0.9
    return ((root.T @ gap) ** 2).sum(), first_failure((regular, Status.NOT_IDENTIFIED))


def is_pivotal(task: Task, recipe: Recipe) -> bool:
    """Whether the covariance is in proportion to the objective's inverse curvature."""
    return recipe.form.kind == "classical" and getattr(task.problem, "ridge", None) is None


def wald(outcome: Outcome, constraints: Staged | tuple[Array, Array], method: str) -> Verdict:
    basis, found = outcome.frame.basis, outcome.covariance
    if isinstance(constraints, Staged):
        gap, slopes = jacobian(constraints, outcome.theta, basis)
        slopes = slopes.T
    else:
        gap, slopes = outcome.theta[constraints[0]] - constraints[1], basis[constraints[0]]
    statistic, status = _chi2(gap, slopes, found.inner)
    mean = statistic / len(gap)
    return (mean if method == "f" else statistic, f_tail(mean, len(gap), found.df)), status


def _restricted(task: Task, outcome: Outcome, null: tuple[Array, Array], problem: Problem) -> tuple:
    box = pinned(full_box(task), *null)
    # The others start where the normal approximation puts them.
    index, (theta, cov, values) = null[0], lax.stop_gradient((outcome.theta, outcome.cov, null[1]))
    guess = theta + cov[:, index] @ jnp.linalg.solve(cov[index][:, index], values - theta[index])
    guess, theta = (x.at[index].set(values) for x in (guess, theta))
    args = lax.stop_gradient((problem, box, task.limits))
    sizes = [jnp.sum(args[0].terms(x) ** 2) for x in (guess, theta)]
    found = solve(args[0], jnp.where(sizes[0] < sizes[1], guess, theta), *args[1:])
    return attach(problem, box, found)[0], found.status


def score(task: Task, outcome: Outcome, recipe: Recipe, null: tuple[Array, Array]) -> Verdict:
    theta, status = _restricted(task, outcome, null, task.problem)
    frame, slopes = outcome.frame, outcome.frame.basis[null[0]]
    found = covariance(task.problem, theta, frame, recipe)
    gradient = awake(task.problem.settled(theta), theta).gradient(theta)
    step = slopes @ found.naive @ frame.left.T @ gradient
    statistic, regular = _chi2(step, slopes, found.inner)
    p_value = f_tail(statistic / len(step), len(step), jnp.full_like(statistic, jnp.inf))
    return (statistic, p_value), first_failure(status, regular)


def ratio(
    task: Task, outcome: Outcome, recipe: Recipe, null: tuple[Array, Array], method: str
) -> Verdict:
    problem, found, count = task.problem.settled(outcome.theta), outcome.covariance, len(null[0])
    theta, status = _restricted(task, outcome, null, problem)
    statistic = 2 * (awake(problem, theta).value(theta) - outcome.totals.value) / found.dispersion
    status = first_failure(status, (statistic > -1e-4, Status.LOWER_MINIMUM))
    if is_pivotal(task, recipe):
        p_value = f_tail(statistic / count, count, found.df)
        return (statistic / count if method == "f" else statistic, p_value), status
    slopes = outcome.frame.basis[null[0]]
    slopes = inverse_root(found.dispersion * slopes @ found.naive @ slopes.T).T @ slopes
    weights = jnp.linalg.eigvalsh(slopes @ found.inner @ slopes.T)
    return (statistic, weighted_chi2_tail(statistic, weights)), status
