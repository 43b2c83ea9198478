import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats
from numpy.testing import assert_allclose

from sokolstat.risk.trace import PROBES, Autodiff, probed_traces, traces
from sokolstat.solvers import l1
from sokolstat.solvers.quadratic import Penalty
from tests.solvers.losses import Squares


def curvature(loss, x, noise):
    diagonal = loss.metric(x).diagonal
    return Autodiff(loss.fitted, loss.value, lambda v: noise * v / len(noise), x, diagonal)


def test_a_nonlinear_fit_has_the_traces_of_its_finite_difference_jacobian():
    rng = np.random.default_rng(0)
    design, noise = rng.standard_normal((15, 6)), rng.uniform(0.5, 2, 15)
    y = np.tanh(design[:, 0] - design[:, 1]) + 0.3 * rng.standard_normal(15)
    penalty = Penalty(np.array([0, 1, 2, 1, 3, 1]) / 100, np.full(6, -np.inf))

    def solve(y):
        return l1.solve(Squares(design, y, jnp.tanh), penalty, np.zeros(6), 1e-13).x

    moved = np.array([solve(y + h) - solve(y - h) for h in 1e-5 * np.eye(15)]) / 2e-5
    x = solve(y)
    leverage = np.diag(design @ moved.T) * (1 - np.tanh(design @ x) ** 2)
    found = traces(curvature(Squares(design, y, jnp.tanh), x, noise), penalty.free(x))
    assert_allclose([found.df, found.covariance], [leverage.sum(), leverage @ noise], rtol=1e-6)
    assert abs(found.df - (x != 0).sum()) > 0.01 and found.df_se == 0


@pytest.mark.slow
def test_probes_come_close_to_the_exact_traces():
    rng = np.random.default_rng(1)
    design, noise = rng.standard_normal((600, 120)) / 10, rng.uniform(0.5, 2, 600)
    x, free = jnp.asarray(rng.standard_normal(120) / 2), np.arange(120) < 100
    loss = Squares(design, np.tanh(design @ x) + 0.2 * rng.standard_normal(600), jnp.tanh)
    exact, probed = (method(curvature(loss, x, noise), free) for method in (traces, probed_traces))
    assert 0 < probed.df_se < 0.02 * exact.df
    assert abs(probed.df - exact.df) < scipy.stats.t.ppf(0.999, PROBES - 1) * probed.df_se
    assert_allclose(probed[:2], exact[:2], rtol=0.02)
