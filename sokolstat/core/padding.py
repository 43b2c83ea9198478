"""Rows of no weight, added so that data of many lengths share one compiled program."""

import math
from typing import Any

import jax
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal

from sokolstat.core.dependence import CALLS, ELEMENTWISE
from sokolstat.core.devices import is_remote

FREE = 2**14  # operations that are lost in the overhead of a call
MOST_NUMBERS = 2**20  # in larger data, the copy would slow every call noticeably
_COARSE = 10, 20, 50, 100
_FINE = 1, 2, 3, 4, 6, 8, 10, 13, 16, 20, 26, 32, 40, 50, 64, 80, 100

# Where these keep one axis of rows, each row of the result is made from that row alone.
_LOCAL = ELEMENTWISE | frozenset(
    """argmax argmin broadcast_in_dim concatenate dot_general dynamic_slice gather iota reduce_and
    reduce_max reduce_min reduce_or reduce_prod reduce_sum reshape slice split squeeze stack
    transpose unstack""".split()  # noqa: SIM905
)
_NESTING = (*CALLS, "cond", "scan", "while")
_EXEMPT = {"shape", "new_sizes", "limit_indices", "slice_sizes", "sharding", "jvp_jaxpr_fun"}


def padded_rows(data: Any, rows: int, cost: int) -> int | None:
    """The length to pad to, at `cost` operations a row; None if the data should stay as they are.

    The lengths are round, since many data sets then need no padding. They are far apart only
    while the work is negligible.
    """
    unit = 10 ** max(len(str(rows)) - 2, 0)
    size = next(unit * first for first in _COARSE if unit * first >= max(rows, 100))
    if size * cost > FREE:
        size = next(unit * first for first in _FINE if unit * first >= rows)
    if size == rows or is_remote(data):
        return None
    return size if sum(x.size for x in jax.tree.leaves(data)) <= MOST_NUMBERS else None


def extended(array: Any, size: int, fill: Any = None) -> np.ndarray:
    """The array at `size` rows. The new ones hold `fill`, or else repeat the last."""
    array = np.asarray(array)
    longer = np.empty((size, *array.shape[1:]), array.dtype)
    longer[: len(array)], longer[len(array) :] = array, array[-1] if fill is None else fill
    return longer


def trimmed(tree: Any, rows: int) -> Any:
    """The first rows of each array. Slicing on the device would compile for each length."""
    if is_remote(tree):
        return jax.tree.map(lambda x: x[:rows], tree)
    return jax.device_put(jax.tree.map(lambda x: np.asarray(x)[:rows], tree))


def is_padded_form(short: Jaxpr, long: Jaxpr, rows: int, size: int) -> bool:
    """Whether `long` is `short` with `size` rows for `rows`, and no row can affect another.

    The axes of rows are those whose lengths differ between the two programs.
    """
    names: dict[Any, Any] = {}

    def row_axes(a: Any, b: Any) -> list[int] | None:
        """Of two atoms that stand in the same place; None unless they correspond."""
        if isinstance(a, Literal) or isinstance(b, Literal):
            alike = type(a) is type(b) and a.aval == b.aval and np.array_equal(a.val, b.val)
            return [] if alike else None
        if names.setdefault(a, b) is not b or a.aval.ndim != b.aval.ndim:
            return None
        moved = {k: x for k, x in enumerate(zip(a.aval.shape, b.aval.shape, strict=True))}
        axes = [k for k, (before, after) in moved.items() if before != after]
        alike = a.aval.dtype == b.aval.dtype and all(moved[k] == (rows, size) for k in axes)
        return axes if alike and len(axes) <= 1 else None

    def paired(ours: Any, theirs: Any) -> list | None:
        if len(ours) != len(theirs):
            return None
        axes = list(map(row_axes, ours, theirs, strict=True))
        return None if None in axes else axes

    def same(a: Any, b: Any) -> bool:
        if isinstance(a, Jaxpr):
            return is_padded_form(a, b, rows, size)
        if type(a) is tuple:
            return len(a) == len(b) and all(map(same, a, b, strict=True))
        return bool(a == b)

    def is_local(a: JaxprEqn, b: JaxprEqn) -> bool:
        inputs, outputs = paired(a.invars, b.invars), paired(a.outvars, b.outvars)
        if a.primitive is not b.primitive or inputs is None or outputs is None:
            return False
        if not all(same(x, b.params[key]) for key, x in a.params.items() if key not in _EXEMPT):
            return False
        name = a.primitive.name
        if name in _NESTING or not any(inputs + outputs):
            return True
        if name not in _LOCAL or not all(outputs) or (name == "gather" and all(inputs)):
            return False
        if name == "reshape":
            ends = zip((a.invars[0], a.outvars[0]), (inputs[0], outputs[0]), strict=True)
            return len({math.prod(x.aval.shape[:k]) for x, [k] in ends}) == 1  # pyright: ignore
        return True

    return (
        len(short.eqns) == len(long.eqns)
        and len(short.consts) == len(long.consts)
        and all(map(np.array_equal, short.consts, long.consts, strict=True))
        and paired(short.all_invars, long.all_invars) is not None
        and all(map(is_local, short.eqns, long.eqns, strict=True))
        and paired(short.outvars, long.outvars) is not None
    )
