"""Likelihood-ratio weights between two intensities, and a process's martingale."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import logsumexp, xlogy

from sokolstat.core.loops import is_traced
from sokolstat.core.report import Report, Summary, Table
from sokolstat.core.staging import Staged, stage
from sokolstat.counting import history
from sokolstat.counting.events import Events, Record, as_paths
from sokolstat.counting.process import CountingProcess, Rates, Vector, compensated


class Weights(Report):
    """The density of the new law of each path against the old, up to some times."""

    times: Array
    log: Array  # (paths, *times)
    # The two criteria ask that the exponential of either has a finite mean over short spans.
    entropy: Array  # int (g log g - g + 1) old dt, for g = new / old
    excess: Array  # int old dt + sum of max(log g, 0) over the events

    @property
    def values(self) -> Array:
        return jnp.exp(self.log)

    @property
    def effective_size(self) -> Array:
        """`(sum W)^2 / sum W^2` over the paths."""
        return jnp.exp(2 * logsumexp(self.log, axis=0) - logsumexp(2 * self.log, axis=0))

    def __repr__(self) -> str:
        return f"Weights(shape {self.log.shape})"

    def summary(self) -> Summary:
        if self.log.ndim != self.times.ndim + 1:
            raise ValueError("This needs one result, not a batch.")
        values = np.asarray(self.values).reshape(len(self.log), -1)
        table = Table(
            time=np.ravel(self.times),
            mean=values.mean(axis=0),
            largest=values.max(axis=0),
            effective_size=np.ravel(self.effective_size),
        )
        note = (
            "These figures tell how usable the weights are. Their mean neither proves nor refutes "
            "that the new measure exists: see ss.counting.existence."
        )
        return Summary("Likelihood-ratio weights", [f"{len(values)} paths."], table, [note])


class _Pair(NamedTuple):
    """Both intensities, the first criterion's integrand, and where the new one has no density."""

    new: Rates
    old: Rates
    order: Any  # the place among the new types of each old one

    @property
    def initial(self) -> tuple:
        return self.new.initial, self.old.initial

    @property
    def steady(self) -> bool:
        return self.new.steady and self.old.steady

    @property
    def integral(self) -> None:
        return None

    def update(self, state: tuple, t: Array, mark: Array) -> tuple:
        return self.new.update(state[0], t, self.order[mark]), self.old.update(state[1], t, mark)

    def intensity(self, t: Array, state: tuple) -> Array:
        new, old = self.new.intensity(t, state[0])[self.order], self.old.intensity(t, state[1])
        both = (new > 0) & (old > 0)
        entropy = xlogy(new, jnp.where(both, new, 1) / jnp.where(both, old, 1)) - new + old
        negative = jnp.where((new < 0) | (old < 0), jnp.nan, 0)
        return jnp.concatenate([new + negative, old, entropy, jnp.where(old == 0, new, 0)])


def likelihood_ratio(
    events: Any, new: CountingProcess, old: CountingProcess, t: Any = None
) -> Weights:
    """The weights that turn paths of the `old` process into paths of the `new`, up to times `t`.

    `log W = sum_k log(new / old)(t_k) - sum_i int (new_i - old_i) ds` is the logarithm of a
    stochastic exponential. It is differentiable in what the intensities close over. A new
    intensity that is positive where the old one is zero is refused, or gives NaN when traced.

    Args:
        events: `Events` with any number of paths, or a list of them.
        t: by default the end of the window.
    """
    if set(new.names) != set(old.names):
        raise ValueError(f"The processes' types differ: {new.names} and {old.names}.")
    paths = list(as_paths(events))
    if t is None:
        ends = [path.end for path in paths]
        t = (jnp if is_traced(ends) else np).max((jnp if is_traced(ends) else np).array(ends))
    order = np.array([new.names.index(name) for name in old.names], np.int32)
    *fields, singular = old._along(_ratio, _Pair(new._rates(), old._rates(), order), paths, t)
    if not is_traced(singular) and np.any(singular):
        raise ValueError(
            "The new intensity is positive where the old one is zero, or the old one is zero at an "
            f"event, as in path {np.argwhere(singular)[0, 0]}. No weights exist."
        )
    return Weights(jnp.asarray(t, old.dtype), *(jnp.where(singular, jnp.nan, x) for x in fields))


