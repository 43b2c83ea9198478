"""The rules that every public estimator follows. A new estimator joins `tests/estimators.py`."""

import inspect
import pickle
import subprocess
import sys
from functools import partial

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pytest
from matplotlib import pyplot
from numpy.testing import assert_allclose

import sokolstat as ss
from tests.compiling import compilations
from tests.estimators import ESTIMATORS, OTHERS


def computed(result):
    """A result's arrays, less its copy of the inputs."""
    return jax.tree.leaves(getattr(result, "outcome", result))


def spoiled(data):
    data = data.copy()
    data[7, 1] = np.inf
    return data


def test_every_public_estimator_is_listed():
    public = {
        getattr(module, name)
        for module in (ss, ss.ou, ss.risk, ss.sparse, ss.nuisance, ss.sde, ss.ica, ss.counting)
        for name in module.__all__
    }
    listed = {estimator.function for estimator in ESTIMATORS.values()}
    assert set(filter(inspect.isfunction, public)) == listed | OTHERS


@pytest.mark.slow
def test_jit_agrees_with_a_direct_call_and_has_no_callbacks(estimator):
    data = estimator.data(0)
    lowered = jax.jit(estimator).lower(data, 0.5)
    assert "callback" not in lowered.as_text()
    products = [line for line in lowered.as_text().splitlines() if "dot_general" in line]
    assert all("HIGHEST" in line for line in products)  # a GPU would otherwise round float32
    compiled = lowered.compile()
    ours, direct = computed(compiled(data, 0.5)), computed(estimator(data))
    for traced, expected in zip(ours, direct, strict=True):
        assert_allclose(traced, expected, rtol=1e-6, atol=1e-9)
    failed = compiled(data * np.nan, 0.5)
    assert failed.status == ss.Status.BAD_INPUT and np.isnan(estimator.estimate(failed)).all()


@pytest.mark.slow
def test_vmap_isolates_a_bad_replicate(estimator):
    batch = np.stack([estimator.data(0), spoiled(estimator.data(1)), estimator.data(2)])
    results = jax.vmap(estimator)(batch)
    assert results.ok.tolist() == [True, False, True]
    estimates = estimator.estimate(results)
    assert np.isnan(estimates[1]).all()
    for i in (0, 2):
        assert_allclose(estimates[i], estimator.estimate(estimator(batch[i])), atol=1e-7)
    assert "batch" in repr(results)
    with pytest.raises(ValueError, match="batch"):
        results.summary()
    assert len(jax.tree.map(lambda leaf: leaf[0], results).to_frame())


@pytest.mark.slow
def test_the_data_may_be_constants_of_a_traced_function(estimator):
    data = estimator.data(0)
    traced = jax.eval_shape(lambda: estimator.estimate(estimator(data)))
    assert traced.shape == estimator.estimate(estimator(data)).shape


def _differences(function, step):
    return np.array([function(step * e) - function(-step * e) for e in np.eye(2)]) / (2 * step)


@pytest.mark.slow
def test_derivatives_match_finite_differences_and_a_masked_failure_adds_zero(estimator):
    """Forward, reverse and second derivatives in few programs, since compiling is the cost."""
    good, way = estimator.data(0), np.array([0.6, -0.8])
    batch, direction = (
        np.stack([good, spoiled(good)]),
        np.random.default_rng(1).normal(size=good.shape),
    )

    def scalar(data, move):
        return estimator.scalar(data + move[0] * direction, 0.5 + move[1])

    def total(move, masked):
        values, ok = jax.vmap(scalar, (0, None))(batch, move)
        return jnp.where(ok | ~masked, values, 0).sum()

    def derivatives(function):
        # Inside a scan, JAX can lose custom derivative rules at second order.
        scanned = jax.value_and_grad(lambda move: jax.lax.map(function, move[None])[0])
        (_, reverse), (forward, second) = jax.jvp(scanned, (np.zeros(2),), (way,))
        return reverse, forward, second

    def direct(move):
        return scalar(good, move)[0]

    batched = jax.jit(lambda masked: derivatives(partial(total, masked=masked)))
    reverse, forward, second = batched(True)
    first, step = _differences(direct, 1e-4 * estimator.step), 1e-3 * estimator.step
    assert_allclose(reverse, first, rtol=1e-5)
    assert_allclose(forward, reverse @ way, rtol=1e-7)
    hessian = _differences(lambda at: _differences(lambda by: direct(at + by), step), step)
    assert_allclose(second, hessian @ way, rtol=1e-3, atol=1e-4)
    assert np.isnan(batched(False)[0]).all()


