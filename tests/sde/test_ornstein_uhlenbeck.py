import pickle

import jax
import numpy as np
import pandas as pd
import pytest
from jax.test_util import check_grads
from numpy.testing import assert_allclose
from scipy.linalg import expm, solve_continuous_lyapunov

import sokolstat as ss

DRIFT = np.array([[-1, 0.5, 0], [0.8, -1, 0], [0, 0.7, -0.5]])
MEAN = np.array([1.0, 0, -1])
SIGMA = np.array([[0.5, 0, 0], [0.2, 0.4, 0], [0, 0.1, 0.3]])
STATIONARY = solve_continuous_lyapunov(DRIFT, -SIGMA @ SIGMA.T)


@pytest.fixture
def ou():
    return ss.sde.OrnsteinUhlenbeck(DRIFT, MEAN, sigma=SIGMA, names="xyz")


@pytest.mark.parametrize("key", [0, "x"])
def test_an_intervention_has_the_known_moments(ou, key):
    mean, covariance = ou.do({key: 3.0}).moments(MEAN, 2.0)
    assert_allclose(mean, [3, 1.383464, -0.104949], atol=1e-6)
    assert_allclose(np.diag(covariance), [0, 0.098168, 0.147074], atol=1e-6)


def test_long_horizons_reach_the_limit(ou):
    held = ou.do({"x": 3.0})
    assert_allclose(held.mean, [3, 1.6, 1.24])
    for model in (ou, held):
        for ours, limit in zip(model.moments(MEAN, 1000.0), model.stationary(), strict=True):
            assert_allclose(ours, limit, atol=1e-10)
    assert_allclose(ou.stationary()[1], STATIONARY)


def test_a_later_intervention_replaces_an_earlier_one(ou):
    assert_allclose(ou.do({"x": 1.0, "z": 0.0}).do({"x": 3.0}).mean, [3, 1.6, 0])


def test_an_intervention_can_remove_stability():
    ou = ss.sde.OrnsteinUhlenbeck([[0.5, -2], [2, -2]], noise_cov=np.eye(2))
    assert np.isfinite(ou.mean).all() and np.isnan(ou.do({1: 1.0}).mean).all()
    with pytest.raises(ValueError, match="unstable"):
        ou.do({1: 1.0}).simulate([0, 1], key=jax.random.key(0))


@pytest.mark.parametrize("times", [[0, 1, 2], [0, 0.1, 2]])
def test_simulation_has_the_exact_law(ou, times):
    paths = np.asarray(ou.simulate(times, key=jax.random.key(0), paths=100_000).values)
    assert_allclose(paths.mean(axis=0), [MEAN] * 3, atol=0.01)
    joint = np.cov(paths[:, 2].T, paths[:, 0].T)
    assert_allclose(joint[:3], np.hstack([STATIONARY, expm(2 * DRIFT) @ STATIONARY]), atol=0.008)


def test_forecast_bands_cover_simulations(ou):
    held, keys = ou.do({"x": 3.0}), jax.random.split(jax.random.key(1), 50_000)
    ends = jax.vmap(lambda key: held.simulate([0, 2], MEAN, key=key).values[1])(keys)
    forecast = held.forecast(MEAN, [2.0], level=0.8)
    inside = (forecast.lower <= ends) & (ends <= forecast.upper)
    assert_allclose(np.asarray(inside).mean(axis=0), [1, 0.8, 0.8], atol=0.006)
    assert forecast.to_frame()["variable"].tolist() == ["x", "y", "z"]


def test_units_do_not_matter(ou):
    units = np.array([1e-8, 1, 1e9])
    drift, sigma = DRIFT * units[:, None] / units, units[:, None] * SIGMA
    mean, covariance = ss.sde.OrnsteinUhlenbeck(drift, units * MEAN, sigma=sigma).moments(0, 3.0)
    expected = ou.moments(0, 3.0)
    assert_allclose(mean / units, expected[0], rtol=1e-10)
    assert_allclose(covariance / np.outer(units, units), expected[1], rtol=1e-10)


@pytest.mark.slow
def test_effects_are_differentiable():
    def effect(drift, level, t):
        held = ss.sde.OrnsteinUhlenbeck(drift, MEAN, sigma=SIGMA).do({0: level})
        return held.forecast(MEAN, t).upper, held.mean

    check_grads(jax.jit(effect), (DRIFT, 3.0, 2.0), order=1)


