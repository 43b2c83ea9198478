import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.linalg import expm, expm_frechet, logm

import sokolstat as ss
from benchmarks.baseline import Objective, scipy_path
from tests.data import interest_rates
from tests.simulate import edges, random_drift, regular, simulate

pytestmark = pytest.mark.xdist_group("ou.path")
RAW = {"standardize": False, "fit_mean": False}


def violations(path, series, dt, weights=None):
    objective = Objective(series, dt)
    if weights is not None:
        objective.weights = weights
    points = zip(np.asarray(path.drifts), np.asarray(path.penalties), strict=True)
    return np.array([objective.violation(*point) for point in points]) / path.penalties.max()


def test_the_path_matches_scipy():
    series = regular(0, 3, 300, 0.5)[1] * [1, 3, 0.5]
    path = ss.ou.path(series, 0.5, **RAW)
    expected = scipy_path(series, 0.5, np.asarray(path.penalties), 1e-12)
    assert_allclose(path.drifts, expected, atol=2e-5)
    assert np.array_equal(path.drifts != 0, expected != 0)
    assert_allclose(path.penalties[0], Objective(series, 0.5).largest_penalty(), rtol=1e-5)
    assert not edges(path.drifts[0]).any() and edges(path.drifts[1]).any()


def random_problem(seed):
    rng = np.random.default_rng(seed)
    dt = rng.choice([0.05, 0.5, 1.0])
    series = regular(seed, 10, 530, dt)[1] * np.exp(rng.uniform(-1, 1, 10))
    weights = rng.choice([0, 0.5, 1, 2, np.inf], (10, 10), p=[0.05, 0.3, 0.3, 0.25, 0.1])
    np.fill_diagonal(weights, 0)
    return series, dt, weights


@pytest.mark.slow
@pytest.mark.heavy
def test_a_free_edge_that_runs_to_infinity_is_a_failure():
    """Here a huge free entry times a tiny penalised one buys an effect at no cost."""
    series, dt, weights = random_problem(0)
    with pytest.raises(ss.FitError, match="left free") as caught:
        ss.ou.path(series, dt, penalty_weights=weights, risk=False, **RAW)
    assert np.abs(np.asarray(caught.value.result.drifts)[:, weights == 0]).max() > 1000


@pytest.mark.parametrize("seed", range(1, 11))
def test_optimality_with_random_units_and_weights(seed):
    series, dt, weights = random_problem(seed)
    path = ss.ou.path(series, dt, penalty_weights=weights, **RAW)
    assert violations(path, series, dt, weights).max() < 1e-6
    drifts = np.asarray(path.drifts)
    assert drifts[:, weights == 0].all() and not drifts[:, np.isinf(weights)].any()


@pytest.mark.parametrize("raw", [True, False])
@pytest.mark.slow
def test_optimality_on_ill_conditioned_interest_rates(raw):
    series = interest_rates().to_numpy()
    if not raw:
        series = (series - series.mean(axis=0)) / series.std(axis=0)
    assert violations(ss.ou.path(series, 1 / 12, **RAW), series, 1 / 12).max() < 1e-6


def test_no_penalty_gives_the_logarithm_of_the_autoregression():
    series = regular(1, 3, 300, 0.5)[1] + 5
    path = ss.ou.path(series, 0.5, penalties=[0, 100])
    slopes = np.linalg.lstsq(np.c_[series[:-1], np.ones(300)], series[1:])[0][:3].T
    assert_allclose(path.drifts[0], logm(slopes) / 0.5, atol=1e-8)
    assert_allclose(path.df, [12, 6], atol=1e-6)
    assert path.penalties.tolist() == [0, 100]


