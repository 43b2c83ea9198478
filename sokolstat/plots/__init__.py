"""Pictures of results. They need matplotlib, which is the `plot` extra."""

from functools import partial
from typing import Any

lazy from matplotlib import pyplot

from sokolstat import counting
from sokolstat.core.replication import Replicates
from sokolstat.estimation import CurveFit, Estimate, GroupedFit
from sokolstat.ica import CausalOrder, Components, Contamination
from sokolstat.nuisance import Adjusted, ModelSet, PairFit, SparseCovariance, WideFit
from sokolstat.ou import Network, Path
from sokolstat.risk import Posterior, Risk, RiskPath, Simulated, Tuned
from sokolstat.sde import Effect, Forecast, Graph, Paths, TotalEffects
from sokolstat.sparse import L1Fit, LinearFit, LinearPath
lazy from sokolstat.plots import (
    curves,
    events,
    fits,
    networks,
    nuisance,
    risk,
    runs,
    sources,
    style,
)
lazy from sokolstat.plots.picture import Picture

__all__ = ["plot"]


def plot(result: Any, kind: str | None = None, *, figure: Any = None) -> Any:
    """Draw a result, and return the matplotlib figure.

    Args:
        result: a network, a fit, a path, an effect, a graph or the runs of `replicate`; or a
            dictionary of survival curves to compare.
        kind: for a network, "network" (the default), "drift" for a heat map, or "path". For a
            curve, "fit" (the default), "residuals", "normal" or "profile". For other estimates,
            "estimates" (the default) or "profile". For a linear path, "path" (the default), or its
            "coefficients" or "risk" alone. For a counting process, "intensity" (the default)
            or "rescaling". For a treatment, "effect" (the default) or "weights".
        figure: a matplotlib figure or subfigure to draw on, instead of a new one.
    """
    estimate = {"estimates": fits.estimates, "profile": fits.profiles}
    process = {
        "intensity": events.intensity,
        "rescaling": lambda fit, new: events.rescaling(fit.check(), new),
        **estimate,
    }
    painters: dict[type, dict[str, Any]] = {
        Network: {
            "network": networks.graph,
            "drift": networks.heat_map,
            "path": lambda net, new: curves.path(net.path, new),
        },
        Path: {"path": curves.path},
        Forecast: {"forecast": curves.forecast},
        Paths: {"paths": curves.paths},
        Effect: {"effect": curves.effect},
        TotalEffects: {"effects": networks.total_effects},
        Graph: {"graph": networks.plain_graph},
        CausalOrder: {"graph": networks.causal_order},
        Components: {"sources": sources.components},
        Contamination: {"error": sources.contamination},
        CurveFit: {
            "fit": fits.curve,
            "residuals": fits.residuals,
            "normal": fits.normal,
            "profile": fits.profiles,
        },
        Estimate: estimate,
        counting.CoxFit: estimate
        | {"estimates": partial(fits.estimates, label="log hazard ratio")},
        counting.ProcessFit: process,
        counting.HawkesFit: process,
        counting.Events: {"counts": events.counts},
        counting.Rescaling: {"rescaling": events.rescaling},
        counting.Curves: {"curves": events.curves},
        counting.Weights: {"weights": events.weights},
        counting.TreatmentEffect: {"effect": events.treatment, "weights": events.trial_weights},
        counting.LocalIndependence: {"graph": networks.plain_graph},
        GroupedFit: {"groups": fits.groups},
        L1Fit: {"path": curves.l1_path},
        LinearPath: {
            "path": risk.linear_path,
            **{kind: partial(risk.linear_path, only=kind) for kind in ("coefficients", "risk")},
        },
        LinearFit: {"fit": risk.linear_fit},
        RiskPath: {"risk": risk.risk_path},
        Risk: {"risk": risk.risk},
        Simulated: {"df": risk.simulated},
        Tuned: {"history": risk.tuned},
        Posterior: {"posterior": risk.posterior},
        Adjusted: {"profile": nuisance.adjusted},
        PairFit: {"estimates": nuisance.intervals},
        WideFit: {"estimates": nuisance.intervals},
        SparseCovariance: {"structure": nuisance.covariance},
        Replicates: {"histograms": runs.histograms},
        ModelSet: {"terms": nuisance.model_set},
    }
    several = list(result.values()) if type(result) is dict else []
    if several and all(isinstance(one, counting.Curves) for one in several):
        painters[dict] = {"curves": events.compared}
    if type(result) not in painters:
        known = ", ".join(cls.__name__ for cls in painters)
        raise ValueError(f"There is no picture of a {type(result).__name__}; try one of {known}.")
    kinds = painters[type(result)]
    if kind is not None and kind not in kinds:
        raise ValueError(f"kind must be one of {list(kinds)} for this result, got {kind!r}.")
    for one in several or [result]:
        one.summary()  # refuses a batch or a failed fit before a window opens

    def canvas(width: float, height: float) -> Any:
        if figure is not None:
            return figure
        return pyplot.figure(figsize=(width, height), layout="constrained", FigureClass=Picture)

    with style.open_frames():
        return kinds[kind or next(iter(kinds))](result, canvas)
