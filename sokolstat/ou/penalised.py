"""The l1 path of a prepared problem, with its degrees of freedom and risk."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from sokolstat.core.loops import scan
from sokolstat.core.status import Status, first_failure
from sokolstat.ou.curvature import curvature
from sokolstat.ou.problem import Problem, resolved
from sokolstat.risk.trace import traces
from sokolstat.solvers import l1

GRID_SIZE = 30


class Solutions(NamedTuple):
    """The path, from the largest penalty down."""

    penalties: Array
    thetas: Array
    gradients: Array  # of the loss; not differentiable
    tolerance: Array
    status: Array


class Risks(NamedTuple):
    df: Array
    df_se: Array
    risk: Array


@jax.jit
def _empty_problem(problem: Problem) -> tuple:
    start = problem.autoregression()[0]
    return problem.loss, problem.penalty.restricted(False), start, problem.step_tolerance()


def _smallest_penalty(problem: Problem, diagonal: Array, weights: Array) -> Array:
    """A penalty somewhat below the noise in the gradient, where the risk has turned upward."""
    p, penalised = len(diagonal), problem.penalty.penalised
    noise = problem.autoregression()[2] * jnp.sqrt(jnp.diag(problem.loss.weight[0]))
    spread = jnp.sqrt(diagonal * jnp.clip(problem.distinct, 1e-4, 1) / problem.rows)
    levels = jnp.log(jnp.where(penalised, noise[:, None] * spread / weights, 1))
    # Among many variables the best penalty is larger, and lower ones cost far more.
    depth = 0.15 + 0.5 * np.sqrt(2 * np.log(max(p / 10, 1))).item()
    return depth * jnp.exp(levels.sum() / jnp.maximum(penalised.sum(), 1))


@jax.jit
def _grid(problem: Problem, empty: Array, penalties: Array | None) -> tuple[Array, Array, Array]:
    """The penalties in decreasing order, the solver's tolerance, and a budget of edges."""
    penalised = problem.penalty.penalised
    weights = jnp.where(penalised, problem.penalty.weights, 1)
    pull = jnp.where(penalised, jnp.abs(problem.loss.value_and_grad(empty)[1]), 0)
    diagonal = problem.loss.metric(empty).diagonal
    largest = (pull / weights).max()

    # Meet the tolerance both in standardised units and relative to the largest penalty.
    reach = jnp.where(penalised, largest * weights / diagonal, jnp.inf)
    tolerance = lax.stop_gradient(
        problem.step_tolerance(jnp.minimum(reach, (pull / diagonal).max()))
    )
    if penalties is not None:
        return jnp.sort(penalties, descending=True), tolerance, jnp.full_like(largest, jnp.inf)
    smallest = _smallest_penalty(problem, diagonal, weights)
    ratio = jnp.minimum(smallest / jnp.where(largest > 0, largest, 1), 0.5)
    # The margin makes the first network exactly empty.
    margin = 1 + jnp.finfo(pull.dtype).eps ** 0.4
    grid = margin * largest * ratio ** jnp.linspace(0, 1, GRID_SIZE, dtype=pull.dtype)
    # Denser fits than this only overfit, and the loss is far from convex among them.
    return grid, tolerance, len(empty) * jnp.maximum(0.75 * jnp.sqrt(problem.rows), 13)


@jax.jit
def _path_status(problem: Problem, solutions: l1.Solution) -> Array:
    return first_failure(
        problem.status,
        (resolved(problem, solutions.x[-1]), Status.TOO_FEW_NODES),
        (solutions.converged, Status.NOT_CONVERGED),
    )


def solve_path(problem: Problem, penalties: Array | None) -> Solutions:
    empty = l1.solve(*_empty_problem(problem))
    levels, tolerance, budget = _grid(problem, empty.x, penalties)
    loss, penalty = problem[:2]
    levels, solutions = l1.solve_path(loss, penalty, levels, empty, tolerance, budget)
    status = _path_status(problem, solutions)
    return Solutions(levels, solutions.x, solutions.gradient, tolerance, status)


@jax.jit
@jax.checkpoint
def _risk_step(args: tuple[Problem, Array], _: None, point: tuple[Array, Array]) -> tuple:
    (problem, noise), (level, theta) = args, point
    loss = problem.loss
    found = traces(curvature(loss, theta, noise), problem.penalty.times(level).free(theta))
    expected = jnp.vdot(loss.nodes.share[:, None, None] * loss.weight, noise)
    excess = problem.rows * (2 * loss.value_and_grad(theta)[0] - expected)
    return None, Risks(found.df, found.df_se, excess + 2 * found.covariance)


def path_risks(problem: Problem, path: Solutions, noise: Array) -> Risks:
    """Stein's estimate of the squared error of the one-step predictions, summed over the rows."""
    return scan(_risk_step, (problem, noise), None, (path.penalties, path.thetas), label="risk")
