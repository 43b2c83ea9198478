"""Matched pairs of exponential times, with each pair's own rate eliminated."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from sokolstat.core.distributions import cutoff
from sokolstat.core.loops import is_traced
from sokolstat.core.options import positive, probability, require_choice
from sokolstat.core.precision import require, working_dtype
from sokolstat.core.report import Fit, Summary, Table, changed, labels
from sokolstat.core.status import FitError, Status, blank, first_failure, guarded, peek, settle
from sokolstat.estimation import Estimate, mle
from sokolstat.estimation.data import Reader

_TITLES = {
    "ratio": "Rates lambda psi and lambda / psi, from the ratio of the times",
    "difference": "Rates lambda + psi and lambda - psi, given the sum of the times",
    "order": "Rates lambda psi and lambda / psi, from which member fails first",
    "marginal": "Marginal likelihood of matched pairs",
    "conditional": "Conditional likelihood of matched pairs",
}


class PairFit(Fit):
    """A treatment effect from matched pairs, free of their own rates."""

    psi: Array
    se: Array
    likelihood: Estimate | None  # of log psi for the ratio; None with censoring
    firsts: (
        Array | None
    )  # with censoring: the pairs in which the treated, or the control, fails first
    status: Array
    pairs: int = eqx.field(static=True)
    method: str = eqx.field(static=True)

    def confint(self, level: Any = 0.95) -> tuple[Array, Array]:
        """Likelihood-ratio limits for psi; with censoring, exact binomial ones."""
        self._require_one(traced=True)
        if self.likelihood is None:
            return _exact_limits(self.firsts, probability(level, self.psi.dtype))
        lower, upper = self.likelihood.confint(level, method="profile")
        return (jnp.exp(lower), jnp.exp(upper)) if self.method == "ratio" else (lower, upper)

    def __repr__(self) -> str:
        return f"PairFit({self._obstacle() or f'psi={self.psi:.5g}, se={self.se:.3g}'})"

    def summary(self) -> Summary:
        lower, upper = self._require_one() or self.confint()
        rows = {"psi": [self.psi, self.se, lower, upper]}
        if self.method in ("ratio", "order"):
            rows["hazard ratio"] = [self.psi**2, 2 * self.psi * self.se, lower**2, upper**2]
        columns = dict(
            zip(("estimate", "se", "lower", "upper"), np.array(list(rows.values())).T, strict=True)
        )
        facts, notes = [f"{self.pairs} pairs."], ["The limits are 95%."]
        if self.method == "ratio":
            notes.append('The times are taken as exponential. model="order" does without that.')
        if self.firsts is not None:
            treated, control = map(int, self.firsts)
            facts.append(f"The treated fails first in {treated} and the control in {control}.")
            notes.append(
                f"In the other {self.pairs - treated - control}, censoring or a tie hides the "
                "order. The limits are exact if censoring is independent of the times."
            )
        return Summary(_TITLES[self.method], facts, Table(parameter=labels(rows), **columns), notes)


def read_pairs(columns: dict[str, Any], dtype: np.dtype) -> list:
    """Columns of one length, of which the first two are positive times."""
    reader = Reader(dtype)
    found = {name: reader.numbers(column, name) for name, column in columns.items()}
    shapes = {name: getattr(column, "shape", "a frame") for name, column in found.items()}
    if (
        len({*shapes.values()}) > 1
        or len(shape := next(iter(shapes.values()))) != 1
        or shape == (0,)
    ):
        raise ValueError(
            f"Each needs one number for each pair, in rows, but the shapes are {shapes}."
        )
    return [positive(x, name, dtype) if k < 2 else x for k, (name, x) in enumerate(found.items())]


def matched_pairs(
    treated: Any,
    control: Any,
    *,
    model: str = "ratio",
    events: tuple[Any, Any] | None = None,
    dtype: DTypeLike | None = None,
    throw: bool = True,
) -> PairFit:
    """The treatment effect psi from pairs of exponential times (Battey and Cox, 2020).

    Args:
        model: "ratio" for rates `lambda psi` and `lambda / psi`, so that the treated have a hazard
            ratio of `psi^2`; or "difference" for `lambda + psi` and `lambda - psi`. "order" is
            "ratio" from which member fails first, for proportional hazards of any shape.
        events: for each member, 1 where the time is a failure and 0 where it is censored. With
            censoring, "ratio" becomes "order", and "difference" is refused.

    >>> print(f"{ss.nuisance.matched_pairs([1, 1, 4], [8, 2, 16]).psi:.4f}")
    2.0000
    """
    require_choice(model, "model", ("ratio", "difference", "order"))
    columns, dtype = {"treated": treated, "control": control}, working_dtype(dtype)
    if events is not None:
        if not isinstance(events, tuple | list) or len(events) != 2:
            raise ValueError("events must be a pair of columns: the treated's, then the controls'.")
        columns |= {"events[0]": events[0], "events[1]": events[1]}
    t, c, *flags = read_pairs(columns, dtype)
    for k, flag in enumerate(flags):
        require(flag, f"events[{k}]", lambda e: (e == 0) | (e == 1), "0 or 1")
    if model == "order" or is_traced(flags) or not all(map(np.all, flags)):
        if model == "difference":
            raise ValueError(
                'With censoring, model="difference" has no likelihood free of the rates, and '
                'leaving censored pairs out would bias it. Use model="ratio".'
            )
        fit = guarded(_by_order, (t, c, *(flags or [np.ones(len(t), dtype)] * 2)))
        if throw and peek(fit.status) == Status.NOT_IDENTIFIED:
            raise FitError(Status.NOT_IDENTIFIED, fit, _one_sided(fit))
        return settle(fit, throw=throw)
    logpdf = _ratio_logpdf if model == "ratio" else _difference_logpdf
    fit = mle(logpdf, _valid(t, c), 0.0, dtype=dtype, throw=throw)
    found, tied = from_likelihood(fit, len(t), model), (t == c).mean()
    # Rounding shrinks the estimate by up to about three times the share of ties.
    fine = ~(3 * tied * jnp.abs(fit.params) > fit.se), Status.TOO_MANY_TIES
    status = first_failure(fit.status, fine)
    found = changed(found, status=status)
    return blank(found) if is_traced(status) else settle(found, throw=throw)


def _one_sided(fit: PairFit) -> str:
    lower, upper = _exact_limits(fit.firsts, jnp.array(0.95, fit.psi.dtype))
    side = f"above {lower:.4g}" if fit.psi else f"below {upper:.4g}"
    return f"One member always fails first, so psi has no estimate. At 97.5% it is {side}."


@jax.jit
def _valid(t: Array, c: Array) -> tuple[Array, Array]:
    """NaN for a traced time that is out of range, which the fit then reports."""
    return jnp.where((t > 0) & (c > 0) & (t + c < jnp.inf), t, jnp.nan), c


def from_likelihood(fit: Estimate, pairs: int, method: str) -> PairFit:
    psi = jnp.exp(fit.params) if method == "ratio" else fit.params
    return PairFit(
        psi=psi,
        se=fit.se * (psi if method == "ratio" else 1),
        likelihood=fit,
        firsts=None,
        status=fit.status,
        pairs=pairs,
        method=method,
    )


def _ratio_logpdf(log_psi: Array, pair: tuple[Array, Array]) -> Array:
    z = jnp.log(pair[0]) - jnp.log(pair[1]) + 2 * log_psi
    return jax.nn.log_sigmoid(z) + jax.nn.log_sigmoid(-z)


def _difference_logpdf(psi: Array, pair: tuple[Array, Array]) -> Array:
    """That of the treated's share of the sum s: `psi (c - t) - log(sinh(psi s) / (psi s))`."""
    (t, c), x = pair, jnp.abs(psi) * (pair[0] + pair[1])
    u, x = (psi * (t + c)) ** 2, jnp.maximum(x, 0.05)
    series = u / 6 - u**2 / 180 + u**3 / 2835 - u**4 / 37800
    return psi * (c - t) - jnp.where(x > 0.05, x + jnp.log(-jnp.expm1(-2 * x) / (2 * x)), series)


