import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose

import sokolstat as ss
from tests import data
from tests.ica.mixtures import acyclic, is_causal

methods = pytest.mark.parametrize("method", ["direct", "ica"])


@methods
@pytest.mark.parametrize("law", ["uniform", "laplace", "exponential"])
def test_the_order_is_recovered_in_any_units(method, law):
    for seed in range(15):
        x, effects = acyclic(seed, 5, 2000, law, spread=12)
        found = ss.ica.lingam(x, method=method)
        assert is_causal(found.order, effects)
        assert np.array_equal(found.effects != 0, effects != 0)
        assert (np.abs(found.effects - effects) <= 4.5 * found.se).all()


@methods
def test_gaussian_noise_gets_no_order(method):
    for seed in range(30):
        found = ss.ica.lingam(acyclic(seed, 5, 2000, "gaussian")[0], method=method)
        assert (found.order == -1).all() and not found.oriented.any()
    assert "not determined" in repr(found) and "causes first" not in found.summary()
    assert not np.nan_to_num(found.effects).any()
    assert np.array_equal(found.graph().matrix, found.graph().matrix.T)


@pytest.mark.parametrize("effect", [0.05, 1.0])
def test_gaussian_pairs_rarely_get_an_order(effect):
    def ordered(key):
        cause, noise = jax.random.normal(key, (2, 500))
        return ss.ica.lingam(jnp.stack([cause, effect * cause + noise], axis=1)).order[0] >= 0

    assert jax.vmap(ordered)(jax.random.split(jax.random.key(0), 2000)).mean() <= 0.01


def test_a_failed_search_is_not_presented_as_an_order():
    for seed in range(10):
        x, effects = acyclic(seed, 5, 2000, "skewed")
        order = ss.ica.lingam(x, method="ica").order
        assert order[0] == -1 or is_causal(order, effects)


def _chain():
    rng = np.random.default_rng(0)
    noise = np.c_[rng.uniform(-2, 2, (2000, 3)), rng.normal(size=(2000, 2))]
    a, b, c, d, e = noise.T
    return pd.DataFrame({"c": c + 2 * (b - a) + 0.5 * a, "a": a, "b": b - a, "d": d, "e": e + d})


def test_only_the_gaussian_pair_is_left_open():
    frame = _chain()
    found = ss.ica.lingam(frame)
    assert found.identified.tolist() == [True] * 3 + [False] * 2
    ols = sm.OLS(frame["c"], sm.add_constant(frame[["a", "b"]])).fit()
    assert_allclose(found.effects[0, 1:3], ols.params[1:])
    assert_allclose(found.se[0, 1:3], ols.bse[1:])
    assert np.isnan(found.effects[3, 4]) and np.isnan(found.effects[4, 3])
    assert ss.plot(found).axes[0].get_title() == "The order is not determined"


def test_a_hidden_cause_is_noticed():
    x = np.random.default_rng(0).uniform(-2, 2, (2000, 6))
    x[:, :2] += x[:, 5:]
    found = ss.ica.lingam(x[:, :5])
    assert found.order[0] == -1 and "noises of x0, x1 are dependent" in found.summary()


def test_bootstrap_frequencies():
    found = ss.ica.lingam(_chain(), bootstrap=40, key=jax.random.key(0))
    assert found.frequencies[0, 2] == 1 and found.frequencies[2, 0] == 0
    assert found.frequencies[3, 4] + found.frequencies[4, 3] == 1
    assert "frequency" in found.to_frame()


def test_constant_and_collinear_columns_are_named():
    frame = _chain()
    with pytest.raises(ValueError, match=r"\['d'\] of X are constant"):
        ss.ica.lingam(frame.assign(d=7.3))
    with pytest.raises(ValueError, match=r"\['a', 'b', 'e'\] are linearly dependent"):
        ss.ica.lingam(frame.assign(e=frame.a - 3 * frame.b))


@data.needs_folder
def test_the_sachs_cells_get_no_confident_wrong_order():
    cells = data.read("sachs").query("condition == 'cd3_cd28'").drop(columns="condition")
    assert ss.ica.lingam(np.log(cells)).order[0] == -1
