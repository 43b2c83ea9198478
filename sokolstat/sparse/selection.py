"""Any linear method along its path: the noise, the risk, and the choice of a point."""

import abc
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from sokolstat.core.loops import is_traced
from sokolstat.core.status import Status, first_failure
from sokolstat.sparse import folds, noise
from sokolstat.sparse.design import Design, as_design, as_rows
from sokolstat.sparse.linear_results import LinearFit, LinearPath
from sokolstat.sparse.table import Data, Names

GRID_SIZE = 100


class Points(NamedTuple):
    coefs: Array
    status: Array
    divergence: Array | None = None  # without the intercept
    boundary: Array | None = None


class Inputs(NamedTuple):
    data: Data
    levels: Array | None
    sigma: Array | None
    folds: Array | None  # each row's
    settings: Any  # the method's own arrays


class Method(abc.ABC):
    """A hashable way to fit. `prepare` does the work that its other steps share."""

    axis: ClassVar[str] = "penalty"
    wants_rows: ClassVar[bool] = False

    @property
    @abc.abstractmethod
    def title(self) -> str: ...

    @abc.abstractmethod
    def prepare(self, design: Design, settings: Any, rows: int) -> Any: ...

    @abc.abstractmethod
    def grid(self, problem: Any, sigma: Array | None) -> Array:
        """The default levels, which reach lower where the noise is small."""

    @abc.abstractmethod
    def points(self, problem: Any, levels: Array, sigma: Array | None) -> Points:
        """The fits, with their df if `sigma` is given."""

    def leverages(self, problem: Any, rows: Design, levels: Array, coefs: Array) -> Array:
        raise ValueError(
            f'{self.title} has no shortcut for leaving a row out. Use select="cv", with as many '
            "folds= as there are rows if need be."
        )


def falling(top: Array, bottom: Array) -> Array:
    return top * (bottom / top) ** np.linspace(0, 1, GRID_SIZE).astype(top.dtype)


@dataclass(frozen=True)
class Plan:
    method: Method
    names: Names
    intercept: bool
    select: str
    folds: int
    risk: bool
    single: bool  # return the best point as a fit

    def _prepare(self, data: Data, settings: Any) -> tuple[Design, Any]:
        design = (as_rows if self.method.wants_rows else as_design)(data, self.intercept)
        return design, self.method.prepare(design, settings, len(data.y))

    def __call__(self, inputs: Inputs) -> Any:
        data, levels, sigma = inputs[:3]
        design, problem = self._prepare(data, inputs.settings)
        if self.risk and sigma is None:
            compact = as_design(data, self.intercept) if self.method.wants_rows else design
            sigma = noise.estimate(data, compact, self.intercept)
        levels = self.method.grid(problem, sigma) if levels is None else levels
        points = self.method.points(problem, levels, sigma if self.risk else None)
        held_out = None
        if self.select == "cv":
            held_out, status = self._cross_validate(
                *lax.stop_gradient((inputs, levels, design.size))
            )
            points = points._replace(status=first_failure(points.status, status))
        elif self.select == "loo":
            fixed = lax.stop_gradient(
                (problem, as_rows(data, self.intercept), levels, points.coefs)
            )
            held_out = _leave_one_out(self, data.weights, *fixed)
        path = _path(self, design, levels, points, sigma if self.risk else None, held_out)
        if not self.single:
            return path
        fit = _best(path, inputs.levels is None)
        if isinstance(data.x, np.ndarray) and not is_traced(fit):
            with np.errstate(all="ignore"):  # NumPy multiplies the table where it lies
                return replace(fit, fitted=jnp.add(data.x @ np.asarray(fit.coef), fit.intercept))
        return replace(fit, fitted=data.x @ fit.coef + fit.intercept)

    def _cross_validate(self, inputs: Inputs, levels: Array, count: Array) -> tuple[Array, Array]:
        """The mean squared error of prediction. Every step of the fit is repeated in each fold."""

        def fit(data: Data) -> tuple[Design, Array, Array]:
            design, problem = self._prepare(data, inputs.settings)
            points = self.method.points(problem, levels, None)
            return design, points.coefs, points.status

        errors, statuses = folds.held_out(
            fit, inputs.data, inputs.folds, self.folds, (inputs, levels)
        )
        return errors / count, statuses.max()


@partial(jax.jit, static_argnums=0)
def _leave_one_out(
    plan: Plan, weights: Array | None, problem: Any, rows: Design, levels: Array, coefs: Array
) -> Array:
    x, y = rows.loss[:2]
    own = plan.intercept * (1 / len(y) if weights is None else weights / weights.sum())
    left = 1 - own - plan.method.leverages(problem, rows, levels, coefs)
    determined = left > jnp.finfo(y.dtype).eps ** 0.7
    return jnp.where(determined, ((y - coefs @ x.T) / left) ** 2, jnp.inf).mean(axis=1)


def _path(
    plan: Plan, design: Design, levels: Array, points: Points, sigma: Any, held_out: Any
) -> LinearPath:
    # The coefficients stay outside, since compiled code would copy them.
    numbers = _numbers(plan.intercept, plan.select, design, levels, points, sigma, held_out)
    labels = plan.names, plan.method.title, plan.method.axis, plan.select
    fields: Any = numbers[0], points.coefs, *numbers[1:], *labels
    return LinearPath(*fields)


@partial(jax.jit, static_argnums=(0, 1))
def _numbers(
    intercept: bool,
    select: str,
    design: Design,
    levels: Array,
    points: Points,
    sigma: Array | None,
    criterion: Array | None,
) -> tuple:
    rss = df = divergence = risk = None
    valid, enough = design.valid & ((levels >= 0) & (levels < jnp.inf)).all(), jnp.array(True)
    if sigma is not None and points.divergence is not None:
        rss, divergence = (
            design.size * design.loss.mean_square(points.coefs),
            points.divergence + intercept,
        )
        df = divergence if points.boundary is None else divergence + points.boundary
        risk = rss + sigma**2 * (2 * df - design.size)
        if criterion is None:
            criterion = risk if select == "sure" else rss + sigma**2 * jnp.log(design.size) * df
        valid, enough = valid & ~(sigma < 0), jnp.isfinite(sigma)
    best = None if criterion is None else jnp.argmin(criterion)
    status = first_failure(
        (valid, Status.BAD_INPUT),
        points.status,
        (enough & (criterion is None or criterion.min() < jnp.inf), Status.TOO_FEW_ROWS),
    )
    intercepts = (
        design.y_mean - points.coefs @ design.x_mean if intercept else jnp.zeros_like(levels)
    )
    return (
        levels,
        intercepts,
        rss,
        df,
        divergence,
        risk,
        sigma,
        criterion,
        best,
        design.spread,
        status,
    )


def _best(path: LinearPath, chosen: bool) -> LinearFit:
    columns = path.coefs, path.intercepts, path.penalties, path.rss, path.df, path.risk
    coef, intercept, *numbers = _pick(columns, path.best if chosen else 0)
    rest: Any = path.sigma, None, path if chosen else None, path.status, path.columns, path.title
    return LinearFit(coef, intercept, intercept, *numbers, *rest)


@jax.jit
def _pick(columns: tuple, position: Array) -> tuple:
    return jax.tree.map(lambda column: column[position], columns)
