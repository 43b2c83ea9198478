"""Times, dates and durations, as numbers in a stated unit."""

from typing import Any

import numpy as np

from sokolstat.core import frames
from sokolstat.core.loops import is_traced

_SECONDS = {
    "microsecond": 1e-6,
    "millisecond": 1e-3,
    "second": 1,
    "minute": 60,
    "hour": 3600,
    "day": 86_400,
    "week": 7 * 86_400,
    "month": 365.25 * 86_400 / 12,
    "quarter": 365.25 * 86_400 / 4,
    "year": 365.25 * 86_400,
}


def ticks(times: np.ndarray, unit: str | None) -> tuple[np.ndarray, float, str | None]:
    """Counts whose differences are exact, the length of one count, and the name of the unit."""
    frames.require_complete(times, "times")
    if not frames.is_temporal(times):
        if times.dtype.kind in "iu":
            return times.astype(np.int64), 1, unit
        return frames.numbers(times, "times", " Parse dates first."), 1, unit
    unit = unit or "day"
    if unit not in _SECONDS:
        raise ValueError(f"With dates, time_unit must be one of {list(_SECONDS)}, got {unit!r}.")
    if times.dtype.kind == "M":
        # In London's summer, a month begins an hour before it does in UTC.
        for dates in filter(_is_monthly, (times, times + np.timedelta64(1, "h"))):
            return dates.astype("M8[M]").astype(np.int64), _SECONDS["month"] / _SECONDS[unit], unit
    resolution, count = np.datetime_data(times.dtype)
    seconds = np.timedelta64(count, resolution) / np.timedelta64(1, "s")  # pyright: ignore
    return times.astype(np.int64), seconds / _SECONDS[unit], unit


def duration(span: Any, unit: str | None) -> Any:
    """Durations as numbers of `unit`. Numbers are returned as they are."""
    if is_traced(span):
        return span
    column = frames.vector(np.ravel(span), "A duration")
    if not frames.is_temporal(column):
        return span
    if column.dtype.kind == "M" or unit not in _SECONDS:
        raise ValueError(f"Give the time ahead as a number, in the unit of the rates ({unit}).")
    return (column / np.timedelta64(1, "s") / _SECONDS[unit]).reshape(np.shape(span))


def _is_monthly(dates: np.ndarray) -> bool:
    """Whether all dates fall at one place in their months, which then count as equally long."""
    days = dates.astype("M8[D]")
    months = dates.astype("M8[M]")
    since, until = (
        days - months.astype("M8[D]"),
        (months + np.timedelta64(1, "M")).astype("M8[D]") - days,
    )
    distinct = len(np.unique(months)) == len(np.unique(dates)) > 1
    return distinct and bool(np.all(since == since[0]) or np.all(until == until[0]))


def distinct_steps(steps: np.ndarray) -> int:
    """How many step lengths differ by more than rounding."""
    ordered = np.unique(steps)
    labels = np.round(np.log(ordered / ordered[0]), 6)
    return len(np.unique(labels))
