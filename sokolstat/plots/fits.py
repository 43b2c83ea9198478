"""Fitted curves, their residuals, and profiles."""

from typing import Any

import jax
import numpy as np
from scipy.special import ndtri

from sokolstat.core.parameters import ravel
from sokolstat.estimation import CurveFit, Estimate, GroupedFit
from sokolstat.estimation.data import has_rows, named_leaves
from sokolstat.plots.style import INK, NEGATIVE, PLAIN, POSITIVE, Canvas, panels

PROFILE_LEVELS = (0.5, 0.8, 0.9, 0.95, 0.99)
MOST_PREDICTORS, MOST_JOINED = 10, 1000


def _title(problem: Any, name: str) -> str:
    return problem.model.origin.adapter.finish.titles.get(name, name)


def _spans_decades(x: Any) -> bool:
    """Whether a linear axis would crowd most of the rows together, as with serial dilutions."""
    return bool(x.min() > 0 and x.max() > 30 * np.median(x))


def _predictors(problem: Any) -> dict[str, np.ndarray]:
    """The columns that the model reads."""
    found = {}
    for name, leaf in named_leaves(problem.x, problem.model.used[1], "x").items():
        if has_rows(leaf, problem.rows):
            columns = np.asarray(leaf, float).reshape(problem.rows, -1).T
            label = _title(problem, str(name)).removeprefix("x['").removesuffix("']")
            found |= {label + f"[:, {j}]" * (len(columns) > 1): x for j, x in enumerate(columns)}
    return found


def _dots(axes: Any, x: Any, y: Any) -> None:
    size, many = min(14, 4000 / len(x) + 1), len(x) > 5000
    axes.scatter(x, y, s=size, color=INK, alpha=0.7, lw=0, rasterized=many)


def _along(problem: Any, x: np.ndarray) -> tuple[np.ndarray, Any]:
    """A fine grid of the one predictor, and the same in the structure of the model's x."""
    finite = x[np.isfinite(x)]
    spaced = np.geomspace if _spans_decades(finite) else np.linspace
    grid = spaced(finite.min(), finite.max(), int(np.clip(4 * len(x), 200, 4000)))

    def spread(leaf: Any) -> Any:
        return grid.reshape(-1, *leaf.shape[1:2]) if has_rows(leaf, problem.rows) else leaf

    used = problem.model.used[1]
    return grid, jax.tree.map(lambda leaf, read: spread(leaf) if read else leaf, problem.x, used)


