"""Information, orthogonal parameters and the adjusted profile likelihood."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import statsmodels.api as sm
from jax.scipy import stats
from jax.scipy.special import gammaln
from matplotlib import pyplot
from numpy.testing import assert_allclose
from scipy import optimize, special

import sokolstat as ss
from sokolstat.nuisance import cox_reid, information, orthogonalize
from tests.risk.signals import KEY


def gamma(shape, rate, y):
    return stats.gamma.logpdf(y, shape, scale=1 / rate)


def weibull(shape, scale, y):
    return jnp.log(shape / scale) + (shape - 1) * jnp.log(y / scale) - (y / scale) ** shape


def negative_binomial(size, p, y):
    return (
        gammaln(y + size) - gammaln(size) - gammaln(y + 1) + size * jnp.log(p) + y * jnp.log1p(-p)
    )


def two_means(ratio, mean, y, treated):
    return stats.expon.logpdf(y, scale=mean * (1 + treated * (ratio - 1)))


def normal(variance, mean, y):
    return stats.norm.logpdf(y, mean, jnp.sqrt(variance))


@pytest.mark.parametrize("params", [(0.1, 1.0), (2.5, 1e-7), (400.0, 1e6)])
def test_the_gamma_s_information_at_any_scale(params):
    (shape, rate), y = params, np.array([0.5, 1, 3]) * params[0] / params[1]
    found = information(lambda p, y: gamma(*p, y), params, y, support="positive")
    one = [[special.polygamma(1, shape), -1 / rate], [-1 / rate, shape / rate**2]]
    assert_allclose([found.expected, found.observed], [3 * np.array(one)] * 2, rtol=1e-9)


@pytest.mark.slow
def test_interval_listed_and_sampled_supports_with_covariates():
    found = information(
        lambda a, y: stats.beta.logpdf((y - 2) / 3, a, 2.0) - jnp.log(3), 1.5, support=(2, 5)
    )
    assert_allclose(
        found.expected, special.polygamma(1, 1.5) - special.polygamma(1, 3.5), rtol=1e-9
    )

    x, b = np.array([[1, 0.5], [1, -2], [1, 1]]), np.array([0.3, 0.8])
    exact = x.T * (special.expit(x @ b) * special.expit(-x @ b)) @ x
    logit = partial(
        information, lambda b, y, x: jax.nn.log_sigmoid((2 * y - 1) * x @ b), b, covariates=x
    )
    assert_allclose(logit(support=[0, 1]).expected, exact, rtol=1e-12)
    sampled = logit(
        sampler=lambda key, b, x: jax.random.bernoulli(key, jax.nn.sigmoid(x @ b)), key=KEY
    )
    assert_allclose(sampled.expected, exact, atol=0.02)


def test_a_density_that_is_not_one_is_refused():
    with pytest.raises(ss.FitError, match=r"mass is 2\.5066"):
        information(lambda m, y: -((y - m) ** 2) / 2, 0.0, support="real")
    with pytest.raises(ss.FitError, match=r"mass is 0\.988"):
        information(lambda m, y: stats.norm.logpdf(y, m), 2.2572, support="positive")
    with pytest.raises(ss.FitError, match="score"):
        information(
            lambda m, y: stats.norm.logpdf(y, m),
            0.0,
            sampler=lambda k, m: 1 + jax.random.normal(k),
            key=KEY,
        )
    with pytest.raises(ValueError, match="support="):
        information(lambda m, y: stats.norm.logpdf(y, m), 0.0)


@pytest.mark.parametrize(
    ("logpdf", "options", "constant"),
    [
        (gamma, {"support": "positive"}, lambda psi, phi: psi / phi),
        (
            weibull,
            {"support": "positive"},
            lambda psi, phi: phi * np.exp((1 - np.euler_gamma) / psi),
        ),
        (negative_binomial, {"support": "count"}, lambda psi, phi: psi * (1 - phi) / phi),
        (two_means, {"support": "positive", "covariates": [0, 1]}, lambda psi, phi: phi * psi**0.5),
    ],
    ids=["gamma", "weibull", "negative binomial", "two means"],
)
@pytest.mark.slow
def test_closed_form_orthogonal_parameters(logpdf, options, constant):
    o, psi = orthogonalize(logpdf, 1.0, 0.4, **options), np.array([0.5, 1, 4])
    lam = np.asarray(o.to_orthogonal(psi, 0.6))
    assert lam[1] == 0.6
    with pytest.raises(ss.FitError, match="leave the model"):
        o.to_orthogonal(-psi, 0.6)
    assert_allclose(constant(1, lam), constant(psi, 0.6), rtol=1e-9)


@pytest.mark.slow
def test_the_way_back_its_jacobian_and_its_derivatives():
    o = orthogonalize(gamma, 1.0, 2.0, support="positive")
    assert_allclose(
        [o.from_orthogonal(4.0, 3e5), o.log_jacobian(4.0, 3e5)], [1.2e6, np.log(4)], rtol=1e-9
    )
    assert_allclose(
        jax.jit(jax.grad(o.to_orthogonal, (0, 1)))(4.0, 2.0), [-2 / 16, 1 / 4], rtol=1e-7
    )


@pytest.mark.slow
def test_several_parameters_of_interest_are_tested_for_path_independence():
    def generalised(shapes, log_scale, y):
        z = shapes[1] * (jnp.log(y) - log_scale)
        return jnp.log(shapes[1] / y) + shapes[0] * z - jnp.exp(z) - gammaln(shapes[0])

    def line(psi, intercept, y, x):
        return normal(psi["variance"], intercept + psi["slope"] * x, y)

    with pytest.raises(ss.FitError, match="local=True"):
        orthogonalize(generalised, np.ones(2), 0.0, support="positive")
    local = orthogonalize(generalised, np.ones(2), 0.0, support="positive", local=True)
    assert_allclose(local.slope, [[-1, 1 - np.euler_gamma]], rtol=1e-9)
    assert_allclose(local.to_orthogonal(np.array([1.1, 1]), 0.5), 0.6)
    o = orthogonalize(
        line, {"slope": 0.0, "variance": 1.0}, 0.0, support="real", covariates=[1, 2, 6]
    )
    assert_allclose(o.to_orthogonal({"slope": 2.0, "variance": 3.0}, 1.0), 1 + 2 * 3, rtol=1e-9)
    assert "slope" in o.summary()


@pytest.mark.slow
def test_neyman_scott_with_strata_of_unequal_size():
    rng = np.random.default_rng(0)
    codes = rng.permutation(np.arange(1000).repeat(rng.integers(1, 5, 1000)))
    y = 30 * rng.standard_normal(1000)[codes] + rng.standard_normal(len(codes))
    sizes = np.bincount(codes)
    rss, df = ((y - (np.bincount(codes, y) / sizes)[codes]) ** 2).sum(), len(y) - 1000
    fit = cox_reid(normal, y, 5.0, 0.0, support="real", strata=[f"s{k}" for k in codes])
    assert_allclose([fit.psi, fit.se], rss / df * np.array([1, (2 / df) ** 0.5]), rtol=1e-6)
    assert fit.mle < 0.7 and abs(fit.psi - 1) < 0.1 and (~fit.used).sum() == (sizes == 1).sum()
    far = cox_reid(normal, 1e6 * y + 1e13, 1.0, 0.0, support="real", strata=codes)
    assert_allclose(far.psi, 1e12 * fit.psi, rtol=1e-5)
    for end in fit.confint():
        assert_allclose(df * (np.log(end / fit.psi) + fit.psi / end - 1), 1.959964**2, rtol=1e-5)


@pytest.mark.slow
@pytest.mark.heavy
def test_gamma_strata_lose_their_bias_through_the_jacobian():
    rng = np.random.default_rng(1)
    y = rng.gamma(2, size=(2000, 3)) * np.exp(rng.standard_normal((2000, 1)))
    gap = (np.log(y).mean(axis=1) - np.log(y.mean(axis=1))).mean()

    def curve(k):  # the orthogonal parameter is the mean, whose information is proportional to k
        return 2000 * (3 * (k * np.log(k) - k - special.gammaln(k) + k * gap) - np.log(k) / 2)

    fit = cox_reid(gamma, y, 1.0, 1.0, support="positive")
    best = optimize.minimize_scalar(lambda k: -curve(k), bounds=(1, 4), options={"xatol": 1e-10}).x
    assert_allclose(fit.psi, best, atol=1e-3 * float(fit.se))
    assert_allclose(fit.curve([1.8, 2.3]), curve(np.array([1.8, 2.3])) - curve(best), rtol=1e-3)
    assert abs(fit.psi - 2) < 0.08 and fit.mle > 2.7
    pyplot.close(ss.plot(fit))
    tight = cox_reid(gamma, rng.gamma(500, size=y.shape), 1.0, 1.0, support="positive")
    assert abs(tight.psi - 500) < 3 * tight.se


@pytest.mark.slow
@pytest.mark.heavy
def test_zero_heavy_counts_with_covariates_and_two_nuisance_parameters():
    def counts(size, b, y, x):
        return negative_binomial(size, size / (size + jnp.exp(b[0] + b[1] * x)), y)

    rng, x = np.random.default_rng(2), np.tile(np.linspace(-1, 1, 8), 300)
    means = np.exp(rng.normal(2.5, 0.3, 300).repeat(8) + x / 2) * (np.arange(2400) >= 400)
    y = rng.negative_binomial(3, 3 / (3 + means))
    fit = cox_reid(
        counts, y, 1.0, np.zeros(2), support="count", strata=np.arange(2400) // 8, covariates=x
    )
    assert (~fit.used).sum() == 50 and np.isnan(fit.phi[0]).all()
    assert abs(fit.psi - 3) < 2.5 * fit.se < fit.mle - 3


def test_strata_without_residual_degrees_of_freedom_are_refused():
    with pytest.raises(ValueError, match="No residual degrees of freedom"):
        cox_reid(normal, [1.0, 2, 3], 1.0, 0.0, support="real", strata=[0, 1, 2])
    with pytest.raises(ValueError, match=r"inside the support .* y\[1\]"):
        cox_reid(gamma, [1.0, 0, 3], 1.0, 1.0, support="positive")


def test_information_that_is_infinite_is_refused():
    with pytest.raises(ss.FitError, match="support does not move"):
        information(lambda shift, y: gamma(2.0, 1.0, y - shift), 0.0, support="positive")


@pytest.mark.slow
def test_an_interval_that_needs_more_nodes_gets_them():
    def curve(k):
        return 2 * (k * np.log(k) - k - special.gammaln(k) + k * np.log(3**0.5 / 2)) - np.log(k) / 2

    fit = cox_reid(gamma, [1.0, 3.0], 1.0, 1.0, support="positive")
    assert_allclose(curve(np.array(fit.confint())) - curve(float(fit.psi)), -1.92073, atol=0.01)


@pytest.mark.slow
def test_the_start_does_not_choose_the_strata_and_separation_fails():
    rng = np.random.default_rng(3)
    x = rng.normal(0, 50, 400)
    fit = partial(
        cox_reid,
        lambda b, a, y, x: jax.nn.log_sigmoid((2 * y - 1) * (a + b * x)),
        phi0=0.0,
        support=[0, 1],
        strata=np.arange(400) // 4,
        covariates=x,
    )
    y = rng.random(400) < special.expit(0.02 * x)
    assert_allclose(fit(y, psi0=0.3).psi, fit(y, psi0=0.0).psi, rtol=1e-5)
    with pytest.raises(ss.FitError, match="separates"):
        fit(x > 0, psi0=0.0)


@pytest.mark.slow
def test_logistic_strata_of_fifteen_hundred_rows():
    def logit(slope, intercept, y, x):
        return jax.nn.log_sigmoid((2 * y - 1) * (intercept + slope * x))

    rng, strata = np.random.default_rng(4), np.arange(4500) // 1500
    x = rng.standard_normal(4500)
    y = rng.random(4500) < special.expit(strata - 1 + 0.5 * x)
    fit = cox_reid(logit, y, 0.0, 0.0, support=[0, 1], strata=strata, covariates=x)
    peer = sm.Logit(1.0 * y, np.c_[x, np.eye(3)[strata]]).fit(disp=0)
    assert_allclose(fit.mle, peer.params[0], rtol=1e-6)
    assert_allclose([fit.psi, fit.se], [peer.params[0], peer.bse[0]], rtol=5e-3)
