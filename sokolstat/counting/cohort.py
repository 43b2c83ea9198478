"""A cohort in which health drives treatment, censoring and the event."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial

from sokolstat.core.precision import as_float, working_dtype
from sokolstat.counting.process import CountingProcess

NAMES = "ill", "treated", "censored", "event"


def cohort_model(
    *,
    illness: Any = (0.5, 0.0),
    treatment: Any = (0.2, 1.0),
    censoring: Any = (0.1, 0.3, 0.0),
    event: Any = (0.3, 0.8, -0.2),
) -> CountingProcess:
    """A subject who may fall ill, start treatment, be censored and have the event, each once.

    Follow-up does not stop with censoring or the event here; `simulate_cohort` cuts it. By default
    treatment lowers the cumulative hazard by 0.2 a unit of time, yet the treated fare no better.

    Args:
        illness: its rate, and what treatment adds to that.
        treatment: its rate, and what illness adds.
        censoring: its rate, what illness adds and what treatment adds.
        event: likewise.
    """
    given = {"illness": illness, "treatment": treatment, "censoring": censoring, "event": event}
    table = np.zeros((4, 3), dtype := working_dtype(None))
    for row, (name, rates), places in zip(
        table, given.items(), [[0, 2], [0, 1], [0, 1, 2], [0, 1, 2]], strict=True
    ):
        if (rates := as_float(rates, name, dtype)).shape != (len(places),):
            raise ValueError(f"{name} must hold {len(places)} numbers, got shape {rates.shape}.")
        row[places] = rates
        if not row[0] + np.minimum(row[1:], 0).sum() >= 0:
            raise ValueError(f"The rate of {name} must not be negative in any state.")
    return CountingProcess(Partial(_intensity, table), names=NAMES)


def _intensity(table: Array, t: Array, counts: Array) -> Array:
    return (counts == 0) * (table @ jnp.append(1, counts[:2]))


def simulate_cohort(
    subjects: int, *, key: Array, end: Any = 2.0, **rates: Any
) -> dict[str, np.ndarray]:
    """Start-stop rows from `cohort_model(**rates)`, as columns for a data frame.

    `ill` and `treated` hold during a row, and `censored` and `event` tell how it ends.
    """
    events = cohort_model(**rates).simulate(end, key=key, paths=subjects, capacity=4)
    padding = (0, 0), (0, 1)
    times = np.pad(events.times, padding, constant_values=np.inf)
    ends = (np.pad(events.marks, padding)[..., None] == np.arange(4)) & (times < np.inf)[..., None]
    before, stop = ends.cumsum(axis=1) - ends, np.minimum(times, events.end)
    start = np.pad(stop[:, :-1], ((0, 0), (1, 0)))
    rows = np.nonzero((start < stop) & ~before[..., 2:].any(axis=2))
    states = np.concatenate([before[rows][:, :2], ends[rows][:, 2:]], axis=1)
    columns = {"subject": rows[0], "start": start[rows], "stop": stop[rows]}
    return columns | dict(zip(NAMES, states.T, strict=True))
