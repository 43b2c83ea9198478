import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import statsmodels.api as sm
from jax.scipy.stats import expon, gamma, norm, poisson
from numpy.testing import assert_allclose
from scipy import integrate, optimize, stats

import sokolstat as ss
from sokolstat.core.dependence import equations
from sokolstat.core.distributions import cutoff, weighted_chi2_tail
from tests.estimation.cases import START, TIGHT, X, Y, decay, numpy_decay

pytestmark = pytest.mark.xdist_group("inference")
RNG = np.random.default_rng(3)
DESIGN = np.c_[np.ones(200), RNG.standard_normal((200, 2))]
RESPONSE = DESIGN @ [0.5, 1, 0.1] + RNG.standard_normal(200) * (1 + np.abs(DESIGN[:, 1]))
COUNTS = RNG.poisson(np.exp(DESIGN @ [0.5, 0.4, 0.1]))
CLUSTERS = RNG.integers(0, 15, 200)
OLS = sm.OLS(RESPONSE, DESIGN)
KEY = jax.random.key(0)


def ols(columns=3):
    return ss.nls(lambda b, x: x @ b, DESIGN[:, :columns], RESPONSE, np.zeros(columns))


def poisson_row(b, row):
    return poisson.logpmf(row[1], jnp.exp(row[0] @ b))


def counts(**options):
    return ss.mle(poisson_row, (DESIGN, COUNTS), np.zeros(3), **options)


@pytest.mark.parametrize("df", [1, 2.5, 30, 1e4, 1e6, 1e9, np.inf])
def test_cutoffs_agree_with_scipy(df):
    for level in (0.5, 0.95, 0.9999):
        assert_allclose(cutoff(level, float(df)), stats.t.ppf((1 + level) / 2, df), rtol=2e-7)
    assert_allclose(cutoff(0.9, 12.0, 3), np.sqrt(3 * stats.f.ppf(0.9, 3, 12)), rtol=1e-9)


@pytest.mark.parametrize("count", [1, 2, 10, 60])
def test_the_weighted_chi_square_has_its_closed_forms(count):
    tail = jax.jit(weighted_chi2_tail)
    for level in (0.9, 0.05, 1e-6):
        assert_allclose(
            tail(3 * stats.chi2.isf(level, count), np.full(count, 3.0)), level, atol=1e-8
        )
    assert_allclose(tail(7.0, np.array([1, 1, 5, 5.0])), (5 * np.exp(-0.7) - np.exp(-3.5)) / 4)


@pytest.mark.parametrize(
    "ours, theirs",
    [
        *(({"kind": kind}, {"cov_type": kind}) for kind in ("HC0", "HC1", "HC2", "HC3")),
        ({"lag": 4}, {"cov_type": "HAC", "cov_kwds": {"maxlags": 4}}),
        (
            {"kind": "HC1", "cluster": CLUSTERS.astype(str)},
            {"cov_type": "cluster", "cov_kwds": {"groups": CLUSTERS}},
        ),
    ],
)
def test_sandwiches_and_their_intervals_agree_with_statsmodels(ours, theirs):
    fit, expected = ols().robust(**ours), OLS.fit(use_t=True, **theirs)
    assert_allclose(fit.cov, expected.cov_params(), rtol=1e-7)
    for method in ("wald", "profile"):
        assert_allclose(np.transpose(fit.confint(method=method)), expected.conf_int(), rtol=1e-6)
    assert_allclose(fit.test([1, 2]).p_value, expected.f_test(np.eye(3)[1:]).pvalue, rtol=1e-6)


@pytest.mark.slow
def test_a_loss_and_its_equations_give_the_curves_sandwich():
    rows = DESIGN, RESPONSE
    by_loss = ss.m_estimate(lambda b, row: (row[1] - row[0] @ b) ** 2, rows, np.zeros(3))
    by_equations = ss.z_estimate(lambda b, row: row[0] * (row[1] - row[0] @ b), rows, np.zeros(3))
    for fit in (by_loss, by_equations):
        assert_allclose(fit.cov, OLS.fit(cov_type="HC0").cov_params(), rtol=1e-7)
        assert_allclose(fit.robust("HC3").cov, OLS.fit(cov_type="HC3").cov_params(), rtol=1e-7)
    assert_allclose(by_loss.confint(method="profile"), by_loss.confint(), rtol=1e-6)
    assert_allclose(*(fit.test([2], "score").statistic for fit in (by_loss, by_equations)))


