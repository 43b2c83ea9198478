"""From rows to an l1 problem in standardised units, whose size does not depend on the rows."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from sokolstat.core.linalg import correlation
from sokolstat.core.loops import iterate
from sokolstat.core.status import Status, first_failure
from sokolstat.ou.loss import Nodes, TransitionLoss, transition
from sokolstat.ou.missing import complete
from sokolstat.ou.noise import precision, step_noise
from sokolstat.ou.series import Rows
from sokolstat.ou.transitions import Transitions, Units, standardise
from sokolstat.solvers import l1
from sokolstat.solvers.quadratic import Penalty

# A variable that forgets faster than this per short step looks like white noise, and the loss
# has no minimum in its rate.
FASTEST_RATE = 5.0
MOST_EM_STEPS = 1000
MOST_DEPENDENT = 10  # this many linearly dependent columns, or fewer, are refused


class Inputs(NamedTuple):
    """Every array that the caller gave."""

    rows: Any  # `Rows`, or their reduction
    weights: Array
    penalties: Array | None
    standardize: Array
    tolerance: Array
    key: Array | None = None


class Summary(NamedTuple):
    """What is kept of the rows."""

    moments: Nodes
    rows: Array
    units: Units
    available: Array
    roughness: Array
    valid: Array


class Problem(NamedTuple):
    loss: TransitionLoss
    penalty: Penalty  # at a penalty of one in the user's units
    rows: Array
    available: Array  # (p, m): the fraction of the rows that inform each entry
    distinct: Array  # (m,): the variance of each regressor that the others do not explain
    tolerance: Array  # relative
    units: Units
    roughness: Array
    status: Array

    @property
    def nodes(self) -> Nodes:
        return self.loss.nodes

    def with_nodes(self, nodes: Nodes) -> Problem:
        return self._replace(loss=self.loss._replace(nodes=nodes))

    def step_tolerance(self, reach: Array | float = 0.0) -> Array:
        """The solver's tolerance where entries are of size `reach`; by default, of noise."""
        eps = jnp.finfo(self.rows.dtype).eps
        # Collinear regressors turn a small violation into a large error.
        sharpness = jnp.clip(4 * self.distinct, 1e-3, 1)
        tolerance = self.tolerance * sharpness * jnp.clip(reach, 0.1 * lax.rsqrt(self.rows), 1)
        floor = max(eps**0.8, 100 * eps)
        return jnp.broadcast_to(jnp.maximum(tolerance, floor), self.available.shape)

    def autoregression(self) -> tuple[Array, Array, Array]:
        """Each variable alone: a drift to start from, its autocorrelation, and its noise."""
        p, m = self.available.shape
        zz, yz, yy = (jnp.diagonal(moment.sum(axis=0))[:p] for moment in self.nodes[2:])
        memory = jnp.maximum(yz / zz, np.exp(-FASTEST_RATE).item())
        rates = jnp.log(memory) * self.nodes.share.sum() / (self.nodes.share @ self.nodes.step)
        noise = jnp.sqrt(jnp.maximum(yy - yz**2 / zz, jnp.finfo(yy.dtype).eps))
        return rates[:, None] * jnp.eye(p, m, dtype=rates.dtype), memory, noise


def default_tolerance(variables: int) -> float:
    return 1e-10 if variables < 10 else 3e-7  # more digits cost a small system next to nothing


def dependence_threshold(moments: Array | np.ndarray) -> float:
    """The unexplained variance below which a standardised column adds nothing to the others."""
    return max(1000 * float(jnp.finfo(moments.dtype).eps) * len(moments) ** 0.5, 1e-10)


def _independent(moments: Array, p: int, rows: Array) -> tuple[Array, Array]:
    """Which forcing terms add to those before them, and whether the variables can be told apart."""
    m, threshold = len(moments), dependence_threshold(moments)
    padded = moments + threshold / 100 * jnp.eye(m, dtype=moments.dtype)
    forcing = jnp.diag(jnp.linalg.cholesky(padded[p:, p:])) ** 2 > threshold
    # Sparsity copes with one constraint on many columns, such as normalised arrays have.
    dependent = (jnp.diag(jnp.linalg.inv(padded))[:p] * threshold > 1).sum()
    jointly = (dependent == 0) | (dependent > MOST_DEPENDENT) | (rows < 2 * m)
    copies = (jnp.abs(correlation(moments[:p, :p])[0]) > 1 - threshold).sum() > p
    return forcing, (jnp.diag(moments)[:p] > threshold).all() & ~copies & jointly


@partial(jax.jit, static_argnums=(1, 2))
def summarise(rows: Rows, nodes: int, fit_mean: bool) -> tuple[Transitions, Summary]:
    """The one pass over the data."""
    data, units, seen = standardise(rows, nodes, fit_mean)
    moments, count = data.moments(), rows.counted.sum()
    available = jnp.ones_like(moments.yz[0])
    if rows.missing is not None:
        forcing = (0, 0), (0, data.forcing.shape[1])
        regressors = jnp.pad(seen[:-1], forcing, constant_values=True)
        available = jnp.maximum((seen[1:].T * rows.counted) @ regressors, 1) / count
    valid = (rows.steps > 0).all()
    return data, Summary(moments, count, units, available, data.nodes.roughness, valid)


