"""Aalen's additive model, whose intercept alone gives Nelson-Aalen and Kaplan-Meier curves."""

import dataclasses
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from sokolstat.core.linalg import inverse_root, product, root_of
from sokolstat.core.loops import total
from sokolstat.core.padding import trimmed
from sokolstat.core.precision import working_dtype
from sokolstat.core.report import changed
from sokolstat.core.status import Status, first_failure, guarded, peek, settle
from sokolstat.core.table import column_names
from sokolstat.counting.curves import Curves, Steps
from sokolstat.counting.intervals import Histories, Intervals, RiskSets, read, running
from sokolstat.estimation.tables import Test

MOST_NUMBERS = 1e9  # rows times the cube of the terms


def nelson_aalen(
    data: Any = None,
    *,
    stop: Any,
    event: Any,
    start: Any = None,
    weights: Any = None,
    subject: Any = None,
    dtype: DTypeLike | None = None,
    throw: bool = True,
) -> Curves:
    """The cumulative hazard, or the mean number of events if they recur.

    It is differentiable in the weights. Its standard errors are a sandwich over the subjects.

    Args:
        data: a frame, if the other arguments are the names of its columns.
        stop: the end of each row's time at risk.
        event: whether the row ends in an event.
        start: its beginning; by default all are at risk from the outset.
        weights: sampling weights, which may differ between a subject's rows.
        subject: labels; by default each row is a subject.

    >>> print(ss.counting.nelson_aalen(stop=[1, 2, 2, 3], event=[1, 1, 0, 1]).estimate.round(3))
    [0.25  0.583 1.583]
    """
    roles = {"start": start, "stop": stop, "event": event, "weights": weights, "subject": subject}
    return _estimate(_Plan("Nelson-Aalen", ("cumulative hazard",)), data, roles, dtype, throw)


def kaplan_meier(
    data: Any = None,
    *,
    stop: Any,
    event: Any,
    start: Any = None,
    weights: Any = None,
    subject: Any = None,
    dtype: DTypeLike | None = None,
    throw: bool = True,
) -> Curves:
    """The probability of having had no event. The arguments are those of `nelson_aalen`.

    >>> print(ss.counting.kaplan_meier(stop=[1, 2, 2, 3], event=[1, 1, 0, 1]).estimate.round(3))
    [0.75 0.5  0.  ]
    """
    roles = {"start": start, "stop": stop, "event": event, "weights": weights, "subject": subject}
    return _estimate(_Plan("Kaplan-Meier", ("survival",), survival=True), data, roles, dtype, throw)


def aalen(
    X: Any,
    *,
    stop: Any,
    event: Any,
    start: Any = None,
    weights: Any = None,
    subject: Any = None,
    robust: bool = True,
    dtype: DTypeLike | None = None,
    throw: bool = True,
) -> Curves:
    """The integrals over time of the coefficients in the intensity `b_0(t) + X b(t)`.

    They are differentiable in X and positive weights. Event times at which the covariates of those
    at risk are collinear are left out, and listed in the summary.

    Args:
        X: the covariates, without an intercept. Columns that another argument names are not used.
        robust: if false, the errors take the model as right, and the rows as martingale steps.

    The other arguments are those of `nelson_aalen`.
    """
    roles = {"start": start, "stop": stop, "event": event, "weights": weights, "subject": subject}
    return _estimate(_Plan("Aalen's additive model", (), robust=robust), X, roles, dtype, throw)


def _estimate(plan: _Plan, data: Any, roles: dict, dtype: Any, throw: bool) -> Curves:
    rows, names = read(data, working_dtype(dtype), covariates=not plan.names, **roles)
    n, p = rows.x.shape
    if n * (p + 1) ** 3 > MOST_NUMBERS:
        raise ValueError(
            f"{n} rows and {p} covariates are too many for the additive model: rows times the cube "
            f"of the terms may be {MOST_NUMBERS:.0e}. Use cox."
        )
    plan = dataclasses.replace(plan, names=plan.names or ("intercept", *column_names(names, p)))
    rows = rows.padded()
    found = guarded(plan, (rows, rows.risk_sets(), rows.histories()))
    if len(rows.x) > n:
        steps = found.steps
        *columns, at_risk, singular = trimmed(
            (steps.times, steps.values, steps.se, found.at_risk, found.singular), n
        )
        found = changed(
            found, steps=Steps(*columns, end=steps.end), at_risk=at_risk, singular=singular
        )
    if throw and peek(found.status) == Status.COLLINEAR:
        raise ValueError(
            f"Among those at risk, some of {plan.names} are collinear at every event time. Remove "
            "a column that is constant or a combination of others."
        )
    return settle(found, throw=throw)


