"""What a network is charged for its edges: minus twice its log prior, plus BIC's term.

With k of P possible edges present, the next costs `log(n) / 2 + 2 log((P - k) / (k + 1))`, as in
the extended BIC, and at least BIC's `log(n)`. That takes all networks of one size as equally
likely, which is wrong where there are hubs. So half of the prior goes to two Polya urns, in which
a variable's edges out, or in, attract more of the same.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import gammaln, logsumexp

from sokolstat.ou.problem import Problem

URN = 0.5  # each variable's initial stake, in edges
REVERSIONS = 20  # a random walk seldom seems to have returned to its mean more often
_LOG_ODDS = np.log([0.5, 0.25, 0.25])  # of no hubs, hub targets and hub sources


class Charge(NamedTuple):
    price: Array  # (p, m): BIC's charge for each edge
    crowding: Array  # entry k: the further charge for edge k + 1, for the many networks of its size
    stakes: Array  # (2, p): in proportion to each variable's possible edges in, and out

    def __call__(self, edges: Array) -> Array:
        crowding = jnp.where(jnp.arange(len(self.crowding)) < edges.sum(), self.crowding, 0)
        hubs = logsumexp(self._evidence(degrees(edges)))
        return jnp.where(edges, self.price, 0).sum() + crowding.sum() - 2 * hubs

    def _evidence(self, degrees: Array) -> Array:
        """The log probability of the edges under each part of the prior, relative to no hubs."""
        total, count = URN * degrees.shape[1], degrees[0].sum()
        each = gammaln(self.stakes + degrees) - gammaln(self.stakes)
        each -= degrees * jnp.log(self.stakes / total)
        urns = each.sum(axis=1) - gammaln(total + count.astype(each.dtype)) + math.lgamma(total)
        return jnp.pad(urns, (1, 0)) + _LOG_ODDS.astype(urns.dtype)

    def margins(self, degrees: Array, index: Array, present: Array) -> tuple[Array, Array]:
        """The charges for adding or dropping each flat position, and for swapping any two.

        They hold the weights of the prior's parts fixed, so they never flatter a move.
        """
        ends = endpoints(index, self.price.shape)
        stakes, others = (
            jnp.take_along_axis(x, ends, 1, mode="clip") for x in (self.stakes, degrees)
        )
        weights = 2 * jax.nn.softmax(self._evidence(degrees))[1:]
        pull = weights[:, None] * jnp.log1p((others - present) / stakes)
        count, price = degrees[0].sum() - present, self.price.ravel()[index]
        dilution = weights.sum() * jnp.log1p(count.astype(price.dtype) / (URN * degrees.shape[1]))
        single = price + self.crowding[count] + dilution - pull.sum(axis=0)
        swap = price - price[:, None]
        for end, attraction in zip(ends, pull, strict=True):
            swap -= jnp.where(end == end[:, None], 0, attraction - attraction[:, None])
        return jnp.where(present, -single, single), swap


def degrees(edges: Array) -> Array:
    """Each variable's edges in, and out."""
    square = edges[:, : len(edges)]
    return jnp.stack([square.sum(axis=1), square.sum(axis=0)])


def endpoints(index: Array, shape: tuple[int, ...]) -> Array:
    """The target and the source of flat positions."""
    return jnp.stack(jnp.divmod(index, shape[1]))


def charge(problem: Problem) -> Charge:
    effective, possible = problem.rows * problem.nodes.share.sum(), problem.penalty.penalised
    # An edge is charged more where its evidence is overstated: by filled-in cells or volatility,
    # and between series that barely revert within the record, which correlate by chance.
    memory = jnp.minimum(problem.autoregression()[1], 1)
    wandering = memory**4 / (1 + (effective * (1 - memory) / REVERSIONS) ** 4)
    chance = jnp.outer(wandering, jnp.pad(wandering, (0, possible.shape[1] - len(possible))))
    excess = (1 + chance) / problem.available - 1
    price = jnp.log(effective) * (1 + excess) + math.log(len(excess)) * excess
    size = jnp.arange(excess.size + 1, dtype=excess.dtype)
    odds = jnp.maximum((possible.sum() - size) / (size + 1), 1)
    crowding = jnp.maximum(2 * jnp.log(odds) - jnp.log(effective) / 2, 0)
    room = degrees(possible).astype(price.dtype) + 1e-6
    return Charge(price, crowding, URN * room / room.mean())
