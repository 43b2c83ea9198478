"""A fit as a table of coefficients, with what a reader needs to trust it."""

from typing import Any

import jax
import numpy as np
lazy from scipy.special import stdtr

from sokolstat.core.parameters import ravel
from sokolstat.core.report import Summary, Table, counted, labels, listed

TITLES = {
    "nls": "Nonlinear least squares",
    "mle": "Maximum likelihood",
    "m_estimate": "M-estimate",
    "z_estimate": "Estimating equations",
}
_BREADS = {
    "hessian": "the full Hessian",
    "gauss_newton": "the Gauss-Newton matrix",
    "information": "the information given",
}


def summarise(fit: Any) -> Summary:
    outcome, names = jax.device_get(fit.outcome), labels(fit.names)
    se, df = ravel(jax.tree.leaves(outcome.se)), float(outcome.covariance.df)
    ratio = outcome.theta / np.where(se > 0, se, np.nan)
    tests = {"t" if np.isfinite(df) else "z": ratio, "p": 2 * stdtr(df, -np.abs(ratio))}
    table = Table(parameter=names, estimate=outcome.theta, se=se, **tests)
    rows = f"{outcome.totals.observations:.0f} observations"
    facts = [f"{rows}; converged in {outcome.totals.steps:.0f} steps.", *_quality(fit)]
    return Summary(
        TITLES[fit.task.problem.kind], facts, table, [_errors(fit, df), *_notes(fit, se)]
    )


def _quality(fit: Any) -> list[str]:
    problem, facts = fit.task.problem, []
    if problem.kind == "nls":
        spare = f"on {fit.df_residual:.6g} degrees of freedom"
        if problem.noise.loss != "squares":
            facts.append(f"Loss {problem.noise.loss}, with scale {fit.sigma:.4g} {spare}.")
        elif problem.noise.known:
            facts.append(f"Chi-square {fit.rss:.6g} {spare}; the errors are taken as known.")
        else:
            facts.append(f"Residual standard error {fit.sigma:.4g} {spare}; RSS {fit.rss:.7g}.")
    if hasattr(fit, "loglik"):
        facts.append(f"Log-likelihood {fit.loglik:.6g}, AIC {fit.aic:.6g}, BIC {fit.bic:.6g}.")
    elif problem.kind == "m_estimate":
        facts.append(f"Loss {fit.loss:.7g}.")
    return facts


def _errors(fit: Any, df: float) -> str:
    recipe = fit.recipe
    if recipe.form.kind == "classical":
        return "Standard errors assume that the model is right; robust() does not."
    if recipe.form.kind == "OPG":
        return "Standard errors are from the outer product of the scores."
    scope = "" if recipe.lag is None else f" to lag {recipe.lag}"
    if recipe.clusters:
        scope = f", clustered {'two ways' if recipe.clusters[1:] else 'one way'} (t on {df:.0f} df)"
    bread = _BREADS[recipe.form.bread]
    return f"Standard errors are sandwich {recipe.form.kind}{scope}, with {bread}."


def _notes(fit: Any, se: np.ndarray) -> list[str]:
    names, box, notes = labels(fit.names), fit.task.box, []
    if box is not None and len(fixed := names[np.asarray(box.lower == box.upper)]):
        notes.append(f"Fixed: {listed(fixed)}.")
    if len(bound := names[np.isnan(se)]):
        notes.append(
            f"At a bound: {listed(bound)}. Wald's errors fail there, and the others' take it as "
            'known. Use confint(method="profile").'
        )
    if getattr(fit.task.problem, "ridge", None) is not None:
        notes.append("The ridge term shrinks the estimates; the errors leave out that bias.")
    weights = np.asarray(getattr(fit.task.problem, "weights", None))
    if weights.ndim > 1 and len(weights) == 1 and np.ptp(weights):
        notes.append(f"The responses have the weights {listed(f'{w:.3g}' for w in weights.flat)}.")
    repeats = fit.task.problem.kind == "mle" and fit.recipe.form.kind == "classical"
    if repeats and weights.ndim and (weights % 1).any():
        notes.append("The weights count as repeated rows. For sampling weights, use robust().")
    if fit.kept is not None:
        dropped = np.flatnonzero(~np.asarray(fit.kept))
        notes.append(
            f"Dropped {counted(len(dropped), 'row')} with missing values: {listed(dropped)}."
        )
    return notes
