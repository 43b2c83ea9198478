"""Cox's proportional hazards model."""

import dataclasses
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from sokolstat.core import frames
from sokolstat.core.loops import is_traced
from sokolstat.core.options import require_choice
from sokolstat.core.padding import extended, padded_rows
from sokolstat.core.parameters import flatten, relabelled
from sokolstat.core.precision import as_float, require, working_dtype
from sokolstat.core.report import Summary, Table, labels, listed
from sokolstat.core.status import FitError, Status, first_failure, peek
from sokolstat.core.table import column_names, like_training
from sokolstat.counting.intervals import RiskSets, read
from sokolstat.estimation import Estimate, calling
from sokolstat.estimation.coupled import Coupled
from sokolstat.estimation.fitting import Task
from sokolstat.solvers.damped import Box, Limits, Minimum

MOST_COVARIATES = 500


class PartialLikelihood(Coupled):
    x: Array
    sets: RiskSets
    efron: Any
    sound: Any  # whether the rows are
    subject: Array | None = None

    def valid(self) -> Array:
        return self.sound & (self.weights * self.sets.event > 0).any()

    def arrays(self) -> dict[Any, Any]:
        return {"X": self.x, "event": self.sets.slot}

    def padded(self) -> PartialLikelihood:
        size = padded_rows(self, self.rows, 8 * self.x.shape[1])
        if size is None:
            return self
        weights, x = extended(self.weights, size, 0), extended(self.x, size)
        return PartialLikelihood(weights, x, self.sets.padded(size), self.efron, self.sound)  # pyright: ignore

    def scores_of(self, theta: Array) -> tuple[Array, Array]:
        """The rows' log risks, less a constant that keeps them from overflowing; and that."""
        centre = lax.stop_gradient(self.x.mean(axis=0))
        counted = (self.weights > 0) & (self.sets.first < self.sets.last)
        scores = (self.x - centre) @ theta
        top = lax.stop_gradient(jnp.where(counted, scores, -jnp.inf).max())
        return jnp.where(counted, scores - top, 0), centre @ theta + top

    def slots(self, scores: Array, weights: Array) -> tuple[Array, Array]:
        """Each slot's weight and total risk. In Efron's rule, tied rows leave by equal shares."""
        sets, risks = self.sets, weights * jnp.exp(scores)
        tied, weight, risk = (
            sets.failing(x)[sets.head] for x in (1.0 * (weights > 0), weights, risks)
        )
        step, tied = (
            (jnp.arange(len(tied)) - sets.head).astype(weights.dtype),
            tied.astype(weights.dtype),
        )
        real, tied = step < tied, jnp.maximum(tied, 1)
        totals = sets.at_risk(risks) - self.efron * step / tied * risk
        return real * weight / tied, jnp.where(real, totals, 1)

    def losses(self, theta: Array, weights: Array) -> Array:
        scores = self.scores_of(theta)[0]
        weight, risk = self.slots(scores, weights)
        return weight * jnp.log(risk) - weights * self.sets.event * scores

    def minimise(
        self, start: Array, box: Box | None, limits: Limits, *, careful: bool, record: int = 0
    ) -> Minimum:
        found = super().minimise(start, box, limits, careful=careful, record=record)
        scores = self.scores_of(found.x)[0]
        weight, risk = self.slots(scores, self.weights)
        # A sum over those at risk is what remains when the later entries are taken away.
        later = self.sets._replace(first=0 * self.sets.first).at_risk(
            self.weights * jnp.exp(scores)
        )
        exact = (weight == 0) | (later * jnp.finfo(risk.dtype).eps ** 0.65 < risk)
        return found._replace(status=first_failure(found.status, (exact, Status.NOT_CONVERGED)))


class CoxFit(Estimate):
    """Log hazard ratios, with all that a likelihood fit offers."""

    @property
    def null_loglik(self) -> Array:
        problem = self._fitted().task.problem.padded()
        return -eqx.filter_jit(PartialLikelihood.value)(problem, 0 * self.params)

    @property
    def bic(self) -> Array:
        """The events count as the observations, as in R."""
        self._require_data()
        problem = self.task.problem
        weights, slot = (
            x if is_traced(x) else np.asarray(x) for x in (problem.weights, problem.sets.slot)
        )
        events = (weights * (slot < problem.rows)).sum(axis=-1)
        return jnp.log(events) * self._dimension - 2 * self.loglik

    def robust(self, kind: str | None = None, *, cluster: Any = None, **options: Any) -> Estimate:
        """The same fit with a sandwich, clustered by the subjects unless `cluster` is given."""
        if cluster is None and kind in (None, "HC0", "HC1") and not options:
            cluster = self.task.problem.subject
        return super().robust(kind, cluster=cluster, **options)

    def baseline(self, x: Any = 0.0) -> Table:
        """The cumulative hazard and the survival at each event time, for the covariates `x`."""
        self._require_one()
        if (keys := frames.row_labels(x)) and x.ndim == 1:
            x = frames.vector(x, "x")[frames.positions(keys, self.names, "x")]
        if hasattr(x, "columns"):
            row = like_training(x, self.names, len(self.names), self.params.dtype)
            x = row[0] if len(row) == 1 else row
        x = self.layout.spread(x, np.nan, "x", self.params.dtype)
        require(as_float(x, "x", x.dtype), "x", np.isfinite, "given for every covariate")
        problem = self._fitted().task.problem.padded()
        hazard = np.asarray(_cumulative_hazard(problem, self.params, x))
        times = np.asarray(problem.sets.times)
        last = np.isfinite(times) & (times < np.append(times[1:], np.inf))
        return Table(time=times[last], hazard=hazard[last], survival=np.exp(-hazard[last]))

    def summary(self) -> Summary:
        found, problem = super().summary(), self.task.problem
        columns, (lower, upper) = found.table.columns, np.array(self.confint())
        with np.errstate(over="ignore"):
            ratios = np.exp([columns["estimate"], lower, upper])
        table = Table(**columns, hazard_ratio=ratios[0], lower=ratios[1], upper=ratios[2])
        rule = "Efron" if problem.efron else "Breslow"
        events = f"{np.isfinite(problem.sets.times).sum()} events; ties by {rule}'s rule."
        notes = [*found.notes, "The limits are those of the hazard ratio, at 95%."]
        return dataclasses.replace(
            found, title="Cox model", facts=[events, *found.facts], table=table, notes=notes
        )