def _ratio(pair: _Pair, record: Record, times: Array, panels: int) -> tuple:
    found = history.follow(pair, record, panels)
    integrals = history.integral_to(pair, record, found, times, panels)
    new, old, entropy, orphaned = (x.sum(axis=-1) for x in jnp.split(integrals, 4, axis=-1))
    # A closed form may know of features that are too narrow for quadrature.
    renamed = record._replace(marks=jnp.where(record.marks >= 0, pair.order[record.marks], -1))
    new, old = (
        total if rates.integral is None else compensated(rates, seen, times, panels).sum(axis=-1)
        for total, rates, seen in ((new, pair.new, renamed), (old, pair.old, record))
    )
    top, bottom = (
        history.of_type(x, record.marks, 1) for x in jnp.split(found.at_events, 4, -1)[:2]
    )
    log = jnp.log(jnp.where(top > 0, top, 1) / jnp.where(bottom > 0, bottom, 1))
    jumps = jnp.stack([log, jnp.maximum(log, 0), top == 0, bottom == 0], axis=-1)
    log, rises, dead, impossible = jnp.moveaxis(history.sum_to(jumps, record, times), -1, 0)
    return (
        jnp.where(dead > 0, -jnp.inf, log - new + old),
        entropy,
        old + rises,
        orphaned + impossible > 0,
    )


class Martingale(NamedTuple):
    """`int H (dN - intensity dt)` for each type, on a last axis, and its quadratic variations."""

    value: Array
    optional: Array  # [M], the sum of the squared jumps
    predictable: Array  # <M>, its compensator


class _Integrated(NamedTuple):
    rates: Rates
    integrand: Staged

    @property
    def initial(self) -> Any:
        return self.rates.initial

    @property
    def steady(self) -> bool:
        return self.rates.steady and not self.integrand.used[0]

    @property
    def integral(self) -> Callable | None:
        if (closed := self.rates.integral) is None or self.integrand.used[0]:
            return None

        def integral(since: Array, until: Array, state: Any) -> Array:
            size, total = self.integrand(until, state), closed(since, until, state)
            return jnp.concatenate([size, size * total, size**2 * total])

        return integral

    def update(self, state: Any, t: Array, mark: Array) -> Any:
        return self.rates.update(state, t, mark)

    def intensity(self, t: Array, state: Any) -> Array:
        size, rate = self.integrand(t, state), self.rates.intensity(t, state)
        return jnp.concatenate([size, size * rate, size**2 * rate])


def martingale(
    process: CountingProcess, events: Events, t: Any, integrand: Callable | None = None
) -> Martingale:
    """The compensated counts at the times `t`, or the integral of `integrand(t, state)` by them."""
    types = len(process.names)
    integrand = integrand or (lambda t, state: jnp.ones(types))
    time = jax.ShapeDtypeStruct((), process.dtype)
    staged = stage(integrand, Vector(process.names), time, process.state)
    return process._along(_martingale, _Integrated(process._rates(), staged), events, t)


def _martingale(rates: _Integrated, record: Record, times: Array, panels: int) -> Martingale:
    found = history.follow(rates, record, panels)
    _, drift, predictable = jnp.split(
        history.integral_to(rates, record, found, times, panels), 3, -1
    )
    sizes = jnp.split(found.at_events, 3, axis=-1)[0]
    jumps = jnp.where(record.marks[..., None] == jnp.arange(sizes.shape[-1]), sizes, 0)
    counted, optional = (history.sum_to(x, record, times) for x in (jumps, jumps**2))
    return Martingale(counted - drift, optional, predictable)