@pytest.mark.slow
def test_stacked_equations_carry_the_first_stages_error():
    def ratio(p, row):
        return [row[0] - p["bottom"], row[1] - p["ratio"] * p["bottom"]]

    top, bottom = RESPONSE, COUNTS
    fit = ss.z_estimate(ratio, (bottom, top), {"bottom": 1, "ratio": 1})
    estimate = top.mean() / bottom.mean()
    assert_allclose(fit.params["ratio"], estimate)
    assert_allclose(fit.se["ratio"], (top - estimate * bottom).std() / bottom.mean() / 200**0.5)
    with pytest.raises(ss.FitError, match="no root"):
        ss.z_estimate(lambda b, y: b**2 + y**2, top, 1.0)


@pytest.mark.slow
def test_influence_and_nested_tests_agree_with_statsmodels():
    expected, fit = OLS.fit(), ols()
    ours, theirs = fit.influence(), expected.get_influence()
    assert_allclose([ours.leverage, ours.cooks], [theirs.hat_matrix_diag, theirs.cooks_distance[0]])
    assert_allclose(ours.change, theirs.dfbeta, atol=1e-10)
    assert ours.to_frame().row[0] == theirs.cooks_distance[0].argmax()
    nested = expected.compare_f_test(sm.OLS(RESPONSE, DESIGN[:, :2]).fit())[:2]
    for test in (fit.compare(ols(2)), fit.test([2], "f")):
        assert_allclose([test.statistic, test.p_value], nested, rtol=1e-7)
    assert_allclose(fit.bic, expected.bic + np.log(200))


def test_takeuchis_criterion_of_a_curve_is_that_of_its_likelihood():
    def row(b, row):
        return norm.logpdf(row[1], decay(b, row[0]), jnp.exp(b[3]))

    assert_allclose(ss.nls(decay, X, Y, START).tic, ss.mle(row, (X, Y), [3, 1, 1, -2]).tic)


@pytest.mark.slow
def test_the_robust_ratio_of_one_constraint_is_a_scaled_chi_square():
    fit = counts()
    robust, plain = fit.robust().test({2: 0.05}, "lr"), fit.test({2: 0.05}, "lr")
    inflation = fit.robust().cov[2, 2] / fit.cov[2, 2]
    assert_allclose(robust.p_value, stats.chi2.sf(plain.statistic / inflation, 1), rtol=1e-7)
    assert_allclose(fit.compare(counts(fixed={2: 0.05})).p_value, plain.p_value)
    wald = fit.test(lambda b: b[2] - 0.05)
    assert_allclose(wald.statistic, ((fit.params[2] - 0.05) / fit.se[2]) ** 2)


def test_weights_count_as_repeated_rows():
    times = CLUSTERS % 3
    repeated = ss.mle(poisson_row, (DESIGN.repeat(times, 0), COUNTS.repeat(times)), np.zeros(3))
    fit = counts(weights=times)
    assert_allclose(
        [*fit.params, *fit.se, fit.loglik], [*repeated.params, *repeated.se, repeated.loglik], 1e-7
    )


@pytest.mark.parametrize("size", [None, 32])
@pytest.mark.slow
def test_an_optax_optimiser_gets_the_same_inference(size):
    optimizer = optax.lbfgs() if size is None else optax.adam(0.02)
    fit, newton = (
        counts(optimizer=optimizer, optimizer_steps=150, batch_size=size, key=KEY, history=True),
        counts(),
    )
    assert_allclose([fit.params, fit.se], [newton.params, newton.se], rtol=1e-6)
    assert fit.history["loss"][0] < newton.loss + 3


@pytest.mark.slow
def test_profile_ends_meet_their_cutoff_and_have_derivatives():
    def upper(move):
        return ss.nls(decay, X, Y + move * np.cos(3 * X), START).confint(method="profile")[1][1]

    fit, rate = ss.nls(decay, X, Y, START), float(upper(0.0))
    refit = optimize.least_squares(lambda b: Y - numpy_decay(X, b[0], rate, b[1]), [1, 1], **TIGHT)
    assert_allclose(np.sqrt(2 * refit.cost - fit.rss) / fit.sigma, stats.t.ppf(0.975, 37))
    assert_allclose(jax.grad(upper)(0.0), (upper(1e-4) - upper(-1e-4)) / 2e-4, rtol=1e-5)


