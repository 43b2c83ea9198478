"""Stepping an SDE, for one arm of an experiment or for two on the same noise.

States are held as (arms, variables, paths), so that arithmetic runs along the paths.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
lazy import diffrax

from sokolstat.core.draws import normal
from sokolstat.core.linalg import root_of
from sokolstat.core.loops import march
from sokolstat.core.staging import Staged
from sokolstat.core.status import Status, first_failure
from sokolstat.sde.coefficients import Dynamics, as_matrix, columns_of, pushed


class Experiment(NamedTuple):
    dynamics: Dynamics
    start: Array  # (p,), or (paths, p)
    held: Array  # (arms, p): these rows of every coefficient are zero
    levels: Array  # (arms, p)
    spans: Array  # between the saved times
    counts: Array  # of steps in each span
    key: Array
    clamps: tuple[Array, Array] | None = None  # where to overwrite the saved states, and with what
    outcome: Staged | None = None  # to compare between two arms


class Saved(NamedTuple):
    value: Any
    status: Array


@dataclass(frozen=True)
class Scheme:
    paths: int
    block: int  # derivatives allow its square of steps in one span
    solver: Any = None  # one of diffrax's, instead of Euler's

    @partial(jax.jit, static_argnums=0)
    def __call__(self, run: Experiment) -> Saved:
        start = jnp.where(run.held[:, None], run.levels[:, None], run.start).swapaxes(1, 2)
        start = jnp.broadcast_to(start, (*run.held.shape, self.paths))
        firsts = jnp.cumsum(run.counts) - run.counts

        def save(x: Array, clamp: Any) -> tuple[Array, Any]:
            x = x if clamp is None else jnp.where(clamp[0][:, None], clamp[1][:, None], x)
            return x, x[0].T if run.outcome is None else _contrast(run.outcome, x)

        def span(x: Array, item: tuple) -> tuple[Array, Any]:
            length, count, first, clamp = item
            args = (
                run.dynamics,
                run.held,
                run.key,
                first,
                length / jnp.maximum(count, 1).astype(x.dtype),
            )
            return save(march(self._step, self.block, count, x, *args), clamp)

        # A span without steps comes first, to save the start.
        items = *(jnp.pad(x, (1, 0)) for x in (run.spans, run.counts, firsts)), run.clamps
        saved = lax.scan(jax.checkpoint(span), start, items)[1]
        valid = jnp.isfinite(start).all() & (run.spans >= 0).all() & (run.counts >= 0).all()
        status = first_failure(
            (valid, Status.BAD_INPUT),
            *((process.valid(), Status.BAD_INPUT) for _, process in run.dynamics.jumps),
            (jnp.isfinite(saved), Status.EXPLODED),
        )
        return Saved(saved.swapaxes(0, 1), status)

    def _step(
        self, k: Array, x: Array, model: Dynamics, held: Array, key: Array, first: Array, dt: Array
    ) -> Array:
        brownian, *keys = jax.random.split(jax.random.fold_in(key, first + k), len(model.jumps) + 1)
        noise = [
            (a, process.increments(key, dt, (columns_of(a), self.paths)))
            for (a, process), key in zip(model.jumps, keys, strict=True)
        ]
        if self.solver is None and model.diffusion is not None:
            shape = columns_of(model.diffusion), self.paths
            # The branch has XLA store the draws, and not redo them for each variable they move.
            draw = partial(normal, brownian, shape, x.dtype)
            draws = lax.cond(k >= 0, draw, partial(jnp.zeros, shape, jnp.float32))
            noise.append((model.diffusion, jnp.sqrt(dt) * draws))

        def move(held: Array, x: Array, increments: list, key: Array | None) -> Array:
            moved = x + model.drift(x) * dt if key is None else self._solve(model, held, key, dt, x)
            for (coefficient, _), increment in zip(noise, increments, strict=True):
                moved += pushed(coefficient(x), increment)
            return jnp.where(held, x, moved)

        each = None if self.solver is None else jax.random.split(brownian, self.paths)
        along = jax.vmap(move, (None, 1, 1, 0), 1)
        increments = [increment for _, increment in noise]
        return jnp.stack([along(*arm, increments, each) for arm in zip(held, x, strict=True)])

    def _solve(self, model: Dynamics, held: Array, key: Array, dt: Array, x: Array) -> Array:
        """One step of the drift and the diffusion, by diffrax."""
        solver, diffusion = self.solver, model.diffusion

        def spread(x: Array) -> Array:
            return jnp.where(held[:, None], 0, as_matrix(diffusion(x)))  # pyright: ignore

        def drift(x: Array) -> Array:
            rate = jnp.where(held, 0, model.drift(x))
            if diffusion is None or isinstance(solver, diffrax.AbstractItoSolver):
                return rate
            # The model is Ito's, and this solver converges to Stratonovich's solution.
            return rate - jnp.einsum("ikj,jk->i", jax.jacfwd(spread)(x), spread(x)) / 2

        terms: Any = diffrax.ODETerm(lambda t, x, _: drift(x))
        if diffusion is not None:
            needed = getattr(solver, "minimal_levy_area", object)
            areas = diffrax.BrownianIncrement, diffrax.SpaceTimeLevyArea
            area = next((x for x in areas if issubclass(x, needed)), diffrax.SpaceTimeTimeLevyArea)
            shape = jax.ShapeDtypeStruct((columns_of(diffusion),), x.dtype)
            path = diffrax.UnsafeBrownianPath(shape, key, area)
            terms = diffrax.MultiTerm(terms, diffrax.ControlTerm(lambda t, x, _: spread(x), path))
        span = jnp.zeros_like(dt), dt
        return solver.step(terms, *span, x, None, solver.init(terms, *span, x, None), False)[0]


def _contrast(outcome: Staged, x: Array) -> Array:
    """Each arm's mean outcome, and the mean of their difference with its standard error."""
    values = jax.vmap(lambda x: jnp.hstack(jax.tree.leaves(outcome(x))), 1, 1)
    baseline, intervened = values(x[0]), values(x[1])
    difference = intervened - baseline
    se = root_of(difference.var(axis=1, ddof=1) / x.shape[2])
    return jnp.stack([baseline.mean(axis=1), intervened.mean(axis=1), difference.mean(axis=1), se])
