"""Adjusted likelihoods, sparse covariances, wide regressions and sets of models."""

from typing import Any

import numpy as np

from sokolstat.core.report import labels
from sokolstat.nuisance import Adjusted, ModelSet, PairFit, SparseCovariance, WideFit
from sokolstat.plots import fits
from sokolstat.plots.style import INK, NEGATIVE, PLAIN, POSITIVE, Canvas, heat

MOST_INTERVALS = 30
_NO_EFFECT = {"ratio": 1, "order": 1, "difference": 0}


def adjusted(fit: Adjusted, canvas: Canvas) -> Any:
    lower, upper = np.clip(np.array(fit.confint()), fit.psi - 6 * fit.se, fit.psi + 6 * fit.se)
    psi = np.linspace(lower - (fit.psi - lower) / 5, upper + (upper - fit.psi) / 5, 31)
    axes = (figure := canvas(6, 4)).subplots()
    axes.plot(psi, np.asarray(fit.curve(psi)), color=NEGATIVE, label="adjusted")
    axes.axhline(-1.92073, color="grey", ls=":", label="95% cutoff")
    axes.axvline(float(fit.mle), color=POSITIVE, ls="--", label="unadjusted estimate")
    axes.set(xlabel="psi", ylabel="relative log likelihood", title="Adjusted profile likelihood")
    axes.legend(frameon=False)
    return figure


def intervals(fit: WideFit | PairFit, canvas: Canvas) -> Any:
    """The leading rows of the summary."""
    summary = fit.summary()
    table = summary.table[:MOST_INTERVALS]
    axes = (figure := canvas(6, 1.5 + 0.25 * len(table))).subplots()
    names = next(iter(table.columns.values()))
    fits.intervals(axes, names, table["estimate"], table["lower"], table["upper"])
    no_effect = _NO_EFFECT.get(fit.method) if isinstance(fit, PairFit) else 0
    if no_effect is not None:
        axes.axvline(no_effect, color=INK, lw=0.8)
    shown = f" (the {len(table)} most significant)" if len(summary.table) > len(table) else ""
    axes.set(xlabel=f"estimate and 95% limits{shown}")
    axes.set_title(summary.title, size=10)
    return figure


def covariance(fit: SparseCovariance, canvas: Canvas) -> Any:
    """The sparse matrix with its blocks together, and the held-out loss of each threshold."""
    order = np.concatenate(fit.blocks())
    sparse = np.asarray(fit.sparse)[order][:, order] * (1 - np.eye(len(order)))
    left, right = (figure := canvas(11, 5)).subplots(1, 2, width_ratios=[3, 2])
    names = labels(fit.names)[order]
    heat(left, sparse, np.abs(sparse).max() or 1, names, names, label="entry off the diagonal")
    left.set(title=f"Sparse on the scale {fit.scale:g}")
    losses = np.asarray(fit.losses) - np.min(np.asarray(fit.losses))
    for scale, thresholds, loss in zip(fit.scales, np.asarray(fit.thresholds), losses, strict=True):
        right.plot(thresholds, loss, ".-", label=f"scale {scale:g}")
    right.set_yscale("symlog", linthresh=0.1)
    right.set(xlabel="threshold", ylabel="held-out loss above the least", ylim=(-0.02, None))
    right.legend(frameon=False)
    return figure


def model_set(models: ModelSet, canvas: Canvas) -> Any:
    order = np.argsort(-models.frequencies, kind="stable")
    names = models.term_names[order]
    left, right = (figure := canvas(11, 2.5 + 0.15 * len(order))).subplots(
        1, 2, width_ratios=[2, 3]
    )
    left.barh(range(len(order)), models.frequencies[order], color=NEGATIVE)
    left.set_yticks(range(len(order)), names, size=8, **PLAIN)
    left.set(xlabel=f"share of the models ({len(models)})", xlim=(0, 1), title="Inclusion")
    left.invert_yaxis()
    gains = models.substitution[order][:, order]
    heat(right, gains, np.abs(gains).max(initial=0) or 1, names, names, label="gain in frequency")
    right.set(xlabel="stands in", ylabel="absent", title="Substitution")
    return figure