@pytest.mark.slow
def test_a_profile_stops_at_a_bound_or_stays_open():
    x = np.linspace(1, 10, 8)
    y = 10 * x / (25 + x) + 0.25 * np.cos(2.5 * x)
    lower, upper = ss.nls(ss.curves.michaelis_menten, x, y, {"Vm": 9, "K": 20}).confint(
        method="profile"
    )
    assert 0 < lower["K"] < 25 and upper["K"] == upper["Vm"] == np.inf
    lower, upper = ss.mle(
        lambda mean, y: norm.logpdf(y, mean), [-0.5, 0, -0.1, 0.2], 1.0, bounds=(0, None)
    ).confint(method="profile")
    assert lower == 0
    assert_allclose(4 * ((upper + 0.1) ** 2 - 0.1**2), stats.chi2.ppf(0.95, 1), rtol=1e-7)


def test_a_simultaneous_band_is_scheffes():
    band = ols().band(DESIGN[:4], 0.9, simultaneous=True)
    assert_allclose((band.upper - band.estimate) / band.se, np.sqrt(3 * stats.f.ppf(0.9, 3, 197)))


@pytest.mark.parametrize(
    "options", [{}, {"cluster": CLUSTERS}, {"lag": 3}], ids=["rows", "clusters", "blocks"]
)
@pytest.mark.slow
def test_the_bootstrap_resamples_what_the_sandwich_assumes(options):
    shared = np.cos(7.0 * CLUSTERS) * ("cluster" in options) + np.sin(np.arange(200) / 9) * (
        "lag" in options
    )
    fit = ss.nls(lambda b, x: x @ b, DESIGN, RESPONSE + 3 * shared, np.zeros(3)).robust(**options)
    draws = fit.bootstrap(KEY, 1000)
    assert_allclose(draws.std(axis=0), fit.se, rtol=0.15)
    assert_allclose(
        fit.confint(0.9, method="bootstrap", key=KEY), np.quantile(draws, [0.05, 0.95], axis=0)
    )


@pytest.mark.parametrize("centre, scale", [(0, 1), (1e4, 0.01), (-3e6, 1e5), (0, 1e-9)])
def test_the_divergence_of_normals_wherever_they_lie(centre, scale):
    truth, other = (
        lambda y, k=k: norm.logpdf(y, centre + k * scale, (1 + k) * scale) for k in (0, 1)
    )
    assert_allclose(ss.kl_divergence(truth, other), np.log(2) - 0.25, rtol=1e-7)


def test_divergences_on_other_supports():
    rates = [lambda k, rate=rate: poisson.logpmf(k, rate) for rate in (3.0, 5.0)]
    assert_allclose(ss.kl_divergence(*rates, support="count"), 3 * np.log(3 / 5) + 2)
    expected = integrate.quad(lambda y: 2 * y * np.log(2 * y), 0, 1)[0]
    assert_allclose(
        ss.kl_divergence(lambda y: jnp.log(2 * y), jnp.zeros_like, support=(0, 1)), expected
    )
    with pytest.raises(ValueError, match=r"mass 0\.5"):
        ss.kl_divergence(norm.logpdf, expon.logpdf, support="positive")


@pytest.mark.slow
def test_the_nearest_normal_matches_moments_and_moves_with_the_truth():
    def nearest(shape):
        model, truth = lambda p, y: norm.logpdf(y, *p), lambda y: gamma.logpdf(y, shape)
        return ss.nearest_model(model, truth, np.ones(2), support="positive")

    near = nearest(4.0)
    assert_allclose(near.params, [4, 2], rtol=1e-7)
    assert_allclose(near.divergence, stats.norm.entropy(0, 2) - stats.gamma.entropy(4), rtol=1e-7)
    assert_allclose(jax.jacfwd(lambda shape: nearest(shape).params)(4.0), [1, 0.25], rtol=1e-6)


@pytest.mark.slow
def test_under_a_wrong_mean_the_sandwich_covers():
    rng = np.random.default_rng(0)
    x = rng.uniform(-1, 1, (4000, 200))
    y = 1 + x + 2 * x**2 + 0.3 * rng.standard_normal(x.shape)

    def slope(b):
        return integrate.quad(
            lambda x: (1 + x + 2 * x**2 - np.exp(b * x)) * x * np.exp(b * x), -1, 1
        )[0]

    def limits(x, y):
        return ss.nls(lambda b, x: jnp.exp(b * x), x, y, 1.0).robust().confint()

    (lower, upper), target = jax.vmap(limits)(x, y), optimize.brentq(slope, 0, 3)
    coverage = np.mean((lower < target) & (target < upper))
    print(f"coverage {coverage:.4f}")
    assert 0.94 <= coverage <= 0.96


