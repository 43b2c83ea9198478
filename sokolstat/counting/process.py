"""A multivariate counting process, given by its intensity."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from sokolstat.core.graphs import distinct_names
from sokolstat.core.loops import is_traced, roomy, without_derivative
from sokolstat.core.options import count, require_key
from sokolstat.core.precision import as_float, require, working_dtype
from sokolstat.core.report import assembled
from sokolstat.core.staging import Staged, require_in_range, stage
from sokolstat.core.status import FitError, Status, blank, first_failure, peek
from sokolstat.counting import history
from sokolstat.counting.events import Events, Record, read_window, record_of
from sokolstat.counting.thinning import Thinning

TRACED_CAPACITY = 1024
MOST_EVENTS = 10**7  # in one path
MOST_SLOTS = 2 * 10**8  # in all
MOST_PANELS = 2048  # for each interval
_WHOLE = (
    "Simulated events have no derivative, since their number is whole. Differentiate the weights "
    "of ss.counting.likelihood_ratio instead, or use jax.lax.stop_gradient."
)


class Rates(NamedTuple):
    """The user's functions, staged."""

    intensity: Staged
    update: Staged
    initial: Any
    integral: Staged | None
    limit: Staged | None

    @property
    def steady(self) -> bool:
        return not self.intensity.used[0]

    def bound(self, t: Array, state: Any) -> tuple[Array, Array]:
        if self.limit is None:
            return self.intensity(t, state).sum(), jnp.full_like(t, jnp.inf)
        return self.limit(t, state)


@dataclass(frozen=True)
class Vector:
    """Calls a function that returns a number for each type."""

    names: tuple

    def __call__(self, function: Callable, t: Array, *args: Any) -> Array:
        require_in_range(function, t, *args)
        value = function(t, *args)
        if isinstance(value, dict):
            if set(value) != set(self.names):
                raise ValueError(f"The intensity names {list(value)}, but names= is {self.names}.")
            value = [jnp.reshape(value[name], ()) for name in self.names]
        value = jnp.atleast_1d(jnp.asarray(value, t.dtype))
        if value.shape != (size := len(self.names),):
            raise ValueError(
                f"The intensity has shape {value.shape}, but names= gives {size} types."
            )
        return value


def _arrays(state: Any, convert: Callable) -> Any:
    """A list of numbers is one array, and not a pytree."""
    return jax.tree.map(convert, state, is_leaf=lambda x: isinstance(x, list))


def _update(function: Callable, state: Any, t: Array, mark: Array) -> Any:
    def like(old: Array, new: Any) -> Array:
        if new.shape != old.shape:
            raise ValueError(f"update must keep the state's shape {old.shape}.")
        return jnp.asarray(new, old.dtype)

    return jax.tree.map(like, state, _arrays(function(state, t, mark), jnp.asarray))


def _count(counts: Array, t: Array, mark: Array) -> Array:
    return counts + (jnp.arange(len(counts)) == mark)


def _bound(function: Callable, t: Array, state: Any) -> tuple[Array, Array]:
    value = function(t, state)
    rate, horizon = value if isinstance(value, tuple) else (value, jnp.inf)
    return jnp.asarray(rate, t.dtype).sum(), jnp.asarray(horizon, t.dtype).reshape(())


