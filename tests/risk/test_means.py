"""Thresholds, boundary terms, James-Stein and Tweedie's formula."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy import stats
from numpy.testing import assert_allclose
from scipy.stats import norm

import sokolstat as ss
from tests.risk.signals import KEY, MEANS, assert_mean, draws, hard, over_draws, soft

TEN_THREES = np.r_[np.full(10, 3.0), np.zeros(90)]


def test_the_exact_risk_has_its_known_minimum_in_any_units():
    best = ss.risk.threshold_risk(1e-6 * MEANS, 1e-6)
    assert_allclose(best.level, 1.478183e-6, rtol=4e-7)
    assert_allclose(best.risk.min(), 86.8922e-12, rtol=6e-7)


@pytest.mark.parametrize("kind", ["soft", "hard"])
def test_exact_curves_agree_with_simulation(kind):
    exact, y = ss.risk.threshold_risk(TEN_THREES, 1.0, 2.0, kind=kind), draws(TEN_THREES, 20_000)
    fits = np.asarray({"soft": soft, "hard": hard}[kind](2.0, y))
    assert_mean(((fits - TEN_THREES) ** 2).sum(axis=1), exact.risk)
    assert_mean(((fits - y) ** 2).sum(axis=1), exact.rss)
    assert_mean(((fits - TEN_THREES) * (y - TEN_THREES)).sum(axis=1), exact.df)
    assert kind == "soft" or round(float(exact.df), 2) == 36.78


def test_no_threshold_has_a_lower_sure_than_the_chosen_one():
    y = np.round(draws(MEANS, 1)[0], 1)  # with ties
    found = ss.risk.soft_threshold(y, 1.0)
    levels = np.r_[found.level, np.linspace(0, 14, 3000)][:, None]
    sure = 500 + np.minimum(y**2, levels**2).sum(axis=1) - 2 * (np.abs(y) <= levels).sum(axis=1)
    assert_allclose([found.risk.min(), sure.min()], sure[0], rtol=1e-12)
    assert_allclose(found.fitted, soft(found.level, y), atol=1e-14)


def test_the_hard_threshold_s_boundary_term_closes_the_gap():
    def estimate(y, _):
        plain = ss.risk.boundary_term(abs(y), 1, 2.0, 1.0, bandwidth=0.2, extrapolate=False)
        return ss.risk.hard_threshold(y, 1.0, [1.0, 2.0, 3.0]), plain

    path, plain = over_draws(estimate, TEN_THREES, 6000)
    exact = ss.risk.threshold_risk(TEN_THREES, 1.0, [1.0, 2.0, 3.0], kind="hard")
    assert_allclose(path.df.mean(axis=0), exact.df, rtol=0.025)
    assert_mean(path.divergence[:, 1], 12.5, 0.005)
    assert_mean(path.divergence[:, 1] + plain, 37.9, 0.005)
    assert path.df[:, 1].std() < 1.1 * 8.9


def _truncated(level, y):
    left, values, right = jnp.linalg.svd(y, full_matrices=False)
    return left * hard(level, values) @ right


def test_singular_values_have_their_divergence_and_df():
    mean = np.eye(15, 10) * np.r_[10, 7, 4, np.zeros(7)]
    levels = np.array([3.0, 5.0, 7.0])

    def estimate(y, _):
        fits = jax.vmap(_truncated, (0, None))(levels, y)
        return ss.risk.singular_value_threshold(y, 1.0, levels).df, (
            (fits - mean) * (y - mean)
        ).sum((1, 2))

    corrected, covariance = over_draws(estimate, mean, 6000)
    assert_allclose(corrected.mean(axis=0), covariance.mean(axis=0), rtol=0.03)


def test_a_user_s_knots_give_the_built_in_paths():
    y, levels = draws(np.eye(7, 5) * 4, 1)[0], [2.0, 3.0]
    for family, knots, built_in in (
        (hard, jnp.abs, ss.risk.hard_threshold),
        (_truncated, jnp.linalg.svdvals, ss.risk.singular_value_threshold),
    ):
        found, expected = (
            ss.risk.knot_path(
                family, y, 0.8, levels, knots=knots, bandwidth=None if family is hard else 0.3
            ),
            built_in(y, 0.8, levels),
        )
        for name in "rss", "divergence", "df", "risk", "fitted":
            assert_allclose(getattr(found, name), getattr(expected, name), rtol=1e-6, atol=1e-9)


def test_knots_need_not_scale_with_the_data():
    def family(level, y):
        return jnp.where(y**2 > level, 0.8 * y, 0.1 * y)

    mean = TEN_THREES[::5]
    found = over_draws(
        lambda y, _: ss.risk.knot_path(family, y, 1.0, 4.0, knots=jnp.square), mean, 4000
    )
    truth = ss.risk.simulate_df(partial(family, 4.0), mean, 1.0, key=KEY, draws=40_000)
    assert_allclose(found.df.mean(), truth.df, rtol=0.05)


@pytest.mark.parametrize(
    ("mean", "options", "risk"),
    [
        (MEANS, {"positive": False}, 400.6),
        (MEANS, {"positive": False, "towards": "mean"}, 397.7),
        (np.full(10, 5.0), {"positive": False, "towards": "mean"}, 3),
        (np.full(10, 5.0), {"towards": "mean"}, 2.26),
    ],
)
def test_james_stein_risks(mean, options, risk):
    found = over_draws(lambda y, _: ss.risk.james_stein(y, 1.0, **options), mean, 4000)
    assert_mean(found.risk, risk, 0.001)
    assert_mean(((found.fitted - mean) ** 2).sum(axis=1), risk, 0.001)


def test_james_stein_s_closed_forms_are_autodiff_s():
    fit = partial(ss.risk.james_stein, sigma=0.5, towards="mean")
    for y in draws(np.zeros(8), 1)[0] * np.array([[1], [0.1]]):
        found, expected = fit(y), ss.sure(fit, y, 0.5, continuous=True)
        for name in "df", "risk", "error":
            assert_allclose(getattr(found, name), getattr(expected, name), rtol=1e-10)


def _binomial(eta, x):
    return stats.binom.logpmf(x, 12, jax.nn.sigmoid(eta))


FAMILIES = {
    "normal": ({"sigma": 2.0}, lambda mean, x: stats.norm.logpdf(x, mean, 2.0), [-1.0, 5.0]),
    "gamma": ({"shape": 3.0}, lambda rate, x: stats.gamma.logpdf(x, 3.0, 0, 1 / rate), [0.5, 3.0]),
    "poisson": ({}, lambda mean, x: stats.poisson.logpmf(x, mean), [1.0, 6.0]),
    _binomial: ({"atoms": np.linspace(-3, 3, 61)}, _binomial, [-1.0, 0.7]),
}


def _posterior(family, x):
    """Under masses of 0.7 and 0.3 on the two atoms."""
    logpdf, atoms = FAMILIES[family][1], np.array(FAMILIES[family][2])
    shares = np.asarray(jax.nn.softmax(logpdf(atoms, x[:, None]) + np.log([0.7, 0.3]), axis=1))
    return shares @ atoms, shares @ atoms**2 - (shares @ atoms) ** 2


@pytest.mark.parametrize("family", FAMILIES)
def test_tweedie_s_formula_gives_the_exact_posterior(family):
    (options, logpdf, atoms), x = FAMILIES[family], np.array([1.0, 2.0, 4.0, 7.0])

    def marginal(x):
        return jax.nn.logsumexp(logpdf(np.array(atoms), x), b=np.array([0.7, 0.3]))

    found = ss.risk.tweedie(x, family, marginal=marginal, **options)
    assert_allclose([found.mean, found.variance], _posterior(family, x), rtol=1e-8, atol=1e-12)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.slow
def test_a_fitted_marginal_nearly_reaches_the_bayes_risk(family):
    rng, (options, _, atoms) = np.random.default_rng(1), FAMILIES[family]
    truth = rng.choice(atoms, 20_000, p=[0.7, 0.3])
    samplers = {
        "normal": lambda: rng.normal(truth, 2),
        "gamma": lambda: rng.gamma(3, 1 / truth),
        "poisson": lambda: rng.poisson(truth),
        _binomial: lambda: rng.binomial(12, 1 / (1 + np.exp(-truth))),
    }
    x = samplers[family]().astype(float)
    found, best = ss.risk.tweedie(x, family, **options), _posterior(family, x)[0]
    # The most extreme observations could as well come from a third atom.
    inner = (x >= np.quantile(x, 0.01)) & (x <= np.quantile(x, 0.99))
    loss = np.mean((found.mean - truth)[inner] ** 2)
    assert loss < 1.08 * np.mean((best - truth)[inner] ** 2)
    assert_allclose(found.variance[inner].mean(), loss, rtol=0.2)


def test_far_outliers_keep_their_values_and_leave_the_rest_alone():
    x = np.r_[draws(np.zeros(300), 1)[0], 1e3 * np.arange(1, 41)]
    found = ss.risk.tweedie(x, sigma=1.0)
    assert np.abs(found.mean[300:] - x[300:]).max() < 0.3 and np.mean(found.mean[:300] ** 2) < 0.05
    assert len(found.atoms) > 256
    assert jax.jit(partial(ss.risk.tweedie, sigma=1.0))(x).status == ss.Status.TOO_FEW_ATOMS


def test_a_family_in_another_parameter_is_refused():
    with pytest.raises(ss.FitError, match="eta"):
        ss.risk.tweedie([1.0, 2.0], FAMILIES["poisson"][1], atoms=[1.0, 2.0, 3.0])
    with pytest.raises(ValueError, match=r"counts, but x\[1\]"):
        ss.risk.tweedie([1.0, 2.5], "poisson")
    with pytest.raises(ValueError, match="sigma"):
        ss.risk.tweedie([1.0, 2.5])


def test_the_boundary_term_holds_at_the_high_thresholds_of_large_signals():
    # Normal quantiles stand in for a sample, without its noise.
    y, levels = norm.ppf((np.arange(10**6) + 0.5) / 10**6), [3.0, 3.5, 4.0]
    exact = 10**6 * ss.risk.threshold_risk([0.0], 1.0, levels, kind="hard").df
    assert_allclose(ss.risk.hard_threshold(y, 1.0, levels).df, exact, rtol=0.04)


@pytest.mark.parametrize(("size", "spread"), [(20, 5), (20, 50), (200, 50), (200, 1)])
@pytest.mark.slow
@pytest.mark.heavy
def test_tweedie_s_variances_are_honest_for_sparse_data(size, spread):
    losses, variances = [], []
    for mean, noise in draws(np.zeros((2, size)), 30):
        found = ss.risk.tweedie(spread * mean + noise, sigma=1.0, capacity=512)
        losses.append(np.mean((found.mean - spread * mean) ** 2))
        variances.append(found.variance.mean())
    assert np.mean(losses) < 1.2 * spread**2 / (1 + spread**2)
    assert_allclose(np.mean(variances), np.mean(losses), rtol=0.25)


def test_large_counts_keep_their_variances():
    rng = np.random.default_rng(0)
    found = ss.risk.tweedie(rng.poisson(rng.normal(1e8, 1e4, 2000)), "poisson")
    assert_allclose(np.quantile(found.variance / 1e8, [0.1, 0.9]), 0.5, atol=0.15)