@jax.jit
def _cumulative_hazard(problem: PartialLikelihood, theta: Array, x: Array) -> Array:
    scores, shift = problem.scores_of(theta)
    return jnp.cumsum(jnp.divide(*problem.slots(scores, problem.weights))) * jnp.exp(
        x @ theta - shift
    )


def cox(
    X: Any,
    *,
    stop: Any,
    event: Any,
    start: Any = None,
    weights: Any = None,
    subject: Any = None,
    ties: str = "efron",
    tolerance: Any = calling.TOLERANCE,
    dtype: DTypeLike | None = None,
    throw: bool = True,
) -> CoxFit:
    """Maximise the partial likelihood of the intensity `h(t) exp(X b)`, on rows `(start, stop]`.

    The estimates are differentiable in X and positive weights.

    Args:
        X: the covariates. Columns that another argument names are not used.
        weights: frequencies, except in a sandwich, where they are sampling weights. Efron's rule
            counts a weighted row as one tie, as in R.
        subject: labels. With them the covariance is a sandwich over the G subjects, which is
            `G / (G - 1)` times R's. Without, it is the inverse information.
        ties: "efron" or "breslow".

    The other arguments are those of `nelson_aalen`.

    >>> fit = ss.counting.cox([1, 0, 1, 0], stop=[1, 2, 3, 4], event=[1, 1, 1, 0])
    >>> print(fit.params.round(3))
    [0.941]
    """
    require_choice(ties, "ties", ("efron", "breslow"))
    roles = {"start": start, "stop": stop, "event": event, "weights": weights, "subject": subject}
    rows, names = read(X, dtype := working_dtype(dtype), covariates=True, **roles)
    if (p := rows.x.shape[1]) > MOST_COVARIATES:
        raise ValueError(f"X has {p} columns, and the limit is {MOST_COVARIATES}.")
    if not is_traced(rows.event, rows.weights) and not np.any(rows.event * rows.weights):
        raise ValueError("There are no events, so there is nothing to fit.")
    sound = rows.valid() if is_traced(rows) else np.True_
    fields = (
        rows.weights,
        rows.x,
        rows.risk_sets(),
        np.asarray(ties == "efron"),
        sound,
        rows.subject,
    )
    problem = jax.device_put(PartialLikelihood(*fields), may_alias=False)
    theta, layout = flatten(np.zeros(p, dtype), "start", dtype)
    task = Task(problem, theta, None, calling.settings_of(tolerance, 200, dtype))
    layout = relabelled(layout, tuple(names := labels(column_names(names, p))))
    try:
        fit = calling.run(CoxFit, task, layout, None, 0, throw, frames.row_keys(X, stop))
    except FitError as error:
        if is_traced(task):
            raise
        cause = explain(problem, error.result.outcome.theta, names, np.arange(len(rows.x)))
        raise FitError(error.status, error.result, cause) from None
    return fit if rows.subject is None or peek(fit.status) else fit.robust()  # pyright: ignore


def explain(problem: PartialLikelihood, theta: Any, names: np.ndarray, given: np.ndarray) -> str:
    """Why the partial likelihood has no maximum. `given` holds the rows' numbers for the user."""
    information = np.asarray(jax.jit(jax.hessian(problem.value))(0 * theta))
    x, weights = np.asarray(problem.x), np.asarray(problem.weights * problem.sets.event)
    spread = x.std(axis=0) + (np.ptp(x, axis=0) == 0)
    values, vectors = np.linalg.eigh(information / np.outer(spread, spread) / weights.sum())
    flat = np.linalg.norm(vectors[:, values < np.finfo(x.dtype).eps ** 0.6], axis=1) > 0.01
    if flat.any():
        return (
            f"Among those at risk, the columns {names[flat].tolist()} are constant or collinear, "
            "so their effects cannot be told from the baseline hazard or each other. Remove one."
        )
    reach = np.abs(np.asarray(theta)) * np.ptp(x, axis=0)
    culprits = reach >= min(0.3 * reach.max(), 12)
    risks = x[:, culprits] @ np.asarray(theta)[culprits]
    below = given[
        (weights == 0) & np.asarray(problem.observed()) & (risks < risks[weights > 0].min())
    ]
    rows = (
        f"rows {listed(below)} have no event"
        if len(below)
        else f"the events in rows {listed(given[weights > 0])} strike those at highest risk"
    )
    return (
        f"The columns {names[culprits].tolist()} separate the events perfectly, or nearly: {rows}. "
        "The hazard ratio is then zero or infinite. Merge levels, or remove the column."
    )
