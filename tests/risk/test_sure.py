from functools import partial

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.tree import DecisionTreeRegressor

import sokolstat as ss
from tests.risk.signals import KEY, MEANS, assert_mean, draws, hard, over_draws, soft

RNG = np.random.default_rng(0)
SMOOTHER, Y = RNG.standard_normal((12, 12)) / 4, RNG.standard_normal((3, 4))
ROOT = np.eye(12) + RNG.standard_normal((12, 12)) / 5
SCALES = np.array([[0.5, 1, 2, 3]])
NOISES = {
    "scalar": ({"sigma": 0.7}, 0.49 * np.eye(12)),
    "entries": ({"sigma": SCALES}, np.diag(np.tile(SCALES[0], 3) ** 2)),
    "full": ({"noise_cov": ROOT @ ROOT.T}, ROOT @ ROOT.T),
}


def smooth(y):
    return (SMOOTHER @ y.ravel()).reshape(y.shape)


@jax.custom_vjp
def backward_only(y):
    return smooth(y)


backward_only.defvjp(
    lambda y: (smooth(y), None), lambda _, g: ((g.ravel() @ SMOOTHER).reshape(3, 4),)
)


@pytest.mark.parametrize("noise", NOISES)
@pytest.mark.parametrize("estimator", [smooth, backward_only], ids=["forward", "reverse"])
@pytest.mark.slow
def test_a_linear_smoother_has_its_closed_form_and_no_jumps(estimator, noise):
    options, cov = NOISES[noise]
    found = ss.sure(estimator, Y, key=KEY, **options)
    expected = ((Y - smooth(Y)) ** 2).sum() - np.trace(cov) + 2 * np.trace(cov @ SMOOTHER)
    assert_allclose([found.risk, found.uncorrected], expected, rtol=1e-10)
    assert_allclose([found.df, found.divergence], np.trace(SMOOTHER), rtol=1e-10)
    assert found.fitted.shape == Y.shape and found.risk_se < 1e-10


def test_jumps_are_found_under_correlated_noise():
    options, mean = NOISES["full"][0], np.linspace(-2, 2, 12)
    truth = ss.risk.simulate_df(partial(hard, 1.5), mean, key=KEY, draws=40_000, **options)

    def estimate(white, key):
        found = ss.sure(partial(hard, 1.5), mean + ROOT @ white, key=key, draws=20, **options)
        return found.df, found.risk

    df, risk = over_draws(estimate, np.zeros(12), 2000)
    assert_mean(df, truth.df, 0.01)
    assert_mean(risk, truth.risk, 0.01)
    assert truth.divergence < 0.6 * truth.df


def test_probes_report_their_own_variance():
    matrix = SMOOTHER + SMOOTHER.T
    variance = 2 * ((matrix**2).sum() - (np.diag(matrix) ** 2).sum())

    def probed(y, key):
        return ss.divergence(lambda y: matrix @ y, y, key=key, probes=3)

    found = over_draws(probed, np.zeros(12), 4000)
    assert_mean(found.df, np.trace(matrix))
    assert_mean((found.df - np.trace(matrix)) ** 2, variance / 3)
    assert_mean(found.df_se**2, variance / 3)


def test_the_exact_trace_is_whole_across_chunks():
    y = np.linspace(-3, 3, 1501)
    assert_allclose(float(ss.divergence(jnp.tanh, y)), (np.cosh(y) ** -2).sum(), rtol=1e-12)


def test_sure_and_its_error_bar_are_unbiased_for_soft_thresholding():
    def estimate(y, key):
        found = ss.sure(partial(soft, 1.478183), y, 1.0, continuous=True, key=key, probes=2)
        return found.risk, ((found.fitted - MEANS) ** 2).sum(), found.error**2

    risk, loss, squared = over_draws(estimate, MEANS, 4000)
    assert_mean(risk, 86.8922)
    assert_mean(squared, 999, 0.005)
    assert_mean((risk - loss) ** 2, squared.mean())


