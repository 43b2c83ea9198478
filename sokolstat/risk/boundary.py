"""Mikkelsen and Hansen's boundary term: the df of a fit's jumps, read off its own tuning path."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from sokolstat.core.loops import is_traced, mapped
from sokolstat.core.options import levels_of
from sokolstat.core.staging import Staged, stage
from sokolstat.core.status import Status, first_failure
from sokolstat.risk.calling import read_signal, run
from sokolstat.risk.estimator import ROOM, Estimator, read_estimator
from sokolstat.risk.noise import Noise, one_scale
from sokolstat.risk.probing import probes_for, traces
from sokolstat.risk.results import RiskPath

MOST_WORK = 1e11
BANDWIDTH = 0.3
REACH = 6 * BANDWIDTH  # noise scales from a level, beyond which a knot adds nothing


def boundary_term(
    knots: Any,
    weights: Any,
    levels: Any,
    sigma: Any,
    *,
    bandwidth: float | None = None,
    extrapolate: bool = True,
) -> Array:
    """What jumps add to df at each level: `level * sum(weights * kernel(level - knots))`.

    Args:
        knots: the levels at which the selection changes, for this y.
        weights: for each knot, `N' (fit below it - fit above it) / knot`, where N is the knot's
            gradient in y. That is 1 where a thresholded value enters.
        sigma: the knots' standard deviation, `|N|` times that of the noise; one number or one each.
        bandwidth: of the Gaussian kernel, in units of `sigma`. It is reflected at zero. By default
            0.3, narrowing to 0.12 at high levels, where the knots of pure noise thin out quickly.
        extrapolate: remove the kernel's leading bias, by extrapolating to zero bandwidth.

    >>> print(ss.risk.boundary_term([1.0, 9.0], 1.0, 1.0, 1.0, extrapolate=False).round(4))
    1.3298
    """
    arrays = (
        x if isinstance(x, Array) or is_traced(x) else np.asarray(x)
        for x in (knots, weights, levels, sigma)
    )
    return _boundary_term(*arrays, bandwidth, extrapolate)


@partial(jax.jit, static_argnums=(4, 5))
def _boundary_term(
    knots: Any, weights: Any, levels: Any, sigma: Any, bandwidth: float | None, extrapolate: bool
) -> Array:
    knots, weights, levels, sigma = map(jnp.asarray, (knots, weights, levels, sigma))
    sigma = jnp.where(sigma > 0, sigma, jnp.inf)

    def at(level: Array) -> Array:
        width = sigma * (bandwidth or 0.6 / jnp.clip(level / sigma, 0.6 / BANDWIDTH, 5))

        def kernel(distance: Array) -> Array:
            wide = jnp.exp(-((distance / width) ** 2) / 4)
            return (2 * wide**2 - wide / 2**0.5 if extrapolate else wide**2) / width

        density = jnp.sum(weights * (kernel(level - knots) + kernel(level + knots)))
        return level * density / (2 * np.pi) ** 0.5

    return mapped(at, levels.reshape(-1), max(ROOM // knots.size, 1)).reshape(levels.shape)


class Curves(NamedTuple):
    levels: Array
    rss: Array
    divergence: Array
    boundary: Array


def assemble(title: str, curves: Curves, y: Array, sigma: Array, fit: Callable | None) -> RiskPath:
    """The path's risk, and `fit(level)` where that is least."""
    levels, rss, divergence, boundary = curves
    uncorrected = rss + sigma**2 * (2 * divergence - y.size)
    risk = uncorrected + 2 * sigma**2 * boundary
    level = levels.reshape(-1)[jnp.argmin(risk)]
    status = first_failure(
        (Noise(sigma).suits(y) & (levels >= 0).all(), Status.BAD_INPUT),
        (jnp.isfinite(risk), Status.NOT_FINITE),
    )
    return RiskPath(
        levels=levels,
        risk=risk,
        df=divergence + boundary,
        divergence=divergence,
        uncorrected=uncorrected,
        rss=rss,
        level=level,
        fitted=None if fit is None else fit(level),
        sigma=sigma,
        status=status,
        title=title,
    )


