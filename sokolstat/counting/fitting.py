"""Maximum likelihood for a counting process."""

import abc
import contextlib
import dataclasses
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from sokolstat.core.loops import is_traced, roomy
from sokolstat.core.options import count, require_key
from sokolstat.core.parameters import Layout, flatten
from sokolstat.core.precision import working_dtype
from sokolstat.core.replication import replicate
from sokolstat.core.report import Summary
from sokolstat.core.staging import Staged, stage
from sokolstat.core.status import Status, first_failure
from sokolstat.counting import history
from sokolstat.counting.events import Events, Record, record_of
from sokolstat.counting.process import CountingProcess, with_panels
from sokolstat.counting.rescaling import Rescaling, distances, integrals, rescale
from sokolstat.estimation import Estimate, calling
from sokolstat.estimation.coupled import Coupled
from sokolstat.estimation.fitting import Task
from sokolstat.solvers.damped import clip


class EventLikelihood(Coupled):
    """Its rows are the intervals between events, whose scores are martingale steps."""

    record: Record
    names: tuple = eqx.field(static=True)

    @abc.abstractmethod
    def process(self, params: Any) -> CountingProcess: ...

    def on(self, record: Record) -> EventLikelihood:
        return dataclasses.replace(self, weights=weights_of(record), record=record)

    def valid(self) -> Array:
        return self.record.valid.all() & jnp.isfinite(self.record.until).all()

    def arrays(self) -> dict[Any, Any]:
        return {"times": self.record.until}


def weights_of(record: Record) -> Array:
    return record.rows.ravel().astype(record.until.dtype)


def _panels(rates: history.Rates, record: Record) -> int:
    """Twice what these rates need, which leaves a search some room."""
    return 2 * with_panels(partial(integrals, rates, record), rates)[1]


class ProcessFit(Estimate):
    """A fitted counting process, with all that a likelihood fit offers."""

    @property
    def process(self) -> CountingProcess:
        self._require_one(traced=True)
        return self.task.problem.process(self.params)

    def check(self, *, key: Array | None = None, replicates: int = 199) -> Rescaling:
        """The time-rescaling check. With a key, its p-values are from refits to simulations."""
        self._require_one()
        process, record = self.process, jax.device_get(self.task.problem.record)
        found = rescale(process, record)
        if key is None:
            note = "The fit makes these p-values too large. With key= they allow for it."
            return dataclasses.replace(found, note=note, conservative=True)
        require_key(key, "The bootstrap")
        events = int((record.marks >= 0).sum(axis=1).max())
        refit = partial(self._refitted, process, record, _panels(process._rates(), record))
        replicates, capacity = (
            count(replicates, "replicates", 1),
            roomy(events + 6 * math.isqrt(events)),
        )
        while True:
            runs = replicate(partial(refit, capacity), replicates, key=key, chunk=1)
            statistics, statuses = runs.values
            if capacity > 100 * events or Status.TOO_MANY_EVENTS not in statuses:
                break
            capacity *= 4
        draws = statistics[runs.ok & (statuses == 0)]
        p_value = (1 + (draws >= found.statistic).sum(axis=0)) / (1 + (draws >= 0).sum(axis=0))
        note = f"The p-values are from {len(draws)} successful refits to {replicates} simulations."
        return dataclasses.replace(found, p_value=p_value + 0 * found.statistic, note=note)

    def _refitted(
        self, process: CountingProcess, like: Record, panels: int, capacity: int, key: Array
    ) -> tuple[Array, Array]:
        """The statistic of a refit to simulated events, and the status of their simulation."""
        windows = np.unique(np.c_[like.since[:, 0], like.until[:, -1]], axis=0, return_counts=True)
        keys = jax.random.split(key, len(windows[0]))
        paths = [
            process.simulate(end, start=start, paths=int(size), key=drawn, capacity=capacity)
            for (start, end), size, drawn in zip(*windows, keys, strict=True)
        ]
        record = record_of(paths, process.names)
        task = self.task._replace(problem=self.task.problem.on(record), start=self.outcome.theta)
        rates = calling.run(ProcessFit, task, self.layout, None, 0, False).process._rates()
        statistic = distances(integrals(rates, record, panels), record.marks)[1]
        # A type without events has no statistic, which is no failure of the run.
        return jnp.nan_to_num(statistic, nan=-1), first_failure(*(path.status for path in paths))

    def events(self, path: int = 0) -> Events:
        """One of the paths that were fitted."""
        self._require_one()
        since, until, marks, _ = (np.asarray(x)[path] for x in self.task.problem.record)
        window = {"start": since[0], "end": until[-1], "dtype": until.dtype}
        names = self.task.problem.names
        labels = np.fromiter(names, object)[marks[marks >= 0]]
        return Events(until[marks >= 0], labels, names=names, **window)

    def summary(self) -> Summary:
        found, marks = super().summary(), np.asarray(self.task.problem.record.marks)
        steps = found.facts[0].partition("; ")[2]
        facts = [f"{(marks >= 0).sum()} events; {steps}", *found.facts[1:]]
        return dataclasses.replace(found, title="Counting process", facts=facts)


