"""The three rules that choose one model from the path, and the bootstrap of that choice."""

from collections.abc import Callable
from functools import partial
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.tree_util import Partial

from sokolstat.core.batching import run_keyed
from sokolstat.core.loops import scan
from sokolstat.core.resampling import block_counts
from sokolstat.core.status import Status, first_failure, growing
from sokolstat.ou.loss import TransitionLoss
from sokolstat.ou.noise import step_noise, weighted_loss
from sokolstat.ou.penalised import Risks, Solutions, path_risks, solve_path
from sokolstat.ou.problem import Problem, pilot, plain_loss
from sokolstat.ou.search import search
from sokolstat.ou.transitions import Transitions
from sokolstat.solvers import l1

Rule = Literal["network", "sure", "cv"]  # with `type`, signatures would hide the choices
FOLDS = 5
MOST_CAPACITY = 8192


class Sample(NamedTuple):
    """The rows behind a problem, for the rules that reweight them."""

    data: Transitions
    progress: Any  # None where only the moments are kept
    weights: Array | float = 1.0


class Choice(NamedTuple):
    theta: Array
    position: Array
    evidence: Array | None
    status: Array


def with_room[Result](run: Callable[[int], Result], capacity: int, problem: Problem) -> Result:
    """`run(capacity)`, with more room for entries if a direct call needs it."""
    limit = min(problem.available.size, max(capacity, MOST_CAPACITY))
    return growing(run, capacity, limit, Status.TOO_MANY_EDGES)


@jax.jit
def _fold_step(args: tuple[Sample, Problem, Array], _: None, fold: Array) -> tuple:
    sample, problem, penalties = args
    held = jnp.minimum(jnp.floor(FOLDS * sample.progress), FOLDS - 1) == fold
    held = sample.weights * held.astype(penalties.dtype)
    path = solve_path(problem.with_nodes(sample.data.moments(sample.weights - held)), penalties)
    test = problem.loss._replace(nodes=sample.data.moments(held))
    errors = lax.map(lambda theta: test.value_and_grad(theta)[0], path.thetas)
    rows = held @ sample.data.counted
    return None, jnp.where((rows > 0) & (rows < problem.rows), rows * errors, 0)


@jax.jit
def _least(errors: Array, thetas: Array) -> Choice:
    errors = jnp.atleast_2d(errors).sum(axis=0)
    position = jnp.argmin(errors)
    status = first_failure((jnp.isfinite(errors[position]), Status.NOT_IDENTIFIED))
    return Choice(thetas[position], position, None, status)


def choose(
    rule: Rule,
    capacity: int,
    sample: Sample,
    problem: Problem,
    path: Solutions,
    noise: Array,
    risks: Risks | None,
) -> Choice:
    if rule == "network":
        return Choice(*with_room(partial(search, problem, path.thetas, noise), capacity, problem))
    if rule == "sure":
        return _least((risks or path_risks(problem, path, noise)).risk, path.thetas)
    args = lax.stop_gradient((sample, problem, path.penalties))
    return _least(scan(_fold_step, args, None, np.arange(FOLDS), label="folds"), path.thetas)


@jax.jit
def _refit_problem(problem: Problem, theta: Array) -> tuple:
    return plain_loss(problem.nodes), problem.penalty.restricted(theta != 0)


def refit(problem: Problem, theta: Array, tolerance: Array) -> tuple[TransitionLoss, l1.Solution]:
    """Two-step generalised least squares, which depends on the search only through its support."""
    loss, penalty = _refit_problem(problem, theta)
    noise = step_noise(problem.nodes, l1.solve(loss, penalty, theta, tolerance).x, problem.rows)
    loss = weighted_loss(problem.nodes, noise, problem.rows)
    return loss, l1.solve(loss, penalty, theta, tolerance)


class Resampler(NamedTuple):
    """One bootstrap replicate. Equal settings compare equal, so it compiles once."""

    rule: Rule
    capacity: int

    def __call__(self, sample: Sample, problem: Problem, penalties: Array, key: Array) -> tuple:
        steps = sample.data.size - 1
        counts = block_counts(
            key, len(sample.progress), steps, jnp.rint(jnp.cbrt(steps)).astype(int)
        )
        sample = sample._replace(weights=counts.astype(penalties.dtype))
        problem = problem.with_nodes(sample.data.moments(sample.weights))
        path = solve_path(problem, penalties)
        noise = step_noise(problem.nodes, pilot(problem), problem.rows)
        choice = choose(self.rule, self.capacity, sample, problem, path, noise, None)
        return choice.theta != 0, first_failure(choice.status, path.status)


class Frequencies(NamedTuple):
    frequencies: Array
    replicates: Array  # that succeeded
    status: Array


@jax.jit
def _tally(problem: Problem, present: Array, statuses: Array) -> Frequencies:
    ok, p = statuses == 0, present.shape[1]
    total = jnp.tensordot(ok.astype(problem.rows.dtype), present[..., :p], 1)
    status = first_failure(
        (statuses != Status.TOO_MANY_EDGES, Status.TOO_MANY_EDGES),
        (2 * ok.sum() > len(ok), Status.NOT_CONVERGED),
    )
    return Frequencies(total / ok.sum(), ok.sum(), status)


def bootstrap(
    rule: Rule, capacity: int, args: tuple[Sample, Problem, Array], key: Array, replicates: int
) -> Frequencies:
    """How often each edge is chosen when the path and the choice are repeated on resamples."""
    problem = (args := lax.stop_gradient(args))[1]

    def run(capacity: int) -> Frequencies:
        refit = Partial(Resampler(rule, capacity), *args)
        return _tally(problem, *run_keyed(refit, key, replicates, label="bootstrap", width=1))

    return with_room(run, capacity, problem)
