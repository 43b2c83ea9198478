"""The time-rescaling check: on the compensator's clock, each type's events are a unit Poisson."""

from functools import partial
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jax import Array

from sokolstat.core.report import Report, Summary, Table, labels
from sokolstat.counting import history
from sokolstat.counting.events import Record, record_of
from sokolstat.counting.process import CountingProcess, with_panels


class Rescaling(Report):
    """Each type's rescaled gaps, and their Kolmogorov-Smirnov distance from the exponential law."""

    gaps: tuple[np.ndarray, ...]
    statistic: np.ndarray
    p_value: np.ndarray
    names: tuple = eqx.field(static=True)
    note: str = eqx.field(static=True)

    def __repr__(self) -> str:
        return f"Rescaling(least p = {np.fmin.reduce(self.p_value):.3g})"

    def summary(self) -> Summary:
        events = [len(gaps) for gaps in self.gaps]
        table = Table(
            type=labels(self.names), events=events, statistic=self.statistic, p_value=self.p_value
        )
        return Summary("Time-rescaling check", [], table, [self.note])


def time_rescaling(process: CountingProcess, events: Any) -> Rescaling:
    """Test the process against the events. Several paths are joined on the rescaled clock.

    The p-values are too large if the process was fitted to these events; a fit's `check` allows
    for that. It cannot be traced.
    """
    return rescale(process, record_of(events, process.names))


def rescale(process: CountingProcess, record: Record) -> Rescaling:
    from scipy.stats import kstest

    rates = process._rates()
    steps = np.asarray(with_panels(partial(integrals, rates, record), rates)[0])
    clock, marks = steps.reshape(-1, len(process.names)).cumsum(axis=0), np.ravel(record.marks)
    gaps = tuple(np.diff(clock[marks == j, j], prepend=0) for j in range(len(process.names)))
    tests = np.array([kstest(x, "expon") if len(x) else (np.nan, np.nan) for x in gaps])
    note = "The p-values take the parameters as known, and are too large for fitted ones."
    return Rescaling(gaps, tests[:, 0], tests[:, 1], process.names, note)


@partial(jax.jit, static_argnums=2)
def integrals(rates: history.Rates, record: Record, panels: int) -> Array:
    return history.follow(rates, record, panels).integrals
