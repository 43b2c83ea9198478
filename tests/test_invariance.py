"""Changes to the data that must leave an answer as it is."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import sokolstat as ss
from tests.entries import entries, named, sample
from tests.risk.signals import KEY

SEEDS = range(3)
ROWWISE = "nls", "mle", "m_estimate", "z_estimate"
SIGNALS = ("divergence", "knot_path", "soft_threshold", "hard_threshold", "threshold_risk")
SIGNALS += ("singular_value_threshold", "james_stein", "cox_reid")
# The options of `ESTIMATORS`, which ties its own weights to the positions of the rows.
LINEAR = {
    "ols": {},
    "ridge": {"penalty": 0.5},
    "ridge_path": {"penalties": [0.5, 0.05]},
    "lasso": {"penalty": 0.05, "l2": 0.5},
    "lasso_path": {},
    "screening_path": {},
    "stepwise_path": {"key": KEY, "draws": 4},
    "best_subset_path": {},
}


def shuffle(seed, size):
    return np.random.default_rng(seed).permutation(size)


def resample(seed, size):
    """Rows drawn with replacement, and how often each is: the same data in the same shape."""
    rows = np.random.default_rng(seed).integers(size, size=size)
    return rows, np.bincount(rows, minlength=size).astype(float)


def same(found, expected, rtol=1e-6):
    assert np.isfinite(expected).all() and np.any(expected)
    assert_allclose(found, expected, rtol=rtol, atol=1e-9)


def linear(estimator, data, weights):
    options = LINEAR[estimator.function.__name__]
    fit = estimator.function(data[:, :2], data[:, 2], weights=weights, **options)
    return np.asarray(estimator.estimate(fit))


def survival(estimator, seed, rows, weights, **options):
    rng = np.random.default_rng(seed)
    stop, event = rng.integers(2, 30, 70)[rows], (rng.random(70) < 0.7)[rows]
    roles = {"start": stop // 3, "stop": stop, "event": event, "subject": np.arange(70)}
    return estimator.function(estimator.data(seed)[rows], **roles, weights=weights, **options)


@pytest.mark.parametrize(
    "estimator",
    named(*ROWWISE, *SIGNALS, "l1_nls", "l1_nls_path", "ica.fit", "lingam")
    + named("wide_regression", "sparse_covariance"),
)
def test_row_order(estimator):
    for seed in SEEDS:
        data = estimator.data(seed)
        found = estimator(data[shuffle(seed, len(data))])
        same(estimator.estimate(found), estimator.estimate(estimator(data)))


@pytest.mark.parametrize("estimator", named(*LINEAR))
def test_order_of_weighted_rows_and_of_predictors(estimator):
    for seed in SEEDS:
        data, order, weights = estimator.data(seed), shuffle(seed, 70), np.linspace(1, 3, 70)
        expected = linear(estimator, data, weights)
        same(linear(estimator, data[order], weights[order]), expected)
        same(linear(estimator, data[:, [1, 0, 2]], weights)[[1, 0, 2]], expected)


@pytest.mark.parametrize("estimator", named("cox", "aalen"))
def test_order_of_survival_rows(estimator):
    for seed in SEEDS:
        order, weights = shuffle(seed, 70), np.linspace(1, 3, 70)
        expected = estimator.estimate(survival(estimator, seed, np.arange(70), weights))
        same(estimator.estimate(survival(estimator, seed, order, weights[order])), expected)


@pytest.mark.parametrize("estimator", named("ou.fit", "ou.path"))
def test_dated_rows_may_come_in_any_order(estimator):
    for seed in SEEDS:
        data = estimator.data(seed)
        frame = pd.DataFrame(data, pd.date_range("2020-01-01", periods=len(data)))
        found = estimator(frame.iloc[shuffle(seed, len(data))])
        same(estimator.estimate(found), estimator.estimate(estimator(data)))


@pytest.mark.parametrize("estimator", named("tweedie"))
def test_posterior_means_move_with_their_entries(estimator):
    for seed in SEEDS:
        data, cells = estimator.data(seed), np.ix_(shuffle(seed, 70), [2, 0, 1])
        same(estimator(data[cells]).mean, np.asarray(estimator(data).mean)[cells])


@pytest.mark.parametrize("entry", entries(lambda entry: entry.exchangeable))
def test_row_and_column_order_elsewhere(entry):
    frame = entry.data()
    expected = entry.call(frame)
    for seed in SEEDS:
        rows, columns = (shuffle(seed, size) for size in frame.shape)
        same(entry.call(frame.iloc[rows, columns]), expected)


def reordered(estimator):
    """The estimates for three tables and for their columns in another order, and that order."""
    for seed, order in enumerate([[1, 2, 0], [2, 1, 0], [0, 2, 1]]):
        data = estimator.data(seed)
        found, expected = (estimator.estimate(estimator(x)) for x in (data[:, order], data))
        yield np.asarray(found), np.asarray(expected), order


@pytest.mark.parametrize("estimator", named(*SIGNALS))
def test_column_order_of_a_signal(estimator):
    for found, expected, _ in reordered(estimator):
        same(found, expected)


@pytest.mark.parametrize("estimator", named("cox", "aalen", "ica.fit"))
def test_coefficients_move_with_their_columns(estimator):
    for found, expected, order in reordered(estimator):
        same(found, expected[..., order])


@pytest.mark.parametrize("estimator", named("ou.fit", "ou.path", "lingam", "sparse_covariance"))
def test_matrices_move_with_their_columns(estimator):
    for found, expected, order in reordered(estimator):
        same(found, expected[..., order, :][..., order])


@pytest.mark.parametrize("estimator", named("wide_regression"))
def test_column_order_of_a_wide_regression(estimator):
    for seed in SEEDS:
        data = estimator.data(seed)
        found = estimator(data[:, [1, 0, 2]])
        same(np.asarray(found.coef)[::-1], estimator(data).coef)


@pytest.mark.parametrize("estimator", named(*ROWWISE, slow=True))
def test_weights_repeat_the_rows_of_a_model(estimator):
    for seed in SEEDS:
        data, (rows, counts) = estimator.data(seed), resample(seed, 70)
        weighted, repeated = (
            estimator(data, weights=counts),
            estimator(data[rows], weights=np.ones(70)),
        )
        same(weighted.params, repeated.params)
        if estimator.function is ss.mle:  # the others' errors take them as other kinds of weight
            same(weighted.se, repeated.se)


@pytest.mark.parametrize("estimator", named(*LINEAR))
def test_weights_repeat_the_rows_of_a_linear_fit(estimator):
    for seed in SEEDS:
        data, (rows, counts) = estimator.data(seed), resample(seed, 70)
        # The penalty is set against RSS / n, where n counts the rows that have weight.
        weighted = linear(estimator, data, counts * np.mean(counts > 0))
        same(weighted[:2], linear(estimator, data[rows], np.ones(70))[:2])


@pytest.mark.parametrize("estimator", named("cox", slow=True) + named("aalen"))
def test_weights_repeat_survival_rows(estimator):
    cox = estimator.function is ss.counting.cox
    options = {"ties": "breslow"} if cox else {}  # Efron's rule takes copies as ties
    for seed in SEEDS:
        rows, counts = resample(seed, 70)
        fits = (
            survival(estimator, seed, np.arange(70), counts, **options),
            survival(estimator, seed, rows, np.ones(70), **options),
        )
        same(*(fit.params if cox else fit.at(15.0).estimate for fit in fits))


@pytest.mark.parametrize(
    "function",
    [
        pytest.param(function, marks=pytest.mark.xdist_group(function.__name__))
        for function in (ss.counting.kaplan_meier, ss.counting.nelson_aalen)
    ],
)
def test_weights_repeat_the_rows_of_a_curve(function):
    frame, times = sample(), np.array([0.3, 1.0, 2.0])
    for seed in SEEDS:
        rows, counts = resample(seed, len(frame))
        weighted = function(frame, stop="t", event="event", weights=counts)
        repeated = function(frame.iloc[rows], stop="t", event="event")
        same(weighted.at(times).estimate, repeated.at(times).estimate)


@pytest.mark.parametrize("entry", entries(lambda entry: entry.power is not None))
def test_the_unit_of_time_does_not_matter(entry):
    frame = entry.data()
    expected = entry.call(frame)
    for unit in (1e-9, 1e7):
        found = entry.call(frame.assign(t=frame.t * unit, u=frame.u * unit))
        same(found / unit**entry.power, expected)


@pytest.mark.slow
@pytest.mark.xdist_group("hawkes")
def test_the_unit_of_time_shifts_a_hawkes_likelihood():
    frame = sample()

    def loglik(unit):
        events = ss.counting.Events(frame.t * unit, frame.kind, end=10 * unit)
        return ss.counting.hawkes(events, decay=1 / unit).loglik + len(frame) * np.log(unit)

    for unit in (1e-9, 1e7):
        same(loglik(unit), loglik(1.0))
