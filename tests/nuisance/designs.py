"""Simulated tables for the covariance and wide-regression estimators."""

import numpy as np
from scipy.linalg import expm

from tests import data
from tests.sparse.linear import correlated


def log_sparse(seed, n, p=60, entries=40):
    """Rows, and their covariance, whose logarithm has standard normal entries at random places."""
    rng, places = np.random.default_rng(seed), np.triu_indices(p)
    picked, log = rng.choice(len(places[0]), entries, replace=False), np.zeros((p, p))
    log[places[0][picked], places[1][picked]] = rng.standard_normal(entries)
    log = log + np.triu(log, 1).T
    return rng.standard_normal((n, p)) @ expm(log / 2), expm(log)


def kullback_leibler(truth, estimate):
    ratio = np.linalg.solve(np.asarray(estimate), truth)
    return (np.trace(ratio) - np.linalg.slogdet(ratio)[1] - len(truth)) / 2


def wide(name, seed, n=70, p=1000):
    if name == "riboflavin":
        return data.read("riboflavin").to_numpy()[:, 1:]
    X = correlated(seed, n, p, rho=0.9 * (name == "chain"))[0]
    shared = np.random.default_rng([seed, 1]).standard_normal((n, 1))
    return 0.1**0.5 * X + 0.9**0.5 * shared if name == "equal" else X


def wide_coverage(fit, name, signal, runs, adjacent=False):
    """Over five signals and unit noise: coverage of all, coverage of the signals, median width."""
    found, X = [], wide(name, 0)
    for seed in range(runs):
        rng, beta = np.random.default_rng([seed, 2]), np.zeros(X.shape[1])
        places = (
            rng.integers(len(beta) - 5) + np.arange(5)
            if adjacent
            else rng.choice(len(beta), 5, replace=False)
        )
        beta[places] = signal
        lower, upper = map(np.asarray, fit(X, X @ beta + rng.standard_normal(len(X))).confint())
        covered = (lower <= beta) & (beta <= upper)
        found.append([covered.mean(), covered[places].mean(), np.median(upper - lower)])
    return np.mean(found, axis=0)