def test_a_robust_prediction_band_has_the_width_of_normal_noise():
    x, y = np.random.default_rng(0).standard_normal((2, 5000))
    band = ss.nls(lambda b, x: b * x, x, y, 1.0, loss="cauchy").band([0.0], kind="prediction")
    assert_allclose(band.upper, 1.96, rtol=0.04)


@pytest.mark.slow
def test_the_ratio_test_under_a_ridge_agrees_with_the_profile():
    fit = ss.nls(lambda b, x: x @ b, DESIGN, RESPONSE, np.zeros(3), ridge=100.0)
    end = fit.confint(method="profile")[0][1]
    assert_allclose(fit.test({1: end}, "lr").p_value, 0.05, atol=0.002)


def test_a_profile_from_a_bound_ignores_the_units_of_the_loss():
    def upper(gain):
        fit = ss.m_estimate(lambda m, y: gain * (y - m) ** 2, -RESPONSE, 1.0, bounds=(0, None))
        return fit.confint(method="profile")[1]

    assert upper(1.0) > 0
    assert_allclose(upper(100.0), upper(1.0), rtol=1e-6)


@pytest.mark.slow
def test_a_row_without_weight_may_be_impossible():
    y = np.array([0.0, 1, 2, 4])
    fit = ss.mle(lambda m, y: norm.logpdf(jnp.log(y), m), y, 0.0, weights=y > 0)
    assert_allclose(fit.params, np.log(2))

    def estimate(y):
        return ss.mle(lambda m, y: norm.logpdf(jnp.log(y), m), y, 0.0, weights=y > 0).params

    assert_allclose(jax.grad(estimate)(y), [0, 1 / 3, 1 / 6, 1 / 12])


@pytest.mark.slow
def test_errors_and_the_likelihood_have_one_sided_derivatives_in_a_zero_weight():
    y = np.array([0.5, 1, 2, 4, -1])  # the function fails in the last row

    def ours(weights):
        fit = ss.mle(lambda m, y: -jnp.sqrt(y) * (y - m) ** 2 / 2, y, 0.0, weights=weights)
        sandwich = fit.robust("HC0", bread=lambda m, y: jnp.sqrt(y).reshape(1, 1))
        upper = fit.confint(method="profile")[1]
        return jnp.stack([fit.params, fit.se, fit.loglik, sandwich.se, upper])

    def exact(weights):
        shares = weights[:4] * np.sqrt(y[:4])
        misfits = y[:4] - (mean := shares @ y[:4] / shares.sum())
        robust = jnp.linalg.norm(shares * misfits) / shares.sum()
        se, loglik = shares.sum() ** -0.5, -shares @ misfits**2 / 2
        return jnp.stack([mean, se, loglik, robust, mean + norm.ppf(0.975) * se])

    weights = np.array([1.0, 2, 0, 1, 0])
    assert_allclose(jax.jit(jax.jacrev(ours))(weights), jax.jacrev(exact)(weights), atol=1e-7)


@pytest.mark.slow
def test_batches_without_weight_do_not_spoil_an_optimiser():
    def fit(y, rate):
        def logpdf(m, y):  # with many modes
            return jnp.cos(3 * m) / 2 - (jnp.log(y) - m) ** 2 / 20

        options = {"optimizer": optax.adam(rate), "batch_size": 4, "key": jax.random.key(0)}
        return ss.mle(logpdf, y, 12.0, weights=possible, **options)

    possible = (y := np.random.default_rng(0).normal(size=200)) > 0
    rate = optax.linear_schedule(2.0, 0.01, 1000)
    found = fit(y, rate).params
    assert abs(found) < 0.1
    assert_allclose(found, fit(np.where(possible, y, 1), rate).params)


def test_an_optimiser_that_diverges_is_reported():
    with pytest.raises(ss.FitError, match="learning rate"):
        ss.mle(lambda m, y: -((y - m) ** 4), np.arange(5.0), 0.0, optimizer=optax.sgd(10.0))


def test_weights_do_not_cost_a_matrix_for_each_row():
    def estimate(x, weights):
        return ss.mle(lambda b, x: -jnp.cosh(x @ b - 1), x, np.zeros(30), weights=weights).params

    x = np.ones((500, 30))
    steps = equations(jax.make_jaxpr(estimate)(x, np.ones(500)))
    assert max(out.aval.size for step in steps for out in step.outvars) <= 2 * x.size
