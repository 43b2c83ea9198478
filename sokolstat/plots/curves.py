"""Paths and forecasts."""

import math
from typing import Any

import numpy as np

from sokolstat.core.report import labels
from sokolstat.ou import Path
from sokolstat.plots.style import INK, NEGATIVE, PLAIN, POSITIVE, Canvas
from sokolstat.sde import Forecast

MOST_CURVES = 300
MOST_PANELS = 60


def path(path: Path, canvas: Canvas) -> Any:
    """The standardised edges, the degrees of freedom and the risk, against the penalty."""
    order = np.argsort(np.asarray(path.penalties))
    penalties, scale = np.asarray(path.penalties)[order], np.asarray(path.scale)
    drifts = np.asarray(path.drifts)[order] * scale / scale[:, None]
    edges = drifts[:, ~np.eye(len(scale), dtype=bool)]
    panels = 1 if path.risk is None else 3
    figure = canvas(6, 2.5 + 1.5 * panels)
    heights = [2, 1, 1][:panels]
    axes = figure.subplots(panels, sharex=True, squeeze=False, height_ratios=heights)[:, 0]

    for curve in edges.T[np.argsort(-np.abs(edges).sum(axis=0))[:MOST_CURVES]]:
        axes[0].plot(penalties, curve, color=POSITIVE if curve.sum() > 0 else NEGATIVE, lw=0.9)
    shown = f" (largest {MOST_CURVES})" if edges.shape[1] > MOST_CURVES else ""
    axes[0].set(ylabel=f"standardised edge{shown}", title="Penalty path")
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
    axes[-1].invert_xaxis()
    return figure


def forecast(forecast: Forecast, canvas: Canvas) -> Any:
    """One panel for each variable."""
    names = labels(forecast.names)
    if len(names) > MOST_PANELS:
        raise ValueError(f"At most {MOST_PANELS} variables fit in a picture; use to_frame().")
    columns = math.ceil(math.sqrt(len(names) / 2))
    rows = math.ceil(len(names) / columns)
    figure = canvas(2 + 2.5 * columns, 1 + 1.6 * rows)
    order = np.argsort(np.asarray(forecast.times))
    fields = forecast.times, forecast.mean, forecast.lower, forecast.upper
    times, mean, lower, upper = (np.asarray(field)[order] for field in fields)
    for j, name in enumerate(names):
        axes = figure.add_subplot(rows, columns, j + 1)
        axes.fill_between(times, lower[:, j], upper[:, j], color=NEGATIVE, alpha=0.2, lw=0)
        axes.plot(times, mean[:, j], color=NEGATIVE, marker="o" if len(times) == 1 else None)
        axes.set_title(name, size=10, **PLAIN)
        if j >= len(names) - columns:
            axes.set_xlabel("time ahead")
    figure.suptitle(f"Forecast with {100 * forecast.level:.4g}% bands")
    return figure
