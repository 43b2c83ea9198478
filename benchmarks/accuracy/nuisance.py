"""The loss of sparse covariances, and the coverage of wide regression."""

import itertools
import warnings
from functools import partial

import jax
import numpy as np
from sklearn.covariance import GraphicalLassoCV, ledoit_wolf

import sokolstat as ss
from tests import data
from tests.nuisance.designs import kullback_leibler, log_sparse, wide_coverage

KEY = jax.random.key(0)


def covariance():
    fit = partial(ss.nuisance.sparse_covariance, key=KEY)
    for rows in 300, 40:
        losses = []
        for seed in range(10):
            X, truth = log_sparse(seed, rows)
            found = fit(X).covariance, ledoit_wolf(X)[0], GraphicalLassoCV().fit(X).covariance_
            losses.append([kullback_leibler(truth, estimate) for estimate in found])
        print(
            f"n = {rows}: loss of ours, Ledoit-Wolf, graphical lasso", np.mean(losses, 0).round(2)
        )


def coverage(runs=100):
    """Each cell is coverage of all, coverage of the signals, and median width."""
    names = ["independent", "chain", "equal", *["riboflavin"] * data.FOLDER.is_dir()]
    for method, name in itertools.product(["pilot", "published"], names):
        fit = partial(ss.nuisance.wide_regression, method=method)
        cells = [wide_coverage(fit, name, signal, runs).round(3) for signal in (0.2, 1, 3)]
        print(method, name, *cells)
    for signal in 1, 3:
        print(
            "adjacent",
            signal,
            wide_coverage(ss.nuisance.wide_regression, "chain", signal, runs, True),
        )


if __name__ == "__main__":
    ss.enable_x64()
    warnings.simplefilter("ignore")  # the peers' about convergence
    covariance()
    coverage()
