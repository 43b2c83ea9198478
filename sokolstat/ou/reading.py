"""Whether a series is kept as rows, or reduced to its moments as it is read."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, Literal, NamedTuple

import numpy as np

from sokolstat.core.devices import is_remote
from sokolstat.core.padding import MOST_NUMBERS
from sokolstat.core.report import counted
from sokolstat.ou import reduction, series
from sokolstat.ou.reduction import Reduced
from sokolstat.ou.series import About, Rows

type Need = Literal["moments", "residuals", "rows"]


class Reading(NamedTuple):
    """The arguments that say how to read a series."""

    dt: Any
    names: Any
    time_unit: str | None
    shared_course: bool
    fit_mean: bool
    dtype: np.dtype
    roles: dict[str, Any]

    def of(self, data: Any, need: Need) -> tuple[Rows | Reduced, About]:
        if callable(data) or isinstance(data, Iterator):
            return self._of_chunks(data, need)
        course = self.shared_course and self.fit_mean
        rows, about = series.read(
            data, self.dt, self.names, self.time_unit, course, self.dtype, **self.roles
        )
        plain = about.distinct_steps == 1 and about.transitions == len(rows.values) - 1
        plain &= rows.missing is None and not about.inputs and not is_remote(rows)
        if plain and need != "rows" and rows.values.size > MOST_NUMBERS:
            # Blocks stay in the cache, and compile once for every length.
            step = rows.short_step * rows.steps.mean()
            return self._reduced(lambda: [rows.values], about.names, step, need)[0], about
        return rows.padded(), about

    def _of_chunks(self, data: Any, need: Need) -> tuple[Reduced, About]:
        if self.dt is None or any(x is not None for x in self.roles.values()):
            raise ValueError(
                f"Chunks are one series with a step dt, and no {', '.join(self.roles)}."
            )
        if need == "rows":
            raise ValueError('The bootstrap and select="cv" need the whole series in memory.')
        if need == "residuals" and not callable(data):
            raise ValueError(
                "A fit reads the chunks twice. Pass a function that returns them, such as "
                "lambda: pandas.read_csv(file, chunksize=100_000)."
            )
        step, unit = series.read_step(self.dt, self.time_unit, self.dtype)
        source: Any = data if callable(data) else lambda: data
        reduced, chunks, steps = self._reduced(source, self.names, step, need)
        lost = counted(chunks.incomplete, "row")
        note = f"Left out {lost} with missing cells, and the steps to and from them."
        return reduced, About(
            chunks.names, (), unit, steps, 1, 1, (note,) * bool(chunks.incomplete)
        )

    def _reduced(self, source: Callable[[], Iterable], names: Any, step: Any, need: Need) -> tuple:
        reduced, chunks, steps = reduction.reduce(source, names, self.dtype, self.fit_mean)
        if need == "residuals":
            reduced = reduction.with_spells(reduced, chunks, self.fit_mean)
        summary = reduced.summary._replace(units=reduced.summary.units._replace(time=step))
        return reduced._replace(summary=summary), chunks, steps
