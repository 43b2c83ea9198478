import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

from sokolstat.ou.curvature import curvature
from sokolstat.ou.loss import Nodes, TransitionLoss, transition
from sokolstat.risk.trace import Autodiff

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
    (nodes, weight), fast = loss, curvature(loss, theta, noise)
    general = Autodiff(
        fitted=lambda theta: jax.lax.map(lambda step: transition(theta, step), nodes.step),
        loss=lambda mean: jax.numpy.vdot(mean, weight @ (mean @ nodes.zz / 2 - nodes.yz)),
        noise=lambda change: weight @ noise @ weight @ change @ nodes.zz,
        x=theta,
        diagonal=fast.diagonal,
    )
    index = np.array([0, 3, 5, 7, 8, 14, 21, 22])
    move = jax.numpy.cos(theta * 7)
    gradient = jax.grad(lambda theta: general.loss(general.fitted(theta)))(theta)
    return [
        (*way.blocks(index), way.hessian(move), way.weigh(way.push(move)), slope)
        for way, slope in ((fast, loss.value_and_grad(theta)[1]), (general, gradient))
    ]


@pytest.mark.parametrize("norm", [0.01, 1, 4, 15])
@pytest.mark.slow
def test_quadrature_matches_autodiff(norm):
    for ours, expected in zip(*both_ways(*random_problem(norm)), strict=True):
        assert_allclose(ours, expected, atol=1e-6 * np.abs(expected).max())
