"""The stages of a path and of a fit, in order.

Each stage is compiled by itself, so direct calls share them between `path` and `fit` and, after
the first stage, between series of any length.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from sokolstat.core.status import Status, first_failure, peek
from sokolstat.ou import select
from sokolstat.ou.estimates import edge_scores, in_user_units, intercept, last_row, standard_errors
from sokolstat.ou.missing import complete
from sokolstat.ou.noise import diffusion, precision, step_noise
from sokolstat.ou.penalised import Risks, Solutions, path_risks, solve_path
from sokolstat.ou.problem import Inputs, Problem, impute, pilot, pose, resolved, summarise
from sokolstat.ou.reduction import Reduced
from sokolstat.ou.results import Network, Path
from sokolstat.ou.transitions import Transitions
from sokolstat.ou.volatility import discounted, spells


class Collinear(Exception):
    """Stops a direct call early, with the regressors' moments for a diagnosis."""


@dataclass(frozen=True)
class PathPlan:
    nodes: int
    fit_mean: bool
    risk: bool

    def _prepare(self, inputs: Inputs) -> tuple[Transitions, Problem]:
        if isinstance(rows := inputs.rows, Reduced):
            data, summary = rows.tail, rows.summary
        else:
            data, summary = summarise(rows, self.nodes, self.fit_mean)
        problem = pose(summary, inputs._replace(rows=None, key=None))
        if peek(problem.status) == Status.COLLINEAR:
            raise Collinear(problem.nodes.zz.sum(axis=0))
        return (data, problem) if isinstance(rows, Reduced) else impute(data, problem)

    def _path(self, inputs: Inputs, problem: Problem, generous: Array | None) -> tuple:
        solutions, noise, risks = solve_path(problem, inputs.penalties), None, None
        if generous is not None:
            noise = step_noise(problem.nodes, generous, problem.rows)
            risks = path_risks(problem, solutions, noise)
        return _path_result(problem, solutions, risks, inputs.penalties), solutions, noise, risks

    def __call__(self, inputs: Inputs) -> Path | Network:
        problem = self._prepare(inputs)[1]
        return self._path(inputs, problem, pilot(problem) if self.risk else None)[0]


@jax.jit
def _path_result(
    problem: Problem, path: Solutions, risks: Risks | None, asked: Array | None
) -> Path:
    status = path.status
    if risks is not None:
        status = first_failure(status, (jnp.isfinite(risks.risk), Status.NOT_IDENTIFIED))
    at_bound = (path.thetas <= problem.penalty.lower).any(axis=2)
    df, df_se, risk = risks or (None, None, None)
    columns = path.penalties, problem.units.drift(path.thetas), df, df_se, risk, at_bound
    if asked is not None:
        rank = jnp.argsort(jnp.argsort(asked, descending=True))
        columns = jax.tree.map(lambda column: column[rank], columns)
    fields: Any = *columns, problem.units.scale, status
    return Path(*fields)


@dataclass(frozen=True)
class NetworkPlan(PathPlan):
    rule: select.Rule
    capacity: int
    bootstrap: int

    def __call__(self, inputs: Inputs) -> Network:
        data, problem = self._prepare(inputs)
        generous, rows = pilot(problem), inputs.rows
        reduced = isinstance(rows, Reduced)
        problem = discounted(problem, rows.spells if reduced else spells(data, problem, generous))
        path, solutions, noise, risks = self._path(inputs, problem, generous)
        sample = select.Sample(data, None if reduced else rows.progress)
        choice = select.choose(self.rule, self.capacity, sample, problem, solutions, noise, risks)
        loss, theta, converged = problem.loss, choice.theta, True
        if self.rule == "network":
            loss, refit = select.refit(problem, theta, solutions.tolerance)
            theta, converged = refit.x, refit.converged

        noise = step_noise(problem.nodes, theta, problem.rows)
        run = partial(standard_errors, problem, loss, theta, noise)
        errors = select.with_room(run, self.capacity, problem)
        constant = intercept(data, theta, self.fit_mean)
        covariance = diffusion(problem.nodes, theta, problem.rows)
        if reduced and data.gaps is not None:
            data = _filled(data, problem, theta, noise)
        parts = errors, constant, covariance, last_row(data, None if reduced else rows.inputs)
        estimates = in_user_units(problem, theta, *parts, self.fit_mean)

        resampled = None
        if inputs.key is not None:
            args = sample, problem, solutions.penalties
            resampled = select.bootstrap(self.rule, self.capacity, args, inputs.key, self.bootstrap)
        chosen = choice._replace(theta=theta)
        rest = _describe(problem, solutions, risks, chosen)
        status = _network_status(
            problem, path, chosen, converged, errors.status, covariance, resampled
        )
        frequencies, replicates = resampled[:2] if resampled else (None, None)
        return Network(
            **estimates._asdict(),
            **rest,
            frequencies=frequencies,
            replicates=replicates,
            path=path,
            status=status,
            rule=self.rule,
        )


@jax.jit
def _filled(tail: Transitions, problem: Problem, theta: Array, noise: Array) -> Transitions:
    return complete(tail, theta, precision(problem.nodes, noise, problem.rows))


@jax.jit
def _describe(
    problem: Problem, path: Solutions, risks: Risks, choice: select.Choice
) -> dict[str, Array]:
    df = risks.df[choice.position]
    if choice.evidence is not None:
        df = problem.penalty.restricted(choice.theta != 0).free(choice.theta).sum(dtype=df.dtype)
    return {
        "penalty": path.penalties[choice.position],
        "df": df,
        "scores": edge_scores(problem, path, choice.evidence),
    }


@jax.jit
def _network_status(
    problem: Problem,
    path: Path,
    choice: select.Choice,
    converged: Array | bool,
    errors: Array,
    covariance: Array,
    resampled: select.Frequencies | None,
) -> Array:
    return first_failure(
        path.status,
        choice.status,
        (resolved(problem, choice.theta), Status.TOO_FEW_NODES),
        (jnp.asarray(converged), Status.NOT_CONVERGED),
        errors,
        (jnp.isfinite(covariance), Status.NOT_IDENTIFIED),
        *(resampled[2:] if resampled else ()),
    )
