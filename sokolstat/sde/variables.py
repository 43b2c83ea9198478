"""Named variables, some of them held fixed: what every model of this package has."""

from collections.abc import Hashable, Mapping
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike
from jaxtyping import Bool, Float

from sokolstat.core import frames
from sokolstat.core.graphs import position
from sokolstat.core.loops import is_traced
from sokolstat.core.options import require_room
from sokolstat.core.precision import as_float, require

Levels = Mapping[Hashable, Any]


class Variables(eqx.Module):
    held: Bool[Array, " p"]
    levels: Float[Array, " p"]  # of the held variables
    names: tuple = eqx.field(static=True)

    def __repr__(self) -> str:
        known = not is_traced(self.held) and self.held.ndim == 1
        held = [self.names[j] for j in np.flatnonzero(self.held)] if known else []
        holding = f", holding {held}" * bool(held)
        return f"{type(self).__name__}({len(self.names)} variables{holding})"

    def _holding(self, levels: Levels) -> tuple[Array, Array]:
        """`held` and `levels`, with these added."""
        levels = frames.by_label(levels, "An intervention")
        if not isinstance(levels, Mapping):
            raise ValueError(f"An intervention maps variables to levels, got {levels!r}.")
        if len(set(self._picked(levels))) < len(levels):
            raise ValueError(f"{list(levels)} holds one variable twice, by name and by position.")
        held, values = jnp.asarray(self.held), jnp.asarray(self.levels)
        for key, level in levels.items():
            j = position(key, self.names)
            level = finite(level, f"The level of {key!r}", values.dtype)
            if level.ndim:
                raise ValueError(f"The level of {key!r} must be one number, got {level.shape}.")
            held, values = held.at[j].set(True), values.at[j].set(level)
        return held, values

    def _picked(self, levels: Levels) -> list[int]:
        return [position(key, self.names) for key in frames.by_label(levels, "An intervention")]

    def _state(self, x: Any, name: str, rows: int | None = None) -> Any:
        """One value for each variable, by position or name; or that many `rows`, or -1 for any."""
        p = len(self.names)
        framed = len(getattr(x, "shape", ())) == 2
        x = (frames.columns(x, name) if framed else None) or x
        if isinstance(x, Mapping):
            if absent := [key for key in self.names if key not in x]:
                raise ValueError(f"{name} lacks {absent}.")
            parts = [finite(x[key], f"{name}[{key!r}]", self.levels.dtype) for key in self.names]
            xp = jnp if is_traced(parts) else np
            x = xp.stack(xp.broadcast_arrays(*parts), axis=-1)  # pyright: ignore
        elif labels := frames.row_labels(x):
            # Only the variables need be numbers: a row of the data may hold a date or a label.
            x = frames.vector(x, name)[frames.positions(labels, self.names, name)]
        x = finite(x, name, self.levels.dtype)
        x = x[0] if x.shape == (1, p) else x
        if x.shape not in ((), (p,), (len(x) if rows == -1 and x.ndim else rows, p)):
            each = f", or ({rows if rows > 0 else 'rows'}, {p})" if rows else ""
            raise ValueError(f"{name} must have shape {(p,)}{each}, got {x.shape}.")
        return x * np.ones(p, x.dtype)

    def _start(self, x0: Any, rows: int | None = None) -> Array:
        return jnp.where(self.held, self.levels, self._state(x0, "x0", rows))

    def _require_room(self, paths: int, times: int) -> None:
        require_room(paths * times * len(self.names), "The paths", "Save fewer times or paths.")


def by_name(matrix: Any, name: str, names: tuple, *, square: bool = True) -> Any:
    """A frame with its rows, and if it is square its columns, in the order of the names."""
    if (table := frames.columns(matrix, name)) is None:
        return matrix
    values, rows = frames.matrix(table, name), frames.row_labels(matrix) or []
    if square and rows in ([], list(range(len(values)))) and set(rows) != set(table):
        rows = list(table)  # unlabelled rows follow the columns
    if len(rows) == len(values):
        values = values[frames.positions(rows, names, name)]
    return values[:, frames.positions(table, names, name)] if square else values


def finite(value: Any, name: str, dtype: DTypeLike) -> Any:
    array = as_float(frames.as_numbers(value, name), name, dtype)
    require(array, name, np.isfinite, "finite")
    return array


def read_times(times: Any, fewest: int = 1) -> tuple[Any, Any]:
    """Increasing times, and the spans between them."""
    times = jnp.asarray(times, float) if is_traced(times) else finite(times, "times", np.float64)
    if times.ndim != 1 or len(times) < fewest:
        raise ValueError(
            f"times must be a vector that begins at the start, as in [0, 5], got {times.shape}."
        )
    spans = times[1:] - times[:-1]
    require(spans, "diff(times)", lambda spans: spans >= 0, "zero or positive")
    return times, spans
