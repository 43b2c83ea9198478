"""Penalty paths, and curves over time."""

from typing import Any

import numpy as np

from sokolstat.core.report import labels
from sokolstat.ou import Path
from sokolstat.plots.fits import intervals
from sokolstat.plots.style import INK, NEGATIVE, PLAIN, POSITIVE, Canvas, name_lines, panels
from sokolstat.sde import Effect, Forecast, Paths
from sokolstat.sparse import L1Fit

MOST_CURVES, MOST_NAMES = 300, 10


def path(path: Path, canvas: Canvas) -> Any:
    scale = np.asarray(path.scale)
    drifts = np.asarray(path.drifts) * scale / scale[:, None]
    targets, sources = np.nonzero(~np.eye(len(scale), dtype=bool))
    names = labels(path.names)
    edges = [f"{a} → {b}" for a, b in zip(names[sources], names[targets], strict=True)]
    return _path(path, drifts[:, targets, sources], edges, "standardised edge", canvas)


def l1_path(path: L1Fit, canvas: Canvas) -> Any:
    if not path.is_path:
        raise ValueError("One l1 fit has no picture; draw a path from l1_nls_path.")
    return _path(path, np.asarray(path.coefs), labels(path.names), "parameter", canvas)


def _path(path: Path | L1Fit, entries: np.ndarray, names: Any, what: str, canvas: Canvas) -> Any:
    """The entries, the degrees of freedom and the risk, against the penalty."""
    order = np.argsort(np.asarray(path.penalties))
    penalties, edges = np.asarray(path.penalties)[order], entries[order]
    heights = [2] if path.risk is None else [2, 1, 1]
    sizes = np.abs(edges).sum(axis=0)
    ranked, entered = np.argsort(-sizes), np.count_nonzero(sizes)
    named = ranked[: min(entered, MOST_NAMES)] if entered <= 2 * MOST_NAMES else []
    figure = canvas(8 if len(named) else 6, 2.5 + 1.5 * len(heights))
    axes = figure.subplots(len(heights), sharex=True, squeeze=False, height_ratios=heights)[:, 0]

    for curve in edges.T[ranked[:MOST_CURVES]]:
        color = "lightgrey" if len(named) else POSITIVE if curve.sum() > 0 else NEGATIVE
        axes[0].plot(penalties, curve, color=color, lw=0.9)
    if len(named):
        name_lines(axes[0], axes[0].lines[: len(named)], [names[j] for j in named])
    shown = f" (largest {MOST_CURVES})" if edges.shape[1] > MOST_CURVES else ""
    axes[0].set(ylabel=f"{what}{shown}", title="Penalty path")
    if path.risk is not None:
        risk = np.asarray(path.risk)[order]
        for panel, values, label in (
            (axes[1], np.asarray(path.df)[order], "df"),
            (axes[2], risk, "SURE"),
        ):
            panel.plot(penalties, values, ".-", color=INK)
            panel.set(ylabel=label)
        for panel in axes:
            panel.axvline(penalties[risk.argmin()], color="grey", ls=":", label="least SURE")
        axes[2].legend(frameon=False)
    axes[-1].set(xlabel="penalty", xscale="log" if penalties[0] > 0 else "linear")
    if 0 < penalties[-1] < 30 * penalties[0]:  # matplotlib would label every minor tick
        axes[-1].set_xticks(np.geomspace(penalties[0], penalties[-1], 4))
        axes[-1].xaxis.set_major_formatter("{x:.2g}")
        axes[-1].set_xticks([], minor=True)
    axes[-1].invert_xaxis()
    return figure


def bands(canvas: Canvas, names: Any, times: Any, *curves: Any) -> tuple[Any, list]:
    """A panel for each column of a curve, which its lower and upper limits follow."""
    figure, all_axes = panels(canvas, len(names), 3.4, 2)
    order = np.argsort(np.asarray(times))
    times, middle, lower, upper = (np.asarray(field)[order] for field in (times, *curves))
    for j, (axes, name) in enumerate(zip(all_axes, labels(names), strict=True)):
        axes.fill_between(times, lower[:, j], upper[:, j], color=NEGATIVE, alpha=0.2, lw=0)
        axes.plot(times, middle[:, j], color=NEGATIVE, marker="o" if len(times) == 1 else None)
        axes.set_title(name, size=10, **PLAIN)
        values = np.r_[lower[:, j], middle[:, j], upper[:, j]]
        if 0 < np.ptp(values) < 1e-12 * abs(level := values[0]):  # a held variable's rounding
            axes.set_ylim(level - abs(level) / 20, level + abs(level) / 20)
    return figure, all_axes


def forecast(forecast: Forecast, canvas: Canvas) -> Any:
    curves = forecast.mean, forecast.lower, forecast.upper
    figure = bands(canvas, forecast.names, forecast.times, *curves)[0]
    figure.supxlabel("time ahead")
    figure.suptitle(f"Forecast with {100 * forecast.level:.4g}% bands")
    return figure


def effect(effect: Effect, canvas: Canvas) -> Any:
    """The effect over time, and as a dashed line in the long run."""
    curves = np.array([effect.estimate, effect.lower, effect.upper])
    finite = np.isfinite(times := np.asarray(effect.times))
    title = f"Effect of holding {', '.join(labels(effect.causes))}"
    if not finite.any():
        figure, [axes] = panels(canvas, 1, 5, min(1.5 + 0.25 * len(effect.names), 10))
        axes.axvline(0, color="grey", ls=":")
        intervals(axes, labels(effect.names), *curves[:, 0])
        axes.set_title(f"{title}, in the long run", **PLAIN)
        return figure
    figure, all_axes = bands(canvas, effect.names, times[finite], *curves[:, finite])
    for j, axes in enumerate(all_axes):
        axes.axhline(0, color="grey", lw=0.6)
        for estimate, lower, upper in curves[:, ~finite, j].T:
            axes.axhspan(lower, upper, color=POSITIVE, alpha=0.12, lw=0)
            axes.axhline(estimate, color=POSITIVE, ls="--")
    figure.supxlabel("time" + "; the dashed line is the long run" * (not finite.all()))
    figure.suptitle(title, **PLAIN)
    return figure


def paths(paths: Paths, canvas: Canvas) -> Any:
    """A few paths, over the median and the middle 90% of all if there are many."""
    values = np.asarray(paths.values).reshape(-1, *paths.values.shape[-2:])
    quantiles = np.quantile(values, [0.5, 0.05, 0.95], axis=0)
    many = len(values) >= 20
    figure, all_axes = bands(canvas, paths.names, paths.times, *quantiles * (1 if many else np.nan))
    for j, axes in enumerate(all_axes):
        axes.plot(paths.times, values[: 5 if many else None, :, j].T, color=INK, lw=0.6, alpha=0.7)
    figure.supxlabel("time")
    figure.suptitle(f"5 of {len(values)} paths, the median and the middle 90%" if many else "Paths")
    return figure
