import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.linear_model import lasso_path

import sokolstat as ss
from sokolstat.core.expm import expm

pytestmark = pytest.mark.xdist_group("l1")
RNG = np.random.default_rng(0)
X, WEIGHTS = RNG.standard_normal((6, 3)), RNG.uniform(0.5, 2, (3, 3)) * (1 - np.diag([1, 0, 0]))
Y = X @ expm(np.array([[-1, 0.8, 0], [0, -0.5, 0], [0.6, 0, 0]])) + 0.2 * RNG.standard_normal(
    (6, 3)
)


def flow(b, x):
    return x @ expm(b)


def path(y=Y, **levels):
    return ss.l1_nls_path(flow, X, y, np.zeros((3, 3)), penalty_weights=WEIGHTS, sigma=1, **levels)


@pytest.mark.parametrize(
    "levels", [{"penalties": [0.003, 0.03]}, {"radii": [1.5, 0.5, 50]}], ids=str
)
@pytest.mark.slow
def test_df_is_the_finite_difference_divergence(levels):
    def fitted(y):
        return np.array(jax.vmap(flow, (0, None))(path(y, **levels).params, X))

    steps = 1e-4 * np.eye(Y.size).reshape(-1, *Y.shape)
    divergence = sum(((fitted(Y + h) - fitted(Y - h)) * h).sum(axis=(1, 2)) / 2e-8 for h in steps)
    found = path(**levels)
    assert_allclose(found.df, divergence, atol=1e-5)
    assert np.abs(found.df - np.round(found.df))[:2].min() > 1e-3
    assert_allclose(found.risk, found.rss - Y.size + 2 * found.df)


@pytest.mark.slow
def test_the_optimality_conditions_hold_and_the_ball_is_the_same_path():
    found = path()
    gradient = jax.vmap(jax.grad(lambda b: ((Y - flow(b, X)) ** 2).mean() / 2))(found.params)
    bound = found.penalties[:, None, None] * WEIGHTS
    slack = np.where(
        found.params == 0,
        np.abs(gradient) - bound,
        np.abs(gradient + bound * np.sign(found.params)),
    )
    assert slack.max() < 1e-9 and found.radii[0] == 0 < found.radii[1]
    chosen = np.array([30, 5, 15])
    ball = path(radii=found.radii[chosen])
    assert_allclose(ball.params, found.params[chosen], atol=1e-7)
    assert_allclose(ball.penalties, found.penalties[chosen], rtol=1e-5)


@pytest.mark.slow
def test_a_linear_model_with_more_parameters_than_rows_is_the_lasso():
    x = RNG.standard_normal((30, 60))
    y = x[:, :3].sum(axis=1) + 0.5 * RNG.standard_normal(30)
    found = ss.l1_nls_path(lambda b, x: x @ b, x, y, np.zeros(60))
    expected = lasso_path(x, y, alphas=np.array(found.penalties), tol=1e-13, max_iter=10**6)[1].T
    assert_allclose(found.coefs, expected, atol=1e-6)
    assert_allclose(found.df, (expected != 0).sum(axis=1), atol=1e-6)
    assert 0.25 < found.sigma < 0.8


@pytest.mark.slow
def test_a_product_escapes_its_local_minimum_at_zero():
    x = jnp.linspace(1, 2, 10)
    fit = ss.l1_nls(lambda b, x: b[0] * b[1] * x, x, 4 * x, [1.0, 1.0], penalty=0.01)
    size = fit.params[0]
    assert_allclose([fit.params[1], (4 - size**2) * size * (x**2).mean()], [size, 0.01], rtol=1e-7)
    ball = ss.l1_nls(lambda b, x: b[0] * b[1] * x, x, 4 * x, [1.0, 1.0], radius=3.9)
    assert_allclose(ball.params, [1.95, 1.95], rtol=1e-7)
