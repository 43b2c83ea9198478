"""Intervals for every coefficient of a regression with more columns than rows."""

from dataclasses import dataclass
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from sokolstat.core.distributions import cutoff, f_tail
from sokolstat.core.linalg import inverse, root_of
from sokolstat.core.loops import compiled_method
from sokolstat.core.options import probability, require_choice
from sokolstat.core.report import Fit, Summary, Table, labels
from sokolstat.core.status import Status, first_failure, settle
from sokolstat.risk.trace import positions
from sokolstat.solvers import homotopy
from sokolstat.sparse import greedy, noise
from sokolstat.sparse.calling import request
from sokolstat.sparse.design import Design, as_rows
from sokolstat.sparse.least_squares import factor
from sokolstat.sparse.table import Names, column_names

MOST_ROWS = 5000
PRICE = 1.2  # what a step of the pilot must gain, as a multiple of luck
LEFT = 0.3  # of the estimates' mean square, at most, for the pilot to be used
_NOTES = {
    "pilot": "Coverage holds on average over columns, when the coefficients that the pilot missed "
    "are scattered at random. It can fail for a column that is correlated with one of them.",
    "published": "These are the published intervals. They leave out the bias from other columns, "
    "and can cover far less often than they claim.",
}
_NOTES["diffuse"] = _NOTES["pilot"].replace(" that the pilot missed", "")


class WideFit(Fit):
    coef: Array  # zero, with an infinite se, for a column that says nothing of its own
    se: Array
    noise_se: Array  # the part of `se` due to the noise alone
    bias_bound: Array  # on |bias|, per unit length of the other coefficients that the pilot missed
    pilot: Array  # marks the columns that were projected out of the others' estimates
    sigma: Array
    df: Array  # of the t distribution behind the limits
    status: Array
    columns: Names = eqx.field(static=True)
    method: str = eqx.field(static=True)

    @property
    def names(self) -> tuple:
        return column_names(self.columns, self.coef.shape[-1])

    def confint(self, level: Any = 0.95) -> tuple[Array, Array]:
        """Limits for each coefficient by itself; infinite for one that is not determined."""
        self._require_one(traced=True)
        half = cutoff(probability(level, self.coef.dtype), self.df) * self.se
        return self.coef - half, self.coef + half

    def __repr__(self) -> str:
        state = f"; {why}" if (why := self._obstacle()) else ""
        return f"WideFit({self.coef.shape[-1]} columns{state})"

    def summary(self) -> Summary:
        """The columns, most significant first."""
        lower, upper = self._require_one() or self.confint()
        squares = (self.coef / self.se) ** 2
        columns = {"estimate": self.coef, "se": self.se, "lower": lower, "upper": upper}
        table = Table(column=labels(self.names), **columns, p=f_tail(squares, 1, self.df))
        facts = [
            f"The noise is {self.sigma:.4g}, and the pilot holds {int(self.pilot.sum())} columns."
        ]
        notes = [
            "The limits are 95%, and neither they nor p allow for multiplicity.",
            _NOTES[self.method],
        ]
        return Summary("Wide regression", facts, table[np.argsort(-np.asarray(squares))], notes)


def wide_regression(
    X: Any,
    y: Any,
    *,
    method: str = "pilot",
    sigma: Any = None,
    dtype: DTypeLike | None = None,
    throw: bool = True,
) -> WideFit:
    """Estimate every coefficient of a linear model with an intercept, for up to 5,000 rows.

    Battey and Reid (2023) estimate coefficient v by `q'y / q'x_v`, with `q = inv(I + XX') x_v`. The
    other columns leave a bias, which can be many standard errors.

    Args:
        method: "published" ignores that bias, and uses the columns in their own units. "diffuse"
            standardises them, and adds the bias's variance as if the other coefficients were
            independent draws, with a spread that it estimates. "pilot" first projects out the few
            columns that forward selection is sure of, which narrows the intervals. The last two
            are ours.
        sigma: the noise's standard deviation. By default it comes from the scaled lasso, refitted.
    """
    require_choice(method, "method", _NOTES)
    asked = request(X, y, weights=None, sigma=sigma, intercept=True, dtype=dtype)
    if not 5 <= (rows := len(asked.data.y)) <= MOST_ROWS:
        raise ValueError(f"X must have 5 to {MOST_ROWS} rows, got {rows}. With more, see ss.ols.")
    return settle(asked.checked(_Plan(asked.names, method), (asked.data, asked.sigma)), throw=throw)