def test_a_labelled_state_is_matched_by_name(ou):
    expected = ou.moments([1, 2, 3], 1.0)[0]
    for state in ({"z": 3, "x": 1, "y": 2}, pd.Series({"z": 3, "x": 1, "y": 2})):
        assert_allclose(pickle.loads(pickle.dumps(ou)).moments(state, 1.0)[0], expected)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda ou: ss.sde.OrnsteinUhlenbeck(DRIFT, MEAN), "noise_cov= or sigma="),
        (lambda ou: ss.sde.OrnsteinUhlenbeck(DRIFT, MEAN, sigma=MEAN), "shared noise"),
        (lambda ou: ss.sde.OrnsteinUhlenbeck(DRIFT, MEAN, noise_cov=SIGMA), "symmetric"),
        (lambda ou: ss.sde.OrnsteinUhlenbeck(DRIFT[:2], sigma=SIGMA), "square"),
        (lambda ou: ou.do({"w": 1.0}), "'w'"),
        (lambda ou: ou.do({"x": np.nan}), "finite"),
        (lambda ou: ou.moments(MEAN, -1.0), "t must be"),
        (lambda ou: ou.moments(MEAN[:2], 1.0), "x0 must have shape"),
        (lambda ou: ou.forecast(MEAN, 1.0, level=95), "between 0 and 1"),
        (lambda ou: ou.simulate([1, 0], key=jax.random.key(0)), "times"),
    ],
)
def test_bad_input_is_named(ou, call, message):
    with pytest.raises(ValueError, match=message):
        call(ou)


def test_effects_have_the_known_values(ou):
    effect = ou.effect({"x": 3.0}, [0, 2, np.inf])
    expected = [[3, 0, -1], [3, 1.383464, -0.104949], [3, 1.6, 1.24]]
    assert_allclose(effect.intervened, expected, atol=1e-6)
    assert_allclose(effect.estimate, expected - MEAN, atol=1e-6)
    assert_allclose(ou.effect({"x": 3}, against={"x": 2}, outcome="z")["z"], [1.12])
    assert "se" not in effect.to_frame()


@pytest.mark.slow
def test_total_effects_are_the_slopes_of_the_long_run_means(ou):
    slopes = [ou.do({j: 1.0}).mean - ou.do({j: 0.0}).mean for j in range(3)]
    total = ou.total_effects()
    assert_allclose(total.estimate, np.transpose(slopes), atol=1e-12)
    assert len(total.to_frame()) == 4 and (total.estimate[:2, 2] == 0).all()
    assert_allclose(ou.do({"y": 1.0}).total_effects("x").estimate[:, 0], [1, 0, 0])

    def of_drift(drift):
        model = ss.sde.OrnsteinUhlenbeck(drift, MEAN, sigma=SIGMA)
        return model.total_effects().estimate, model.effect({2: 1.0}, [1.0, np.inf]).estimate

    check_grads(jax.jit(of_drift), (DRIFT,), 1, modes=["rev"], eps=1e-6)


def test_an_unstable_intervention_gets_a_clear_answer():
    ou = ss.sde.OrnsteinUhlenbeck([[0.5, -2], [2, -2]], noise_cov=np.eye(2), names="ab")
    assert ou.stable and not ou.do({"b": 1.0}).stable
    with pytest.raises(ss.FitError, match="unstable"):
        ou.effect({"b": 1.0})
    assert ou.effect({"b": 1.0}, throw=False).status == ss.Status.UNSTABLE
    assert_allclose(ou.effect({"b": 1.0}, 2.0)["a"], -4 * np.expm1(1))
    total = ou.total_effects()
    assert_allclose(total.estimate, [[1, np.nan], [1, 1]])
    assert "Holding b leaves the system unstable" in total.summary()


def test_an_unstable_part_out_of_reach_does_not_hide_a_total_effect():
    drift = [[0.3, 0, 0], [1, -1, 0], [0, 2, -4]]
    total = ss.sde.OrnsteinUhlenbeck(drift, noise_cov=np.eye(3)).total_effects(1)
    assert_allclose(total.estimate[:, 0], [0, 1, 0.5])
    model = ss.sde.OrnsteinUhlenbeck(drift, noise_cov=np.eye(3))
    assert_allclose(model.effect({1: 1}, against={1: 0}, outcome=2).estimate, [[0.5]])


def test_frames_are_matched_by_label(ou):
    def frame(matrix):
        return pd.DataFrame(matrix, [*"xyz"], [*"xyz"]).loc[[*"zxy"], [*"yzx"]]

    for noise in ({"noise_cov": frame(SIGMA @ SIGMA.T)}, {"sigma": frame(SIGMA)}):
        found = ss.sde.OrnsteinUhlenbeck(frame(DRIFT), **noise, names="xyz")
        assert_allclose([found.drift, found.noise_cov], [ou.drift, ou.noise_cov])
    assert ss.sde.OrnsteinUhlenbeck(frame(DRIFT), **noise).names == (*"yzx",)