def jacobian_traces(series, steps, penalties, noise, **options):
    """Sum, over all cells, the response of a cell's prediction to that cell alone.

    Each step becomes a series of its own, so that a row is never also a regressor.
    """
    n, p = len(steps), series.shape[1]
    pairs = np.stack([series[:-1], series[1:]], axis=1)
    times = np.c_[np.zeros(n), steps].ravel()
    options |= {"times": times, "groups": np.arange(n).repeat(2), "shared_course": False} | RAW
    path = ss.ou.path(pairs.reshape(-1, p), penalties=penalties, **options)

    def predictions(k, move):
        moved = pairs.copy()
        moved[k, 1] += move
        fit = ss.ou.path(moved.reshape(-1, p), penalties=penalties, risk=False, **options)
        return expm(steps[k] * np.asarray(fit.drifts)) @ series[k]

    df = covariance = 0
    for k, j in np.ndindex(n, p):
        move = 1e-4 * np.eye(p)[j]
        column = (predictions(k, move) - predictions(k, -move)) / 2e-4
        df, covariance = df + column[:, j], covariance + column @ noise[:, j]
    return path, df, covariance


@pytest.mark.parametrize("steps", [np.full(40, 0.5), np.tile([0.2, 0.5, 1.5, 0.5], 10)])
@pytest.mark.slow
def test_df_is_the_finite_difference_divergence(steps):
    rng = np.random.default_rng(2)
    series = simulate(rng, random_drift(rng, 3), steps) * [1, 2, 0.5]
    weights = np.array([[0, 1, 2], [0.5, 0, 1], [1, 3, 1]])
    path, df, _ = jacobian_traces(
        series, steps, [0.05, 0.01, 0.002], np.eye(3), penalty_weights=weights
    )
    assert_allclose(path.df, df, atol=1e-5)
    assert np.abs(df - df.round()).max() > 0.01


@pytest.mark.slow
def test_df_on_interest_rates_matches_the_dense_formula():
    series, dt = interest_rates().to_numpy(), 1 / 12
    path, objective = ss.ou.path(series, dt, **RAW), Objective(series, dt)
    for drift, df in zip(np.asarray(path.drifts)[4::5], path.df[4::5], strict=True):
        basis = np.eye(100)[drift.ravel() != 0].reshape(-1, 10, 10)
        # A complex step differentiates SciPy's gradient exactly.
        hessian = [objective.value_and_grad(drift + 1e-30j * e)[1].imag / 1e-30 for e in basis]
        changes = np.array([expm_frechet(dt * drift, dt * e)[1] for e in basis])
        gram = np.einsum("aij,bij->ab", changes @ objective.s00, changes)
        assert abs(np.trace(np.linalg.solve(np.array(hessian)[:, drift != 0], gram)) - df) < 1e-5


@pytest.mark.slow
@pytest.mark.heavy
def test_df_is_the_divergence_on_interest_rates():
    """The fit depends on the later rows only through p-by-p moments, so p^2 moves suffice.

    At the path's very end, no step gets differences within 3e-5; the dense formula covers it.
    """
    series, dt, p = interest_rates().to_numpy(), 1 / 12, 10
    pairs = np.stack([series[:-1], series[1:]], axis=1)
    basis = np.linalg.qr(series[:-1])[0]
    path = ss.ou.path(series, dt, **RAW)
    penalties = np.asarray(path.penalties)[4:25:5]
    options = {"groups": np.arange(len(pairs)).repeat(2), "penalties": penalties, "risk": False}

    def predictions(move):
        moved = pairs.copy()
        moved[:, 1] += move
        fit = ss.ou.path(moved.reshape(-1, p), dt, tolerance=1e-13, **options, **RAW)
        return series[:-1] @ expm(dt * np.asarray(fit.drifts)).mT

    df = 0
    for i, j in np.ndindex(p, p):
        move = np.outer(basis[:, i], np.eye(p)[j])
        df += np.tensordot(predictions(1e-3 * move) - predictions(-1e-3 * move), move) / 2e-3
    assert_allclose(path.df[4:25:5], df, atol=1e-5)


