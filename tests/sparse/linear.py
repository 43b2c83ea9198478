"""Simulated regressions, and the lasso's optimality conditions."""

import numpy as np


def correlated(seed, n, p, signals=5, rho=0.5, ratio=3):
    """Columns correlated as rho^|i - j|. Returns X, y, the coefficients and the noise's scale."""
    rng = np.random.default_rng(seed)
    X = rng.standard_normal((n, p))
    for j in range(1, p):
        X[:, j] = rho * X[:, j - 1] + (1 - rho**2) ** 0.5 * X[:, j]
    beta = np.zeros(p)
    beta[rng.choice(p, signals, replace=False)] = rng.standard_normal(signals)
    sigma = (X @ beta).std() / ratio
    return X, X @ beta + sigma * rng.standard_normal(n), beta, sigma


def violation(X, y, penalties, coefs, weights=1, l2=0):
    """The largest, as a share of the largest penalty."""
    coefs, bounds = np.asarray(coefs), np.asarray(penalties)[:, None] * weights
    pulls = (y - coefs @ X.T) @ X / len(y) - l2 * coefs
    active = np.abs(pulls - np.where(coefs == 0, 0, bounds) * np.sign(coefs))
    return np.where(coefs == 0, np.abs(pulls) - bounds, active).max() / np.max(penalties)
