"""Linear algebra on symmetric positive definite operators."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.linalg import solve_triangular

Operator = Callable[[Array], Array]


def conjugate_gradient(
    operator: Operator, target: Array, diagonal: Array, tolerance: float | None = None
) -> Array:
    """Solve `operator(x) = target`, differentiably; NaN if the iteration does not converge.

    `diagonal` approximates the operator's. The relative `tolerance` defaults to near rounding.
    """
    relative = tolerance or float(jnp.finfo(target.dtype).eps) ** 0.75
    diagonal = lax.stop_gradient(diagonal)
    limit = min(200 + 50 * target.size, 20_000)

    def solve(operator: Operator, target: Array) -> Array:
        initial = jnp.vdot(target, target / diagonal)
        goal = relative**2 * initial

        def step(state: tuple) -> tuple:
            x, residual, direction, size, count = state
            image = operator(direction)
            length = size / jnp.vdot(direction, image)
            residual = residual - length * image
            smaller = jnp.vdot(residual, residual / diagonal)
            following = residual / diagonal + smaller / size * direction
            return x + length * direction, residual, following, smaller, count + 1

        start = jnp.zeros_like(target), target, target / diagonal, initial, 0
        x, _, _, size, _ = lax.while_loop(lambda s: (s[3] > goal) & (s[4] < limit), step, start)
        return jnp.where(size <= goal, x, jnp.nan)

    return lax.custom_linear_solve(operator, target, solve, symmetric=True)


def inverse(matrix: Array, keep: Array | None = None) -> Array:
    """The inverse of the block of a positive definite matrix that `keep` marks; zero elsewhere."""
    if keep is None:
        return _inverse_and_root(matrix)[0]
    block, eye = keep[:, None] & keep, jnp.eye(len(matrix), dtype=matrix.dtype)
    return jnp.where(block, inverse(jnp.where(block, matrix, eye)), 0)


def _inverse_and_root(matrix: Array) -> tuple[Array, Array]:
    """The inverses of the matrix and of its Cholesky factor.

    Halving skips the products with zeros and the mirror images, which are most of the work.
    """
    if not 128 < len(matrix) <= 2048:  # outside, it saves less than it costs to compile
        eye = jnp.eye(len(matrix), dtype=matrix.dtype)
        root = solve_triangular(jnp.linalg.cholesky(matrix), eye, lower=True)
        return root.T @ root, root
    h = len(matrix) // 2
    first, first_root = _inverse_and_root(matrix[:h, :h])
    whitened = matrix[h:, :h] @ first_root.T
    last, last_root = _inverse_and_root(matrix[h:, h:] - whitened @ whitened.T)
    slopes = whitened @ first_root
    cross = -last @ slopes
    return (
        jnp.block([[first - slopes.T @ cross, cross.T], [cross, last]]),
        jnp.block([[first_root, jnp.zeros_like(cross.T)], [-last_root @ slopes, last_root]]),
    )


def correlation(covariance: Array) -> tuple[Array, Array]:
    """The correlation matrix and standard deviations. A constant is uncorrelated with the rest."""
    varies = jnp.diag(covariance) > 0
    scale = jnp.sqrt(jnp.where(varies, jnp.diag(covariance), 1))
    scaled = covariance / jnp.outer(scale, scale)
    return jnp.where(jnp.eye(len(scale), dtype=bool), 1, scaled), jnp.where(varies, scale, 0)
