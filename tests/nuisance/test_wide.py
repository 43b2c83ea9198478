"""Wide regression and confidence sets of models."""

import jax
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from matplotlib import pyplot
from numpy.testing import assert_allclose
from scipy.special import expit

import sokolstat as ss
from sokolstat.nuisance import model_set, wide_regression
from tests import data
from tests.nuisance.designs import wide, wide_coverage
from tests.risk.signals import KEY
from tests.sparse.linear import correlated


def test_the_published_form_is_one_solve_for_each_column():
    X, y, *_ = correlated(0, 20, 50)
    X[:, 7] = 3
    fit, Z = wide_regression(X, y, method="published", sigma=2.0), X - X.mean(axis=0)
    for v in 0, 31:
        rest = np.delete(Z, v, axis=1)
        q = np.linalg.solve(np.eye(20) + rest @ rest.T, Z[:, v])
        expected = np.array([q @ y, 2 * np.linalg.norm(q), np.linalg.norm(q @ rest)]) / (
            q @ Z[:, v]
        )
        assert_allclose([fit.coef[v], fit.se[v], fit.bias_bound[v]], expected, rtol=1e-10)
    assert [limits[7] for limits in fit.confint()] == [-np.inf, np.inf]


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["independent", "chain", "equal", pytest.param("riboflavin", marks=data.needs_folder)]
)
@pytest.mark.heavy
def test_default_intervals_cover_nulls_and_signals(name):
    for signal in 0.2, 1, 3:
        everything, signals, _ = wide_coverage(wide_regression, name, signal, 40)
        assert everything >= 0.93 and signals >= 0.85


@pytest.mark.slow
def test_tiny_coefficients_and_a_noiseless_response_leave_finite_answers():
    X, rng = wide("independent", 0), np.random.default_rng(0)
    beta = np.r_[3, 3, 1e-9 * rng.standard_normal(998)]
    sigmas = [wide_regression(X, X @ beta + e).sigma for e in rng.standard_normal((40, 70))]
    assert abs(np.mean(sigmas) - 1) < 0.15
    for y, truth in (X @ beta.round(), beta.round()), (np.ones(70), 0):
        fit = wide_regression(X, y)
        assert_allclose(fit.coef, truth, atol=1e-7)
        assert np.isfinite(fit.se).all()


@pytest.mark.slow
@data.needs_folder
def test_riboflavin_from_end_to_end():
    table = data.read("riboflavin")
    X, y = table.drop(columns="y"), table.y
    published, j = wide_regression(X, y, method="published"), X.columns.get_loc("YOAB_at")
    assert_allclose(
        [published.coef[j], published.se[j] / published.sigma], [-1.4805, 0.8917], atol=5e-5
    )
    assert abs(published.sigma - 0.31) < 0.03
    talk = [2138, 2564, 1516, 1503, 1639, 1603, 4008, 4002, 1069, 1436, 3291, 978, 3514, 1297]
    talk += [1285, 3808, 1423, 1278, 403, 1290, 1303, 1312]
    given = model_set(X, y, candidates=table.columns[talk])
    assert (len(given), given.tried) == (5865, 35_442 + 1)  # and the empty model
    models = model_set(X, y, key=KEY)
    assert 0 < len(models.refine(wide_regression(X, y))) <= len(models) < models.tried


@pytest.mark.slow
def test_a_lone_signal_s_neighbour_is_covered_and_its_copy_is_not_determined():
    X, noises = wide("chain", 0), np.random.default_rng(0).standard_normal((40, 70))
    limits = np.array([wide_regression(X, X[:, 50] + e).confint() for e in noises])[:, :, 51]
    assert np.mean((limits[:, 0] < 0) & (limits[:, 1] > 0)) > 0.7
    X[:, 51] = X[:, 50]
    assert np.isinf(wide_regression(X, 3 * X[:, 50] + noises[0]).se[50:52]).all()


