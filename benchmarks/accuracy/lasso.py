"""The prediction error of the penalty that SURE chooses, over that of `LassoCV`."""

import numpy as np
from sklearn.linear_model import LassoCV

import sokolstat as ss
from tests.sparse.linear import correlated


def errors(seed, n, p):
    """Those of a new row, noise included."""
    X, y, beta, sigma = correlated(seed, n + 5000, p, signals=10)
    fits = ss.lasso(X[:n], y[:n], sigma=sigma), LassoCV().fit(X[:n], y[:n])
    return [np.mean((fit.predict(X[n:]) - X[n:] @ beta) ** 2) / sigma**2 + 1 for fit in fits]


if __name__ == "__main__":
    ss.enable_x64()
    for n, p in (100, 1000), (200, 200), (500, 200):
        ours, theirs = np.mean([errors(seed, n, p) for seed in range(20)], axis=0)
        print(f"{n} x {p}: {ours / theirs:.3f}")
