"""Stochastic differential equations with Brownian and Levy noise, and interventions on them."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike
lazy import diffrax

from sokolstat.core.dependence import dependence
from sokolstat.core.graphs import Graph, distinct_names, picked
from sokolstat.core.loops import is_traced
from sokolstat.core.options import count, positive, probability, require_key
from sokolstat.core.precision import as_float, require, working_dtype
from sokolstat.core.status import guarded, settle
from sokolstat.estimation.columns import Record
from sokolstat.sde.coefficients import Dynamics, stage_dynamics, stage_on_state
from sokolstat.sde.noise import Levy, Stable
from sokolstat.sde.results import Effect, Paths
from sokolstat.sde.scheme import Experiment, Saved, Scheme
from sokolstat.sde.variables import Levels, Variables, read_times

MOST_STEPS = 10**9
TRACED_BLOCK = 32


class SDE(Variables):
    """Ito's `dX = drift(X) dt + diffusion(X) dW + sum_k a_k(X-) dZ_k`.

    Each coefficient is a constant or a function of the state, which it can read as a vector or by
    name. It returns an array, or its rows by name.

    Args:
        drift: a rate of change for each variable.
        diffusion: a matrix with a column for each Brownian motion, or a `Diagonal`.
        jumps: pairs of such a coefficient and a `CompoundPoisson`, `Gamma` or `Stable` process.
        names: of the variables, or their number.

    >>> import jax
    >>> def drift(x):
    ...     return {"a": -x["a"], "b": 2 * x["a"] - x["b"]}
    >>> held = ss.sde.SDE(drift, ss.sde.Diagonal(0.1), names=["a", "b"]).do({"a": 3.0})
    >>> paths = held.simulate([0, 9], 0, step=0.01, paths=500, key=jax.random.key(0))
    >>> print(f"{paths['b'][:, -1].mean():.1f}")
    6.0
    """

    drift: Any
    diffusion: Any
    jumps: tuple

    def __init__(
        self,
        drift: Any,
        diffusion: Any = None,
        *,
        jumps: Sequence[tuple[Any, Levy]] = (),
        names: Any,
        dtype: DTypeLike | None = None,
    ) -> None:
        if isinstance(jumps, Levy) or not all(
            isinstance(x, tuple | list) and len(x) == 2 and isinstance(x[1], Levy) for x in jumps
        ):
            raise ValueError(
                "jumps must be a list of pairs (coefficient, process), such as "
                "[(ss.sde.Diagonal(1.0), ss.sde.Gamma(2.0))]."
            )
        self.drift, self.diffusion, self.jumps = drift, diffusion, tuple(map(tuple, jumps))
        self.names = distinct_names(names)
        if any(not isinstance(name, str) and name != j for j, name in enumerate(self.names)):
            raise ValueError(f"names must be text, so that x[1] has one meaning; got {self.names}.")
        self.held = jnp.zeros(len(self.names), bool)
        self.levels = jnp.zeros(len(self.names), working_dtype(dtype))

    def __check_init__(self) -> None:
        self._dynamics()

    def _dynamics(self) -> Dynamics:
        return stage_dynamics(self.drift, self.diffusion, self.jumps, self.names, self.levels.dtype)

    def do(self, levels: Levels) -> SDE:
        """The SDE with some variables held at fixed levels. They lose their drift and noise."""
        return eqx.tree_at(lambda model: (model.held, model.levels), self, self._holding(levels))

    def simulate(
        self,
        times: Any,
        x0: Any,
        *,
        step: Any,
        key: Array,
        paths: int | None = None,
        solver: Any = None,
        throw: bool = True,
    ) -> Paths:
        """Paths from `x0` at the first of `times`, saved at all of them.

        They are differentiable in the start, the levels and whatever the functions close over,
        provided that the functions are continuous in the state.

        Args:
            x0: one state, or a row for each path.
            step: the longest step. Each span between two times is cut into equal ones.
            paths: how many, on a leading axis; by default one, without that axis.
            solver: one of diffrax's for the drift and the diffusion; by default Euler's scheme.
        """
        return self._paths(times, x0, step, key, paths, solver, throw, None)

    def _paths(
        self,
        times: Any,
        x0: Any,
        step: Any,
        key: Array,
        paths: int | None,
        solver: Any,
        throw: bool,
        clamps: Any,
    ) -> Paths:
        times, size = read_times(times, 2), 1 if paths is None else count(paths, "paths", 1)
        self._require_room(size, len(times[0]))
        values, status = self._run([self], times[1], x0, step, key, size, solver, clamps=clamps)
        found = Paths(
            jnp.asarray(times[0]), values[0] if paths is None else values, status, self.names
        )
        return settle(found, throw=throw)

    def effect(
        self,
        levels: Levels,
        times: Any,
        x0: Any,
        *,
        step: Any,
        key: Array,
        against: Levels | None = None,
        outcome: Any = None,
        paths: int = 10_000,
        level: Any = 0.95,
        solver: Any = None,
        throw: bool = True,
    ) -> Effect:
        """What holding `levels` from time zero adds to the mean of each variable at `times`.

        Both arms are simulated on the same noise, and no path is kept.

        Args:
            against: another intervention to compare with, instead of none.
            outcome: some of the variables, or a function of the state whose mean is wanted.

        The other arguments are those of `simulate`.
        """
        if not callable(outcome) and any(isinstance(process, Stable) for _, process in self.jumps):
            raise ValueError(
                "Stable noise has no variance, so a mean may have no standard error. Give a "
                "bounded outcome=, such as lambda x: x > 1."
            )
        xp, dtype = jnp if is_traced(times) else np, self.levels.dtype
        times = as_float(times, "times", xp.asarray(0.0).dtype).reshape(-1)
        require(
            times, "times", lambda t: (t >= 0) & (t < np.inf), "finite and >= 0 in a simulation"
        )
        times, spans = read_times(xp.append(0.0, times))
        staged, names = self._outcome(outcome)
        arms, size = (
            [self.do({} if against is None else against), self.do(levels)],
            count(paths, "paths", 2),
        )
        self._require_room(size, 2)
        saved, status = self._run(arms, spans, x0, step, key, size, solver, outcome=staged)
        baseline, intervened, estimate, se = saved[:, 1:]
        causes = tuple(self.names[j] for j in self._picked(levels))
        fields = estimate, se, jnp.asarray(probability(level, dtype)), status, names, "simulation"
        found = Effect(*fields, jnp.asarray(times[1:], dtype), baseline, intervened, causes)
        return settle(found, throw=throw)

    def _outcome(self, outcome: Any) -> tuple[Any, tuple]:
        dtype = self.levels.dtype
        if not callable(outcome):
            index = np.array(picked(self.names if outcome is None else outcome, self.names))
            staged = stage_on_state(lambda x: x[index], self.names, dtype, _outcomes)
            return staged, tuple(self.names[j] for j in index)
        staged = stage_on_state(outcome, self.names, dtype, _outcomes)
        if isinstance(staged.result, Mapping):
            return staged, tuple(staged.result)
        size = staged.result.size
        return staged, ("outcome",) if size == 1 else tuple(f"outcome[{j}]" for j in range(size))

    def _run(
        self,
        arms: list,
        spans: Any,
        x0: Any,
        step: Any,
        key: Array,
        paths: int,
        solver: Any,
        **extras: Any,
    ) -> Saved:
        require_key(key, "A simulation")
        dynamics, (counts, block) = self._dynamics(), _steps(spans, step)
        _require_stochastic(solver, dynamics)
        held, levels = jnp.stack([x.held for x in arms]), jnp.stack([x.levels for x in arms])
        start, spans = self._state(x0, "x0", paths), spans.astype(levels.dtype)
        run = Experiment(dynamics, start, held, levels, spans, counts, key, **extras)
        return guarded(Scheme(paths, block if is_traced(run) else 1, solver), run)

    def graph(self) -> Graph:
        """An arrow from j to i wherever row i of some coefficient may depend on variable j.

        It is read from the functions' code, so an absent arrow is certain. A term that cancels, as
        in `x - x`, still draws one. It cannot be traced.
        """
        dynamics, p = self._dynamics(), len(self.names)
        functions: list[Callable] = [dynamics.drift, *dynamics.loadings]
        rows = dependence(lambda x: [f(x, quick=True) for f in functions], self.levels)
        reads = np.any([row.reshape(p, -1, p).any(axis=1) for row in rows], axis=0)
        return Graph.of(reads & ~np.asarray(self.held)[:, None], self.names, "Dependence graph")


def _outcomes(value: Any, names: tuple, dtype: Any) -> Any:
    if not isinstance(value, Mapping):
        return jnp.asarray(value, dtype).ravel()
    if any(map(np.ndim, value.values())):
        raise ValueError("Each outcome given by name must be one number.")
    return Record({key: jnp.asarray(x, dtype) for key, x in value.items()})


def _steps(spans: Any, step: Any) -> tuple[Any, int]:
    """The number of steps in each span, and the root of a bound on it."""
    step = positive(step, "step", spans.dtype)
    if step.ndim:
        raise ValueError(f"step must be one number, got shape {step.shape}.")
    slack = 1 - 1e-6  # so that rounding adds no step to a span that is a whole number of them
    if is_traced(spans, step):
        counts = jnp.ceil(jax.lax.stop_gradient(slack * spans / step))
        return jnp.where((step > 0) & (counts <= MOST_STEPS), counts, -1).astype(int), TRACED_BLOCK
    counts = np.ceil(slack * spans / step)
    if counts.sum() > MOST_STEPS:
        raise ValueError(f"step={step} makes {counts.sum():.3g} steps; the limit is {MOST_STEPS}.")
    return counts.astype(int), math.ceil(counts.max(initial=1) ** 0.5)


def _require_stochastic(solver: Any, dynamics: Dynamics) -> None:
    if solver is None:
        return
    stochastic = diffrax.AbstractItoSolver, diffrax.AbstractStratonovichSolver
    if not isinstance(solver, diffrax.AbstractSolver if dynamics.diffusion is None else stochastic):
        raise ValueError(
            f"solver must be one of diffrax's for SDEs, such as diffrax.ShARK(); got {solver!r}."
        )