class Design(NamedTuple):
    """An intercept and standardised covariates."""

    x: Array
    to_user: Array  # maps their coefficients to those of the covariates as given

    @classmethod
    def of(cls, x: Array, weights: Array) -> Design:
        counted = (weights > 0)[:, None]
        centre, scale = lax.stop_gradient((x.mean(0, where=counted), x.std(0, where=counted)))
        scale = jnp.where(scale > 100 * jnp.finfo(x.dtype).eps * jnp.abs(centre), scale, jnp.inf)
        to_user = jnp.diag(jnp.pad(1 / scale, (1, 0), constant_values=1))
        standard = jnp.pad((x - centre) / scale, ((0, 0), (1, 0)), constant_values=1)
        return cls(standard, to_user.at[0, 1:].set(-centre / scale))


def inverse_grams(
    x: Array, w: Array, sets: RiskSets, ridge: float = 0, *, actuarial: bool = False
) -> tuple[Array, Array]:
    """For each slot the inverse of `X' w X` over those at risk; and where it is singular, zero.

    Counting those who fail as half at risk is `actuarial`, and turns a chance into a rate.
    """
    products, eye = (
        w[:, None, None] * x[:, :, None] * x[:, None],
        jnp.eye(x.shape[1], dtype=x.dtype),
    )
    grams = sets.at_risk(products) - (sets.failing(products) / 2 if actuarial else 0)
    grams += ridge * grams[:, :1, :1] * eye.at[0, 0].set(0)
    # The running sums are exact only relative to their totals.
    floor = jnp.finfo(x.dtype).eps ** 0.8 * (w @ x**2)
    roots = jax.vmap(inverse_root)(lax.stop_gradient(grams))
    regular = ((roots**2).sum(axis=2) * floor < 1).all(axis=1)[:, None, None]
    roots = jax.vmap(inverse_root)(jnp.where(regular, grams, eye))
    return regular * jax.vmap(product)(roots, roots.swapaxes(1, 2)), regular[:, 0, 0]


def regress(inverses: Array, sums: Array) -> Array:
    return (inverses * sums[:, None]).sum(axis=2)


@dataclass(frozen=True)
class _Plan:
    title: str
    names: tuple
    survival: bool = False
    robust: bool = True

    @partial(jax.jit, static_argnums=0)
    def __call__(self, inputs: tuple[Intervals, RiskSets, Histories | None]) -> Curves:
        rows, sets, histories = inputs
        (x, to_user), w = Design.of(rows.x, rows.weights), rows.weights
        inverses, regular = inverse_grams(x, w, sets)
        steps = regress(inverses, sets.failing(w[:, None] * x))
        influence = to_user @ inverses
        values, scale = jnp.cumsum(steps @ to_user.T, axis=0), 1
        if self.survival:
            # Counts tell exactly when nobody is left, where weighted sums leave rounding.
            present = (w > 0).astype(int)
            wiped = (sets.at_risk(present) == sets.failing(present))[:, None] & (steps > 0)
            left = jnp.where(wiped, 1, 1 - steps)
            scale = values = jnp.exp(jnp.cumsum(jnp.log(left), axis=0)) * (
                jnp.cumsum(wiped, axis=0) == 0
            )
            influence /= left[:, None]
        own = (w * sets.event)[:, None] * regress(influence[jnp.where(sets.event, sets.slot, 0)], x)
        variance = jnp.cumsum(sets.failing(own**2), axis=0)
        accurate = jnp.array(True)
        if self.robust:
            robust, cancelled = _sandwich(own, influence, steps, w[:, None] * x, x, sets, histories)
            variance, accurate = robust, ~(jnp.finfo(w.dtype).eps ** 0.75 * cancelled > variance)

        counted = sets.failing(w) > 0
        status = first_failure(
            (rows.valid(), Status.BAD_INPUT),
            ((regular & counted).any() | ~counted.any(), Status.COLLINEAR),
            (accurate, Status.LOST_DIGITS),
        )
        se, end = (
            scale * root_of(jnp.maximum(variance, 0)),
            jnp.where(w > 0, rows.stop, -jnp.inf).max(),
        )
        curve = Steps(sets.times.astype(w.dtype), values, se, end.astype(w.dtype))
        found = Curves(
            status,
            curve,
            sets.at_risk(w),
            counted & ~regular,
            self.names,
            self.title,
            self.survival,
        )
        return (
            found
            if self.robust
            else dataclasses.replace(found, note="Standard errors assume the model.")
        )


