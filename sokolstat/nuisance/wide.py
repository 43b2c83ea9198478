"""Intervals for every coefficient of a regression with more columns than rows."""

from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.linalg import solve_triangular
from jax.typing import DTypeLike

from sokolstat.core.distributions import cutoff, f_tail
from sokolstat.core.linalg import inverse, root_of
from sokolstat.core.loops import compiled_method
from sokolstat.core.options import probability, require_choice
from sokolstat.core.report import Fit, Summary, Table, labels
from sokolstat.core.status import Status, first_failure, settle
from sokolstat.core.table import Names, column_names
from sokolstat.risk.trace import positions
from sokolstat.solvers import homotopy
from sokolstat.sparse import greedy, noise
from sokolstat.sparse.calling import request
from sokolstat.sparse.design import Design, as_rows
from sokolstat.sparse.least_squares import factor

MOST_ROWS = 5000
PRICE = 1.2  # what a step of the pilot must gain, as a multiple of luck
SURE = 2.5  # the squared t that a pilot column needs, over log p
_NOTES = {
    "pilot": "Coverage holds on average over columns, when the coefficients that the pilot missed "
    "are scattered at random. It can fail for a column that is correlated with one of them.",
    "published": "These are the published intervals. They leave out the bias from other columns, "
    "and can cover far less often than they claim.",
}
_NOTES["diffuse"] = _NOTES["pilot"].replace(" that the pilot missed", "")


class WideFit(Fit):
    """An estimate and an interval for every column, also where they outnumber the rows."""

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
        sigma: the noise's standard deviation. By default it is what forward selection leaves,
            weak signals included. For "published" it comes from the scaled lasso, refitted.
    """
    require_choice(method, "method", _NOTES)
    asked = request(X, y, weights=None, sigma=sigma, intercept=True, dtype=dtype)
    if not 5 <= (rows := len(asked.data.y)) <= MOST_ROWS:
        raise ValueError(f"X must have 5 to {MOST_ROWS} rows, got {rows}. With more, see ss.ols.")
    return settle(asked.checked(_Plan(method), (asked.data, asked.sigma)), throw=throw)


def _scaled_lasso(design: Design) -> Array:
    """The noise, by least squares on the lasso's columns at `sigma sqrt(log(p) / n)`."""
    (n, p), levels = design.loss[0].shape, noise.pilot_levels(design)
    path = noise.pilot_path(design, levels)
    sizes = jnp.sqrt(lax.stop_gradient(design.loss).mean_square(path.coefs))
    above = path.reached & (levels >= sizes * float(np.log(max(p, 2)) / n) ** 0.5)
    support = path.coefs[jnp.maximum(jnp.cumprod(above).sum() - 1, 0)] != 0
    return _refitted_noise(design, *positions(support, min(n, p, homotopy.CAPACITY)))


def _refitted_noise(design: Design, index: Array, real: Array) -> Array:
    r, effects = factor(design, index, real)
    coefs = (
        jnp.zeros_like(design.units)
        .at[index]
        .add(solve_triangular(r, effects) * design.units[index])
    )
    left = design.size - 1 - real.sum(dtype=r.dtype)
    return root_of(design.loss.mean_square(coefs) * design.size / left)


