import pickle
from functools import partial

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from sokolstat.core import fingerprint
from sokolstat.core.staging import call, stage

X = np.array([0.0, 1.0, 2.0])
GAIN = 2.0
run = jax.jit(lambda staged, x: staged(x))


def staged(function):
    return stage(function, call, X)


def scaled(x):
    return GAIN * jnp.logaddexp(x, 0)


def indirect(x):
    return sum(scaled(x) for _ in range(1))


class Settings:
    gain = 2.0


class Scaler(eqx.Module):
    gain: jax.Array

    def __call__(self, x):
        return self.gain * x


def test_equal_functions_share_a_program():
    first = staged(lambda x: jax.nn.softplus(x) * X + 0.3)
    second = staged(lambda y: jax.nn.softplus(y) * (X + 1) + 7.0)
    assert jax.tree.structure(first) == jax.tree.structure(second)
    assert_allclose(run(second, X), np.logaddexp(X, 0) * (X + 1) + 7)


@pytest.mark.parametrize("function", [scaled, indirect, partial(indirect)])
def test_a_changed_global_is_seen(function, monkeypatch):
    assert fingerprint.of_function(function) is not None
    before = staged(function)
    monkeypatch.setitem(globals(), "GAIN", 6.0)
    assert_allclose(run(staged(function), X), 3 * run(before, X))
    assert_allclose(before.restaged(X[:2])(X[:2]), run(before, X)[:2])
    monkeypatch.setitem(globals(), "GAIN", np.ones(1))
    with pytest.raises(ValueError, match="changed since"):
        before.restaged(X[:2])


def test_a_model_can_use_a_lazy_import():
    scope = {}
    exec("lazy from jax import numpy\ndef model(x): return numpy.sin(x)", scope)
    for _ in range(2):  # before the import has happened, and after
        assert_allclose(run(staged(scope["model"]), X), np.sin(X))


def test_compiled_code_restages_each_function_with_its_own_numbers():
    shorter = jax.jit(lambda function: function.restaged(X[1:])(X[1:]))
    for gain in (2.0, 5.0):
        assert_allclose(shorter(staged(lambda x, g=gain: g * x.mean())), 1.5 * gain)


@pytest.mark.parametrize("size", [3, 10_000])
def test_changed_contents_are_seen_and_old_ones_kept(size):
    array, table, settings = np.ones(size), {"gain": [1.0]}, Settings()
    functions = [lambda x: x * jnp.mean(array), lambda x: x * table["gain"][0]]
    functions.append(lambda x: x * settings.gain / 2)
    before = [staged(function) for function in functions]
    array[:], table["gain"][0], settings.gain = 5, 5.0, 10.0
    for function, old in zip(functions, before, strict=True):
        assert_allclose([run(old, X), run(staged(function), X)], [X, 5 * X])


def test_nested_constants_tell_programs_apart():
    for gains in (X, X + 1):
        assert_allclose(run(staged(jax.jit(lambda x, g=gains: x * g)), X), X * gains)


def test_custom_derivatives_tell_programs_apart():
    for slope in (2.0, 3.0):
        function = jax.custom_jvp(lambda x: x + 1)
        function.defjvp(lambda x, t, slope=slope: (x[0] + 1, slope * t[0]))
        gradient = jax.grad(lambda x, f: run(f, x).sum())(X, staged(function))
        assert_allclose(gradient, slope)


@pytest.mark.parametrize("wrap", [Scaler, lambda gain: lambda x: gain * x])
def test_what_a_function_holds_is_differentiable(wrap):
    gradient = jax.jit(jax.grad(lambda gain: run(staged(wrap(gain)), X).sum()))
    assert gradient(1.5) == 3


def test_a_module_outlives_its_transformation_but_a_closure_does_not():
    def second(wrap):
        batch = jax.vmap(lambda gain: staged(wrap(gain)))(np.array([1.0, 4.0]))
        return jax.tree.map(lambda leaf: leaf[1], batch)

    assert_allclose(second(Scaler).restaged(X[:2])(X[:2]), [0, 4])
    with pytest.raises(ValueError, match="finished JAX"):
        second(lambda gain: lambda x: gain * x).restaged(X[:2])


def test_it_pickles_with_its_function():
    assert_allclose(pickle.loads(pickle.dumps(staged(scaled)))(X), scaled(X))


def test_unread_arguments_are_known():
    assert stage(lambda d: 2 * d["a"], call, {"a": X, "b": X}).used == ({"a": True, "b": False},)


def test_numpy_functions_get_advice():
    with pytest.raises(ValueError, match=r"jax\.numpy"):
        staged(np.exp)


@pytest.mark.parametrize("exponent", [-1.5, 0.5, 1.0, 1.5, 2.0, 3.0])
@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["plain", "jitted"])
def test_derivatives_of_a_power_of_zero_are_their_limits(exponent, wrap):
    def hill(x):
        return lambda p: (1 / (1 + jnp.divide(x, p[0]) ** p[1])).sum()

    at = np.array([1.3, exponent])
    ours = stage(wrap(hill(X)), call, at)
    assert_allclose(ours(at), hill(X)(at))
    hessian = jax.jit(jax.jacfwd(jax.jacfwd(ours)))(at)
    assert_allclose(hessian, jax.jit(jax.hessian(hill(X[1:])))(at), atol=1e-12)
