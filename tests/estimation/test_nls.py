import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import curve_fit, least_squares

import sokolstat as ss
from tests.estimation.cases import START, TIGHT, TRUTH, X, Y, decay, noisy, numpy_decay

pytestmark = pytest.mark.xdist_group("nls")
SIGMA = 0.05 + X / 20


def errors(cov):
    return np.sqrt(np.diag(cov))


@pytest.mark.parametrize("known", [False, True])
def test_weights_and_known_errors_agree_with_scipy(known):
    options = {"sigma": SIGMA} if known else {"weights": 7 / SIGMA**2}
    fit = ss.nls(decay, X, Y, START, **options)
    params, cov = curve_fit(numpy_decay, X, Y, START, SIGMA, known, **TIGHT)
    assert_allclose([fit.params, fit.se], [params, errors(cov)], rtol=1e-6)


def test_rows_of_weight_zero_do_not_count():
    weights = np.where(X < 3, 1.0, 0)
    fit = ss.nls(decay, X, np.where(X < 3, Y, 1e9), START, weights=weights)
    params, cov = curve_fit(numpy_decay, X[X < 3], Y[X < 3], START, **TIGHT)
    assert_allclose([fit.params, fit.se], [params, errors(cov)], rtol=1e-6)
    assert fit.df_residual == weights.sum() - 3


def test_pytree_parameters_keep_their_structure_and_are_named():
    start = {"z": 0, "decay": {"terms": np.array([1, 1.5])}}
    fit = ss.nls(lambda p, x: decay([*p["decay"]["terms"], p["z"]], x), X, Y, start)
    assert fit.names == ("decay.terms[0]", "decay.terms[1]", "z")
    for tree in (fit.params, fit.se, *fit.confint()):
        assert jax.tree.structure(tree) == jax.tree.structure(start)
    assert_allclose(fit.params["z"], ss.nls(decay, X, Y, START).params[2])


def test_several_responses_are_their_rows_stacked():
    def both(b, x):
        return {"slow": decay(b, x / 2), "fast": decay(b, x)}

    slow = numpy_decay(X / 2, *TRUTH) + noisy(1) - noisy(2)
    fit = ss.nls(
        both, X, pd.DataFrame({"fast": Y, "slow": slow}), START, weights={"slow": 1, "fast": 2}
    )
    long = ss.nls(decay, np.r_[X, X / 2], np.r_[Y, slow], START, weights=np.repeat([2, 1], 40))
    assert_allclose([fit.params, fit.se], [long.params, long.se], rtol=1e-7)
    clustered = long.robust(cluster=np.tile(np.arange(40), 2))
    assert_allclose(fit.robust().cov * 40 / 39, clustered.cov, rtol=1e-6)


@pytest.mark.parametrize("frame", [pd.DataFrame, pl.DataFrame, dict])
def test_a_frame_is_read_by_name_and_its_other_columns_are_ignored(frame):
    table = frame({"note": ["a", "b"] * 20, "t": X, "spare": np.full(40, np.nan)})
    fit = ss.nls(lambda b, d: decay(b, d.t), table, Y, START)
    assert_allclose(fit.predict({"t": X}), ss.nls(decay, X, Y, START).fitted)
    with pytest.raises(ValueError, match=r"'note'.* text"):
        ss.nls(lambda b, d: decay(b, d["note"]), table, Y, START)


def test_a_frame_can_be_a_matrix_and_integers_can_index():
    table = pd.DataFrame({"one": 1, "t": X})
    fit = ss.nls(lambda b, x: x @ b, table, Y, np.zeros(2))
    assert_allclose(fit.params, np.polyfit(X, Y, 1)[::-1])
    assert_allclose(fit.predict(table[["t", "one"]]), fit.fitted)
    means = ss.nls(lambda b, k: b[k], np.arange(40, dtype=np.int8) % 2, Y, np.zeros(2)).params
    assert_allclose(means, [Y[::2].mean(), Y[1::2].mean()])


def test_the_fit_keeps_its_data_when_the_caller_changes_them():
    x, y = X.copy(), Y.copy()
    fit = ss.nls(decay, x, y, START)
    x[:], y[:] = 0, 0
    assert_allclose(fit.fitted + fit.residuals, Y)


@pytest.mark.slow
def test_an_active_bound_is_flagged_and_moves_the_estimate():
    def rate(bound):
        return ss.nls(decay, X, Y, START, bounds=(None, [np.inf, bound, np.inf]))

    fit = rate(0.6)
    expected = np.linalg.lstsq(np.c_[np.exp(-0.6 * X), np.ones(40)], Y)[0]
    assert_allclose(fit.params, [expected[0], 0.6, expected[1]])
    assert fit.at_bound.tolist() == [False, True, False] and np.isnan(fit.se[1])
    assert "At a bound: params[1]" in fit.summary()
    slope = (rate(0.6001).params - rate(0.5999).params) / 0.0002
    assert_allclose(jax.jacfwd(lambda bound: rate(bound).params)(0.6), slope, rtol=1e-6)


