"""A treatment's causal effect on the time to an event, by reweighting to a randomised trial."""

import warnings
from typing import Any, NamedTuple

import equinox as eqx
import jax
import numpy as np
from jax import Array
from jax.tree_util import Partial

from sokolstat.core.batching import run_keyed
from sokolstat.core.loops import roomy
from sokolstat.core.options import count, positive, require_choice, require_key
from sokolstat.core.precision import as_float, require, working_dtype
from sokolstat.core.report import Report, Summary, Table, counted, labels
from sokolstat.core.resampling import unit_counts
from sokolstat.core.status import FitError, Status, first_failure
from sokolstat.counting import reweighting
from sokolstat.counting.curves import Curves, Steps
from sokolstat.counting.proportional import explain
from sokolstat.counting.reweighting import Cohort, Drivers, Intensity, Trial
from sokolstat.counting.study import Study, lay_out

CAUSES = "treatment", "censoring"
FEWEST = 5
EXTREME = 20.0  # a weight, or the factor by which treatment is rarer for some than for most


class Arms(NamedTuple):
    effect: Curves  # the cumulative hazard with treatment, less that without
    untreated: Curves  # survival if nobody were ever treated
    treated: Curves  # and if all were from the outset


class Diagnostics(NamedTuple):
    """The weights of those at risk at each event time, and each subject's largest."""

    times: np.ndarray
    least: np.ndarray
    mean: np.ndarray  # near one, if the models are right
    largest: np.ndarray
    effective_sizes: np.ndarray  # without and with treatment
    subjects: np.ndarray
    peaks: np.ndarray
    positivity: float  # the least fitted intensity of treatment, over the marginal one


class TreatmentEffect(Report):
    """The `effect` and the survival curves of a randomised trial, and the `naive` ones."""

    effect: Curves
    untreated: Curves
    treated: Curves
    naive: Arms
    weights: Diagnostics
    coefficients: np.ndarray  # (treatment and censoring, covariates)
    names: tuple = eqx.field(static=True)
    facts: tuple = eqx.field(static=True)

    def __repr__(self) -> str:
        return f"TreatmentEffect({len(self.weights.subjects)} subjects)"

    def _table(self, times: np.ndarray) -> Table:
        columns: dict[str, Any] = {"time": times}
        for name, naive in self.naive._asdict().items():
            found = getattr(self, name).at(times)
            columns |= {
                name: found.estimate,
                f"{name}_lower": found.lower,
                f"{name}_upper": found.upper,
            }
            columns[f"naive_{name}"] = naive.at(times).estimate
        return Table(**columns)

    def to_frame(self, backend: Any = "pandas") -> Any:
        """Every curve at every event time, with 95% limits."""
        return self._table(self.weights.times).to_frame(backend)

    def summary(self) -> Summary:
        weights, end = self.weights, float(self.effect.steps.end)
        both = weights.times <= end
        times = np.unique(np.quantile(weights.times[both], [0.25, 0.5, 0.75, 1], method="lower"))
        shown = self._table(times).columns.items()
        table = Table(**{key: x for key, x in shown if "treated_" not in key})
        worst = weights.peaks.argmax()
        notes = [
            "effect is the cumulative hazard with treatment less that without; untreated and "
            f"treated are survival. {self.effect.note} Limits are pointwise at 95%.",
            f"Weights run from {weights.least.min():.3g} to {weights.largest.max():.3g}, and their "
            f"mean from {weights.mean.min():.3g} to {weights.mean.max():.3g}.",
            "The effect is causal only if the covariates hold every common cause of treatment or "
            "censoring and the event.",
        ]
        if weights.peaks[worst] > EXTREME:
            notes.append(
                f"Extreme weights: {(weights.peaks > EXTREME).sum()} subjects exceed {EXTREME:g}, "
                f"most of all {weights.subjects[worst]}. Check the models, or try truncate=."
            )
        if np.abs(np.log(weights.mean)).max() > np.log(1.5):
            notes.append("The mean weight should stay near one. Far from it, doubt the models.")
        if len(thin := weights.times[both & (weights.effective_sizes.min(axis=1) < FEWEST)]):
            notes.append(
                f"At {counted(len(thin), 'event time')}, the last at {thin[-1]:.4g}, an arm has "
                f"effectively fewer than {FEWEST} at risk. Steps there are unreliable, and so are "
                "their errors."
            )
        if weights.positivity < 1 / EXTREME:
            notes.append(
                f"Positivity is doubtful: some start treatment at {weights.positivity:.2g} times "
                "the usual rate, so the data say little of their fate under it."
            )
        if skipped := int(np.asarray(self.effect.singular)[: len(both)][both].sum()):
            notes.append(
                f"At {counted(skipped, 'event time')} one arm is empty, and takes the other's "
                "hazard."
            )
        return Summary(
            "Effect of treatment, reweighted to a randomised trial", self.facts, table, notes
        )


