"""Real series that break simpler methods work with default settings."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from statsmodels.datasets import macrodata

import sokolstat as ss
from tests.data import air_quality, interest_rates

pytestmark = pytest.mark.xdist_group("real series")
MACRO = macrodata.load_pandas().data
SPENDING = ["realgdp", "realcons", "realinv", "realgovt"]


def test_the_bundled_data_is_statsmodels():
    bundled = ss.datasets.macro()
    assert_allclose(bundled["unemployment"], MACRO.unemp[1:])
    assert_allclose(bundled["gdp_growth"], 400 * np.log(MACRO.realgdp).diff()[1:])


@pytest.mark.slow
def test_growth_rates_with_little_memory():
    net = ss.ou.fit(np.log(MACRO[SPENDING]).diff(), 0.25)
    assert (np.diag(net.drift) >= -20).all()
    for name in np.array(SPENDING)[np.asarray(net.at_bound)]:
        assert name in str(net.summary()).split("resolve:")[1]
    assert np.isfinite(net.forecast([0.25, 5]).upper).all()


@pytest.mark.slow
def test_trending_levels_are_forecast_near_their_last_value():
    levels = MACRO[SPENDING][1:]
    net = ss.ou.fit(levels, 0.25)
    assert_allclose(net.forecast(0.25).mean[0], levels.iloc[-1], rtol=0.06)


def test_the_noise_is_unequal_and_correlated():
    series = ss.datasets.macro()
    net = ss.ou.fit(series, time_unit="year")
    values = np.column_stack([series[name] for name in net.names])
    forecast = np.array([net.model.moments(row, 0.25)[0] for row in values[:-1]])
    residuals = values[1:] - forecast
    assert_allclose(net.model.moments(0, 0.25)[1], residuals.T @ residuals / 201, rtol=0.04)


@pytest.mark.slow
def test_air_quality_keeps_its_incomplete_rows():
    net = ss.ou.fit(air_quality(), 1)
    assert "152 steps" in net.summary() and "44 missing cells" in net.summary()
    assert_allclose(net.mean, air_quality().mean(), rtol=0.1)


@pytest.mark.slow
def test_interest_rates_are_forecast_as_well_as_by_a_random_walk():
    rates = interest_rates().to_numpy()
    walk = np.diff(rates, axis=0)

    def errors(select):
        model = ss.ou.fit(rates, 1 / 12, select=select).model
        return rates[1:] - np.array([model.moments(row, 1 / 12)[0] for row in rates[:-1]])

    # Each rule is judged by its own aim. The network's is the likelihood, which weighs the spreads.
    network = errors("network")
    assert np.linalg.det(network.T @ network) < np.linalg.det(walk.T @ walk)
    assert (errors("sure") ** 2).sum() < (walk**2).sum()
