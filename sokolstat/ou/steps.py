"""A few step lengths that stand in for all of a series' steps.

They are the Gauss nodes of the steps' own distribution. Spreading each row over them by Lagrange
interpolation is exact when there are no more distinct steps than nodes. Otherwise the error falls
geometrically with their number, and an outlying gap gets a node to itself.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

# Added to a step, in units of the short step, before taking its logarithm or reciprocal.
OFFSET = 0.25


class Interpolation(NamedTuple):
    steps: Array  # (nodes,)
    basis: Array  # (rows, nodes); each counted row sums to one
    roughness: Array  # (nodes,): takes values at the nodes to their last expansion coefficient


def interpolation(steps: Array, counted: Array, nodes: int) -> Interpolation:
    """The nodes for the `steps` at which `counted` is one, by the Lanczos process."""
    rows = counted.sum()
    if nodes == 1:
        step = jnp.vdot(counted, steps) / rows
        return Interpolation(step[None], counted[:, None], jnp.zeros(1, steps.dtype))
    position = jnp.log(steps + OFFSET)
    exhausted = jnp.finfo(steps.dtype).eps ** 0.5

    def extend(degree: Array, polynomials: Array) -> Array:
        following = position * polynomials[degree]
        for _ in range(2):  # once leaves rounding errors that grow with the degree
            following -= (polynomials @ following) @ polynomials
        norm = jnp.linalg.norm(following)
        return polynomials.at[degree + 1].set(jnp.where(norm > exhausted, following / norm, 0))

    start = jnp.zeros((nodes + 1, len(steps)), steps.dtype).at[0].set(counted * lax.rsqrt(rows))
    extended = lax.fori_loop(0, nodes, extend, start)
    polynomials = extended[:-1]
    roots, vectors = jnp.linalg.eigh((polynomials * position) @ polynomials.T)
    return Interpolation(
        steps=jnp.exp(roots) - OFFSET,
        basis=jnp.sqrt(rows) * polynomials.T @ (vectors * vectors[0]),
        roughness=jnp.where(extended[-1].any(), vectors[0] * vectors[-1], 0),
    )
