"""Any smooth loss plus an l1 penalty, by proximal quasi-Newton steps.

The loss supplies a cheap model of its curvature, and secant pairs correct that model.
"""

from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from sokolstat.core.loops import choose, scan
from sokolstat.solvers.implicit import stationary
from sokolstat.solvers.quadratic import Penalty, descend

MOST_STEPS = 3000
FORCING = 0.04  # each step cuts the model's violation by this factor
CHUNK = 3  # secant pairs applied at a time, so that a short run pays for few


class Metric(Protocol):
    """A positive semidefinite operator that approximates the Hessian."""

    @property
    def diagonal(self) -> Array: ...
    def __call__(self, direction: Array, /) -> Array: ...


class Loss(Protocol):
    """A pytree that describes a smooth function."""

    def value_and_grad(self, x: Array, /) -> tuple[Array, Array]: ...
    def metric(self, x: Array, /) -> Metric: ...
    @property
    def magnitude(self) -> Array:
        """The size of the terms that make up the value, which sets its rounding error."""
        ...


class Solution(NamedTuple):
    x: Array
    value: Array  # of the loss alone
    gradient: Array
    converged: Array
    steps: Array


class _Secant(NamedTuple):
    move: Array
    change: Array  # in the gradient


class _Corrections(NamedTuple):
    """BFGS updates to a metric, as signed outer products."""

    vectors: Array  # (chunks, 2 * CHUNK, entries): added and subtracted in turn
    pairs: Array

    @classmethod
    def empty(cls, x: Array) -> _Corrections:
        chunks = min(max(200_000 // (CHUNK * x.size), 3), 40)
        return cls(jnp.zeros((chunks, 2 * CHUNK, x.size), x.dtype), jnp.array(0))

    def apply(self, metric: Metric, direction: Array) -> Array:
        signs = np.tile(np.array([1, -1], direction.dtype), CHUNK)

        def correct(index: Array, image: Array) -> Array:
            chunk = self.vectors[index]
            return image + (signs * (chunk @ direction.ravel())) @ chunk

        chunks = (self.pairs + CHUNK - 1) // CHUNK
        return lax.fori_loop(0, chunks, correct, metric(direction).ravel()).reshape(direction.shape)

    def add(self, metric: Metric, secant: _Secant) -> _Corrections:
        image = self.apply(metric, secant.move)
        modelled, seen = jnp.vdot(secant.move, image), jnp.vdot(secant.move, secant.change)
        # Powell's damping keeps the model convex where the loss is not.
        trust = jnp.where(seen < 0.2 * modelled, 0.8 * modelled / (modelled - seen), 1)
        change = trust * secant.change + (1 - trust) * image
        seen = trust * seen + (1 - trust) * modelled
        usable = (modelled > 0) & (seen < 1e4 * modelled)
        pair = jnp.stack([change.ravel() * lax.rsqrt(seen), image.ravel() * lax.rsqrt(modelled)])
        place = self.pairs // CHUNK, 2 * (self.pairs % CHUNK), 0
        vectors = lax.dynamic_update_slice(self.vectors, jnp.where(usable, pair, 0)[None], place)
        return _Corrections(vectors, self.pairs + 1)


def _minimise(
    loss: Loss, penalty: Penalty, start: Solution, secant: _Secant, tolerance: Array
) -> Solution:
    dtype = start.x.dtype

    def unfinished(state: tuple) -> Array:
        best, _, damping = state[:3]
        hopeful = jnp.isfinite(best.value) & (best.steps < MOST_STEPS) & (damping < 1e12)
        return hopeful & ~best.converged

    def cycle(state: tuple) -> tuple:
        metric = loss.metric(state[0].x)
        diagonal = metric.diagonal
        # Large entries that cancel each other leave more rounding than the value shows.
        rounding = (
            16 * jnp.finfo(dtype).eps * (loss.magnitude + jnp.vdot(diagonal, state[0].x ** 2))
        )

        def step(state: tuple) -> tuple:
            best, secant, damping, corrections = state
            corrections = corrections.add(metric, secant)
            x = descend(
                lambda direction: damping * corrections.apply(metric, direction),
                diagonal,
                penalty,
                best.x,
                best.gradient,
                FORCING,
            )
            value, gradient = loss.value_and_grad(x)
            converged = (jnp.abs(penalty.violation(x, gradient)) <= tolerance * diagonal).all()
            trial = Solution(x, value, gradient, converged, best.steps)
            accept = value + penalty(x) <= best.value + penalty(best.x) + rounding
            return (
                choose(accept, trial, best)._replace(steps=best.steps + 1),
                _Secant(x - best.x, gradient - best.gradient),
                jnp.where(accept, jnp.maximum(damping / 3, 1), 4 * damping),
                corrections,
            )

        # Far from the solution the metric soon goes stale; a slow finish needs a long memory.
        empty = _Corrections.empty(start.x)
        memory = jnp.clip(2 * state[0].steps, 3 * CHUNK, CHUNK * len(empty.vectors))
        return lax.while_loop(
            lambda state: unfinished(state) & (state[3].pairs < memory), step, (*state, empty)
        )[:3]

    # A path that has run away once does not come back, so its later points fail at no cost.
    steps = jnp.where(start.steps < MOST_STEPS, 0, MOST_STEPS)
    start = start._replace(converged=jnp.array(False), steps=steps)
    return lax.while_loop(unfinished, cycle, (start, secant, jnp.ones((), dtype)))[0]


def _objective_gradient(x: Array, args: tuple[Loss, Array]) -> Array:
    loss, weights = args
    return loss.value_and_grad(x)[1] + jnp.where(x == 0, 0, weights) * jnp.sign(x)


def differentiable(loss: Loss, penalty: Penalty, x: Array) -> Array:
    """The minimiser `x`, with its derivatives in the loss and the weights."""
    diagonal = lax.stop_gradient(loss).metric(x).diagonal
    return stationary(_objective_gradient, x, penalty.free(x), diagonal, (loss, penalty.weights))


@jax.jit
def solve(loss: Loss, penalty: Penalty, start: Array, tolerance: Array) -> Solution:
    """Minimise `loss + penalty`. Only `x` is differentiable, in the loss and the weights.

    It stops when no entry's violation, over its curvature, exceeds `tolerance`.
    """
    fixed, bounds, start, tolerance = lax.stop_gradient((loss, penalty, start, tolerance))
    x = jnp.where(jnp.isinf(bounds.weights), 0, jnp.maximum(start, bounds.lower))
    first = Solution(x, *fixed.value_and_grad(x), jnp.array(False), jnp.array(0))
    best = _minimise(fixed, bounds, first, _Secant(0 * x, 0 * x), tolerance)
    return best._replace(x=differentiable(loss, penalty, best.x))


class _Walk(NamedTuple):
    last: Solution
    secant: _Secant
    level: Array
    planned: Array  # what the level would have been without a budget


@jax.jit
def _begin(start: Solution, levels: Array) -> _Walk:
    start, zero = lax.stop_gradient(start), jnp.zeros_like(start.x)
    return _Walk(start, _Secant(zero, zero), levels[0], levels[0])


@jax.jit
def _advance(args: tuple, walk: _Walk, planned: Array) -> tuple:
    loss, penalty, tolerance, budget = args
    last = walk.last
    spent = (penalty.penalised & (last.x != 0)).sum() / budget
    pace = jnp.clip((1 - spent) / 0.3, 0.02, 1)
    on_plan = (pace == 1) & (walk.level == walk.planned)
    ratio = jnp.where(on_plan, 1, planned) / jnp.where(on_plan, 1, walk.planned)
    level = jnp.where(on_plan, planned, walk.level * ratio**pace)

    penalty = penalty.times(level)
    # The last stretch of the path predicts the curvature along the next.
    best = _minimise(*lax.stop_gradient((loss, penalty, last, walk.secant, tolerance)))
    walk = _Walk(best, _Secant(best.x - last.x, best.gradient - last.gradient), level, planned)
    return walk, (level, best._replace(x=differentiable(loss, penalty, best.x)))


def solve_path(
    loss: Loss, penalty: Penalty, levels: Array, start: Solution, tolerance: Array, budget: Array
) -> tuple[Array, Solution]:
    """The levels and the solutions for `level * penalty`, each started from the one before.

    The decreasing `levels` are followed unless the non-zero entries near `budget`, which may be
    infinite. Then the steps shorten, so that the path ends about there.
    """
    args = loss, penalty, tolerance, budget
    return scan(_advance, args, _begin(start, levels), levels, label="penalties")
