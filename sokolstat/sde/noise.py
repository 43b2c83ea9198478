"""The Levy processes that drive an SDE. None is compensated, and a coefficient sets its scale."""

import abc
import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from sokolstat.core.draws import normal
from sokolstat.core.loops import is_traced, march, without_derivative
from sokolstat.core.precision import as_float, require
from sokolstat.core.staging import stage

ROUNDS = 16  # derivatives in the jumps' sizes allow this many for each path and step, on average
DRAWS = 4096  # of jumps, to compare two laws
_WHOLE = (
    "A path has no derivative in the rate of its jumps or in the times, since its number of jumps "
    "is whole. Take differences with one key, or use jax.lax.stop_gradient."
)


def _parameter(value: Any, name: str, holds: Callable, demand: str) -> Any:
    value = as_float(value, name, jax.dtypes.canonicalize_dtype(float))
    if value.ndim:
        raise ValueError(f"{name} must be one number, got shape {value.shape}.")
    require(value, name, holds, demand)
    return value


class Levy(eqx.Module):
    """A pure-jump process. Each column of its coefficient gets an independent copy."""

    def staged(self, columns: int, dtype: np.dtype) -> Self:
        return jax.tree.map(lambda x: x.astype(dtype), self)

    @abc.abstractmethod
    def valid(self) -> Array: ...

    @abc.abstractmethod
    def increments(self, key: Array, dt: Array, shape: tuple[int, int]) -> Array:
        """Over a time `dt`, for `shape = (columns, paths)`."""

    @abc.abstractmethod
    def exponent(self, u: Array, key: Array) -> Array:
        """Draws whose mean is `log E exp(i u Z_1)`, for each row of `u`; one if that is exact."""

    def sizes(self, key: Array, shape: tuple[int, int]) -> Array:
        """Draws of single jumps; or a typical size, where there are infinitely many."""
        return jax.random.rademacher(key, shape)

    def intensity(self) -> Array | float:
        """The rate behind each draw of `exponent`, if it is a sample."""
        return 0.0


class Gamma(Levy):
    """Infinitely many positive jumps: `Z_t` is gamma with shape `shape * t` and scale one."""

    shape: Array

    def __init__(self, shape: Any) -> None:
        self.shape = _parameter(shape, "shape", lambda x: (x > 0) & (x < np.inf), "positive")

    def valid(self) -> Array:
        return (self.shape > 0) & (self.shape < jnp.inf)

    def increments(self, key: Array, dt: Array, shape: tuple[int, int]) -> Array:
        (first, second), size = jax.random.split(key), self.shape * dt
        size = jnp.where((size > 0) & (size < jnp.inf), size, 1)  # the status reports the rest
        shrink = jnp.exp(-jax.random.exponential(second, shape, dt.dtype) / size)
        return shrink * _gamma(shape, first, size + 1)

    def exponent(self, u: Array, key: Array) -> Array:
        return -self.shape * jnp.log(1 - 1j * u).sum(axis=1, keepdims=True)


class Stable(Levy):
    """Symmetric jumps with infinite variance: `E exp(i u Z_t) = exp(-t |u|^alpha)`."""

    alpha: Array

    def __init__(self, alpha: Any) -> None:
        self.alpha = _parameter(alpha, "alpha", lambda x: (x > 0) & (x < 2), "between 0 and 2")

    def valid(self) -> Array:
        return (self.alpha > 0) & (self.alpha < 2)

    def increments(self, key: Array, dt: Array, shape: tuple[int, int]) -> Array:
        # Chambers, Mallows and Stuck's transformation.
        edge, a = jnp.finfo(dt.dtype).eps, self.alpha
        first, second = jax.random.uniform(key, (2, *shape), dt.dtype, edge, 1 - edge)
        angle, wait = np.pi * (first - 0.5), -jnp.log(second)
        size = jnp.log(dt / jnp.cos(angle)) + (1 - a) * jnp.log(jnp.cos((1 - a) * angle) / wait)
        return jnp.sin(a * angle) * jnp.exp(size / a)

    def exponent(self, u: Array, key: Array) -> Array:
        return -(jnp.abs(u) ** self.alpha).sum(axis=1, keepdims=True)


