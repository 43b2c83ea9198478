import io
import pickle
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from numpy.testing import assert_allclose

import sokolstat as ss
from sokolstat.core import loops
from tests.compiling import compilations

KEY, X = jax.random.key(0), np.linspace(0, 1, 30)


def line(b, x):
    return b[0] + b[1] * x


def fit_line(y):
    return ss.nls(line, X, y, np.zeros(2))


def noisy(key):
    return 1 + 2 * X + jax.random.normal(key, X.shape)


def simulate(key):
    return fit_line(noisy(key))


@pytest.fixture(scope="module")
def runs():
    return ss.replicate(simulate, 70, key=KEY)


def test_each_run_has_its_own_key_whatever_the_chunks(runs):
    expected = [np.polyfit(X, noisy(jax.random.fold_in(KEY, i)), 1)[::-1] for i in range(70)]
    assert_allclose(runs.values.params, expected, atol=1e-9)
    for chunk in 1, 8:
        found = ss.replicate(simulate, 21, key=KEY, chunk=chunk)
        assert_allclose(found.values.params, expected[:21], atol=1e-9)
    assert runs.ok.all() and len(runs) == 70


def test_fits_lose_their_data_and_say_so(runs):
    assert sum(x.size for x in jax.tree.leaves(runs)) / len(runs) < 2 * len(X)
    fit, whole = runs[3], simulate(jax.random.fold_in(KEY, 3))
    assert_allclose(fit.confint(), whole.confint())
    assert str(fit.summary()) == str(whole.summary())
    for question in fit.robust, fit.predict, fit.influence, lambda: fit.residuals:
        with pytest.raises(ValueError, match="drops the data"):
            question()


def test_a_failure_is_found_even_if_the_fit_is_not_returned():
    ys = np.tile(np.cos(7 * X), (5, 1))
    ys[2, 4] = np.nan
    runs = ss.replicate(lambda y: {"rises": fit_line(y).params[1] > 0}, ys)
    assert runs.status.tolist() == [0, 0, ss.Status.BAD_INPUT, 0, 0]
    assert "4 of 5" in runs.summary() and "BAD_INPUT" in runs.summary()
    assert runs.to_frame()["status"].tolist() == ["OK", "OK", "BAD_INPUT", "OK", "OK"]
    assert ss.replicate(jnp.sqrt, [1.0, -1.0]).status.tolist() == [0, ss.Status.NOT_FINITE]


def test_the_summary_has_monte_carlo_errors(runs):
    table, slopes = pickle.loads(pickle.dumps(runs)).summary().table, runs.values.params[:, 1]
    assert_allclose(table["mean"][1], slopes.mean())
    assert_allclose(table["mean_se"][1], slopes.std(ddof=1) / 70**0.5)


def test_new_values_neither_recompile_nor_go_stale():
    def scaled(scale, size):
        shift = np.full(size, scale)
        return ss.replicate(lambda x, key: x * scale + shift.sum(), range(5), key=KEY).values

    scaled(2.0, 5000)
    with compilations() as seen:
        assert scaled(3.0, 5000).tolist() == [15_000 + 3 * k for k in range(5)]
    assert not seen


def test_keys_may_be_the_items():
    keys = jax.random.split(KEY, 5)
    assert_allclose(ss.replicate(noisy, keys).values, jax.vmap(noisy)(keys))


def test_it_can_be_traced_and_differentiated():
    def mean_square(scale):
        return ss.replicate(lambda key: (scale * noisy(key)[0]) ** 2, 9, key=KEY, chunk=4).values

    squares = mean_square(1.0)
    assert_allclose(jax.jit(jax.jacrev(mean_square))(3.0), 6 * squares)
    assert_allclose(jax.jit(lambda: mean_square(1.0))(), squares)


def test_a_terminal_sees_progress(monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    bar = loops.tqdm
    monkeypatch.setattr(loops, "tqdm", lambda items, **kw: bar(items, **kw | {"delay": 0}))
    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    ss.replicate(noisy, 12, key=KEY, chunk=4)
    assert "runs" in terminal.getvalue()


@pytest.mark.parametrize(
    ("over", "options", "message"),
    [
        (5, {}, "needs a key"),
        (0, {"key": KEY}, "at least 1"),
        (5, {"key": KEY, "chunk": 0}, "chunk"),
        ((X, X[1:]), {}, "leading axis"),
        ([X, X], {}, "Stack them"),
        (["a"], {}, "numbers"),
        (1e3, {}, "whole number"),
        (5, {"key": KEY}, "return numbers"),
    ],
)
def test_bad_input_is_named(over, options, message):
    with pytest.raises(ValueError, match=message):
        ss.replicate(lambda x: x, over, **options)


def test_results_that_cannot_fit_are_refused_at_once():
    with pytest.raises(ValueError, match="7,451 GiB"):
        ss.replicate(lambda key: jax.random.normal(key, (10**6,)), 10**6, key=KEY)


def test_a_nan_beside_a_good_fit_is_a_failure():
    runs = ss.replicate(lambda y: jnp.log(fit_line(y).params[1]), np.outer([1, -1], X) + X**2 / 9)
    assert runs.status.tolist() == [0, ss.Status.NOT_FINITE]


def test_any_result_has_columns():
    runs = ss.replicate(lambda key: {"fit": ss.ols(X, noisy(key))}, 3, key=KEY)
    assert_allclose(runs.to_frame()["fit.coef[0]"], runs.values["fit"].coef[:, 0])


def test_items_as_users_hold_them():
    for over in {"a": [1.0, 2.0]}, pd.DataFrame({"a": [1.0, 2.0]}):
        assert ss.replicate(lambda row: 2 * row["a"], over).values.tolist() == [2, 4]
    masked = np.ma.masked_equal([[1.0, -999], [1, 3]], -999)
    assert ss.replicate(lambda row: row.mean(), masked).ok.tolist() == [False, True]


def test_no_kind_of_key_feels_the_chunks():
    key = jax.random.key(3, impl="rbg")
    assert_allclose(*(ss.replicate(noisy, 4, key=key, chunk=size).values for size in (1, 2)))


def test_a_function_may_close_over_a_key():
    outer = jax.random.key(1)
    runs = ss.replicate(lambda i: jax.random.normal(jax.random.fold_in(outer, i)), np.arange(3))
    assert_allclose(runs[2], jax.random.normal(jax.random.fold_in(outer, 2)))


@pytest.mark.parametrize(
    ("function", "over", "keyed", "message"),
    [
        (lambda x: x + np.random.default_rng().normal(size=3), np.ones(4), False, "would share"),
        (lambda key: jax.random.normal(key) + np.random.normal(), 4, True, "would share"),
        (lambda key: 2.0, 4, True, "ignores its key"),
        (lambda n, key: jax.random.normal(key, (n,)), np.arange(4), True, "size cannot vary"),
    ],
)
def test_what_cannot_vary_between_runs_is_refused(function, over, keyed, message):
    with pytest.raises(ValueError, match=message):
        ss.replicate(function, over, key=jax.random.key(0) if keyed else None)


@pytest.mark.filterwarnings("error")
def test_infinite_results_are_counted_and_the_rest_drawn():
    runs = ss.replicate(lambda x: {"limit": 1 / x}, np.arange(10.0))
    assert runs.summary().table["97.5%"][0] == np.inf
    assert "infinite in 1 run" in str(runs.summary())
    [axes] = ss.plot(runs, figure=Figure()).axes
    assert sum(bar.get_height() for bar in axes.patches) == 9
