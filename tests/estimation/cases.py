"""One curve and its data, shared so that the tests compile little."""

import jax.numpy as jnp
import numpy as np

X = np.linspace(0, 4, 40)
TRUTH = np.array([3.0, 0.8, 1.0])
START = np.array([1.0, 1.5, 0.0])


def decay(b, x):
    return b[0] * jnp.exp(-b[1] * x) + b[2]


def numpy_decay(x, *b):
    return b[0] * np.exp(-b[1] * x) + b[2]


def noisy(seed=0, sd=0.1):
    return numpy_decay(X, *TRUTH) + sd * np.random.default_rng(seed).standard_normal(len(X))


Y = noisy()
TIGHT = {"xtol": 1e-15, "ftol": 1e-15, "gtol": 1e-15}