def _forward(design: Design) -> tuple[Array, Array, Array]:
    """The forward steps that gain clearly more than noise would, and the noise that they leave."""
    (n, p), fixed = design.loss[0].shape, lax.stop_gradient(design)
    order, real = greedy.forward_order(fixed, steps := max(min(n // 5, p, 100), 1))
    gains = jnp.cumulative_sum(factor(fixed, order, real)[1] ** 2, include_initial=True)
    rest = jnp.maximum(1 - gains / fixed.loss.magnitude, jnp.finfo(gains.dtype).eps ** 0.8)
    # By luck, the best of p columns explains about this share of what is left.
    luck = 2 * (np.log(p) + 1) / (n + 2 * np.log(p) - np.arange(steps))
    prices = np.cumsum(np.r_[0, -np.log1p(-np.minimum(PRICE * luck, 0.99))]).astype(gains.dtype)
    real &= jnp.arange(steps) < jnp.argmin(jnp.nan_to_num(jnp.log(rest) + prices, nan=jnp.inf))
    return order, real, _refitted_noise(design, order, real)


class _Estimates(NamedTuple):
    """At the scale of the columns as they were given to it."""

    coef: Array
    variance: Array  # at unit noise
    leak: Array  # the variance of the bias, at unit spread of the other coefficients
    spread: Array
    pilot: Array
    known: Array


def _estimates(
    x: Array, y: Array, whole: Array, sigma: Array, order: Array, real: Array
) -> _Estimates:
    """From the probes `inv(I + XX') X`, with the `real` columns of `order` projected out."""
    pilot, inner = jnp.zeros(x.shape[1], bool).at[order].max(real), whole[:, order]
    own = inner @ inverse(x[:, order].T @ inner, real)
    probes = jnp.where(pilot, 0, whole - own @ (inner.T @ x)).at[:, order].add(own)
    gains = (probes * x).sum(axis=0)
    spent = ~pilot & (gains <= jnp.finfo(x.dtype).eps ** 0.6 * (whole * x).sum(axis=0))
    # The pilot's columns that a spent one is made of are no better determined than it is.
    tangled = (spent & (jnp.abs(own.T @ x) > 1e-3)).any(axis=1)
    gains, others = jnp.where(spent, 1, gains), ~spent & ~pilot
    lengths, reaches = (probes**2).sum(axis=0), (x @ x.T @ probes * probes).sum(axis=0)
    # The spread of the other coefficients is that which explains the probes' mean square.
    excess = jnp.where(others, (y @ probes) ** 2 - sigma**2 * lengths, 0).sum()
    spread = jnp.maximum(excess, 0) / jnp.where(others.any(), (others * reaches).sum(), 1)
    leak, known = jnp.maximum(reaches / gains**2 - 1, 0), ~spent.at[order].max(tangled)
    return _Estimates(y @ probes / gains, lengths / gains**2, leak, spread, pilot, known)


@dataclass(frozen=True)
class _Plan:
    method: str

    @compiled_method
    def __call__(self, inputs: tuple) -> WideFit:
        design, sigma, published = as_rows(inputs[0], True), inputs[1], self.method == "published"
        order, real, left = _forward(design)
        if sigma is None:
            sigma = _scaled_lasso(design) if published else left
        y = design.loss[1]
        units = (design.spread > 0).astype(y.dtype) if published else design.units
        # Under vmap, two large factorisations at once can block a CPU's thread pool.
        x, sigma, _ = lax.optimization_barrier((design.loss[0] * units, sigma, real))
        estimates = partial(
            _estimates, x, y, inverse(jnp.eye(len(y), dtype=y.dtype) + x @ x.T) @ x, sigma, order
        )
        if self.method == "pilot":
            # A proxy for what many columns share is not significant by its own interval.
            first = estimates(real)
            ratios = first.coef**2 / (sigma**2 * first.variance + first.spread * first.leak)
            real &= ~(ratios[order] <= SURE * float(np.log(len(units))))
        found = estimates(real & (self.method == "pilot"))
        total = sigma**2 * found.variance + (not published) * found.spread * found.leak

        def shown(values: Array, otherwise: float) -> Array:
            return jnp.where(found.known, values * units, otherwise)

        exact = published and inputs[1] is not None
        status = first_failure(
            (design.valid & ~(sigma < 0), Status.BAD_INPUT),
            (jnp.isfinite(total), Status.NOT_FINITE),
        )
        return WideFit(
            coef=shown(found.coef, 0),
            se=shown(root_of(total), np.inf),
            noise_se=shown(sigma * root_of(found.variance), np.inf),
            bias_bound=shown(root_of(found.leak), np.inf),
            pilot=found.pilot,
            sigma=sigma,
            df=(np.inf if exact else len(y) - 1) - found.pilot.sum(dtype=y.dtype),
            status=status,
            columns=None,
            method=self.method,
        )
