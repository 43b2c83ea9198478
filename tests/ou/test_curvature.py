import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

from sokolstat.ou.curvature import curvature
from sokolstat.ou.loss import Nodes, TransitionLoss
from sokolstat.risk.trace import Curvature

P, M = 4, 6


def random_problem(norm):
    rng = np.random.default_rng(0)
    z, y = rng.standard_normal((2, M, 20)), rng.standard_normal((2, P, 20))
    nodes = Nodes(np.array([0.4, 1.0]), np.full(2, 0.5), z @ z.mT, y @ z.mT, y @ y.mT)
    weight, noise = (root @ root.mT for root in rng.standard_normal((2, 2, P, 9)))
    theta = rng.standard_normal((P, M)) - 1.5 * np.eye(P, M)
    return TransitionLoss(nodes, weight), theta * norm / np.linalg.norm(theta, 2), noise


@jax.jit
def both_ways(loss, theta, noise):
    fast = curvature(loss, theta, noise)
    general = Curvature(fast.fitted, fast.loss, fast.noise, theta, fast.diagonal)
    index = np.array([0, 3, 5, 7, 8, 14, 21, 22])
    gradient = jax.grad(lambda theta: fast.loss(fast.fitted(theta)))(theta)
    ours = *fast.blocks(index), fast.hessian(theta), loss.value_and_grad(theta)[1]
    return ours, (*general.blocks(index), general.hessian(theta), gradient)


@pytest.mark.parametrize("norm", [0.01, 1, 4, 15])
def test_quadrature_matches_autodiff(norm):
    for ours, expected in zip(*both_ways(*random_problem(norm)), strict=True):
        assert_allclose(ours, expected, atol=1e-6 * np.abs(expected).max())
