"""The user's table, checked and arranged into consecutive rows."""

import datetime
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

import jax.numpy as jnp
import numpy as np
from jax import Array

from sokolstat.core import frames
from sokolstat.core.devices import is_remote
from sokolstat.core.loops import is_traced, without_derivative
from sokolstat.core.options import positive
from sokolstat.core.padding import extended, padded_rows
from sokolstat.core.precision import as_float
from sokolstat.ou import clock, course
from sokolstat.ou.roles import Source
from sokolstat.ou.spacing import require_even_index

MOST_VARIABLES = 2000
FEWEST_STEPS = 4


class Rows(NamedTuple):
    """The rows in order of series and time. Entry k of a shorter field joins rows k and k + 1."""

    values: Array  # (rows, p)
    inputs: Array  # (rows, inputs)
    short_step: Array  # the lower quartile of the steps, in the user's unit
    steps: Array  # as multiples of the short step
    counted: Array  # one for a transition that is used, else zero
    progress: Array  # the fraction of the transitions that start earlier
    cells: Array | None  # labels the transitions that share a time course
    missing: Array | None  # the columns missing in each row, padded with p
    size: Array  # the rows before any padding

    def padded(self) -> Rows:
        """With further rows that no step joins, at a length that many series share."""
        rows, p = self.values.shape
        size = None if is_remote(self) else padded_rows(self.values, rows, p)
        if size is None:
            return self
        fills = {"steps": 1, "counted": 0, "progress": 1, "cells": np.arange(rows - 1, size - 1)}
        longer = {
            name: extended(x, size - (len(x) < rows), (fills | {"missing": p}).get(name))
            for name, x in self._asdict().items()
            if np.ndim(x)
        }
        return self._replace(**longer)


@dataclass(frozen=True)
class About:
    """What a result says of its data."""

    names: tuple[Hashable, ...] = ()
    inputs: tuple[Hashable, ...] = ()
    time_unit: str | None = None
    transitions: int = 0
    series: int = 0
    distinct_steps: int | None = None  # unknown for traced times
    notes: tuple[str, ...] = ()
    categories: tuple[tuple[Hashable, tuple[str, ...]], ...] = ()  # the levels of such inputs

    def describe(self) -> str:
        rates = f"per {self.time_unit}" if self.time_unit else "per unit of the times given"
        return (
            f"{len(self.names)} variables, {self.transitions} steps in {self.series} series. "
            f"Rates are {rates}."
        )


def read(
    series: Any,
    dt: Any,
    names: Sequence[Hashable] | None,
    time_unit: str | None,
    shared_course: bool,
    dtype: np.dtype,
    *,
    times: Any,
    groups: Any,
    condition: Any,
    inputs: Any,
) -> tuple[Rows, About]:
    if dt is not None and times is not None:
        raise ValueError("Give either dt or times, not both.")
    source = Source(series, names)
    conditions, groups = source.take(condition, "condition"), source.take(groups, "groups")
    replicate = frames.codes(conditions | groups, source.rows)
    forcing, input_names = source.inputs(inputs)
    ticks, tick, time_unit = _clock(source, replicate, dt, times, time_unit, dtype)
    values, names = source.variables()
    require_width(names, source.rows)

    notes: list[str] = []
    order = _order(values, names, replicate, ticks, notes)
    if not np.array_equal(order, np.arange(source.rows)):
        values, forcing, ticks, replicate = (x[order] for x in (values, forcing, ticks, replicate))
    counted = np.diff(replicate) == 0
    if alone := int((np.bincount(replicate) == 1).sum()):
        notes.append(f"Left out {alone} series of a single row.")

    cells, spent = None, 0
    if shared_course and replicate.any():
        labels = ({key: column[order] for key, column in x.items()} for x in (conditions, groups))
        cells, counted = course.shared_course(values, ticks, counted, *labels, notes=notes)
    if cells is not None:
        spent = len(np.unique(cells[counted]))
        values = course.with_shared_gaps(values, cells, counted, notes)
    require_steps(int(counted.sum() - spent), FEWEST_STEPS + 2 * len(input_names), source.rows)

    steps, short, distinct, progress = _steps(ticks, counted)
    missing = None
    if not is_remote(values):
        missing = _missing_cells(values, names, counted, notes)
        for column in steady_columns(values, counted, 1.0 if is_traced(steps) else steps):
            refuse_steady(values, column, names)
    if missing is not None and is_traced(forcing):
        forcing = without_derivative("With missing cells, inputs are not differentiable.", forcing)
    values = values.astype(dtype, copy=False)
    arrays = (
        as_float(x, "series", dtype) for x in (forcing, short * tick, steps, counted, progress)
    )
    rows = Rows._make([values, *arrays, cells, missing, np.int32(len(values))])
    count = len(np.unique(replicate[1:][counted]))
    sizes = int(counted.sum()), count, distinct
    return rows, About(names, input_names, time_unit, *sizes, (*notes,), (*source.categories,))


