"""The weighted least-squares loss of the exact transition, which costs nothing in the rows.

Its parameter is `theta = [B | C]`, of shape (p, m), in standardised units. The regressors
`z = (x, forcing)` extend the state by terms that are constant over a step, so the mean of the next
row `y` is the top of `exp(step * [[B, C], [0, 0]]) z`.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from sokolstat.core.expm import expm, expm_frechet
from sokolstat.core.loops import total


class Nodes(NamedTuple):
    """Sums over the rows of each step length, divided by the number of all rows."""

    step: Float[Array, " nodes"]
    share: Float[Array, " nodes"]  # of the rows, less those spent on a shared course
    zz: Float[Array, "nodes m m"]
    yz: Float[Array, "nodes p m"]
    yy: Float[Array, "nodes p p"]


def generator(theta: Array) -> Array:
    """The square matrix whose exponential advances the regressors."""
    p, m = theta.shape
    return jnp.pad(theta, ((0, m - p), (0, 0)))


def transition(theta: Array, step: Array) -> Array:
    """The (p, m) map from regressors to the mean one step later."""
    return expm(step * generator(theta))[: len(theta)]


class Kronecker(NamedTuple):
    """The operator that sums `left @ x @ right` over the leading axis."""

    left: Array
    right: Array

    @property
    def diagonal(self) -> Array:
        # The floor keeps an unused regressor from dividing zero by zero.
        product = jnp.diagonal(self.left, 0, 1, 2).T @ jnp.diagonal(self.right, 0, 1, 2)
        return jnp.maximum(product, jnp.finfo(product.dtype).tiny ** 0.5)

    def __call__(self, x: Array) -> Array:
        return total(lambda term: term.left @ x @ term.right, self)


class TransitionLoss(NamedTuple):
    """Half the mean of `r' weight r` over the rows' one-step residuals `r`."""

    nodes: Nodes
    weight: Float[Array, "nodes p p"]

    @property
    def magnitude(self) -> Array:
        return jnp.vdot(jnp.abs(self.weight), jnp.abs(self.nodes.yy))

    def value_and_grad(self, theta: Array) -> tuple[Array, Array]:
        p = len(theta)

        def term(item: tuple[Nodes, Array]) -> tuple[Array, Array]:
            node, weight = item
            exponential, derivative = expm_frechet(node.step * generator(theta))
            mean = exponential[:p]
            slope = weight @ (mean @ node.zz - node.yz)
            value = jnp.vdot(mean, slope - weight @ node.yz) + jnp.vdot(weight, node.yy)
            # The adjoint of the derivative of exp at a is its derivative at a'.
            return value / 2, node.step * derivative(generator(slope).T).T[:p]

        return total(term, (self.nodes, self.weight))

    def metric(self, theta: Array) -> Kronecker:
        """The Gauss-Newton matrix by the midpoint rule."""
        p = len(theta)
        # Interpolation can leave one node's moments indefinite; their sum is not.
        moments = self.nodes.zz.sum(axis=0) / self.nodes.share.sum()

        def term(item: tuple[Nodes, Array]) -> Kronecker:
            node, weight = item
            half = expm(node.step / 2 * generator(theta))
            left = node.share * node.step**2 * half[:p, :p].T @ weight @ half[:p, :p]
            return Kronecker(left, half @ moments @ half.T)

        return lax.map(term, (self.nodes, self.weight))