def _on_grid(fit: CurveFit, x: np.ndarray) -> tuple[np.ndarray, Any]:
    """The grid, unless the model needs the data's own rows, as when it indexes or centres them."""
    problem, order = fit.task.problem, np.argsort(x)
    if problem.model.origin.adapter.promote and problem.model.result.shape:
        try:
            half = problem.take(order[: len(x) // 2]).x
            if np.allclose(fit.predict(half), np.asarray(fit.fitted)[order[: len(x) // 2]], atol=0):
                return _along(problem, x)
        except TypeError, ValueError:
            pass
    return x, None


def curve(fit: CurveFit, canvas: Canvas) -> Any:
    """The data with the curve and its bands; with several predictors, against the fitted values."""
    problem, predictors = fit.task.problem, _predictors(fit.task.problem)
    y = np.asarray(problem.y).reshape(problem.rows, -1)
    responses = problem.model.origin.adapter.finish.names or range(y.shape[1])
    figure, all_axes = panels(canvas, y.shape[1], 6.5, 4)
    name, x = next(iter(predictors.items()), ("", None))
    grid, rows = _on_grid(fit, x) if x is not None and len(predictors) == 1 else (None, None)
    kinds = {"confidence": 0.35} | ({"prediction": 0.12} if np.size(problem.weights) == 1 else {})
    bands = {} if grid is None else {kind: fit.band(rows, kind=kind) for kind in kinds}
    for j, (axes, response) in enumerate(zip(all_axes, responses, strict=True)):
        axes.set_ylabel(
            _title(problem, "y") if response == 0 == y.shape[1] - 1 else str(response), **PLAIN
        )
        if grid is None:
            fitted = np.asarray(fit.fitted).reshape(y.shape)[:, j]
            _dots(axes, fitted, y[:, j])
            axes.axline((fitted.mean(), fitted.mean()), slope=1, color=NEGATIVE)
            axes.set_xlabel("fitted")
            continue
        order = np.argsort(grid)
        for kind, band in bands.items():
            mean, lower, upper = (
                np.asarray(field).reshape(len(grid), -1)[order, j]
                for field in (band.estimate, band.lower, band.upper)
            )
            style = {"color": NEGATIVE, "alpha": kinds[kind], "lw": 0, "label": f"95% {kind}"}
            axes.fill_between(grid[order], lower, upper, **style)
            if kind == "confidence":
                axes.plot(grid[order], mean, color=NEGATIVE, lw=1.2)
        _dots(axes, x, y[:, j])
        axes.set_xscale("log" if _spans_decades(x) else "linear")
        axes.set_xlabel(name, **PLAIN)
    if bands:
        handles = all_axes[0].get_legend_handles_labels()
        figure.legend(*handles, loc="outside upper center", ncols=2, frameon=False)
    return figure


def _residuals(fit: CurveFit) -> tuple[np.ndarray, np.ndarray]:
    """The weighted residuals by row and response, and which of them count."""
    problem = fit.task.problem
    residuals = np.asarray(fit.residuals) * np.sqrt(
        1 if problem.weights is None else problem.weights
    )
    return residuals.reshape(problem.rows, -1), np.reshape(
        problem.multiplicity(), (problem.rows, -1)
    ) > 0


def residuals(fit: CurveFit, canvas: Canvas) -> Any:
    """Against the row, the fitted value and each predictor."""
    values, counted = _residuals(fit)
    predictors = list(_predictors(fit.task.problem).items())[:MOST_PREDICTORS]
    rows = np.arange(len(values)) if fit.kept is None else np.flatnonzero(fit.kept)
    against = [("row", rows), ("fitted", np.asarray(fit.fitted)), *predictors]
    figure, all_axes = panels(canvas, len(against), 4, 2.6)
    for axes, (name, x) in zip(all_axes, against, strict=True):
        axes.axhline(0, color=NEGATIVE, lw=0.8)
        _dots(
            axes,
            np.broadcast_to(x.reshape(len(values), -1), values.shape)[counted],
            values[counted],
        )
        axes.set_xlabel(name, **PLAIN)
    if len(values) <= MOST_JOINED:  # dots alone hide dependence between neighbouring rows
        all_axes[0].plot(rows, np.where(counted, values, np.nan), color=INK, lw=0.5, alpha=0.5)
    figure.supylabel("residual" if fit.task.problem.weights is None else "weighted residual")
    return figure


def normal(fit: CurveFit, canvas: Canvas) -> Any:
    values, counted = _residuals(fit)
    ordered = np.sort(values[counted]) / float(fit.sigma)
    figure, [axes] = panels(canvas, 1, 4.5, 4.5)
    axes.axline((0, 0), slope=1, color=NEGATIVE, lw=0.8)
    _dots(axes, ndtri((np.arange(len(ordered)) + 0.5) / len(ordered)), ordered)
    axes.set(xlabel="normal quantile", ylabel="standardised residual")
    return figure


def profiles(fit: Estimate, canvas: Canvas) -> Any:
    """Each parameter's limits at rising levels, by profile and by Wald's approximation."""
    figure, all_axes = panels(canvas, len(fit.names), 3.4, 2.6)
    heights = ndtri((1 + np.array(PROFILE_LEVELS)) / 2)
    for method, style in (("profile", ".-"), ("wald", ":")):
        limits = [fit.confint(level, method=method) for level in PROFILE_LEVELS]
        flat = ravel(jax.tree.leaves(limits)).reshape(len(limits), 2, -1)
        values = np.vstack([flat[::-1, 0], fit.outcome.theta, flat[:, 1]])
        for axes, column in zip(all_axes, values.T, strict=True):
            color = NEGATIVE if method == "profile" else POSITIVE
            axes.plot(column, np.r_[heights[::-1], 0, heights], style, color=color, label=method)
    for axes, name in zip(all_axes, fit.names, strict=True):
        axes.set_yticks(heights, [f"{level:.0%}" for level in PROFILE_LEVELS])
        axes.set_xlabel(name, **PLAIN)
    all_axes[0].legend(frameon=False, loc="upper center")
    return figure


def intervals(axes: Any, labels: Any, estimates: Any, lower: Any, upper: Any) -> None:
    places = range(len(labels))
    axes.hlines(places, lower, upper, color=NEGATIVE, lw=1)
    axes.plot(estimates, places, ".", color=INK)
    if len(labels) <= 50:
        axes.set_yticks(places, [str(label) for label in labels], size=8, **PLAIN)
    axes.invert_yaxis()


def estimates(fit: Estimate, canvas: Canvas, label: str = "estimate") -> Any:
    figure, [axes] = panels(canvas, 1, 5, min(1.5 + 0.2 * len(fit.names), 10))
    limits = (ravel(jax.tree.leaves(side)) for side in fit.confint())
    axes.axvline(0, color="grey", ls=":")
    intervals(axes, fit.names, fit.outcome.theta, *limits)
    axes.set_xlabel(f"{label}, with 95% limits")
    return figure


def groups(fits: GroupedFit, canvas: Canvas) -> Any:
    """Each parameter's estimate and limits in each group."""
    table, count = fits.summary().table, len(fits.labels)
    states = zip(fits.labels, np.asarray(fits.ok), strict=True)
    labels = [label if ok else f"{label} (failed)" for label, ok in states]
    figure, all_axes = panels(canvas, len(fits.names), 3.2, min(1.5 + 0.16 * count, 9))
    for j, (axes, name) in enumerate(zip(all_axes, fits.names, strict=True)):
        rows = table[j :: len(fits.names)]
        intervals(axes, labels, rows["estimate"], rows["lower"], rows["upper"])
        if np.isfinite(rows["lower"]).any():  # a few vague groups would flatten the rest
            low, high = np.nanquantile(rows["lower"], 0.15), np.nanquantile(rows["upper"], 0.85)
            left, right = axes.get_xlim()
            axes.set_xlim(max(left, 2 * low - high), min(right, 2 * high - low))
        axes.set_xlabel(name, **PLAIN)
    return figure
