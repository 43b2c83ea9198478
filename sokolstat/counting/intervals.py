"""Start-stop data: rows that cover `(start, stop]`, and the sets at risk at their event times."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from sokolstat.core import frames
from sokolstat.core.loops import is_traced
from sokolstat.core.padding import extended, padded_rows
from sokolstat.core.precision import as_float
from sokolstat.core.report import listed
from sokolstat.core.table import Names, read_columns, require_complete


class RiskSets(NamedTuple):
    """A slot for each event in order of time, padded to the number of rows.

    Sums over those at risk are running sums, so that time and memory are linear in the rows.
    """

    times: Array  # of the slots; infinite in the padding
    head: Array  # for each slot, the first that is tied with it
    first: Array  # each row is at risk in the slots from `first` up to but not including `last`
    last: Array
    slot: Array  # for each row with an event its head, and for the others the number of rows

    @classmethod
    def of(cls, start: Any, stop: Any, event: Any) -> RiskSets:
        xp: Any = jnp if is_traced(start, stop, event) else np  # NumPy sorts many times faster
        times = xp.sort(xp.where(event, stop, np.inf))
        real = times if xp is jnp else times[: event.sum()]
        head, (first, last) = (
            xp.searchsorted(real, times),
            xp.searchsorted(real, xp.stack([start, stop]), "right"),
        )
        slot = xp.where(event, head[last - 1], len(times))
        return cls(times, *(x.astype(np.int32) for x in (head, first, last, slot)))

    @property
    def event(self) -> Array:
        return self.slot < len(self.times)

    def padded(self, size: int) -> RiskSets:
        """With further rows that are never at risk."""
        rows, slot = len(self.times), np.asarray(self.slot)
        columns = *self[:4], np.where(slot < rows, slot, size)
        fills = np.inf, np.count_nonzero(slot < rows), 0, 0, size
        return RiskSets._make(extended(x, size, k) for x, k in zip(columns, fills, strict=True))

    def leaving(self, rows: np.ndarray, stop: np.ndarray) -> RiskSets:
        """The sets in which these rows are no longer at risk at their own stop."""
        before = np.searchsorted(self.times, stop).clip(self.first).astype(np.int32)
        return self._replace(last=np.where(rows, before, self.last))

    def at_risk(self, values: Array, *, forwards: bool = False) -> Array:
        """For each slot, the sum of the values of the rows at risk.

        It has the rounding errors of the rows that enter later; or `forwards`, that left earlier.
        """
        values = (values.T * (self.first < self.last)).T
        changes = _totals(values, self.last) - _totals(values, self.first)
        return jnp.cumsum(-changes, 0)[:-1] if forwards else lax.cumsum(changes, reverse=True)[1:]

    def failing(self, values: Array) -> Array:
        """For each head, the sum of the values of the rows with an event then."""
        return _totals(values, self.slot)[:-1]

    def during(self, increments: Array) -> Array:
        """For each row, the sum of the increments of the slots in which it is at risk."""
        sums = running(increments)
        return sums[self.last] - sums[self.first]


def _totals(values: Array, index: Array) -> Array:
    return jax.ops.segment_sum(values, index, len(values) + 1)


def running(increments: Array) -> Array:
    """The sums of none, of the first, of the first two and so on."""
    return jnp.cumsum(jnp.concatenate([jnp.zeros_like(increments[:1]), increments]), axis=0)


class Histories(NamedTuple):
    """The rows by subject and then by time."""

    order: Array
    origin: Array  # for each place in that order, the place of its subject's first row

    @classmethod
    def of(cls, subject: Any, start: Any, stop: Any) -> Histories:
        xp: Any = jnp if is_traced(subject, start, stop) else np
        order, subject = xp.lexsort((stop, start, subject)), xp.asarray(subject)
        return cls(order, xp.searchsorted(subject[order], subject[order]))

    def earlier(self, values: Array) -> Array:
        """For each row, the sum of the values of its subject's earlier rows."""
        sums = running(values[self.order])
        return jnp.zeros_like(values).at[self.order].set(sums[:-1] - sums[self.origin])


class Intervals(NamedTuple):
    x: Any  # (rows, covariates)
    start: Any
    stop: Any
    event: Any  # as numbers
    weights: Any
    subject: Any  # codes, if there are subjects

    def valid(self) -> Array:
        event, empty = self.event, self.start == self.stop
        good = (
            jnp.isfinite(self.stop) & (self.start <= self.stop) & jnp.isfinite(self.x).all(axis=1)
        )
        good &= ((event == 0) | ((event == 1) & ~empty)) & (self.weights >= 0)
        return good.all() & jnp.isfinite(self.weights).all()

    def padded(self) -> Intervals:
        """With further empty rows, at a length that many data sets share."""
        size = padded_rows(self, len(self.x), 8 * (self.x.shape[1] + 1) ** 2)
        if size is None:
            return self
        fills = None, self.stop[-1], None, 0, 0, len(self.x)
        columns = zip(self, fills, strict=True)
        return Intervals._make(None if x is None else extended(x, size, k) for x, k in columns)

    def risk_sets(self) -> RiskSets:
        return RiskSets.of(self.start, self.stop, self.event == 1)

    def histories(self) -> Histories | None:
        return None if self.subject is None else Histories.of(self.subject, self.start, self.stop)