def require_width(names: tuple, rows: int) -> None:
    if len(names) > MOST_VARIABLES:
        raise ValueError(
            f"series has {len(names)} variables and {rows} rows; the limit is {MOST_VARIABLES} "
            "variables. Rows must be times: is it transposed?"
        )


def require_steps(steps: int, needed: int, rows: int) -> None:
    if steps < needed:
        raise ValueError(
            f"Too few rows: {rows} rows give {steps} usable steps between consecutive rows of one "
            f"series, and at least {needed} are needed."
        )


def _clock(
    source: Source, replicate: np.ndarray, dt: Any, times: Any, unit: str | None, dtype: np.dtype
) -> tuple[Any, Any, str | None]:
    """Each row's time in ticks, the length of a tick, and the name of the unit."""
    if is_traced(times):
        if jnp.shape(times) != (source.rows,):
            raise ValueError(f"times has shape {jnp.shape(times)}; series has {source.rows} rows.")
        why = "A fit is differentiable in dt, but not in times."
        return without_derivative(why, times), 1, unit
    if times is not None:
        found = source.take(times, "times")
        if len(found) != 1:
            raise ValueError(f"times must be one column, got {list(found)}.")
        return clock.ticks(next(iter(found.values())), unit)
    dates = source.dates()
    if dt is None:
        if dates is None:
            raise ValueError("Give the step as dt, or times=, or a frame with a datetime index.")
        return clock.ticks(dates, unit)

    dt, unit = read_step(dt, unit, dtype)
    if dates is not None:
        return _regular_ticks(clock.ticks(dates, None)[0], replicate), dt, unit
    require_even_index(source, replicate)
    order = np.argsort(replicate, kind="stable")
    position = np.empty(source.rows, int)
    position[order] = np.arange(source.rows) - np.searchsorted(replicate[order], replicate[order])
    return position, dt, unit


def read_step(dt: Any, unit: str | None, dtype: np.dtype) -> tuple[Any, str | None]:
    if isinstance(dt, datetime.timedelta | np.timedelta64):
        dt, unit = clock.duration(dt, unit or "day"), unit or "day"
    if np.ndim(dt):
        raise ValueError(f"dt must be one number, got shape {np.shape(dt)}. Pass times as times=.")
    return positive(dt, "dt", dtype), unit


def _regular_ticks(ticks: np.ndarray, replicate: np.ndarray) -> np.ndarray:
    """Count dates in steps, which must be equal but for daylight saving and month lengths."""
    order = np.lexsort((ticks, replicate))
    steps = np.diff(ticks[order])
    real = (np.diff(replicate[order]) == 0) & (steps > 0)
    if real.any() and steps[real].max() > 1.25 * steps[real].min():
        row = order[1:][real][steps[real].argmax()]
        raise ValueError(
            f"dt says that the steps are equal, but the dates are uneven (row {row} follows a "
            "gap). Leave out dt to use the dates, or drop them to treat the steps as equal."
        )
    # Each series counts on from its first date; a repeated date stays repeated.
    typical = steps[real].mean() if real.any() else 1
    first = np.searchsorted(replicate[order], replicate[order])
    count = np.concatenate([[0], np.cumsum(real)])
    regular = np.empty(len(ticks))
    regular[order] = count - count[first] + np.round((ticks[order][first] - ticks.min()) / typical)
    return regular


