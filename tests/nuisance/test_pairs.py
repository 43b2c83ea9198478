import jax
import jax.numpy as jnp
import numpy as np
import pytest
from matplotlib import pyplot
from numpy.testing import assert_allclose
from scipy.special import exprel

import sokolstat as ss
from sokolstat.nuisance import eliminate, matched_pairs
from tests import data


def simulate(model, psi, shape, seed=0):
    rng = np.random.default_rng(seed)
    lam = rng.uniform(1, 4, shape)
    rates = (lam * psi, lam / psi) if model == "ratio" else (lam + psi, lam - psi)
    return rng.exponential(size=(2, *shape)) / rates


@pytest.mark.slow
@pytest.mark.parametrize(("model", "psi"), [("ratio", 1.5), ("difference", 0.5)])
def test_intervals_cover(model, psi):
    def limits(t, c):
        return matched_pairs(t, c, model=model).confint()

    lower, upper = jax.jit(jax.vmap(limits))(*simulate(model, psi, (4000, 50)))
    assert abs(np.mean((lower < psi) & (psi < upper)) - 0.95) < 0.012


@pytest.mark.slow
def test_censored_pairs_are_used_validly_or_refused():
    times = simulate("ratio", 1.5, (4000, 100))
    ends = np.random.default_rng(1).exponential(1, times.shape)

    def fit(times, events):
        found = matched_pairs(*times, events=tuple(events))
        return found.psi, *found.confint()

    psi, lower, upper = jax.vmap(fit, 1)(np.minimum(times, ends), times < ends)
    assert (
        abs(np.median(psi) - 1.5) < 0.02 and 0.95 <= np.mean((lower < 1.5) & (upper > 1.5)) < 0.98
    )
    with pytest.raises(ValueError, match="censoring"):
        matched_pairs([1, 2], [3, 4], model="difference", events=([1, 0], [1, 1]))
    coarse = np.ceil(2 * times.reshape(2, -1)) / 2
    with pytest.raises(ss.FitError, match="same recorded time"):
        matched_pairs(*np.minimum(coarse, 2), events=tuple(coarse <= 2))
    with pytest.raises(ss.FitError, match=f"above {(0.025**0.5 / (1 - 0.025**0.5)) ** 0.5:.4f}"):
        matched_pairs([1, 2], [3, 4], events=([1, 1], [0, 0]))
    with pytest.raises(ValueError, match=r"control must be positive.*\[1\]"):
        matched_pairs([1, 2], [3, 0])


@pytest.mark.parametrize("unit", [1.0, 1e-8, 1e8])
def test_the_difference_maximises_its_conditional_likelihood_in_any_units(unit):
    t, c = simulate("difference", 0.5, (40,))
    psi = matched_pairs(t * unit, c * unit, model="difference").psi * unit + np.array(
        [[-1e-5], [1e-5]]
    )
    below, above = (-2 * psi * t - np.log(exprel(-2 * np.asarray(psi) * (t + c)))).sum(axis=1)
    assert abs(above - below) < 1e-10


@data.needs_folder
def test_kidneys_and_retinopathy():
    kidneys = data.read("kidney_pairs").query("event_first == 1 and event_second == 1")
    fit = matched_pairs(kidneys.time_first, kidneys.time_second)
    assert_allclose([fit.psi, *fit.confint()], [1.1529, 0.8087, 1.6432], atol=5e-5)
    eyes = data.read("retinopathy_pairs")
    fit = matched_pairs(
        eyes.time_treated, eyes.time_control, events=(eyes.event_treated, eyes.event_control)
    )
    assert fit.firsts.tolist() == [28, 83] and "other 86" in fit.summary()
    assert_allclose(np.square([fit.psi, *fit.confint()]), [0.337, 0.212, 0.523], atol=5e-4)
    pyplot.close(ss.plot(fit))


def _exponential(rate, clock=lambda y: y):
    return lambda psi, lam, y: -jnp.expm1(-rate(psi, lam) * clock(y))


def _log_logistic(rate):
    return lambda psi, lam, y: jax.nn.sigmoid(2 * jnp.log(rate(psi, lam) * y))


def _logistic(z):
    return -np.logaddexp(0, z) - np.logaddexp(0, -z)


ROUTES = {
    "multiplicative": (
        [_exponential(lambda p, k: k * p), _exponential(lambda p, k: k / p)],
        "marginal",
        lambda psi, t, c: _logistic(np.log(psi**2 * t / c)),
    ),
    "additive": (
        [_exponential(lambda p, k: k + p), _exponential(lambda p, k: k - p)],
        "conditional",
        lambda psi, t, c: -2 * psi * t - np.log(exprel(-2 * psi * (t + c))),
    ),
    "Gompertz": (
        [_exponential(lambda p, k: k * p, jnp.expm1), _exponential(lambda p, k: k, jnp.expm1)],
        "marginal",
        lambda psi, t, c: _logistic(np.log(psi * np.expm1(t) / np.expm1(c))),
    ),
    "log-logistic": (
        [_log_logistic(lambda p, k: k * p), _log_logistic(lambda p, k: k)],
        "marginal",
        None,
    ),
    "neither": ([_exponential(lambda p, k: k), _exponential(lambda p, k: k**2 + p)], None, None),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", ROUTES)
def test_the_search_finds_each_model_s_route(name):
    (members, kind, closed), (t, c) = ROUTES[name], simulate("ratio", 1.0, (30,)).clip(max=1.5)
    route = eliminate(*members, psi=(0.3, 0.9), phi=(1, 4))
    assert route.kind == kind
    if closed is not None:
        found = route.loglik(0.8, t, c) - route.loglik(0.4, t, c)
        assert_allclose(found, closed(0.8, t, c) - closed(0.4, t, c), atol=1e-7)
    if name == "additive":
        assert_allclose(route.fit(t, c).psi, matched_pairs(t, c, model="difference").psi, atol=1e-6)
    if kind is None:
        assert "does not prove" in route.summary()
        with pytest.raises(ValueError, match="No likelihood"):
            route.fit(t, c)


def test_rounded_times_are_refused_and_the_order_needs_no_exponential_law():
    treated, control = np.random.default_rng(0).exponential(size=(2, 2000)) / [[2], [0.5]]
    with pytest.raises(ss.FitError) as error:
        matched_pairs(np.ceil(2 * treated), np.ceil(2 * control))
    assert error.value.status == ss.Status.TOO_MANY_TIES
    lower, upper = matched_pairs(treated**0.5, control**0.5, model="order").confint()
    assert lower < 2 < upper
