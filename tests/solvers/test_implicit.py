import jax
import jax.numpy as jnp
import pytest
from jax import lax
from numpy.testing import assert_allclose

from sokolstat.solvers.implicit import stationary


def logarithm(a):
    """Minimises `exp(x) - a x`, with the solution hidden from autodiff."""
    x = lax.stop_gradient(jnp.log(a))[None]
    return stationary(lambda x, a: jnp.exp(x) - a, x, jnp.ones(1, bool), jnp.ones(1), a)[0]


def in_a_scan(a):
    return lax.map(logarithm, a * jnp.ones(2)).mean()


@pytest.mark.parametrize("function", [logarithm, in_a_scan])
@pytest.mark.parametrize("inner", [jax.jacfwd, jax.grad])
@pytest.mark.parametrize("outer", [jax.jacfwd, jax.grad])
@pytest.mark.slow
def test_second_derivatives(function, inner, outer):
    assert_allclose(jax.jit(outer(inner(function)))(2.0), -1 / 4)


def test_the_third_derivative_inside_a_scan():
    assert_allclose(jax.jit(jax.grad(jax.grad(jax.grad(in_a_scan))))(2.0), 2 / 8)