def _sandwich(
    own: Array,
    influence: Array,
    steps: Array,
    weighted: Array,
    x: Array,
    sets: RiskSets,
    histories: Histories | None,
) -> tuple[Array, Array]:
    """At each slot, the sum over the subjects of their squared influences, and of what cancels.

    While a row is at risk its influence is `level - z @ path(t)`, for its products z of covariates
    and a path that all rows share. So the squares expand into running sums.
    """
    a, b = np.triu_indices(x.shape[1])
    z = weighted[:, a] * x[:, b]
    moves = influence[..., a] * steps[:, None, b] + (a != b) * influence[..., b] * steps[:, None, a]
    path = running(moves)
    entering = regress(path[sets.first], z)
    gained = own + entering - regress(path[sets.last], z)
    before = jnp.zeros_like(gained) if histories is None else histories.earlier(gained)
    level, path = before + entering, path[1:]

    done = jnp.minimum(sets.slot, sets.last)
    finished = sets._replace(slot=done).failing(gained * (2 * before + gained))
    active = partial(sets._replace(last=done).at_risk, forwards=True)

    def by_product(item: tuple[Array, Array]) -> Array:
        column, along = item
        squares = regress(path, active(column[:, None] * z))
        return along * (squares - 2 * active(column[:, None] * level))

    varying = total(by_product, (z.T, jnp.moveaxis(path, 2, 0)))
    cancelled = jnp.cumsum(sets._replace(slot=sets.first).failing(level**2), axis=0)
    return jnp.cumsum(finished, axis=0) + active(level**2 - before**2) + varying, cancelled


def independence_test(
    data: Any,
    covariate: Any,
    given: Any = (),
    *,
    stop: str,
    event: str,
    start: str | None = None,
    subject: str | None = None,
    dtype: DTypeLike | None = None,
) -> Test:
    """Test that the event's intensity does not depend on a covariate, `given` others.

    All are names of columns of `data`. At each event time, both the event and the covariate are
    regressed on the others, linearly, which must be right for one of them. It cannot be traced.
    """
    roles = {"start": start, "stop": stop, "event": event, "subject": subject}
    given = [given] if isinstance(given, str) else list(given)
    if covariate in given:
        raise ValueError(f"{covariate!r} cannot be both tested and given.")
    rows, _ = read(data, working_dtype(dtype), covariates=[*given, covariate], **roles)
    rows = rows.padded()
    subjects = np.arange(len(rows.x)) if rows.subject is None else rows.subject
    statistic = _squared_z(rows.x, rows.weights, rows.risk_sets(), subjects)
    if not np.isfinite(statistic):
        raise ValueError(f"There are no events, or {covariate!r} is a combination of the others.")
    p_value = jax.scipy.stats.chi2.sf(statistic, 1)
    return Test(statistic, p_value, df=1, title="Local independence")


@jax.jit
def _squared_z(columns: Array, real: Array, sets: RiskSets, subjects: Array) -> Array:
    x, z = jnp.split(Design.of(columns, real).x, [columns.shape[1]], axis=1)
    inverses = inverse_grams(x, real, sets, ridge=1e-9)[0]
    steps, slopes = regress(inverses, sets.failing(x)), regress(inverses, sets.at_risk(x * z))
    own = sets.event * (z[:, 0] - (x * slopes[jnp.where(sets.event, sets.slot, 0)]).sum(axis=1))
    expected = z * sets.during(steps) - regress(sets.during(steps[:, :, None] * slopes[:, None]), x)
    scores = jax.ops.segment_sum(own - (x * expected).sum(axis=1), subjects, len(x))
    return jnp.where(jnp.abs(scores).max() > 1e-6, scores.sum() ** 2 / (scores @ scores), jnp.nan)
