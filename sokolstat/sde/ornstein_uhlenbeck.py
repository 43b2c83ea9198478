"""The Ornstein-Uhlenbeck process, and interventions on it."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike
from jaxtyping import Bool, Float

from sokolstat.core import frames
from sokolstat.core.loops import is_traced
from sokolstat.core.precision import as_float, require, working_dtype
from sokolstat.sde import linear
from sokolstat.sde.forecast import Forecast


class OrnsteinUhlenbeck(eqx.Module):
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
    held: Bool[Array, " p"]
    levels: Float[Array, " p"]  # of the held variables
    names: tuple = eqx.field(static=True)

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
        drift = _finite(drift, "drift", dtype)
        if drift.ndim != 2 or drift.shape[0] != drift.shape[1]:
            raise ValueError(f"drift must be a square matrix, got shape {drift.shape}.")
        p = len(drift)
        self.names = tuple(range(p) if names is None else names)
        if len(self.names) != p or len(set(self.names)) != p:
            raise ValueError(f"names must give {p} distinct names, got {self.names}.")
        self.drift = jnp.asarray(drift)
        self.intercept = jnp.asarray(-drift @ self._state(mean, "mean"))
        self.noise_cov = jnp.asarray(_noise(noise_cov, sigma, p, dtype))
        self.held, self.levels = jnp.zeros(p, bool), jnp.zeros(p, dtype)

    @classmethod
    def unchecked(
        cls, drift: Array, intercept: Array, noise_cov: Array, names: tuple
    ) -> "OrnsteinUhlenbeck":
        """The process with the drift `drift X + intercept`, from arrays known to be valid."""
        if drift.ndim != 2:
            raise ValueError("A batch of fits has no single model: use jax.vmap over the batch.")
        zero = np.zeros(drift.shape)
        blank = cls(zero, noise_cov=zero, names=names, dtype=drift.dtype)
        return eqx.tree_at(_parameters, blank, (drift, intercept, noise_cov))

    def __repr__(self) -> str:
        known = not is_traced(self.held) and self.held.ndim == 1
        held = [self.names[j] for j in np.flatnonzero(self.held)] if known else []
        return f"OrnsteinUhlenbeck({len(self.names)} variables{f', holding {held}' * bool(held)})"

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

    def do(self, levels: Mapping[Hashable, Any]) -> "OrnsteinUhlenbeck":
        """The process with some variables, by name or position, held at fixed levels."""
        held, values = self.held, self.levels
        for key, level in levels.items():
            j, level = self._position(key), _finite(level, f"The level of {key!r}", values.dtype)
            if level.ndim:
                raise ValueError(f"The level of {key!r} must be one number, got {level.shape}.")
            held, values = held.at[j].set(True), values.at[j].set(level)
        drift, intercept, noise_cov = self._process
        cut = (
            jnp.where(held[:, None], 0, drift),
            jnp.where(held, 0, intercept),
            jnp.where(held[:, None] | held, 0, noise_cov),
        )
        return eqx.tree_at(
            lambda m: (*_parameters(m), m.held, m.levels), self, (*cut, held, values)
        )

    def moments(self, x0: Any, t: Any) -> tuple[Array, Array]:
        """The mean and covariance at one or several times `t` after the state `x0`."""
        t = _finite(t, "t", self.drift.dtype)
        require(t, "t", lambda t: t >= 0, "zero or positive")
        mean, covariance = linear.moments(self._process, self._start(x0), t.reshape(-1))
        return mean.reshape(*t.shape, -1), covariance.reshape(*t.shape, *self.drift.shape)

    def forecast(self, x0: Any, t: Any, *, level: Any = 0.95) -> Forecast:
        """Means with pointwise bands, at the times `t` after the state `x0`."""
        t = as_float(t, "t", self.drift.dtype).reshape(-1)
        return Forecast.gaussian(t, *self.moments(x0, t), level, self.names)

    def simulate(self, times: Any, x0: Any = None, *, key: Array) -> Float[Array, "times p"]:
        """An exact path at increasing `times`. It starts at `x0`, or else in the long-run law."""
        steps = _steps(times)
        first, rest = jax.random.split(key)
        if x0 is None:
            mean, covariance = self.stationary()
            if not is_traced(mean) and np.isnan(mean).any():
                raise ValueError("The process is unstable, so it has no long-run law. Give x0.")
            x0 = mean + linear.root(covariance) @ jax.random.normal(first, mean.shape, mean.dtype)
        regular = not is_traced(steps) and len(steps) > 0 and np.ptp(steps) <= 1e-9 * steps.max()
        steps = steps.astype(self.drift.dtype)
        return linear.simulate(self._process, self._start(x0), steps, rest, bool(regular))

    def _position(self, key: Hashable) -> int:
        if key in self.names:
            return self.names.index(key)
        if isinstance(key, int | np.integer) and 0 <= key < len(self.names):
            return int(key)
        raise ValueError(f"{key!r} is neither a position nor one of the names {self.names}.")

    def _state(self, x: Any, name: str) -> Any:
        """One value for each variable: a number, a vector, or values labelled by name."""
        p = len(self.names)
        if getattr(x, "shape", ())[:1] == (1,) and hasattr(x, "columns"):
            x = {key: column[0] for key, column in (frames.columns(x, name) or {}).items()}
        if isinstance(x, Mapping):
            if absent := [key for key in self.names if key not in x]:
                raise ValueError(f"{name} lacks {absent}.")
            x = [x[key] for key in self.names]
        elif labels := list(frames.index(x).values()):
            x = np.asarray(x)[frames.positions(labels[0].tolist(), self.names, name)]
        x = _finite(x, name, self.drift.dtype)
        if x.shape not in ((), (p,)):
            raise ValueError(f"{name} must have shape {(p,)}, got {x.shape}.")
        return x * np.ones(p, x.dtype)

    def _start(self, x0: Any) -> Array:
        return jnp.where(self.held, self.levels, self._state(x0, "x0"))


def _parameters(model: OrnsteinUhlenbeck) -> tuple[Array, Array, Array]:
    return model.drift, model.intercept, model.noise_cov


def _finite(value: Any, name: str, dtype: DTypeLike) -> Any:
    array = as_float(value, name, dtype)
    require(array, name, np.isfinite, "finite")
    return array


def _noise(noise_cov: Any, sigma: Any, p: int, dtype: DTypeLike) -> Any:
    if (noise_cov is None) == (sigma is None):
        raise ValueError("Give the noise as either noise_cov= or sigma=.")
    if sigma is not None:
        sigma = _finite(sigma, "sigma", dtype)
        if sigma.ndim != 2 or len(sigma) != p:
            raise ValueError(
                f"sigma must be a matrix with {p} rows, got shape {sigma.shape}. Use a diagonal "
                "matrix for independent noise, or one column for shared noise."
            )
        return sigma @ sigma.T
    noise_cov = _finite(noise_cov, "noise_cov", dtype)
    if noise_cov.shape != (p, p):
        raise ValueError(f"noise_cov must have shape {(p, p)}, got {noise_cov.shape}.")
    if not is_traced(noise_cov):
        scale = np.sqrt(np.abs(np.diag(noise_cov)))
        scaled = noise_cov / np.outer(scale + (scale == 0), scale + (scale == 0))
        slack = np.finfo(noise_cov.dtype).eps ** 0.5
        if np.abs(scaled - scaled.T).max() > slack or np.linalg.eigvalsh(scaled)[0] < -slack:
            raise ValueError("noise_cov must be symmetric and positive semidefinite. Is it sigma?")
    return (noise_cov + noise_cov.T) / 2


def _steps(times: Any) -> Any:
    times = jnp.asarray(times) if is_traced(times) else _finite(times, "times", np.float64)
    if times.ndim != 1 or not len(times):
        raise ValueError(f"times must be a non-empty vector, got shape {times.shape}.")
    steps = times[1:] - times[:-1]
    require(steps, "diff(times)", lambda steps: steps >= 0, "zero or positive")
    return steps