@pytest.mark.slow
def test_wholly_irregular_steps_meet_the_exact_optimality_conditions():
    rng = np.random.default_rng(3)
    steps = np.append(rng.exponential(0.5, 299), 40.0)
    series = simulate(rng, random_drift(rng, 3), steps)
    path = ss.ou.path(series, times=np.cumsum([0, *steps]), **RAW)
    for k in (5, 29):
        drift, gradient = np.asarray(path.drifts[k]), 0
        for step, before, after in zip(steps, series, series[1:], strict=False):
            slope = np.outer(expm(step * drift) @ before - after, before)
            gradient += step * expm_frechet(step * drift.T, slope)[1] / len(steps)
        bound = path.penalties[k] * (1 - np.eye(3))
        excess = np.where(drift != 0, gradient + bound * np.sign(drift), 0)
        assert np.abs(excess).max() < 1e-6 * path.penalties[0]
        assert (np.abs(gradient) <= bound + 1e-6 * path.penalties[0]).all()


@pytest.mark.slow
def test_risk_is_unbiased_under_unequal_correlated_noise():
    rng = np.random.default_rng(4)
    drift, noise = random_drift(rng, 3), np.array([[4, 1.2, 0], [1.2, 1, 0.2], [0, 0.2, 0.25]])
    errors = []
    for _ in range(400):
        series = simulate(rng, drift, np.full(300, 0.5), noise)
        path = ss.ou.path(series, 0.5, penalties=[0.05, 0.005], **RAW)
        miss = series[:-1] @ (expm(0.5 * np.asarray(path.drifts)) - expm(0.5 * drift)).mT
        errors.append(np.asarray(path.risk) - (miss**2).sum(axis=(1, 2)))
    assert (np.abs(np.mean(errors, axis=0)) < 3 * np.std(errors, axis=0) / 20).all()


def test_standardising_is_the_raw_objective_on_scaled_columns():
    series = regular(5, 3, 300, 0.5)[1] * [1, 100, 0.01]
    scale = np.sqrt((series**2).mean(axis=0))
    ours = ss.ou.path(series, 0.5, fit_mean=False)
    raw = ss.ou.path(series / scale, 0.5, **RAW)
    assert_allclose(ours.drifts, raw.drifts * scale[:, None] / scale, rtol=1e-7)
    assert_allclose(ours.risk, raw.risk, rtol=1e-7)


def test_risk_can_be_skipped():
    path = ss.ou.path(regular(0, 3, 300, 0.5)[1], 0.5, risk=False)
    assert path.df is None and path.risk is None
    assert list(path.to_frame()) == ["penalty", "edges"]


def test_a_frame_of_weights_is_matched_by_name():
    series = pd.DataFrame(regular(0, 3, 300, 0.5)[1], columns=list("abc"))
    weights = pd.DataFrame(1 - np.eye(3), list("abc"), list("abc"))
    weights.loc["a", "c"] = np.inf
    path = ss.ou.path(series, 0.5, penalty_weights=weights.loc[list("cab"), list("bca")])
    assert_allclose(path.drifts, ss.ou.path(series, 0.5, penalty_weights=weights.to_numpy()).drifts)


@pytest.mark.slow
def test_a_failure_raises_with_the_partial_result_or_returns_nan():
    series = regular(0, 10, 6, 0.5)[1]
    with pytest.raises(ss.FitError, match="larger") as caught:
        ss.ou.path(series, 0.5, penalties=[10.0, 0.0])
    assert np.isfinite(caught.value.result.drifts[0]).all()
    path = ss.ou.path(series, 0.5, penalties=[10.0, 0.0], throw=False)
    assert not path.ok and np.isnan(path.drifts).all() and "failed" in repr(path)


@pytest.mark.slow
def test_df_and_risk_are_differentiable():
    series = regular(0, 3, 300, 0.5)[1]
    direction = np.random.default_rng(0).standard_normal(series.shape)

    def outputs(move):
        weights = (1 - np.eye(3)) * (1 + move * np.arange(3))
        path = ss.ou.path(
            series + move * direction, 0.5, penalties=[0.05, 0.01], penalty_weights=weights
        )
        return path.df.sum() + path.risk.sum()

    expected = (outputs(1e-5) - outputs(-1e-5)) / 2e-5
    assert_allclose(jax.grad(outputs)(0.0), expected, rtol=1e-5)
