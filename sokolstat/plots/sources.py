"""Independent components."""

from typing import Any

import numpy as np

from sokolstat.ica import Components, Contamination
from sokolstat.plots.style import INK, NEGATIVE, Canvas, panels

SHOWN_ROWS = 500
MOST_SOURCES = 20


def components(found: Components, canvas: Canvas) -> Any:
    """Each source's first rows, and its histogram under the Gaussian density."""
    sources, verdicts = np.asarray(found.sources).T, found.summary().table["identified"]
    shown = min(len(sources), MOST_SOURCES)
    figure = canvas(8, 0.8 + 1.1 * shown)
    grid = figure.subplots(shown, 2, squeeze=False, sharex="col", sharey="row", width_ratios=[5, 1])
    for j, (series, histogram) in enumerate(grid):
        color, title = NEGATIVE, f"source {j}"
        if verdicts[j] != "yes":
            color, title = "grey", f"{title} is not identified: {verdicts[j].removeprefix('no: ')}"
        series.plot(sources[j, :SHOWN_ROWS], color=color, lw=0.7)
        series.set_title(title, size=9, loc="left")
        edges = np.linspace(-4, 4, 41)
        histogram.hist(sources[j], edges, density=True, orientation="horizontal", color=color)
        histogram.plot(np.exp(-(edges**2) / 2) / np.sqrt(2 * np.pi), edges, color=INK, lw=0.8)
    grid[-1, 0].set(xlabel="row")
    grid[-1, 1].set(xlabel="density")
    figure.suptitle("Sources" + f": the first {shown} of {len(sources)}" * (shown < len(sources)))
    return figure


def contamination(found: Contamination, canvas: Canvas) -> Any:
    figure, (error, share) = panels(canvas, 2, 4, 3)
    order = np.argsort(found.rhos)
    for size, errors, shares in zip(found.sizes, found.error, found.identified, strict=True):
        error.plot(found.rhos[order], errors[order], ".-", label=f"{size:,} rows")
        share.plot(found.rhos[order], shares[order], ".-")
    error.axhline(22.5, color="grey", ls="--", label="a guess")
    error.legend(frameon=False)
    for axes, label in ((error, "median error in degrees"), (share, "share called identified")):
        axes.axvline(0.5, color="grey", ls=":")
        axes.set(xlabel="rho", ylabel=label)
    figure.suptitle("Sources that are non-Gaussian in a share n^-rho of the rows")
    return figure
