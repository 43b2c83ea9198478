"""Any linear method along its path: the noise, the risk, and the choice of a point."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from sokolstat.core.loops import compiled_method, is_staging, is_traced
from sokolstat.core.status import Status, first_failure
from sokolstat.core.table import Data
from sokolstat.sparse import folds, noise
from sokolstat.sparse.design import Design, as_design, as_rows, mean_squares, with_rows
from sokolstat.sparse.linear_results import LinearFit, LinearPath
from sokolstat.sparse.method import TAIL, Method, Points


class Inputs(NamedTuple):
    data: Data
    levels: Array | None
    sigma: Array | None
    folds: Array | None  # each row's
    settings: Any  # the method's own arrays


@dataclass(frozen=True)
class Plan:
    method: Method
    intercept: bool
    select: str
    folds: int
    risk: bool
    tall: bool  # least squares on all columns leaves enough rows
    single: bool  # return the best point as a fit

    def _prepare(self, data: Data, settings: Any) -> tuple[Design, Any]:
        if self.method.wants_rows:
            design = as_rows(data.padded() if self.method.pads else data, self.intercept)
        else:
            design = as_design(data, self.intercept)
        return design, self.method.prepare(design, settings, self.tall)

    def _points(self, problem: Any, levels: Array, sigma: Any, asked: bool) -> tuple[Array, Points]:
        points = self.method.points(problem, levels, sigma)
        return (levels, points) if asked or points.reached is None else _trimmed(levels, points)

    def __call__(self, inputs: Inputs) -> Any:
        (data, levels, sigma), asked = inputs[:3], inputs.levels is not None
        if not is_traced(inputs) and is_staging():  # nothing can be read back to steer the steps
            return self._whole(inputs)
        design, problem = self._prepare(data, inputs.settings)
        if self.risk and sigma is None:
            sigma = noise.estimate(data, design, self.intercept, self.tall)
        levels = self.method.grid(problem, sigma) if levels is None else levels
        levels, points = self._points(problem, levels, sigma := sigma if self.risk else None, asked)
        squares = mean_squares(data, design, points.coefs, self.intercept) if self.risk else None
        held_out = None
        if self.select == "cv":
            held_out, status = self._cross_validate(
                *lax.stop_gradient((inputs, levels, design.size))
            )
            points = points._replace(status=first_failure(points.status, status))
        elif self.select == "loo":
            fixed = problem, with_rows(data, design, self.intercept), levels, points.coefs
            held_out = self._leave_one_out(*lax.stop_gradient((data.padded().weights, *fixed)))
        # The coefficients stay outside, since compiled code would copy them.
        path = LinearPath(
            coefs=points.coefs,
            **self._numbers(design, levels, points, sigma, squares, held_out),
            columns=None,
            title=self.method.title,
            axis=self.method.axis,
            select=self.select,
        )
        return _best(path, data.x, not asked) if self.single else path

    @compiled_method
    def _whole(self, inputs: Inputs) -> Any:
        return self(inputs)

    def _cross_validate(self, inputs: Inputs, levels: Array, count: Array) -> tuple[Array, Array]:
        """The mean squared error of prediction. Every step of the fit is repeated in each fold."""

        def fit(data: Data) -> tuple[Design, Array, Array]:
            design, problem = self._prepare(data, inputs.settings)
            points = self._points(problem, levels, None, inputs.levels is not None)[1]
            return design, points.coefs, points.status

        errors, statuses = folds.held_out(
            fit, inputs.data, inputs.folds, self.folds, (inputs, levels)
        )
        return errors / count, statuses.max()

    @compiled_method
    def _leave_one_out(
        self, weights: Array | None, problem: Any, rows: Design, levels: Array, coefs: Array
    ) -> Array:
        x, y = rows.loss[:2]
        own = self.intercept * (1 / len(y) if weights is None else weights / weights.sum())
        left = 1 - own - self.method.leverages(problem, rows, levels, coefs)
        determined = left > jnp.finfo(y.dtype).eps ** 0.7
        errors = jnp.where(determined, ((y - coefs @ x.T) / left) ** 2, jnp.inf)
        # A row that no penalty can predict says nothing about the choice.
        return jnp.where(determined.any(axis=0), errors, 0).mean(axis=1)

    @compiled_method
    def _numbers(
        self,
        design: Design,
        levels: Array,
        points: Points,
        sigma: Any,
        squares: Any,
        criterion: Any,
    ) -> dict[str, Any]:
        found = dict.fromkeys(["rss", "df", "divergence", "risk"])
        valid, enough = design.valid & ((levels >= 0) & (levels < jnp.inf)).all(), jnp.array(True)
        if points.divergence is not None and self.risk:
            rss, divergence = design.size * squares, points.divergence + self.intercept
            df = divergence if points.boundary is None else divergence + points.boundary
            risk = rss + sigma**2 * (2 * df - design.size)
            found = {"rss": rss, "df": df, "divergence": divergence, "risk": risk}
            if criterion is None:
                criterion = (
                    risk if self.select == "sure" else rss + sigma**2 * jnp.log(design.size) * df
                )
            valid, enough = valid & ~(sigma < 0), jnp.isfinite(sigma)
        status = first_failure(
            (valid, Status.BAD_INPUT),
            points.status,
            (enough & (criterion is None or criterion.min() < jnp.inf), Status.TOO_FEW_ROWS),
        )
        shifts = points.coefs @ design.x_mean if self.intercept else jnp.zeros_like(levels)
        return found | {
            "penalties": levels,
            "intercepts": design.y_mean - shifts,
            "sigma": sigma,
            "criterion": criterion,
            "best": None if criterion is None else jnp.argmin(criterion),
            "spread": design.spread,
            "status": status,
        }


@jax.jit
def _trimmed(levels: Array, points: Points) -> tuple[Array, Points]:
    """Where the tail of a default grid is too ill conditioned, the last good point is repeated."""
    count = jnp.sum(jnp.asarray(points.reached))
    index = jnp.minimum(jnp.arange(len(levels)), count - 1)
    spared = (points.status == Status.ILL_CONDITIONED) & (count >= len(levels) - TAIL)
    levels, kept = jax.tree.map(
        lambda column: column[index], (levels, points._replace(status=None))
    )  # pyright: ignore[reportArgumentType]
    return levels, kept._replace(status=jnp.where(spared, 0, points.status))


def _best(path: LinearPath, x: Any, chosen: bool) -> LinearFit:
    columns = {"coef": path.coefs, "intercept": path.intercepts, "penalty": path.penalties}
    point = _pick(
        columns | {"rss": path.rss, "df": path.df, "risk": path.risk}, path.best if chosen else 0
    )
    with np.errstate(all="ignore"):  # NumPy multiplies the table where it lies
        host = isinstance(x, np.ndarray) and not is_traced(point)
        coef, intercept = (
            np.asarray(point[k]) if host else point[k] for k in ("coef", "intercept")
        )
        fitted = jax.device_put(x @ coef + intercept)
    return LinearFit(
        **point,
        fitted=fitted,
        sigma=path.sigma,
        se=None,
        path=path if chosen else None,
        status=path.status,
        columns=path.columns,
        title=path.title,
    )


@jax.jit
def _pick(columns: dict, position: Array) -> dict:
    return jax.tree.map(lambda column: column[position], columns)
