import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import nnls
from sklearn.linear_model import lasso_path

from sokolstat.solvers import l1
from sokolstat.solvers.quadratic import Penalty
from tests.solvers.losses import Squares

P = 30
UNBOUNDED = np.full(P, -np.inf)


def regression(seed, n=40):
    rng = np.random.default_rng(seed)
    design = rng.standard_normal((n, P)) + rng.standard_normal((n, 1))
    return design, design[:, :4] @ [2, -1, 1, 0.5] + rng.standard_normal(n)


@pytest.mark.parametrize(("seed", "n"), [(0, 40), (1, 40), (2, 20), (3, 20)])
def test_the_lasso_path_matches_scikit_learn_with_exact_zeros(seed, n):
    design, y = regression(seed, n)
    levels, expected, _ = lasso_path(design, y, eps=1e-2, tol=1e-14, max_iter=100_000)
    loss, penalty = Squares(design, y), Penalty(np.ones(P), UNBOUNDED)
    start = l1.solve(loss, penalty.restricted(False), np.zeros(P), 1e-11)
    used, path = l1.solve_path(loss, penalty, levels[1:], start, 1e-11, np.inf)
    assert np.array_equal(used, levels[1:]) and path.converged.all()
    assert_allclose(path.x, expected.T[1:], atol=1e-7)
    assert np.array_equal(path.x != 0, expected.T[1:] != 0)


@pytest.mark.parametrize("seed", range(3))
def test_bounds_match_nonnegative_least_squares(seed):
    design, y = regression(seed)
    solution = l1.solve(Squares(design, y), Penalty(np.zeros(P), np.zeros(P)), np.ones(P), 1e-11)
    assert_allclose(solution.x, nnls(design, y)[0], atol=1e-8)


@pytest.mark.parametrize("seed", range(8))
def test_a_nonlinear_model_meets_the_optimality_conditions(seed):
    design, y = regression(seed)
    weights = np.random.default_rng(seed).choice([0, 0.01, 0.05, np.inf], P, p=[0.1, 0.4, 0.3, 0.2])
    loss = Squares(design, np.tanh(y / 3), jnp.tanh)
    x = np.asarray(l1.solve(loss, Penalty(weights, UNBOUNDED), np.zeros(P), 1e-11).x)
    fitted = np.tanh(design @ x)
    gradient = design.T @ ((fitted - loss.y) * (1 - fitted**2)) / len(y)
    assert_allclose(gradient[x != 0], -weights[x != 0] * np.sign(x[x != 0]), atol=1e-9)
    assert (np.abs(gradient) <= weights + 1e-9).all() and not x[np.isinf(weights)].any()


def test_a_loss_that_is_not_finite_does_not_converge():
    design, y = regression(0)
    penalty = Penalty(np.ones(P), UNBOUNDED)
    assert not l1.solve(Squares(design, y * np.nan), penalty, np.zeros(P), 1e-11).converged


def test_an_infinite_loss_fails_without_a_step():
    design, y = regression(0)
    y[3] = np.inf
    solution = l1.solve(Squares(design, y), Penalty(np.ones(P), UNBOUNDED), np.zeros(P), 1e-11)
    assert not solution.converged and solution.steps == 0
