"""Stochastic descent on the risk estimate, with fresh perturbations at every step."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
lazy import optax

from sokolstat.core.linalg import root_of
from sokolstat.core.loops import choose
from sokolstat.core.parameters import Layout
from sokolstat.risk.estimator import Estimator
from sokolstat.risk.noise import Noise
from sokolstat.risk.perturbation import criterion
from sokolstat.risk.probing import random_signs

RATE = 0.15
SPAN = 0.1  # of the differences that see a family's jumps, relative to the parameters
HALVINGS = 20


class Terrain(NamedTuple):
    """How the fit depends on the parameters near the start."""

    responds: Array
    jumps: Array


@dataclass(frozen=True)
class Descent:
    """It moves in `asinh(theta / scale)`: by factors when far from zero, and able to cross it."""

    layout: Layout
    steps: int
    optimizer: Any
    continuous: bool

    def _scale(self, start: Array) -> Array:
        def size(leaf: Array) -> Array:
            typical = root_of(jnp.mean(leaf**2))
            return jnp.full(leaf.size, jnp.where(typical > 0, typical, 1))

        return 0.3 * jnp.concatenate(list(map(size, jax.tree.leaves(self.layout.unflatten(start)))))

    def _launch(self, value: Callable, domain: tuple) -> tuple[Array, Array]:
        """The best multiple of a start of one sign, and whether the multiples differ at all.

        That escapes a plateau, or the basin at no smoothing. Random weights are left as they are.
        """
        start, lower, upper = domain
        zero, powers = ~start.any(), np.arange(-16, 17).astype(start.dtype)
        factors = jnp.where(zero, 4**powers, 2 ** (powers / 2))[:, None]
        tried = jnp.clip(jnp.vstack([start, factors * jnp.where(zero, 1, start)]), lower, upper)
        values = lax.stop_gradient(lax.map(value, tried))
        plain = (start >= 0).all() | (start <= 0).all()
        # Of equal ones, the nearest to the start.
        scores = jnp.nan_to_num(values, nan=jnp.inf) + 1e-5 * np.r_[0, abs(powers)].astype(
            start.dtype
        )
        return tried[plain * jnp.argmin(scores)], jnp.nanmax(values) > jnp.nanmin(values)

    def _scout(self, family: Estimator, y: Array, domain: tuple, key: Array) -> Terrain:
        """Bisect a line of parameters towards the largest change: a jump does not shrink."""
        family, y, (start, lower, upper) = lax.stop_gradient((family, y, domain))
        move = (self._scale(start) + jnp.abs(start) / 2) * random_signs(key, len(start), y.dtype)

        def change(ends: Array) -> Array:
            thetas = jnp.clip(start + ends[:, None] * move, lower, upper)
            fits = lax.map(lambda theta: family.at(self.layout.unflatten(theta))(y), thetas)
            return jnp.abs(jnp.diff(fits, axis=0)).max(axis=1)

        def halve(ends: Array, _: None) -> tuple[Array, Array]:
            points = jnp.stack([ends[0], ends.mean(), ends[1]])
            sizes = change(points)
            return jnp.where(sizes[0] >= sizes[1], points[:2], points[1:]), sizes.max()

        sizes = lax.scan(halve, jnp.array([-1, 1], y.dtype), length=HALVINGS)[1]
        return Terrain(sizes[0] != 0, (sizes[-1] > 2e-3 * sizes[0]) & (not self.continuous))

    def __call__(
        self, family: Estimator, y: Array, noise: Noise, domain: tuple, key: Array
    ) -> tuple[Any, Array, Array]:
        """The parameters, the criterion at each step, and whether they affect the fit."""
        (start, lower, upper), total = domain, noise.total(y.size)
        pairs, own = int(np.clip(1024 // y.size, 1, 3)), self.optimizer is None
        key, comparing, scouting = jax.random.split(key, 3)

        def value_at(theta: Array, key: Array = comparing, pairs: int = 2 * pairs) -> Array:
            return criterion(family.at(self.layout.unflatten(theta)), y, noise, key, pairs) / total

        start, varies = self._launch(value_at, domain) if own else (start, False)
        scale, terrain = self._scale(start), self._scout(family, y, (start, lower, upper), scouting)
        rate = optax.cosine_decay_schedule(RATE, self.steps)
        optimizer = optax.adam(rate, b2=0.95, eps=0, eps_root=1e-24) if own else self.optimizer

        def theta_at(u: Array) -> Array:
            return jnp.clip(scale * jnp.sinh(u) if own else u, lower, upper)

        def measure(u: Array, turn: Array) -> tuple[Array, Array]:
            """The criterion and its slope, from two looks.

            If the family jumps, they share their draws and stand apart in a random direction, along
            which their difference replaces the slope that autodiff finds.
            """
            signs = terrain.jumps * random_signs(jax.random.fold_in(key, 3 * turn), len(u), u.dtype)
            span = SPAN * (1 if own else scale + jnp.abs(u))

            def look(side: Array) -> tuple[Array, Array]:
                draws = jax.random.fold_in(key, 3 * turn + 1 + (side > 0) * ~terrain.jumps)
                return jax.value_and_grad(lambda u: value_at(theta_at(u), draws, pairs))(
                    u + side * span * signs
                )

            values, slopes = lax.map(look, np.array([1, -1], u.dtype))
            slope = slopes.mean(axis=0)
            unseen = (values[0] - values[1]) / 2 - slope @ (span * signs)
            return values.mean(), slope + unseen * signs / span

        low, high = (
            jnp.arcsinh(x / scale) if own else x for x in lax.stop_gradient((lower, upper))
        )

        @jax.checkpoint
        def step(state: tuple, turn: Array) -> tuple[tuple, Array]:
            u, last, memory = state
            value, slope = measure(u, turn)
            trees = map(self.layout.unflatten, (slope, u))
            update, following = optimizer.update(next(trees), memory, next(trees))
            moved = u + jnp.concatenate([x.ravel() for x in jax.tree.leaves(update)])
            # Outside the family's domain, go half of the way back.
            finite = jnp.isfinite(value + slope.sum())
            onward = jnp.clip(moved, low, high).astype(u.dtype), u, following
            state = choose(finite, onward, ((u + last) / 2, last, memory))
            return state, jnp.where(finite, value * total, jnp.inf)

        first = jnp.arcsinh(start / scale) if own else start
        state = first, first, optimizer.init(self.layout.unflatten(first))
        (_, last, _), history = lax.scan(step, state, jnp.arange(self.steps))
        # A step across a large jump is never taken back, so a clearly better start stands.
        ends = jnp.stack([theta_at(last), start])
        after, before = lax.map(partial(value_at, pairs=8 * pairs), lax.stop_gradient(ends))
        best = ends[(after > before + (2 / y.size) ** 0.5).astype(int)]
        return self.layout.unflatten(best), history, terrain.responds | varies