def treatment_effect(
    data: Any,
    *,
    covariates: Any,
    subject: str = "subject",
    start: str = "start",
    stop: str = "stop",
    event: str = "event",
    treated: str = "treated",
    censored: str | None = None,
    censoring_covariates: Any = None,
    model: str = "cox",
    bandwidth: Any = None,
    truncate: Any = np.inf,
    bootstrap: int = 0,
    key: Array | None = None,
) -> TreatmentEffect:
    """Estimate what treatment does to the event's hazard, when health drives both over time.

    The intensities of starting treatment and of censoring are fitted on the covariates. Each
    subject is then weighted, at every event time, to a trial in which neither depends on them. It
    cannot be traced. Memory is linear in the rows, and time in subjects times event times.

    Args:
        data: a frame with a row for each interval `(start, stop]` of each subject.
        covariates: the columns that drive treatment. Their values must hold from the row's start.
        treated: the column that is 1 in the rows during which the subject is on treatment.
        censored: the column that marks those who drop out at the row's stop. By default these are
            all who leave without an event before the study's last time.
        censoring_covariates: those that drive censoring, if they differ. Treatment is added.
        model: of the two intensities, "cox" or "additive".
        bandwidth: the additive model compares rates within this time of a treatment's start; by
            default 0.15 of the follow-up.
        truncate: a largest weight. It trades variance for bias.
        bootstrap: how many resamples of the subjects give the errors, with the weights refitted.
            By default the errors are a sandwich that takes the weights as known.
        key: the random key that the bootstrap needs.

    >>> import jax
    >>> cohort = ss.counting.simulate_cohort(2000, key=jax.random.key(0))
    >>> found = ss.counting.treatment_effect(cohort, covariates="ill")
    >>> print(found.effect.at(2.0).upper < 0, found.naive.effect.at(2.0).upper < 0)
    True False
    """
    require_choice(model, "model", ("cox", "additive"))
    if count(bootstrap, "bootstrap", 0):
        count(bootstrap, "bootstrap", 2)
        require_key(key, "The bootstrap")
    if bandwidth is not None and model == "cox":
        raise ValueError('bandwidth goes with model="additive".')
    dtype = working_dtype(None)
    require(
        cap := as_float(truncate, "truncate", dtype), "truncate", lambda x: x >= 1, "at least 1"
    )
    drivers = [covariates, covariates if censoring_covariates is None else censoring_covariates]
    drivers = [[x] if isinstance(x, str) else list(x) for x in drivers]
    roles = {"subject": subject, "start": start, "stop": stop, "event": event}
    study = lay_out(data, roles, treated, censored, drivers, dtype)
    bandwidth = (
        0.15 * np.ptp(study.stop) if bandwidth is None else positive(bandwidth, "bandwidth", dtype)
    )

    everyone = (np.arange(roomy(len(study.labels) + 1)) < len(study.labels)).astype(dtype)
    design = _design(study, bandwidth if model == "additive" else None)
    fits, log = reweighting.weights(design, study.cohort, everyone)
    _require_fitted(study, fits, everyone, model)
    found = jax.device_get(reweighting.trial(study.cohort, everyone, log, cap, True))
    if not np.isfinite(found.values).all():
        raise FitError(
            Status.NOT_FINITE, found, "Some weights overflow. Check the covariates for outliers."
        )
    _require_compared(study, found)
    plain = tuple(np.zeros(x.shape, dtype) for x in log)
    naive = jax.device_get(reweighting.trial(study.cohort, everyone, plain, cap, True))
    note = "Standard errors are robust by subject, and take the weights as known."
    if bootstrap:
        refit = Partial(_resampled, design, study.cohort, everyone, cap)
        draws, statuses = run_keyed(refit, key, bootstrap, label="bootstrap", width=1)  # pyright: ignore
        found, note = _bootstrapped(found, draws[statuses == 0], bootstrap)

    size = int(study.cohort.size)
    times, subjects = study.cohort.sets.times[:size], len(study.labels)
    spread = *found.weights[:size].T, found.sizes[:size], study.labels, found.peak[:subjects]
    return TreatmentEffect(
        *_arms(study, found, note),
        _arms(study, naive, "Standard errors are robust by subject."),
        Diagnostics(times, *spread, _positivity(study, fits[0])),  # pyright: ignore
        np.array([fit.coefficients for fit in fits]),
        study.names,
        _facts(study, model),
    )


def _design(study: Study, bandwidth: Any) -> Drivers:
    windows = tuple(
        None
        if bandwidth is None
        else np.searchsorted(cause.sets.times, study.stop + np.array([[-1], [1]]) * bandwidth)
        for cause in study.causes
    )
    entry = (*study.at_entry, study.first) if study.cohort.treated[study.first].any() else None
    return Drivers(study.x, study.causes, windows, entry)


