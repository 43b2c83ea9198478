"""Stein's degrees of freedom of an l1-penalised least-squares fit (Hansen and Sokol, 2014).

On the entries that are free to move, `df = tr(J^-1 G)`, where J is the Hessian of the loss and
G its Gauss-Newton part. With noise that is not white, the covariance of the data with their fit
is `tr(J^-1 N)`, where N is G with the noise covariance between its two derivative factors.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from sokolstat.core.linalg import conjugate_gradient, inverse

EXACT_SIZES = (128, 192, 288, 416, 576, 768, 1024)
PROBES = 4


class Curvature(Protocol):
    """The matrices J, G and N at one point."""

    @property
    def diagonal(self) -> Array:
        """Approximates that of J."""
        ...

    def hessian(self, direction: Array) -> Array: ...

    def push(self, direction: Array) -> Array:
        """The change in the fitted values along a direction."""
        ...

    def weigh(self, change: Array) -> Array:
        """The middle factors of G and N, applied to a change in the fitted values."""
        ...

    def blocks(self, index: Array) -> tuple[Array, Array, Array]:
        """J, G and N on the flat positions `index`."""
        ...


@dataclass(frozen=True)
class Autodiff:
    """The curvature of any `loss(fitted(x))` at `x`."""

    fitted: Callable[[Array], Array]
    loss: Callable[[Array], Array]  # quadratic
    noise: Callable[[Array], Array]  # applies the covariance of the loss's gradient
    x: Array
    diagonal: Array

    def hessian(self, direction: Array) -> Array:
        gradient = jax.grad(lambda x: self.loss(self.fitted(x)))
        return jax.jvp(gradient, (self.x,), (direction,))[1]

    def push(self, direction: Array) -> Array:
        return jax.jvp(self.fitted, (self.x,), (direction,))[1]

    def weigh(self, change: Array) -> Array:
        curved = jax.jvp(jax.grad(self.loss), (jnp.zeros_like(change),), (change,))[1]
        return jnp.stack([curved, self.noise(change)])

    def blocks(self, index: Array) -> tuple[Array, Array, Array]:
        basis = jax.nn.one_hot(index, self.x.size, dtype=self.x.dtype).reshape(-1, *self.x.shape)
        hessian = jax.vmap(self.hessian)(basis).reshape(len(index), -1)[:, index]
        changes = jax.vmap(self.push)(basis)
        weighed = jax.vmap(self.weigh)(changes).reshape(len(index), 2, -1)
        gram, noise = jnp.einsum("ir,jkr->kij", changes.reshape(len(index), -1), weighed)
        return hessian, gram, noise


class Traces(NamedTuple):
    df: Array
    covariance: Array  # tr(J^-1 N)
    df_se: Array  # zero where the trace is exact


def positions(mask: Array, size: int) -> tuple[Array, Array]:
    """The flat positions of `mask`, padded to `size`, and which of them are real."""
    return jnp.flatnonzero(mask, size=size, fill_value=0), jnp.arange(size) < mask.sum()


def exact_traces(curvature: Curvature, free: Array, size: int) -> Traces:
    """The traces from dense blocks, for at most `size` free entries."""
    index, real = positions(free, size)
    hessian, gram, noise = curvature.blocks(index)
    solved = inverse(hessian, real)
    return Traces(jnp.vdot(solved, gram), jnp.vdot(solved, noise), jnp.zeros((), hessian.dtype))


def probed_traces(curvature: Curvature, free: Array) -> Traces:
    """Hutchinson's estimate. The signs are fixed, so that it varies smoothly along a path."""
    diagonal = lax.stop_gradient(curvature.diagonal)
    signs = np.random.default_rng(0).choice(np.array([-1, 1], np.int8), (PROBES, *free.shape))

    def hessian(direction: Array) -> Array:
        return jnp.where(free, curvature.hessian(direction), 0)

    def probe(signs: Array) -> Array:
        direction = jnp.where(free, signs * lax.rsqrt(diagonal), 0)
        # The residual is orthogonal to the probe, so a loose solve errs only at second order.
        solved = conjugate_gradient(hessian, diagonal * direction, diagonal, tolerance=0.02)
        left, right = jax.vmap(curvature.push)(jnp.stack([jnp.where(free, solved, 0), direction]))
        return curvature.weigh(right).reshape(2, -1) @ left.ravel()

    df, covariance = jax.vmap(probe)(jnp.asarray(signs)).T
    return Traces(df.mean(), covariance.mean(), lax.stop_gradient(df).std(ddof=1) / PROBES**0.5)


def traces(curvature: Curvature, free: Array) -> Traces:
    """Exact up to 1,024 free entries, at a cost that follows their number; probed beyond."""
    sizes = sorted({min(size, free.size) for size in EXACT_SIZES})
    branches = [partial(exact_traces, curvature, free, size) for size in sizes]
    if free.size > sizes[-1]:
        branches.append(partial(probed_traces, curvature, free))
    return lax.switch((free.sum() > np.array(sizes)).sum(), branches)


def constraint_df(curvature: Curvature, free: Array, normal: Array) -> Array:
    """What holding the fit to a surface with this `normal` takes from df: about one."""
    diagonal = lax.stop_gradient(curvature.diagonal)

    def hessian(direction: Array) -> Array:
        image = curvature.hessian(jnp.where(free, direction, 0))
        return jnp.where(free, image, diagonal * direction)

    solved = conjugate_gradient(hessian, normal, diagonal)
    change, length = curvature.push(solved), jnp.vdot(normal, solved)
    return jnp.vdot(change, curvature.weigh(change)[0]) / jnp.where(normal.any(), length, 1)
