"""The rules of tests/test_contract.py, for the estimators that take columns or events."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from sokolstat import Status, counting, nuisance
from tests.test_contract import compilations

TIMES = counting.Hawkes(0.5, 0.6, 2.0).simulate(80.0, key=jax.random.key(1)).times


def _trend(p):
    return counting.CountingProcess(lambda t, n: jnp.exp(p[0] + p[1] * jnp.sqrt(t)), dtype=p.dtype)


def _curve(function):
    event = np.arange(len(TIMES)) % 3 > 0
    return lambda x, **options: function(stop=TIMES, event=event, weights=x, **options)


CALLS = {
    "hawkes": lambda x, **options: counting.hawkes(x, end=81, **options),
    "fit": lambda x, **o: counting.fit(_trend, counting.Events(x, end=81, **o), np.zeros(2), **o),
    "kaplan_meier": _curve(counting.kaplan_meier),
    "nelson_aalen": _curve(counting.nelson_aalen),
    "matched_pairs": lambda x, **options: nuisance.matched_pairs(x, 90 - TIMES, **options),
}
pytestmark = pytest.mark.parametrize("name", CALLS)


def _scalar(result):
    if isinstance(result, counting.Curves):
        return result.steps.values[20, 0] + result.steps.se[20, 0]
    if isinstance(result, nuisance.PairFit):
        return result.psi + result.se
    return result.outcome.theta.sum() + result.cov[0, 0]


def test_results_pickle_and_new_values_do_not_recompile(name):
    result = CALLS[name](TIMES)
    assert str(pickle.loads(pickle.dumps(result)).summary()) == str(result.summary())
    with compilations() as seen:
        CALLS[name](TIMES * 0.99)
    assert not seen


@pytest.mark.slow
def test_jit_agrees_with_a_direct_call_and_has_no_callbacks(name):
    lowered = jax.jit(CALLS[name]).lower(TIMES)
    assert "callback" not in lowered.as_text()
    compiled = lowered.compile()
    assert_allclose(_scalar(compiled(TIMES)), _scalar(CALLS[name](TIMES)), rtol=1e-6)
    assert compiled(TIMES * np.nan).status == Status.BAD_INPUT


@pytest.mark.slow
def test_float32_on_request(name):
    expected = float(_scalar(CALLS[name](TIMES)))
    with jax.enable_x64(False):
        assert_allclose(_scalar(CALLS[name](TIMES, dtype=np.float32)), expected, rtol=2e-3)


@pytest.mark.slow
def test_a_batch_is_differentiable_and_a_masked_failure_adds_zero(name):
    batch, way = np.stack([TIMES, TIMES * np.nan]), np.sin(TIMES) / 10

    def total(move):
        results = jax.vmap(lambda x: CALLS[name](x + move * way))(batch)
        return jnp.where(results.ok, jax.vmap(_scalar)(results), 0).sum()

    (value, first), (_, second) = jax.jit(
        lambda: jax.jvp(jax.value_and_grad(total), (0.0,), (1.0,))
    )()
    low, middle, high = (_scalar(CALLS[name](TIMES + h * way)) for h in (-0.01, 0, 0.01))
    assert_allclose([value, first], [middle, (high - low) / 0.02], rtol=1e-4)
    assert_allclose(second, (high - 2 * middle + low) / 1e-4, rtol=0.01, atol=1e-5)
