"""The times and types of events in a window."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike
from jaxtyping import Float, Int

from sokolstat.core import frames
from sokolstat.core.graphs import distinct_names, position
from sokolstat.core.loops import is_traced, roomy
from sokolstat.core.precision import as_float, require, working_dtype
from sokolstat.core.report import Fit, Summary, Table, changed, labels
from sokolstat.core.status import Status, first_failure
from sokolstat.counting.intervals import refuse_rows, undated

FEW = 20  # events, which may all come late by chance


class Events(Fit):
    """Events of several types in the window from `start` to `end`.

    Simulated batches have a leading axis, and are padded with infinite times.

    Args:
        times: in any order, with ties allowed; or a dictionary of each type's times.
        marks: each event's type, as a label or a position among the `names`.
        start: by default zero, unless the events make that doubtful.
        names: the types; by default the sorted labels.
    """

    times: Float[Array, "*paths events"]
    marks: Int[Array, "*paths events"]
    start: Array
    end: Array
    status: Array
    names: tuple = eqx.field(static=True)

    def __init__(
        self,
        times: Any,
        marks: Any = None,
        *,
        end: Any,
        start: Any = None,
        names: Any = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        dtype = working_dtype(dtype)
        if isinstance(times, Mapping) and marks is None:
            parts = [_column(x, f"times[{key!r}]", dtype) for key, x in times.items()]
            names = distinct_names(times if names is None else names)
            marks = np.repeat([position(key, names) for key in times], list(map(len, parts)))
            times, by_name = (jnp if is_traced(parts) else np).concatenate(parts), False
        else:
            frames.require_aligned(frames.index(times), "times", marks, "marks")
            times, by_name = _column(times, "times", dtype), True
        if by_name:
            marks, names = _marks(marks, names, len(times))
        self.names = distinct_names(names)
        self.start, self.end = read_window(0.0 if start is None else start, end, dtype)
        if start is None and len(times) > FEW and not is_traced(times, self.end):
            _require_early(np.asarray(times).min(), self.end)
        refuse_rows(times != times, "times is missing in {}.")
        outside = (times < self.start) | (times > self.end)
        refuse_rows(outside, "times is outside the window from start to end in {}.")
        xp: Any = jnp if is_traced(times, marks, self.start, self.end) else np
        order = xp.argsort(times, stable=True)
        self.times, self.marks = xp.asarray(times)[order], xp.asarray(marks, np.int32)[order]
        self.status = np.zeros((), np.int32)  # pyright: ignore[reportAttributeAccessIssue]
        if xp is jnp:
            good = ~outside & (times == times) & (marks >= 0) & (marks < len(self.names))
            self.status = first_failure((good.all() & (self.start < self.end), Status.BAD_INPUT))

    @property
    def counts(self) -> Array:
        """The number of events of each type, along a last axis."""
        of_type = self.marks[..., None] == np.arange(len(self.names))
        return (of_type & (self.times < np.inf)[..., None]).sum(axis=-2)

    def __getitem__(self, index: Any) -> Events:
        """Some paths of a batch."""
        if self.times.ndim != 2 or self.status.ndim:
            raise ValueError("Only events simulated with paths= can be indexed.")
        return changed(self, times=self.times[index], marks=self.marks[index])

    __iter__ = None

    def __repr__(self) -> str:
        size = self._obstacle() or f"{self.counts.sum()} events of {len(self.names)} types"
        paths = (
            f" in {len(self.times)} paths" if self.times.ndim == 2 and not self._obstacle() else ""
        )
        return f"Events({size}{paths})"

    def summary(self) -> Summary:
        self._require_one()
        times, marks = np.asarray(self.times), np.asarray(self.marks)
        real = np.nonzero(times < np.inf)
        path = {"path": real[0]} if times.ndim == 2 else {}
        table = Table(**path, time=times[real], type=labels(self.names)[marks[real]])
        return Summary(f"Events from {self.start:g} to {self.end:g}", [], table)


def _column(values: Any, name: str, dtype: np.dtype) -> Any:
    if not is_traced(values):
        values = undated(frames.vector(values, name), name)
    if (values := as_float(values, name, dtype)).ndim != 1:
        raise ValueError(f"{name} must be one column, got shape {values.shape}.")
    return values


def _require_early(first: Any, end: Any) -> None:
    """Years or timestamps, counted from zero, would look like one burst of events."""
    if end / 2 < first <= end:
        raise ValueError(
            f"The first event is at {first:g}, late in a window from 0 to {end:g}. Give start=, "
            "the time at which observation began."
        )


def read_window(start: Any, end: Any, dtype: np.dtype) -> tuple[Any, Any]:
    if end is None:
        raise ValueError("Give end=, the time at which observation stopped.")
    start, end = as_float(start, "start", dtype), as_float(end, "end", dtype)
    if start.ndim or end.ndim:
        raise ValueError("start and end must each be one number.")
    require(end - start, "end - start", lambda span: (span > 0) & (span < np.inf), "positive")
    return start, end


def _marks(marks: Any, names: Any, count: int) -> tuple[Any, Any]:
    if marks is None:
        if names is not None and len(distinct_names(names)) > 1:
            raise ValueError(f"Give marks=, to say which of {names} each event is.")
        return np.zeros(count, int), 1 if names is None else names
    marks = jnp.asarray(marks) if is_traced(marks) else frames.vector(marks, "marks")
    if marks.shape != (count,):
        raise ValueError(f"There are {count} times, but marks has shape {marks.shape}.")
    if is_traced(marks):
        if names is None:
            raise ValueError("Traced marks are positions. Give names=, or the number of types.")
        return marks, names
    if not count and names is None:
        raise ValueError("There are no events, so marks shows no types. Give them in names=.")
    frames.require_complete(marks, "marks")
    try:
        seen, codes = np.unique(marks, return_inverse=True)
    except TypeError:
        kinds = sorted({type(x).__name__ for x in marks})
        raise ValueError(f"marks mixes labels of the types {kinds}. Convert them to one.") from None
    seen = [int(x) if isinstance(x, float) and x.is_integer() else x for x in seen.tolist()]
    names = distinct_names(seen if names is None else names)
    return np.array([position(label, names) for label in seen], int)[codes], names


class Record(NamedTuple):
    """Paths as rows. Each row is an interval that ends in an event, or else at the path's end."""

    since: Array  # (paths, intervals)
    until: Array
    marks: Array  # -1 without an event
    valid: Array

    @property
    def rows(self) -> Array:
        """Which are not padding."""
        return (self.marks >= 0) | (self.until > self.since)


