"""Very many small regressions at once, linear or logistic, on columns picked from one table."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
lazy from scipy.special import chdtrc, fdtrc, stdtr

NEWTON_STEPS = 12
ROOM = 2**20


class Fits(NamedTuple):
    coefs: Any
    errors: Any  # for a linear model, at unit noise
    statistic: Any  # the residual sum of squares, or Rao's statistic for the columns left out
    rank: Any  # of the columns in the model, or of those left out


def standardised(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The columns and their scales. A column of zeros is added, for position -1 to pick."""
    centred = x - x[0]
    centred -= centred.mean(axis=0)
    scales = np.where(centred.any(axis=0), centred.std(axis=0), 1)
    return np.c_[centred / scales, np.zeros(len(x))], np.append(scales, 1)


def _sweep(moments: Array) -> Fits:
    """Regress the last variable on the others, passing over any that earlier ones determine."""
    slots, floor = jnp.arange(len(moments)), 1e-10 * jnp.diag(moments)

    def step(j: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        table, taken = state
        new, here = table[j, j] > floor[j], slots == j
        edge = table[j] - here
        swept = table - jnp.outer(edge, edge) / table[j, j] - 2 * jnp.outer(here, here)
        return jnp.where(new, swept, table), taken | here & new

    table, taken = lax.fori_loop(0, len(moments) - 1, step, (moments, slots < 0))
    errors = jnp.where(taken, jnp.sqrt(-jnp.diag(table)), jnp.inf)[:-1]
    return Fits(jnp.where(taken, table[-1], 0)[:-1], errors, table[-1, -1], taken.sum())


_whole = jax.jit(_sweep)


def _logistic(x: Array, y: Array, ridge: float) -> tuple[Fits, Array]:
    """The fit with an intercept, and its probabilities."""
    x = jnp.c_[jnp.ones_like(y), x]
    damping = ridge * x.any(axis=0).at[0].set(False)

    def expand(coefs: Array) -> tuple[Fits, Array]:
        p = jax.nn.sigmoid(jnp.clip(x @ coefs, -25, 25))
        score = (y - p) @ x - damping * coefs
        information = x.T * (p * (1 - p)) @ x + jnp.diag(damping)
        return _sweep(jnp.block([[information, score[:, None]], [score, jnp.zeros(1)]])), p

    coefs = lax.fori_loop(
        0, NEWTON_STEPS, lambda _, b: b + expand(b)[0].coefs, jnp.zeros_like(x[0])
    )
    last, p = expand(coefs)
    return last._replace(coefs=coefs[1:], errors=last.errors[1:]), p


@partial(jax.jit, static_argnums=2)
def _ratios(columns: Array, y: Array, logistic: bool) -> tuple[Array, Array]:
    def one(x: Array) -> tuple[Array, Array]:
        if logistic:
            # A weak prior keeps a column that separates the classes from losing its significance.
            fit = _logistic(x.T, y, 0.25)[0]
            return jnp.abs(fit.coefs) / fit.errors, jnp.array(jnp.inf)
        both = jnp.vstack([x, y - y.mean()])
        fit = _sweep(both @ both.T)
        df = len(y) - 1.0 - fit.rank
        spread = jnp.sqrt(jnp.maximum(fit.statistic, 1e-14 * both[-1] @ both[-1]) / df)
        return jnp.abs(fit.coefs) / (fit.errors * spread), df

    return jax.vmap(one)(columns)


def _chunked(function: Callable, sets: np.ndarray, width: int) -> Any:
    """`function` on chunks of one size, so that any number of sets compiles once."""
    size = int(np.clip(2 ** int(np.log2(max(ROOM // width, 1))), 1, 4096))
    padded = np.vstack([sets, np.full((-len(sets) % size, sets.shape[1]), -1)])
    chunks = [function(chunk) for chunk in padded.reshape(-1, size, sets.shape[1])]
    return jax.tree.map(lambda *parts: np.concatenate(parts)[: len(sets)], *chunks)


def p_values(x: np.ndarray, y: np.ndarray, sets: np.ndarray, logistic: bool) -> np.ndarray:
    """The logarithm of each column's p-value within its set. `x` is standardised."""
    rows = np.ascontiguousarray(x.T)
    ratios, df = _chunked(
        lambda chunk: _ratios(rows[chunk], y, logistic), sets, 4 * len(y) * sets.shape[1]
    )
    # The ratio itself breaks ties among p-values that underflow.
    return np.log(np.maximum(2 * stdtr(df[:, None], -ratios), 1e-300)) - 1e-12 * ratios


@jax.jit
def _linear_models(moments: Array, sets: Array) -> Fits:
    index = jnp.c_[sets % (len(moments) - 1), jnp.full(len(sets), len(moments) - 1)]
    return jax.vmap(lambda k: _sweep(moments[k[:, None], k]))(index)


@jax.jit
def _logistic_models(x: Array, y: Array, sets: Array) -> Fits:
    whole = jnp.c_[jnp.ones_like(y), x]

    def one(index: Array) -> Fits:
        fit, p = _logistic(x[:, index], y, 1e-6)
        score, information = (y - p) @ whole, whole.T * (p * (1 - p)) @ whole
        full = _sweep(jnp.block([[information, score[:, None]], [score, jnp.zeros(1)]]))
        return fit._replace(statistic=-full.statistic, rank=full.rank - fit.rank)

    return jax.vmap(one)(sets)


def compare(
    x: np.ndarray, y: np.ndarray, sets: np.ndarray, logistic: bool
) -> tuple[np.ndarray, Fits]:
    """The p-value of each set of columns against all of them, and its fit."""
    if logistic:
        fits = _chunked(partial(_logistic_models, x, y), sets, x.size)
        tail = chdtrc(np.maximum(fits.rank, 1), np.maximum(fits.statistic, 0))
        return np.where(fits.rank > 0, tail, 1), fits
    both = np.c_[x, y - y.mean()]
    moments = both.T @ both
    fits = _chunked(partial(_linear_models, moments), sets, (sets.shape[1] + 1) ** 2)
    rss, rank = jax.device_get(_whole(moments)[2:])
    df, extra = len(y) - 1 - rank, rank - fits.rank
    variance = max(rss, 1e-12 * moments[-1, -1]) / df
    ratios = np.maximum(fits.statistic - rss, 0) / np.maximum(extra, 1) / variance
    tail = np.where(extra > 0, fdtrc(np.maximum(extra, 1), df, ratios), 1)
    return tail, fits._replace(errors=fits.errors * variance**0.5)