def _order(values: Any, names: tuple, replicate: np.ndarray, ticks: Any, notes: list) -> np.ndarray:
    """The rows that hold data, in order of series and time."""
    if is_traced(ticks):
        order = np.argsort(replicate, kind="stable")
    else:
        order = np.lexsort((ticks, replicate))
    if not is_remote(values) and not np.isfinite(values).all():
        if np.isinf(values).any():
            row, column = np.argwhere(np.isinf(values))[0]
            raise ValueError(f"Column {names[column]!r} is infinite in row {row}.")
        empty = np.isnan(values).all(axis=1)
        order = order[~empty[order]]
        if empty.any():
            notes.append(
                f"Left out {empty.sum()} rows with every cell missing. Steps span them, and "
                "forecasts count from the last row with data."
            )
    if not is_traced(ticks):
        repeated = (np.diff(ticks[order]) == 0) & (np.diff(replicate[order]) == 0)
        if repeated.any():
            first, second = order[repeated.argmax() :][:2]
            raise ValueError(
                f"Rows {first} and {second} repeat a time. If they belong to different series, "
                "label those with groups=, by several columns if one does not tell them apart."
            )
    return order


def _steps(ticks: Any, counted: np.ndarray) -> tuple[Any, Any, int | None, Any]:
    """The relative steps, the short step in ticks, the distinct steps, and the progress."""
    xp = jnp if is_traced(ticks) else np
    steps, starts = xp.diff(ticks), ticks[:-1]
    short = xp.sort(steps[counted])[counted.sum() // 4]
    distinct = None if is_traced(ticks) else clock.distinct_steps(np.asarray(steps[counted]))
    progress = xp.searchsorted(xp.sort(starts[counted]), starts) / counted.sum()
    # Series of a few rows have no blocks of time to hold out, so whole series serve instead.
    brief = xp.diff(xp.sort(progress[counted]), append=1).max() > 0.25
    progress = xp.where(brief, (np.cumsum(counted) - counted) / counted.sum(), progress)
    return xp.where(counted, steps / short, 1), short, distinct, progress


def steady_columns(values: np.ndarray, counted: np.ndarray, steps: Any) -> np.ndarray:
    """Those that stand still or merely count time."""
    index = np.flatnonzero(counted)
    steps = np.broadcast_to(steps, counted.shape)
    suspects = np.arange(values.shape[1])
    for sample in (index[:8], index):  # a glance clears almost every column
        pairs = values[np.ix_(sample, suspects)], values[np.ix_(sample + 1, suspects)]
        rates = (pairs[1] - pairs[0]) / steps[sample, None]
        low, high = np.fmin.reduce(rates), np.fmax.reduce(rates)
        suspects = suspects[~(high - low > 1e-9 * np.abs(high))]
    return suspects


def refuse_steady(values: np.ndarray, column: int, names: tuple) -> NoReturn:
    seen = values[:, column][~np.isnan(values[:, column])]
    if (seen == seen[:1]).all():
        raise ValueError(f"Column {names[column]!r} is constant. Remove it.")
    raise ValueError(
        f"Column {names[column]!r} has no noise: within a series it is constant or rises evenly "
        "with time. Remove it, or in a whole series name it in times=, groups= or inputs=."
    )


def _missing_cells(
    values: np.ndarray, names: tuple, counted: np.ndarray, notes: list
) -> np.ndarray | None:
    absent = np.isnan(values)
    if not absent.any():
        return None
    pairs = (~absent[1:] & ~absent[:-1])[counted].sum(axis=0)
    if pairs.min() < 3:
        raise ValueError(
            f"Column {names[pairs.argmin()]!r} is present in only {pairs.min()} pairs of "
            "consecutive rows, and at least 3 are needed. Remove it, or keep only its rows."
        )
    counts = absent.sum(axis=0)
    worst = [j for j in np.argsort(-counts, kind="stable")[:5] if counts[j]]
    listed = ", ".join(f"{names[j]}: {counts[j]}" for j in worst)
    more = ", ..." if np.count_nonzero(counts) > len(worst) else ""
    notes.append(
        f"{counts.sum()} missing cells ({listed}{more}) were integrated out; "
        "the rest of their rows was used. Errors allow for them only roughly."
    )
    return missing_columns(absent)


def missing_columns(absent: np.ndarray) -> np.ndarray:
    """For each row the columns that are absent, padded with their number."""
    p = absent.shape[1]
    return np.sort(np.where(absent, np.arange(p), p), axis=1)[:, : absent.sum(axis=1).max()]