def _resampled(drivers: Drivers, cohort: Cohort, everyone: Array, cap: Array, key: Array) -> tuple:
    counts = unit_counts(key, everyone > 0).astype(everyone.dtype)
    fits, log = reweighting.weights(drivers, cohort, counts)
    status = first_failure(*(fit.status for fit in fits))
    return reweighting.trial(cohort, counts, log, cap, False).values, status


def _require_fitted(
    study: Study, fits: tuple[Intensity, ...], counts: np.ndarray, model: str
) -> None:
    for name, cause, fit in zip(CAUSES, study.causes, fits, strict=True):
        if not (status := Status(int(fit.status))):
            continue
        if model == "additive":
            who = study.labels[study.subject[~np.isfinite(np.asarray(fit.jumps))]].tolist()
            why = (
                f"Its rate is not positive for subjects {who[:8]}. Widen bandwidth=, or use Cox's."
            )
        else:
            used = np.asarray(cause.used)
            problem = reweighting.partial_likelihood(study.x[:, used], counts[study.subject], cause)  # pyright: ignore
            why = explain(
                problem, np.asarray(fit.coefficients)[used], labels(study.names)[used], study.rows
            )
        raise FitError(status, None, f"The model of {name} failed. {why}")


def _require_compared(study: Study, found: Trial) -> None:
    """While an arm is empty it takes the other's hazard, which must matter less than the noise."""
    times = study.cohort.sets.times[
        : np.searchsorted(study.cohort.sets.times, study.ends.min(), "right")
    ]
    empty = (found.sizes[: len(times)] == 0).any(axis=1)
    middle = int(np.median(np.flatnonzero(~empty))) if not empty.all() else len(times) - 1
    steps = -np.diff(np.log(found.values[: middle + 1, 1]), prepend=0)
    if steps[early := empty[: middle + 1]].sum() > 2 * found.se[middle, 0]:
        raise FitError(
            Status.NOT_IDENTIFIED,
            found,
            f"At {counted(early.sum(), 'event time')} up to {times[: middle + 1][early][-1]:.4g}, "
            "everyone at risk is in one arm, so the effect until then is unknown. Start follow-up "
            "after that time.",
        )


def _bootstrapped(found: Trial, draws: np.ndarray, replicates: int) -> tuple[Trial, str]:
    if len(draws) < max(replicates / 2, 2):
        raise FitError(
            Status.NOT_IDENTIFIED,
            found,
            f"Only {len(draws)} of {replicates} resamples could be fitted.",
        )
    if failed := replicates - len(draws):
        warnings.warn(f"{failed} of {replicates} bootstrap refits failed.", stacklevel=3)
    note = f"Standard errors are from {len(draws)} resamples, each with its own weights."
    return found._replace(se=np.std(draws, axis=0, ddof=1)), note


def _arms(study: Study, found: Trial, note: str) -> Arms:
    def curve(j: int, name: str, title: str, end: float, sizes: Any) -> Curves:
        times = np.where(study.cohort.sets.times <= end, study.cohort.sets.times, np.inf)
        steps = Steps(times, found.values[:, j : j + 1], found.se[:, j : j + 1], np.array(end))  # pyright: ignore
        skipped = (sizes == 0).any(axis=1) & (j == 0)
        return Curves(
            first_failure(), steps, sizes.sum(axis=1), skipped, (name,), title, j > 0, note
        )

    return Arms(
        curve(0, "effect", "Cumulative effect of treatment", study.ends.min(), found.sizes),
        curve(1, "survival", "Survival without treatment", study.ends[0], found.sizes[:, :1]),
        curve(2, "survival", "Survival with treatment", study.ends[1], found.sizes[:, 1:]),
    )


def _positivity(study: Study, fit: Intensity) -> float:
    """Over the rows in which treatment could start, with the intensities over all of follow-up."""
    cause = study.causes[0]
    totals = (np.asarray(fit.loadings) * np.asarray(fit.curves)[-1])[
        cause.exposed & (cause.sets.first < cause.sets.last)
    ]
    return float(np.min(totals[:, :-1].sum(axis=1) / -totals[:, -1], initial=1))


def _facts(study: Study, model: str) -> tuple[str, ...]:
    started, lost = (int(cause.sets.event.sum()) for cause in study.causes)
    entered = int(study.cohort.treated[study.first].sum())
    names = labels(study.names)
    return (
        f"{len(study.labels)} subjects: {entered} entered on treatment, {started} started it, "
        f"{lost} were censored and {int(study.cohort.sets.event.sum())} had the event.",
        *(
            f"{model.title()} model of {name} on {', '.join(names[cause.used]) or 'time alone'}."
            for name, cause in zip(CAUSES, study.causes, strict=True)
        ),
    )
