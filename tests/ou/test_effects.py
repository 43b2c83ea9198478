import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import sokolstat as ss
from tests.simulate import simulate

DRIFT = np.array([[-1, 0, 0], [0.9, -1.2, 0], [0, -0.8, -0.7]])
MEAN, UNITS = np.array([5.0, -2, 1]), np.array([1, 100, 0.01])


def _series(seed):
    return (simulate(np.random.default_rng(seed), DRIFT, np.full(1500, 0.5)) + MEAN) * UNITS


@pytest.mark.slow
def test_errors_follow_the_delta_method():
    net = ss.ou.fit(_series(0), 0.5)
    assert np.array_equal(net.drift != 0, DRIFT != 0)
    total, unit = net.total_effects(), net.effect({0: 1.0}, [60, np.inf], against={0: 0.0})
    assert_allclose(unit.estimate, [total.estimate[:, 0]] * 2)
    assert_allclose(unit.se, [total.se[:, 0]] * 2, atol=1e-9)
    # At first only the edge itself acts.
    early = net.effect({0: 1.0}, 1e-7, against={0: 0.0})
    assert_allclose(early.se[0, 1] / 1e-7, net.se[1, 0], rtol=1e-5)
    upstream = net.effect({2: 9.0}, [1, np.inf], outcome=[0, 1])
    assert not upstream.estimate.any() and not upstream.se.any()
    assert "chosen edges as given" in total.summary()


@pytest.mark.slow
@pytest.mark.heavy
def test_intervals_cover_the_true_effects():
    truth = ss.sde.OrnsteinUhlenbeck(DRIFT * UNITS[:, None] / UNITS, MEAN * UNITS, sigma=np.eye(3))
    asked, times = {0: 5.3}, [1.0, np.inf]  # near the mean, whose uncertainty then matters
    true = truth.effect(asked, times), truth.total_effects()
    covered = []
    for seed in range(500):
        net = ss.ou.fit(_series(seed), 0.5)
        found = jax.device_get((net.effect(asked, times, MEAN * UNITS), net.total_effects()))
        inside = [
            np.abs(x.estimate - y.estimate) <= 1.96 * x.se for x, y in zip(found, true, strict=True)
        ]
        covered.append([*inside[0].ravel(), *inside[1][np.tril_indices(3, -1)]])
    assert_allclose(np.mean(covered, axis=0), 0.95, atol=0.03)


@pytest.mark.slow
@pytest.mark.heavy
def test_intervals_cover_after_a_shared_course_is_removed():
    rng, covered = np.random.default_rng(0), []
    for _ in range(150):
        series = np.vstack([simulate(rng, DRIFT, np.full(39, 0.3)) for _ in range(20)]) + MEAN
        found = ss.ou.fit(series, 0.3, groups=np.repeat(range(20), 40)).effect({0: MEAN[0]})
        covered.append((found.lower[0] <= 0) & (found.upper[0] >= 0))
    assert_allclose(np.mean(covered, axis=0), 0.95, atol=0.05)
