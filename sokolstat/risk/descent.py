"""Stochastic descent on the risk estimate, with fresh perturbations at every step."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from sokolstat.core.linalg import root_of
from sokolstat.core.loops import choose
from sokolstat.core.parameters import Layout
from sokolstat.risk.estimator import Estimator
from sokolstat.risk.noise import Noise
from sokolstat.risk.perturbation import perturbed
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

    def scout(self, family: Estimator, y: Array, domain: tuple, key: Array) -> Terrain:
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
        self, family: Estimator, y: Array, noise: Noise, domain: tuple, terrain: Terrain, key: Array
    ) -> tuple[Any, Array]:
        """The parameters, and the criterion at each step."""
        import optax

        start, lower, upper = domain
        scale, total = self._scale(start), noise.total(y.size)
        pairs = int(np.clip(1024 // y.size, 1, 3))
        own = self.optimizer is None
        rate = optax.cosine_decay_schedule(RATE, self.steps)
        optimizer = optax.adam(rate, b2=0.95, eps=0, eps_root=1e-24) if own else self.optimizer

        def params_at(u: Array) -> Any:
            return self.layout.unflatten(jnp.clip(scale * jnp.sinh(u) if own else u, lower, upper))

        def criterion(u: Array, key: Array) -> Array:
            fit = family.at(params_at(u))
            covariance = perturbed(fit, y, noise, key, pairs).value[1]
            return (jnp.sum((y - fit(y)) ** 2) + 2 * covariance) / total - 1

        def measure(u: Array, turn: Array) -> tuple[Array, Array]:
            """The criterion and its slope, from two looks.

            If the family jumps, they share their draws and stand apart in a random direction, along
            which their difference replaces the slope that autodiff finds.
            """
            signs = terrain.jumps * random_signs(jax.random.fold_in(key, 3 * turn), len(u), u.dtype)
            span = SPAN * (1 if own else scale + jnp.abs(u))

            def look(side: Array) -> tuple[Array, Array]:
                draws = jax.random.fold_in(key, 3 * turn + 1 + (side > 0) * ~terrain.jumps)
                return jax.value_and_grad(criterion)(u + side * span * signs, draws)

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
        return params_at(last), history
