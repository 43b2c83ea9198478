"""A quadratic plus an l1 penalty, minimised by conjugate gradients on one face at a time.

This is Dostal's proportioning scheme for box constraints, with each orthant as the box.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from sokolstat.core.linalg import Operator
from sokolstat.core.loops import choose

MOST_STEPS = 1000


class Penalty(NamedTuple):
    """`sum(weights * |x|)` on `x >= lower`. An infinite weight holds its entry at zero."""

    weights: Array
    lower: Array

    def __call__(self, x: Array) -> Array:
        return jnp.vdot(jnp.where(x == 0, 0, self.weights), jnp.abs(x))

    @property
    def penalised(self) -> Array:
        """The entries that are neither free nor forbidden."""
        return (self.weights > 0) & (self.weights < jnp.inf)

    def times(self, level: Array) -> Penalty:
        """Free and forbidden entries stay so at every level."""
        weights = level * jnp.where(self.penalised, self.weights, 0)
        return self._replace(weights=jnp.where(jnp.isinf(self.weights), jnp.inf, weights))

    def restricted(self, support: Array | bool) -> Penalty:
        """No penalty on `support`; the other penalised entries are forbidden."""
        allowed = (self.weights == 0) | (self.penalised & support)
        return self._replace(weights=jnp.where(allowed, jnp.zeros_like(self.weights), jnp.inf))

    def free(self, x: Array) -> Array:
        """The entries in which the objective is smooth: at neither a kink nor a bound."""
        return ((x != 0) | (self.weights == 0)) & (x > self.lower)

    def violation(self, x: Array, gradient: Array) -> Array:
        """The smallest subgradient of a smooth loss plus the penalty; zero at a minimum."""
        rising = gradient + jnp.where(x >= 0, self.weights, -self.weights)
        falling = gradient + jnp.where(x > 0, self.weights, -self.weights)
        return jnp.minimum(rising, 0) + jnp.where(x > self.lower, jnp.maximum(falling, 0), 0)

    def clip(self, origin: Array, x: Array) -> Array:
        """Stop each entry at the first kink or bound between `origin` and `x`."""
        return jnp.maximum(jnp.where((origin * x < 0) & (self.weights > 0), 0, x), self.lower)


class _State(NamedTuple):
    x: Array
    gradient: Array
    violation: Array
    inside: Array  # squared violation on the face
    outside: Array  # and off it
    direction: Array
    previous: Array  # squared violation behind `direction`; infinite after a restart
    steps: Array


def descend(
    hessian: Operator, diagonal: Array, penalty: Penalty, x: Array, gradient: Array, factor: float
) -> Array:
    """From `x`, where the quadratic has this `gradient`, cut the violation by `factor`."""
    restart = jnp.array(jnp.inf, x.dtype)

    def assess(x: Array, gradient: Array, *history: Array) -> _State:
        violation = penalty.violation(x, gradient)
        scaled = violation / diagonal
        inside = jnp.vdot(violation, jnp.where(penalty.free(x), scaled, 0))
        outside = jnp.vdot(violation, scaled) - inside
        return _State(x, gradient, violation, inside, outside, *history)

    def step(state: _State) -> _State:
        x, gradient, violation = state[:3]
        widen = state.outside > 0.25 * state.inside
        size = state.inside + jnp.where(widen, state.outside, 0)
        steepest = jnp.where(widen | penalty.free(x), -violation / diagonal, 0)
        direction = steepest + jnp.where(widen, 0, size / state.previous) * state.direction
        image = hessian(direction)
        length = size / jnp.vdot(direction, image)
        target = x + length * direction
        clipped = penalty.clip(x, target)

        def leave_face() -> tuple[Array, Array, Array]:
            # Clipping sheds many entries at once, but can go uphill; stopping short cannot.
            move = clipped - x
            bent = hessian(move)
            reach = jnp.where(clipped == target, 1, move / (target - x))
            short = reach.min()
            stopped = jnp.where(reach == short, clipped, x + short * length * direction)
            better = jnp.vdot(move, violation + bent / 2) < length * size * short * (short / 2 - 1)
            point = choose(
                better, (clipped, gradient + bent), (stopped, gradient + short * length * image)
            )
            return *point, restart

        x, gradient, previous = lax.cond(
            (clipped != target).any(), leave_face, lambda: (target, gradient + length * image, size)
        )
        return assess(x, gradient, direction, previous, state.steps + 1)

    start = assess(x, gradient, jnp.zeros_like(x), restart, jnp.array(0))
    goal = factor**2 * (start.inside + start.outside)
    return lax.while_loop(
        lambda state: (state.inside + state.outside > goal) & (state.steps < MOST_STEPS),
        step,
        start,
    ).x
