"""Robust losses, as the signed roots of twice the loss, so that a fit stays a sum of squares."""

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from sokolstat.core.linalg import sums_of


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
    counts, whole = counts.ravel(), np.dtype(f"int{8 * sizes.dtype.itemsize}")
    # Bisection on the bits needs only sums, where a sort would gather sharded rows.
    bits, half = lax.bitcast_convert_type(lax.stop_gradient(sizes), whole), counts.sum() / 2

    def refine(place: Array, middle: Array) -> Array:
        trial = middle | (1 << (8 * whole.itemsize - 2 - place)).astype(whole)
        below = sums_of([jnp.where(bits < side, counts, 0) for side in trial])
        return jnp.where(jnp.stack([below[0] < half, below[1] <= half]), trial, middle)

    middle = lax.fori_loop(0, 8 * whole.itemsize - 1, refine, np.zeros(2, whole))
    # The nearest entry carries the derivative. The compiler may round it differently here.
    gaps = jnp.abs(sizes - lax.bitcast_convert_type(middle, sizes.dtype)[:, None])
    nearest = jnp.argmin(jnp.where(counts > 0, gaps, jnp.inf), axis=1, keepdims=True)
    return jnp.where(jnp.arange(len(sizes)) == nearest, sizes, 0).sum() / (2 * 0.6745)
