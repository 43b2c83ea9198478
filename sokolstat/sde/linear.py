"""The exact Gaussian law of `dX = (drift X + intercept) dt + sigma dW`."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from sokolstat.core.expm import balance, expm, gramian, is_stable
from sokolstat.core.linalg import correlation


class Linear(NamedTuple):
    drift: Array
    intercept: Array
    noise_cov: Array

    def balanced(self) -> tuple["Linear", Array]:
        """The process of `X / scale`, and that scale."""
        d = balance(self.drift)
        drift = self.drift * d / d[:, None]
        return Linear(drift, self.intercept / d, self.noise_cov / jnp.outer(d, d)), d

    def step(self, t: Array) -> tuple[Array, Array, Array]:
        """After a time t, X is Gaussian with mean `carry @ x + shift` and this covariance."""
        p = len(self.drift)
        push = t * self.intercept
        size = lax.stop_gradient(jnp.abs(push).max() + ~push.any())
        generator = jnp.pad(jnp.column_stack([t * self.drift, push / size]), ((0, 1), (0, 0)))
        top = expm(generator)[:p]
        return top[:, :p], size * top[:, p], t * gramian(t * self.drift, self.noise_cov)


@jax.jit
def moments(process: Linear, x0: Array, times: Array) -> tuple[Array, Array]:
    process, scale = process.balanced()

    def at(t: Array) -> tuple[Array, Array]:
        carry, shift, covariance = process.step(t)
        return scale * (carry @ (x0 / scale) + shift), covariance * jnp.outer(scale, scale)

    return lax.map(at, times)


@jax.jit
def pushed(process: Linear, start: tuple[Array, Array], knots: Array, pushes: Array) -> tuple:
    """The moments at increasing `knots` from a Gaussian start, with a push up to each knot."""
    process, scale = process.balanced()
    scales = jnp.outer(scale, scale)

    def advance(law: tuple[Array, Array], item: tuple[Array, Array]) -> tuple:
        carry, shift, noise = process._replace(intercept=process.intercept + item[1]).step(item[0])
        mean, covariance = carry @ law[0] + shift, carry @ law[1] @ carry.T + noise
        return (mean, covariance), (mean * scale, covariance * scales)

    items = jnp.diff(knots, prepend=0), pushes / scale
    return lax.scan(advance, (start[0] / scale, start[1] / scales), items)[1]


@jax.jit
def limit(process: Linear, held: Array, levels: Array) -> tuple[Array, Array]:
    """The long-run mean and covariance; NaN unless the variables left free are stable."""
    (drift, intercept, noise_cov), scale = process.balanced()
    # A held variable acts like one that is pulled to its level without noise.
    rate = lax.stop_gradient(jnp.abs(drift).max() + ~drift.any())
    drift = drift - jnp.diag(rate * held)
    intercept = jnp.where(held, rate * levels / scale, intercept)
    stable = is_stable(drift)
    drift = jnp.where(stable, drift, -rate * jnp.eye(len(drift), dtype=drift.dtype))
    horizon = 2.0 ** min(jnp.finfo(drift.dtype).nmant, 38) / rate / len(drift)
    covariance = horizon * gramian(horizon * drift, noise_cov) * jnp.outer(scale, scale)
    mean = -scale * jnp.linalg.solve(drift, intercept)
    return jnp.where(stable, mean, jnp.nan), jnp.where(stable, covariance, jnp.nan)


def root(covariance: Array) -> Array:
    """A square root that tolerates variables without noise of their own."""
    matrix, scale = correlation(covariance)
    nudge = 8 * len(matrix) * jnp.finfo(matrix.dtype).eps
    return scale[:, None] * jnp.linalg.cholesky(matrix + jnp.diag(jnp.full_like(scale, nudge)))


@partial(jax.jit, static_argnums=4)
def simulate(process: Linear, x0: Array, steps: Array, key: Array, regular: bool) -> Array:
    process, scale = process.balanced()

    def law(step: Array) -> tuple[Array, Array, Array]:
        carry, shift, covariance = process.step(step)
        return carry, shift, root(covariance)

    shared = law(steps.mean()) if regular else None

    def advance(x: Array, item: tuple[Array, Array]) -> tuple[Array, Array]:
        carry, shift, spread = shared or law(item[0])
        x = carry @ x + shift + spread @ item[1]
        return x, scale * x

    shocks = jax.random.normal(key, (len(steps), len(x0)), x0.dtype)
    later = lax.scan(jax.checkpoint(advance), x0 / scale, (steps, shocks))[1]
    return jnp.vstack([x0, later])
