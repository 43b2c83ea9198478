"""What the runs of a simulation returned."""

from typing import Any

import numpy as np

from sokolstat.core.replication import Replicates
from sokolstat.plots.style import NEGATIVE, PLAIN, Canvas, panels


def histograms(runs: Replicates, canvas: Canvas) -> Any:
    columns, ok = runs.columns(), np.asarray(runs.ok)
    figure, all_axes = panels(canvas, len(columns), 3.2, 2.2)
    for axes, (name, column) in zip(all_axes, columns.items(), strict=True):
        shown = column[ok & np.isfinite(column)].astype(float)
        axes.hist(shown, bins=30, color=NEGATIVE)
        axes.set_xlabel(name, **PLAIN)
        axes.set_ylabel("runs" if len(shown) == len(ok) else f"{len(shown)} of {len(ok)} runs")
    return figure
