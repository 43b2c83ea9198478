import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.stats import ortho_group

from sokolstat.sde import (
    SDE,
    CompoundPoisson,
    Diagonal,
    Gamma,
    OrnsteinUhlenbeck,
    Stable,
    compare_generators,
)
from tests.sde.test_ornstein_uhlenbeck import DRIFT, MEAN, SIGMA, STATIONARY

KEY = jax.random.key(0)
OU = OrnsteinUhlenbeck(DRIFT, MEAN, sigma=SIGMA, names="xyz")


def test_rotated_noise_and_reordered_names_are_not_refuted():
    rotated = (SIGMA @ ortho_group.rvs(3, random_state=0))[::-1]
    other = SDE(lambda x: (DRIFT @ (x[::-1] - MEAN))[::-1], rotated, names="zyx")
    for levels in ({}, {"x": 3.0}):
        found = compare_generators(OU.do(levels), other.do(levels), key=KEY)
        assert not found.refuted and "can only refute" in found.summary()
    assert compare_generators(OU.do({"x": 3}), other.do({"x": 2}), key=KEY).parts.tolist() == [
        "level"
    ]


def test_equal_stationary_laws_are_not_enough():
    drift = -SIGMA @ SIGMA.T @ np.linalg.inv(STATIONARY) / 2
    twin = OrnsteinUhlenbeck(drift, MEAN, sigma=SIGMA, names="xyz")
    assert_allclose(twin.stationary()[1], STATIONARY)
    assert_allclose(twin.do({"x": 3}).mean[1:], [1.51, 0.84], atol=0.005)
    found = compare_generators(OU, twin, key=KEY).to_frame()
    assert set(found["part"]) == {"drift"}
    state = found[["at x", "at y", "at z"]].to_numpy()[0]
    assert_allclose(found["second"][0], drift[0] @ (state - MEAN))


def test_aliased_drifts_are_told_apart():
    drifts = -np.eye(2), [[-1, 2 * np.pi], [-2 * np.pi, -1]]
    first, second = (OrnsteinUhlenbeck(drift, noise_cov=np.eye(2)) for drift in drifts)
    assert_allclose(first.moments([1, 2], 1.0)[0], second.moments([1, 2], 1.0)[0])
    assert compare_generators(first, second, key=KEY).refuted


def test_a_difference_is_located():
    first = SDE(lambda x: -x, Diagonal(jnp.sqrt), names="ab")
    second = SDE(lambda x: -x, Diagonal(lambda x: jnp.sqrt(x).at[1].mul(1.001)), names="ab")
    found = compare_generators(first, second, key=KEY)
    assert found.to_frame()[["part", "variables"]].values.tolist() == [["covariance", "b"]]
    paths = first.simulate([0, 0.1], 5, step=0.1, key=KEY)
    assert compare_generators(first, first, paths, key=KEY).checked == 2


def test_overflow_refutes_nothing():
    first = SDE(lambda x: jnp.exp(x) / (1 + jnp.exp(x)), lambda x: 1 - jax.nn.sigmoid(x), names=1)
    second = SDE(jax.nn.sigmoid, lambda x: jax.nn.sigmoid(-x), names=1)
    assert not compare_generators(first, second, key=KEY).refuted


def _sign(key):
    return jax.random.rademacher(key, ())


def _poisson(rate, sample, coefficient=((1.0,), (0.0,))):
    return np.array(coefficient), CompoundPoisson(rate, sample)


@pytest.mark.parametrize(
    ("first", "second", "where"),
    [
        ([_poisson(2, _sign)], [_poisson(1, lambda k: 1), _poisson(1, lambda k: -1)], []),
        ([_poisson(1, lambda k: 2)], [_poisson(2, jax.random.bernoulli, [[2], [0]])], []),
        ([(Diagonal(2), Stable(1))], [(Diagonal(1), Stable(1))] * 2, []),
        ([_poisson(1, _sign)], [_poisson(1, jax.random.normal)], ["a"]),
        ([(Diagonal([1, 1]), Gamma(1))], [(Diagonal([1, 2]), Gamma(1))], ["b"]),
        ([(Diagonal(1), Gamma(1))], [(np.ones((2, 1)), Gamma(1))], ["jointly"]),
        ([_poisson(99, _sign)], [_poisson(99, _sign), _poisson(1, _sign, [[0], [9]])], ["b"]),
    ],
    ids=["split", "thinned", "stable sum", "sizes", "scale", "shared", "beside fast"],
)
@pytest.mark.slow
def test_jumps_are_compared_by_their_law(first, second, where):
    first, second = (SDE([0, 0], jumps=jumps, names="ab") for jumps in (first, second))
    assert compare_generators(first, second, np.ones((4, 2)), key=KEY).variables.tolist() == where
