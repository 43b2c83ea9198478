"""What the entry points share: bounds, settings, missing rows, and running the fit."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from sokolstat.core.devices import is_addressable, is_remote
from sokolstat.core.loops import is_traced
from sokolstat.core.options import count, positive, require_choice, require_key
from sokolstat.core.parameters import Layout
from sokolstat.core.report import assembled, listed
from sokolstat.core.status import FitError, Status, blank, guarded, peek
from sokolstat.estimation import data, diagnosis
from sokolstat.estimation.covariance import default_recipe
from sokolstat.estimation.estimate import Estimate
from sokolstat.estimation.fitting import Outcome, Plan, Task
from sokolstat.estimation.starts import Search
from sokolstat.solvers.damped import Box

MOST_PARAMETERS = 5000
MOST_STEPS = 5000
TOLERANCE = 1e-8


def require_size(layout: Layout) -> None:
    if layout.size > MOST_PARAMETERS:
        raise ValueError(
            f"start has {layout.size} parameters. Their curvature is a dense matrix, so the limit "
            f"is {MOST_PARAMETERS}."
        )


def read_bounds(layout: Layout, bounds: Any, dtype: np.dtype) -> tuple[Any, Any]:
    if bounds is not None and not (isinstance(bounds, tuple | list) and len(bounds) == 2):
        raise ValueError("bounds must be a pair (lower, upper), each shaped like start.")
    if type(bounds) is list and all(type(side) is tuple and len(side) == 2 for side in bounds):
        raise ValueError("bounds is the tuple (lower, upper), not a pair for each parameter.")
    lower, upper = (
        layout.spread(side, default, "bounds", dtype)
        for side, default in zip(bounds or (None, None), (-np.inf, np.inf), strict=True)
    )
    if not is_traced(lower, upper) and (crossed := ~(lower <= upper)).any():
        names = listed(np.array(layout.names)[crossed])
        raise ValueError(f"bounds must be (lower, upper) with lower <= upper, but not for {names}.")
    return lower, upper


def box_of(layout: Layout, start: Any, bounds: Any, fixed: Any) -> Box | None:
    require_size(layout)
    if bounds is None and fixed is None:
        return None
    lower, upper = read_bounds(layout, bounds, start.dtype)
    if fixed is not None:
        held = np.isin(np.arange(layout.size), layout.positions(fixed, "fixed"))
        values = layout.spread(fixed, 0, "fixed", start.dtype) if isinstance(fixed, dict) else start
        xp = jnp if is_traced(values, lower, upper) else np
        lower, upper = xp.where(held, values, lower), xp.where(held, values, upper)
    return Box(lower, upper)  # pyright: ignore[reportArgumentType]


def settings_of(tolerance: Any, max_steps: int, dtype: np.dtype) -> Any:
    if type(tolerance) is not float or not tolerance > 0:
        tolerance = positive(tolerance, "tolerance", dtype)
    xp = jnp if isinstance(tolerance, jnp.ndarray) else np
    return xp.array([tolerance, count(max_steps, "max_steps", 1)], dtype)


def search_of(starts: int, key: Any, linear: tuple[int, ...] = ()) -> tuple:
    if count(starts, "starts", 1) > 1:
        require_key(key, "starts=")
        return (Search(key, starts, linear),)
    return (Search(None, 1, linear),) if linear else ()


def complete(problem: Any, missing: str) -> tuple[Any, Any]:
    """The problem without its incomplete rows if they are to be dropped, and a mask of the rest."""
    require_choice(missing, "missing", ("raise", "drop"))
    if missing == "raise":
        return problem, None
    arrays = problem.arrays().values()
    if is_remote(list(arrays)):
        raise ValueError(
            'missing="drop" cannot see traced or sharded data. Fill such rows, at weight zero.'
        )
    kept = np.ones(problem.rows, bool)
    for leaf in arrays:
        if data.has_rows(leaf, problem.rows):
            kept[diagnosis.rows_where(np.isnan(leaf))] = False
    if not kept.any():
        raise ValueError("No rows are left: every one has a missing value.")
    return (problem, None) if kept.all() else (problem.take(kept), kept)


def planned(plan: Plan, task: Task) -> Outcome:
    try:
        return guarded(plan, task)
    except TypeError as error:
        if "custom_vjp" not in str(error):
            raise
        raise ValueError(
            "The function has only reverse-mode derivatives, and the fit needs forward mode. In "
            "diffrax, pass adjoint=diffrax.ForwardMode() for nls, or diffrax.DirectAdjoint() for "
            "the other fits. Elsewhere, write a custom_jvp instead of a custom_vjp."
        ) from error


def run[Result: Estimate](
    result: type[Result],
    task: Task,
    layout: Layout,
    kept: Any,
    record: int,
    throw: bool,
    index: Any = None,
) -> Result:
    outcome = planned(Plan(layout, record), task.padded())
    task = task._replace(starters=()) if task.starters else task

    def fit_of(outcome: Outcome) -> Result:
        fields = {"task": task, "outcome": outcome, "recipe": default_recipe(task.problem)}
        return assembled(result, fields | {"kept": kept, "layout": layout, "index": index})

    if status := peek(outcome.status):
        refused = status in (Status.BAD_INPUT, Status.TOO_FEW_ROWS, Status.NOT_LINEAR)
        if throw or (refused and not is_traced(task)):
            rows = None if kept is None else np.flatnonzero(kept)
            detail = None
            if is_addressable(task):
                detail = diagnosis.explain(jax.device_get(task), outcome, layout, rows)
            if refused:
                raise ValueError(status.cause)
            raise FitError(status, fit_of(outcome), detail)
        outcome = blank(outcome)
    return fit_of(outcome)
