"""Risk along a path, linear fits, tuning and shrinkage."""

from typing import Any

import jax
import numpy as np

from sokolstat.core.report import labels
from sokolstat.plots.curves import MOST_CURVES
from sokolstat.plots.style import INK, NEGATIVE, PLAIN, POSITIVE, Canvas, name_lines
from sokolstat.risk import Posterior, Risk, RiskPath, Simulated, Tuned
from sokolstat.sparse import LinearFit, LinearPath
from sokolstat.sparse.linear_results import CRITERIA

MOST_NAMES, MOST_BARS, MOST_POINTS = 10, 40, 2000


def _thinned(values: np.ndarray) -> np.ndarray:
    """Positions that put the values in order, few enough to draw."""
    picks = np.linspace(0, values.size - 1, min(values.size, MOST_POINTS)).round().astype(int)
    return np.argsort(values.ravel())[picks]


def _risk_curves(axes: Any, levels: Any, path: RiskPath | LinearPath) -> None:
    order = _thinned(np.asarray(levels))
    x, risk, df, divergence = (
        np.ravel(np.asarray(column))[order]
        for column in (levels, path.risk, path.df, path.divergence)
    )
    charge, dots = 2 * np.asarray(path.sigma) ** 2, {"marker": "." if len(x) <= 30 else None}
    axes.plot(x, risk - charge * df, ":", color=INK, label="training error, less the noise", **dots)
    if (df != divergence).any():
        uncorrected = risk - charge * (df - divergence)
        axes.plot(x, uncorrected, "--", color=NEGATIVE, label="risk by divergence alone", **dots)
    axes.plot(x, risk, color=POSITIVE, label="risk", **dots)
    # The far end of a path can be high enough to flatten the minimum.
    low, span = min(line.get_ydata().min() for line in axes.lines), charge * max(df.max(), 1)
    axes.set(ylabel="summed squared error")
    if risk.max() > risk.min() + 2 * span:
        axes.set_ylim(low - span / 10, risk.min() + 2 * span)
    axes.legend(frameon=False)


def risk_path(path: RiskPath, canvas: Canvas) -> Any:
    axes = (figure := canvas(6, 4)).subplots()
    _risk_curves(axes, path.levels, path)
    axes.axvline(float(path.level), color="grey", lw=0.8, label="least risk")
    axes.legend(frameon=False)
    axes.set(xlabel="level", title=path.title)
    return figure


def _coefficients(axes: Any, levels: np.ndarray, path: LinearPath) -> None:
    order = np.argsort(levels)
    curves = (np.asarray(path.coefs) * np.asarray(path.spread))[order]
    ranked = np.argsort(-np.abs(curves).sum(axis=0))[:MOST_CURVES]
    lines = axes.plot(levels[order], curves[:, ranked], color="lightgrey", lw=0.9)
    named = ranked[:MOST_NAMES][curves[:, ranked[:MOST_NAMES]].any(axis=0)]
    name_lines(axes, lines[: len(named)], labels(path.names)[named])
    shown = f" (largest {MOST_CURVES})" if curves.any(axis=0).sum() > MOST_CURVES else ""
    axes.set(ylabel=f"standardised coefficient{shown}")


def _criterion(axes: Any, levels: np.ndarray, path: LinearPath) -> None:
    axes.plot(np.sort(levels), np.asarray(path.criterion)[np.argsort(levels)], color=INK)
    axes.set(ylabel=CRITERIA[path.select])