class CompoundPoisson(Levy):
    """Jumps at a `rate`, each of size `sample(key)`.

    If that is one number, each column of the coefficient jumps at its own times. If it is a vector
    with an entry for each column, they jump together. Paths have no derivative in the rate.
    """

    rate: Array
    sample: Any

    def __init__(self, rate: Any, sample: Callable) -> None:
        if not callable(sample):
            raise ValueError("sample must be a function of a key, such as jax.random.normal.")
        self.rate = _parameter(rate, "rate", lambda x: (x >= 0) & (x < np.inf), "finite and >= 0")
        self.sample = sample

    def staged(self, columns: int, dtype: np.dtype) -> Self:
        sample = stage(self.sample, _Jump(dtype), jax.eval_shape(jax.random.key, 0))
        if sample.result.shape not in ((), (columns,)):
            raise ValueError(
                f"sample must return one number, or one for each of the coefficient's {columns} "
                f"columns, but returns shape {sample.result.shape}."
            )
        return type(self)(self.rate.astype(dtype), sample)

    def valid(self) -> Array:
        return (self.rate >= 0) & (self.rate < jnp.inf)

    def sizes(self, key: Array, shape: tuple[int, int]) -> Array:
        key = jax.random.wrap_key_data(jax.random.bits(key, _key_shape(), np.uint32))
        if self.sample.result.ndim:
            return jax.vmap(self.sample, out_axes=1)(jax.random.split(key, shape[1]))
        return jax.vmap(jax.vmap(self.sample))(jax.random.split(key, shape))

    def increments(self, key: Array, dt: Array, shape: tuple[int, int]) -> Array:
        timing, sizing = jax.random.split(key)
        mean = without_derivative(_WHOLE, jnp.where(self.valid(), self.rate * dt, 0))
        # Most paths do not jump, so the jumps of all are counted and then dealt out among them.
        cells = math.prod(shape[self.sample.result.ndim :])
        parts = -(-cells // 1024)  # JAX's sampler is of single precision, so its mean is kept small
        count = jax.random.poisson(timing, mean * (cells / parts), (parts,)).sum()
        batch, zero = max(cells // ROUNDS, 16), jnp.zeros(shape, dt.dtype)
        deal = functools.partial(_deal, batch)
        return march(deal, ROUNDS, -(-count // batch), zero, self, count, sizing)

    def exponent(self, u: Array, key: Array) -> Array:
        sizes = self.sizes(key, (u.shape[1], DRAWS))
        if self.sample.result.ndim:
            return self.rate * jnp.expm1(1j * u @ sizes)
        return self.rate * jnp.expm1(1j * u[:, :, None] * sizes).sum(axis=1)

    def intensity(self) -> Array:
        return self.rate


def _key_shape() -> tuple:
    """Of the default kind of key, for which samplers are staged."""
    return jax.eval_shape(lambda: jax.random.key_data(jax.random.key(0))).shape


def _deal(batch: int, k: Array, total: Array, process: Any, count: Array, key: Array) -> Array:
    """Add the k-th batch of `count` jumps, each to a random path."""
    sizing, across, along = jax.random.split(jax.random.fold_in(key, k), 3)
    together, real = process.sample.result.ndim, k * batch + jnp.arange(batch) < count
    sizes = jnp.where(real, process.sizes(sizing, (len(total) if together else 1, batch)), 0)
    paths = jax.random.randint(along, (batch,), 0, total.shape[1], np.int32)
    if together:
        return total.at[:, paths].add(sizes)
    return total.at[jax.random.randint(across, (batch,), 0, len(total), np.int32), paths].add(
        sizes[0]
    )


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _gamma(shape: tuple[int, int], key: Array, a: Array) -> Array:
    """Marsaglia and Tsang's draws for `a >= 1`, all at once: JAX's take one at a time on a CPU."""
    centre = a - 1 / 3

    def retry(state: tuple[Array, Array]) -> tuple[Array, Array]:
        key, first, second = jax.random.split(state[0], 3)
        x, slack = normal(first, shape, a.dtype), jax.random.exponential(second, shape, np.float32)
        x = x.astype(a.dtype)
        cube = (1 + x * lax.rsqrt(9 * centre)) ** 3
        good = x**2 / 2 + centre * (1 - cube + jnp.log(cube)) + slack > 0
        return key, jnp.where(good & (state[1] < 0), centre * cube, state[1])

    start = key, jnp.full(shape, -1, a.dtype)
    return lax.while_loop(lambda state: (state[1] < 0).any(), retry, start)[1]


@_gamma.defjvp
def _gamma_jvp(shape: tuple[int, int], primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    draws = _gamma(shape, *primals)
    slopes = lax.random_gamma_grad(jnp.full_like(draws, primals[1]), draws)  # pyright: ignore
    return draws, slopes * tangents[1]


@dataclasses.dataclass(frozen=True)
class _Jump:
    dtype: np.dtype

    def __call__(self, sample: Callable, key: Array) -> Array:
        first, second = sample(key), sample(key)
        if not is_traced(first) and not np.array_equal(first, second):
            raise ValueError("sample must draw from its key with jax.random, and not with NumPy.")
        return jnp.asarray(first, self.dtype)
