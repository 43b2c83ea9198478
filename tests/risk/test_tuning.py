import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose
from scipy.ndimage import uniform_filter1d

import sokolstat as ss
from tests.risk.signals import KEY, MEANS, assert_mean, draws, hard, over_draws, soft

Y = draws(MEANS, 1)[0]


def loss(fitted, mean=MEANS):
    return ((np.asarray(fitted) - mean) ** 2).sum(axis=-1)


@pytest.mark.parametrize("start", [0.05, 6.0])
@pytest.mark.slow
def test_descent_reaches_the_loss_of_a_grid_search(start):
    mean = np.tile(MEANS, 4)
    levels, losses = np.linspace(0, 4, 81), []
    for y in draws(mean, 6):
        descent = ss.tune(soft, y, 1.0, start, key=KEY, risk=False)
        search = ss.risk.soft_threshold(y, 1.0, levels)
        losses.append([loss(descent.fitted, mean), loss(search.fitted, mean)])
    ours, grid = np.mean(losses, axis=0)
    assert ours < 1.02 * grid


@pytest.mark.parametrize("unit", [1.0, 1e-3])
@pytest.mark.parametrize("start", [0.0, 0.1, 0.5, 20.0])
@pytest.mark.slow
def test_descent_escapes_plateaus_and_crosses_jumps_in_any_units(start, unit):
    for key in jax.random.split(KEY, 3):
        for family in hard, soft:
            tuned = ss.tune(family, unit * Y, unit, unit * start, key=key, risk=False)
            assert loss(tuned.fitted / unit) < loss(Y) / 4  # a stalled search does no better than Y


@pytest.mark.slow
@pytest.mark.heavy
def test_hundreds_of_parameters_reach_their_closed_form():
    spreads = np.geomspace(0.5, 3, 300)[:, None]
    y = draws(spreads * draws(np.zeros((300, 20)), 1, seed=1)[0], 1)[0]
    tuned = ss.tune(lambda c, y: c["gain"] * y, y, 1.0, {"gain": np.ones((300, 1))}, key=KEY)
    best = 1 - 1 / (y**2).mean(axis=1, keepdims=True)
    assert np.abs(tuned.params["gain"] - best).mean() < 0.02
    # Each factor depends on its row's y, which adds twice its shrinkage to df.
    assert_allclose(tuned.risk - tuned.optimistic, 4 * (1 - best).sum(), rtol=0.25)


@pytest.mark.slow
@pytest.mark.heavy
def test_the_reported_risk_is_that_of_the_whole_procedure():
    def tuned(y, key):
        return ss.tune(lambda c, y: c * y, y, 1.0, np.ones((10, 1)), key=key, steps=60, draws=4)

    mean = np.tile([1.0, -1.0], (10, 3))
    found = over_draws(tuned, mean, 300)
    losses = loss(found.fitted, mean).sum(axis=1)
    assert_mean(found.risk - losses, 0)
    assert found.optimistic.mean() < 0.6 * losses.mean()


@pytest.mark.slow
def test_the_least_sure_is_optimistic_and_sure_of_the_procedure_is_not():
    def estimate(y, key):
        chosen = ss.risk.soft_threshold(y, 1.0)
        whole = ss.sure(
            lambda y: ss.risk.soft_threshold(y, 1.0), y, 1.0, key=key, draws=8, probes=2
        )
        return chosen.risk.min(), ((chosen.fitted - MEANS) ** 2).sum(), whole.risk

    least, losses, whole = over_draws(estimate, MEANS, 500)
    assert_mean(least, 76.3, 0.01)
    assert_mean(losses, 91.3, 0.01)
    assert_mean(whole, 91.3, 0.01)


def test_a_grid_keeps_whole_numbers_for_a_function_outside_jax():
    mean = np.sin(np.linspace(0, 6, 300))
    y, widths = draws(mean, 1)[0], [1, 5, 41, 299]
    tuned = ss.tune(lambda k, y: uniform_filter1d(y, k), y, 1.0, grid=widths, key=KEY, draws=4)
    assert tuned.params == 41 and tuned.history.shape == (4,)
    assert abs(tuned.df - 300 / 41) < 2


def test_a_grid_of_several_parameters():
    grid = {"level": [0.1, 1.5, 1.5], "gain": [1.0, 0.2, 1.0]}
    tuned = ss.tune(
        lambda p, y: p["gain"] * soft(p["level"], y), Y, 1.0, grid=grid, key=KEY, risk=False
    )
    assert tuned.params == {"level": 1.5, "gain": 1.0} and tuned.risk is None


@pytest.mark.slow
def test_a_network_comes_back_whole_from_the_user_s_optimiser():
    def family(net, y):
        return y * jax.nn.sigmoid(jax.vmap(net)(jnp.abs(y)))

    start, y = eqx.nn.MLP("scalar", "scalar", 8, 1, key=KEY), Y.astype(np.float32)
    tuned = ss.tune(
        family, y, 1.0, start, key=KEY, optimizer=optax.adam(0.05), continuous=True, risk=False
    )
    assert_allclose(family(tuned.params, y), tuned.fitted, atol=1e-5)
    assert loss(tuned.fitted) < 60 and len(tuned.to_frame()) == 25


@pytest.mark.slow
def test_bounds_hold_and_a_dead_start_is_reported():
    options = {"key": KEY, "risk": False, "steps": 40}
    assert_allclose(ss.tune(soft, Y, 1.0, 0.3, bounds=(0, 0.9), **options).params, 0.9)
    with pytest.raises(ss.FitError, match="no effect"):
        ss.tune(soft, Y, 1.0, 1e6, **options)
    with pytest.raises(ss.FitError, match="position 1"):
        ss.tune(lambda c, y: c * y / c, Y, 1.0, grid=[1.0, 0.0], key=KEY, risk=False)
    with pytest.raises(ValueError, match="either start"):
        ss.tune(soft, Y, 1.0, key=KEY)
    with pytest.raises(ValueError, match="lengths"):
        ss.tune(soft, Y, 1.0, grid={"a": [1, 2], "b": [1]}, key=KEY)
