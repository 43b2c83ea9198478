"""The user's drift and noise coefficients, staged, with their shapes checked."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from sokolstat.core import frames
from sokolstat.core.linalg import SMALL
from sokolstat.core.staging import Staged, require_in_range, stage
from sokolstat.estimation.columns import Record
from sokolstat.sde.noise import Levy
from sokolstat.sde.variables import finite


class Diagonal(eqx.Module):
    """A noise of its own for each variable, with these scales.

    They are one number, one for each variable, some by name, or a function of the state that
    returns any of those.
    """

    scales: Any


class Dynamics(NamedTuple):
    """Each coefficient maps a state to a matrix, or to the diagonal of one."""

    drift: Staged
    diffusion: Staged | None
    jumps: tuple[tuple[Staged, Levy], ...]

    @property
    def loadings(self) -> list[Staged]:
        brownian = [] if self.diffusion is None else [self.diffusion]
        return brownian + [coefficient for coefficient, _ in self.jumps]


def columns_of(coefficient: Staged) -> int:
    return coefficient.result.shape[-1]


def as_matrix(value: Array) -> Array:
    return value if value.ndim == 2 else jnp.diag(value)


def pushed(value: Array, increment: Array) -> Array:
    """A coefficient times its noise. A few columns are written out, to fuse with the rest."""
    if value.ndim == 1:
        return value * increment
    if len(increment) > SMALL:
        return value @ increment
    return sum(value[:, k] * increment[k] for k in range(len(increment)))  # pyright: ignore


@dataclass(frozen=True)
class OfState:
    """Calls a function on the state, as a vector or by name, and arranges what it returns."""

    names: tuple
    named: bool
    arrange: Callable[[Any, tuple, Any], Any]

    def __call__(self, function: Callable, x: Array) -> Any:
        state = Record(zip(self.names, x, strict=True)) if self.named else x
        require_in_range(function, state)
        return self.arrange(function(state), self.names, x.dtype)


def stage_on_state(function: Any, names: tuple, dtype: np.dtype, arrange: Callable) -> Staged:
    """Stage a function on the first form of the state that it accepts, or a constant."""
    if not callable(function):
        if (labels := frames.row_labels(function)) and _are_names(labels, names):
            frames.require_distinct(labels, "The labels of a coefficient")
            function = dict(zip(labels, frames.as_numbers(function, "A coefficient"), strict=True))
        if isinstance(function, Mapping):
            value = Record({key: finite(x, repr(key), dtype) for key, x in function.items()})
        else:
            value = finite(function, "A constant coefficient", dtype)
        function = jax.tree_util.Partial(_constant, value)
    state, errors = jax.ShapeDtypeStruct((len(names),), dtype), {}
    # `x.size` or `x.T` must mean the variable of that name, and not the vector's attribute.
    clash = any(hasattr(np.ndarray, str(name)) or hasattr(Array, str(name)) for name in names)
    for named in (clash, not clash):
        try:
            return stage(function, OfState(names, named, arrange), state)
        except (TypeError, IndexError, AttributeError, KeyError, ValueError) as error:
            if isinstance(error, ValueError) and not (clash and named):
                raise
            errors[named] = error
    if isinstance(errors[1], ValueError):
        raise errors[1]
    if "positional argument" in str(errors[0]):
        raise ValueError(
            "The function takes one argument, the state. Let it close over its parameters. For "
            "time, add a variable whose drift is one."
        ) from errors[0]
    if isinstance(errors[1], KeyError) and isinstance(errors[1].args[0], str):
        raise ValueError(f"The function reads {errors[1]}, but the names are {names}.")
    by_name = isinstance(errors[0], AttributeError) or "string index" in str(errors[0]).lower()
    raise errors[by_name]


def _are_names(labels: list, names: tuple) -> bool:
    """Whether these labels of rows are more than numbers left over from some other table."""
    return set(labels) == set(names) or not all(isinstance(key, int) for key in labels)


def _constant(value: Any, state: Any) -> Any:
    return value


def _rows(value: Any, names: tuple, dtype: Any) -> Array:
    """An array with a row for each variable. Those that a dictionary leaves out are zero."""
    if not isinstance(value, Mapping):
        return jnp.asarray(value, dtype)
    if unknown := [key for key in value if key not in names]:
        raise ValueError(f"A coefficient names {unknown}, but the variables are {names}.")
    rows = {key: jnp.asarray(row, dtype) for key, row in value.items()}
    if len(shapes := {row.shape for row in rows.values()}) != 1:
        raise ValueError(f"The rows of a coefficient must have one shape, got {shapes or 'none'}.")
    zero = jnp.zeros(shapes.pop(), dtype)
    return jnp.stack([rows.get(key, zero) for key in names])


def _drift(value: Any, names: tuple, dtype: Any) -> Array:
    if isinstance(value, Mapping) and (absent := [key for key in names if key not in value]):
        raise ValueError(f"The drift lacks {absent}. Give 0 for a variable without one.")
    value = jnp.atleast_1d(_rows(value, names, dtype))
    if value.shape != (len(names),):
        raise ValueError(f"The drift must have shape {(len(names),)}, got {value.shape}.")
    return value


def _diagonal(value: Any, names: tuple, dtype: Any) -> Array:
    value = _rows(value, names, dtype)
    if value.shape not in ((), (len(names),)):
        raise ValueError(f"Diagonal needs one scale or {len(names)}, got shape {value.shape}.")
    return jnp.broadcast_to(value, len(names))


def _matrix(value: Any, names: tuple, dtype: Any) -> Array:
    value, p = _rows(value, names, dtype), len(names)
    if p == value.size == 1:
        return value.reshape(1, 1)
    if value.ndim != 2 or len(value) != p or not value.size:
        raise ValueError(
            f"A noise's coefficient must be a matrix with {p} rows, got shape {value.shape}. Wrap "
            "it in ss.sde.Diagonal for independent noise, or make it one column for shared noise."
        )
    return value


def stage_dynamics(drift: Any, diffusion: Any, jumps: tuple, names: tuple, dtype: Any) -> Dynamics:
    def loading(given: Any) -> Staged:
        if isinstance(given, Diagonal):
            return stage_on_state(given.scales, names, dtype, _diagonal)
        return stage_on_state(given, names, dtype, _matrix)

    loaded = [(loading(coefficient), process) for coefficient, process in jumps]
    return Dynamics(
        stage_on_state(drift, names, dtype, _drift),
        None if diffusion is None else loading(diffusion),
        tuple((a, process.staged(columns_of(a), dtype)) for a, process in loaded),
    )