@jax.jit
def pose(summary: Summary, inputs: Inputs) -> Problem:
    (moments, count, units, available), (weights, penalties) = summary[:4], inputs[1:3]
    p, m = available.shape
    pooled, effective = moments.zz.sum(axis=0), count * moments.share.sum()
    usable, independent = _independent(lax.stop_gradient(pooled), p, effective)

    # The user's objective, rewritten for theta.
    scale = jnp.where(inputs.standardize, 1, units.scale)
    weight = jnp.broadcast_to(jnp.diag(scale**2), moments.yy.shape)
    forcing = jnp.broadcast_to(jnp.where(usable, 0, jnp.inf).astype(scale.dtype), (p, m - p))
    lower = np.where(np.eye(p, m), -FASTEST_RATE, -np.inf).astype(scale.dtype)
    conversion = jnp.pad(scale[:, None] / scale / units.time, ((0, 0), (0, m - p)))
    penalty = Penalty(jnp.hstack([weights, forcing]), jnp.asarray(lower)).times(conversion)

    ridge = jnp.maximum((m / effective) ** 2, 1e-4) * jnp.eye(m, dtype=scale.dtype)
    distinct = 1 / jnp.diag(jnp.linalg.inv(pooled + ridge))

    valid = jnp.isfinite(pooled).all() & (weights >= 0).all() & (inputs.tolerance > 0)
    valid &= summary.valid & (units.time > 0) & jnp.isfinite(units.time)
    if penalties is not None:
        valid &= (jnp.isfinite(penalties) & (penalties >= 0)).all()
    status = first_failure((valid, Status.BAD_INPUT), (independent, Status.COLLINEAR))
    return Problem(
        TransitionLoss(moments, weight),
        penalty,
        count,
        available,
        distinct,
        inputs.tolerance,
        units,
        summary.roughness,
        status,
    )


def plain_loss(nodes: Nodes) -> TransitionLoss:
    """Least squares in standardised units."""
    eye = jnp.eye(nodes.yy.shape[1], dtype=nodes.yy.dtype)
    return TransitionLoss(nodes, jnp.broadcast_to(eye, nodes.yy.shape))


@jax.jit
def _pilot_problem(problem: Problem) -> tuple:
    start, memory, noise = problem.autoregression()
    p, rows = len(start), problem.rows * problem.nodes.share.sum()
    # The universal threshold when p is near n, fading to no penalty as the rows multiply.
    threshold = jnp.sqrt(2 * np.log(p).item() * jnp.minimum(p / rows, 1) / problem.rows)
    step = problem.nodes.share @ problem.nodes.step / problem.nodes.share.sum()
    level = threshold * step * noise * jnp.maximum(memory, 0.3)
    edges = jnp.where(jnp.eye(p, dtype=bool), 0, level[:, None])
    penalty = problem.penalty._replace(weights=problem.penalty.weights.at[:, :p].set(edges))
    return plain_loss(problem.nodes), penalty, start, problem.step_tolerance(1.0)


def pilot(problem: Problem) -> Array:
    """A generous fit, for its residuals. It depends on neither the grid nor the user's weights."""
    return l1.solve(*_pilot_problem(problem)).x


@jax.jit
def _expect(data: Transitions, problem: Problem, theta: Array, noise: Array, count: Array) -> tuple:
    data = complete(data, theta, precision(problem.nodes, noise, problem.rows))
    nodes = data.moments()
    change = jnp.abs(nodes.yy.sum(axis=0) - problem.nodes.yy.sum(axis=0)).max()
    more = change > 1e-3 * jnp.diagonal(noise, 0, 1, 2).min() * lax.rsqrt(problem.rows)
    return (data, problem.with_nodes(nodes), theta, count + 1), more & (count < MOST_EM_STEPS)


def _em_step(_: None, state: tuple) -> tuple:
    data, problem, theta, count = state
    loss, penalty, _, tolerance = _pilot_problem(problem)
    theta = l1.solve(loss, penalty, theta, tolerance).x
    return _expect(data, problem, theta, step_noise(problem.nodes, theta, problem.rows), count)


def impute(data: Transitions, problem: Problem) -> tuple[Transitions, Problem]:
    """Replace the moments by their expectations given the cells that were seen, by EM."""
    if data.gaps is None:
        return data, problem
    # Missing cells are known only in a concrete series, so no derivative passes through here.
    state = lax.stop_gradient((data, problem, _pilot_problem(problem)[2], np.int32(0)))
    data, completed = iterate(_em_step, None, state)[:2]
    return data, problem.with_nodes(completed.nodes)


def resolved(problem: Problem, theta: Array) -> Array:
    """Whether the nodes interpolate the loss near `theta` accurately."""
    if len(problem.roughness) == 1:
        return jnp.array(True)
    means = lax.map(partial(transition, lax.stop_gradient(theta)), problem.nodes.step)
    error = jnp.abs(jnp.tensordot(problem.roughness, means**2, 1)).max()
    return ~(error > max(1e-5, 1e3 * jnp.finfo(theta.dtype).eps))
