"""Random numbers for inner loops. In float64 they come from SplitMix64, seeded by the key.

JAX's generator is a loop of its own on a CPU, which costs more than most of what it serves here.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax


def _mixed(seed: Array, counter: Array) -> Array:
    bits = seed + counter * np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> 27)) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> 31)


def normal(key: Array, shape: tuple[int, ...], dtype: Any) -> Array:
    """Standard normal draws in single precision, for a simulation in `dtype`."""
    if dtype == np.float32:
        return jax.random.normal(key, shape, dtype)
    bits = _mixed(jax.random.bits(key, (), np.uint64), lax.iota(np.uint64, math.prod(shape)))
    odd = ((bits >> 39).astype(np.int32) | 1) - 2**24
    return (2**0.5 * lax.erf_inv(odd.astype(np.float32) * 2.0**-24)).reshape(shape)


def stream(key: Array, dtype: Any) -> Array:
    """The first state for `uniforms`."""
    return key if dtype == np.float32 else jax.random.bits(key, (), np.uint64)


def uniforms(state: Array, count: int, dtype: Any) -> tuple[Array, Array]:
    """The next state, and a few draws from [0, 1)."""
    if dtype == np.float32:
        state, key = jax.random.split(state)
        return state, jax.random.uniform(key, (count,), dtype)
    bits = _mixed(state, jnp.arange(count, dtype=np.uint64))
    following = state + np.uint64(count * 0x9E3779B97F4A7C15 % 2**64)
    return following, (bits >> 11).astype(np.int64).astype(dtype) * 2.0**-53
