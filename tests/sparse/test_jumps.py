"""Fits that select columns, whose corrected df must be the covariance of y with the fit."""

import itertools
from functools import partial

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import sokolstat as ss
from tests.risk.signals import KEY, over_draws
from tests.sparse.linear import correlated


def refit(X, y, columns):
    coefs, centred = np.zeros(X.shape[1]), X - X.mean(axis=0)
    coefs[list(columns)] = np.linalg.lstsq(centred[:, list(columns)], y - y.mean())[0]
    return coefs, ((y - y.mean() - centred @ coefs) ** 2).sum()


@pytest.fixture
def table():
    X, y, *_ = correlated(0, 30, 7, ratio=1)
    X[:, 6] = 2
    return X * np.geomspace(0.1, 10, 7) + 5, y


@pytest.mark.slow
def test_best_subsets_are_those_of_brute_force(table):
    path, penalised = (ss.sparse.best_subset_path(*table, penalties=p) for p in (None, [0.1]))
    for size in range(7):
        fits = [refit(*table, columns) for columns in itertools.combinations(range(6), size)]
        assert_allclose(path.coefs[size], min(fits, key=lambda fit: fit[1])[0], atol=1e-9)
    assert_allclose(penalised.coefs[0], path.coefs[np.argmin(path.rss / 60 + 0.1 * np.arange(8))])
    assert_allclose(path.df[np.array([0, 6, 7])], [1, 7, 7], atol=1e-9)
    with pytest.raises(ValueError, match=r"2\^21 subsets"):
        ss.sparse.best_subset_path(np.eye(21), np.ones(21))


def test_each_forward_step_takes_the_best_column(table):
    path, chosen = ss.sparse.stepwise_path(*table, key=KEY, draws=4), []
    for size in range(1, 7):
        chosen.append(min({*range(6)} - {*chosen}, key=lambda j: refit(*table, [*chosen, j])[1]))
        assert_allclose(path.coefs[size], refit(*table, chosen)[0], atol=1e-9)
    assert_allclose(path.df[-2:], 7, atol=1e-9)


def test_screening_refits_the_columns_above_the_threshold(table):
    (X, y), path = table, ss.sparse.screening_path(*table)
    scores = np.abs((y - y.mean()) @ X[:, :6]) / X[:, :6].std(axis=0) / len(y)
    for penalty, coefs in zip(path.penalties[::9], path.coefs[::9], strict=True):
        assert_allclose(coefs, refit(X, y, np.flatnonzero(scores > penalty))[0], atol=1e-9)


def test_the_relaxed_lasso_lies_between_the_lasso_and_its_refit(table):
    plain, half, whole = (ss.lasso(*table, 0.2, relax=relax) for relax in (0, 0.5, 1))
    assert_allclose(whole.coef, refit(*table, np.flatnonzero(plain.coef))[0], atol=1e-9)
    assert_allclose(
        [*half.coef, half.df], np.add([*plain.coef, plain.df], [*whole.coef, whole.df]) / 2
    )
    assert plain.df == 1 + np.count_nonzero(plain.coef) < whole.df


def unit_columns(n, p, rho):
    X = correlated(0, n, p, rho=rho)[0]
    return X / np.linalg.norm(X, axis=0)


WIDE, NARROW = unit_columns(50, 100, 0.5), unit_columns(30, 8, 0.9)
THRESHOLDS = np.array([1.5, 2, 3]) / 50**0.5  # on |x'y| for columns of unit length
CASES = {
    "screening": (partial(ss.sparse.screening_path, penalties=THRESHOLDS), WIDE, 3000),
    "lasso-OLS": (partial(ss.lasso_path, penalties=THRESHOLDS, relax=1), WIDE, 2000),
    "stepwise": (partial(ss.sparse.stepwise_path, steps=5, draws=40), WIDE, 4000),
    "best subset": (partial(ss.sparse.best_subset_path, penalties=[1.75**2 / 60]), NARROW, 8000),
    "best sizes": (partial(ss.sparse.best_subset_path, sizes=[1, 2, 4]), NARROW, 8000),
}


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
@pytest.mark.heavy
def test_the_corrected_df_is_the_covariance_df(case):
    method, X, count = CASES[case]
    mean = X[:, :: X.shape[1] // 5][:, :5].sum(axis=1) * (4 if X is WIDE else 1)

    def estimate(y, key):
        fit = partial(
            method, X, sigma=1.0, intercept=False, **{"key": key} if case == "stepwise" else {}
        )
        # Opposite errors cancel most of the covariance's own noise.
        paths = jax.lax.map(fit, jax.numpy.stack([y, 2 * mean - y]))
        covariance = (paths.coefs[0] - paths.coefs[1]) @ X.T @ (y - mean) / 2
        return paths.df.mean(axis=0), paths.divergence.mean(axis=0), covariance

    corrected, divergence, truth = (x.mean(axis=0) for x in over_draws(estimate, mean, count // 2))
    assert_allclose(corrected, truth, rtol=0.05)
    assert divergence[-1] < 0.75 * truth[-1]
