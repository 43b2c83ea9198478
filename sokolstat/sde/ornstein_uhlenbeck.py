"""The Ornstein-Uhlenbeck process, and interventions on it."""

from collections.abc import Hashable, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike
from jaxtyping import Float

from sokolstat.core import frames
from sokolstat.core.graphs import Graph, distinct_names, picked
from sokolstat.core.loops import is_traced
from sokolstat.core.options import count, probability, require_key
from sokolstat.core.precision import as_float, require, working_dtype
from sokolstat.core.status import Status, first_failure, guarded, settle
from sokolstat.sde import linear, linear_effects
from sokolstat.sde.forecast import Forecast
from sokolstat.sde.linear_effects import Uncertainty, require_work
from sokolstat.sde.model import SDE
from sokolstat.sde.results import Effect, Paths, TotalEffects
from sokolstat.sde.variables import Levels, Variables, by_name, finite, read_times


class OrnsteinUhlenbeck(Variables):
    """`dX = drift (X - mean) dt + sigma dW`. `drift[i, j] != 0` means that j drives i.

    Give the noise as `noise_cov`, which is `sigma sigma'`, or as a matrix `sigma`. Everything is
    exact, with no discretisation, and differentiable in the parameters and intervention levels.

    >>> ou = ss.sde.OrnsteinUhlenbeck([[-1, 0], [2, -1]], [0, 0], noise_cov=[[1, 0], [0, 1]])
    >>> print(ou.do({0: 3.0}).mean.round(6))
    [3. 6.]
    """

    drift: Float[Array, "p p"]
    intercept: Float[Array, " p"]
    noise_cov: Float[Array, "p p"]

    def __init__(
        self,
        drift: Any,
        mean: Any = 0.0,
        *,
        noise_cov: Any = None,
        sigma: Any = None,
        names: Sequence[Hashable] | None = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        dtype = working_dtype(dtype)
        if (table := frames.columns(drift, "drift")) is not None:
            names = distinct_names(table if names is None else names)
            drift = by_name(drift, "drift", names)
        drift = finite(drift, "drift", dtype)
        if drift.ndim != 2 or drift.shape[0] != drift.shape[1]:
            raise ValueError(f"drift must be a square matrix, got shape {drift.shape}.")
        p = len(drift)
        self.names = distinct_names(p if names is None else names)
        if len(self.names) != p:
            raise ValueError(f"names must give {p} distinct names, got {self.names}.")
        self.held, self.levels = jnp.zeros(p, bool), jnp.zeros(p, dtype)
        self.drift = jnp.asarray(drift)
        self.intercept = jnp.asarray(-drift @ self._state(mean, "mean"))
        noise_cov = by_name(noise_cov, "noise_cov", self.names)
        sigma = by_name(sigma, "sigma", self.names, square=False)
        self.noise_cov = jnp.asarray(_noise(noise_cov, sigma, p, dtype))

    @classmethod
    def unchecked(
        cls, drift: Array, intercept: Array, noise_cov: Array, names: tuple
    ) -> OrnsteinUhlenbeck:
        """The process with the drift `drift X + intercept`, from arrays known to be valid."""
        if drift.ndim != 2:
            raise ValueError("A batch of fits has no single model: use jax.vmap over the batch.")
        zero = np.zeros(drift.shape)
        blank = cls(zero, noise_cov=zero, names=names, dtype=drift.dtype)
        return eqx.tree_at(_parameters, blank, (drift, intercept, noise_cov))

    @property
    def _process(self) -> linear.Linear:
        if self.drift.ndim != 2:
            raise ValueError("This needs one model, not a batch: use jax.vmap over the batch.")
        return linear.Linear(*_parameters(self))

    def stationary(self) -> tuple[Array, Array]:
        """The long-run mean and covariance; NaN if the process is unstable."""
        return linear.limit(self._process, self.held, self.levels)

    @property
    def mean(self) -> Array:
        """The long-run mean; NaN if the process is unstable."""
        return self.stationary()[0]

    @property
    def stable(self) -> Array:
        """Whether the variables that are left free settle into a long-run law."""
        return ~jnp.isnan(self.mean).any()

    def do(self, levels: Levels) -> OrnsteinUhlenbeck:
        """The process with some variables, by name or position, held at fixed levels."""
        held, values = self._holding(levels)
        changed = *self._process.holding(held), held, values
        return eqx.tree_at(lambda m: (*_parameters(m), m.held, m.levels), self, changed)

    def moments(self, x0: Any, t: Any) -> tuple[Array, Array]:
        """The mean and covariance at one or several times `t` after the state `x0`."""
        t = finite(t, "t", self.drift.dtype)
        require(t, "t", lambda t: t >= 0, "zero or positive")
        mean, covariance = linear.moments(self._process, self._start(x0), t.reshape(-1))
        return mean.reshape(*t.shape, -1), covariance.reshape(*t.shape, *self.drift.shape)

    def forecast(self, x0: Any, t: Any, *, level: Any = 0.95) -> Forecast:
        """Means with pointwise bands, at the times `t` after the state `x0`."""
        t = as_float(t, "t", self.drift.dtype).reshape(-1)
        return Forecast.gaussian(t, *self.moments(x0, t), level, self.names)

    def simulate(
        self,
        times: Any,
        x0: Any = None,
        *,
        key: Array,
        paths: int | None = None,
        throw: bool = True,
    ) -> Paths:
        """Exact paths from the first of `times`, at which they are in `x0` or the long-run law."""
        require_key(key, "A simulation")
        (times, steps), size = (
            read_times(times, 1 if x0 is None else 2),
            1 if paths is None else count(paths, "paths", 1),
        )
        self._require_room(size, len(times))
        (first, rest), shape = jax.random.split(key), (size, len(self.names))
        if x0 is None:
            mean, covariance = self._settled()
            x0 = mean + jax.random.normal(first, shape, mean.dtype) @ linear.root(covariance).T
        regular = not is_traced(steps) and len(steps) > 0 and np.ptp(steps) <= 1e-9 * steps.max()
        steps, x0 = steps.astype(self.drift.dtype), jnp.broadcast_to(self._start(x0, size), shape)
        values = linear.simulate(self._process, x0, steps, rest, bool(regular))
        status = first_failure((jnp.isfinite(values), Status.EXPLODED))
        found = Paths(
            jnp.asarray(times), values[0] if paths is None else values, status, self.names
        )
        return settle(found, throw=throw)

    def _settled(self) -> tuple[Array, Array]:
        mean, covariance = self.stationary()
        if not is_traced(mean) and np.isnan(np.asarray(mean)).any():
            raise ValueError("The process is unstable, so it has no long-run law. Give x0.")
        return mean, covariance

    def effect(
        self,
        levels: Levels,
        times: Any = np.inf,
        x0: Any = None,
        *,
        against: Levels | None = None,
        outcome: Any = None,
        throw: bool = True,
    ) -> Effect:
        """What holding `levels` from time zero adds to the mean of each variable at `times`.

        Args:
            times: infinity is the long run, which fails unless both arms are stable.
            x0: the state at time zero; by default the long-run mean.
            against: another intervention to compare with, instead of none.
            outcome: the variables wanted; by default all.
        """
        return self._effect(levels, times, x0, against, outcome, throw)

    def _effect(
        self,
        levels: Levels,
        times: Any,
        x0: Any,
        against: Levels | None,
        outcome: Any,
        throw: bool,
        uncertainty: Uncertainty | None = None,
        level: Any = 0.95,
        basis: str = "exact",
    ) -> Effect:
        times = as_float(times, "times", self.drift.dtype).reshape(-1)
        require(times, "times", lambda t: t >= 0, "zero or positive")
        if x0 is None:
            x0 = 0 if not is_traced(times) and np.isinf(times).all() else self._settled()[0]
        index = picked(self.names if outcome is None else outcome, self.names)
        if uncertainty is not None:
            require_work(len(times) * len(index), len(self.names), "times, or some by outcome=")
        pairs = zip(
            self._holding({} if against is None else against), self._holding(levels), strict=True
        )
        arms, x0 = tuple(map(jnp.stack, pairs)), self._state(x0, "x0")
        inputs = self._process, arms, x0, times, np.array(index), uncertainty
        *means, estimate, se, status = guarded(linear_effects.contrast, inputs)
        names, causes = (tuple(self.names[j] for j in x) for x in (index, self._picked(levels)))
        fields = estimate, se, jnp.asarray(probability(level, times.dtype)), status, names, basis
        return settle(Effect(*fields, jnp.asarray(times), *means, causes), throw=throw)  # pyright: ignore

    def total_effects(self, causes: Any = None) -> TotalEffects:
        """The long-run effect on every variable of holding each of the `causes` one unit higher."""
        return self._total_effects(causes)

    def _total_effects(
        self,
        causes: Any,
        uncertainty: Uncertainty | None = None,
        level: Any = 0.95,
        basis: str = "exact",
    ) -> TotalEffects:
        index = picked(self.names if causes is None else causes, self.names)
        require_work(4 * len(index), len(self.names), "causes")
        drift, level = self._process.drift, jnp.asarray(probability(level, self.drift.dtype))
        estimate, se, stable = linear_effects.total_effects(
            drift, self.held, np.array(index), uncertainty
        )
        status = first_failure((jnp.isfinite(drift), Status.BAD_INPUT))
        causes = tuple(self.names[j] for j in index)
        return TotalEffects(estimate, se, level, status, self.names, basis, stable, causes)

    def graph(self) -> Graph:
        """An arrow from j to i wherever `drift[i, j]` is not zero. It cannot be traced."""
        return Graph.of(self._process.drift, self.names, "Dependence graph")

    def as_sde(self) -> SDE:
        """The same process as a general `SDE`."""
        drift, intercept, noise_cov = self._process
        rates = jax.tree_util.Partial(_affine, drift, intercept)
        model = SDE(rates, linear.root(noise_cov), names=self.names, dtype=drift.dtype)
        return eqx.tree_at(lambda m: (m.held, m.levels), model, (self.held, self.levels))


def _affine(drift: Array, intercept: Array, x: Array) -> Array:
    return drift @ x + intercept


def _parameters(model: OrnsteinUhlenbeck) -> tuple[Array, Array, Array]:
    return model.drift, model.intercept, model.noise_cov


def _noise(noise_cov: Any, sigma: Any, p: int, dtype: DTypeLike) -> Any:
    if (noise_cov is None) == (sigma is None):
        raise ValueError("Give the noise as either noise_cov= or sigma=.")
    if sigma is not None:
        sigma = finite(sigma, "sigma", dtype)
        if sigma.ndim != 2 or len(sigma) != p:
            raise ValueError(
                f"sigma must be a matrix with {p} rows, got shape {sigma.shape}. Use a diagonal "
                "matrix for independent noise, or one column for shared noise."
            )
        return sigma @ sigma.T
    noise_cov = finite(noise_cov, "noise_cov", dtype)
    if noise_cov.shape != (p, p):
        raise ValueError(f"noise_cov must have shape {(p, p)}, got {noise_cov.shape}.")
    if not is_traced(noise_cov):
        scale = np.sqrt(np.abs(np.diag(noise_cov)))
        scaled = noise_cov / np.outer(scale + (scale == 0), scale + (scale == 0))
        slack = np.finfo(noise_cov.dtype).eps ** 0.5
        if np.abs(scaled - scaled.T).max() > slack or np.linalg.eigvalsh(scaled)[0] < -slack:
            raise ValueError("noise_cov must be symmetric and positive semidefinite. Is it sigma?")
    return (noise_cov + noise_cov.T) / 2
