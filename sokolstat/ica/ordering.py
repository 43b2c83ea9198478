"""Two searches for a causal order of standardised variables, and the pruning of its edges."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
lazy import optax

from sokolstat.core.linalg import inverse
from sokolstat.ica.evidence import GAUSSIAN_CONTRAST, log_cosh


def _entropy(u: Array, n: Array) -> Array:
    """Hyvarinen's (1998) approximation for standardised rows, less the entropy of a Gaussian."""
    n, padding = n.astype(u.dtype), (u.shape[-1] - n).astype(u.dtype)
    even = ((log_cosh(u) - GAUSSIAN_CONTRAST).sum(axis=-1) + padding * GAUSSIAN_CONTRAST) / n
    return -79.047 * even**2 - 7.4129 * ((u * jnp.exp(-u * u / 2)).sum(axis=-1) / n) ** 2


def direct(rows: Array, n: Array) -> Array:
    """DirectLiNGAM: take the variable that looks most like a cause, regress it out, and repeat."""
    p = len(rows)

    def residuals(rows: Array, i: Array) -> Array:
        left = rows - (rows @ rows[i] / n)[:, None] * rows[i]
        return left * lax.rsqrt((left**2).sum(axis=1)[:, None] / n + jnp.finfo(rows.dtype).tiny)

    def take(step: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        rows, order = state
        rough, likeness = rows.astype(np.float32), rows @ rows.T / n
        scale = lax.rsqrt(jnp.maximum(1 - likeness**2, jnp.finfo(rows.dtype).eps))

        def as_cause(i: Array, entropies: Array) -> Array:
            # The difference cancels, so only what follows it is in single precision.
            left = (rows - likeness[i][:, None] * rows[i]) * scale[i][:, None]
            return entropies.at[i].set(_entropy(left.astype(np.float32), n))

        joint = lax.fori_loop(step, p, as_cause, jnp.zeros((p, p), np.float32))
        joint += _entropy(rough, n)[:, None]
        waiting = jnp.arange(p) >= step
        doubt = jnp.where(waiting, jnp.maximum(joint - joint.T, 0) ** 2, 0).sum(axis=1)
        best = jnp.argmin(jnp.where(waiting, doubt, jnp.inf))
        swap = jnp.arange(p).at[step].set(best).at[best].set(step)
        return residuals(rows[swap], step), order[swap]

    return lax.fori_loop(0, p - 1, take, (rows, jnp.arange(p)))[1]


def by_ica(unmixing: Array) -> Array:
    """ICA-LiNGAM: match sources to variables, then take the variable least driven by the rest."""
    p, size = len(unmixing), jnp.abs(unmixing) / jnp.linalg.norm(unmixing, axis=0)
    size = jnp.nan_to_num(size)  # scaled so, all entries have like errors
    sources, variables = optax.assignment.hungarian_algorithm(-jnp.log(size + 1e-6))
    matched = jnp.zeros_like(size).at[variables].set(size[sources])
    squares = jnp.where(np.eye(p, dtype=bool), 0, matched**2)

    def take(waiting: Array, _: None) -> tuple[Array, Array]:
        best = jnp.argmin(jnp.where(waiting, jnp.nan_to_num(squares @ waiting), jnp.inf))
        return waiting.at[best].set(False), best

    return lax.scan(take, jnp.ones(p, bool), length=p)[1]


def pruned(matrix: Array, order: Array, n: Array) -> Array:
    """Each variable's parents among those before it, by backward elimination.

    An edge stays while its squared t exceeds an extended BIC's charge.
    """
    p, rank = len(order), jnp.argsort(order)
    charge = jnp.log(n * max(p * (p - 1) / 2, 1) ** 2)

    def parents(i: Array) -> Array:
        def weakest(precision: Array, kept: Array) -> tuple[Array, Array]:
            share = precision[i] ** 2 / (jnp.where(kept, jnp.diag(precision), 1) * precision[i, i])
            squares = jnp.where(kept, (n - 1 - kept.sum()) * share / (1 - share), jnp.inf)
            return squares.argmin(), squares.min()

        def drop(state: tuple[Array, Array]) -> tuple[Array, Array]:
            (precision, kept), j = state, weakest(*state)[0]
            column = precision[j]
            return precision - jnp.outer(column, column / column[j]), kept.at[j].set(False)

        start = inverse(matrix, rank <= rank[i]), rank < rank[i]
        return lax.while_loop(lambda state: weakest(*state)[1] < charge, drop, start)[1]

    return lax.map(parents, jnp.arange(p))


def regressions(matrix: Array, parents: Array, n: Array) -> tuple[Array, Array]:
    """The least-squares effects of each variable's parents, and their standard errors."""

    def row(item: tuple[Array, Array]) -> tuple[Array, Array]:
        covariances, kept = item
        precision = inverse(matrix, kept)
        effects = precision @ covariances
        variance = jnp.diag(precision) * (1 - effects @ covariances) / (n - 1 - kept.sum())
        return effects, kept * jnp.sqrt(jnp.where(kept, variance, 1))

    return lax.map(jax.checkpoint(row), (matrix, parents))
