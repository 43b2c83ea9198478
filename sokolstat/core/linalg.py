"""Linear algebra, mostly on symmetric positive definite operators."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.linalg import solve_triangular

from sokolstat.core.devices import shards

SMALL = 12  # up to this size, a call to LAPACK or BLAS costs more than the work

type Operator = Callable[[Array], Array]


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
    if not 256 < len(matrix) <= 2048:  # outside, it saves less than it costs to compile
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


def inverse_root(matrix: Array) -> Array:
    """The upper triangular W with `W @ W.T` the inverse; NaN unless it is positive definite."""
    p = len(matrix)
    if p > SMALL:
        return _inverse_and_root(matrix)[1].T
    rows, tableau = jnp.arange(p)[:, None], jnp.hstack([matrix, jnp.eye(p, dtype=matrix.dtype)])

    def eliminate(k: Array, tableau: Array) -> Array:
        return tableau - jnp.where(rows > k, tableau[:, k, None] * (tableau[k] / tableau[k, k]), 0)

    tableau = lax.fori_loop(0, p - 1, eliminate, tableau)
    return tableau[:, p:].T * lax.rsqrt(jnp.diag(tableau))


def product(a: Array, b: Array) -> Array:
    """`a @ b`. A small one is written out, to fuse with its neighbours and batch well."""
    if a.shape[1] > SMALL:
        return a @ b
    return (a * b).sum(axis=1) if b.ndim == 1 else (a[:, :, None] * b).sum(axis=1)


def sums_of(vectors: list[Array]) -> list[Array]:
    """The sum of each, in one pass that stores none of them."""
    zeros = [np.zeros((), vectors[0].dtype)] * len(vectors)
    # A CPU's threads can share the work only if there are several sums of each.
    parts = math.gcd(size, 80) if (size := len(vectors[0])) > 2**16 and shards(vectors) == 1 else 1
    vectors = vectors if parts == 1 else [x.reshape(parts, -1) for x in vectors]
    sums = lax.reduce(vectors, zeros, partial(jax.tree.map, lax.add), (int(parts > 1),))
    return sums if parts == 1 else list(jnp.stack(sums).sum(axis=1))


@jax.custom_jvp
def gram(*blocks: Array) -> Array:
    """The inner products of all their rows. A few take one pass, without even being stored."""
    if sum(block.size // block.shape[-1] for block in blocks) > 8:
        matrix = jnp.vstack(blocks)
        return matrix @ matrix.T
    rows = [row for block in blocks for row in jnp.atleast_2d(block)]
    first, second = np.tril_indices(len(rows))
    products = [rows[i] * rows[j] for i, j in zip(first, second, strict=True)]
    sums = sums_of(products)
    places = np.zeros((len(rows), len(rows)), int)
    places[first, second] = places[second, first] = range(len(products))
    return jnp.stack([sums[k] for k in places.ravel()]).reshape(places.shape)


@gram.defjvp
def _gram_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    half = jnp.vstack(tangents) @ jnp.vstack(primals).T
    return gram(*primals), half + half.T


def jacobian(function: Callable, x: Array, directions: Array | None = None) -> tuple[Any, Any]:
    """The value, and the derivatives along the columns of `directions` on a leading axis."""
    directions = jnp.eye(len(x), dtype=x.dtype) if directions is None else directions
    return jax.vmap(lambda d: jax.jvp(function, (x,), (d,)), 1, (None, 0))(directions)


def hessian_columns(gradient: Callable[[Array], Array], x: Array, directions: Array) -> Array:
    """The derivative of `gradient` times `directions`, with a few columns in memory at a time."""
    chunk = len(x) if len(x) <= SMALL else 4
    return lax.map(lambda d: jax.jvp(gradient, (x,), (d,))[1], directions.T, batch_size=chunk).T


def masked_inverse(matrix: Array, keep: Array) -> Array:
    """`inverse` for a block that need be neither symmetric nor definite."""
    block, eye = keep[:, None] & keep, jnp.eye(len(matrix), dtype=matrix.dtype)
    return jnp.where(block, jnp.linalg.inv(jnp.where(block, matrix, eye)), 0)


def thin_svd(matrix: Array) -> tuple[Array, Array, Array]:
    """`left * values @ right`. LAPACK factors a tall matrix up to four times faster."""
    wide = len(matrix) < matrix.shape[1]
    left, values, right = jnp.linalg.svd(matrix.T if wide else matrix, full_matrices=False)
    return (right.T, values, left.T) if wide else (left, values, right)


def positive_part(matrix: Array) -> Array:
    """The nearest positive semidefinite matrix to a symmetric one."""
    values, vectors = jnp.linalg.eigh(matrix)
    return matrix - (vectors * jnp.minimum(values, 0)) @ vectors.T


def root_of(variance: Array) -> Array:
    """A square root whose derivative at zero is zero."""
    return jnp.where(variance == 0, 0, jnp.sqrt(jnp.where(variance == 0, 1, variance)))


def correlation(covariance: Array) -> tuple[Array, Array]:
    """The correlation matrix and standard deviations. A constant is uncorrelated with the rest."""
    varies = jnp.diag(covariance) > 0
    scale = jnp.sqrt(jnp.where(varies, jnp.diag(covariance), 1))
    scaled = covariance / jnp.outer(scale, scale)
    return jnp.where(jnp.eye(len(scale), dtype=bool), 1, scaled), jnp.where(varies, scale, 0)
