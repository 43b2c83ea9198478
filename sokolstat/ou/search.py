"""The best network: refit supports from the path, then add, drop and swap single edges.

A network's criterion is its deviance plus a charge for its edges. Moves are found on the
deviance's quadratic model with the sweep operator, and kept if a refit confirms them.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from sokolstat.core.linalg import inverse
from sokolstat.core.loops import choose, iterate
from sokolstat.core.status import Status, first_failure
from sokolstat.ou.charge import Charge, charge, degrees, endpoints
from sokolstat.ou.curvature import grams
from sokolstat.ou.loss import TransitionLoss
from sokolstat.ou.noise import step_noise, weighted_loss
from sokolstat.ou.problem import Problem
from sokolstat.solvers import l1
from sokolstat.solvers.quadratic import Penalty

MOST_REFITS = 60


class _Criterion(NamedTuple):
    loss: TransitionLoss
    penalty: Penalty
    rows: Array
    charge: Charge
    tolerance: Array

    def __call__(self, fit: l1.Solution) -> Array:
        return 2 * self.rows * fit.value + self.charge(self.edges(fit.x))

    def edges(self, theta: Array) -> Array:
        return self.penalty.penalised & (theta != 0)

    def trial(self, theta: Array) -> tuple[Penalty, Array]:
        """The arguments that refit the support of `theta`."""
        return self.penalty.restricted(theta != 0), theta


@jax.jit
def _criterion(problem: Problem, noise: Array) -> _Criterion:
    loss = weighted_loss(problem.nodes, noise, problem.rows)
    loose = problem._replace(tolerance=jnp.full_like(problem.tolerance, 1e-3)).step_tolerance()
    return _Criterion(loss, problem.penalty, problem.rows, charge(problem), loose)


class _Walk(NamedTuple):
    trial: tuple[Penalty, Array]
    position: Array
    best: Array
    theta: Array
    value: Array


@jax.jit
def _start_walk(criterion: _Criterion, thetas: Array) -> _Walk:
    zero, worst = jnp.zeros((), int), jnp.array(jnp.inf, thetas.dtype)
    return _Walk(criterion.trial(thetas[0]), zero, zero, thetas[0], worst)


@jax.jit
def _walk_on(criterion: _Criterion, thetas: Array, walk: _Walk, fit: l1.Solution) -> tuple:
    value = criterion(fit)
    better = walk._replace(best=walk.position, theta=fit.x, value=value)
    walk = choose(value < walk.value - 1e-3, better, walk)
    following = thetas[walk.position + 1]
    # Far past the best size the criterion only rises, and refits grow dear.
    near = criterion.edges(following).sum() <= 2 * criterion.edges(walk.theta).sum() + 2 * len(
        fit.x
    )
    more = (walk.position + 1 < len(thetas)) & (near | (walk.best == walk.position))
    return walk._replace(trial=criterion.trial(following), position=walk.position + 1), more


def _walk_step(args: tuple[_Criterion, Array], walk: _Walk) -> tuple:
    criterion = args[0]
    return _walk_on(*args, walk, l1.solve(criterion.loss, *walk.trial, criterion.tolerance))


class _Tableau(NamedTuple):
    """The quadratic model on a working set, swept on the entries in the fit."""

    matrix: Array
    vector: Array  # estimates of the entries in the fit; minus the gradient of the others
    fitted: Array

    def sweep(self, k: Array) -> _Tableau:
        """Bring entry k into the fit, or take it out."""
        column, pivot = self.matrix[k], self.matrix[k, k]
        edge = (column / jnp.abs(pivot)).at[k].set(-1 / pivot)
        matrix = (
            (self.matrix - jnp.outer(column, column / pivot)).at[k].set(edge).at[:, k].set(edge)
        )
        vector = self.vector - column * self.vector[k] / pivot
        vector = vector.at[k].set(self.vector[k] / jnp.abs(pivot))
        return _Tableau(matrix, vector, self.fitted.at[k].set(~self.fitted[k]))


def _moves(
    criterion: _Criterion,
    theta: Array,
    tableau: _Tableau,
    index: Array,
    movable: Array,
    limit: Array,
) -> tuple[_Tableau, Array]:
    """Make the best move, up to `limit` times, while it lowers the modelled criterion."""
    rows, singular = criterion.rows, jnp.finfo(theta.dtype).eps ** 0.6
    before, ends = degrees(criterion.edges(theta)), endpoints(index, theta.shape)
    originally = tableau.fitted

    def charges(fitted: Array) -> tuple[Array, Array]:
        now = before.at[np.array([[0], [1]]), ends].add(
            fitted.astype(int) - originally, mode="drop"
        )
        return criterion.charge.margins(now, index, fitted & movable)

    def best_swap(tableau: _Tableau) -> tuple[Array, Array, Array]:
        t, b, fitted = tableau
        d = jnp.diag(t)
        pivot = d - t**2 / d[:, None]
        gain = (b**2 / d)[:, None] + (b - t * (b / d)[:, None]) ** 2 / pivot
        allowed = (fitted & movable)[:, None] & (~fitted & movable) & (pivot > singular)
        gain = jnp.where(allowed, rows * gain - charges(fitted)[1], -jnp.inf)
        out, into = jnp.divmod(gain.argmax(), len(d))
        return gain[out, into], out, into

    def move(state: tuple) -> tuple:
        tableau, count, _ = state
        t, b, fitted = tableau
        allowed = movable & (fitted | (jnp.diag(t) > singular))
        gain = jnp.where(allowed, rows * b**2 / jnp.diag(t) - charges(fitted)[0], -jnp.inf)
        k = gain.argmax()
        gain, first, last = lax.cond(gain[k] > 0.01, lambda _: (gain[k], k, k), best_swap, tableau)
        sweeps = jnp.where(gain > 0.01, 1 + (first != last), 0)
        pair = jnp.stack([first, last])
        tableau = lax.fori_loop(0, sweeps, lambda i, tableau: tableau.sweep(pair[i]), tableau)
        return tableau, count + (sweeps > 0), sweeps > 0

    start = tableau, jnp.zeros_like(limit), jnp.array(True)
    return lax.while_loop(lambda state: state[2] & (state[1] < limit), move, start)[:2]


def _propose(
    criterion: _Criterion, fit: l1.Solution, frozen: Array, limit: Array, capacity: int
) -> tuple[Array, Array, Array]:
    """A better `theta` by the quadratic model, its number of moves, and the z statistics."""
    theta, loss = fit.x, criterion.loss
    free = criterion.trial(theta)[0].free(theta)
    candidate = criterion.penalty.penalised & (theta == 0)
    promise = fit.gradient**2 / loss.metric(theta).diagonal
    priority = jnp.where(free, jnp.inf, jnp.where(candidate, promise, -1))
    priority, index = lax.top_k(priority.ravel(), capacity)

    [gram] = grams(loss, theta, index, loss.weight)
    real, fitted = priority >= 0, free.ravel()[index]
    scale = jnp.sqrt(jnp.where(real, jnp.diag(gram), 1))
    gram = jnp.where(real[:, None] & real, gram / jnp.outer(scale, scale), 0)
    covariance = inverse(gram, fitted)
    slopes = jnp.where(fitted, 0, covariance @ gram)
    rest = jnp.where(fitted[:, None] | fitted, 0, gram - gram @ slopes)
    vector = jnp.where(fitted, scale * theta.ravel()[index], -fit.gradient.ravel()[index] / scale)
    tableau = _Tableau(slopes + slopes.T + rest - covariance, jnp.where(real, vector, 0), fitted)

    def scatter(onto: Array, values: Array) -> Array:
        places = jnp.where(real, index, onto.size)
        return onto.ravel().at[places].set(values, mode="drop").reshape(onto.shape)

    pivots = jnp.maximum(jnp.abs(jnp.diag(tableau.matrix)), jnp.finfo(theta.dtype).eps ** 0.6)
    evidence = jnp.sqrt(criterion.rows * scatter(promise, vector**2 / pivots))
    movable = real & (criterion.penalty.penalised & ~frozen).ravel()[index]
    tableau, count = _moves(criterion, theta, tableau, index, movable, limit)
    return scatter(theta, jnp.where(tableau.fitted, tableau.vector / scale, 0)), count, evidence


class _Climb(NamedTuple):
    trial: tuple[Penalty, Array]
    moves: Array  # in the trial
    best: l1.Solution
    frozen: Array  # entries whose single move a refit has refuted
    evidence: Array
    refits: Array
    status: Array


@jax.jit
def _start_climb(criterion: _Criterion, theta: Array) -> _Climb:
    zero, worst = jnp.zeros((), int), jnp.array(jnp.inf, theta.dtype)
    best = l1.Solution(theta, worst, theta, jnp.array(False), zero)
    frozen = jnp.zeros(theta.shape, bool)
    return _Climb(criterion.trial(theta), zero, best, frozen, theta, zero, first_failure())


@partial(jax.jit, static_argnums=0)
def _climb_on(capacity: int, criterion: _Criterion, climb: _Climb, fit: l1.Solution) -> tuple:
    accept = criterion(fit) < criterion(climb.best)
    best = choose(accept, fit, climb.best)
    changed = criterion.edges(fit.x) != criterion.edges(best.x)
    frozen = climb.frozen | (changed & (climb.moves == 1))
    limit = jnp.where(accept, 2 * capacity, jnp.maximum(climb.moves // 2, 1))
    theta, moves, evidence = _propose(criterion, best, frozen, limit, capacity)
    room = (capacity == theta.size) | ((best.x != 0).sum() <= 0.75 * capacity)
    status = first_failure((room, Status.TOO_MANY_EDGES))
    climb = _Climb(criterion.trial(theta), moves, best, frozen, evidence, climb.refits + 1, status)
    return climb, (moves > 0) & room & (climb.refits < MOST_REFITS)


def _climb_step(capacity: int, criterion: _Criterion, climb: _Climb) -> tuple:
    fit = l1.solve(criterion.loss, *climb.trial, criterion.tolerance)
    return _climb_on(capacity, criterion, climb, fit)


class Found(NamedTuple):
    theta: Array
    position: Array  # on the path, of the support that the moves started from
    evidence: Array  # Wald's z for each entry in the network, and the score z for the others
    status: Array


def search(problem: Problem, thetas: Array, noise: Array, capacity: int) -> Found:
    """The network of least criterion that single moves reach. Nothing here is differentiable."""
    problem, thetas, noise = lax.stop_gradient((problem, thetas, noise))
    criterion = _criterion(problem, noise)
    walk = iterate(_walk_step, (criterion, thetas), _start_walk(criterion, thetas))
    step = partial(_climb_step, capacity)
    climb = iterate(step, criterion, _start_climb(criterion, walk.theta))

    # The pilot's noise still held some signal; the network's own residuals hold less.
    criterion = _criterion(problem, step_noise(problem.nodes, climb.best.x, problem.rows))
    climb = iterate(step, criterion, _start_climb(criterion, climb.best.x))
    return Found(climb.best.x, walk.best, climb.evidence, climb.status)
