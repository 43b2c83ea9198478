"""What the linear models' entry points share: their common options, and running the plan."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from jax.typing import DTypeLike

from sokolstat.core import frames
from sokolstat.core.loops import is_traced
from sokolstat.core.options import count, levels_of, require_choice, require_room
from sokolstat.core.precision import require, working_dtype
from sokolstat.core.report import changed
from sokolstat.core.status import Status, guarded, peek, settle
from sokolstat.core.table import (
    Data,
    Names,
    for_columns,
    read_column,
    read_data,
    require_complete,
)
from sokolstat.risk.noise import one_scale
from sokolstat.sparse.folds import even_folds
from sokolstat.sparse.linear_results import CRITERIA
from sokolstat.sparse.method import GRID_SIZE, Method
from sokolstat.sparse.noise import is_tall
from sokolstat.sparse.selection import Inputs, Plan


class Request(NamedTuple):
    """A call's data and common options, checked."""

    data: Data
    names: Names
    sigma: Any
    folds: tuple[Any, int]  # each row's fold, and their number
    intercept: bool
    select: str
    risk: bool

    def penalty_weights(self, values: Any) -> Any:
        if values is None:
            return None
        size, dtype = self.data.x.shape[1], self.data.y.dtype
        values = for_columns(values, self.names, size, "penalty_weights", dtype)
        require(values, "penalty_weights", lambda w: w >= 0, "zero, positive or infinite")
        return values

    def penalties(self, values: Any, *, single: bool = False) -> Any:
        if single and np.shape(values):
            raise ValueError(
                "penalty must be one number. The function ending in _path takes several."
            )
        if single and values is None and not self.risk and self.select in ("sure", "bic"):
            raise ValueError(
                f"select={self.select!r} needs the risk. Give a penalty, or risk=True."
            )
        name = "penalty" if single else "penalties"
        return None if values is None else levels_of(values, name, self.data.y.dtype)

    def attempt(self, method: Method, levels: Any, settings: Any, *, single: bool = False) -> Any:
        (folds, number), (rows, columns) = self.folds, self.data.x.shape
        points = GRID_SIZE if levels is None else len(levels)
        size = points * (columns + rows * (self.select == "loo"))
        require_room(size, "The path", "Give fewer penalties.")
        plan = Plan(
            method, self.intercept, self.select, number, self.risk, is_tall(self.data), single
        )
        return self.checked(plan, Inputs(self.data, levels, self.sigma, folds, settings))

    def checked(self, plan: Callable, inputs: Any) -> Any:
        """Run the plan, and name its result's columns or the cell behind a refusal.

        The plan does not know the names, so that other names compile nothing.
        """
        result = changed(guarded(plan, inputs), columns=self.names)
        if (path := getattr(result, "path", None)) is not None:
            result = changed(result, path=changed(path, columns=self.names))
        if peek(result.status) == Status.BAD_INPUT and not is_traced(inputs):
            require_complete(self.data.x, self.names)
            frames.require_complete(np.asarray(self.data.y), "y")
            raise ValueError("The squares of X or y overflow. Rescale them.")
        return result

    def run(self, method: Method, levels: Any, settings: Any, single: bool, throw: bool) -> Any:
        return settle(self.attempt(method, levels, settings, single=single), throw=throw)


def request(
    X: Any,
    y: Any,
    *,
    weights: Any,
    sigma: Any,
    intercept: bool,
    dtype: DTypeLike | None,
    select: str = "sure",
    folds: Any = None,
    risk: bool = True,
) -> Request:
    require_choice(select, "select", CRITERIA)
    data, names = read_data(X, y, weights, dtype := working_dtype(dtype))
    if folds is not None and select != "cv":
        raise ValueError('folds= goes with select="cv".')
    split = _folds(folds, X, len(data.y)) if select == "cv" else (None, 0)
    sigma = None if sigma is None else one_scale(sigma, dtype)
    return Request(data, names, sigma, split, bool(intercept), select, bool(risk))


def _folds(folds: Any, X: Any, rows: int) -> tuple[Any, int]:
    if np.ndim(folds):
        codes = frames.codes({"folds": np.asarray(read_column(folds, "folds", X, rows))}, rows)
    else:
        codes = even_folds(rows, 10 if folds is None else count(folds, "folds", 2))
    if not codes.any():
        raise ValueError("Cross-validation needs two or more folds.")
    return codes, int(codes.max()) + 1
