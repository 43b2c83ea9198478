"""A network as a graph and as a heat map."""

from typing import Any

import numpy as np
from matplotlib.lines import Line2D
from matplotlib.patches import FancyArrowPatch

from sokolstat.core.report import labels
from sokolstat.ou import Network
from sokolstat.plots.style import INK, NEGATIVE, PLAIN, POSITIVE, Canvas

MOST_LABELS = 120


def _standardised(net: Network) -> np.ndarray:
    """The drift between variables of unit variance, so that its entries can be compared."""
    scale = np.asarray(net.path.scale)
    return np.asarray(net.drift) * scale / scale[:, None]


def graph(net: Network, canvas: Canvas) -> Any:
    """The variables on a circle, with an arrow from each driver to its target."""
    effects, names = _standardised(net), labels(net.names)
    np.fill_diagonal(effects, 0)
    p = len(names)
    side = min(5 + p / 15, 12)
    figure = canvas(side, side)
    axes = figure.subplots()
    angles = np.pi / 2 - 2 * np.pi * np.arange(p) / p
    places = np.column_stack([np.cos(angles), np.sin(angles)])
    radius = float(np.clip(60 / p, 1, 7))
    axes.scatter(*places.T, s=(2 * radius) ** 2, color=INK, zorder=3)
    for name, place, angle in zip(names[: p * (p <= MOST_LABELS)], places, angles, strict=False):
        if p <= 12:
            side_of = {-1: "right", 0: "center", 1: "left"}[int(np.sign(place[0].round(6)))]
            style = {"ha": side_of}
        else:
            turn = np.degrees(angle) + 180 * (place[0] < 0)
            style = {"ha": "right" if place[0] < 0 else "left", "rotation": turn, "size": 7}
        offset = {"xytext": (radius + 6) * place, "textcoords": "offset points"}
        axes.annotate(name, place, va="center", rotation_mode="anchor", **offset, **style, **PLAIN)
    for target, source in np.argwhere(effects):
        effect = effects[target, source]
        arrow = FancyArrowPatch(
            tuple(places[source]),
            tuple(places[target]),
            arrowstyle="-|>",
            connectionstyle="arc3,rad=0.12",
            mutation_scale=6 + 1.5 * radius,
            shrinkA=radius + 2,
            shrinkB=radius + 2,
            linewidth=0.6 + 2.4 * abs(effect) / np.abs(effects).max(),
            color=POSITIVE if effect > 0 else NEGATIVE,
            alpha=0.85,
        )
        axes.add_patch(arrow)
    keys = [Line2D([], [], color=POSITIVE), Line2D([], [], color=NEGATIVE)]
    axes.legend(keys, ["raises", "lowers"], loc="lower center", ncols=2, frameon=False)
    axes.set(xlim=(-1.3, 1.3), ylim=(-1.45, 1.3), aspect="equal", title="Which drives which")
    axes.set_axis_off()
    return figure


def heat_map(net: Network, canvas: Canvas) -> Any:
    """The standardised drift. The own rates, usually far larger, do not set the colour scale."""
    effects, names = _standardised(net), labels(net.names)
    p = len(names)
    side = min(4.5 + p / 12, 12)
    figure = canvas(side + 1, side)
    axes = figure.subplots()
    limit = np.abs(effects[~np.eye(p, dtype=bool)]).max(initial=0) or np.abs(effects).max() or 1
    image = axes.imshow(effects, cmap="RdBu_r", vmin=-limit, vmax=limit)
    figure.colorbar(image, ax=axes, extend="both", shrink=0.8, label="standardised drift")
    if p <= MOST_LABELS:
        size = 10 if p <= 20 else 6
        axes.set_xticks(range(p), names, rotation=90, size=size, **PLAIN)
        axes.set_yticks(range(p), names, size=size, **PLAIN)
    axes.set(xlabel="driver", ylabel="target", title="Drift")
    return figure
