"""Exact effects of interventions on a linear SDE, with errors if its parameters were fitted."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from sokolstat.core.devices import precise
from sokolstat.core.expm import balance, expm
from sokolstat.core.graphs import downstream
from sokolstat.core.linalg import root_of
from sokolstat.core.status import Status, first_failure
from sokolstat.sde.linear import Linear, resting, stable_block

MOST_WORK = 3e10  # matrix functions, times the cube of their size
PIECES = 16  # of the span between two times of a forecast


class Uncertainty(NamedTuple):
    """The covariance of fitted terms. Each moves an entry of the drift and its row's intercept."""

    rows: Array
    columns: Array
    drift: Array
    intercept: Array
    cov: Array

    def se(self, slopes: Array) -> Array:
        """Of quantities with these derivatives in the terms, along a last axis."""
        return root_of(jnp.maximum((slopes @ self.cov * slopes).sum(axis=-1), 0))


def require_work(count: int, p: int, fewer: str) -> None:
    if count * p**3 > MOST_WORK:
        raise ValueError(
            f"This needs {count} functions of a {p} x {p} matrix, and the limit is "
            f"{MOST_WORK // p**3:.0f}. Ask for fewer {fewer}."
        )


def _zero_outside(reached: Array, x: Array) -> Array:
    """Without the rounding error that would pass for an effect. Derivatives are kept."""
    return jnp.where(reached, x, x - lax.stop_gradient(x))


class Contrast(NamedTuple):
    baseline: Array
    intervened: Array
    estimate: Array
    se: Array
    status: Array


@jax.jit
def contrast(inputs: tuple[Linear, Any, Array, Array, Array, Uncertainty | None]) -> Contrast:
    """The means of the `outcomes` in two arms, each given by what it holds and at which levels."""
    process, arms, x0, times, outcomes, uncertainty = inputs
    held, levels = arms
    changed = (held[0] != held[1]) | (held[0] & (levels[0] != levels[1]))
    reached = downstream(jnp.where(held.all(axis=0)[:, None], 0, process.drift), changed)[outcomes]

    def means(drift: Array, intercept: Array, t: Array) -> Array:
        def arm(item: tuple[Array, Array]) -> Array:
            cut = process._replace(drift=drift, intercept=intercept).holding(item[0])
            start, (scaled, scale) = jnp.where(*item, x0), cut.balanced()

            def later() -> Array:
                carry, shift = scaled.flow(jnp.where(jnp.isinf(t), 0, t))
                return scale * (carry @ (start / scale) + shift)

            # What cannot reach an outcome need not settle.
            idle = item[0] | ~downstream(
                cut.drift.T, jnp.zeros_like(item[0]).at[outcomes].set(True)
            )
            mean = lax.cond(jnp.isinf(t), lambda: resting(cut, idle, item[1]), later)
            return jnp.where(*item, mean)[outcomes]

        return lax.map(arm, arms)

    def at(t: Array) -> tuple[Array, Array]:
        if uncertainty is None:
            both = means(*process[:2], t)
            return both, jnp.zeros_like(both[0])
        both, pull = jax.vjp(partial(means, t=t), *process[:2])
        rows, columns, *moves, _ = uncertainty

        def slopes(unit: Array) -> Array:
            drift, intercept = pull(jnp.stack([-unit, unit]))
            return drift[rows, columns] * moves[0] + intercept[rows] * moves[1]

        units = jnp.eye(len(outcomes), dtype=both.dtype)
        return both, uncertainty.se(lax.map(slopes, units, batch_size=min(len(units), 16)))

    both, se = lax.map(at, times)
    estimate = _zero_outside(reached, both[:, 1] - both[:, 0])
    valid = jnp.isfinite(process.drift).all() & jnp.isfinite(levels).all() & (times >= 0).all()
    status = first_failure(
        (valid & jnp.isfinite(x0).all(), Status.BAD_INPUT),
        (jnp.isfinite(both), Status.UNSTABLE),
    )
    return Contrast(both[:, 0], both[:, 1], estimate, jnp.where(reached, se, 0), status)


@jax.jit
@precise
def mean_errors(
    process: Linear, x0: Array, knots: Array, pushes: Array, uncertainty: Uncertainty
) -> Array:
    """The standard errors of the means that `forced` gives, to within a few percent.

    The means' slopes in the terms follow the drift too, forced by the mean itself. Taking that as
    constant in each of some pieces saves a matrix function for every term.
    """
    (scaled, scale), (rows, columns, *moves, _) = process.balanced(), uncertainty
    p, blank = len(x0), jnp.zeros((len(x0), len(rows)), x0.dtype)

    def advance(state: tuple[Array, Array], item: tuple[Array, Array]) -> tuple:
        step = item[0] / PIECES
        generator = jnp.hstack([step * scaled.drift, jnp.eye(p, dtype=x0.dtype)])
        carry, average = jnp.split(expm(jnp.pad(generator, ((0, p), (0, 0))))[:p], 2, axis=1)
        shift = step * average @ (scaled.intercept + item[1] / scale)

        def piece(_: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
            later = carry @ state[0] + shift
            force = moves[0] * (scale * (state[0] + later) / 2)[columns] + moves[1]
            return later, carry @ state[1] + step * average[:, rows] * force / scale[rows]

        state = lax.fori_loop(0, PIECES, piece, state)
        return state, scale * uncertainty.se(state[1])

    return lax.scan(advance, (x0 / scale, blank), (jnp.diff(knots, prepend=0), pushes))[1]


@jax.jit
@precise
def total_effects(
    drift: Array, held: Array, causes: Array, uncertainty: Uncertainty | None
) -> tuple[Array, Array, Array]:
    """`-B_ff^-1 B_fj` for each cause j and the others f, its errors, and whether it exists."""
    scale, p = balance(drift), len(drift)
    scaled = drift * scale / scale[:, None]

    def column(j: Array) -> tuple[Array, Array, Array]:
        own = jnp.arange(p) == j
        moved = downstream(drift, own) & ~own
        # An unstable part that the cause does not reach is no obstacle.
        free = jnp.where(stable_block(scaled, ~own & ~held)[1], ~own & ~held, moved)
        block, stable = stable_block(scaled, free)
        inverse = jnp.where(free[:, None] & free, jnp.linalg.inv(block), 0) * scale[:, None] / scale
        effect = _zero_outside(moved, -inverse @ drift[:, j]) + own
        se = jnp.zeros_like(effect)
        if uncertainty is not None:
            rows, columns, moves = uncertainty[:3]
            se = jnp.where(moved, uncertainty.se(inverse[:, rows] * effect[columns] * moves), 0)
        return *(jnp.where(stable | ~moved, x, jnp.nan) for x in (effect, se)), stable  # pyright: ignore

    effects, errors, stable = lax.map(column, causes)
    return effects.T, errors.T, stable
