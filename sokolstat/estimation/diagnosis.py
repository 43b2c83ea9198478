"""Why a fit failed, in terms of the user's rows and parameters. This runs only after a failure."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from sokolstat.core.linalg import hessian_columns, jacobian
from sokolstat.core.parameters import Layout
from sokolstat.core.report import listed
from sokolstat.core.status import Status
from sokolstat.estimation.fitting import Outcome, Task
from sokolstat.solvers.damped import clip

_DROP = ' missing="drop" leaves them out.'
_RESTART = "try another start, starts= or bounds"


def rows_where(mask: Any) -> np.ndarray:
    mask = np.atleast_1d(mask)
    return np.flatnonzero(mask.reshape(len(mask), -1).any(axis=1))


def _place(name: Any, rows: np.ndarray) -> str:
    return f"{name} in row{'s' * (len(rows) > 1)} {listed(rows)}"


def require_finite(problem: Any, *, suspects: Any = (), hint: str = _DROP) -> None:
    """Refuse missing values. An infinite one may be meant, unless its row is among the suspects."""
    arrays = {name: np.asarray(leaf) for name, leaf in problem.arrays().items()}
    missing = {name: rows_where(np.isnan(leaf)) for name, leaf in arrays.items()}
    if places := [_place(name, rows) for name, rows in missing.items() if len(rows)]:
        raise ValueError(f"Missing values: {'; '.join(places)}.{hint}")
    for name, leaf in arrays.items():
        rows = rows_where(np.isinf(leaf))
        if len(rows := rows if name == "y" else np.intersect1d(rows, suspects)):
            raise ValueError(f"Infinite values: {_place(name, rows)}.")


def explain(task: Task, outcome: Outcome, layout: Layout, kept: Any) -> str | None:
    """The cause of a failed fit. Bad data raise `ValueError` instead."""
    problem, status, names = task.problem, Status(int(outcome.status)), np.array(layout.names)
    if status == Status.BAD_INPUT:
        require_finite(problem)
        if len(bad := names[~np.isfinite(np.asarray(task.start))]):
            raise ValueError(f"start must be finite, but is not for {listed(bad)}.")
    if status == Status.TOO_FEW_ROWS:
        count = int(outcome.totals.observations)
        raise ValueError(f"Too few rows: {count} observations for {layout.size} parameters.")
    if status == Status.BAD_START:
        return _bad_start(task, names, kept)
    if status == Status.NOT_IDENTIFIED:
        return _unidentified(task, outcome, names)
    if status == Status.NOT_CONVERGED:
        steps = int(outcome.totals.steps)
        if steps >= task.settings[1]:
            return f"No convergence in {steps} steps. Raise max_steps, or {_RESTART}."
        return (
            f"The solver stalled after {steps} steps, short of a minimum. The function may have a "
            f"kink there, or the minimum may lie at infinity. The error's result holds the best "
            f"point. Hold a knot there with fixed=, or {_RESTART}."
        )
    return None


def _bad_start(task: Task, names: np.ndarray, kept: Any) -> str:
    start = clip(task.box, task.start)
    terms, slopes = jax.jit(lambda problem: jacobian(problem.terms, start))(task.problem)
    rows, culprit = rows_where(~np.isfinite(terms)), "The function is"
    if not len(rows):
        broken = ~np.isfinite(slopes)
        rows = rows_where(broken.any(axis=0))
        culprit = f"The derivative in {listed(names[rows_where(broken)])} is"
    if kept is None:
        require_finite(task.problem, suspects=rows)
    if not len(rows):
        return "The sums over the rows, or the second derivatives, are not finite at the start."
    rows = rows if kept is None else np.asarray(kept)[rows]
    return (
        f"{culprit} not finite at {_place('the start,', rows)}. Choose another start, unless such "
        "data are impossible under the model."
    )


@jax.jit
def _sensitivity(problem: Any, theta: Any) -> Any:
    """A matrix with a column for each parameter, whose null space is the fit's."""
    problem = problem.settled(theta)
    if problem.kind == "nls":
        return jacobian(problem.roots, theta)[1].T
    return hessian_columns(problem.gradient, theta, jnp.eye(len(theta), dtype=theta.dtype))


def _unidentified(task: Task, outcome: Outcome, names: np.ndarray) -> str:
    problem, theta = task.problem, np.asarray(outcome.theta)
    free = np.ones(len(theta), bool)
    if task.box is not None:
        free = (theta > task.box.lower) & (theta < task.box.upper)
    matrix = np.nan_to_num(np.asarray(_sensitivity(problem, theta))[:, free])
    if problem.kind in ("mle", "m_estimate"):
        matrix = matrix[free]
        sizes = np.sqrt(np.abs(np.diag(matrix)))
        matrix /= (sizes + (sizes == 0))[:, None]
    else:
        sizes = np.linalg.norm(matrix, axis=0)
    _, values, vectors = np.linalg.svd(matrix / (sizes + (sizes == 0)), full_matrices=False)
    null = values <= np.finfo(theta.dtype).eps ** 0.45 * values.max(initial=0)
    involved = np.linalg.norm(vectors[null], axis=0) > 0.01
    if not involved.any():
        # The curvature is fading in some direction, though not yet relative to the others.
        spread = np.nan_to_num(np.linalg.norm(outcome.frame.basis, axis=1), nan=np.inf)
        involved = (spread > 1e3 * (np.abs(theta) + np.abs(task.start)))[free]
    culprits = listed(names[free][involved] if involved.any() else names[free])
    hint = " A loss with the wrong sign, or no curvature as for quantiles, also ends so."
    return (
        f"Not identified: {culprits}. Where the solver stopped they have no effect, trade off "
        f"exactly or run away to infinity. Fix or remove a redundant one, or {_RESTART}."
    ) + hint * (problem.kind != "nls")
