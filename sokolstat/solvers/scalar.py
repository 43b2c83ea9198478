"""The root of a falling function of one number, by safeguarded secant steps."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from sokolstat.core.loops import choose

MOST_STEPS = 400


class Look(NamedTuple):
    value: Array  # NaN outside the function's domain
    slope: Array  # a rough one will do
    tolerance: Array  # in x
    memory: Any  # passed on to the next look


class Root(NamedTuple):
    x: Array
    last: Look  # the latest within the domain
    found: Array
    cornered: Array  # against the edge of the domain


def falling_root(
    look: Callable[[Array, Any], Look], inside: Array, start: Array, memory: Any
) -> Root:
    """Search from `start`, retreating towards `inside` if need be. It has no derivatives."""

    def step(state: tuple) -> tuple:
        root, place, low, high, turn = state
        x, last = root.x, root.last
        new = look(x, last.memory)
        valid = jnp.isfinite(new.value + new.slope)
        right = jnp.where(valid, new.value > 0, x < place)
        low, high = jnp.where(right, x, low), jnp.where(right, high, x)
        secant = (new.value - last.value) / (x - place)
        # Far from the root a secant can be much too steep or flat.
        trusted = (secant < -jnp.abs(new.slope) / 50) & (secant > -5 * jnp.abs(new.slope))
        move = -new.value / jnp.where(trusted, secant, -jnp.abs(new.slope))
        found = valid & (jnp.abs(move) <= new.tolerance)
        # Zero is approached before it is crossed, since a scale's mirror image may fit as well.
        crossing = (x * (x + move) < 0) & (jnp.abs(x) > 1e4 * new.tolerance)
        move = jnp.where(crossing, -0.9 * x, move)
        usable = found | valid & (x + move > low) & (x + move < high)
        last, place = choose(valid, (new, x), (last, place))
        following = jnp.where(usable, x + move, (jnp.where(valid, low + high, x + place)) / 2)
        # If even `inside` is outside the domain, as in a failed replicate, retreat is futile.
        futile = ~valid & (jnp.abs(x - place) <= jnp.finfo(x.dtype).eps * jnp.abs(start - inside))
        following = jnp.where(futile, jnp.nan, following)
        root = Root(following, last, found, high - low <= last.tolerance)
        return root, place, low, high, turn + 1

    def going(state: tuple) -> Array:
        root = state[0]
        return ~root.found & ~root.cornered & jnp.isfinite(root.x) & (state[4] < MOST_STEPS)

    zero, no = jnp.zeros_like(start), jnp.array(False)
    root = Root(start, Look(zero + jnp.nan, zero, zero, memory), no, no)
    return lax.while_loop(going, step, (root, inside, zero - jnp.inf, zero + jnp.inf, 0))[0]