@pytest.mark.parametrize("level", [1.0, 2.0])
def test_the_default_counts_a_hard_threshold_s_jumps(level):
    exact = ss.risk.threshold_risk(MEANS, 1.0, level, kind="hard")
    found = over_draws(
        lambda y, k: ss.sure(partial(hard, level), y, 1.0, key=k, draws=4), MEANS, 900
    )
    assert abs(found.df.mean() / exact.df - 1) < 0.025
    assert_mean(found.divergence, exact.divergence)


def test_a_continuous_estimator_gains_nothing_from_perturbation():
    found = ss.sure(partial(soft, 1.0), draws(MEANS, 1)[0], 1.0, key=KEY, draws=2000)
    assert abs(found.df - found.divergence) < 4 * found.df_se < 1


@pytest.mark.parametrize(
    "options", [{"key": KEY}, {"continuous": True}], ids=["default", "keyless"]
)
def test_the_gradient_sees_df_change(options):
    def slope(y, _):
        return jax.grad(lambda level: ss.sure(partial(soft, level), y, 1.0, **options).risk)(1.0)

    mean = MEANS[::20]
    exact = jax.grad(lambda level: ss.risk.threshold_risk(mean, 1.0, level).risk)(1.0)
    assert_mean(over_draws(slope, mean, 600), exact)


def test_a_float32_network_with_a_custom_vjp_has_a_risk_and_a_gradient():
    @jax.custom_vjp
    def activation(x):
        return jnp.tanh(x)

    activation.defvjp(lambda x: (jnp.tanh(x), x), lambda x, g: (g / jnp.cosh(x) ** 2,))
    with jax.enable_x64(False):
        y = jax.random.normal(KEY, (6,))

        def risk(net):
            return ss.sure(net, y, 0.5, continuous=True).risk

        def by_hand(net):
            return ((y - net(y)) ** 2).sum() - 1.5 + 0.5 * jnp.trace(jax.jacfwd(net)(y))

        net, plain = (eqx.nn.MLP(6, 6, 8, 1, f, key=KEY) for f in (activation, jnp.tanh))
        value, slope = eqx.filter_jit(eqx.filter_value_and_grad(risk))(net)
        expected, gradient = eqx.filter_jit(eqx.filter_value_and_grad(by_hand))(plain)
    assert value.dtype == np.float32
    assert_allclose(value, expected, rtol=1e-5)
    assert_allclose(slope.layers[0].weight, gradient.layers[0].weight, atol=2e-4)


def test_precision_follows_the_input():
    assert ss.sure(jnp.tanh, Y.astype(np.float32), 1, continuous=True).risk.dtype == np.float32
    assert ss.sure(jnp.tanh, [1, 2], 1, continuous=True).risk.dtype == np.float64
    with pytest.raises(ValueError, match="lost in the rounding"):
        ss.sure(jnp.tanh, (Y + 1e8).astype(np.float32), 1, continuous=True)


@pytest.mark.slow
def test_our_own_fits_are_estimators():
    x = np.linspace(0, 2, 15)
    y = np.exp(0.8 * x) + 0.3 * np.sin(40 * x)

    def curve(y):
        return ss.nls(lambda b, x: b[0] * jnp.exp(b[1] * x), x, y, np.ones(2))

    steps = 1e-4 * np.eye(15)
    expected = (
        sum(step @ (curve(y + step).fitted - curve(y - step).fitted) for step in steps) / 2e-8
    )
    assert_allclose(ss.sure(curve, y, 0.3, continuous=True).df, expected, rtol=1e-5)


@pytest.mark.slow
def test_a_tree_outside_jax_is_measured_by_perturbation_alone():
    x = np.linspace(0, 1, 60)[:, None]

    def tree(y):
        return DecisionTreeRegressor(max_leaf_nodes=4, random_state=0).fit(x, y).predict(x)

    mean = np.sign(x[:, 0] - 0.4)
    truth = ss.risk.simulate_df(tree, mean, 1.0, key=KEY, draws=600)
    found = [
        ss.sure(tree, y, 1.0, key=jax.random.key(k), draws=8)
        for k, y in enumerate(draws(mean, 150))
    ]
    assert_mean([one.df for one in found], truth.df, 0.05)
    assert abs(truth.df - 12.23) < 3 * truth.df_se < 1  # from 10,000 runs in NumPy
    assert found[0].divergence is None and truth.gap is None
    with pytest.raises(ValueError, match="needs a key"):
        ss.sure(tree, mean, 1.0, continuous=True)
    with pytest.raises(ValueError, match="cannot differentiate"):
        ss.divergence(tree, mean)


