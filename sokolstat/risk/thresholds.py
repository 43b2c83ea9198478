"""Thresholding of normal means and of singular values."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.stats import norm
from jax.typing import DTypeLike

from sokolstat.core.devices import on_cpu
from sokolstat.core.linalg import thin_svd
from sokolstat.core.loops import is_traced, mapped
from sokolstat.core.options import require_choice
from sokolstat.core.precision import working_dtype
from sokolstat.risk.boundary import BANDWIDTH, Curves, assemble, boundary_term, read_levels
from sokolstat.risk.calling import read_signal, run
from sokolstat.risk.estimator import ROOM
from sokolstat.risk.noise import one_scale
from sokolstat.risk.results import RiskPath
from sokolstat.solvers.implicit import stationary

GRID_SIZE = 101


def _read(y: Any, name: str, sigma: Any, levels: Any, dtype: DTypeLike | None) -> tuple:
    y = read_signal(y, name, dtype := working_dtype(dtype))
    return None, y, one_scale(sigma, dtype), read_levels(levels, dtype)


def _sizes(y: Any) -> Any:
    """The sorted absolute values. On a CPU, NumPy sorts twenty times faster."""
    xp = jnp if is_traced(y) or not on_cpu() else np
    return xp.sort(xp.abs(xp.asarray(y)).ravel())


def _grid(top: Any, sigma: Array) -> Array:
    return sigma * np.linspace(0, top, GRID_SIZE).astype(sigma.dtype)


def _beyond_noise(size: int) -> float:
    return np.sqrt(2 * np.log(size)) + 3


def _cut(sizes: Array, levels: Array | None) -> tuple[Array, Array]:
    """The sum of squares of the sorted `sizes` up to each level, and the number above it."""
    if levels is None:  # each size, after zero: its last tie's place needs no search
        bounds, places = jnp.append(jnp.zeros_like(sizes[:1]), sizes), jnp.arange(len(sizes) + 1)
        last = bounds < jnp.append(sizes, jnp.inf)
        dropped = lax.cummin(jnp.where(last, places, len(sizes)), reverse=True)
    else:
        dropped = jnp.searchsorted(sizes, levels, side="right")
    rss = jnp.cumulative_sum(sizes**2, include_initial=True)[dropped]
    return rss, (len(sizes) - dropped).astype(sizes.dtype)


def soft_threshold(
    y: Any, sigma: Any, levels: Any = None, *, dtype: DTypeLike | None = None, throw: bool = True
) -> RiskPath:
    """Move each entry towards zero by the level at which SURE is least.

    `levels` is one threshold or several. By default it is zero and every `|y|`, among which SURE
    has its exact minimum. At a given level, the derivative of `risk` holds df fixed; that of
    `ss.sure` does not.

    >>> path = ss.risk.soft_threshold([9.0, -0.5, 0.2, 0.1], 1.0)
    >>> print(path.level, path.fitted[0])
    0.5 8.5
    """
    task = _read(y, "y", sigma, levels, dtype)
    return run(_soft, (*task, _sizes(task[1])), throw)


def _soft(task: tuple) -> RiskPath:
    _, y, sigma, levels, sizes = task
    rss, kept = _cut(sizes, levels)
    levels = jnp.append(jnp.zeros_like(sigma), sizes) if levels is None else levels
    curves = Curves(levels, rss + kept * levels**2, kept, jnp.zeros_like(kept))
    return assemble("Soft thresholding", curves, y, sigma, lambda t: y - jnp.clip(y, -t, t))


def hard_threshold(
    y: Any, sigma: Any, levels: Any = None, *, dtype: DTypeLike | None = None, throw: bool = True
) -> RiskPath:
    """Zero the entries up to the level at which the corrected risk is least.

    The default `levels` are an even grid from zero to beyond the largest noise.
    """
    task = _read(y, "y", sigma, levels, dtype)
    return run(_hard, (*task, _sizes(task[1])), throw)


def _hard(task: tuple) -> RiskPath:
    _, y, sigma, levels, sizes = task
    levels = _grid(_beyond_noise(y.size), sigma) if levels is None else levels
    curves = Curves(levels, *_cut(sizes, levels), boundary_term(sizes, 1, levels, sigma))
    return assemble("Hard thresholding", curves, y, sigma, lambda t: jnp.where(abs(y) > t, y, 0))


def singular_value_threshold(
    y: Any, sigma: Any, levels: Any = None, *, dtype: DTypeLike | None = None, throw: bool = True
) -> RiskPath:
    """`hard_threshold` for the singular values of a matrix.

    It has no derivatives where singular values are equal.
    """
    task = _read(y, "y", sigma, levels, dtype)
    if task[1].ndim != 2:
        raise ValueError(f"y must be a matrix, got shape {task[1].shape}.")
    return run(_singular, task, throw)


def _singular(task: tuple) -> RiskPath:
    _, y, sigma, levels = task
    (left, values, right), (a, b) = thin_svd(y), y.shape
    levels = _grid(1.3 * (a**0.5 + b**0.5) + 2, sigma) if levels is None else levels
    rss, rank = _cut(values[::-1], levels)
    # Entry r sums d_j^2 / (d_i^2 - d_j^2) over the kept i < r and the dropped j >= r.
    gaps = jnp.triu(values[:, None] ** 2 - values**2, 1)
    ratios = jnp.where(gaps > 0, values**2 / jnp.where(gaps > 0, gaps, 1), 0)
    coupling = jnp.triu(jnp.cumulative_sum(ratios, axis=0, include_initial=True)).sum(axis=1)
    divergence = rank * (a + b - rank) + 2 * coupling[rank.astype(int)]
    curves = Curves(
        levels, rss, divergence, boundary_term(values, 1, levels, sigma, bandwidth=BANDWIDTH)
    )

    def fit(level: Array) -> Array:
        return left * jnp.where(values > level, values, 0) @ right

    return assemble("Singular value thresholding", curves, y, sigma, fit)


def threshold_risk(
    mean: Any,
    sigma: Any,
    levels: Any = None,
    *,
    kind: str = "soft",
    dtype: DTypeLike | None = None,
    throw: bool = True,
) -> RiskPath:
    """The exact risk, df and expected training error of "soft" or "hard" thresholding.

    The default `levels` are a grid on which the best has been moved to the exact minimum.

    >>> best = ss.risk.threshold_risk([10.0] * 20 + [0.0] * 480, 1.0)
    >>> print(f"{best.level:.6f} {best.risk.min():.4f}")
    1.478183 86.8922
    """
    require_choice(kind, "kind", ("soft", "hard"))
    return run(_Oracle(kind == "soft"), _read(mean, "mean", sigma, levels, dtype), throw, "mean")


@dataclass(frozen=True)
class _Oracle:
    soft: bool

    def _expected(self, level: Array, u: Array) -> tuple[Array, Array, Array]:
        """Training error, divergence and boundary term, at unit noise."""
        high, low = norm.pdf(level - u), norm.pdf(level + u)
        kept = norm.sf(level - abs(u)) + norm.sf(level + abs(u))
        dropped = norm.cdf(level - abs(u)) - norm.sf(level + abs(u))
        rss = (u**2 + 1) * dropped - (level + u) * high - (level - u) * low
        if self.soft:
            return (rss + level**2 * kept).sum(), kept.sum(), jnp.zeros_like(level)
        return rss.sum(), kept.sum(), level * (high + low).sum()

    def _risk(self, level: Array, u: Array) -> Array:
        rss, divergence, boundary = self._expected(level, u)
        return rss + 2 * (divergence + boundary)

    def _slope(self, level: Array, u: Array) -> Array:
        return jax.grad(self._risk)(level[0], u)[None]

    def _refined(self, grid: Array, u: Array) -> Array:
        fixed = lax.stop_gradient(u)
        best = jnp.argmin(mapped(partial(self._risk, u=fixed), grid, max(ROOM // u.size, 1)))
        inside = (best > 0) & (best < len(grid) - 1)

        def halve(_: Array, ends: Array) -> Array:
            middle = ends.mean(keepdims=True)
            return jnp.where(
                (self._slope(middle, fixed) > 0) == np.array([False, True]), middle, ends
            )

        ends = lax.fori_loop(0, 45, halve, grid[best] + grid[1] * np.array([-1, 1], grid.dtype))
        level = stationary(self._slope, ends[:1], inside[None], None, u)[0]
        return grid.at[best].set(jnp.where(inside, level, grid[best]))

    def __call__(self, task: tuple) -> RiskPath:
        _, mean, sigma, levels = task
        u = mean.reshape(-1) / sigma
        if levels is None:
            levels = sigma * self._refined(_grid(_beyond_noise(u.size), jnp.ones_like(sigma)), u)
        columns = mapped(
            partial(self._expected, u=u), levels.ravel() / sigma, max(ROOM // u.size, 1)
        )
        rss, divergence, boundary = (column.reshape(levels.shape) for column in columns)
        title = f"Exact risk of {'soft' if self.soft else 'hard'} thresholding"
        return assemble(
            title, Curves(levels, sigma**2 * rss, divergence, boundary), mean, sigma, None
        )
