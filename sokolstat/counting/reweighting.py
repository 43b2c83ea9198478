"""Stabilised weights that take a cohort to a randomised trial, and the curves under them."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from sokolstat.core.linalg import root_of, sums_of
from sokolstat.core.loops import choose
from sokolstat.core.status import Status, first_failure
from sokolstat.counting.additive import Design, inverse_grams, regress
from sokolstat.counting.intervals import Histories, RiskSets, running
from sokolstat.counting.proportional import PartialLikelihood
from sokolstat.solvers.damped import Box, Limits, minimise
from sokolstat.solvers.objectives import Losses

PRIOR = 2.5  # the spread, for each standard deviation, of log odds of treatment at entry


class Cause(NamedTuple):
    """Treatment or censoring, as data."""

    sets: RiskSets
    exposed: Array  # the rows in which it can occur
    used: Array  # the covariates that it may depend on


class Intensity(NamedTuple):
    """A fitted cumulative intensity less the marginal one: `loadings[row] @ curves[slots]`."""

    loadings: Array
    curves: Array
    jumps: Array  # for each row, the log ratio of the marginal to the fitted rate at its stop
    coefficients: Array
    status: Array


def _limits(dtype: np.dtype) -> Limits:
    return Limits(jnp.array(1e-6, dtype), jnp.array(100))


def _box(used: Array, dtype: np.dtype) -> Box:
    return Box(*(jnp.where(used, side, 0).astype(dtype) for side in (-jnp.inf, jnp.inf)))


def partial_likelihood(x: Array, counts: Array, cause: Cause) -> PartialLikelihood:
    return PartialLikelihood(counts * cause.exposed, x, cause.sets, np.True_, np.True_)


@jax.jit
def by_cox(x: Array, counts: Array, cause: Cause) -> Intensity:
    problem, sets, zero = partial_likelihood(x, counts, cause), cause.sets, jnp.zeros_like(x[0])
    found = problem.minimise(zero, _box(cause.used, x.dtype), _limits(x.dtype), careful=True)
    scores = problem.scores_of(found.x)[0]
    steps = jnp.stack(
        [jnp.divide(*problem.slots(s, problem.weights)) for s in (scores, 0 * scores)], 1
    )
    loadings = jnp.stack([jnp.exp(scores), -jnp.ones_like(scores)], axis=1) * cause.exposed[:, None]
    curves = running(steps)
    own = curves[sets.last] - curves[sets.slot]
    jumps = _jumps(loadings, curves, sets, problem.weights, jnp.exp(scores) * own[:, 0] / own[:, 1])
    return Intensity(loadings, curves, jumps, found.x, found.status)


def _jumps(loadings: Array, curves: Array, sets: RiskSets, w: Array, ratio: Array) -> Array:
    """The log weights for starting, given the `ratio` of each row's fitted to the marginal rate.

    Where many start at one time, the chance of starting is not the step itself. A row's own step
    is taken back, since it did not pass that time without starting.
    """
    own = loadings * (curves[sets.last] - curves[jnp.where(sets.event, sets.slot, sets.last)])
    marginal = -own[:, -1]
    jumps = jnp.log(jnp.expm1(-marginal) / jnp.expm1(-marginal * ratio)) - own.sum(axis=1)
    return jnp.where((w > 0) & (marginal > 0), jumps, 0)


@jax.jit
def by_aalen(x: Array, counts: Array, cause: Cause, window: Array) -> Intensity:
    """`window` holds, for each row, the slots within the bandwidth of its stop."""
    w, sets, ridge = counts * cause.exposed, cause.sets, float(jnp.finfo(x.dtype).eps) ** 0.45
    x, to_user = Design.of(x * cause.used, w)

    def steps(x: Array) -> Array:
        inverses = inverse_grams(x, w, sets, ridge, actuarial=True)[0]
        return regress(inverses, sets.failing(w[:, None] * x))

    curves = running(jnp.hstack([steps(x), steps(x[:, :1])]))
    loadings = jnp.hstack([x, -x[:, :1]]) * cause.exposed[:, None]
    # One step is merely a leverage, so the rates are compared over the window.
    near = loadings * (curves[window[1]] - curves[window[0]])
    ratio = jnp.where(sets.event & (w > 0), near[:, :-1].sum(axis=1) / -near[:, -1], 1)
    jumps, status = _jumps(loadings, curves, sets, w, ratio), (ratio > 0, Status.BAD_INTENSITY)
    return Intensity(loadings, curves, jumps, to_user[1:] @ curves[-1, :-1], first_failure(status))


@jax.jit
def at_entry(x: Array, timing: Array, counts: Array, treated: Array) -> Array:
    """The log weights for treatment at entry, by logistic regressions with a weak ridge.

    Both have the functions of the time of entry in `timing`, and one has the covariates too.
    """
    sign, share = jnp.where(treated, 1, -1), (counts * treated).sum() / counts.sum()

    def surprise(x: Array) -> Array:
        design = sign[:, None] * Design.of(jnp.hstack([x, timing]), counts).x

        def terms(theta: Array, _: Array) -> Array:
            prior = (theta[1:] / PRIOR) ** 2 / 2
            return jnp.append(counts * jax.nn.softplus(-design @ theta), prior)

        objective = Losses(terms, jnp.zeros(1), jnp.ones_like)
        found = minimise(objective, 0 * design[0], None, _limits(x.dtype), careful=False)
        return jax.nn.softplus(-design @ found.x)

    fitted, marginal = lax.map(surprise, jnp.stack([x, 0 * x]))
    return jnp.where((counts > 0) & (share > 0) & (share < 1), fitted - marginal, 0)


class Cohort(NamedTuple):
    """Padded rows, and the order in which the event times meet them."""

    histories: Histories
    treated: Array
    sets: RiskSets  # over the distinct event times
    passed: tuple[Array, Array]  # at each of those, the slots of treatment and censoring before it
    subject: Array
    arrivals: (
        Array  # the rows that hold an event time, by their first; then the last, which is empty
    )
    size: Array  # the number of event times


class Trial(NamedTuple):
    """At each event time. Curves are the effect and the survival without and with treatment."""

    values: Array  # (slots, 3)
    se: Array
    sizes: Array  # (slots, 2): the effective numbers at risk without and with treatment
    weights: Array  # (slots, 3): the least, the mean and the largest
    peak: Array  # each subject's largest weight


@jax.jit
def log_weights(
    cohort: Cohort, causes: tuple, fits: tuple, entry: Array
) -> tuple[Array, Array, Array]:
    """The parts of `log W(row, t-) = offset[row] + loadings[row] @ curves[t]`."""
    gained, offset = entry, entry
    for cause, fit in zip(causes, fits, strict=True):
        begun, ended = ((fit.loadings * fit.curves[k]).sum(axis=1) for k in cause.sets[2:4])
        gained, offset = gained + ended - begun + fit.jumps, offset - begun
    loadings = jnp.hstack([fit.loadings for fit in fits])
    curves = jnp.hstack([fit.curves[k] for fit, k in zip(fits, cohort.passed, strict=True)])
    return offset + cohort.histories.earlier(gained), loadings, curves


class Drivers(NamedTuple):
    """What the models of treatment and censoring are fitted on."""

    x: Any
    causes: tuple[Cause, Cause]
    windows: tuple  # for each cause, if its model is additive
    entry: tuple | None  # if some enter on treatment: the two designs, and the first rows


def weights(drivers: Drivers, cohort: Cohort, counts: Any) -> tuple[tuple[Intensity, ...], tuple]:
    """The fitted intensities and the log weights, with each subject counted so many times."""
    rows, fits = counts[cohort.subject], ()
    for cause, window in zip(drivers.causes, drivers.windows, strict=True):
        args = drivers.x, rows, cause
        fit = by_cox(*args) if window is None else by_aalen(*args, window)
        fits += (_if_it_occurs(fit, rows, cause.sets),)
    entry = 0 * rows
    if drivers.entry is not None:
        entry = at_entry(*drivers.entry[:2], rows * drivers.entry[2], cohort.treated)
    return fits, log_weights(cohort, drivers.causes, fits, entry)


@jax.jit
def _if_it_occurs(fit: Intensity, rows: Array, sets: RiskSets) -> Intensity:
    """A cause that never occurs needs no weights."""
    return choose((rows * sets.event).any(), fit, jax.tree.map(jnp.zeros_like, fit))


@partial(jax.jit, static_argnums=4)
def trial(cohort: Cohort, counts: Array, log: tuple, cap: Array, errors: bool) -> Trial:
    """Weighted Nelson-Aalen steps in each arm. A pass over the subjects serves each event time."""
    (offset, loadings, curves), sets, dtype = log, cohort.sets, counts.dtype

    kept = sets.last, sets.slot, cohort.treated, offset
    rows = jnp.column_stack([*(x.astype(dtype) for x in kept), loadings])

    def arrive(k: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        """Make the rows that begin at this time their subjects' current ones."""

        def enter(carry: tuple[Array, Array]) -> tuple[Array, Array]:
            row = cohort.arrivals[carry[0]]
            return carry[0] + 1, carry[1].at[:, cohort.subject[row]].set(rows[row])

        def due(carry: tuple[Array, Array]) -> Array:
            row = cohort.arrivals[carry[0]]
            return (sets.first[row] <= k) & (k < sets.last[row])

        return lax.while_loop(due, enter, carry)

    def advance(k: Array, state: tuple) -> tuple:
        current, influence, peak, table = state
        current = arrive(k, current)
        last, slot, treated, log, *loads = current[1]
        present, fails = (k < last) & (counts > 0), slot == k
        log += sum(x * curve for x, curve in zip(loads, curves[k], strict=True))
        weight = jnp.where(present, jnp.minimum(jnp.exp(log), cap), 0)
        arms = [counts * present * (treated == arm) for arm in (0, 1)]
        terms = [arm * x for x in (weight, weight * fails, weight**2, 1) for arm in arms]
        at_risk, failing, squares, number = jnp.stack(sums_of(terms)).reshape(4, 2)
        filled, safe = at_risk > 0, jnp.where(at_risk > 0, at_risk, 1)
        # An empty arm takes the other's step, so that the effect stands still.
        source = jnp.where(filled, jnp.arange(2), 1 - jnp.arange(2))
        step = (failing / safe)[source]
        # A small arm may be wiped out and fill again, which must not end its curve.
        wiped = step > 1 - 100 * jnp.finfo(dtype).eps
        left = jnp.where(wiped, jnp.exp(-1.0), 1 - step)
        variance = jnp.zeros(3, dtype)
        if errors:
            own = [terms[j] * (fails - failing[j] / safe[j]) / safe[j] for j in (0, 1)]
            change = [jnp.where(filled[j], own[j], own[1 - j]) for j in (0, 1)]
            moves = change[1] - change[0], change[0] / left[0], change[1] / left[1]
            influence = [x + move for x, move in zip(influence, moves, strict=True)]
            variance = jnp.stack(sums_of([x**2 for x in influence]))
        sizes, mean = at_risk**2 / jnp.where(filled, squares, 1), at_risk.sum() / number.sum()
        spread = jnp.where(present, weight, jnp.inf).min(), mean, weight.max()
        line = jnp.hstack([step[1] - step[0], jnp.log(left), variance, sizes, *spread])
        return current, influence, jnp.maximum(peak, weight), table.at[k].set(line)

    nobody = jnp.array(0), jnp.zeros((rows.shape[1], len(counts)), dtype)
    blank = [0 * counts] * 3, 0 * counts, jnp.zeros((len(curves), 11), dtype)
    _, _, peak, table = lax.fori_loop(0, cohort.size, advance, (nobody, *blank))
    sums = jnp.cumsum(table[:, :3], axis=0)
    values = sums.at[:, 1:].set(jnp.exp(sums[:, 1:]))
    se = root_of(table[:, 3:6]) * values.at[:, 0].set(1)
    return Trial(values, se, table[:, 6:8], table[:, 8:], peak)
