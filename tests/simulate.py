"""Networks and their exact simulation with SciPy, independent of the library."""

import numpy as np
from scipy.linalg import expm, solve_continuous_lyapunov


def _edge_sizes(rng, count):
    return rng.uniform(0.4, 0.8, count) * rng.choice([-1, 1], count)


def random_drift(rng, p, parents=2):
    """A stable drift with `parents` edges into each variable."""
    while True:
        drift = -1.3 * np.eye(p)
        for i in range(p):
            sources = rng.choice(np.delete(np.arange(p), i), parents, replace=False)
            drift[i, sources] = _edge_sizes(rng, parents)
        if np.linalg.eigvals(drift).real.max() < -0.1:
            return drift


def chain_drift(rng, p):
    return -1.3 * np.eye(p) + np.diag(_edge_sizes(rng, p - 1), -1)


def hub_drift(rng, p):
    drift = -1.3 * np.eye(p)
    drift[1:, 0] = _edge_sizes(rng, p - 1)
    return drift


def simulate(rng, drift, steps, noise_cov=None):
    """A stationary series of mean zero, with one more row than `steps`."""
    p = len(drift)
    stationary = solve_continuous_lyapunov(drift, -(np.eye(p) if noise_cov is None else noise_cov))
    laws = {}
    for step in np.unique(steps):
        transition = expm(step * drift)
        laws[step] = (
            transition,
            np.linalg.cholesky(stationary - transition @ stationary @ transition.T),
        )
    rows = [np.linalg.cholesky(stationary) @ rng.standard_normal(p)]
    for step in steps:
        transition, root = laws[step]
        rows.append(transition @ rows[-1] + root @ rng.standard_normal(p))
    return np.array(rows)


def regular(seed, p, n, dt):
    """A random network and `n` steps of it."""
    rng = np.random.default_rng(seed)
    drift = random_drift(rng, p)
    return drift, simulate(rng, drift, np.full(n, dt))


def edges(drift):
    return (np.asarray(drift) != 0) & ~np.eye(len(drift), dtype=bool)


def f1(estimate, truth):
    found, true = edges(estimate), edges(truth)
    return 2 * (found & true).sum() / (found.sum() + true.sum())