@pytest.mark.parametrize("seed", range(20))
def test_random_boxes_agree_with_scipy(seed):
    rng = np.random.default_rng(seed)
    lower = TRUTH * rng.uniform(0.2, 1.3, 3)
    upper, y = lower + TRUTH * rng.uniform(0.1, 1, 3), noisy(seed)
    start = np.where(rng.random(3) < 0.5, lower, upper)
    best = least_squares(lambda b: y - numpy_decay(X, *b), start, bounds=(lower, upper), **TIGHT)
    assert_allclose(ss.nls(decay, X, y, start, bounds=(lower, upper)).params, best.x, rtol=1e-6)


def test_a_fixed_parameter_is_a_constant():
    fit = ss.nls(decay, X, Y, START, fixed={2: 0.9})
    params, cov = curve_fit(lambda x, a, k: numpy_decay(x, a, k, 0.9), X, Y, START[:2], **TIGHT)
    assert_allclose([fit.params, fit.se], [[*params, 0.9], [*errors(cov), 0]], rtol=1e-6)


@pytest.mark.parametrize("loss, width", [("huber", 1.345), ("soft_l1", 1.287), ("cauchy", 2.385)])
@pytest.mark.slow
def test_robust_losses_agree_with_scipy(loss, width):
    y = Y + 3 * (np.arange(40) % 9 == 4)
    fit = ss.nls(decay, X, y, START, loss=loss, scale=0.1)
    options = {"loss": loss, "f_scale": 0.1 * width, **TIGHT}
    assert_allclose(
        fit.params, least_squares(lambda b: y - numpy_decay(X, *b), TRUTH, **options).x, 1e-6
    )


@pytest.mark.slow
def test_the_bisquare_ignores_gross_errors_and_has_derivatives_through_its_scale():
    wild, direction = np.arange(40) % 9 == 4, np.cos(np.arange(40.0))

    def params(move):
        return ss.nls(decay, X, Y + 30 * wild + move * direction, START, loss="bisquare").params

    assert_allclose(params(0.0), ss.nls(decay, X, Y, START, weights=~wild).params, rtol=0.01)
    assert_allclose(jax.jacfwd(params)(0.0), (params(1e-4) - params(-1e-4)) / 2e-4, rtol=1e-4)


def test_a_ridge_has_its_closed_form():
    design = np.vander(X, 3)
    fit = ss.nls(lambda b, x: x @ b, design, Y, np.zeros(3), ridge=[5.0, 5.0, 0.0])
    solver = np.linalg.solve(design.T @ design + np.diag([5, 5, 0]), design.T)
    spare = 40 - np.trace(design @ solver)
    variance = ((Y - design @ solver @ Y) ** 2).sum() / spare
    assert_allclose([fit.params, fit.se], [solver @ Y, errors(variance * solver @ solver.T)])


@pytest.mark.slow
def test_random_starts_find_a_frequency_that_one_start_misses():
    def wave(b, x):
        return b[0] * jnp.sin(b[1] * x)

    y, options = 2 * np.sin(7 * X) + Y - noisy(1), {"bounds": ([0, 0], [5, 12]), "throw": False}
    assert not abs(ss.nls(wave, X, y, [1, 1], **options).params[1] - 7) < 0.1
    fit = ss.nls(wave, X, y, [1, 1], starts=30, key=jax.random.key(0), **options)
    assert abs(fit.params[1] - 7) < 0.1


def test_the_history_descends_to_the_estimate():
    fit = ss.nls(decay, X, Y, START, history=True)
    steps = fit.history
    assert_allclose(steps["loss"][0], ((Y - decay(START, X)) ** 2).sum() / 2)
    assert (np.diff(steps["loss"]) < 1e-12).all()
    assert_allclose(steps["params[1]"][-1], fit.params[1], rtol=1e-6)


def star(p, day):
    phases = 2 * np.pi * day[:, None] / p["period"]
    return p["mean"] + jnp.cos(phases) @ p["cosine"] + jnp.sin(phases) @ p["sine"]


@pytest.mark.slow
def test_the_variable_star_by_projection_and_with_no_start():
    day, magnitude = ss.datasets.star().values()
    start = {"period": np.array([24, 29]), "cosine": np.zeros(2), "sine": np.zeros(2)}
    fit = ss.nls(star, day, magnitude, start, linear=["mean", "cosine", "sine"])
    assert_allclose(fit.rss, 54.6721377, rtol=1e-8)
    assert_allclose(fit.params["sine"], [6.8434511, 7.9828547], rtol=1e-5)
    alone = ss.nls(ss.curves.sinusoids(2), day, magnitude)
    assert_allclose(alone.rss, 54.6721377, rtol=1e-8)
    assert_allclose(alone.params["frequency"], [0.216659532, 0.261798253], rtol=1e-7)


@pytest.mark.parametrize("linear", [[1], [0, 1], [0, 1, 2]])
@pytest.mark.slow
def test_a_false_claim_of_linearity_is_caught(linear):
    with pytest.raises(ValueError, match="not linear"):
        ss.nls(decay, X, Y, START, linear=linear)


