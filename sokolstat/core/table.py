"""A matrix of columns, and perhaps a response, as users hold them."""

from collections.abc import Hashable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from sokolstat.core import frames
from sokolstat.core.loops import is_traced
from sokolstat.core.padding import extended, padded_rows
from sokolstat.core.precision import as_float, require

type Names = tuple[Hashable, ...] | None  # None for an array


class Data(NamedTuple):
    x: Array
    y: Array
    weights: Array | None

    def padded(self) -> Data:
        """With further rows of no weight, at a length that many tables share."""
        size = padded_rows(self, *self.x.shape)
        if size is None:
            return self
        weights = np.ones(len(self.y), self.y.dtype) if self.weights is None else self.weights
        return Data._make(
            [extended(self.x, size), extended(self.y, size), extended(weights, size, 0)]
        )


def column_names(names: Names, size: int) -> tuple:
    return names or tuple(f"x{j}" for j in range(size))


def read_columns(X: Any, dtype: Any) -> tuple[Any, Names]:
    table = frames.columns(X, "X")
    for key, column in (table or {}).items():
        frames.require_uncoded(column, f"X[{key!r}]")
    x = X if table is None else frames.matrix(table, "X")
    x = x if isinstance(x, jax.Array) and x.dtype == dtype else as_float(x, "X", dtype)
    if x.ndim not in (1, 2):
        raise ValueError(f"X must have shape (rows, columns), got shape {x.shape}.")
    if not x.size:
        raise ValueError(f"X has no rows or no columns: its shape is {x.shape}.")
    return (x[:, None] if x.ndim == 1 else x), None if table is None else tuple(table)


def read_column(values: Any, name: str, X: Any, rows: int) -> Any:
    """One entry for each row of X."""
    if isinstance(values, str):
        raise ValueError(f"{name} must be a column and not its name, as in frame[{values!r}].")
    frames.require_aligned(frames.index(X), "X", values, name)
    if not isinstance(values, jax.Array) and not is_traced(values):
        single = getattr(values, "shape", ())[1:] == (1,) and isinstance(values, np.ndarray)
        values = frames.vector(values[:, 0] if single else values, name)
    if np.shape(values) not in ((rows,), (rows, 1)):
        raise ValueError(f"X has {rows} rows, but {name} has shape {np.shape(values)}.")
    return values


def read_data(X: Any, y: Any, weights: Any, dtype: Any) -> tuple[Data, Names]:
    x, names = read_columns(X, dtype)

    def numbers(values: Any, name: str) -> Any:
        values = read_column(values, name, X, len(x))
        values = frames.numbers(values, name) if isinstance(values, np.ndarray) else values
        return as_float(values, name, dtype).reshape(-1)

    if weights is not None:
        frames.require_aligned(frames.index(y), "y", weights, "weights")
        weights = numbers(weights, "weights")
        require(weights, "weights", lambda w: (w >= 0) & (w < np.inf), "finite and >= 0")
        require(weights, "weights", lambda w: w.any(), "positive somewhere")
    return Data(x, numbers(y, "y"), weights), names


def require_complete(x: Any, names: Names) -> None:
    """Name the first cell that is missing or infinite."""
    if not (finite := np.isfinite(x := np.asarray(x))).all():
        j = int(finite.all(axis=0).argmin())
        frames.require_complete(x[:, j], f"Column {j if names is None else names[j]!r} of X")


def for_columns(values: Any, names: Names, size: int, name: str, dtype: Any) -> Any:
    """A number for each column: from a sequence, or by name with one for those left out."""
    values = frames.by_label(values, name)
    if isinstance(values, dict):
        keys = names or range(size)
        if unknown := [key for key in values if key not in keys]:
            raise ValueError(f"{name} names {unknown}, which are not columns of X.")
        values = [values.get(key, 1) for key in keys]
    values = as_float(values, name, dtype)
    if values.shape != (size,):
        raise ValueError(f"X has {size} columns, but {name} has shape {values.shape}.")
    return values


def like_training(X: Any, names: Names, size: int, dtype: Any) -> Any:
    """New rows, with the columns in the order of the fit."""
    if names and getattr(X, "ndim", 0) == 1 and set(frames.row_labels(X) or ()) >= set(names):
        X = X.to_frame().T.infer_objects()  # one row of a pandas frame
    table = frames.columns(X, "X")
    if table is not None and names is not None:
        keys = list(table)
        X = {keys[j]: table[keys[j]] for j in frames.positions(keys, names, "X")}
    x, found = read_columns(X, dtype)
    if x.shape[1] != size:
        raise ValueError(
            f"X must have shape (rows, {size}), got {np.shape(x if table else X)}. One row must "
            "keep its axis, as in X[:1] or frame.iloc[[0]]."
        )
    if not is_traced(x):
        require_complete(x, found)
    return x