def test_p_values_are_those_of_statsmodels():
    X, y, *_ = correlated(1, 50, 6, signals=2, ratio=0.7)
    X[:, 5] = X[:, 0] + X[:, 1]
    whole, outcome = sm.add_constant(X[:, :5]), 1.0 * (y > 0)
    for family, response in ("linear", y), ("logistic", outcome):
        models = model_set(X, response, family=family, candidates=range(6), size=2, level=1 - 1e-9)
        row = np.flatnonzero((models.models == [1, 3]).all(axis=1))[0]
        if family == "linear":
            small = sm.OLS(y, whole[:, [0, 2, 4]]).fit()
            expected = sm.OLS(y, whole).fit().compare_f_test(small)[1]
        else:
            small = sm.GLM(outcome, whole[:, [0, 2, 4]], sm.families.Binomial()).fit()
            expected = small.score_test(exog_extra=whole[:, [1, 3, 5]])[1].item()
        assert_allclose(
            [models.p_values[row], *models.coefs[row]], [expected, *small.params[1:]], rtol=1e-5
        )


def test_one_column_is_tested_against_twenty_two_at_the_right_level():
    X, rng = correlated(2, 71, 22)[0], np.random.default_rng(0)
    held = [
        [0] in model_set(X, X[:, 0] + e, candidates=range(22), size=1, level=0.9)
        for e in rng.standard_normal((500, 71))
    ]
    assert abs(np.mean(held) - 0.9) < 0.04


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "rows", "columns", "runs"), [("linear", 200, 1000, 60), ("logistic", 500, 100, 30)]
)
@pytest.mark.heavy
def test_the_set_holds_the_true_model(family, rows, columns, runs):
    held = []
    for seed in range(runs):
        X, rng = correlated(seed, rows, columns)[0], np.random.default_rng([seed, 1])
        truth = rng.choice(columns, 3, replace=False)
        mean = X[:, truth].sum(axis=1)
        y = (
            mean + rng.standard_normal(rows)
            if family == "linear"
            else rng.random(rows) < expit(mean)
        )
        models = model_set(X, y, key=jax.random.key(seed), family=family, size=3, repeats=4)
        held.append(truth in models)
    assert sum(held) >= runs - 2


@pytest.mark.parametrize("columns", [3, 50, 300, 4000])
def test_any_number_of_columns_is_reduced_and_a_product_is_found(columns):
    X = correlated(3, 150, columns, signals=1, rho=0)[0]
    y = 2 * (X[:, 0] + X[:, 2] + X[:, 0] * X[:, 2]) + np.random.default_rng(0).standard_normal(150)
    models = model_set(X, y, key=KEY, size=3, repeats=3, level=0.9999)
    assert [0, 2, (2, 0)] in models and [0, 2] not in models


def test_substitutes_are_tabled_and_drawn_by_name():
    X = correlated(4, 60, 4, signals=1, rho=0)[0]
    X[:, 1] = X[:, 0] + 0.01 * X[:, 1]
    y = X[:, 0] + X[:, 2] + 0.3 * np.random.default_rng(0).standard_normal(60)
    frame = pd.DataFrame(X, columns=["<b>a", r"$\b$", "c", "d"])
    models = model_set(frame, y, size=2, products=False)
    assert set(models.table()["model"]) == {"<b>a + c", r"$\b$ + c"}
    assert models.summary().table[1] == {
        "term": "<b>a",
        "frequency": 0.5,
        "substitute": r"$\b$",
        "gain": 1,
    }
    (figure := ss.plot(models)).canvas.draw()
    pyplot.close(figure)


def test_too_many_models_are_refused_at_once_with_their_number():
    X, y, *_ = correlated(5, 300, 100)
    with pytest.raises(ValueError, match="79,375,496 models"):
        model_set(X, y, candidates=range(100))
    assert model_set(X, y, candidates=np.arange(100) % 50 == 7).terms == ((7,), (57,))
    with pytest.raises(ValueError, match="not columns"):
        model_set(X, y, candidates=[0.5, 1.7])
    with pytest.raises(ValueError, match="0 or 1"):
        model_set(X, np.abs(y).round(), key=KEY, family="logistic")
