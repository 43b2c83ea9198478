"""Data of many lengths share compiled code, and the padding behind that changes no answer."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.stats import norm
from numpy.testing import assert_allclose

import sokolstat as ss
from sokolstat.core import padding
from sokolstat.core.parameters import flatten
from sokolstat.estimation.regression import read_curve
from tests.compiling import compilations
from tests.simulate import regular

pytestmark = pytest.mark.xdist_group("lengths")

KEY, RNG = jax.random.key(0), np.random.default_rng(0)
X, NOISE = RNG.uniform(0.2, 2, (400, 2)), RNG.standard_normal(400)
Y, START = 2 * np.exp(0.3 * X[:, 0]) + X[:, 1] + 0.3 * NOISE, np.array([1.5, 0.4, 0.5])
WIDE, SERIES = RNG.standard_normal((60, 70)), regular(0, 3, 400, 0.5)[1]
ROWS = {"stop": RNG.integers(2, 60, 400), "event": RNG.random(400) < 0.7}
ROWS |= {"start": ROWS["stop"] // 3, "subject": np.arange(400), "weights": 1 + X[:, 0]}


def curve(b, x):
    return b[0] * jnp.exp(b[1] * x[..., 0]) + b[2] * x[..., 1]


def first(rows, n):
    return {key: column[:n] for key, column in rows.items()}


def _nls(n):
    fit = ss.nls(curve, X[:n], Y[:n], START, weights=X[:n, 0])
    lagged, clustered = fit.robust("HAC"), fit.robust("HC1", cluster=np.arange(n) // 7)
    numbers = fit.params, fit.confint(), fit.aic, fit.residuals, fit.influence().cooks
    return numbers, lagged.se, clustered.se, lagged.bootstrap(KEY, 3), fit.predict(X[:3])


def _mle(n):
    fit = ss.mle(lambda b, row: norm.logpdf(row[1], curve(b, row[0])), (X[:n], Y[:n]), START)
    return fit.params, fit.robust("HC3").se, fit.bic, fit.bootstrap(KEY, 3)


def _network(n):
    series = SERIES[:n].copy()
    series[[5, -1], 1] = np.nan
    path = ss.ou.path(series, 0.5, inputs=NOISE[:n], groups=np.arange(n) // 60, risk=False)
    return path.drifts


def _linear(n):
    fits = ss.ridge(X[:n], Y[:n]), ss.ols(X[:n], Y[:n]), ss.lasso(X[:n], Y[:n], select="loo")
    return [(fit.coef, fit.fitted, fit.risk) for fit in fits]


def _wide(n):
    fit = ss.lasso(WIDE[: n - 70], Y[: n - 70] + 3 * WIDE[: n - 70, 0])
    return fit.coef, fit.risk


def _survival(n):
    cox, curves = (
        ss.counting.cox(X[:n], **first(ROWS, n)),
        ss.counting.aalen(X[:n], **first(ROWS, n)),
    )
    return cox.params, cox.se, cox.baseline()["hazard"], curves.estimate, curves.at(20.0).upper


def _sources(n):
    x = X[:n] @ np.array([[1, 0.8], [0, 1]])
    found, order = ss.ica.fit(x), ss.ica.lingam(x)
    return found.unmixing, found.leak_se, found.contrast, found.centred, order.candidate


def _sparse_curve(n):
    fit = ss.l1_nls(curve, X[:n], Y[:n], START, penalty=0.01)
    return fit.params, fit.df, fit.risk


def _strata(n):
    def logpdf(variance, mean, y):
        return norm.logpdf(y, mean, jnp.sqrt(variance))

    fit = ss.nuisance.cox_reid(logpdf, Y[:n], 1.0, 0.0, support="real", strata=np.arange(n) // 4)
    return fit.psi, fit.se, fit.outcome.phis, fit.confint()


CASES = [_nls, _mle, _network, _linear, _wide, _survival, _sources]
CASES += [pytest.param(case, marks=pytest.mark.slow) for case in (_sparse_curve, _strata)]


@pytest.mark.parametrize("analyse", CASES)
def test_a_new_length_compiles_nothing(analyse):
    analyse(111)
    with compilations() as seen:
        for rows in range(112, 118):
            analyse(rows)
    assert not seen


@pytest.mark.parametrize(
    "analyse",
    [
        ss.ica.fit,
        ss.ica.lingam,
        lambda x: ss.ols(x, Y[:111]),
        lambda x: ss.ridge(x, Y[:111]).path,
        pytest.param(lambda x: ss.nuisance.wide_regression(x, Y[:111]), marks=pytest.mark.slow),
        pytest.param(lambda x: ss.nuisance.sparse_covariance(x, key=KEY), marks=pytest.mark.slow),
    ],
)
def test_new_column_names_compile_nothing(analyse):
    analyse(X[:111])
    with compilations() as seen:
        assert analyse({"a": X[:111, 0], "b": X[:111, 1]}).names == ("a", "b")
    assert not seen


@pytest.mark.slow
@pytest.mark.parametrize("analyse", CASES)
def test_padding_changes_no_answer(analyse, monkeypatch):
    padded = jax.tree.leaves(analyse(111))
    monkeypatch.setattr(padding, "MOST_NUMBERS", 0)
    with compilations() as seen:
        exact = jax.tree.leaves(analyse(111))
    assert seen
    for ours, expected in zip(padded, exact, strict=True):
        assert_allclose(ours, expected, rtol=1e-6, atol=1e-9)


def test_fifty_lengths_need_few_sizes():
    for cost in 1, 10, 1000:
        sizes = {padding.padded_rows(X, rows, cost) or rows for rows in range(100, 1100, 20)}
        assert len(sizes) <= 12
    assert all(
        rows <= (padding.padded_rows(X, rows, 10**6) or rows) <= 1.3 * rows + 1
        for rows in range(1, 3000)
    )


APART = {
    "columns": curve,
    "product": lambda b, x: x @ b[:2] + b[2],
    "branch": lambda b, x: jnp.where(x[:, 0] > 1, b[0], 0.0) + jax.nn.softplus(b[1] * x).sum(1),
    "length": lambda b, x: curve(b, x) / float(len(x)),
    "lookup": lambda b, x: b[(x[:, 0] > 1).astype(int)] + jnp.arange(len(x)) * b[2],
    "loop": lambda b, x: jax.lax.fori_loop(0, 3, lambda k, y: y + b[k] * x[:, 0] ** k, x[:, 1]),
}
TOGETHER = {
    "mean": lambda b, x: curve(b, x - x.mean(axis=0)),
    "last": lambda b, x: curve(b, x) - x[-1, 0],
    "reverse": lambda b, x: curve(b, x[::-1]),
    "running": lambda b, x: jax.lax.cumsum(curve(b, x), reverse=True),
    "sort": lambda b, x: jnp.sort(curve(b, x)),
    "roll": lambda b, x: jnp.roll(curve(b, x), 1),
    "reshape": lambda b, x: curve(b, x.reshape(2, -1).T),
    "smoother": lambda b, x: jnp.exp(-((x[:, :1] - x[:, 0]) ** 2)) @ curve(b, x),
    "neighbour": lambda b, x: curve(b, x)[x[:, 0].astype(int) - 1],
    "grid": lambda b, x: curve(b, x) * jnp.linspace(0, 1, len(x)),
    "closure": lambda b, x: curve(b, x) * NOISE[:111],
    "numpy": lambda b, x: curve(b, x) * np.linspace(0, 1, len(x)),
    "python": lambda b, x: (jnp.sin if len(x) < 120 else jnp.cos)(curve(b, x)),
    "power": lambda b, x: curve(b, x) ** (len(x) // 60),
    "scan": lambda b, x: jax.lax.scan(lambda s, r: (s + r, s), 0.0, curve(b, x), reverse=True)[1],
}


@pytest.mark.parametrize("name", APART | TOGETHER)
def test_a_curve_is_padded_only_if_its_rows_are_apart(name):
    model = (APART | TOGETHER)[name]
    problem = read_curve(model, X[:111], Y[:111], *flatten(START, "", float), None, None)[0]
    padded = problem.padded()
    assert (padded.rows > 111) == (name in APART)
    if name in APART:
        assert_allclose(jax.jit(padded.mean)(START)[:111], jax.jit(model)(START, X[:111]))


@pytest.mark.slow
def test_groups_are_not_padded_for_a_model_of_their_length():
    groups, ramps = np.repeat([0, 1], [8, 15]), np.r_[np.linspace(0, 1, 8), np.linspace(0, 1, 15)]

    def ramp(b, x):
        return b[0] + b[1] * np.linspace(0, 1, len(x))

    fits = ss.nls(ramp, Y[:23], 1 + 2 * ramps + 1e-3 * NOISE[:23], np.ones(2), groups=groups)
    assert_allclose(fits.params, [[1, 2]] * 2, atol=0.01)


def test_an_outlier_in_the_last_row_is_no_worse_than_in_the_first():
    x, y = X[:23, 0], np.append(1 + 2 * X[:22, 0] + 0.1 * NOISE[:22], 1e13)
    fits = [
        ss.nls(lambda b, x: b[0] + b[1] * x, x[::k], y[::k], np.ones(2), loss="huber").params
        for k in (1, -1)
    ]
    assert_allclose(*fits, rtol=1e-6)
    assert_allclose(fits[0], [1, 2], atol=0.2)