def test_risk_is_not_clipped_at_zero():
    assert ss.sure(jnp.zeros_like, np.zeros(5), 1.0, continuous=True).risk == -5


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ss.sure(smooth, Y, 1.0), "key=.*continuous=True"),
        (lambda: ss.sure(smooth, Y, 1.0, key=0), "needs a key"),
        (lambda: ss.sure(jnp.tanh, np.ones(20_000), 1.0, continuous=True), "needs a key"),
        (lambda: ss.sure(smooth, Y, key=KEY), "either sigma"),
        (lambda: ss.sure(smooth, Y, 0.0, key=KEY), "sigma must be positive"),
        (lambda: ss.sure(smooth, Y, np.ones(4), key=KEY), "sigma has shape"),
        (lambda: ss.sure(jnp.tanh, Y[0], np.ones((4, 4)), key=KEY), "noise_cov="),
        (lambda: ss.sure(smooth, Y, noise_cov=ROOT, key=KEY), "symmetric"),
        (lambda: ss.sure(smooth, Y, noise_cov=np.ones((12, 12)), key=KEY), "positive definite"),
        (lambda: ss.sure(jnp.mean, Y, 1.0, key=KEY), r"shaped \(3, 4\) like y"),
    ],
)
def test_bad_calls_are_explained(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_an_estimator_that_fails_near_the_data_fails_the_estimate():
    with pytest.raises(ss.FitError, match="perturbed"):
        ss.sure(jnp.sqrt, [0.01, 4.0], 1.0, key=KEY)


@pytest.mark.parametrize(
    ("project", "mean", "df", "divergence"),
    [
        (partial(ss.risk.project_finite, points=[[-1.0], [1.0]]), [0.3], 0.7628, 0),
        (partial(ss.risk.project_sparse, size=1), [0.0, 0.0], 1 + 2 / np.pi, 1),
        (
            lambda y: 2 * y / jnp.linalg.norm(y),
            [0.0] * 3,
            4 * (2 / np.pi) ** 0.5,
            4 * (2 / np.pi) ** 0.5,
        ),
        (partial(ss.risk.project_lq, radius=1, q=0.5), [0.0, 0.0], 1.04, 0.76),
    ],
    ids=["two points", "axes", "sphere", "l_1/2"],
)
@pytest.mark.slow
@pytest.mark.heavy
def test_projections_show_the_gap_of_theorem_one(project, mean, df, divergence):
    found = ss.risk.simulate_df(project, mean, 1.0, key=KEY, draws=10_000)
    assert abs(found.df - df) < 4 * found.df_se + 0.005
    assert abs(found.divergence - divergence) < 4 * found.divergence_se + 0.005
    assert (found.gap > 4 * found.gap_se) == (df > divergence)


@pytest.mark.parametrize("q", [0.3, 0.8])
def test_no_point_of_the_lq_sphere_is_nearer_than_the_projection(q):
    a, b = np.meshgrid(*[np.linspace(0, 1, 301)] * 2)
    sphere = np.c_[a.ravel(), b.ravel(), np.round(1 - a - b, 12).ravel()]
    sphere = sphere[sphere[:, 2] >= 0] ** (1 / q)
    for y in np.abs(draws(np.zeros(3), 60)) * np.geomspace(0.3, 2, 60)[:, None]:
        x = np.asarray(ss.risk.project_lq(-2 * y, 2, q)) / -2
        assert (x**q).sum() <= 1 + 1e-9
        assert ((x - y) ** 2).sum() <= ((sphere - y) ** 2).sum(axis=1).min() + 1e-10


def test_a_function_outside_jax_may_reuse_its_output_buffer():
    buffer = np.zeros(500)
    found = ss.sure(
        lambda y: np.multiply(np.asarray(y), 0.5, out=buffer), MEANS, 1.0, key=KEY, draws=20
    )
    assert abs(found.df - 250) < 4 * found.df_se < 25