def as_paths(events: Any) -> Sequence[Events]:
    many = events if isinstance(events, list | tuple) else [events]
    if not many or not all(isinstance(x, Events) for x in many):
        raise ValueError("events must be ss.counting.Events(times, end=...), or a list of them.")
    return many


def record_of(events: Any, names: tuple) -> Record:
    """The paths with these types, padded so that paths of like length share compiled code."""
    many = as_paths(events)
    xp: Any = jnp if is_traced(many) else np
    fullest = sorted(many, key=lambda one: -len(one.names))
    places = _positions(tuple(dict.fromkeys(x for one in fullest for x in one.names)), names)
    size = max(x.times.shape[-1] for x in many) + 1
    size, parts = size if xp is jnp else roomy(size), []
    for one in many:
        if one.status.ndim:
            one._require_one()
        if not is_traced(one.status) and one.status:
            raise ValueError(f"These events are incomplete. {Status(int(one.status)).cause}")
        times, marks = (xp.atleast_2d(xp.asarray(x)) for x in (one.times, one.marks))
        padding, start, end = (
            ((0, 0), (0, size - times.shape[1])),
            *map(xp.asarray, (one.start, one.end)),
        )
        marks = xp.where(
            times < np.inf, xp.asarray([places[x] for x in one.names], np.int32)[marks], -1
        )
        until = xp.minimum(xp.pad(times, padding, constant_values=np.inf), end)
        since = xp.concatenate([xp.full_like(until[:, :1], start), until[:, :-1]], axis=1)
        valid = xp.full(len(times), xp.asarray(one.status) == 0)
        parts.append(Record(since, until, xp.pad(marks, padding, constant_values=-1), valid))
    return jax.tree.map(lambda *leaves: xp.concatenate(leaves), *parts)


def _positions(ours: tuple, names: tuple) -> dict:
    """Where the events' types stand among a model's: by name, or else by position."""
    if set(ours) <= set(names):
        return {name: names.index(name) for name in ours}
    if set(ours) <= set(range(len(names))):
        return {name: name for name in ours}
    if len(ours) != len(names) or names != tuple(range(len(names))):
        raise ValueError(f"The events have the types {ours}, but the process has {names}.")
    return {name: j for j, name in enumerate(ours)}
