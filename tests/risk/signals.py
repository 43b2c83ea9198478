"""Twenty means of 10 among 480 of zero, and two ways to threshold them."""

import jax
import jax.numpy as jnp
import numpy as np

KEY = jax.random.key(0)
MEANS = np.r_[np.full(20, 10.0), np.zeros(480)]


def soft(level, y):
    return jnp.sign(y) * jnp.maximum(jnp.abs(y) - level, 0)


def hard(level, y):
    return jnp.where(jnp.abs(y) > level, y, 0)


def draws(mean, count, seed=0):
    return mean + np.random.default_rng(seed).standard_normal((count, *np.shape(mean)))


def over_draws(function, mean, count):
    """`function(y, key)` on independent draws, as NumPy arrays."""
    items = draws(mean, count), jax.random.split(KEY, count)
    return jax.device_get(jax.lax.map(lambda item: function(*item), items))


def assert_mean(values, expected, slack=0.0):
    """Within four standard errors, plus a share of the expected value."""
    error = 4 * np.std(values, axis=0) / len(values) ** 0.5 + slack * np.abs(expected)
    assert np.all(np.abs(np.mean(values, axis=0) - expected) <= error), (np.mean(values, 0), error)
