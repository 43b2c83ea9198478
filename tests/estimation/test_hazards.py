"""Inputs that break other libraries get the right answer, or an error that names the cause."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from jax.scipy.stats import norm
from numpy.testing import assert_allclose

import sokolstat as ss
from tests.estimation.cases import START, TRUTH, X, Y, decay, noisy, numpy_decay

pytestmark = pytest.mark.xdist_group("nls")


def agree(fit, other, scale=1.0, rtol=1e-6):
    expected = np.array([other.params, other.se]) * scale
    assert_allclose([fit.params, fit.se], expected, rtol=rtol)


def clean():
    return ss.nls(decay, X, Y, START)


def test_float32_data_are_promoted_and_float32_output_is_refused():
    narrow = [array.astype(np.float32) for array in (X, Y, START)]
    agree(
        ss.nls(decay, *narrow),
        ss.nls(decay, *(array.astype(float) for array in narrow)),
        rtol=1e-12,
    )
    with pytest.raises(ValueError, match="float32"):
        ss.nls(lambda b, x: decay(b, x).astype(np.float32), X, Y, START)


def test_an_estimate_near_zero_keeps_its_standard_error():
    fit = ss.nls(decay, X, Y - clean().params[2], START)
    assert abs(fit.params[2]) < 1e-8
    assert_allclose(fit.se, clean().se, rtol=1e-6)


@pytest.mark.parametrize("bounds", [None, (0, np.inf)])
def test_an_amplitude_of_1e8_beside_a_lifetime_of_1e_minus_9(bounds):
    scale = np.array([1e8, 1e9, 1e8])
    agree(ss.nls(decay, 1e-9 * X, 1e8 * Y, START * scale, bounds=bounds), clean(), scale)


def test_a_start_on_a_bound_and_an_upper_bound_of_zero():
    agree(
        ss.nls(decay, X, Y, START, bounds=(START * [1, 0, 1], START * [9, 1, 0] + [0, 0, 9])),
        clean(),
    )
    fit = ss.nls(decay, X, -Y, -START * [1, -1, 1], bounds=(None, [0, None, 0]))
    assert_allclose(fit.params, clean().params * np.array([-1, 1, -1]))


def test_redundant_parameters_are_named():
    start = {"a": 1, "b": 0, "k": 1, "level": 0}
    with pytest.raises(ss.FitError, match=r"Not identified: a, b\.") as failure:
        ss.nls(lambda p, x: p["a"] * jnp.exp(p["b"] - p["k"] * x) + p["level"], X, Y, start)
    assert_allclose(failure.value.result.params["k"], clean().params[1], rtol=1e-4)


def test_a_starting_amplitude_of_zero_and_data_without_noise():
    agree(ss.nls(decay, X, Y, START * [0, 1, 1]), clean())
    exact = ss.nls(decay, X, numpy_decay(X, *TRUTH), START)
    assert_allclose([exact.params, exact.se], [TRUTH, np.zeros(3)], atol=1e-12)
    assert np.isfinite(exact.confint(method="profile")).all()


def test_trials_that_give_nan_are_not_missing_data():
    def root(b, x):
        return jnp.sqrt(b[0] - x)

    assert_allclose(ss.nls(root, X, np.sqrt(4.01 - X), [400.0]).params[0], 4.01)
    with pytest.raises(ss.FitError, match=r"not finite at the start, in rows 38, 39"):
        ss.nls(root, X, Y, [3.8])


def test_running_out_of_steps_under_bounds_fails_with_the_best_point():
    with pytest.raises(ss.FitError, match="max_steps") as failure:
        ss.nls(decay, X, Y, START, bounds=(0, 9), max_steps=3)
    partial = failure.value.result
    assert_allclose(partial.rss, ((Y - decay(partial.params, X)) ** 2).sum())
    assert partial.rss < ((Y - decay(START, X)) ** 2).sum()
    quiet = ss.nls(decay, X, Y, START, bounds=(0, 9), max_steps=3, throw=False)
    assert quiet.status == ss.Status.NOT_CONVERGED and np.isnan(quiet.params).all()


@pytest.mark.parametrize("middle", [-1000, -8, -3, 9, 1000])
def test_a_sigmoid_started_on_its_plateau_never_claims_a_flat_fit(middle):
    def sigmoid(b, x):
        return b[0] * jax.nn.sigmoid((x - b[1]) / b[2])

    y = sigmoid([3, 2, 0.3], X) + Y - noisy(1)
    try:
        fit = ss.nls(sigmoid, X, y, np.array([1, middle, 0.2]))
    except ss.FitError as error:
        assert "another start" in str(error)
    else:
        assert_allclose(fit.params, [3, 2, 0.3], rtol=0.1)


def test_steps_that_shrink_at_a_kink_end_quickly():
    with pytest.raises(ss.FitError, match=r"stalled after \d\d?\d? steps.* kink"):
        ss.nls(lambda b, x: jnp.abs(b[0]) + 0 * x, X, -Y, [1.0])


def test_a_jitted_model():
    agree(ss.nls(jax.jit(decay), X, Y, START), clean())


def test_small_sample_corrections_apply_to_any_estimator():
    fit = ss.z_estimate(lambda mean, y: y - mean, Y[:5], 0.0)
    variances = [fit.robust(kind).cov.item() for kind in ("HC0", "HC1", "HC2", "HC3")]
    assert_allclose(variances, Y[:5].var() / 5 * np.array([1, 5 / 4, 5 / 4, 25 / 16]))


def test_a_power_of_x_at_zero():
    def hill(b, x):
        return b[0] / (1 + (x / b[1]) ** b[2])

    y, start = hill([3, 1, 0.7], X) + Y - noisy(1), np.array([2, 2, 1.5])
    fit, near = (ss.nls(hill, x, y, start).robust() for x in (X, X + 1e-40))
    agree(fit, near)


@pytest.mark.slow
def test_calendar_years_in_a_cubic_keep_their_digits():
    years = 2000 + 5 * X
    fit = ss.nls(lambda b, t: jnp.polyval(b, t), years, Y, np.zeros(4))
    centred = ss.nls(lambda b, t: jnp.polyval(b, t), years - 2010, Y, np.zeros(4))
    assert_allclose([fit.params[0], fit.se[0]], [centred.params[0], centred.se[0]], rtol=1e-6)
    assert_allclose(fit.robust("HC3").band().se, centred.robust("HC3").band().se, rtol=1e-5)


def test_missing_rows_are_named_or_dropped_on_request():
    table = pd.DataFrame({"t": X, "y": Y, "lab": np.arange(40) // 4}).astype("Float64")
    table.loc[3, "t"] = table.loc[[7, 9], "y"] = pd.NA
    with pytest.raises(ValueError, match=r"y in rows 7, 9; x in row 3"):
        ss.nls(decay, table.t, table.y, START)
    fit, rest = ss.nls(decay, table.t, table.y, START, missing="drop"), table.dropna()
    expected = ss.nls(decay, rest.t, rest.y, START)
    agree(fit.robust(cluster=table.lab), expected.robust(cluster=rest.lab))
    assert "Dropped 3 rows with missing values: 3, 7, 9" in fit.summary()
    assert fit.influence().rows.tolist() == rest.index.tolist()


def logit(b, row):
    z = b[0] + b[1] * row[0]
    return row[1] * z - jnp.logaddexp(0, z)


@pytest.mark.parametrize(
    "x, y", [(X, X > 2), (X > 3, (X > 3) | (np.arange(40) % 2 == 0))], ids=["complete", "quasi"]
)
def test_separation_has_no_estimate(x, y):
    with pytest.raises(ss.FitError, match=r"Not identified: .*params\[1\]"):
        ss.mle(logit, (1.0 * x, y), np.zeros(2))


@pytest.mark.slow
def test_a_redundant_likelihood_and_a_loss_without_curvature_are_refused():
    with pytest.raises(ss.FitError, match=r"Not identified: a, b\."):
        ss.mle(lambda p, y: norm.logpdf(y, p["a"] * p["b"], p["sd"]), Y, {"a": 1, "b": 2, "sd": 1})
    with pytest.raises(ss.FitError, match="quantiles"):
        ss.m_estimate(lambda median, y: jnp.abs(y - median), Y, 0.0)


REFUSED = {
    "short y": ({"y": Y[1:]}, "same rows"),
    "too few rows": ({"x": X[:3], "y": Y[:3]}, "Too few rows"),
    "infinite y": ({"y": np.where(X == 0, np.inf, Y)}, "y in row 0"),
    "text": ({"y": [*Y[1:], "n/a"]}, "text"),
    "dates": ({"x": pd.date_range("2020", periods=40)}, "real numbers"),
    "misaligned": ({"x": pd.Series(X), "y": pd.Series(Y)[::-1]}, "another order"),
    "no start": ({"start": None}, "Give a start"),
    "missing start": ({"start": START * [1, np.nan, 1]}, r"params\[1\]"),
    "negative weight": ({"weights": X - 1}, r"weights\[0\]"),
    "zero sigma": ({"sigma": X}, r"sigma\[0\]"),
    "both": ({"sigma": 1, "weights": 1}, "not both"),
    "crossed bounds": ({"bounds": ([0, 2, 0], 1)}, r"params\[1\]"),
    "bounds in pairs": ({"bounds": [(0, 1)] * 3}, "pair"),
    "unknown name": ({"fixed": "rate"}, "'rate'"),
    "unknown loss": ({"loss": "l1"}, "loss"),
    "no key": ({"starts": 5}, "key"),
    "numpy model": ({"model": lambda b, x: numpy_decay(x, *b)}, r"jax\.numpy"),
    "too many": ({"model": lambda b, x: b.sum() * x, "start": np.ones(6000)}, "limit"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_the_error_names_the_cause(case):
    changes, message = REFUSED[case]
    with pytest.raises(ValueError, match=message):
        ss.nls(**{"model": decay, "x": X, "y": Y, "start": START} | changes)


def rise(b, x):
    return b[0] * (1 - jnp.exp(-b[1] * x))


@pytest.mark.slow
def test_a_corner_without_gradient_is_not_a_minimum():
    y = rise(TRUTH, X) + Y - noisy(1)
    agree(ss.nls(rise, X, y, np.zeros(2), bounds=(0, np.inf)), ss.nls(rise, X, y, np.ones(2)))


def test_a_symmetric_start_does_not_end_at_a_saddle():
    def peak(b, x):
        return b[0] * jnp.exp(-((x - b[1]) ** 2) / 2)

    x = np.linspace(-6, 6, 41)
    assert abs(ss.nls(peak, x, peak([1, 2], x) + peak([1, -2], x), [1.0, 0.0]).params[1]) > 1


@pytest.mark.parametrize(
    "model",
    [
        lambda b, x: b[0] / (1 + jnp.exp(b[1] * (jnp.log(x) - jnp.log(b[2])))),
        lambda b, x: b[0] / (1 + (b[2] / x) ** b[1]),
        lambda b, x: b[0] * jnp.exp(-b[1] / x) + b[2],
        lambda b, x: jnp.sqrt(b[0] * x) + b[1] * x + b[2],
    ],
    ids=["log", "reciprocal power", "reciprocal", "root"],
)
@pytest.mark.slow
def test_other_singularities_at_zero_take_their_limits(model):
    start = np.array([3, 2, 1.5])
    y, near = model(start, jnp.asarray(X)) + Y - noisy(1), np.maximum(X, 1e-30)
    agree(ss.nls(model, X, y, start).robust(), ss.nls(model, near, y, start).robust())
    slope = jax.jit(jax.grad(lambda y, x: ss.nls(model, x, y, start).se[1]))
    assert_allclose(slope(y, X), slope(y, near), rtol=1e-5, atol=1e-9, equal_nan=False)


def test_a_sigmoid_whose_exponential_overflows_at_the_start():
    def sigmoid(b, x):
        return b[0] / (1 + jnp.exp(-b[1] * (x - b[2])))

    truth = np.array([5, 0.025, 1500])
    fit = ss.nls(sigmoid, 500 * X, sigmoid(truth, 500 * X), np.array([5, 1, 1435.0]))
    assert_allclose(fit.params, truth)


def test_text_is_compared_with_its_labels():
    table = pd.DataFrame({"t": X, "arm": pd.Categorical(["b", "a"] * 20)})
    fit = ss.nls(
        lambda b, x: decay(b, x.t) + 2 * (x.arm == "a"), table, Y + np.tile([0, 2], 20), START
    )
    agree(fit, clean())
    assert_allclose(fit.predict({"t": [0], "arm": ["a"]}), clean().fitted[0] + 2)
    with pytest.raises(ValueError, match="text"):
        ss.nls(lambda b, x: b[x.arm], table, Y, START)


def test_a_dictionary_keeps_its_order_and_takes_no_bounds_by_position():
    start = {"size": 1, "rate": 1.5, "level": 0}
    fit = ss.nls(lambda p, x: decay(list(p.values()), x), X, Y, start)
    assert_allclose(list(fit.params.values()), clean().params)
    with pytest.raises(ValueError, match="by name"):
        ss.nls(lambda p, x: decay(list(p.values()), x), X, Y, start, bounds=(0, [9, 9, 9]))


def test_misuses_that_would_give_an_answer_are_refused():
    with pytest.raises(ValueError, match="out of range"):
        ss.nls(lambda b, k: b[k], np.arange(40) % 3, Y, np.zeros(2))
    with pytest.raises(ValueError, match="not a pair for each"):
        ss.nls(rise, X, Y, np.ones(2), bounds=[(0, 10), (0, 20)])
    with pytest.raises(ValueError, match="ignores its second argument"):
        ss.mle(lambda mean, row: norm.logpdf(Y, mean).sum(), Y, 0.0)
    with pytest.raises(ValueError, match="by name"):
        ss.z_estimate(lambda p, y: [y - p["m"], y - p["d"]], Y, {"m": 0, "d": 1}, fixed="d")
    with pytest.raises(ValueError, match="fixed"):
        ss.nls(decay, X, Y, START, fixed=1).test({1: 0.9}, "lr")


@pytest.mark.parametrize("options", [{}, {"sigma": 0.1}, {"loss": "huber"}])
@pytest.mark.slow
def test_a_start_at_an_exact_solution_has_converged(options):
    def model(b, x):
        return b[0] * x / (b[1] + x)

    truth, x = np.array([212.7, 0.064]), np.array([0.02, 0.06, 0.11, 0.22, 0.56, 1.1])
    assert_allclose(ss.nls(model, x, model(truth, x), truth, **options).params, truth)
