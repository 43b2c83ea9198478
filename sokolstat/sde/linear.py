"""The exact Gaussian law of `dX = (drift X + intercept) dt + sigma dW`."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from sokolstat.core.devices import precise
from sokolstat.core.expm import balance, expm, gramian, is_stable
from sokolstat.core.linalg import correlation


class Linear(NamedTuple):
    drift: Array
    intercept: Array
    noise_cov: Array

    def balanced(self) -> tuple[Linear, Array]:
        """The process of `X / scale`, and that scale."""
        d = balance(self.drift)
        drift = self.drift * d / d[:, None]
        return Linear(drift, self.intercept / d, self.noise_cov / jnp.outer(d, d)), d

    def holding(self, held: Array) -> Linear:
        """The process in which these variables do not move."""
        return Linear(
            jnp.where(held[:, None], 0, self.drift),
            jnp.where(held, 0, self.intercept),
            jnp.where(held[:, None] | held, 0, self.noise_cov),
        )

    def flow(self, t: Array) -> tuple[Array, Array]:
        """After a time t, the mean is `carry @ x + shift`."""
        p = len(self.drift)
        push = t * self.intercept
        size = lax.stop_gradient(jnp.abs(push).max() + ~push.any())
        generator = jnp.pad(jnp.column_stack([t * self.drift, push / size]), ((0, 1), (0, 0)))
        top = expm(generator)[:p]
        return top[:, :p], size * top[:, p]

    def step(self, t: Array) -> tuple[Array, Array, Array]:
        """The flow, and the covariance about it."""
        return *self.flow(t), t * gramian(t * self.drift, self.noise_cov)


@jax.jit
@precise
def moments(process: Linear, x0: Array, times: Array) -> tuple[Array, Array]:
    process, scale = process.balanced()

    def at(t: Array) -> tuple[Array, Array]:
        carry, shift, covariance = process.step(t)
        return scale * (carry @ (x0 / scale) + shift), covariance * jnp.outer(scale, scale)

    return lax.map(at, times)


@jax.jit
@precise
def forced(process: Linear, start: tuple[Array, Array], knots: Array, pushes: Array) -> tuple:
    """The moments at increasing `knots` from a Gaussian start, with a push up to each knot."""
    process, scale = process.balanced()
    scales = jnp.outer(scale, scale)

    def advance(law: tuple[Array, Array], item: tuple[Array, Array]) -> tuple:
        carry, shift, noise = process._replace(intercept=process.intercept + item[1]).step(item[0])
        mean, covariance = carry @ law[0] + shift, carry @ law[1] @ carry.T + noise
        return (mean, covariance), (mean * scale, covariance * scales)

    items = jnp.diff(knots, prepend=0), pushes / scale
    return lax.scan(advance, (start[0] / scale, start[1] / scales), items)[1]


def stable_block(drift: Array, free: Array) -> tuple[Array, Array]:
    """The drift among the `free` variables, padded to be invertible, and whether it is stable."""
    block = jnp.where(free[:, None] & free, drift, 0)
    rate = lax.stop_gradient(jnp.abs(block).max() + ~block.any())
    decay = -rate * jnp.eye(len(drift), dtype=drift.dtype)
    block = jnp.where(free[:, None] & free, block, decay)
    stable = is_stable(block)
    return jnp.where(stable, block, decay), stable


def resting(process: Linear, held: Array, levels: Array) -> Array:
    """The long-run mean; NaN unless the variables left free are stable."""
    (drift, intercept, _), scale = process.balanced()
    block, stable = stable_block(drift, ~held)
    push = jnp.where(held, 0, intercept + drift @ jnp.where(held, levels / scale, 0))
    mean = jnp.where(held, levels, -scale * jnp.linalg.solve(block, push))
    return jnp.where(stable, mean, jnp.nan)


@jax.jit
@precise
def limit(process: Linear, held: Array, levels: Array) -> tuple[Array, Array]:
    """The long-run mean and covariance; NaN unless the variables left free are stable."""
    (drift, _, noise_cov), scale = process.balanced()
    block, stable = stable_block(drift, ~held)
    rate = lax.stop_gradient(jnp.abs(block).max())
    horizon = 2.0 ** min(jnp.finfo(drift.dtype).nmant, 38) / rate / len(drift)
    covariance = horizon * gramian(horizon * block, noise_cov) * jnp.outer(scale, scale)
    return resting(process, held, levels), jnp.where(stable, covariance, jnp.nan)


@jax.jit
def root(covariance: Array) -> Array:
    """A square root that tolerates variables without noise of their own."""
    matrix, scale = correlation(covariance)
    nudge = 8 * len(matrix) * jnp.finfo(matrix.dtype).eps
    return scale[:, None] * jnp.linalg.cholesky(matrix + jnp.diag(jnp.full_like(scale, nudge)))


@partial(jax.jit, static_argnums=4)
@precise
def simulate(process: Linear, x0: Array, steps: Array, key: Array, regular: bool) -> Array:
    """A path from each row of `x0`, as (paths, times, variables)."""
    process, scale = process.balanced()

    def law(step: Array) -> tuple[Array, Array, Array]:
        carry, shift, covariance = process.step(step)
        return carry, shift, root(covariance)

    shared = law(steps.mean()) if regular else None

    def advance(x: Array, item: tuple[Array, Array]) -> tuple[Array, Array]:
        carry, shift, spread = shared or law(item[0])
        x = x @ carry.T + shift + item[1] @ spread.T
        return x, scale * x

    shocks = jax.random.normal(key, (len(steps), *x0.shape), x0.dtype)
    later = lax.scan(jax.checkpoint(advance), x0 / scale, (steps, shocks))[1]
    return jnp.concatenate([x0[None], later]).swapaxes(0, 1)
