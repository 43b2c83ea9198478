"""Exact simulation by Ogata's thinning."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from sokolstat.core.draws import stream, uniforms
from sokolstat.core.loops import choose
from sokolstat.core.status import Status, first_failure

MOST_TRIES = 10**7  # for one event


class Walker(NamedTuple):
    t: Array
    state: Any
    draws: Array  # the state of its random numbers
    mark: Array  # of the event at t; -1 if there is none
    status: Array


def _begin(rates: Any, window: tuple[Array, Array], key: Array) -> Walker:
    status = first_failure((~jnp.isinf(rates.bound(window[0], rates.initial)[0]), Status.BAD_BOUND))
    draws = stream(key, window[0].dtype)
    return Walker(window[0], rates.initial, draws, jnp.array(0, np.int32), status)


def _next_event(rates: Any, end: Array, walker: Walker) -> Walker:
    """The walker at its next event, or at the end."""

    def attempt(carry: tuple[Walker, Array]) -> tuple[Walker, Array]:
        (t, state, draws, _, _), tries = carry
        bound, horizon = rates.bound(t, state)
        draws, (first, second) = uniforms(draws, 2, t.dtype)
        wait = jnp.where(bound > 0, -jnp.log1p(-first) / bound, jnp.inf)
        later = jnp.minimum(t + jnp.minimum(wait, horizon), end)
        candidate = (wait < horizon) & (t + wait <= end)
        # Without a candidate the bound is still checked, at a random time that it covers.
        intensity = rates.intensity(jnp.where(candidate, later, t + second * (later - t)), state)
        running = jnp.cumsum(intensity)
        mark = (running <= second * bound).sum().astype(np.int32)
        accepted = candidate & (mark < len(running))
        status = first_failure(
            (~jnp.isinf(running[-1]) & ~(jnp.isinf(bound) & (tries == 0)), Status.TOO_MANY_EVENTS),
            (intensity >= 0, Status.BAD_INTENSITY),
            (running[-1] <= bound * (1 + 1e3 * jnp.finfo(t.dtype).eps), Status.BAD_BOUND),
            ((horizon > 0) & (tries < MOST_TRIES), Status.BAD_BOUND),
        )
        return Walker(later, state, draws, jnp.where(accepted, mark, -1), status), tries + 1

    def searching(carry: tuple[Walker, Array]) -> Array:
        return (carry[0].mark < 0) & (carry[0].t < end) & (carry[0].status == 0)

    start = walker._replace(mark=jnp.full_like(walker.mark, -1)), jnp.array(0)
    found = lax.while_loop(searching, attempt, start)[0]
    updated = rates.update(found.state, found.t, jnp.maximum(found.mark, 0))
    return found._replace(state=choose(found.mark >= 0, updated, found.state))


class Thinning(NamedTuple):
    rates: Any

    @jax.jit
    def count_events(self, window: tuple, keys: Array, most: Array) -> tuple[Array, Array]:
        """How many events each path has, up to one more than `most`, and its status."""

        def path(key: Array) -> tuple[Array, Array]:
            def advance(carry: tuple[Walker, Array]) -> tuple[Walker, Array]:
                walker = _next_event(self.rates, window[1], carry[0])
                return walker, carry[1] + (walker.mark >= 0)

            def going(carry: tuple[Walker, Array]) -> Array:
                return (carry[0].mark >= 0) & (carry[0].status == 0) & (carry[1] <= most)

            walker, count = lax.while_loop(
                going, advance, (_begin(self.rates, window, key), jnp.array(0))
            )
            return count, walker.status

        return _over(path, keys)

    @partial(jax.jit, static_argnums=3)
    def draw_events(self, window: tuple, keys: Array, capacity: int) -> tuple[Array, Array, Array]:
        """The same paths' times, marks and status."""

        def path(key: Array) -> tuple[Array, Array, Array]:
            def advance(walker: Walker, _: None) -> tuple[Walker, tuple[Array, Array]]:
                walker = _next_event(self.rates, window[1], walker)
                return walker, (jnp.where(walker.mark >= 0, walker.t, jnp.inf), walker.mark)

            last, (times, marks) = lax.scan(
                advance, _begin(self.rates, window, key), length=capacity + 1
            )
            status = first_failure(last.status, (last.mark < 0, Status.TOO_MANY_EVENTS))
            return times[:-1], jnp.maximum(marks[:-1], 0), status

        return _over(path, keys)


def _over(path: Any, keys: Array) -> Any:
    return lax.map(path, keys) if len(keys) == 1 else jax.vmap(path)(keys)
