"""Mixed sources and linear acyclic models, and how far an estimate is from them."""

import numpy as np

LAWS = {
    "laplace": lambda rng, shape: rng.laplace(size=shape),
    "uniform": lambda rng, shape: rng.uniform(-2, 2, shape),
    "exponential": lambda rng, shape: rng.exponential(size=shape),
    "t5": lambda rng, shape: rng.standard_t(5, shape),
    "gaussian": lambda rng, shape: rng.normal(size=shape),
    "binary": lambda rng, shape: np.sign(rng.normal(size=shape)),
    # Skewed, with the kurtosis of a Gaussian.
    "skewed": lambda rng, shape: (rng.random(shape) < 0.2113) + 0.05 * rng.normal(size=shape),
}


def mixture(seed, laws, n):
    """The data and their mixing matrix."""
    rng = np.random.default_rng(seed)
    mixing = rng.normal(size=(len(laws), len(laws)))
    return np.column_stack([LAWS[law](rng, n) for law in laws]) @ mixing.T, mixing


def amari(unmixing, mixing):
    shares = np.abs(np.asarray(unmixing) @ mixing)
    excess = [(shares.sum(axis) / shares.max(axis) - 1).sum() for axis in (0, 1)]
    return sum(excess) / (2 * len(shares) * (len(shares) - 1))


def acyclic(seed, p, n, law="uniform", parents=1.5, spread=0.0):
    """The data and their effects, with columns shuffled and in units up to `10 ** spread` apart."""
    rng = np.random.default_rng(seed)
    effects = rng.uniform(0.5, 1.5, (p, p)) * rng.choice([-1, 1], (p, p))
    effects = np.tril(effects * (rng.random((p, p)) < 2 * parents / (p - 1)), -1)
    x = np.linalg.solve(np.eye(p) - effects, LAWS[law](rng, (p, n))).T
    order, units = rng.permutation(p), 10 ** (spread * rng.uniform(-0.5, 0.5, p))
    return x[:, order] * units, effects[order][:, order] * units[:, None] / units


def is_causal(order, effects):
    order = np.asarray(order)
    return order.min() == 0 and not np.triu(effects[order][:, order]).any()
