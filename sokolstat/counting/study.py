"""A cohort's rows, checked and laid out for the reweighting."""

from typing import Any, NamedTuple

import numpy as np

from sokolstat.core import frames
from sokolstat.core.loops import roomy
from sokolstat.counting.intervals import Histories, RiskSets, read, refuse_rows
from sokolstat.counting.reweighting import Cause, Cohort

MOST_WORK = 1e11  # subjects times event times


class Study(NamedTuple):
    x: np.ndarray  # the covariates and then the treatment, in padded rows by subject and time
    stop: np.ndarray
    subject: np.ndarray  # the padding belongs to one of its own, which is the last
    first: np.ndarray  # the subjects' first rows
    causes: tuple[Cause, Cause]
    cohort: Cohort
    ends: np.ndarray  # the last time at risk without and with treatment
    at_entry: tuple[np.ndarray, np.ndarray]  # treatment's covariates, and a spline of the start
    rows: np.ndarray  # the positions in the data as given
    names: tuple
    labels: np.ndarray  # of the subjects


def _indicator(table: frames.Columns, key: Any, role: str) -> np.ndarray:
    if key not in table:
        raise ValueError(f"{role}={key!r} must be a column of the data, which has {list(table)}.")
    values = frames.numbers(table[key], f"The column {key!r}")
    refuse_rows((values != 0) & (values != 1), f"{role} must be 0 or 1, but is not in {{}}.")
    return values == 1


def lay_out(
    data: Any, roles: dict, treated: Any, censored: Any, drivers: list[list], dtype: Any
) -> Study:
    """`drivers` holds the covariates of treatment and those of censoring."""
    if (table := frames.columns(data, "data")) is None:
        raise ValueError("data must be a data frame, or a dictionary of columns.")
    if not all(
        isinstance(x, str) for x in (*roles.values(), treated, "" if censored is None else censored)
    ):
        raise ValueError(f"Give {', '.join(roles)}, treated and censored as the names of columns.")
    names = list(dict.fromkeys([*drivers[0], *drivers[1]]))
    if clash := set(names) & {treated, censored, roles["event"], roles["stop"]}:
        raise ValueError(
            f"{sorted(clash)} tell how a row ends or its treatment, so are no covariates."
        )
    on = _indicator(table, treated, "treated")
    rows, _ = read(table, dtype, covariates=[*names, treated], **roles)
    start, stop, subject, event = rows.start, rows.stop, rows.subject, rows.event == 1
    order = np.lexsort((start, subject))
    order = order[(start < stop)[order]]
    last, following = np.zeros(len(stop), bool), np.arange(len(stop))
    last[order] = np.append(subject[order][1:] != subject[order][:-1], True)
    following[order[:-1]] = np.where(last[order[:-1]], order[:-1], order[1:])
    begins = ~on & on[following]
    lost = (
        last & ~event & (stop < stop.max())
        if censored is None
        else _indicator(table, censored, "censored")
    )

    refuse_rows(
        on & ~on[following], "Treatment stops after {}. It must stay 1 once it has started."
    )
    refuse_rows(
        begins & (start[following] > stop),
        "Treatment starts in a gap after {}, at an unknown time.",
    )
    refuse_rows(
        event & ~last, "A subject goes on after its event in {}. Keep only its first event."
    )
    refuse_rows(lost & (~last | event), "censored must mark last rows without an event, unlike {}.")
    if not event.any() or on[order].all() or not on[order].any():
        raise ValueError("There must be events, and rows both with and without treatment.")
    times = np.unique(stop[event])
    if (work := len(times) * last.sum()) > MOST_WORK:
        raise ValueError(
            f"Subjects times event times is {work:.3g}, above {MOST_WORK:.0e}. Round the times."
        )

    size = roomy(len(order) + 1)

    def padded(column: np.ndarray, fill: Any) -> np.ndarray:
        rest = np.full((size - len(order), *column.shape[1:]), fill, column.dtype)
        return np.concatenate([column[order], rest])

    ends = np.array([stop[order][on[order] == arm].max() for arm in (False, True)])
    if times[0] > ends.min():
        raise ValueError("No event occurs before follow-up ends in one arm, so nothing compares.")
    labels = table[roles["subject"]][order][last[order]]
    x, start, stop = (
        padded(rows.x, rows.x[order[0]]),
        padded(start, start.min()),
        padded(stop, start.min()),
    )
    on, begins, lost, event, last = (
        padded(mask, False) for mask in (on, begins, lost, event, last)
    )
    real, subject = np.arange(size) < len(order), np.cumsum(last) - last

    def cause(occurs: np.ndarray, exposed: np.ndarray, leaving: np.ndarray, keys: list) -> Cause:
        sets = RiskSets.of(start, stop, occurs).leaving(leaving, stop)
        seen = x[exposed & (sets.first < sets.last)]
        varies = np.ptp(seen, axis=0) > 0 if len(seen) else False
        return Cause(sets, exposed, np.array([key in keys for key in [*names, treated]]) & varies)  # pyright: ignore

    # At a tied time the event comes first, then censoring, then treatment. An arm in which nobody
    # is censored has no such intensity.
    causes = (
        cause(begins, real & ~on, last, drivers[0]),
        cause(lost, real & np.isin(on, on[lost]), event, [*drivers[1], treated]),
    )
    first = real & np.append(True, last[:-1])
    knots = np.quantile(start[first], np.linspace(0, 1, 6), method="lower")
    timing = np.clip(start[:, None], knots[:-1], knots[1:])
    cohort = _cohort(times, start, stop, event, subject, on, causes)
    return Study(
        x,
        stop,
        subject,
        first,
        causes,
        cohort,
        ends,
        (x[:, : len(set(drivers[0]))], timing),
        np.resize(order, size),
        (*names, treated),
        labels,
    )


def _cohort(
    times: Any, start: Any, stop: Any, event: Any, subject: Any, on: Any, causes: tuple
) -> Cohort:
    size = len(stop)
    first, last = np.searchsorted(times, [start, stop], "right").astype(np.int32)
    slots = np.append(times, np.full(size - len(times), np.inf))
    sets = RiskSets(slots, np.arange(size), first, last, np.where(event, last - 1, size))  # pyright: ignore
    met = np.flatnonzero(first < last)
    arrivals = np.append(met[np.argsort(first[met])], np.full(size - len(met), size - 1))
    passed = tuple(np.searchsorted(cause.sets.times, slots) for cause in causes)
    histories = Histories(np.arange(size), np.searchsorted(subject, subject))  # pyright: ignore
    return Cohort(histories, on, sets, passed, subject, arrivals, np.array(len(times)))  # pyright: ignore
