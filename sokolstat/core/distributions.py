"""Quantiles and tail probabilities that JAX lacks. Infinite degrees of freedom are allowed."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.special import betainc, gammaincc, ndtri

_ASYMPTOTIC = 3e7  # from here the limit errs less than the incomplete beta function


def f_tail(statistic: Array, top: Array | int, bottom: Array) -> Array:
    """The probability that Fisher's F exceeds `statistic`."""
    top, bottom = lax.stop_gradient((jnp.asarray(top, statistic.dtype), bottom))
    finite = bottom < min(_ASYMPTOTIC, jnp.finfo(statistic.dtype).eps ** -0.5)
    bottom, squares = jnp.where(finite, bottom, 1), top * jnp.maximum(statistic, 0)
    exact = betainc(bottom / 2, top / 2, bottom / (bottom + squares))
    return jnp.where(finite, exact, gammaincc(top / 2, squares / 2))


@jax.jit
def normal_cutoff(level: Array) -> Array:
    """The two-sided cutoff. Uncompiled, `ndtri` is dozens of programs."""
    return ndtri((1 + level) / 2)


@jax.jit
def cutoff(level: Array, bottom: Array, top: Array | int = 1) -> Array:
    """`sqrt(top * F)` at `level`: Student's two-sided cutoff, or Scheffe's. Not differentiable."""
    level, bottom, top = lax.stop_gradient((level, bottom, top))

    def halve(step: Array, log: Array) -> Array:
        above = f_tail(jnp.exp(log), top, bottom) > 1 - level
        return log + jnp.where(above, 32, -32) * 0.5 ** step.astype(log.dtype)

    start = jnp.zeros(jnp.shape(level * bottom), level.dtype)
    return jnp.sqrt(top * jnp.exp(lax.fori_loop(0, 50, halve, start))).astype(level.dtype)


def weighted_chi2_tail(statistic: Array, weights: Array) -> Array:
    """The probability that a weighted sum of squared normals exceeds `statistic`.

    Its Laplace transform is inverted along Talbot's contour, with the constants of Trefethen,
    Weideman and Schmelzer (2006).
    """
    count = 16 if statistic.dtype == np.float32 else 64
    angle = np.pi * (np.arange(count // 2) + 0.5) / (count // 2)
    cotangent = 1 / np.tan(0.6407 * angle)
    point = count * (0.5017 * angle * cotangent - 0.6122 + 0.2645j * angle)
    slope = 0.5017 * (cotangent - 0.6407 * angle * (1 + cotangent**2)) + 0.2645j
    point, slope = (x.astype(np.result_type(statistic.dtype, np.complex64)) for x in (point, slope))
    ratios = weights / jnp.maximum(statistic, 1e-30)
    log_transform = -jnp.log(1 + 2 * ratios[:, None] * point).sum(axis=0) / 2
    below = 2 * (jnp.exp(point + log_transform) * slope / point).imag.sum()
    return jnp.clip(1 - below, 0, 1)
