"""Gaussian noise with one scale, a scale for each entry, or a full covariance."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.linalg import solve_triangular

from sokolstat.core import frames
from sokolstat.core.loops import is_traced
from sokolstat.core.options import positive
from sokolstat.core.precision import as_float, require

RESOLUTION = 100  # roundings of y that the noise must exceed


class Noise(NamedTuple):
    """The covariance is L L', where `root` is L, its diagonal, or its one diagonal value."""

    root: Array

    @property
    def scales(self) -> Array:
        return jnp.linalg.norm(self.root, axis=1) if self.root.ndim == 2 else self.root

    def total(self, size: int) -> Array:
        """The trace of the covariance."""
        return (self.root**2).sum() * (1 if self.root.ndim else size)

    def colour(self, white: Array) -> Array:
        return self.root @ white if self.root.ndim == 2 else self.root * white

    def views(self, x: Array) -> tuple[Array, Array]:
        """`L^-1 x` and `L' x`. Against white noise, they give df and the covariance with y."""
        if self.root.ndim == 2:
            return solve_triangular(self.root, x, lower=True), x @ self.root
        return x / self.root, x * self.root

    def duals(self, white: Array) -> Array:
        """The transpose of `views`, stacked."""
        if self.root.ndim == 2:
            return jnp.stack(
                [solve_triangular(self.root, white, lower=True, trans=1), self.root @ white]
            )
        return jnp.stack(self.views(white))

    def suits(self, y: Array) -> Array:
        """Whether both are finite, and the noise is not lost in the rounding of `y`."""
        floor = RESOLUTION * jnp.finfo(y.dtype).eps * jnp.abs(y)
        return ((self.scales > floor) & (self.scales < jnp.inf)).all()


def read_noise(y: Any, sigma: Any, noise_cov: Any) -> Noise:
    """The noise of the flattened `y`."""
    if (sigma is None) == (noise_cov is None):
        raise ValueError("Give either sigma, the noise's standard deviation, or noise_cov=.")
    if noise_cov is not None:
        noise_cov = frames.as_numbers(noise_cov, "noise_cov")
        return Noise(_factor(as_float(noise_cov, "noise_cov", y.dtype), y.size))
    sigma = positive(frames.as_numbers(sigma, "sigma"), "sigma", y.dtype)
    if sigma.size == 1:
        return Noise(sigma.reshape(()))
    if sigma.ndim != y.ndim or any(
        a not in (1, b) for a, b in zip(sigma.shape, y.shape, strict=True)
    ):
        raise ValueError(
            f"sigma has shape {sigma.shape}, but y has shape {y.shape}. Give one number, or y's "
            "shape with 1 for any shared axis. A covariance matrix goes in noise_cov=."
        )
    xp: Any = jnp if is_traced(sigma) else np
    return Noise(xp.broadcast_to(sigma, y.shape).reshape(-1))


def _factor(covariance: Any, size: int) -> Any:
    if covariance.shape != (size, size):
        raise ValueError(
            f"noise_cov must be {size} by {size}, a row for each entry of the flattened y; got "
            f"shape {covariance.shape}."
        )
    if is_traced(covariance):
        return jnp.linalg.cholesky(covariance)
    require(covariance, "noise_cov", np.isfinite, "finite")
    scale = np.sqrt(np.abs(np.diag(covariance)))
    slack = np.finfo(covariance.dtype).eps ** 0.4 * np.outer(scale, scale)
    require(covariance, "noise_cov", lambda c: np.abs(c - c.T) <= slack, "symmetric")
    try:
        return np.linalg.cholesky(covariance)
    except np.linalg.LinAlgError:
        raise ValueError("noise_cov must be positive definite.") from None


def one_scale(sigma: Any, dtype: Any) -> Any:
    """`sigma`, for a method that needs it to be the same for every entry."""
    sigma = positive(sigma, "sigma", dtype)
    if sigma.ndim:
        raise ValueError(f"sigma must be one number here, got shape {sigma.shape}.")
    return sigma
