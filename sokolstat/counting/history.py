"""Following a process along given events: its states, intensities and their integrals."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import Array, lax

from sokolstat.core.loops import choose
from sokolstat.counting.events import Record
from sokolstat.counting.integration import integrate
from sokolstat.counting.resolution import SAMPLES, parts_for

PANELS = 8  # for each interval, at first


class Rates(Protocol):
    """A pytree that gives a vector at each time, from a state that events update."""

    @property
    def initial(self) -> Any: ...
    @property
    def update(self) -> Callable[[Any, Array, Array], Any]: ...
    @property
    def intensity(self) -> Callable[[Array, Any], Array]: ...

    @property
    def steady(self) -> bool:
        """Whether the vector is constant between events."""
        ...

    @property
    def integral(self) -> Any:
        """The function `(since, until, state)`, if it has a closed form."""
        ...


class History(NamedTuple):
    states: Any  # (paths, intervals): the state during each interval
    at_events: Array  # (paths, intervals, vector): just before each interval's end
    integrals: Array  # over each interval


def states_of(rates: Rates, record: Record) -> tuple[Any, Any]:
    """The state during each interval, and the one that its end sees: tied events are unseen."""

    def advance(carry: tuple, row: tuple[Array, Array, Array]) -> tuple:
        (latest, seen), (since, until, mark) = carry, row
        seen = choose(until > since, latest, seen)
        updated = choose(mark >= 0, rates.update(latest, until, jnp.maximum(mark, 0)), latest)
        return (updated, seen), (latest, seen)

    return jax.vmap(lambda rows: lax.scan(advance, (rates.initial,) * 2, rows)[1])(record[:3])


def _widest(rates: Rates, record: Record) -> Array:
    """The longest panel that meets every pulse: along the busiest path, and without any event."""
    busiest = (record.marks >= 0).sum(axis=1).argmax(keepdims=True)
    path, start, end = (
        Record(*(jnp.asarray(x)[busiest] for x in record)),
        record.since.min(),
        record.until.max(),
    )
    times = jnp.linspace(start, end, SAMPLES + 2, dtype=start.dtype)[1:-1]
    parts = parts_for(intensities(rates, path, times)[0], _place(path, times)[1][0])
    if len(record.marks) > 1:
        quiet = jax.vmap(rates.intensity, (0, None))(times, rates.initial)
        parts = jnp.maximum(parts, parts_for(quiet, jnp.zeros(SAMPLES)))
    return (end - start) / parts.astype(start.dtype)


def _integrals(
    rates: Rates, states: Any, since: Array, until: Array, record: Record, panels: int
) -> Array:
    shape, states = since.shape, jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), states)
    since, until = since.ravel(), until.ravel()
    if rates.integral is not None:
        found = jax.vmap(rates.integral)(since, until, states)
    elif rates.steady:
        found = jax.vmap(rates.intensity)(until, states) * (until - since)[:, None]
    else:

        def integrand(k: Array, t: Array) -> Array:
            # An empty interval may lie where the intensity is infinite.
            t = jnp.where(until[k] > since[k], t, lax.stop_gradient(until.max()))
            return rates.intensity(t, jax.tree.map(lambda x: x[k], states))

        room = panels * (len(since) + 32 * shape[0] + 1024)
        found = integrate(
            integrand, since, until, _widest(*lax.stop_gradient((rates, record))), room
        )
    return found.reshape(*shape, -1)


def follow(rates: Rates, record: Record, panels: int) -> History:
    states, seen = states_of(rates, record)
    at_events = jax.vmap(jax.vmap(rates.intensity))(record.until, seen)
    return History(
        states, at_events, _integrals(rates, states, record.since, record.until, record, panels)
    )


def _place(record: Record, times: Array) -> tuple[Array, Array]:
    """The path and the interval in which each time lies."""
    rows = jax.vmap(lambda until: jnp.searchsorted(until, times))(record.until)
    return jnp.arange(len(rows))[:, None], jnp.minimum(rows, record.until.shape[1] - 1)


def intensities(rates: Rates, record: Record, times: Array) -> Array:
    place = _place(record, times)
    states = jax.tree.map(lambda x: x[place], states_of(rates, record)[0])
    return jax.vmap(jax.vmap(rates.intensity), (None, 0))(times, states)


def integral_to(rates: Rates, record: Record, history: History, times: Array, panels: int) -> Array:
    """The integral from each path's start to each of `times`, or to its end if that is sooner."""
    place = _place(record, times)
    states, since = jax.tree.map(lambda x: x[place], (history.states, record.since))
    partial = _integrals(
        rates, states, since, jnp.clip(times, since, record.until[place]), record, panels
    )
    return (jnp.cumsum(history.integrals, axis=1) - history.integrals)[place] + partial


def sum_to(values: Array, record: Record, times: Array) -> Array:
    """The sums of vectors at the events, up to and including each of `times`."""
    sums = jnp.cumsum(jnp.where((record.marks >= 0)[..., None], values, 0), axis=1)
    counts = jax.vmap(lambda until: jnp.searchsorted(until, times, "right"))(record.until)
    return jnp.take_along_axis(jnp.pad(sums, ((0, 0), (1, 0), (0, 0))), counts[..., None], 1)


def of_type(values: Array, marks: Array, otherwise: float) -> Array:
    """Each event's own entry."""
    own = jnp.take_along_axis(values, jnp.maximum(marks, 0)[..., None], axis=-1)[..., 0]
    return jnp.where(marks >= 0, own, otherwise)


def losses(history: History, record: Record) -> Array:
    """Each interval's negative log-likelihood; NaN where an intensity is negative."""
    negative = (history.at_events < 0).any(axis=-1) | (history.integrals < 0).any(axis=-1)
    terms = history.integrals.sum(axis=-1) - jnp.log(of_type(history.at_events, record.marks, 1))
    return terms + jnp.where(negative & record.rows, jnp.nan, 0)
