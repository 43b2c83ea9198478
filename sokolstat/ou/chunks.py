"""A series that comes in chunks, checked and cut into blocks of one size."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from sokolstat.core import frames
from sokolstat.core.devices import chunk
from sokolstat.core.loops import progress
from sokolstat.ou import series
from sokolstat.ou.roles import Source
from sokolstat.ou.spacing import require_even_index

TAIL = 64  # rows that inform the missing cells of the last one


class Block(NamedTuple):
    """Consecutive rows, of which the first is the last of the block before."""

    values: Any
    complete: Any  # false for padding, and for a row with a missing cell


class Chunks:
    """Each iteration is one pass over the series. It then knows the names and counts."""

    def __init__(self, source: Callable[[], Iterable], names: Any) -> None:
        self.source, self.given = source, names
        self.names: tuple = ()
        self.rows = self.incomplete = 0

    def __iter__(self) -> Iterator[Block]:
        before, held, size, steady = self.rows, np.zeros(0), 0, None
        self.rows, self.incomplete = 0, 0
        self.dates = self.recent = self.ending = np.zeros(0)
        parts = self.source()
        if hasattr(parts, "collect"):
            raise ValueError("series must return chunks. For a lazy frame, use collect_batches().")
        if hasattr(parts, "shape"):  # iterating would give its rows or its names
            parts = [parts]
        for values in map(self._table, progress(parts, "chunks")):
            size = max(4 * chunk() // values.shape[1], 4 * values.shape[1])
            held = held if len(held) else np.full((1, values.shape[1]), np.nan)
            while len(held) + len(values) > size:
                taken, values = np.split(values, [size - len(held)])
                block = self._block(np.concatenate([held, taken]), size, len(values))
                held, steady = block.values[-1:], _still_steady(block, steady)
                yield block
            held = np.concatenate([held, values])
        if before and before != self.rows:
            raise ValueError(f"series gave {before} rows, and then {self.rows} on a second pass.")
        if not self.rows:
            raise ValueError("series gave no rows.")
        block = self._block(held, size, 0)
        steady = _still_steady(block, steady)
        if steady is not None and len(steady) and self.rows > series.FEWEST_STEPS:
            series.refuse_steady(block.values[block.complete], steady[0], self.names)
        yield block

    def _remember(self, values: np.ndarray, *, whole: bool) -> None:
        """Keep the rows up to the last with data, from which a forecast starts."""
        recent = values if whole or not len(self.recent) else np.vstack([self.recent, values[1:]])
        if len(seen := np.flatnonzero(~np.isnan(recent).all(axis=1))):
            self.ending = recent[: seen[-1] + 1][-TAIL:]
        self.recent = recent[-TAIL:]

    def tail(self) -> np.ndarray:
        """Two or more rows, which end in the last with data and start at the last complete one."""
        first = np.flatnonzero(~np.isnan(self.ending).any(axis=1)).max(initial=0)
        return np.repeat(rows, 2, axis=0) if len(rows := self.ending[first:]) == 1 else rows

    def _table(self, part: Any) -> np.ndarray:
        try:
            source = Source(part, self.given)
            if (dates := source.dates()) is None:
                require_even_index(source, np.zeros(source.rows, int))
            elif len(dates):
                self._require_even(dates)
            values, names = source.variables()
            self.names = self.names or names
            if set(names) != set(self.names):
                raise ValueError(f"The columns are {list(names)}, and not {list(self.names)}.")
            series.require_width(names, source.rows)
        except ValueError as error:
            raise ValueError(f"In the chunk that begins at row {self.rows}: {error}") from None
        self.rows += len(values)
        values = np.asarray(values)
        return values if names == self.names else values[:, list(map(names.index, self.names))]

    def _require_even(self, dates: np.ndarray) -> None:
        """`self.dates` holds the last date so far, and the shortest and longest step."""
        frames.require_complete(dates, "The date")
        seconds = (dates - np.zeros((), dates.dtype)) / np.timedelta64(1, "s")
        steps = np.append(self.dates[1:], np.diff(np.append(self.dates[:1], seconds)))
        if len(steps) and not 0 < steps.max() <= 1.25 * steps.min():
            raise ValueError("The dates are uneven or out of order, but chunks need equal steps.")
        self.dates = np.append(seconds[-1], [steps.min(), steps.max()] if len(steps) else [])

    def _block(self, values: np.ndarray, size: int, unread: int) -> Block:
        with np.errstate(all="ignore"):
            complete = np.isfinite(np.einsum("ij->i", values))
        if len(places := np.argwhere(np.isinf(values[~complete]))):
            row = self.rows - unread - len(values) + np.flatnonzero(~complete)[places[0, 0]]
            raise ValueError(f"Column {self.names[places[0, 1]]!r} is infinite in row {row}.")
        self.incomplete += np.count_nonzero(~complete[1:])
        self._remember(values[-1:] if complete[-1] else values, whole=bool(complete[-1]))
        if rest := size - len(values):
            return Block(np.pad(values, ((0, rest), (0, 0))), np.pad(complete, (0, rest)))
        return Block(values, complete)


def _still_steady(block: Block, before: np.ndarray | None) -> np.ndarray | None:
    """The columns that have shown no noise so far."""
    if not (counted := block.complete[1:] & block.complete[:-1]).any():
        return before
    now = series.steady_columns(block.values, counted, 1.0)
    return now if before is None else np.intersect1d(before, now)
