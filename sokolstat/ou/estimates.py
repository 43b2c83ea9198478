"""A chosen model's standard errors, mean and edge scores, in the user's units."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from sokolstat.core.expm import is_stable
from sokolstat.core.linalg import inverse
from sokolstat.core.loops import total
from sokolstat.core.status import Status, first_failure
from sokolstat.ou.curvature import grams, score_middle
from sokolstat.ou.loss import TransitionLoss, transition
from sokolstat.ou.outlook import Ending
from sokolstat.ou.penalised import Solutions
from sokolstat.ou.problem import Problem
from sokolstat.ou.transitions import Transitions
from sokolstat.risk.trace import positions
from sokolstat.sde.linear_effects import Uncertainty


class Errors(NamedTuple):
    se: Array
    places: Array  # the flat positions of the free entries, padded
    cov: Array  # of those; zero in the padding
    status: Array


@partial(jax.jit, static_argnums=4)
def standard_errors(
    problem: Problem, loss: TransitionLoss, theta: Array, noise: Array, capacity: int
) -> Errors:
    """The sandwich on the support of `theta`: zero off it, and NaN at the bound on the rates."""
    free = problem.penalty.restricted(theta != 0).free(theta)
    index, real = positions(free, capacity)
    gram, scores = grams(loss, theta, index, loss.weight, score_middle(loss, noise))
    bread = inverse(gram, real)
    bread *= lax.rsqrt(problem.rows * problem.available).ravel()[index, None]
    cov = bread @ scores @ bread.T
    se = real * jnp.sqrt(jnp.where(real, jnp.diag(cov), 1))
    se = jnp.zeros(theta.size, theta.dtype).at[index].add(se).reshape(theta.shape)
    status = first_failure(
        (free.sum() <= capacity, Status.TOO_MANY_EDGES), (jnp.isfinite(se), Status.NOT_IDENTIFIED)
    )
    return Errors(se, index, cov, status)


@partial(jax.jit, static_argnums=2)
def intercept(data: Transitions, theta: Array, fit_mean: bool) -> Array:
    """The constant term of the drift, in standardised units."""
    p = len(theta)
    if not fit_mean:
        return jnp.zeros_like(theta[:, 0])
    if data.cells is None:
        return theta[:, p]

    # Removing a shared course removed the constant too; recover it from the mean residual.
    before = jnp.hstack([data.values[:-1], data.forcing])
    with_forces = jnp.hstack([theta, jnp.eye(p, dtype=theta.dtype)])

    def term(item: tuple[Array, Array]) -> tuple[Array, Array]:
        step, weights = item
        both = transition(with_forces, step)
        mean, response = both[:, :-p], both[:, -p:]
        return weights.sum() * response, weights @ data.values[1:] - mean @ (weights @ before)

    return jnp.linalg.solve(*total(term, (data.nodes.steps, data.nodes.basis.T)))


def edge_scores(problem: Problem, path: Solutions, evidence: Array | None) -> Array:
    """Each entry's mean size along the path, on the scale of a z statistic, plus any `evidence`.

    The path shares credit between rival edges, and the evidence is net of the chosen network.
    """
    problem, thetas, gradient = lax.stop_gradient((problem, path.thetas, path.gradients[-1]))
    p = thetas.shape[1]
    size = jnp.abs(thetas).mean(axis=0)
    # The pull of the loss orders the entries that never enter, below all that do.
    pull = jnp.abs(gradient)
    pull = jnp.where(problem.penalty.penalised, pull / problem.penalty.weights, 0)
    smallest = jnp.where(size > 0, size, 1).min()
    scores = jnp.where(size > 0, size, smallest * pull / (2 * pull.max() + ~pull.any()))
    scores = 2 * jnp.sqrt(problem.rows) * scores + (0 if evidence is None else evidence)
    return jnp.where(jnp.eye(p, dtype=bool), 0, scores[:, :p])


class Estimates(NamedTuple):
    drift: Array
    se: Array
    mean: Array
    intercept: Array
    noise_cov: Array
    input_effects: Array
    input_se: Array
    at_bound: Array
    last: Array
    ending: Ending
    uncertainty: Uncertainty


@jax.jit
def last_row(data: Transitions, inputs: Array | None) -> tuple[Array, Array, Array]:
    """The last values, the covariance of those that are missing, and the last inputs."""
    covariance = jnp.zeros(2 * data.values.shape[1:], data.values.dtype)

    def last(array: Array) -> Array:
        # Unlike an index, a masked sum leaves sharded rows where they are.
        mask = (jnp.arange(len(array)) == data.size - 1).reshape(-1, *[1] * (array.ndim - 1))
        return jnp.where(mask, array, 0).sum(axis=0)

    if data.gaps is not None:
        columns = last(data.gaps.columns)
        covariance = covariance.at[columns[:, None], columns].set(
            last(data.gaps.within), mode="drop"
        )
    return last(data.values), covariance, covariance[0, :0] if inputs is None else last(inputs)


@partial(jax.jit, static_argnums=6)
def in_user_units(
    problem: Problem,
    theta: Array,
    errors: Errors,
    constant: Array,
    diffusion: Array,
    last: tuple[Array, Array, Array],
    fit_mean: bool,
) -> Estimates:
    units, (p, m), se = problem.units, theta.shape, errors.se
    drift, rate = units.drift(theta), units.scale / units.time
    at_bound = jnp.diag(theta) <= jnp.diag(problem.penalty.lower)

    # The forcing ends with the inputs' levels and then their changes.
    q = len(units.input_scale)
    levels = slice(m - 2 * q, m - q)
    absorbed = jnp.isinf(problem.penalty.weights[:, levels])
    effects, their_se = (x[:, levels] * rate[:, None] / units.input_scale for x in (theta, se))
    changes = theta[:, m - q :] * rate[:, None] / units.input_scale
    scales = jnp.outer(units.scale, units.scale)
    constant = constant - theta[:, levels] @ (units.input_centre / units.input_scale)

    stable = is_stable(theta[:, :p])
    offset = jnp.linalg.solve(jnp.where(stable, theta[:, :p], jnp.eye(p, dtype=se.dtype)), constant)
    return Estimates(
        drift=drift,
        se=jnp.where(jnp.diag(at_bound), jnp.nan, units.drift(se)),
        mean=jnp.where(stable | (not fit_mean), units.centre - units.scale * offset, jnp.nan),
        intercept=rate * constant - drift @ units.centre,
        noise_cov=diffusion * scales / units.time,
        input_effects=jnp.where(absorbed, jnp.nan, effects),
        input_se=jnp.where(absorbed, jnp.nan, their_se),
        at_bound=at_bound,
        last=units.centre + units.scale * last[0],
        ending=Ending(last[1] * scales, last[2], units.time, effects, changes),
        uncertainty=_uncertainty(problem, errors, diffusion * fit_mean, last[2]),
    )


def _uncertainty(problem: Problem, errors: Errors, diffusion: Array, inputs: Array) -> Uncertainty:
    """What each free entry moves in the process whose inputs stay at these levels."""
    units, (p, m), nodes = problem.units, problem.available.shape, problem.nodes
    rows, columns = jnp.divmod(errors.places, m)
    levels, rate = (inputs - units.input_centre) / units.input_scale, units.scale / units.time
    constant = jnp.ones(m - p - 2 * len(levels), levels.dtype)
    at_origin = jnp.concatenate([-units.centre / units.scale, constant, levels, 0 * levels])
    slopes = jnp.pad(1 / units.scale, (0, m - p))
    moves = (rate[rows] * x[columns] for x in (slopes, at_origin))
    terms = rows, jnp.minimum(columns, p - 1), *moves
    if len(constant):
        return Uncertainty._make([*terms, errors.cov])
    # After a shared course, the constant is the mean of the noise over all the time observed.
    time = problem.rows * (nodes.share @ nodes.step) / nodes.share.sum()
    means = jnp.arange(p), jnp.arange(p), 0 * rate, rate
    joined = (jnp.concatenate(pair) for pair in zip(terms, means, strict=True))
    return Uncertainty._make([*joined, jax.scipy.linalg.block_diag(errors.cov, diffusion / time)])
