"""Robust losses, as the signed roots of twice the loss, so that a fit stays a sum of squares."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array


def _huber(u: Array) -> Array:
    inside = jnp.abs(u) <= 1
    return jnp.where(inside, u, jnp.sign(u) * jnp.sqrt(2 * jnp.where(inside, 1, jnp.abs(u)) - 1))


def _soft_l1(u: Array) -> Array:
    return u * jnp.sqrt(2 / (1 + jnp.sqrt(1 + u**2)))


def _cauchy(u: Array) -> Array:
    near = u**2 < 1e-4
    z = jnp.where(near, 1, u**2)
    return u * jnp.sqrt(jnp.where(near, 1 - u**2 / 2 + u**4 / 3 - u**6 / 4, jnp.log1p(z) / z))


def _bisquare(u: Array) -> Array:
    u = jnp.clip(u, -1, 1)
    return u * jnp.sqrt(1 - u**2 + u**4 / 3)


# Each with the width, in units of the scale, that is 95% efficient for normal noise.
ROBUST: dict[str, tuple[Callable[[Array], Array], float]] = {
    "huber": (_huber, 1.345),
    "soft_l1": (_soft_l1, 1.287),
    "cauchy": (_cauchy, 2.385),
    "bisquare": (_bisquare, 4.685),
}
LOSSES = ("squares", *ROBUST)


def median_scale(residuals: Array, counts: Array) -> Array:
    """The median absolute residual over 0.6745, as in R's `rlm`, with each repeated by `counts`."""
    sizes = jnp.abs(residuals).ravel()
    order = jnp.argsort(sizes)
    seen = jnp.cumsum(counts.ravel()[order])
    middle = jnp.stack([(2 * seen < seen[-1]).sum(), (2 * seen <= seen[-1]).sum()])
    return sizes[order[middle]].mean() / 0.6745
