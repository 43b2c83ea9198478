"""Events, intensities, survival curves and weights."""

from typing import Any

import numpy as np

from sokolstat.core.report import labels
from sokolstat.counting import Curves, Events, ProcessFit, Rescaling, TreatmentEffect, Weights
from sokolstat.plots.style import INK, NEGATIVE, PLAIN, POSITIVE, Canvas, name_lines, panels

MOST_PATHS = 30
MOST_POINTS = 4000


def _thinned(size: int) -> np.ndarray:
    return np.linspace(0, size - 1, min(size, MOST_POINTS), dtype=int)


def counts(events: Events, canvas: Canvas) -> Any:
    """Each type's count over time, in the first few paths."""
    figure, [axes] = panels(canvas, 1, 6.5, 3.5)
    times, marks = (np.atleast_2d(x)[:MOST_PATHS] for x in (events.times, events.marks))
    lines = []
    for j in range(len(events.names)):
        for path, kinds in zip(times, marks, strict=True):
            own = np.append(events.start, path[(kinds == j) & (path < np.inf)])
            shown = _thinned(len(own))
            steps = np.append(own[shown], events.end), np.append(shown, shown[-1])
            style = {"color": f"C{j}", "lw": 1.3 if len(times) == 1 else 0.6}
            axes.step(*steps, where="post", **style)
        lines.append(axes.lines[-1])
    if len(lines) > 1:
        name_lines(axes, lines, labels(events.names))
    axes.set(xlabel="time", ylabel="events so far", title="Events")
    return figure


def intensity(fit: ProcessFit, canvas: Canvas) -> Any:
    """The fitted intensity along the first path, over its events."""
    events = fit.events()
    times = np.asarray(events.times)
    near = times[_thinned(len(times))]
    grid = np.linspace(events.start, events.end, MOST_POINTS)[1:]
    grid = np.unique(np.r_[grid, near, np.nextafter(near, np.inf)].clip(grid[0], events.end))
    rates = np.asarray(fit.process.intensity(events, grid))
    figure, all_axes = panels(canvas, len(events.names), 8, 2.2)
    for j, (axes, name) in enumerate(zip(all_axes, labels(events.names), strict=True)):
        own = times[np.asarray(events.marks) == j]
        axes.plot(grid, rates[:, j], color=NEGATIVE, lw=0.7)
        rug = {"transform": axes.get_xaxis_transform(), "color": INK, "lw": 0.4}
        axes.vlines(own[_thinned(len(own))], 0, 0.04, **rug)
        axes.set(xlabel="time", ylabel="intensity")
        axes.set_title(name if len(all_axes) > 1 else "", size=10, **PLAIN)
    figure.suptitle("Fitted intensity and events")
    return figure


def rescaling(check: Rescaling, canvas: Canvas) -> Any:
    figure, all_axes = panels(canvas, len(check.names), 3.3, 3)
    rows = zip(all_axes, labels(check.names), check.gaps, check.p_value, strict=True)
    for axes, name, gaps, p_value in rows:
        shown = _thinned(len(gaps))
        axes.axline((0, 0), slope=1, color="grey", ls=":")
        axes.plot(-np.log1p(-(shown + 0.5) / len(gaps)), np.sort(gaps)[shown], ".", color=NEGATIVE)
        axes.set(xlabel="exponential quantile", ylabel="rescaled gap")
        axes.set_title(
            f"{name}: p {'≤' if check.conservative else '='} {p_value:.2g}", size=10, **PLAIN
        )
    return figure


def _steps(axes: Any, curves: Curves, j: int = 0, *, band: bool = True, **style: Any) -> None:
    times, end = curves.times, float(curves.steps.end)
    first = np.nextafter(times[0], -np.inf) if len(times) else 0
    before = 0 if 0 <= first <= end / 2 else first  # calendar times do not begin at zero
    grid = np.r_[before, times[_thinned(len(times))], end]
    found = curves.at(grid)
    middle, *limits = (
        np.reshape(x, (len(grid), -1))[:, j] for x in (found.estimate, found.lower, found.upper)
    )
    axes.step(grid, middle, where="post", **style)
    if band:
        axes.fill_between(grid, *limits, step="post", color=style["color"], alpha=0.18, lw=0)
    axes.set(xlabel="time")


