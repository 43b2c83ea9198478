"""The trace of an estimator's Jacobian: exact, or from random signs."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from sokolstat.core.loops import total
from sokolstat.core.options import count, require_key
from sokolstat.risk.estimator import Estimator
from sokolstat.risk.noise import Noise

EXACT = 2048  # entries up to which the trace is exact by default
EXACT_WITHOUT_KEY = 10_000


class Sums(NamedTuple):
    """Estimates of df and of the summed covariance of y with its fit, on a last axis."""

    value: Array
    variance: Array  # from random draws, for this y


def probes_for(size: int, probes: Any, key: Any) -> int | None:
    """The number of probes, or None for the exact trace."""
    if isinstance(probes, str) and probes == "exact":
        return None
    if probes is None and size <= (EXACT_WITHOUT_KEY if key is None else EXACT):
        return None
    require_key(key, f'Unless probes="exact", the trace over {size} entries is random, so it')
    return int(np.clip(2**21 // size, 2, 128)) if probes is None else count(probes, "probes", 2)


def random_signs(key: Array, size: int, dtype: Any) -> Array:
    """One random bit each, where `jax.random.rademacher` would draw a whole number."""
    words = jax.random.bits(key, (-(-size // 32), 1), jnp.uint32)
    return (words >> jnp.arange(32, dtype=jnp.uint32) & 1).reshape(-1)[:size].astype(dtype) * 2 - 1


def traces(
    estimator: Estimator, y: Array, noise: Noise, probes: int | None, key: Array | None
) -> tuple[Sums, Array]:
    """tr(J) and tr(C J) for the noise covariance C, and the squared Frobenius norm of L' J L."""
    turns, one = probes or y.size, jnp.ones((), y.dtype)
    # With one scale for all entries, one trace serves for both.
    plain, level = (noise, one) if noise.root.ndim else (Noise(one), noise.root)
    batches = -(-turns // estimator.room)
    index = jnp.arange(batches * -(-turns // batches)).reshape(batches, -1)

    def probe(k: Array) -> tuple:
        if key is None or probes is None:
            white = jax.nn.one_hot(k, y.size, dtype=y.dtype)
        else:
            white = random_signs(jax.random.fold_in(key, k), y.size, y.dtype) * (k < probes)
        views = plain.views(estimator.image(y, plain.colour(white)))
        terms = [white * view for view in (views if noise.root.ndim else views[:1])]
        squares = jnp.stack([jnp.sum(x**2) for x in (*terms, views[1])])
        return terms if probes else list(map(jnp.sum, terms)), squares

    @jax.checkpoint
    def batch(index: Array) -> tuple:
        return jax.tree.map(lambda x: x.sum(axis=0), jax.vmap(probe)(index))

    sums, squares = total(batch, index)
    value, variance = jnp.stack(list(map(jnp.sum, sums))), jnp.zeros(1, y.dtype)
    if probes:
        # Entry by entry, two probes already give a precise variance. Doubled, it is that of their
        # sum if J is symmetric, and a bound otherwise.
        scatter = squares[:-1] - jnp.stack([jnp.sum(x**2) for x in sums]) / probes
        variance = 2 * jnp.maximum(scatter, 0) / (probes - 1)
    gains, count = jnp.stack([jnp.ones_like(level), level**2]), probes or 1
    return Sums(gains * value / count, gains**2 * variance / count), level**4 * squares[-1] / count