class CountingProcess(eqx.Module):
    """Events of several types, which occur at the rates `intensity(t, state)`.

    The state sums up the events strictly before t. By default it is the vector of their counts.

    Args:
        intensity: returns a rate for each type, as an array or by name.
        names: of the types, or their number; by default one.
        state: another state to begin with, as any pytree of numbers.
        update: `update(state, t, mark)` is the state after an event whose type has that position.
        bound: `bound(t, state)` returns a rate that the total intensity does not exceed until the
            next event; or that rate and for how long it holds. Simulation needs it if the
            intensity depends on t.
        integral: `integral(since, until, state)` replaces quadrature by a closed form.

    >>> import jax
    >>> births = ss.counting.CountingProcess(lambda t, n: 1 + n)
    >>> events = births.simulate(1.0, paths=10_000, key=jax.random.key(0))
    >>> print(f"{events.counts.mean():.1f}")  # e - 1
    1.7
    """

    rate: Callable
    state: Any
    update: Callable | None
    bound: Callable | None
    integral: Callable | None
    names: tuple = eqx.field(static=True)
    dtype: np.dtype = eqx.field(static=True)

    def __init__(
        self,
        intensity: Callable,
        *,
        names: Any = 1,
        state: Any = None,
        update: Callable | None = None,
        bound: Callable | None = None,
        integral: Callable | None = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        if (state is None) != (update is None):
            raise ValueError("Give both state= and update=, or neither to count the events.")
        self.rate, self.update, self.bound, self.integral = intensity, update, bound, integral
        self.names, self.dtype = distinct_names(names), working_dtype(dtype)
        state = np.zeros(len(self.names)) if state is None else state
        self.state = _arrays(state, lambda x: as_float(x, "state", self.dtype))

    def __check_init__(self) -> None:
        self._sampler()

    def __repr__(self) -> str:
        return f"{type(self).__name__}({len(self.names)} types)"

    def _rates(self) -> Rates:
        t, mark = jax.ShapeDtypeStruct((), self.dtype), jax.ShapeDtypeStruct((), np.int32)
        state, vector = self.state, Vector(self.names)
        return Rates(
            stage(self.rate, vector, t, state),
            stage(self.update or _count, _update, state, t, mark),
            state,
            self.integral and stage(self.integral, vector, t, t, state),  # pyright: ignore
            self.bound and stage(self.bound, _bound, t, state),  # pyright: ignore
        )

    def _sampler(self) -> Any:
        return Thinning(self._rates())

    def _simulation(self, start: Any, end: Any, key: Array, paths: int) -> tuple:
        require_key(key, "A simulation")
        if self.bound is None and not self._rates().steady:
            raise ValueError("The intensity depends on t, so simulation needs bound=.")
        inputs = self._sampler(), read_window(start, end, self.dtype), jax.random.split(key, paths)
        return without_derivative(_WHOLE, inputs) if is_traced(inputs) else inputs

    def simulate(
        self,
        end: Any,
        *,
        key: Array,
        start: Any = 0.0,
        paths: int | None = None,
        capacity: int | None = None,
        throw: bool = True,
    ) -> Events:
        """Exact events up to `end`. A violated bound or a full buffer is a failure.

        Args:
            paths: how many, on a leading axis; by default one, without that axis.
            capacity: the most events in a path. By default a direct call makes room for up to ten
                million, and a traced one for 1,024.
        """
        size = 1 if paths is None else count(paths, "paths", 1)
        sampler, window, keys = self._simulation(start, end, key, size)
        if capacity is None and not is_traced(sampler, window, keys):
            most = min(MOST_EVENTS, MOST_SLOTS // size)
            # A first few paths find an explosion before all have to reach the limit.
            for one in (keys[j : j + 1] for j in range(min(size - 1, 8))):
                if (needed := int(sampler.count_events(window, one, most)[0][0])) > most:
                    break
            else:
                needed = int(np.asarray(sampler.count_events(window, keys, most)[0]).max())
            capacity = roomy(needed, 1 if needed < 4096 else 4) if needed <= most else 16
        capacity = count(TRACED_CAPACITY if capacity is None else capacity, "capacity", 1)
        times, marks, status = sampler.draw_events(window, keys, capacity)
        status = _joint_status(window, status)
        if not is_traced(times):
            times, marks = np.asarray(times), np.asarray(marks)
            used = np.isfinite(times).any(axis=0)
            times, marks = times[:, used], marks[:, used]
        times, marks = (x[0] if paths is None else x for x in (times, marks))
        fields = dict(zip(("start", "end"), window, strict=True), names=self.names)
        events = assembled(Events, fields | {"times": times, "marks": marks, "status": status})
        if throw and (failure := peek(status)):
            raise FitError(failure, events)
        return events if peek(status) == Status.OK else blank(events)

    def _along(self, function: Callable, rates: Any, events: Any, t: Any = None) -> Any:
        """`function(rates, record, times, panels)` for each path, with panels enough."""
        record, times = record_of(events, self.names), None
        if t is not None:
            times = as_float(t, "t", self.dtype)
            if not is_traced(record):
                first, last = record.since.min(), record.until.max()
                require(times, "t", lambda t: (t >= first) & (t <= last), "within the window")
        args = rates, record, None if times is None else times.reshape(-1)
        found = with_panels(partial(_masked, function, *args), rates)[0]
        single = isinstance(events, Events) and events.times.ndim == 1

        def shaped(x: Array) -> Array:
            x = x if times is None else x.reshape(len(x), *times.shape, *x.shape[2:])
            return x[0] if single else x

        return jax.tree.map(shaped, found)

    def loglik(self, events: Any) -> Array:
        """`sum_k log intensity(t_k) - sum_i compensator_i(end)`, for each path."""
        return self._along(_loglik, self._rates(), events)

    def intensity(self, events: Any, t: Any) -> Array:
        """The rates just before the times `t`, with the types along a last axis."""
        return self._along(_intensity, self._rates(), events, t)

    def compensator(self, events: Any, t: Any) -> Array:
        """The integral of each rate up to the times `t`. The counts less it are martingales."""
        return self._along(compensated, self._rates(), events, t)


@jax.jit
def _joint_status(window: tuple, statuses: Array) -> Array:
    return first_failure((window[0] < window[1], Status.BAD_INPUT), statuses.max())


def with_panels(run: Callable[[int], Any], rates: history.Rates) -> tuple[Any, int]:
    """`run(panels)` with more panels while Python sees NaN in its result, and their number."""
    panels = history.PANELS
    while not is_traced(found := run(panels)):
        if not any(np.isnan(x).any() for x in jax.tree.leaves(found)):
            break
        if rates.steady or rates.integral is not None or panels >= MOST_PANELS:
            raise ValueError(
                "An intensity is negative or not a number along these events, or swings too fast "
                "to integrate. In the last case give integral=."
            )
        panels *= 16
    return found, panels


@partial(jax.jit, static_argnums=(0, 4))
def _masked(function: Callable, rates: Any, record: Record, times: Any, panels: int) -> Any:
    def mask(x: Array) -> Array:
        return jnp.where(record.valid.reshape(-1, *[1] * (x.ndim - 1)), x, jnp.nan)

    return jax.tree.map(mask, function(rates, record, times, panels))


def _loglik(rates: Rates, record: Record, _: None, panels: int) -> Array:
    return -history.losses(history.follow(rates, record, panels), record).sum(axis=1)


def _intensity(rates: Rates, record: Record, times: Array, panels: int) -> Array:
    return history.intensities(rates, record, times)


def compensated(rates: Rates, record: Record, times: Array, panels: int) -> Array:
    return history.integral_to(rates, record, history.follow(rates, record, panels), times, panels)