def solved(adjoint):
    def model(b, t):
        term = diffrax.ODETerm(lambda t, y, b: -b[1] * (y - b[2]))
        options = {"stepsize_controller": diffrax.PIDController(1e-8, 1e-8), "adjoint": adjoint}
        saved = diffrax.SaveAt(ts=t)
        return diffrax.diffeqsolve(
            term, diffrax.Tsit5(), 0, 4, None, b[0] + b[2], b, saveat=saved, **options
        ).ys

    return model


@pytest.mark.slow
def test_an_ode_model_works_in_forward_mode_and_otherwise_is_told_to():
    fit, exact = ss.nls(solved(diffrax.ForwardMode()), X, Y, START), ss.nls(decay, X, Y, START)
    assert_allclose(
        [fit.params, fit.se, fit.robust().se], [exact.params, exact.se, exact.robust().se], 1e-5
    )
    with pytest.raises(ValueError, match=r"diffrax\.ForwardMode"):
        ss.nls(solved(diffrax.RecursiveCheckpointAdjoint()), X, Y, START)


def _two_decays(b, x):
    return b[0] * jnp.exp(-b[1] * x), b[2] * jnp.exp(-b[3] * x)


@pytest.mark.parametrize("loss", ["squares", "huber"])
@pytest.mark.slow
def test_a_response_s_errors_do_not_depend_on_another_s_units(loss):
    start, noise = np.array([1, 1, 100, 0.5]), np.random.default_rng(0).normal(0, 0.02, (40, 2))
    y = np.column_stack(_two_decays(start, X)) + noise * [1, 100]
    fit = ss.nls(_two_decays, X, y, start, loss=loss)
    alone = ss.nls(lambda b, x: b[0] * jnp.exp(-b[1] * x), X, y[:, 0], start[:2], loss=loss)
    assert_allclose(fit.se[:2], alone.se, rtol=1e-6 if loss == "squares" else 0.2)
    assert "responses have the weights" in str(fit.summary())
    assert_allclose(np.log10(fit.band(X[:1], kind="prediction").se[0] / 0.02), [0, 2], atol=0.25)


def test_responses_of_like_noise_stay_pooled():
    y = np.c_[noisy(1), noisy(2)]
    fit = ss.nls(lambda b, x: (decay(b, x),) * 2, X, y, START)
    long = ss.nls(decay, np.r_[X, X], y.T.ravel(), START)
    assert_allclose([fit.params, fit.se], [long.params, long.se], rtol=1e-7)


@pytest.mark.slow
def test_weighted_responses_are_differentiable_and_a_masked_failure_adds_zero():
    y, way = np.c_[noisy(1), 30 * noisy(2)], np.sin(np.arange(80)).reshape(40, 2)

    def rate(move, y):
        fit = ss.nls(lambda b, x: (decay(b, x), 30 * decay(b, x)), X, y + move * way, START)
        return jnp.where(fit.ok, fit.params[1] + fit.se[1], 0)

    total = jax.jit(
        jax.grad(lambda h: jax.vmap(rate, (None, 0))(h, np.stack([y, y * np.nan])).sum())
    )
    assert_allclose(total(0.0), (rate(1e-5, y) - rate(-1e-5, y)) / 2e-5, rtol=1e-4)


@pytest.mark.slow
def test_a_weight_of_zero_has_its_one_sided_derivative():
    y = np.array([0.0, 1, 10, -1])

    def curve(w):
        return ss.nls(
            lambda b, x: b + 0 * jnp.sqrt(b + x), np.sign(y + 0.5), y, 0.4, weights=w
        ).params

    def likelihood(w):
        return ss.mle(lambda b, y: 0 * jnp.sqrt(b + y) - (y - b) ** 2 / 2, y, 0.4, weights=w).params

    for mean in curve, likelihood:  # the last row is one at which the function fails
        slopes = jax.grad(mean)(np.array([1.0, 1, 0, 0]))
        assert_allclose(slopes[:3], [-0.25, 0.25, 4.75])
        assert np.isfinite(slopes[3])


def test_labels_are_those_of_the_fit():
    table = pd.DataFrame({"sex": [*"fmfmfm"]})
    y = np.array([1, 3, 1.5, 3.5, 0.5, 2.5])
    fit = ss.nls(lambda b, x: b[0] + b[1] * (x.sex == "m"), table, y, [0, 0])
    assert_allclose(fit.predict({"sex": ["m", "f"]}), [3, 1])
    assert_allclose(fit.predict({"sex": ["f"]}), [1])
    for labels, message in (["m", "M"], "holds 'M'"), (["m", None], "in every row"):
        with pytest.raises(ValueError, match=message):
            fit.predict({"sex": labels})
    with pytest.raises(ValueError, match=r"No row has the label 'M'.* 'f', 'm'"):
        ss.nls(lambda b, x: b[0] + b[1] * (x.sex == "M"), table, y, [0, 0])
