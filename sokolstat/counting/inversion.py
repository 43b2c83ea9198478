"""Exact simulation of a Hawkes process without rejection, by inverting the law of each wait.

The step is kept so small that XLA compiles the whole loop into one kernel on a CPU.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from sokolstat.core.devices import on_cpu
from sokolstat.core.draws import stream, uniforms
from sokolstat.core.loops import mapped
from sokolstat.core.status import Status, first_failure

BLOCK = 64  # events between two looks at the clock


class Inversion(NamedTuple):
    baseline: Array
    branching: Array
    decay: Array

    def status(self) -> Array:
        sound = ((x >= 0) & (x < jnp.inf) for x in self)
        return first_failure(*((x, Status.BAD_INTENSITY) for x in (*sound, self.decay > 0)))

    def begin(self, start: Array, key: Array) -> tuple:
        return start, jnp.zeros_like(self.baseline), stream(key, start.dtype)

    def block(self, state: tuple, _: None = None) -> tuple[tuple, tuple[Array, Array]]:
        """The next events. `owed` is the number of direct offspring still expected of each type."""
        draws, chances = uniforms(state[2], 3 * BLOCK, self.decay.dtype)
        first, second, third = chances.reshape(3, BLOCK)

        def advance(carry: tuple[Array, Array], row: tuple) -> tuple:
            (t, owed), (spontaneous, faded, needed, chance) = carry, row
            # The share of the excitation that is left when it, or the baseline, causes an event.
            left = jnp.fmax(1 - needed / owed.sum(), faded)
            wait, owed = jnp.minimum(spontaneous, -jnp.log(left) / self.decay), left * owed
            running = jnp.cumsum(self.baseline + self.decay * owed)
            mark = (running[:-1] <= chance * running[-1]).sum(dtype=np.int32)
            return (t + wait, owed + self.branching[:, mark]), (t + wait, mark)

        total = self.baseline.sum()
        waits = jnp.where(total > 0, -jnp.log(1 - first) / total, jnp.inf)
        rows = waits, jnp.exp(-self.decay * waits), -jnp.log(1 - second), third
        last, events = lax.scan(advance, state[:2], rows)
        return (*last, draws), events

    @jax.jit
    def count_events(self, window: tuple, keys: Array, most: Array) -> tuple[Array, Array]:
        def advance(carry: tuple) -> tuple:
            state, (times, _) = self.block(carry[0])
            return state, carry[1] + (times <= window[1]).sum()

        def going(carry: tuple) -> Array:
            return (carry[0][0] <= window[1]) & (carry[1] <= most)

        def path(key: Array) -> tuple[Array, Array]:
            count = lax.while_loop(going, advance, (self.begin(window[0], key), 0))[1]
            return jnp.minimum(count, most + 1), self.status()

        return mapped(path, keys, 1 if on_cpu() else len(keys))

    @partial(jax.jit, static_argnums=3)
    def draw_events(self, window: tuple, keys: Array, capacity: int) -> tuple[Array, Array, Array]:
        def path(key: Array) -> tuple[Array, Array, Array]:
            blocks = lax.scan(self.block, self.begin(window[0], key), length=capacity // BLOCK + 1)
            times, marks = (x.ravel()[: capacity + 1] for x in blocks[1])
            inside = times <= window[1]
            status = first_failure(self.status(), (~inside[-1], Status.TOO_MANY_EVENTS))
            return jnp.where(inside, times, jnp.inf)[:-1], (inside * marks)[:-1], status

        return mapped(path, keys, 1 if on_cpu() else len(keys))
