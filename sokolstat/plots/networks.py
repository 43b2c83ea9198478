"""Networks and other graphs, as arrows and as heat maps."""

from typing import Any

import numpy as np
from matplotlib.lines import Line2D
from matplotlib.patches import FancyArrowPatch

from sokolstat.core.graphs import Graph
from sokolstat.core.report import labels
from sokolstat.ica import CausalOrder
from sokolstat.ou import Network
from sokolstat.plots.style import INK, MOST_LABELS, NEGATIVE, PLAIN, POSITIVE, Canvas, heat
from sokolstat.sde import TotalEffects


def _standardised(net: Network) -> np.ndarray:
    """The drift between variables of unit variance, so that its entries can be compared."""
    scale = np.asarray(net.path.scale)
    return np.asarray(net.drift) * scale / scale[:, None]


def graph(net: Network, canvas: Canvas) -> Any:
    return _circle(_standardised(net), labels(net.names), "Which drives which", canvas)


def causal_order(found: CausalOrder, canvas: Canvas) -> Any:
    """Arrows by their t ratios. An edge whose direction is not determined is dashed."""
    effects, se = np.asarray(found.effects), np.asarray(found.se)
    title = "Which drives which" if found.identified.all() else "The order is not determined"
    return _circle(effects / np.where(se > 0, se, 1), labels(found.names), title, canvas)


def plain_graph(graph: Graph, canvas: Canvas) -> Any:
    if not all(isinstance(node, tuple) and len(node) == 2 for node in graph.names):
        return _circle(graph.matrix, labels(graph.names), graph.title, canvas)
    rows = list(dict.fromkeys(name for name, _ in graph.names))
    places = np.array([(k, rows.index(name)) for name, k in graph.names])
    if (steps := places[:, 0].max()) > MOST_LABELS:
        raise ValueError(f"At most {MOST_LABELS} steps fit in a picture; use fewer times.")
    figure = canvas(min(2 + steps, 14), min(1.5 + len(rows) / 2, 12))
    axes = figure.subplots()
    axes.scatter(*places.T, color=INK, zorder=3)
    for source, target in zip(places[graph.sources], places[graph.targets], strict=True):
        _arrow(axes, source, target, 3, color=INK, linewidth=0.8)
    axes.set_yticks(range(len(rows)), labels(rows), **PLAIN)
    axes.xaxis.get_major_locator().set_params(integer=True)
    axes.set(xlabel="step", ylim=(len(rows) - 0.5, -0.5), title=graph.title)
    return figure


def _arrow(axes: Any, source: Any, target: Any, radius: float, **style: Any) -> None:
    gaps = {"shrinkA": radius + 2, "shrinkB": radius + 2, "mutation_scale": 6 + 1.5 * radius}
    style = {"arrowstyle": "-|>", "alpha": 0.85, **gaps, **style}
    axes.add_patch(FancyArrowPatch(tuple(source), tuple(target), **style))


def _circle(effects: np.ndarray, names: np.ndarray, title: str, canvas: Canvas) -> Any:
    """The variables on a circle, with an arrow from each driver to its target."""
    p, signed = len(names), effects.dtype != bool
    loops, effects = (np.diag(effects) != 0) & (not signed), np.where(np.eye(p), 0, effects)
    side = min(5 + p / 15, 12)
    figure = canvas(side, side)
    axes = figure.subplots()
    angles = np.pi / 2 - 2 * np.pi * np.arange(p) / p
    places = np.column_stack([np.cos(angles), np.sin(angles)])
    radius = float(np.clip(60 / p, 1, 7))
    axes.scatter(*places.T, s=(2 * radius) ** 2, color=INK, zorder=3)
    axes.scatter(*places[loops].T, s=(2.8 * radius) ** 2, facecolors="none", edgecolors=INK)
    for name, place, angle in zip(names[: p * (p <= MOST_LABELS)], places, angles, strict=False):
        if p <= 12:
            side_of = {-1: "right", 0: "center", 1: "left"}[int(np.sign(place[0].round(6)))]
            style = {"ha": side_of}
        else:
            turn = np.degrees(angle) + 180 * (place[0] < 0)
            style = {"ha": "right" if place[0] < 0 else "left", "rotation": turn, "size": 7}
        offset = {"xytext": (radius + 6 + 4 * loops.any()) * place, "textcoords": "offset points"}
        axes.annotate(name, place, va="center", rotation_mode="anchor", **offset, **style, **PLAIN)
    for target, source in np.argwhere(effects):
        ends, effect = (places[source], places[target], radius), effects[target, source]
        if not np.isnan(effect):
            color = (POSITIVE if effect > 0 else NEGATIVE) if signed else INK
            width = 0.6 + (2.4 if signed else 0.6) * abs(effect) / np.nanmax(np.abs(effects))
            _arrow(axes, *ends, connectionstyle="arc3,rad=0.12", linewidth=width, color=color)
        elif source < target:
            _arrow(axes, *ends, arrowstyle="-", linestyle="--", color="grey")
    keys = [Line2D([], [], color=POSITIVE), Line2D([], [], color=NEGATIVE)]
    if loops.any():
        axes.text(0, -1.4, "A ring marks dependence on its own past.", ha="center", size="small")
    if signed:
        axes.legend(keys, ["raises", "lowers"], loc="lower center", ncols=2, frameon=False)
    axes.set(xlim=(-1.3, 1.3), ylim=(-1.45, 1.3), aspect="equal", title=title)
    axes.set_axis_off()
    return figure


def heat_map(net: Network, canvas: Canvas) -> Any:
    """The standardised drift. The own rates, usually far larger, do not set the colour scale."""
    names = labels(net.names)
    return _drivers(_standardised(net), names, names, "Drift", "standardised drift", canvas)


def total_effects(total: TotalEffects, canvas: Canvas) -> Any:
    names, causes = labels(total.names), labels(total.causes)
    doubtful = np.asarray((total.lower < 0) & (total.upper > 0))
    effects = np.where(doubtful | (names[:, None] == causes), 0, total.estimate)
    title = "Long-run total effects" + "\n? may be zero" * bool(doubtful.any())
    title += "\ngrey has no limit" * bool(np.isnan(effects).any())
    figure = _drivers(effects, names, causes, title, "change for each unit of the driver", canvas)
    figure.axes[0].scatter(*np.nonzero(doubtful.T), marker="$?$", color=INK, linewidths=0)
    return figure


def _drivers(effects: Any, names: Any, drivers: Any, title: str, label: str, canvas: Canvas) -> Any:
    p, sizes = len(names), np.nan_to_num(np.abs(effects))
    side = min(4.5 + p / 12, 12)
    figure = canvas(side + 1, side)
    axes = figure.subplots()
    limit = sizes[names[:, None] != drivers].max(initial=0) or sizes.max() or 1
    heat(axes, effects, limit, names, drivers, extend="both", label=label)
    axes.set(xlabel="driver", ylabel="target", title=title, facecolor="grey")
    return figure
