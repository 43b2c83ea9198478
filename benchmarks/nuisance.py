"""Strata, wide regression, sets of models and sparse covariance: speed and calibration."""

import itertools
import warnings
from functools import partial

import jax
import numpy as np
import statsmodels.api as sm
from jax.scipy.stats import gamma
from sklearn.covariance import GraphicalLassoCV, ledoit_wolf
from sklearn.linear_model import Lasso

import sokolstat as ss
from benchmarks.timing import seconds, side_by_side
from tests import data
from tests.nuisance.designs import kullback_leibler, log_sparse, wide_coverage
from tests.sparse.linear import correlated

KEY = jax.random.key(0)


def ours(call):
    """The first time, and the least later one."""
    first, later = side_by_side({"ours": call}, budget=1)
    return first["ours"], later["ours"]


def report(name, call, peer):
    (first, later), theirs = ours(call), peer()
    print(f"{name}: {later:.3f} s, first {first:.1f} s; peer {theirs:.1f} s, {theirs / later:.0f}x")


def strata():
    def logpdf(shape, rate, y):
        return gamma.logpdf(y, shape, scale=1 / rate)

    for count in 10_000, 100_000:
        rng = np.random.default_rng(0)
        y = rng.gamma(2, size=(count, 3)) * np.exp(rng.standard_normal((count, 1)))
        fit = partial(ss.nuisance.cox_reid, logpdf, y, 1.0, 1.0, support="positive")
        first, later = seconds(fit), min(seconds(fit) for _ in range(2))
        print(f"{count} strata: {later:.2f} s, first {first:.1f} s")


def intervals():
    """The peer's time is that of its lassos alone, at one penalty, scaled up from every 20th."""
    table = data.read("riboflavin").to_numpy()
    Z = np.asfortranarray((table - table.mean(axis=0))[:, 1:] / table.std(axis=0)[1:])
    lasso = Lasso((np.log(Z.shape[1]) / len(Z)) ** 0.5, fit_intercept=False)

    def nodewise():
        for j in range(0, Z.shape[1], 20):
            lasso.fit(np.delete(Z, j, axis=1), Z[:, j])

    fit = partial(ss.nuisance.wide_regression, table[:, 1:], table[:, 0])
    report("riboflavin intervals", lambda: fit().confint(), lambda: 20 * seconds(nodewise))


def enumeration():
    X, y, *_ = correlated(0, 71, 22)
    whole, design = sm.OLS(y, sm.add_constant(X)).fit(), sm.add_constant(X)

    def loop():
        for size in range(6):
            for subset in itertools.combinations(range(1, 23), size):
                whole.compare_f_test(sm.OLS(y, design[:, [0, *subset]]).fit())

    report(
        "35,443 models",
        partial(ss.nuisance.model_set, X, y, candidates=range(22)),
        partial(seconds, loop),
    )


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
    X = log_sparse(0, 300, 200, 130)[0]
    report(
        "covariance, p = 200", partial(fit, X), lambda: seconds(lambda: GraphicalLassoCV().fit(X))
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
    strata()
    if data.FOLDER.is_dir():
        intervals()
    enumeration()
    covariance()
    coverage()
