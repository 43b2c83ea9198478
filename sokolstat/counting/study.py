"""A cohort's rows, checked and laid out for the reweighting."""

from typing import Any, NamedTuple

import numpy as np

from sokolstat.core import frames
from sokolstat.core.loops import roomy
from sokolstat.counting.intervals import Histories, Intervals, RiskSets, read, refuse_rows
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


class _Rows(NamedTuple):
    """The intervals, and what happens in each."""

    x: np.ndarray
    start: np.ndarray
    stop: np.ndarray
    on: np.ndarray  # treatment
    begins: np.ndarray  # treatment starts as the row ends
    lost: np.ndarray  # to censoring
    event: np.ndarray
    last: np.ndarray  # of its subject


def lay_out(
    data: Any, roles: dict, treated: Any, censored: Any, drivers: list[list], dtype: Any
) -> Study:
    """`drivers` holds the covariates of treatment and those of censoring."""
    if (table := frames.columns(data, "data")) is None:
        raise ValueError("data must be a data frame, or a dictionary of columns.")
    names = _column_names(roles, treated, censored, drivers)
    on = _indicator(table, treated, "treated")
    intervals, _ = read(table, dtype, covariates=list(names), **roles)
    lost = None if censored is None else _indicator(table, censored, "censored")
    given, order = _follow(intervals, on, lost)
    if censored is None and "censored" in table.keys() - {*names, *roles.values()}:
        refuse_rows(
            given.lost & (table["censored"] == 0),
            'Subjects leave early in {}, where the column "censored" is 0. Give '
            'censored="censored" if their follow-up ended as planned, or else drop that column.',
        )
    times, ends = _horizon(given, order)

    rows = _padded(given, order)
    real = np.arange(len(rows.stop)) < len(order)
    subject, first = np.cumsum(rows.last) - rows.last, real & np.append(True, rows.last[:-1])
    causes = _causes(rows, real, names, drivers)
    knots = np.quantile(rows.start[first], np.linspace(0, 1, 6), method="lower")
    timing = np.clip(rows.start[:, None], knots[:-1], knots[1:])
    return Study(
        x=rows.x,
        stop=rows.stop,
        subject=subject,
        first=first,
        causes=causes,
        cohort=_cohort(times, rows, subject, causes),
        ends=ends,
        at_entry=(rows.x[:, : len(set(drivers[0]))], timing),
        rows=np.resize(order, len(real)),
        names=names,
        labels=table[roles["subject"]][order][given.last[order]],
    )


def _column_names(roles: dict, treated: Any, censored: Any, drivers: list[list]) -> tuple:
    """The covariates, each once, and then the treatment."""
    keys = (*roles.values(), treated, "" if censored is None else censored)
    if not all(isinstance(key, str) for key in keys):
        raise ValueError(f"Give {', '.join(roles)}, treated and censored as the names of columns.")
    names = list(dict.fromkeys([*drivers[0], *drivers[1]]))
    if clash := set(names) & {treated, censored, roles["event"], roles["stop"]}:
        raise ValueError(
            f"{sorted(clash)} tell how a row ends or its treatment, so are no covariates."
        )
    return (*names, treated)


def _follow(rows: Intervals, on: np.ndarray, lost: np.ndarray | None) -> tuple[_Rows, np.ndarray]:
    """The rows as given, and the order by subject and time of those that have a length."""
    start, stop, subject, event = rows.start, rows.stop, rows.subject, rows.event == 1
    order = np.lexsort((start, subject))
    order = order[(start < stop)[order]]
    last, following = np.zeros(len(stop), bool), np.arange(len(stop))
    last[order] = np.append(subject[order][1:] != subject[order][:-1], True)
    following[order[:-1]] = np.where(last[order[:-1]], order[:-1], order[1:])
    begins = ~on & on[following]
    leaves = last & ~event & (stop < stop.max()) if lost is None else lost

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
    refuse_rows(
        leaves & (~last | event), "censored must mark last rows without an event, unlike {}."
    )
    return _Rows(rows.x, start, stop, on, begins, leaves, event, last), order


def _horizon(rows: _Rows, order: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The event times, and each arm's last time at risk. Refuses arms that cannot be compared."""
    on, stop = rows.on[order], rows.stop[order]
    if not rows.event.any() or on.all() or not on.any():
        raise ValueError("There must be events, and rows both with and without treatment.")
    times = np.unique(rows.stop[rows.event])
    if (work := len(times) * rows.last.sum()) > MOST_WORK:
        raise ValueError(
            f"Subjects times event times is {work:.3g}, above {MOST_WORK:.0e}. Round the times."
        )
    ends = np.array([stop[~on].max(), stop[on].max()])
    if times[0] > ends.min():
        raise ValueError("No event occurs before follow-up ends in one arm, so nothing compares.")
    return times, ends


def _padded(rows: _Rows, order: np.ndarray) -> _Rows:
    """The rows in order, and then empty ones, so that cohorts of like size share compiled code."""
    extra, origin = roomy(len(order) + 1) - len(order), rows.start.min()
    fills = {"x": rows.x[order[0]], "start": origin, "stop": origin}

    def pad(field: str, column: np.ndarray) -> np.ndarray:
        rest = np.full((extra, *column.shape[1:]), fills.get(field, False), column.dtype)
        return np.concatenate([column[order], rest])

    return _Rows._make(map(pad, rows._fields, rows, strict=True))


def _causes(
    rows: _Rows, real: np.ndarray, names: tuple, drivers: list[list]
) -> tuple[Cause, Cause]:
    """The intensities to fit: that of treatment, and that of censoring."""

    def cause(occurs: np.ndarray, exposed: np.ndarray, leaving: np.ndarray, keys: list) -> Cause:
        sets = RiskSets.of(rows.start, rows.stop, occurs).leaving(leaving, rows.stop)
        seen = rows.x[exposed & (sets.first < sets.last)]
        varies = np.ptp(seen, axis=0) > 0 if len(seen) else False
        return Cause(sets, exposed, np.array([key in keys for key in names]) & varies)  # pyright: ignore

    # At a tied time the event comes first, then censoring, then treatment. An arm in which nobody
    # is censored has no such intensity.
    censorable = real & np.isin(rows.on, rows.on[rows.lost])
    return (
        cause(rows.begins, real & ~rows.on, rows.last, drivers[0]),
        cause(rows.lost, censorable, rows.event, [*drivers[1], names[-1]]),
    )


def _cohort(times: np.ndarray, rows: _Rows, subject: np.ndarray, causes: tuple) -> Cohort:
    size = len(rows.stop)
    first, last = np.searchsorted(times, [rows.start, rows.stop], "right").astype(np.int32)
    slots = np.append(times, np.full(size - len(times), np.inf))
    sets = RiskSets(slots, np.arange(size), first, last, np.where(rows.event, last - 1, size))  # pyright: ignore
    met = np.flatnonzero(first < last)
    arrivals = np.append(met[np.argsort(first[met])], np.full(size - len(met), size - 1))
    passed = tuple(np.searchsorted(cause.sets.times, slots) for cause in causes)
    histories = Histories(np.arange(size), np.searchsorted(subject, subject))  # pyright: ignore
    return Cohort(histories, rows.on, sets, passed, subject, arrivals, np.array(len(times)))  # pyright: ignore