def read_levels(levels: Any, dtype: Any) -> Any:
    """One level, several, or None."""
    return None if levels is None else levels_of(levels, "levels", dtype).reshape(np.shape(levels))


def knot_path(
    family: Callable,
    y: Any,
    sigma: Any,
    levels: Any,
    *,
    knots: Callable,
    bandwidth: float | None = None,
    key: Any = None,
    throw: bool = True,
) -> RiskPath:
    """The corrected risk of `family(level, y)`, which jumps where the level passes `knots(y)`.

    Autodiff of `knots` gives each boundary's normal, so no weights need deriving. `knots` lists
    every jump once; entries that are not positive are ignored. Boundaries that no change of level
    crosses, such as those between subsets of equal size, are missed: use `ss.sure` for those. A
    large `y` needs a `key` for its divergence. `bandwidth` is that of `boundary_term`.

    >>> import jax.numpy as jnp
    >>> hard = lambda level, y: jnp.where(abs(y) > level, y, 0)
    >>> path = ss.risk.knot_path(hard, [2.1, 0.3, 8.0], 1.0, [2.0], knots=abs)
    >>> print(path.divergence, path.df.round(2))
    [2.] [5.2]
    """
    if not callable(knots):
        raise ValueError(
            "knots must be a function of y, since its gradient is needed. With knots and weights "
            "in hand, use ss.risk.boundary_term."
        )
    y = read_signal(y, "y")
    sigma, levels = one_scale(sigma, y.dtype), read_levels(levels, y.dtype)
    estimator = read_estimator(family, y, sigma)
    if levels is None or not estimator.differentiable:
        raise ValueError("knot_path needs levels, and a family that JAX can differentiate.")
    find = stage(knots, _flat_knots, y)
    if (work := find.result.size * y.size) > MOST_WORK:
        raise ValueError(
            f"Each knot takes fits of all of y, and knots times entries is {work:.2g}, above "
            f"{MOST_WORK:.0e}. Use ss.sure, or ss.risk.boundary_term with known weights."
        )
    task = estimator, y, sigma, levels, find, key
    return run(_Knots(probes_for(y.size, None, key), bandwidth), task, throw)


def _flat_knots(knots: Callable, y: Array) -> Array:
    return jnp.ravel(knots(y)).astype(y.dtype)


@dataclass(frozen=True)
class _Knots:
    probes: int | None
    bandwidth: float | None

    def __call__(self, task: tuple[Estimator, Array, Array, Array, Staged, Any]) -> RiskPath:
        family, signal, sigma, levels, find, key = task
        y, (knots, pull) = signal.reshape(-1), jax.vjp(find, signal)
        real = (knots > 0) & (knots < jnp.inf)
        knots, nudge = jnp.where(real, knots, 1), float(jnp.finfo(y.dtype).eps) ** 0.6

        def jump(family: Estimator, k: Array) -> tuple[Array, Array]:
            normal = pull(jax.nn.one_hot(k, len(knots), dtype=y.dtype))[0].reshape(-1)
            below, above = (family.at(knots[k] * (1 + side * nudge))(y) for side in (-1, 1))
            return normal @ (below - above) / knots[k], normal @ normal

        def point(family: Estimator, level: Array) -> tuple[Array, Array]:
            fit = family.at(level)
            sums = traces(fit, y, Noise(sigma), self.probes, key)[0]
            return jnp.sum((y - fit(y)) ** 2), sums.value[0]

        weights, squares = family.each(jump, np.arange(len(knots)), cost=3)
        real &= squares > 0
        spread = sigma * jnp.sqrt(jnp.where(real, squares, 1))
        boundary = boundary_term(
            knots, jnp.where(real, weights, 0), levels, spread, bandwidth=self.bandwidth
        )
        rss, df = family.each(point, levels.reshape(-1), cost=self.probes or y.size)
        curves = Curves(levels, rss.reshape(levels.shape), df.reshape(levels.shape), boundary)

        def fit(level: Array) -> Array:
            return family.at(level)(y).reshape(signal.shape)

        return assemble("Risk along a tuning path", curves, y, sigma, fit)
