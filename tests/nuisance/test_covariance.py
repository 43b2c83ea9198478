import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import linalg
from sklearn.covariance import ledoit_wolf

from sokolstat.nuisance import (
    expected_rows,
    matrix_exp,
    matrix_log,
    matrix_power,
    sparse_covariance,
)
from tests.nuisance.designs import kullback_leibler, log_sparse
from tests.risk.signals import KEY


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (matrix_exp, linalg.expm),
        (matrix_log, linalg.logm),
        (lambda a: matrix_power(a, -0.3), lambda a: linalg.fractional_matrix_power(a, -0.3).real),
    ],
    ids=["exp", "log", "power"],
)
def test_matrix_functions_have_two_derivatives_at_repeated_eigenvalues(ours, theirs):
    matrix, (way, weights) = np.eye(4) + 0.5, np.random.default_rng(0).standard_normal((2, 4, 4))
    way = way + way.T
    along = jax.value_and_grad(lambda t: jnp.vdot(weights, ours(matrix + t * way)))
    (value, first), (_, second) = jax.jit(lambda t: jax.jvp(along, (t,), (1.0,)))(0.0)
    low, mid, high = (np.vdot(weights, theirs(matrix + t * way)) for t in (-1e-4, 0, 1e-4))
    assert_allclose(
        [value, first, second], [mid, (high - low) / 2e-4, (high - 2 * mid + low) / 1e-8], rtol=2e-5
    )


def test_matrix_functions_name_bad_input():
    with pytest.raises(ValueError, match="symmetric"):
        matrix_exp([[1, 2], [0, 1]])
    with pytest.raises(ValueError, match="positive definite"):
        matrix_log([[1, 2], [2, 1]])


@pytest.mark.parametrize(("rows", "share"), [(300, 0.2), (40, 0.8)])
@pytest.mark.slow
def test_the_loss_is_a_share_of_ledoit_and_wolf_s(rows, share):
    losses = []
    for seed in range(5):
        X, truth = log_sparse(seed, rows)
        fit = sparse_covariance(X, key=KEY)
        losses.append([kullback_leibler(truth, x) for x in (fit.covariance, ledoit_wolf(X)[0])])
    assert np.mean(losses, axis=0) @ [1, -share] < 0
    assert_allclose(fit.covariance @ fit.precision, np.eye(60), atol=1e-9)
    owners = np.concatenate([[k] * len(block) for k, block in enumerate(fit.blocks())])
    owners = owners[np.argsort(np.concatenate(fit.blocks()))]
    assert owners.max() > 10 and np.abs(fit.precision[owners[:, None] != owners]).max() < 1e-11


@pytest.mark.parametrize("rows", [300, 40])
@pytest.mark.slow
def test_ill_conditioned_data_give_a_positive_definite_estimate(rows):
    rng = np.random.default_rng(0)
    X = rng.standard_normal((rows, 3)) @ rng.standard_normal((3, 60)) + 1e-7 * rng.standard_normal(
        (rows, 60)
    )
    X[:, 1], X[:, 2] = X[:, 0], np.arange(rows) == 0
    covariance = np.asarray(sparse_covariance(X * np.geomspace(1e-6, 1e6, 60), key=KEY).covariance)
    assert np.linalg.eigvalsh(covariance / np.sqrt(np.outer(*[np.diag(covariance)] * 2)))[0] > 1e-6
    with pytest.raises(ValueError, match=r"Column 3 .* constant"):
        sparse_covariance(X * (np.arange(60) != 3), key=KEY)


@pytest.mark.slow
def test_the_scale_of_sparsity_is_recovered():
    band = np.eye(20, k=1) + np.eye(20, k=-1)
    truths = {
        -1: linalg.inv(np.eye(20) - 0.45 * band),
        0: linalg.expm(0.8 * band),
        1: np.eye(20) + 0.45 * band,
    }
    for scale, truth in truths.items():
        tables = np.random.default_rng(0).multivariate_normal(np.zeros(20), truth, (5, 1000))
        fits = [sparse_covariance(X, key=KEY, scale="estimate") for X in tables]
        assert sum(fit.scale == scale for fit in fits) >= 4
        assert kullback_leibler(truth, fits[0].covariance) < kullback_leibler(
            truth, np.cov(tables[0].T)
        )


def test_a_large_variance_is_not_capped_on_the_precision_s_scale():
    X = np.random.default_rng(0).standard_normal((1000, 20)) * np.r_[np.ones(19), 300]
    fit = sparse_covariance(X, key=KEY, scale=-1, standardize=False, threshold=0.2)
    assert_allclose(fit.covariance[-1, -1], X[:, -1].var(), rtol=0.05)


def test_skewed_columns_keep_their_variances_and_near_copies_are_fitted():
    Z = np.random.default_rng(0).standard_normal((40, 60))
    fit = sparse_covariance(np.exp(1.5 * Z), key=KEY)
    assert_allclose(np.diag(fit.covariance), np.exp(1.5 * Z).var(axis=0, ddof=1), rtol=1e-9)
    Z = np.random.default_rng(0).standard_normal((100, 8))
    Z[:, 7] = Z[:, 0] + 1e-3 * Z[:, 7]
    assert np.linalg.eigvalsh(sparse_covariance(Z, key=KEY).covariance)[0] > 0


def test_d_star_counts_rows():
    found = [expected_rows(100, entries) for entries in (10, 50, 99)]
    assert_allclose(found, [[18.1, 17.9], [63.4, 62.8], [86.5, 86.1]], atol=0.06)
