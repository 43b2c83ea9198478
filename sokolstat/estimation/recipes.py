"""The options of `robust` and `compare`, checked."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from sokolstat.core import frames
from sokolstat.core.devices import is_addressable, shards
from sokolstat.core.loops import is_traced, roomy
from sokolstat.core.options import count, require_choice
from sokolstat.core.staging import stage
from sokolstat.estimation import data
from sokolstat.estimation.columns import Text
from sokolstat.estimation.coupled import Coupled
from sokolstat.estimation.covariance import KINDS, Form, Recipe
from sokolstat.estimation.fitting import Task


def build(problem: Any, kept: Any, kind: str | None, cluster: Any, lag: Any, bread: Any) -> Recipe:
    kind = kind or ("HC0" if lag is None else "HAC")
    require_choice(kind, "kind", KINDS)
    curve = problem.kind == "nls"
    if kind == "OPG" and problem.kind != "mle":
        raise ValueError('"OPG" estimates a likelihood\'s information, so it needs mle.')
    if kind == "classical" and problem.kind in ("m_estimate", "z_estimate"):
        raise ValueError(f"{problem.kind} has only sandwiches; use mle for a likelihood.")
    if isinstance(problem, Coupled) and (kind in ("HC2", "HC3") or callable(bread)):
        raise ValueError('Rows of events have no leverage or information of their own. Use "HC0".')
    if cluster is not None and kind not in ("HC0", "HC1"):
        raise ValueError(f'Clusters go with "HC0" or "HC1", not with {kind!r}.')
    if lag is not None and kind != "HAC":
        raise ValueError(f'lag goes with "HAC", not with {kind!r}.')
    if kind == "HAC" and not is_traced(lag):
        default = int(4 * (problem.rows / 100) ** (2 / 9))
        lag = np.int32(count(default if lag is None else lag, "lag", 0))
    clusters = () if cluster is None else _clusters(problem, kept, cluster)
    room = ()
    if shards(problem) > 1 and not is_traced(clusters):  # the devices trade this many sums
        room = tuple(roomy(int(codes.max()) + 1) for codes in clusters)
    if callable(bread) and not curve:
        return Recipe(Form(kind, "information", room), clusters, lag, _information(problem, bread))
    bread = bread or ("gauss_newton" if curve and kind == "classical" else "hessian")
    require_choice(bread, "bread", ("hessian", "gauss_newton") if curve else ("hessian",))
    return Recipe(Form(kind, bread, room), clusters, lag)


def label_columns(spec: Any, table: Any, name: str, rows: int) -> dict:
    """The columns of labels that `spec` holds, or names in `table`."""
    if isinstance(spec, str):
        if not isinstance(table, Mapping) or spec not in table:
            raise ValueError(f"{name}={spec!r} names no column of the data.")
        return {spec: table[spec].codes if isinstance(table[spec], Text) else table[spec]}
    if isinstance(spec, list | tuple) and len(spec) != rows and len(spec) < 8:
        parts = [label_columns(part, table, f"{name}[{i}]", rows) for i, part in enumerate(spec)]
        found: dict = {}
        for i, part in enumerate(parts):
            found |= {f"{key} ({i})" if key in found else key: x for key, x in part.items()}
        return found
    if isinstance(spec, Array | np.ndarray) and spec.ndim == 2:
        return {f"{name}[{i}]": column for i, column in enumerate(spec.T)}
    return (
        {name: spec}
        if is_traced(spec)
        else frames.columns(spec, name) or {name: frames.vector(spec, name)}
    )


def _clusters(problem: Any, kept: Any, cluster: Any) -> tuple[Array, ...]:
    rows = problem.rows
    given = rows if kept is None else len(kept)
    table = problem.x if problem.kind == "nls" else problem.data
    columns = label_columns(cluster, table, "cluster", given)
    if len(columns) > 2:
        raise ValueError(f"cluster takes one or two columns, got {list(columns)}.")
    ways = []
    for key, column in columns.items():
        if len(column) not in (rows, given):
            raise ValueError(f"{key} has {len(column)} rows, but the data have {given}.")
        if len(column) != rows:
            column = column[np.asarray(kept)]
        ways.append(_codes(key, column))
    return (*ways, _codes("cluster", ways[0] * rows + ways[1])) if len(ways) == 2 else tuple(ways)


def _codes(key: Any, column: Any) -> Any:
    if is_traced(column):
        return jnp.unique(column, return_inverse=True, size=len(column))[1].astype(int)
    if not is_addressable(column):  # no process sees them all, so they must be codes already
        if column.dtype.kind not in "iu" or column.min() < 0 or column.max() >= len(column):
            raise ValueError(f"Across processes, {key} must number its clusters from zero.")
        return column
    return frames.codes({key: np.asarray(column)}, len(column))


@dataclass(frozen=True)
class _Square:
    size: int

    def __call__(self, matrix: Any) -> Array:
        if jnp.shape(matrix) != (self.size, self.size):
            shape = jnp.shape(matrix)
            raise ValueError(f"bread must return a square matrix of size {self.size}, got {shape}.")
        return jnp.asarray(matrix)


def _information(problem: Any, function: Callable) -> Any:
    caller = problem.function.origin.adapter
    theta = jax.ShapeDtypeStruct((caller.layout.size,), problem.function.result.dtype)
    caller = replace(caller, finish=_Square(caller.layout.size))
    return stage(function, caller, theta, data.one_row(problem.data))


def require_testable(box: Any, index: np.ndarray, values: Any, names: tuple) -> None:
    if box is None or is_traced(box, values):
        return
    lower, upper = (np.asarray(bound)[index] for bound in box)
    if len(bad := index[(lower == upper) | (values < lower) | (values > upper)]):
        raise ValueError(f"{names[bad[0]]} is fixed, or its null value is outside the bounds.")


def nesting(larger: Task, smaller: Task) -> int:
    """How many more free parameters the first of two fits to the same data has."""

    def free(task: Task) -> int:
        return len(task.start) if task.box is None else int(np.sum(task.box.lower < task.box.upper))

    ours, theirs = larger.problem, smaller.problem
    alike = (ours.kind, ours.rows) == (theirs.kind, theirs.rows)
    if alike and not is_traced(ours, theirs):
        alike = np.array_equal(ours.weights, theirs.weights)
        arrays = ours.arrays(), theirs.arrays()
        # The design of the smaller model may differ, but some column is the response of both.
        keys = {"y"} if ours.kind == "nls" else arrays[0].keys() & arrays[1].keys() - {"weights"}
        pairs = [(arrays[0][key], arrays[1][key]) for key in keys]
        same = [np.array_equal(a, b) for a, b in pairs if a.shape == b.shape]
        alike &= any(same) or not same
    if not alike:
        raise ValueError("compare needs two fits of one kind to the same response and weights.")
    if free(larger) <= free(smaller):
        raise ValueError("Call compare on the fit with more free parameters.")
    return free(larger) - free(smaller)
