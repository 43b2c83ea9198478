"""The E-step for missing cells: their mean and covariance given all that was seen.

The precision of the missing cells is block tridiagonal in time, with blocks as large as the most
missing in one row. The cost is linear in the rows.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax

from sokolstat.core.linalg import inverse
from sokolstat.core.loops import total
from sokolstat.ou.loss import transition
from sokolstat.ou.transitions import Gaps, Transitions


def _precision(data: Transitions, theta: Array, weight: Array) -> tuple[Array, Array, Array]:
    """The loss's Hessian in the missing cells, as diagonal and lower blocks, and its gradient."""
    assert data.gaps is not None
    p, columns = len(theta), data.gaps.columns
    after, before = data.regression()

    def blocks(matrix: Array, rows: Array, columns: Array) -> Array:
        return jnp.pad(matrix, (0, 1))[rows[:, :, None], columns[:, None, :]]

    def align(into: Array, out_of: Array) -> Array:
        """Add what each row gets from the transition into it and from the one out of it."""
        zero = jnp.zeros_like(into[:1])
        return jnp.concatenate([zero, into]) + jnp.concatenate([out_of, zero])

    def term(item: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        step, share, weight = item
        mean = transition(theta, step)
        slope, carry = share[:, None] * (after - before @ mean.T) @ weight, mean[:, :p]
        share = share[:, None, None]
        diagonal = align(
            share * blocks(weight, columns[1:], columns[1:]),
            share * blocks(carry.T @ weight @ carry, columns[:-1], columns[:-1]),
        )
        lower = -share * blocks(weight @ carry, columns[1:], columns[:-1])
        return diagonal, lower, align(slope, -slope @ carry)

    diagonal, lower, gradient = total(term, (data.nodes.steps, data.nodes.basis.T, weight))

    # No transition leads into a series' first row; its cells get their marginal variance of one.
    first = jnp.concatenate([jnp.ones(1, bool), data.counted == 0])[:, None]
    prior = (first | (columns == p)).astype(theta.dtype)
    gradient = jnp.pad(gradient + jnp.where(first, data.values, 0), ((0, 0), (0, 1)))
    return diagonal + jax.vmap(jnp.diag)(prior), lower, jnp.take_along_axis(gradient, columns, 1)


def _solve(diagonal: Array, lower: Array, target: Array) -> tuple[Array, Array, Array]:
    """Solve a block tridiagonal system, and return the same blocks of its inverse too."""
    zero = jnp.zeros_like(lower[:1])

    def eliminate(last: tuple, row: tuple) -> tuple:
        (covariance, solved), (block, link, target) = last, row
        covariance = inverse(block - link @ covariance @ link.T)
        state = covariance, covariance @ (target - link @ solved)
        return state, state

    def substitute(following: tuple, row: tuple) -> tuple:
        (later, mean), (covariance, solved, link) = following, row
        gain = -covariance @ link.T
        state = covariance + gain @ later @ gain.T, solved + gain @ mean
        return state, (*state, later @ gain.T)

    start = zero[0], jnp.zeros_like(target[0])
    forward = lax.scan(eliminate, start, (diagonal, jnp.concatenate([zero, lower]), target))[1]
    rows = *forward, jnp.concatenate([lower, zero])
    within, solution, across = lax.scan(substitute, start, rows, reverse=True)[1]
    return solution, within, across[:-1]


def complete(data: Transitions, theta: Array, weight: Array) -> Transitions:
    """Fill the missing cells under the drift `theta` and the noise precision `weight`."""
    assert data.gaps is not None
    columns = data.gaps.columns
    move, within, across = _solve(*_precision(data, theta, weight))
    values = data.values.at[jnp.arange(len(columns))[:, None], columns].add(-move, mode="drop")
    real = columns < len(theta)
    return data._replace(values=values, gaps=Gaps(columns, within * real[:, :, None], across))
