"""The time-rescaling check: on the compensator's clock, each type's events are a unit Poisson."""

from functools import partial
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
lazy from scipy.stats import kstwo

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
    conservative: bool = eqx.field(static=True, default=False)  # the true p-values are smaller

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
    rates = process._rates()
    steps = with_panels(partial(integrals, rates, record), rates)[0]
    spans, statistic = jax.device_get(distances(steps, record.marks))
    gaps = tuple(x[np.isfinite(x)] for x in spans)
    p_value = kstwo.sf(statistic, np.maximum(list(map(len, gaps)), 1))
    note = "The p-values take the parameters as known, and are too large for fitted ones."
    return Rescaling(gaps, statistic, p_value, process.names, note)


@jax.jit
def distances(steps: Array, marks: Array) -> tuple[Array, Array]:
    """For each type its gaps, infinite in the other rows, and their distance from the law."""
    clock = steps.reshape(marks.size, -1).T.cumsum(axis=1)
    own = marks.ravel() == jnp.arange(len(clock))[:, None]
    before = jnp.pad(lax.cummax(jnp.where(own, clock, 0), axis=1), ((0, 0), (1, 0)))[:, :-1]
    gaps, count = jnp.where(own, clock - before, jnp.inf), own.sum(axis=1, keepdims=True)
    rank = jnp.arange(marks.size, dtype=clock.dtype)
    excess = -jnp.expm1(-jnp.sort(gaps)) - rank / count
    largest = jnp.where(rank < count, jnp.maximum(excess, 1 / count - excess), 0).max(axis=1)
    return gaps, jnp.where(own.any(axis=1), largest, jnp.nan) + 0 * clock[:, -1]


@partial(jax.jit, static_argnums=2)
def integrals(rates: history.Rates, record: Record, panels: int) -> Array:
    return history.follow(rates, record, panels).integrals
