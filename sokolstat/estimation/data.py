"""The user's data as pytrees of arrays, and the function that reads them, staged."""

import datetime
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
lazy from jax.experimental import checkify

from sokolstat.core import frames
from sokolstat.core.loops import is_traced
from sokolstat.core.parameters import Layout
from sokolstat.core.staging import Staged, stage
from sokolstat.estimation.columns import MOST_LABELS, Record, Text

LARGE = 20_000  # entries from which an array is worth moving to the device once and for all
_COMPARE = 'A model can compare text with a label, as in x.sex == "f".'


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
    """Copies data into arrays."""

    def __init__(self, dtype: np.dtype) -> None:
        self.dtype = dtype
        self.titles: dict[str, str] = {}  # the names of pandas or polars series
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
                [(title, column)] = table.items()
                self.titles[label] = str(title)
                return self._array(column, label)
            return Record({key: self._array(x, f"{label}[{key!r}]") for key, x in table.items()})

        return jax.tree.map_with_path(
            part, data, is_leaf=lambda x: isinstance(x, Mapping) or _is_column(x)
        )

    def _array(self, values: Any, name: str) -> Any:
        if not isinstance(values, Array):
            values = self._numbers(values, name)
            if isinstance(values, Text):
                return values
        if values.dtype.kind == "c":
            raise ValueError(f"{name} must hold real numbers, got {values.dtype}.")
        wanted = values.dtype if values.dtype.kind == "b" else self.dtype
        if values.dtype.kind in "iu":
            whole = jax.dtypes.canonicalize_dtype(int)
            fits = isinstance(values, Array) or values.max(initial=0) <= np.iinfo(whole).max
            wanted = whole if fits else wanted
        if isinstance(values, Array):
            return values if values.dtype == wanted else values.astype(wanted)
        # A fit keeps its data, which the caller may go on to change.
        if values.size < LARGE:
            return values.astype(wanted)
        return jax.device_put(values.astype(wanted, copy=False), may_alias=False)

    def _numbers(self, values: Any, name: str) -> np.ndarray | Text:
        if not isinstance(getattr(values, "dtype", self.dtype), np.dtype):  # a pandas array
            values = frames.vector(values, name)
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
            codes = frames.label_codes(column)
            first = np.unique(codes, return_index=True)[1]
            labels = tuple(column[first].tolist()) if len(first) <= MOST_LABELS else None
            return Text(
                codes.reshape(array.shape).astype(self.dtype), labels, f"{error} {_COMPARE}"
            )

    def numbers(self, data: Any, name: str) -> Any:
        """`data` as floats."""
        tree = self.read(data, name)
        for leaf in () if type(tree) is np.ndarray else jax.tree.leaves(tree, _is_text):
            if isinstance(leaf, Text):
                leaf.refuse()
        return as_floats(tree, self.dtype)


def _is_text(node: Any) -> bool:
    return isinstance(node, Text)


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
        except ValueError as error:
            if "__jax_array__" not in str(error):
                raise
            complaints = [x.complaint for x in jax.tree.leaves(data, _is_text) if _is_text(x)]
            raise ValueError(f"Labels are used as numbers. {' '.join(complaints)}") from error
    if "positional argument" in str(errors[0]):
        raise ValueError("The function takes two arguments: (params, data).") from errors[0]
    errors[0].add_note("The function is called with the parameters first, and then the data.")
    raise errors[0]


def require_indices(staged: Staged, evaluate: Callable, *args: Any) -> None:
    """Refuse data that index outside an array, which JAX would silently clamp."""
    if not staged.origin.adapter.promote and not is_traced(args):
        error = _index_error(evaluate, *args)
        if not is_traced(error) and (message := error.get()):
            raise ValueError(f"The data hold an index that is out of range: {message}")


@partial(jax.jit, static_argnums=0)
def _index_error(evaluate: Callable, *args: Any) -> Any:
    return checkify.checkify(evaluate, errors=checkify.index_checks)(*args)[0]


def like(new: Any, old: Any, used: Any, name: str) -> Any:
    """New data with the columns that were read from the old frame, in their order and codes."""
    if _is_text(new) and _is_text(old) and used.codes:
        return new.coded_like(old, name)
    if type(new) is type(old) in (tuple, list) and len(new) == len(old):
        return type(new)(like(*parts, name) for parts in zip(new, old, used, strict=True))
    if not _is_record(old) or not _is_record(new):
        return new
    keys = [key for key in old if any(jax.tree.leaves(used[key]))]
    if absent := [key for key in keys if key not in new]:
        raise ValueError(f"{name} lacks the columns {absent}.")
    return Record({key: like(new[key], old[key], used[key], f"{name}[{key!r}]") for key in keys})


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
        f"{name}{jax.tree_util.keystr(path)}".removesuffix(".codes"): leaf
        for i, (path, leaf) in enumerate(leaves)
        if flags is None or flags[i]
    }
