"""The noise: residual covariances, the diffusion behind them, and the weights they imply."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from sokolstat.core.expm import gramian
from sokolstat.core.linalg import conjugate_gradient, correlation, inverse, positive_part
from sokolstat.core.loops import total
from sokolstat.ou.loss import Nodes, TransitionLoss, transition
from sokolstat.ou.steps import OFFSET


def residual_moments(node: Nodes, theta: Array) -> Array:
    """The sum of the squared residuals at one node."""
    mean = transition(theta, node.step)
    half = (mean @ node.zz / 2 - node.yz) @ mean.T + node.yy / 2
    return half + half.T


def _pooling(nodes: Nodes) -> Array:
    """Weights that even out the variances of long and short steps."""
    precision = 1 / (nodes.step + OFFSET)
    return precision / jnp.vdot(precision, nodes.share)


def _pooled(nodes: Nodes, theta: Array, rows: Array) -> Array:
    """The weighted mean residual covariance, allowing for the entries fitted in each equation."""
    pooled = total(lambda x: x[1] * residual_moments(x[0], theta), (nodes, _pooling(nodes)))
    rows = rows * nodes.share.sum()
    inflation = jnp.sqrt(rows / jnp.maximum(rows - (theta != 0).sum(axis=1), 1))
    return pooled * jnp.outer(inflation, inflation)


@jax.jit
def diffusion(nodes: Nodes, theta: Array, rows: Array) -> Array:
    """The positive semidefinite `sigma sigma'` that best explains the residuals."""
    drift = theta[:, : len(theta)]
    items = nodes.step, _pooling(nodes) * nodes.share * nodes.step

    def accumulate(drift: Array, covariance: Array) -> Array:
        return total(lambda item: item[1] * gramian(item[0] * drift, covariance), items)

    # For a diagonal drift, `accumulate` multiplies each entry by its gain.
    rates = lax.stop_gradient(jnp.diag(drift)[:, None] + jnp.diag(drift))
    decay = jnp.minimum(rates, -1e-3)
    gain = total(lambda item: item[1] * jnp.expm1(item[0] * decay) / (item[0] * decay), items)

    def adjoint(covariance: Array) -> Array:
        return accumulate(drift.T, covariance / gain**2)

    target = adjoint(_pooled(nodes, theta, rows))
    solved = conjugate_gradient(
        lambda c: adjoint(accumulate(drift, c)), target, jnp.ones_like(gain)
    )
    return positive_part((solved + solved.T) / 2)


@jax.jit
def step_noise(nodes: Nodes, theta: Array, rows: Array) -> Array:
    """The covariance of the noise over each node's step."""
    if len(nodes.step) == 1:
        return _pooled(nodes, theta, rows)[None]
    covariance, drift = diffusion(nodes, theta, rows), theta[:, : len(theta)]
    return lax.map(lambda step: step * gramian(step * drift, covariance), nodes.step)


def precision(nodes: Nodes, noise: Array, rows: Array) -> Array:
    """The inverse of the noise covariance at each node."""
    p, rows = noise.shape[1], rows * nodes.share.sum()

    # Schafer and Strimmer's shrinkage of the correlations, and all of it once p reaches n.
    pooled = correlation(jnp.tensordot(_pooling(nodes) * nodes.share, noise, 1))[0]
    squares = jnp.where(jnp.eye(p, dtype=bool), 0, pooled**2)
    variance = (((1 - squares) ** 2).sum() - p) / rows
    intensity = variance / jnp.maximum(squares.sum(), jnp.maximum(variance, 1e-30))
    intensity = jnp.minimum(jnp.maximum(intensity, (p / rows) ** 2), 1)
    return lax.map(inverse, noise * jnp.where(jnp.eye(p, dtype=bool), 1, 1 - intensity))


@jax.jit
def weighted_loss(nodes: Nodes, noise: Array, rows: Array) -> TransitionLoss:
    """Generalised least squares: twice the rows times this loss is a deviance."""
    # A vanishing step would get unbounded weight, and measurement error would then rule the fit.
    trust = nodes.step / (nodes.step + OFFSET)
    trust *= jnp.vdot(nodes.share, trust) / jnp.vdot(nodes.share, trust**2)
    return TransitionLoss(nodes, trust[:, None, None] * precision(nodes, noise, rows))
