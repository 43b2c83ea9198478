"""A smooth loss on an l1 ball, by finding the penalty whose minimum lies on its surface."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from sokolstat.solvers import l1
from sokolstat.solvers.implicit import stationary
from sokolstat.solvers.quadratic import Penalty

MOST_TRIALS = 100


def _excess(level: Array, args: tuple) -> Array:
    loss, penalty, radius, start, tolerance = args
    return penalty(l1.solve(loss, penalty.times(level[0]), start, tolerance).x)[None] - radius


def solve(
    loss: l1.Loss, penalty: Penalty, radius: Array, start: Array, level: Array, tolerance: Array
) -> tuple[Array, l1.Solution]:
    """The multiplier and the minimum on `penalty(x) <= radius`, from a guess at each.

    Both are differentiable. It fails if the penalised minimum jumps across the surface.
    """
    fixed, bounds, goal, start, level = lax.stop_gradient((loss, penalty, radius, start, level))
    eps, first = jnp.finfo(start.dtype).eps, level
    slack = 10 * jnp.where(bounds.penalised, bounds.weights * tolerance, 0).sum()

    def trial(state: tuple) -> tuple:
        x, level, low, high, _, count = state

        def size(level: Array) -> tuple[Array, l1.Solution]:
            found = l1.solve(fixed, bounds.times(level), x, tolerance)
            return bounds(found.x), found

        norm, slope, found = jax.jvp(size, (level,), (jnp.ones_like(level),), has_aux=True)
        outside = (norm > goal) | ~found.converged
        done = found.converged & ((jnp.abs(norm - goal) <= slack) | ((level == 0) & ~outside))
        low, high = jnp.where(outside, level, low), jnp.where(outside, high, level)
        newton = level - (norm - goal) / slope
        # Until some penalty proves too small, the ball may not bind at all.
        lower = jnp.where(level > eps**0.3 * first, level / 4, 0)
        fallback = jnp.where(
            low < 0, lower, jnp.where(jnp.isinf(high), 4 * level, (low + high) / 2)
        )
        useful = found.converged & (newton > jnp.maximum(low, 0)) & (newton < high)
        level = jnp.where(done, level, jnp.where(useful, newton, fallback))
        # Zero may be a local minimum that no smaller penalty would leave.
        x = jnp.where(done | (found.converged & (norm > 0)), found.x, x)
        return x, level, low, high, done, count + 1

    one = jnp.ones_like(level)
    state = start, level, -one, jnp.inf * one, jnp.array(False), 0
    x, level, _, _, done, _ = lax.while_loop(lambda s: ~s[4] & (s[5] < MOST_TRIALS), trial, state)
    binding = (level > 0) & (bounds(x) > 0)
    level = stationary(
        _excess, level[None], binding[None], None, (loss, penalty, radius, x, tolerance)
    )[0]
    found = l1.solve(loss, penalty.times(level), x, tolerance)
    return level, found._replace(converged=found.converged & done)
