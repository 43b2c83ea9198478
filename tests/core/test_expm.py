import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
from jax.test_util import check_grads
from numpy.testing import assert_allclose

from sokolstat.core.expm import balance, expm, expm_frechet, gramian, is_stable

expm, gramian = jax.jit(expm), jax.jit(gramian)


@pytest.mark.parametrize("norm", [0, 1e-9, 0.3, 1, 4, 30])
def test_value_and_derivative_match_scipy(norm):
    a, direction = np.random.default_rng(0).standard_normal((2, 6, 6))
    a *= norm / np.linalg.norm(a, 2)
    value, derivative = scipy.linalg.expm_frechet(a, direction)
    assert_allclose(expm(a), value, atol=1e-12 * np.abs(value).max())
    ours = jax.jit(lambda a, d: expm_frechet(a)[1](d))(a, direction)
    assert_allclose(ours, derivative, atol=1e-12 * np.abs(derivative).max())


@pytest.mark.parametrize(("rate", "dtype"), [(10.7, np.float64), (7.8, np.float32)])
def test_keeps_the_digits_that_jax_loses(rate, dtype):
    value = expm(np.diag([-rate, 0]).astype(dtype))
    assert_allclose(value[0, 0], np.exp(-rate), rtol=50 * np.finfo(dtype).eps)


def test_a_fast_rotation():
    cos, sin = np.cos(42.0), np.sin(42.0)
    assert_allclose(expm(np.array([[0, 42.0], [-42, 0]])), [[cos, sin], [-sin, cos]], atol=1e-13)


def test_a_stiff_stable_matrix_stays_finite():
    assert_allclose(expm(np.diag([-1e7, -1.0])), np.diag([0, np.exp(-1)]), atol=1e-8)


@pytest.mark.slow
def test_derivatives_in_both_modes_to_second_order():
    check_grads(expm, (jnp.array([[-3.0, 2], [0.5, 1]]),), order=2)


@pytest.mark.parametrize("time", [0.01, 1, 1000])
def test_gramian_solves_the_lyapunov_equation(time):
    rng = np.random.default_rng(1)
    a, root = time * (rng.standard_normal((4, 4)) - 3 * np.eye(4)), rng.standard_normal((4, 4))
    c, e = root @ root.T, scipy.linalg.expm(a)
    expected = scipy.linalg.solve_continuous_lyapunov(a, e @ c @ e.T - c)
    assert_allclose(gramian(a, c), expected, rtol=1e-10)


def test_balancing_undoes_units():
    units = np.array([1e-6, 1, 1e8])
    a = np.array([[-1, 0.5, 0], [0.8, -1, 0], [0, 0.7, -0.5]]) * units[:, None] / units
    d = balance(a)
    assert np.abs(a * d / d[:, None]).max() < 10


@pytest.mark.parametrize(("growth", "stable"), [(-1e-6, True), (0, False), (1e-6, False)])
def test_stability(growth, stable):
    assert is_stable(np.array([[growth, 1.0], [-1, growth]])) == stable