def _scaled_lasso(design: Design) -> Array:
    """The noise, from least squares on the lasso's columns at a penalty of `sigma sqrt(log(p) / n)`."""
    (n, p), levels = design.loss[0].shape, noise.pilot_levels(design)
    path = noise.pilot_path(design, levels)
    sizes = jnp.sqrt(lax.stop_gradient(design.loss).mean_square(path.coefs))
    above = path.reached & (levels >= sizes * (np.log(max(p, 2)) / n) ** 0.5)
    support = path.coefs[jnp.maximum(jnp.cumprod(above).sum() - 1, 0)] != 0
    index, real = positions(support, min(n, p, homotopy.CAPACITY))
    r, effects = factor(design, index, real)
    coefs = jnp.zeros(p, r.dtype).at[index].add(jnp.linalg.solve(r, effects) * design.units[index])
    return root_of(design.loss.mean_square(coefs) * n / (n - 1 - support.sum(dtype=r.dtype)))


def _certain(design: Design) -> tuple[Array, Array]:
    """The forward steps that gain clearly more than noise would."""
    (n, p), design = design.loss[0].shape, lax.stop_gradient(design)
    order, real = greedy.forward_order(design, steps := max(min(n // 5, p, 100), 1))
    gains = jnp.cumulative_sum(factor(design, order, real)[1] ** 2, include_initial=True)
    rest = jnp.maximum(1 - gains / design.loss.magnitude, jnp.finfo(gains.dtype).eps ** 0.8)
    # By luck, the best of p columns explains about this share of what is left.
    luck = 2 * (np.log(p) + 1) / (n + 2 * np.log(p) - np.arange(steps))
    prices = np.cumsum(np.r_[0, -np.log1p(-np.minimum(PRICE * luck, 0.99))]).astype(gains.dtype)
    best = jnp.argmin(jnp.nan_to_num(jnp.log(rest) + prices, nan=jnp.inf))
    return order, real & (jnp.arange(steps) < best)


@dataclass(frozen=True)
class _Plan:
    names: Names
    method: str

    @compiled_method
    def __call__(self, inputs: tuple) -> WideFit:
        design, sigma = as_rows(inputs[0], True), inputs[1]
        sigma = _scaled_lasso(design) if sigma is None else sigma
        varies, (x, y) = design.spread > 0, design.loss[:2]
        units = varies.astype(y.dtype) if self.method == "published" else design.units
        x = x * units
        kernel, eye = x @ x.T, jnp.eye(len(y), dtype=y.dtype)
        solved, pilot = inverse(eye + kernel), jnp.zeros_like(varies)
        probes = whole = solved @ x
        if self.method == "pilot":
            order, real = _certain(design)
            own = (inner := whole[:, order]) @ inverse(x[:, order].T @ inner, real)
            rest = whole - own @ (inner.T @ x)
            # A pilot that explains only a little is likely a proxy, and would absorb what it missed.
            sure = jnp.sum((y @ rest) ** 2) < LEFT * jnp.sum((y @ whole) ** 2)
            pilot = pilot.at[order].max(real & sure)
            probes = jnp.where(sure, jnp.where(pilot, 0, rest).at[:, order].add(own), whole)

        gains = (probes * x).sum(axis=0)
        known = varies & (pilot | (gains > 1e-9 * (whole * x).sum(axis=0)))
        gains = jnp.where(known, gains, 1)
        lengths, reaches = (probes**2).sum(axis=0), (kernel @ probes * probes).sum(axis=0)
        variance, leak = lengths / gains**2, jnp.maximum(reaches / gains**2 - 1, 0)
        # The spread of the other coefficients is that which explains the probes' mean square.
        pulls, others = y @ probes, known & ~pilot
        excess = jnp.where(others, pulls**2 - sigma**2 * lengths, 0).sum()
        spread = jnp.maximum(excess, 0) / jnp.where(others.any(), (others * reaches).sum(), 1)
        total = sigma**2 * variance + (self.method != "published") * spread * leak

        def shown(values: Array, otherwise: float) -> Array:
            return jnp.where(known, values * units, otherwise)

        estimated = inputs[1] is None or self.method != "published"
        df = len(y) - 1 - pilot.sum(dtype=y.dtype) if estimated else jnp.array(jnp.inf, y.dtype)
        return WideFit(
            coef=shown(pulls / gains, 0),
            se=shown(root_of(total), np.inf),
            noise_se=shown(sigma * root_of(variance), np.inf),
            bias_bound=shown(root_of(leak), np.inf),
            pilot=pilot,
            sigma=sigma,
            df=df,
            status=first_failure(
                (design.valid & ~(sigma < 0), Status.BAD_INPUT),
                (jnp.isfinite(total), Status.NOT_FINITE),
            ),
            columns=self.names,
            method=self.method,
        )