@jax.jit
def _by_order(columns: tuple[Array, Array, Array, Array]) -> PairFit:
    t, c, failed, control_failed = columns

    def first(time: Array, event: Array, other: Array, other_event: Array) -> Array:
        return jnp.sum(event * ((time < other) | (time == other) & (other_event == 0)))

    firsts = jnp.stack([first(t, failed, c, control_failed), first(c, control_failed, t, failed)])
    psi, valid = (
        jnp.sqrt(firsts[0] / firsts[1]),
        jnp.isfinite(_valid(t, c)[0] + failed + control_failed),
    )
    # Tied failures come from rounding, which inflates log psi by less than their share.
    tied, error = jnp.sum(failed * control_failed * (t == c)), jnp.sqrt((1 / firsts).sum()) / 2
    biased = tied / (tied + firsts.sum()) * jnp.abs(jnp.log(psi)) > error
    status = first_failure(
        (valid, Status.BAD_INPUT),
        (firsts.sum() > 0, Status.TOO_FEW_ROWS),
        (firsts > 0, Status.NOT_IDENTIFIED),
        (~biased, Status.TOO_MANY_TIES),
    )
    return PairFit(
        psi=psi,
        se=psi * error,
        likelihood=None,
        firsts=firsts,
        status=status,
        pairs=len(t),
        method="order",
    )


@jax.jit
def _exact_limits(firsts: Array, level: Array) -> tuple[Array, Array]:
    """Clopper and Pearson's, for the odds that are psi squared."""

    def upper(ours: Array, theirs: Array) -> Array:
        top = 2 * (ours + 1)
        return cutoff((1 + level) / 2, 2 * jnp.maximum(theirs, 1), top) / jnp.sqrt(2 * theirs)

    return 1 / upper(firsts[1], firsts[0]), upper(firsts[0], firsts[1])
