"""A model that finds its own start."""

import abc
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from sokolstat.core.parameters import flatten
from sokolstat.estimation.data import as_floats
from sokolstat.solvers import projection
from sokolstat.solvers.damped import Box
from sokolstat.solvers.objectives import Squares

Params = dict[str, Array]
REFINED = 3  # of the best points on a grid


class Curve(abc.ABC):
    """`curve(params, x)`, row by row. Pass it to `nls` without a start."""

    @abc.abstractmethod
    def __call__(self, params: Params, x: Any) -> Array: ...

    @abc.abstractmethod
    def blank(self) -> dict[str, Any]:
        """Zeros in the structure of the parameters."""

    @abc.abstractmethod
    def guess(self, x: Any, y: Array, weights: Array) -> Params: ...


def predictor(x: Any) -> Array:
    """The one column of x."""
    columns = jax.tree.leaves(x) if isinstance(x, dict) else [jnp.asarray(x)]
    if len(columns) != 1 or jnp.shape(columns[0])[1:] not in ((), (1,)):
        raise ValueError("This curve takes one column as x.")
    column = jnp.asarray(columns[0])
    return column[:, 0] if column.ndim == 2 else column


@dataclass(frozen=True)
class Extent:
    """Where the finite predictors of the rows with weight lie."""

    low: Array
    high: Array
    gap: Array  # from the lowest to the next

    @classmethod
    def of(cls, x: Array, weights: Array) -> Extent:
        x = jnp.where((weights > 0) & jnp.isfinite(x), x, jnp.nan)
        low = jnp.nanmin(x)
        return cls(low, jnp.nanmax(x), jnp.nanmin(jnp.where(x > low, x - low, jnp.nan)))

    @property
    def span(self) -> Array:
        return self.high - self.low

    def across(self, first: float, last: float, count: int) -> Array:
        return self.low + self.span * np.linspace(first, last, count, dtype=self.low.dtype)

    def scales(self, count: int) -> Array:
        """From about the finest that the rows resolve to well beyond their span."""
        finest = jnp.clip(self.gap / 2, 1e-5 * self.span, self.span / 30)
        return jnp.geomspace(finest, 10 * self.span, count, dtype=finest.dtype)


class Separable:
    """A curve on its data, with the parameters in which it is linear solved for."""

    def __init__(
        self, mean: Callable, blank: dict, linear: tuple, y: Array, weights: Array
    ) -> None:
        self.layout = flatten(blank, "start", y.dtype)[1]
        self.linear = tuple(self.layout.positions(linear, "linear"))
        roots = jnp.sqrt(weights)

        def residuals(theta: Array) -> Array:
            return jnp.where(weights > 0, roots * (y - mean(self.layout.unflatten(theta))), 0)

        count = (weights > 0).sum(dtype=y.dtype)
        self.objective = Squares(residuals, weights @ y**2, lambda squares: squares / count)

    def flat(self, params: Params) -> Array:
        return jnp.concatenate([leaf.ravel() for leaf in jax.tree.leaves(params)])

    def value(self, theta: Array) -> Array:
        return (projection.project(self.objective.residuals, theta, self.linear)[1] ** 2).sum()

    def refine(self, theta: Array, box: Box | None = None) -> tuple[Array, Array]:
        return projection.refine(self.objective, theta, self.linear, box)


@dataclass(frozen=True, repr=False)
class GridCurve(Curve):
    """A curve that starts from the best few points on a grid of its nonlinear parameters."""

    formula: Callable[..., Array]  # of x and the parameters by name
    linear: tuple[str, ...]
    nonlinear: tuple[str, ...]
    grid: Callable[[Extent], tuple[Array, ...]]  # arrays that broadcast together
    arrange: Callable[[Params], Params] | None = None  # picks among equivalent parameters

    def __repr__(self) -> str:
        return f"{self.formula.__name__.strip('_')}: {self.formula.__doc__}"

    def __call__(self, params: Params, x: Any) -> Array:
        return self.formula(predictor(x), **params)

    def blank(self) -> dict[str, Any]:
        return dict.fromkeys(self.linear + self.nonlinear, 0.0)

    def guess(self, x: Any, y: Array, weights: Array) -> Params:
        x = as_floats(predictor(x), y.dtype)
        return self.search(lambda params: self(params, x), Extent.of(x, weights), y, weights)

    def search(self, mean: Callable, extent: Extent, y: Array, weights: Array) -> Params:
        problem = Separable(mean, self.blank(), self.linear, y, weights)
        axes = [axis.ravel() for axis in jnp.broadcast_arrays(*self.grid(extent))]
        grid = dict.fromkeys(self.linear, jnp.zeros_like(axes[0]))
        points = jax.vmap(problem.flat)(grid | dict(zip(self.nonlinear, axes, strict=True)))
        values = jnp.nan_to_num(lax.map(problem.value, points), nan=jnp.inf)
        best = projection.least(*lax.map(problem.refine, points[lax.top_k(-values, REFINED)[1]]))
        params = problem.layout.unflatten(best)
        return params if self.arrange is None else self.arrange(params)