def test_new_values_neither_recompile_nor_go_stale(estimator):
    data, other = estimator.data(0), estimator.data(1)
    expected = np.asarray(estimator.estimate(estimator(other, 0.7)))
    tolerant = "tolerance" in inspect.signature(estimator.function).parameters
    tolerance = {"tolerance": 1e-9} if tolerant else {}
    with compilations() as seen:
        before = np.asarray(estimator.estimate(estimator(data, 0.4, **tolerance)))
        data[:] = other
        after = np.asarray(estimator.estimate(estimator(data, 0.7)))
    assert not seen
    assert np.array_equal(after, expected) and not np.allclose(before, after)


def test_the_compilation_counter_counts():
    with compilations() as seen:
        jax.jit(lambda x: x + 1)(np.ones(3))
    assert len(seen) == 1


def test_results_are_modules_that_pickle_and_print(estimator):
    result = estimator(estimator.data(0))
    assert isinstance(result, eqx.Module) and len(repr(result)) < 120
    copy = pickle.loads(pickle.dumps(result))
    assert str(copy.summary()) == str(result.summary())
    assert np.array_equal(estimator.estimate(copy), estimator.estimate(result))
    assert "<table>" in result.summary()._repr_html_()
    assert result.to_frame().shape == result.to_frame("polars").shape


def test_a_signal_s_result_is_drawn(signal):
    figure = ss.plot(signal(signal.data(0)))
    figure.canvas.draw()
    assert figure.axes[0].has_data()
    pyplot.close(figure)


def test_units_do_not_matter(estimator):
    data, scale = estimator.data(0), np.array([1e-9, 1.0, 1e7])
    expected = estimator.estimate(estimator(data))
    assert_allclose(estimator.through_units(estimator, data, scale), expected, rtol=1e-6)


@pytest.mark.parametrize(
    "hold",
    [np.ndarray.tolist, jnp.asarray, np.asfortranarray, pd.DataFrame, pl.DataFrame],
    ids=["list", "jax", "fortran", "pandas", "polars"],
)
def test_containers_give_the_same_answer(estimator, hold):
    data = estimator.data(0)
    expected = estimator.estimate(estimator(data))
    assert_allclose(estimator.estimate(estimator(hold(data))), expected, rtol=1e-9)


@pytest.mark.parametrize("dtype", [np.int16, np.float32])
def test_narrow_types_are_promoted(promoting, dtype):
    data = np.round(promoting.resolution * promoting.data(0))
    estimate = promoting.estimate(promoting(data.astype(dtype)))
    assert estimate.dtype == np.float64
    assert_allclose(estimate, promoting.estimate(promoting(data)), rtol=1e-9)


@pytest.mark.slow
@pytest.mark.parametrize("x64", [False, True])
def test_float32_on_request(promoting, x64):
    data = promoting.data(0)
    expected = np.asarray(promoting.estimate(promoting(data)))
    with jax.enable_x64(x64):
        result = promoting(data, dtype=np.float32)
    assert np.float64 not in {leaf.dtype.type for leaf in computed(result)}
    assert_allclose(promoting.estimate(result), expected, atol=2e-3)


def test_without_x64_the_error_names_the_fix(promoting):
    with jax.enable_x64(False), pytest.raises(ValueError, match=r"ss\.enable_x64\(\)"):
        promoting(promoting.data(0))


def test_names_stay_plain_text(tabular):
    names = ["<b>cost</b>", r"$\notmath$", "_x & y"]
    result = tabular.named(tabular, tabular.data(0), names)
    shown = set(result.names) - {"intercept"}
    assert shown in (set(names), set(names[:2]))  # the last may be the response
    assert "<b>" not in result.summary()._repr_html_()
    if tabular.function is not ss.l1_nls:
        figure = ss.plot(result)
        figure.canvas.draw()
        pyplot.close(figure)


def test_bad_input_is_named(estimator):
    data = estimator.data(0)
    with pytest.raises(ValueError, match=r"'b'.* row 7"):
        estimator(pd.DataFrame(spoiled(data), columns=list("abc")))
    with pytest.raises(ValueError, match=r"'a'.* text"):
        estimator(pd.DataFrame(data, columns=list("abc")).assign(a="fine"))
    if estimator.named:  # a signal may have any shape
        with pytest.raises(ValueError, match=r"shape|one number|equations"):
            estimator(data.reshape(7, -1, 3))
    with pytest.raises(ValueError, match="rows"):
        estimator(data[:0])
    with pytest.raises(ValueError, match="real numbers"):
        estimator(data + 1j)


def test_nothing_is_printed_when_piped(estimator, capfd):
    estimator(estimator.data(0))
    assert capfd.readouterr() == ("", "")


def test_importing_changes_no_setting_and_loads_no_heavy_library():
    program = """
import sys, jax
before = dict(jax.config.values)
import sokolstat
assert "equinox" not in sys.modules
parts = [getattr(sokolstat, name) for name in dir(sokolstat)]
assert all(jax.config.values[key] == value for key, value in before.items())
assert not {"matplotlib", "pandas", "narwhals", "tqdm", "optax"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", program], check=True)