@dataclass(frozen=True)
class _Losses:
    layout: Layout
    panels: int

    def __call__(self, model: Callable, theta: Array, record: Record) -> Array:
        rates = model(self.layout.unflatten(theta))._rates()
        return history.losses(history.follow(rates, record, self.panels), record).ravel()


class _Written(EventLikelihood):
    function: Staged

    def losses(self, theta: Array, weights: Array) -> Array:
        return weights * self.function(theta, self.record, quick=True)

    def on(self, record: Record) -> EventLikelihood:
        theta = np.zeros(self.function.origin.adapter.layout.size, record.until.dtype)
        return dataclasses.replace(
            super().on(record), function=self.function.restaged(theta, record)
        )

    def process(self, params: Any) -> CountingProcess:
        return self.function.current()(params)


def fit(
    model: Callable,
    events: Any,
    start: Any,
    *,
    bounds: tuple[Any, Any] | None = None,
    fixed: Any = None,
    tolerance: Any = calling.TOLERANCE,
    max_steps: int = calling.MOST_STEPS,
    dtype: DTypeLike | None = None,
    throw: bool = True,
) -> ProcessFit:
    """Maximise `model(params).loglik(events)`, summed over the paths.

    The fit is differentiable in the times and in whatever the model closes over. The intensity
    must be smooth in the parameters, so the time of a jump in it cannot be one.

    Args:
        model: maps the parameters to a `CountingProcess`.
        events: `Events`, or a list of independent ones.
        start: the parameters, as any pytree.

    The other arguments are those of `ss.mle`.

    >>> poisson = lambda rate: ss.counting.CountingProcess(lambda t, n: rate)
    >>> fit = ss.counting.fit(poisson, ss.counting.Events([0.5, 0.6, 1.2, 1.9], end=2), 1.0)
    >>> print(f"{fit.params:.2f} +- {fit.se:.2f}")
    2.00 +- 1.00
    """
    theta, layout = flatten(start, "start", dtype := working_dtype(dtype))
    box = calling.box_of(layout, theta, bounds, fixed)
    process = model(layout.unflatten(jnp.asarray(theta))) if callable(model) else None
    if not isinstance(process, CountingProcess):
        raise ValueError("model must be a function from the parameters to a CountingProcess.")
    record, rates = record_of(events, process.names), process._rates()
    if not is_traced(record) and not (record.marks >= 0).any():
        raise ValueError("There are no events, so there is nothing to fit.")
    panels = _panels(rates, record)
    if not rates.steady and rates.integral is None:  # a pulse may start at a height of zero
        moved = model(layout.unflatten(clip(box, jnp.where(theta == 0, 0.1, theta))))._rates()
        with contextlib.suppress(ValueError):
            panels = max(panels, _panels(moved, record))
    function = stage(model, _Losses(layout, panels), theta, record)
    problem = _Written(weights_of(record), record, process.names, function)
    task = Task(problem, theta, box, calling.settings_of(tolerance, max_steps, dtype))
    return calling.run(ProcessFit, task, layout, None, 0, throw)