def curves(curves: Curves, canvas: Canvas) -> Any:
    figure, all_axes = panels(canvas, len(curves.names), 4, 2.8)
    for j, (axes, name) in enumerate(zip(all_axes, labels(curves.names), strict=True)):
        _steps(axes, curves, j, color=NEGATIVE)
        axes.axhline(0, color="grey", lw=0.6)
        axes.set_title(name, size=10, **PLAIN)
    figure.suptitle(f"{curves.title}, with 95% limits")
    return figure


def compared(curves: dict[Any, Curves], canvas: Canvas) -> Any:
    if any(len(one.names) > 1 for one in curves.values()):
        raise ValueError("Only single curves can be drawn together.")
    figure, [axes] = panels(canvas, 1, 6, 3.5)
    for j, one in enumerate(curves.values()):
        _steps(axes, one, color=f"C{j}")
    name_lines(axes, list(axes.lines), labels(curves))
    axes.set(title=f"{next(iter(curves.values())).title}, with 95% limits")
    return figure


def treatment(found: TreatmentEffect, canvas: Canvas) -> Any:
    figure, (effect, survival) = panels(canvas, 2, 4.5, 3.4)
    naive = {"band": False, "ls": "--", "lw": 0.9}
    _steps(effect, found.effect, color=INK, label="reweighted")
    _steps(effect, found.naive.effect, color=INK, label="naive", **naive)
    for name, color in (("untreated", NEGATIVE), ("treated", POSITIVE)):
        _steps(survival, getattr(found, name), color=color, label=name)
        _steps(survival, getattr(found.naive, name), color=color, label=f"{name}, naive", **naive)
    effect.axhline(0, color="grey", lw=0.6)
    effect.set(title="Effect on the cumulative hazard")
    survival.set(title="Survival", ylim=(0, 1.02))
    for axes in (effect, survival):
        axes.legend(frameon=False, fontsize="small")
    return figure


def trial_weights(found: TreatmentEffect, canvas: Canvas) -> Any:
    (figure, (spread, sizes)), weights = panels(canvas, 2, 4.5, 3.2), found.weights
    spread.fill_between(weights.times, weights.least, weights.largest, color=INK, alpha=0.15, lw=0)
    spread.plot(weights.times, weights.mean, color=INK)
    spread.set(xlabel="time", yscale="log", title="Weights at risk: mean and range")
    spread.yaxis.set_major_formatter("{x:g}")
    spread.yaxis.get_major_locator().set_params(subs=(1, 2, 5))
    spread.yaxis.set_minor_formatter("")
    for size, name, color in zip(
        weights.effective_sizes.T, ("untreated", "treated"), (NEGATIVE, POSITIVE), strict=True
    ):
        sizes.plot(weights.times, size, color=color, label=name)
    sizes.set(xlabel="time", title="Effective number at risk", ylim=(0, None))
    sizes.legend(frameon=False)
    return figure


def weights(found: Weights, canvas: Canvas) -> Any:
    """The weights at the last of their times."""
    figure, [axes] = panels(canvas, 1, 5, 3.2)
    last = np.ravel(found.times).argmax()
    logs = np.reshape(found.log, (len(found.log), -1))[:, last] / np.log(10)
    axes.hist(logs[np.isfinite(logs)], 40, color=NEGATIVE, log=True)
    size = f"{np.ravel(found.effective_size)[last]:.0f} of {len(logs)}"
    axes.set(xlabel="log10 of the weight", ylabel="paths", title=f"Effective size {size}")
    return figure
