"""The user's data as pytrees of arrays, and the function that reads them, staged."""

import datetime
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from sokolstat.core import frames
from sokolstat.core.loops import is_traced
from sokolstat.core.parameters import Layout
from sokolstat.core.staging import Staged, stage

LARGE = 20_000  # entries from which an array is worth moving to the device once and for all


@jax.tree_util.register_pytree_with_keys_class
class Record(dict):
    """A frame's columns in their order, by key or as attributes."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"There is no column {name!r}; the columns are {list(self)}.")
        return self[name]

    def tree_flatten_with_keys(self) -> tuple:
        return [(jax.tree_util.DictKey(key), x) for key, x in self.items()], tuple(self)

    @classmethod
    def tree_unflatten(cls, keys: tuple, columns: Any) -> "Record":
        return cls(zip(keys, columns, strict=True))


def _is_record(node: Any) -> bool:
    return isinstance(node, Record)


def _is_column(node: Any) -> bool:
    """Whether a list or tuple spells out an array, rather than holding several."""
    if not isinstance(node, list | tuple) or not node or hasattr(node, "_fields"):
        return False
    first = node[0]
    if isinstance(first, list):
        return isinstance(node, list) and _is_column(first)
    return first is None or np.isscalar(first) or isinstance(first, datetime.date)


class Reader:
    """Copies data into arrays. Text and dates become codes, and may not be computed with."""

    def __init__(self, dtype: np.dtype) -> None:
        self.dtype = dtype
        self.labels: dict[int, str] = {}  # the complaint for each array of codes, by identity
        self.index: tuple[frames.Columns, str] | None = None

    def read(self, data: Any, name: str) -> Any:
        if isinstance(data, Array) or (type(data) is np.ndarray and not data.dtype.names):
            return self._array(data, name)

        def part(path: tuple, node: Any) -> Any:
            label = f"{name}{jax.tree_util.keystr(path)}"
            if isinstance(node, Mapping):
                return Record({key: self.read(x, f"{label}[{key!r}]") for key, x in node.items()})
            if isinstance(node, Array) or np.ma.isMA(node) or _is_column(node):
                return self._array(node, label)
            if levels := frames.index(node):
                self.index = self.index or (levels, label)
                frames.require_aligned(*self.index, node, label)
            table = frames.columns(node, label)
            if table is None:
                return self._array(node, label)
            if len(getattr(node, "shape", ())) == 1 and not isinstance(node, np.ndarray):
                return self._array(next(iter(table.values())), label)
            return Record({key: self._array(x, f"{label}[{key!r}]") for key, x in table.items()})

        return jax.tree.map_with_path(
            part, data, is_leaf=lambda x: isinstance(x, Mapping) or _is_column(x)
        )

    def _array(self, values: Any, name: str) -> Any:
        if not isinstance(values, Array):
            values = self._numbers(values, name)
        if values.dtype.kind == "c":
            raise ValueError(f"{name} must hold real numbers, got {values.dtype}.")
        if values.dtype.kind == "b" or id(values) in self.labels:
            return values if isinstance(values, Array) else self._own(values)
        wanted = jax.dtypes.canonicalize_dtype(int) if values.dtype.kind in "iu" else self.dtype
        if isinstance(values, Array):
            return values if values.dtype == wanted else values.astype(wanted)
        if values.dtype.kind in "iu" and values.size and values.max() > np.iinfo(wanted).max:
            wanted = self.dtype
        return self._own(values.astype(wanted, copy=False))

    def _own(self, values: np.ndarray) -> Any:
        """A fit keeps its data, which the caller may go on to change."""
        if id(values) in self.labels:
            return values
        return values.copy() if values.size < LARGE else jax.device_put(values, may_alias=False)

    def _numbers(self, values: Any, name: str) -> np.ndarray:
        if np.ma.isMA(values):
            return np.ma.filled(values.astype(float), np.nan)
        try:
            array = np.asarray(values)
        except ValueError:
            raise ValueError(f"{name} must be a rectangular array.") from None
        if array.dtype.kind in "biufc":
            return array
        column = frames.vector(np.asarray(values, getattr(values, "dtype", object)).ravel(), name)
        try:
            return frames.numbers(column, name).reshape(array.shape)
        except ValueError as error:
            codes = frames.label_codes(column).reshape(array.shape).astype(self.dtype)
            self.labels[id(codes)] = str(error)
            return codes

    def numbers(self, data: Any, name: str) -> Any:
        """`data` as floats."""
        tree = self.read(data, name)
        if self.labels:
            self.require_numbers(tree, jax.tree.map(lambda _: True, tree))
        return as_floats(tree, self.dtype)

    def require_numbers(self, tree: Any, used: Any) -> None:
        if self.labels:
            for leaf, read in zip(jax.tree.leaves(tree), jax.tree.leaves(used), strict=True):
                if read and id(leaf) in self.labels:
                    raise ValueError(self.labels[id(leaf)])


def as_floats(tree: Any, dtype: Any) -> Any:
    if hasattr(tree, "dtype"):
        return tree if tree.dtype == dtype else tree.astype(dtype)
    return jax.tree.map(lambda leaf: as_floats(leaf, dtype), tree)


@dataclass(frozen=True)
class Caller:
    """Calls `function(params, data)` on a flat vector, and checks what it returns."""

    layout: Layout
    finish: Callable[[Any], Array]  # hashable
    promote: bool = True  # integers and booleans
    stack: bool = False  # frames into matrices

    def __call__(self, function: Callable, theta: Array, data: Any) -> Array:
        if self.promote:
            data = as_floats(data, theta.dtype)
        if self.stack:
            data = jax.tree.map(_as_matrix, data, is_leaf=_is_record)
        result = function(self.layout.unflatten(theta), data)
        for leaf in jax.tree.leaves(result):
            kind = jnp.result_type(leaf)
            narrow = jnp.issubdtype(kind, jnp.floating) and kind.itemsize < theta.dtype.itemsize
            if narrow or kind.kind == "c":
                raise ValueError(
                    f"The function returns {kind}, but the fit is in {theta.dtype}. Keep it in "
                    "that type; a complex response is two real ones."
                )
        return self.finish(result).astype(theta.dtype)


def _as_matrix(node: Any) -> Any:
    return jnp.stack(list(node.values()), axis=-1) if _is_record(node) else node


def stage_on(function: Any, layout: Layout, finish: Callable, theta: Any, data: Any) -> Staged:
    """Stage the function on the first form of the data that it accepts.

    Integers are promoted unless it indexes with them, and a frame is a matrix if it must be.
    """
    if not callable(function):
        raise ValueError(f"The first argument must be a function, got {type(function).__name__}.")
    errors = []
    for promote, stack in ((True, False), (False, False), (True, True)):
        try:
            return stage(function, Caller(layout, finish, promote, stack), theta, data)
        except (TypeError, IndexError, KeyError, AttributeError) as error:
            errors.append(error)
    raise errors[0]


def like(new: Any, old: Any, used: Any, name: str) -> Any:
    """New data with the columns that were read from the old frame, in their order."""
    if not _is_record(old) or not _is_record(new):
        return new
    keys = [key for key in old if any(jax.tree.leaves(used[key]))]
    if absent := [key for key in keys if key not in new]:
        raise ValueError(f"{name} lacks the columns {absent}.")
    return Record({key: new[key] for key in keys})


def one_row(data: Any) -> Any:
    return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape[1:], leaf.dtype), data)


def has_rows(leaf: Any, rows: int) -> bool:
    return leaf.shape[:1] == (rows,)


def take(tree: Any, index: Any, rows: int) -> Any:
    """Rows of every array that has them."""

    def pick(leaf: Any) -> Any:
        return (leaf if is_traced(leaf, index) else np.asarray(leaf))[index]

    return jax.tree.map(lambda leaf: pick(leaf) if has_rows(leaf, rows) else leaf, tree)


def named_leaves(tree: Any, used: Any, name: str) -> dict[Hashable, Any]:
    """The arrays that are read, under the names that a user would give them."""
    flags = jax.tree.leaves(used) if used is not True else None
    leaves = jax.tree.leaves_with_path(tree)
    return {
        f"{name}{jax.tree_util.keystr(path)}": leaf
        for i, (path, leaf) in enumerate(leaves)
        if flags is None or flags[i]
    }
