"""Bootstrap resamples, as the number of times that each row is drawn."""

import jax
import jax.numpy as jnp
from jax import Array


def block_counts(key: Array, size: int, rows: Array | int, length: Array | int) -> Array:
    """A circular block bootstrap of the first `rows` of `size`; the rest are padding."""
    block, offset = jnp.divmod(places := jnp.arange(size), length)
    drawn = (jax.random.randint(key, (size,), 0, rows)[block] + offset) % rows
    return jnp.bincount(drawn, (places < rows).astype(int), length=size)


def unit_counts(key: Array, present: Array) -> Array:
    """As many draws as there are `present` units, from among those."""
    size, count = len(present), present.sum()
    drawn = jnp.where(jnp.arange(size) < count, jax.random.randint(key, (size,), 0, count), size)
    return present * jnp.bincount(drawn, length=size + 1)[jnp.cumsum(present) - 1]
