"""How far a model is from a given truth, and which of its members is nearest."""

from collections.abc import Callable
from functools import partial
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from sokolstat.core import quadrature
from sokolstat.core.loops import is_traced
from sokolstat.core.precision import working_dtype
from sokolstat.core.report import Fit, Summary, Table, labels
from sokolstat.core.staging import Staged, call, stage
from sokolstat.estimation.likelihood import mle


@partial(jax.jit, static_argnums=1)
def _discretised(logpdf: Staged, ends: Any, points: Array | None) -> tuple[Array, ...]:
    """Points, their probabilities, the log density at each, and the total mass."""
    dtype = logpdf.result.dtype
    place = jnp.zeros((), dtype), jnp.ones((), dtype)
    nodes = (
        quadrature.rule(logpdf, ends, place, quadrature.NODES) if points is None else (points, 0)
    )
    points, lengths = quadrature.massive(logpdf, *nodes)
    logs = jax.vmap(logpdf)(points)
    weights = jnp.exp(logs + lengths)
    total = weights.sum()
    return points, jnp.where(jnp.abs(total - 1) < 1e-3, weights / total, jnp.nan), logs, total


def _truth(logpdf: Callable, support: Any, dtype: np.dtype) -> tuple[Array, ...]:
    ends, points = quadrature.read_support(support, dtype, quadrature.MOST_COUNTS)
    *found, total = _discretised(_staged(logpdf, dtype), ends, points)
    if not is_traced(total) and not abs(total - 1) < 1e-3:
        raise ValueError(
            f"The true density has mass {total:.6g} on the support {support!r}, not one. Is it a "
            "normalised log density, and is that its support?"
        )
    return tuple(found)


def _staged(logpdf: Callable, dtype: np.dtype) -> Staged:
    staged = stage(logpdf, call, jax.ShapeDtypeStruct((), dtype))
    if getattr(staged.result, "shape", None) != ():
        raise ValueError("A log density must return one number for one point.")
    return staged


@jax.jit
def _divergence(points: Array, weights: Array, logs: Array, other: Staged) -> Array:
    return jnp.where(weights == 0, 0, weights * (logs - jax.vmap(other)(points))).sum()


def kl_divergence(
    truth: Callable, other: Callable, *, support: Any = "real", dtype: DTypeLike | None = None
) -> Array:
    """The mean of `truth(y) - other(y)` under the truth, for two log densities of one variable.

    `support` is the truth's: "real", "positive", a tuple `(low, high)`, "count" (below 10,000), or
    a list of the points of a discrete law. It is differentiable in what the densities close over.

    >>> from jax.scipy.stats import norm
    >>> print(f"{ss.kl_divergence(norm.logpdf, lambda y: norm.logpdf(y, 3.0)):.6f}")
    4.500000
    """
    dtype = working_dtype(dtype)
    return _divergence(*_truth(truth, support, dtype), _staged(other, dtype))


class Nearest(Fit):
    """The member of a model that maximum likelihood would approach, and its divergence."""

    params: Any
    divergence: Array
    status: Array
    names: tuple = eqx.field(static=True)

    def __repr__(self) -> str:
        return f"Nearest({self._obstacle() or f'divergence {self.divergence:.4g}'})"

    def summary(self) -> Summary:
        self._require_one()
        values = np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(self.params)])
        facts = [f"Kullback-Leibler divergence {self.divergence:.6g}."]
        return Summary("Nearest model", facts, Table(parameter=labels(self.names), value=values))


def nearest_model(
    logpdf: Callable,
    truth: Callable,
    start: Any,
    *,
    support: Any = "real",
    bounds: tuple[Any, Any] | None = None,
    dtype: DTypeLike | None = None,
    throw: bool = True,
) -> Nearest:
    """The parameters of `logpdf(params, y)` with the least `kl_divergence` from `truth(y)`.

    >>> from jax.scipy.stats import expon, gamma
    >>> model = lambda mean, y: expon.logpdf(y, scale=mean)
    >>> near = ss.nearest_model(model, lambda y: gamma.logpdf(y, 3.0), 1.0, support="positive")
    >>> print(f"{near.params:.6f}")
    3.000000
    """
    points, weights, logs = _truth(truth, support, working_dtype(dtype))
    fit = mle(logpdf, points, start, weights=weights, bounds=bounds, dtype=dtype, throw=throw)
    return Nearest(fit.params, weights @ logs - fit.loglik, fit.status, fit.names)
