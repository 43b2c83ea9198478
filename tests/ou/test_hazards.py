"""Features of real series that must neither invent edges nor mislead a forecast."""

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.linalg import expm

import sokolstat as ss
from tests.ou.test_fit import CHAIN, NOISE, driven, replicates
from tests.simulate import edges, f1, simulate

pytestmark = pytest.mark.slow


def independent(rng, rows=600):
    return simulate(rng, -np.eye(3), np.full(rows - 1, 0.5))


def dropout(rng):
    series = independent(rng) + 20
    series[300] = 0
    return series


def volatile_spell(rng):
    return independent(rng) * np.where(np.arange(600) // 50 == 4, 4, 1)[:, None]


def walks(rng):
    return rng.normal(0.1, 1, (600, 3)).cumsum(axis=0)


def prices(rng):
    return np.exp(0.04 * walks(rng))


@pytest.mark.parametrize("make", [dropout, volatile_spell, walks, prices])
@pytest.mark.heavy
def test_independent_series_stay_unconnected(make):
    found = [edges(ss.ou.fit(make(np.random.default_rng(s)), 0.5).drift).sum() for s in range(30)]
    assert np.mean(found) <= 0.4


@pytest.mark.parametrize("kind", [str, int])
def test_a_season_of_categories_has_its_effects_and_forecasts(kind):
    season, effects = np.arange(2000) % 4, np.array([0.0, 6, -6, 12])
    series = driven(np.random.default_rng(0), CHAIN, np.array([1.0, 0, 0]), effects[season])
    net = ss.ou.fit(series, 0.5, inputs={"season": pd.Categorical(season.astype(kind))})
    assert f1(net.drift, CHAIN) == 1
    assert (np.abs(net.input_effects[0] - effects[1:]) < 4 * net.input_se[0]).all()

    carry, state, expected = expm(0.5 * CHAIN), series[-1], []
    for effect in effects[[3, 0, 1, 2]]:
        state = carry @ state + effect * np.linalg.solve(CHAIN, carry - np.eye(3))[:, 0]
        expected.append(state)
    forecast = net.forecast([0.5, 1, 1.5, 2], inputs={"season": np.arange(4).astype(kind)})
    assert_allclose(forecast.mean, expected, atol=0.2)
    for bad in ({"season": 7}, {"season": [0, 1]}, {"month": 1}):
        with pytest.raises(ValueError, match="season"):
            net.forecast(0.5, inputs=bad)


def test_an_input_that_acts_at_once_moves_the_forecast_at_once():
    dose = np.arange(2000) // 50 % 2 == 0
    series = independent(np.random.default_rng(1), 2000) + np.outer(dose, [5, 0, 0])
    net = ss.ou.fit(series, 0.5, inputs={"dose": dose})
    expected = np.outer(np.exp([-3, -0.5]), series[-1]) + np.array([5, 0, 0])
    assert_allclose(net.forecast([3, 0.5], inputs={"dose": 1}).mean, expected, atol=0.4)


def test_the_model_holds_a_trend_at_its_last_level():
    year = 1700 + np.arange(2000) / 2
    series = independent(np.random.default_rng(2), 2000) + 0.1 * year[:, None]
    assert_allclose(ss.ou.fit(series, 0.5, inputs={"year": year}).model.mean, 270, atol=0.5)


@pytest.mark.parametrize("jitter, delay", [(0.001, 0), (0, 100)])
def test_replicates_on_one_schedule_share_their_course(jitter, delay):
    rng, (dish, tick) = np.random.default_rng(3), np.divmod(np.arange(600), 30)
    course = 3 * rng.standard_normal((30, 1)).cumsum(axis=0)
    series = (replicates(rng, -np.eye(3), 20, 30) + course).reshape(-1, 3)
    times = tick / 2 + jitter * rng.standard_normal(600) + delay * dish
    net = ss.ou.fit(series, times=times, groups=dish)
    assert not len(net.edges()) and "Removed the time course" in net.summary()


@pytest.mark.parametrize("count, share", [(2, 0.2), (3, 0.1), (20, 0.2)])
@pytest.mark.heavy
def test_missing_cells_among_replicates_leave_no_bias(count, share):
    rng = np.random.default_rng(4)
    series = replicates(rng, CHAIN, count, 30_000 // count).reshape(-1, 3)
    series[rng.random(series.shape) < share] = np.nan
    net = ss.ou.fit(series, 0.5, groups=np.arange(30_000) * count // 30_000)
    assert f1(net.drift, CHAIN) == 1
    assert_allclose(net.drift, CHAIN, atol=0.07)


def test_missing_cells_with_unequal_steps_leave_the_noise_unbiased():
    rng = np.random.default_rng(5)
    steps = rng.choice([0.02, 0.5, 1], 12_000)
    series = simulate(rng, CHAIN, steps, NOISE)
    series[rng.random(series.shape) < 0.2] = np.nan
    net = ss.ou.fit(series, times=np.append(0, steps.cumsum()))
    assert_allclose(np.diag(net.noise_cov), np.diag(NOISE), rtol=0.05)


def test_a_forecast_from_a_missing_cell_is_uncertain_at_once():
    series = independent(np.random.default_rng(6))
    series[-20:, 0] = np.nan
    forecast = ss.ou.fit(series, 0.5).forecast(0.0)
    assert_allclose(forecast.upper[0] - forecast.mean[0], [1.96 * 0.5**0.5, 0, 0], rtol=0.15)
    with pytest.raises(ValueError, match="not differentiable"):
        jax.grad(lambda u: ss.ou.path(series, 0.5, inputs=u).drifts.sum())(np.arange(600.0))


def test_cross_validation_of_before_and_after_pairs_holds_out_series():
    series = replicates(np.random.default_rng(7), CHAIN, 600, 2).reshape(-1, 3)
    net = ss.ou.fit(series, 0.5, groups=np.arange(1200) // 2, select="cv")
    assert edges(net.drift)[edges(CHAIN)].all()


def test_derivatives_see_the_default_penalties_and_the_inputs_move():
    series, season = simulate(np.random.default_rng(8), CHAIN, np.full(599, 0.5)), np.arange(600)

    def entry(move):
        moved = series + move * np.outer(series[:, 0], [0, 1, 0])
        path = ss.ou.path(moved, 0.5, inputs=np.sin(season / 9) + move * series[:, 2])
        return path.drifts[15, 1, 0]

    expected = (entry(1e-5) - entry(-1e-5)) / 2e-5
    assert_allclose(jax.jvp(entry, (0.0,), (1.0,))[1], expected, rtol=1e-4)