def linear_path(path: LinearPath, canvas: Canvas, only: Any = None) -> Any:
    """The coefficients, the risk, and the criterion if that is something else."""
    painters: dict[str, Any] = {"coefficients": _coefficients}
    if path.risk is not None:
        painters["risk"] = _risk_curves
    if path.criterion is not None and path.select != "sure":
        painters["criterion"] = _criterion
    if only and only not in painters:
        raise ValueError("This path was computed with risk=False.")
    chosen, levels = (
        [painters[only]] if only else list(painters.values()),
        np.asarray(path.penalties),
    )
    figure = canvas(6.5, 1 + 2.8 * len(chosen))
    panels = figure.subplots(len(chosen), sharex=True, squeeze=False)[:, 0]
    for axes, paint in zip(panels, chosen, strict=True):
        paint(axes, levels, path)
        if path.best is not None:
            axes.axvline(levels[int(path.best)], color="grey", ls=":")
    panels[0].set(title=f"{path.title} path")
    panels[-1].set(xlabel=path.axis)
    if path.axis == "penalty":
        panels[-1].set(xscale="log" if levels.max() > 30 * levels.min() > 0 else "linear")
        panels[-1].invert_xaxis()
    return figure


def linear_fit(fit: LinearFit, canvas: Canvas) -> Any:
    """The path that it was chosen from, or else its largest coefficients."""
    if fit.path is not None:
        return linear_path(fit.path, canvas)
    coef = np.asarray(fit.coef)
    shown = np.sort(np.argsort(-np.abs(coef))[:MOST_BARS])
    errors = None if fit.se is None else np.asarray(fit.se)[shown]
    title = fit.title + (f" (largest {MOST_BARS})" if len(coef) > MOST_BARS else "")
    return _bars(canvas, labels(fit.names)[shown], coef[shown], errors, "coefficient", title)


def _bars(canvas: Canvas, names: Any, values: Any, errors: Any, what: str, title: str) -> Any:
    axes = (figure := canvas(6, 1.5 + 0.3 * len(names))).subplots()
    axes.barh(range(len(names)), np.asarray(values, float), xerr=errors, color=NEGATIVE)
    axes.set_yticks(range(len(names)), names, **PLAIN)
    axes.axvline(0, color=INK, lw=0.8)
    axes.set(xlabel=what if errors is None else f"{what}, with one standard error", title=title)
    axes.invert_yaxis()
    return figure


def risk(result: Risk, canvas: Canvas) -> Any:
    bars = {"training error": result.rss, "risk by divergence alone": result.uncorrected}
    bars = {name: x for name, x in (bars | {"risk": result.risk}).items() if x is not None}
    return _bars(canvas, list(bars), list(bars.values()), None, "summed squared error", "Risk")


def simulated(result: Simulated, canvas: Canvas) -> Any:
    names, values, errors = result.summary().table[:-1].columns.values()
    return _bars(canvas, names, values, errors, "df", "Degrees of freedom")


def tuned(result: Tuned, canvas: Canvas) -> Any:
    """The criterion at each step, or at each candidate."""
    history, columns = np.asarray(result.history), jax.tree.leaves(result.grid)
    plain = len(columns) == 1 and columns[0].ndim == 1
    x = np.asarray(columns[0]) if plain else np.arange(len(history))
    axes = (figure := canvas(6, 4)).subplots()
    axes.plot(np.sort(x), history[np.argsort(x)], ".-", color=INK, ms=3, lw=0.8, label="criterion")
    if result.risk is not None:
        axes.axhline(float(result.risk), color=POSITIVE, label="risk of the tuned procedure")
    label = "parameter" if plain else "candidate" if columns else "step"
    axes.set(xlabel=label, ylabel="estimated risk", title="Tuning")
    axes.set(xscale="log" if plain and x.max() > 100 * x.min() > 0 else "linear")
    axes.legend(frameon=False)
    return figure


def posterior(result: Posterior, canvas: Canvas) -> Any:
    order = _thinned(np.asarray(result.x))
    x, mean, variance = (np.ravel(a)[order] for a in (result.x, result.mean, result.variance))
    axes = (figure := canvas(6, 4)).subplots()
    axes.fill_between(
        x, mean - variance**0.5, mean + variance**0.5, color=NEGATIVE, alpha=0.2, lw=0
    )
    axes.plot(x, mean, ".-", color=NEGATIVE, ms=2)
    axes.set(xlabel="observation", ylabel=result.parameter, title="Posterior mean and deviation")
    return figure