def refuse_rows(rows: Any, complaint: str) -> None:
    """Raise if the mask holds anywhere. Traced values are left to the status."""
    if not is_traced(rows) and len(found := np.flatnonzero(rows)):
        raise ValueError(complaint.format(f"row{'s' * (len(found) > 1)} {listed(found)}"))


def read(
    data: Any, dtype: np.dtype, *, covariates: bool | list, **roles: Any
) -> tuple[Intervals, Names]:
    """Each role is a column, or its name in `data`. `covariates` are named, or all the others."""
    named = {role: key for role, key in roles.items() if isinstance(key, str)}
    table = frames.columns(data, "X") if named and data is not None else None
    listed_keys = covariates if isinstance(covariates, list) else []
    if absent := [key for key in (*named.values(), *listed_keys) if key not in (table or {})]:
        raise ValueError(f"{absent} must be columns of the data, which has {list(table or ())}.")
    columns, index = {}, frames.index(data)
    for role, values in roles.items():
        if role in named:
            columns[role] = (table or {})[values]
        elif values is not None:
            frames.require_aligned(index := index or frames.index(values), "the data", values, role)
            columns[role] = (
                jnp.asarray(values) if is_traced(values) else frames.vector(values, role)
            )
    if "stop" not in columns or "event" not in columns:
        raise ValueError("Give both stop= and event=.")
    rows = len(columns["stop"])
    x, names = np.zeros((rows, 0), dtype), None
    if covariates:
        keys = listed_keys or [key for key in table or () if key not in named.values()]
        rest = data if table is None else {key: table[key] for key in keys}
        x, names = read_columns(rest, dtype)
        if copies := [
            key
            for key in names or ()
            if any(key == getattr(roles[role], "name", None) for role in ("stop", "event"))
        ]:
            raise ValueError(
                f"The columns {copies} of X are the outcome. Give them by name, or drop them."
            )
    shapes = {role: column.shape for role, column in columns.items()}
    if set(shapes.values()) != {(len(x),)} or not rows:
        raise ValueError(f"Every column must have the same rows, but X has {len(x)} and {shapes}.")
    numbers = {role: _numbers(columns, role, rows, dtype) for role in _DEFAULTS}
    found = Intervals(x, **numbers, subject=_subject(columns))
    _require_sound(found, names)
    if found.subject is None:
        return found, names
    overlapping = _overlapping(found)
    refuse_rows(overlapping, "A subject's intervals overlap in {}. Each covers (start, stop].")
    if is_traced(overlapping):
        found = found._replace(event=jnp.where(overlapping, jnp.nan, found.event))
    return found, names


def undated(column: np.ndarray, name: str) -> np.ndarray:
    """The column as numbers. Dates have no origin, so they are refused."""
    hint = " For dates, give the days since an origin." * frames.is_temporal(column)
    return frames.numbers(column, name, hint)


_DEFAULTS = {"start": -np.inf, "stop": None, "event": None, "weights": 1.0}


def _numbers(columns: dict, role: str, rows: int, dtype: np.dtype) -> Any:
    if role not in columns:
        return np.full(rows, _DEFAULTS[role], dtype)
    if is_traced(column := columns[role]):
        return as_float(column, role, dtype)
    column = undated(column, role)
    refuse_rows(~np.isfinite(column), f"{role} is missing or infinite in {{}}.")
    # Times are only compared, so they keep all their digits.
    return np.array(column, np.float64 if role in ("start", "stop") else dtype)


def _subject(columns: dict) -> Any:
    if (column := columns.get("subject")) is None or is_traced(column):
        return column
    frames.require_complete(column, "subject")
    return frames.label_codes(column).astype(int)


def _require_sound(rows: Intervals, names: Names) -> None:
    if not is_traced(rows.x):
        require_complete(rows.x, names)
    start, stop, event = rows.start, rows.stop, rows.event
    refuse_rows((event != 0) & (event != 1), "event must be 0 or 1, but is not in {}.")
    refuse_rows(rows.weights < 0, "weights are negative in {}.")
    refuse_rows(stop < start, "stop is before start in {}.")
    refuse_rows(
        (stop == start) & (event == 1),
        "There is an event but no time at risk in {}, where start equals stop. Move the start "
        "back, or give the event to the row before.",
    )


def _overlapping(rows: Intervals) -> Any:
    xp: Any = jnp if is_traced(rows.subject, rows.start, rows.stop) else np
    empty = xp.asarray(rows.start >= rows.stop)
    order = xp.lexsort((rows.start, rows.subject, empty))
    subject, start, stop = (xp.asarray(x)[order] for x in (rows.subject, rows.start, rows.stop))
    clash = (subject[:-1] == subject[1:]) & (start[1:] < stop[:-1]) & ~empty[order][1:]
    return (xp.pad(clash, (0, 1)) | xp.pad(clash, (1, 0)))[xp.argsort(order)]
