"""Hawkes processes with exponential decay, in time linear in the events."""

import dataclasses
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.tree_util import Partial
from jax.typing import DTypeLike

from sokolstat.core import frames
from sokolstat.core.graphs import distinct_names
from sokolstat.core.linalg import gram
from sokolstat.core.loops import is_traced
from sokolstat.core.options import positive
from sokolstat.core.parameters import flatten, relabelled
from sokolstat.core.precision import as_float, require, working_dtype
from sokolstat.core.report import Summary
from sokolstat.core.status import FitError, first_failure
from sokolstat.counting.events import Events, Record, as_paths, record_of
from sokolstat.counting.fitting import EventLikelihood, ProcessFit, weights_of
from sokolstat.counting.inversion import Inversion
from sokolstat.counting.process import CountingProcess
from sokolstat.estimation import calling
from sokolstat.estimation.fitting import Task
from sokolstat.sde.variables import by_name
from sokolstat.solvers.damped import Expansion
from sokolstat.solvers.objectives import Losses

MOST_TYPES = 30
PILOT_EVENTS = 20_000
DECAYS = 24  # tried for the start


class Hawkes(CountingProcess):
    """`intensity_i(t) = baseline_i + decay * sum_j branching_ij * sum_k exp(-decay (t - t_jk))`.

    `branching[i, j]` is the mean number of events of type i that one of type j causes directly.
    """

    baseline: Array
    branching: Array
    decay: Array

    def __init__(
        self,
        baseline: Any,
        branching: Any,
        decay: Any,
        *,
        names: Any = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        dtype = working_dtype(dtype)
        if names is not None:
            names = distinct_names(names)
            branching = by_name(branching, "branching", names)
            if rows := frames.row_labels(baseline):
                baseline = frames.vector(baseline, "baseline")[
                    frames.positions(rows, names, "baseline")
                ]
        self.baseline = as_float(baseline, "baseline", dtype).reshape(-1)
        branching, d = as_float(branching, "branching", dtype), len(self.baseline)
        self.decay, names = (
            positive(decay, "decay", dtype),
            distinct_names(d if names is None else names),
        )
        if (
            (branching.shape != (d, d) and branching.size * d != 1)
            or self.decay.ndim
            or len(names) != d
        ):
            raise ValueError(
                f"For {d} baselines, branching must have shape {(d, d)}, decay must be one number "
                f"and there must be {d} names."
            )
        self.branching = branching.reshape(d, d)
        for name in ("baseline", "branching"):
            require(getattr(self, name), name, lambda x: (x >= 0) & (x < np.inf), "finite and >= 0")
        params = self.baseline, self.branching, self.decay
        super().__init__(
            Partial(_intensity, params),
            names=names,
            state=(np.zeros(d), np.array(np.inf)),
            update=Partial(_update, params),
            bound=Partial(_intensity, params),
            integral=Partial(_integral, params),
            dtype=dtype,
        )

    def _sampler(self) -> Inversion:
        return Inversion(self.baseline, self.branching, self.decay)

    @property
    def spectral_radius(self) -> float:
        """Below one the process settles, at the rates `(I - branching)^-1 baseline`."""
        return float(np.abs(np.linalg.eigvals(self.branching)).max())


def _remaining(decay: Array, t: Array, state: tuple[Array, Array]) -> Array:
    """The decayed counts. The state holds them at the last event, and its time."""
    return state[0] * jnp.exp(-decay * jnp.where(jnp.isinf(state[1]), 0, t - state[1]))


def _intensity(params: tuple, t: Array, state: tuple) -> Array:
    return params[0] + params[2] * params[1] @ _remaining(params[2], t, state)


def _update(params: tuple, state: tuple, t: Array, mark: Array) -> tuple:
    return _remaining(params[2], t, state) + (jnp.arange(len(state[0])) == mark), t


def _integral(params: tuple, since: Array, until: Array, state: tuple) -> Array:
    spent = -jnp.expm1(-params[2] * (until - since)) * _remaining(params[2], since, state)
    return params[0] * (until - since) + params[1] @ spent


def _compose(first: tuple, then: tuple) -> tuple:
    """Two steps as one, and the first alone. The share kept would lose a slow decay's digits."""
    (lost, added), (share, arrivals) = first, then
    return (lost + share * (1 - lost), added - share * added + arrivals), first


def _decayed(lost: Array, arrivals: Array) -> Array:
    """The counts before each step of `counts += arrivals - lost * counts`.

    Blocks of steps advance side by side, since a turn of a loop costs far more than one step.
    """
    size = math.isqrt(length := len(lost)) + 1

    def before(steps: tuple) -> tuple:
        return lax.scan(_compose, tuple(jnp.zeros_like(x[0]) for x in steps), steps)

    def blocks(x: Array) -> Array:
        padded = jnp.pad(x.astype(lost.dtype), ((0, -length % size), (0, 0)))
        return padded.reshape(-1, size, x.shape[1]).swapaxes(0, 1)

    whole, (shares, added) = before((blocks(lost), blocks(arrivals)))
    counts = (1 - shares) * before(whole)[1][1] + added
    return counts.swapaxes(0, 1).reshape(-1, arrivals.shape[1])[:length]


def _features(decay: Array, record: Record, d: int) -> Array:
    """For each interval and type: the excitation that its end sees, and its integral."""
    gaps = record.until - record.since
    lost = -jnp.expm1(-decay * gaps)[..., None]
    counts = jax.vmap(_decayed)(lost, record.marks[..., None] == jnp.arange(d))
    spent = lost * counts
    # Tied events do not excite each other, so each sees what the first of them saw.
    first = lax.cummax((gaps > 0) * jnp.arange(gaps.shape[1]), axis=1)
    seen = jnp.take_along_axis(counts - spent, first[..., None], axis=1)
    return jnp.stack([decay * seen, spent], axis=2).reshape(-1, 2, d)


def _split(theta: Array, d: int) -> tuple[Array, Array, Array]:
    return theta[:d], theta[d:-1].reshape(d, d), theta[-1]


def _terms(theta: Array, features: Array, gaps: Array, marks: Array) -> Array:
    baseline, branching, _ = _split(theta, features.shape[-1])
    own = jnp.maximum(marks, 0) if len(baseline) > 1 else 0
    rate = baseline[own] + (branching[own] * features[:, 0]).sum(axis=1)
    expected = baseline.sum() * gaps + (branching.sum(axis=0) * features[:, 1]).sum(axis=1)
    return expected - jnp.log(jnp.where(marks >= 0, rate, 1))


class _Likelihood(EventLikelihood):
    @property
    def intervals(self) -> tuple[Array, Array]:
        return (self.record.until - self.record.since).ravel(), self.record.marks.ravel()

    def losses(self, theta: Array, weights: Array) -> Array:
        features = _features(theta[-1], self.record, len(self.names))
        return weights * _terms(theta, features, *self.intervals)

    def objective(self) -> Any:
        return _Objective(self)

    def process(self, params: Any) -> Hawkes:
        return Hawkes(**params, names=self.names, dtype=self.weights.dtype)


@dataclass(frozen=True)
class _Objective:
    """One scan gives the features' expansion in the decay, and a few sums then give the loss's."""

    problem: _Likelihood
    digits = Losses.digits

    def expand(self, x: Array, basis_for: Callable | None) -> Expansion:
        problem, one = self.problem, (jnp.ones_like(x[-1]),)

        def sloped(decay: Array) -> tuple[Array, Array]:
            return jax.jvp(
                lambda b: _features(b, problem.record, len(problem.names)), (decay,), one
            )

        (value, slope), (_, bend) = jax.jvp(sloped, (x[-1],), one)
        (gaps, marks), w, d = problem.intervals, problem.weights, len(problem.names)
        baseline, branching, _ = _split(x, d)
        spent = [w @ feature[:, 1] for feature in (value, slope, bend)]
        seen = [feature[:, 0].T for feature in (value, slope, bend)]

        def of_type(i: Array) -> tuple[Array, Array, Array]:
            rate, turn, curve = ((branching[i][:, None] * x).sum(axis=0) for x in seen)
            rate, own = jnp.where(marks == i, baseline[i] + rate, 1), w * (marks == i)
            slopes = jnp.vstack([jnp.ones_like(rate), seen[0], turn]) * (jnp.sqrt(own) / rate)
            pulls = jnp.vstack([seen[1], curve]) @ (own / rate)
            return own @ jnp.log(rate), gram(slopes, jnp.sqrt(own)), pulls

        logs, grams, pulls = lax.map(of_type, jnp.arange(d))

        def terms(theta: Array, _: Array) -> Array:
            """The loss to second order about x."""
            levels, links, move = _split(theta - x, d)
            exposure = spent[0] + move * (spent[1] + move * spent[2] / 2)
            expected = (baseline + levels) * w.dot(gaps) + (branching + links) @ exposure
            steps = jnp.column_stack([levels, links, jnp.full(d, move)])
            linear = (grams[:, -1, :-1] * steps).sum() + move * (pulls[:, :-1] * links).sum()
            square = jnp.einsum("ia,iab,ib", steps, grams[:, :-1, :-1], steps)
            change = linear + (move**2 * pulls[:, -1].sum() - square) / 2
            return jnp.concatenate([expected, -logs, -change[None]])

        return Losses(terms, jnp.zeros(1), jnp.ones_like).expand(x, basis_for)

    def bend(self, x: Array, velocity: Array) -> None:
        return None


class _Guess(eqx.Module):
    """The best of a wide range of decays, each with its other parameters by EM."""

    def __call__(self, task: Task) -> tuple[Array, Array]:
        d, length = len(task.problem.names), task.problem.record.marks.shape[1]
        since, until, marks, valid = task.problem.record
        first = np.s_[: max(PILOT_EVENTS // length, 1), :PILOT_EVENTS]
        record = Record(since[first], until[first], marks[first], valid)
        gaps, marks = task.problem.on(record).intervals
        of_type = (marks[:, None] == jnp.arange(d)).astype(gaps.dtype)
        rates = (of_type.sum(axis=0) + 0.5) / gaps.sum()

        def refine(decay: Array) -> tuple[Array, Array]:
            features = _features(decay, record, d)
            design = jnp.column_stack([jnp.ones_like(gaps), features[:, 0]])
            exposure = jnp.append(gaps.sum(), features[:, 1].sum(axis=0) + 1e-3)

            def improve(_: Array, table: Array) -> Array:
                rate = ((design @ table.T) * of_type).sum(axis=1) + (marks < 0)
                return table * ((of_type / rate[:, None]).T @ design + 1e-6 * exposure) / exposure

            table = jnp.column_stack(
                [rates / 2, jnp.outer(rates, jnp.ones_like(rates)) / rates.sum() / 2]
            )
            table = lax.fori_loop(0, 30, improve, table)
            theta = jnp.concatenate([table[:, 0], table[:, 1:].ravel(), decay[None]])
            return theta, _terms(theta, features, gaps, marks).sum()

        window = (record.until[:, -1] - record.since[:, 0]).max()
        shortest = jnp.where((gaps > 0) & (marks >= 0), gaps, window).min()
        decays = jnp.geomspace(1 / window, 0.3 / shortest, DECAYS, dtype=gaps.dtype)
        thetas, values = lax.map(refine, jnp.clip(decays, task.box.lower[-1], task.box.upper[-1]))  # pyright: ignore
        return thetas[jnp.nanargmin(values)], first_failure()


class HawkesFit(ProcessFit):
    """Its `params` are the `baseline`, `branching` and `decay` of its `process`."""

    def summary(self) -> Summary:
        found, radius = super().summary(), self.process.spectral_radius  # pyright: ignore
        fact = f"Spectral radius {radius:.3g}: {'stationary' if radius < 1 else 'not stationary'}."
        return dataclasses.replace(found, title="Hawkes process", facts=[*found.facts, fact])


def hawkes(
    times: Any,
    marks: Any = None,
    *,
    end: Any = None,
    start: Any = None,
    names: Any = None,
    decay: Any = None,
    tolerance: Any = calling.TOLERANCE,
    dtype: DTypeLike | None = None,
    throw: bool = True,
) -> HawkesFit:
    """Fit a `Hawkes` process by maximum likelihood. It is differentiable in the times.

    Args:
        times: as for `Events`, with its `marks`, `end`, `start` and `names`; or `Events`, or a list
            of independent ones. Tied events do not excite each other.
        decay: a known rate of decay; by default it is estimated.

    >>> import jax
    >>> events = ss.counting.Hawkes(0.5, 0.6, 2.0).simulate(20_000, key=jax.random.key(0))
    >>> print(f"{ss.counting.hawkes(events).params['branching']:.1f}")
    0.6
    """
    dtype = working_dtype(dtype)
    if not any(
        isinstance(x, Events) for x in (times if isinstance(times, list | tuple) else [times])
    ):
        times = Events(times, marks, end=end, start=start, names=names, dtype=dtype)
    elif any(x is not None for x in (marks, start, end, names)):
        raise ValueError("Events carry their own marks, names and window.")
    names = tuple(dict.fromkeys(name for path in as_paths(times) for name in path.names))
    if (d := len(names)) > MOST_TYPES:
        raise ValueError(f"There are {d} types of event, and the limit is {MOST_TYPES}.")
    record = record_of(times, names)
    if not is_traced(record) and (absent := set(range(d)) - set(np.unique(record.marks).tolist())):
        raise ValueError(f"There are no events of the types {[names[j] for j in absent]}.")

    shapes = {"baseline": (d,), "branching": (d, d), "decay": ()}
    theta, layout = flatten({k: np.ones(shape * (d > 1)) for k, shape in shapes.items()}, "", dtype)
    if d > 1:
        pairs = [f"branching[{i}, {j}]" for i in names for j in names]
        layout = relabelled(layout, (*(f"baseline[{i}]" for i in names), *pairs, "decay"))
    fixed = None if decay is None else {"decay": positive(decay, "decay", dtype)}
    box, settings = (
        calling.box_of(layout, theta, (0, None), fixed),
        calling.settings_of(tolerance, 500, dtype),
    )
    task = Task(_Likelihood(weights_of(record), record, names), theta, box, settings, (_Guess(),))
    try:
        return calling.run(HawkesFit, task, layout, None, 0, throw)
    except FitError as error:
        if decay is not None:
            raise
        cause = (
            "The events do not determine the decay: they show no clustering, or only a trend. Give "
            "decay=, or fit a Poisson process."
        )
        raise FitError(error.status, error.result, cause) from None
