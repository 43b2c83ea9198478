"""Which of the user's columns are variables, times, labels and inputs."""

from collections.abc import Hashable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from sokolstat.core import frames
from sokolstat.core.devices import is_remote
from sokolstat.core.frames import Columns
from sokolstat.core.loops import is_traced
from sokolstat.core.precision import as_float

_HINT = " If it labels or times the rows, name it in groups=, condition=, inputs= or times=."


class Source:
    """The user's table. A column that is given a role stops being a variable."""

    def __init__(self, series: Any, names: Sequence[Hashable] | None) -> None:
        self.table = frames.columns(series, "series")
        self.index = frames.index(series)
        self.taken: set[Hashable] = set()
        self.given: Columns = {}
        self.categories: list[tuple[Hashable, tuple[str, ...]]] = []
        self.array = None
        if self.table is not None:
            if names is not None:
                raise ValueError("names= is for arrays; rename the frame's columns instead.")
            self.rows = len(next(iter(self.table.values()), ()))
            return
        self.array = _matrix(series)
        self.rows, p = self.array.shape
        self.names = tuple(range(p) if names is None else names)
        if len(set(self.names)) != p or len(self.names) != p:
            raise ValueError(f"names must give {p} distinct names, got {self.names}.")

    def take(self, spec: Any, role: str) -> Columns:
        """The columns that `spec` names or holds."""
        if spec is None:
            return {}
        if is_traced(spec):
            raise ValueError(f"{role} cannot be traced: close over it as a NumPy array.")
        if isinstance(spec, str | int | np.integer) or self._is_tuple_name(spec):
            return self._distinct({spec: self._named(spec, role)}, role)
        if self._is_several(spec):
            parts = (self.take(part, f"{role}[{i}]") for i, part in enumerate(spec))
            return {key: column for part in parts for key, column in part.items()}
        found: Columns | None = frames.columns(spec, role)
        if found is None and np.ndim(spec) == 2:
            found = {f"{role}[{i}]": column for i, column in enumerate(np.asarray(spec).T)}
        found = found or {role: frames.vector(spec, role)}
        for key, column in found.items():
            if len(column) != self.rows:
                raise ValueError(f"{role} has {len(column)} rows, but series has {self.rows}.")
            if self.table and key in self.table and np.array_equal(self.table[key], column):
                self.taken.add(key)
        frames.require_aligned(self.index, "series", spec, role)
        return self._distinct(found, role)

    def _distinct(self, found: Columns, role: str) -> Columns:
        """Rename a column whose name is another's, as that of `x ** 2` is that of `x`."""
        renamed = {}
        for key, column in found.items():
            first = self.given.setdefault(key, column)
            clash = first is not column and not np.array_equal(first, column)
            renamed[f"{key} ({role})" if clash else key] = column
        return renamed

    def _is_tuple_name(self, spec: Any) -> bool:
        """Whether `spec` names one column of a MultiIndex."""
        plain = isinstance(spec, tuple) and all(isinstance(x, Hashable) for x in spec)
        return plain and spec in (self.table or {})

    def _is_several(self, spec: Any) -> bool:
        """Whether `spec` lists columns or their names, rather than one value for each row."""
        if not isinstance(spec, list | tuple) or len(spec) == self.rows:
            return False
        known = self.index | (self.table or {})
        return not spec or any(
            isinstance(part, tuple) or np.ndim(part) or part in known for part in spec
        )

    def _named(self, key: Hashable, role: str) -> np.ndarray:
        known = self.index | (self.table or {})
        if key not in known:
            choices = f"the columns are {list(known)}" if known else "series has no named columns"
            raise ValueError(f"{role}={key!r} names no column: {choices}.")
        self.taken.add(key)
        return known[key]

    def dates(self) -> np.ndarray | None:
        """The one datetime column or index that has no other role, if there is one."""
        known = self.index | (self.table or {})
        keys = [k for k, c in known.items() if k not in self.taken and frames.is_temporal(c)]
        if any(not np.array_equal(known[key], known[keys[0]]) for key in keys):
            raise ValueError(f"Several columns hold dates, {keys}: choose one with times=.")
        self.taken.update(keys)
        return known[keys[0]] if keys else None

    def variables(self) -> tuple[Any, tuple[Hashable, ...]]:
        """The remaining columns as a matrix, and their names."""
        if self.table is None:
            return self.array, self.names
        names = tuple(key for key in self.table if key not in self.taken)
        if not names:
            raise ValueError("series has no columns left to model.")
        for key in names:
            frames.require_uncoded(self.table[key], f"Column {key!r}", _HINT)
        columns = [frames.numbers(self.table[key], f"Column {key!r}", _HINT) for key in names]
        return np.stack(columns, axis=1), names

    def inputs(self, spec: Any) -> tuple[Any, tuple[Hashable, ...]]:
        """The inputs as a matrix, and their names. Categories become indicators of all but one."""
        if is_traced(spec):
            matrix = jnp.asarray(spec)
            if matrix.ndim not in (1, 2) or len(matrix) != self.rows:
                raise ValueError(f"inputs has shape {matrix.shape}; series has {self.rows} rows.")
            matrix = matrix.reshape(self.rows, -1)
            return matrix, tuple(f"inputs[{i}]" for i in range(matrix.shape[1]))
        found: Columns = {}
        for key, column in self.take(spec, "inputs").items():
            frames.require_complete(column, f"The input {key!r}")
            if (column == column[:1]).all():
                raise ValueError(f"The input {key!r} is constant. Remove it.")
            if frames.is_categorical(column):
                text = column.astype(str)
                first, *others = np.unique(text).tolist()
                found |= {f"{key}={level}": text == level for level in others}
                self.categories.append((key, (first, *others)))
            else:
                found[key] = frames.numbers(column, f"The input {key!r}")
        return np.array(list(found.values()), float).reshape(len(found), self.rows).T, tuple(found)


def _matrix(series: Any) -> Any:
    if not is_remote(series) and np.asarray(series, getattr(series, "dtype", object)).ndim == 2:
        cells = np.asarray(series, getattr(series, "dtype", object))
        if cells.dtype.kind in "OUS":
            for j, column in enumerate(cells.T):
                frames.numbers(column, f"Column {j}")
            series = cells
    array = jnp.asarray(series) if is_remote(series) else as_float(series, "series", np.float64)
    if array.ndim == 1:
        array = array[:, None]
    if array.ndim != 2 or not array.shape[1]:
        raise ValueError(
            f"series must have shape (rows, variables), got {array.shape}. Stack replicate "
            "series and label them with groups=, or fit each alone with jax.vmap."
        )
    return array
