import jax
import jax.numpy as jnp
import numpy as np
from jax.test_util import check_grads
from numpy.testing import assert_allclose

from sokolstat.core.linalg import conjugate_gradient, correlation, inverse

ROOT = np.random.default_rng(0).standard_normal((5, 8))
MATRIX = ROOT @ ROOT.T


def test_conjugate_gradient_solves_and_differentiates():
    def solve(ridge, target):
        return conjugate_gradient(lambda x: MATRIX @ x + ridge * x, target, np.diag(MATRIX))

    target = jnp.arange(5.0)
    assert_allclose(solve(0.0, target), np.linalg.solve(MATRIX, target), rtol=1e-10)
    check_grads(solve, (0.3, target), order=1)


def test_conjugate_gradient_gives_nan_without_a_solution():
    ones = jnp.ones(2)
    assert np.isnan(conjugate_gradient(lambda x: x * np.array([1, 0]), ones, ones)).all()


def test_the_inverse_of_a_block():
    keep = np.array([True, False, True, True, False])
    expected = np.zeros((5, 5))
    expected[np.ix_(keep, keep)] = np.linalg.inv(MATRIX[np.ix_(keep, keep)])
    assert_allclose(inverse(MATRIX, keep), expected, atol=1e-12)


def test_a_large_ill_conditioned_inverse_keeps_its_digits():
    basis = np.linalg.qr(np.random.default_rng(1).standard_normal((301, 301)))[0]
    spectrum = np.geomspace(1, 1e-10, 301)
    expected = basis / spectrum @ basis.T
    found = jax.jit(inverse)(basis * spectrum @ basis.T)
    assert_allclose(found, expected, atol=1e-5 * np.abs(expected).max())


def test_correlation_tolerates_a_constant():
    matrix, scale = correlation(np.array([[4.0, 1, 0], [1, 1, 0], [0, 0, 0]]))
    assert_allclose(matrix, [[1, 0.5, 0], [0.5, 1, 0], [0, 0, 1]])
    assert_allclose(scale, [2, 1, 0])
