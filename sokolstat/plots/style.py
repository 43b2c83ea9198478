"""What all pictures share."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from matplotlib import rcParams

# Returns the figure to draw on, given the size in inches that would suit.
type Canvas = Callable[[float, float], Any]

POSITIVE, NEGATIVE, INK = "#b2182b", "#2166ac", "#333333"

# Keywords for any text that holds the user's names, where `$` is not mathematics.
PLAIN: dict[str, Any] = {"parse_math": False, "usetex": False}

MOST_PANELS, MOST_LABELS = 60, 120


@contextmanager
def open_frames() -> Iterator[None]:
    """Leave out the top and right of each frame."""
    # Jupyter turns interactive mode on at its first figure. `rc_context` would undo that, and
    # later figures would not appear.
    before: Any = {key: rcParams[key] for key in ("axes.spines.top", "axes.spines.right")}
    rcParams.update(dict.fromkeys(before, False))
    try:
        yield
    finally:
        rcParams.update(before)


def panels(canvas: Canvas, count: int, width: float, height: float) -> tuple[Any, list]:
    """A figure with `count` axes of about this size."""
    if count > MOST_PANELS:
        raise ValueError(f"At most {MOST_PANELS} panels fit in a picture; use to_frame().")
    rows = math.ceil(count / math.ceil(math.sqrt(count * height / width * 1.8)))
    if count == 3 and width <= 4:  # two rows would leave a hole
        rows = 1
    columns = math.ceil(count / rows)
    figure = canvas(columns * width, rows * height + 0.3)
    return figure, [figure.add_subplot(rows, columns, j + 1) for j in range(count)]


def heat(axes: Any, matrix: Any, limit: float, rows: Any, columns: Any, **bar: Any) -> None:
    """A matrix in colours that are full at `limit`, with its names if they fit."""
    image = axes.imshow(matrix, cmap="RdBu_r", vmin=-limit, vmax=limit)
    axes.figure.colorbar(image, ax=axes, shrink=0.8, **bar)
    if len(rows) <= MOST_LABELS:
        size = 10 if len(rows) <= 20 else 6
        axes.set_xticks(range(len(columns)), columns, rotation=90, size=size, **PLAIN)
        axes.set_yticks(range(len(rows)), rows, size=size, **PLAIN)
    else:
        axes.set(xticks=[], yticks=[])


def name_lines(axes: Any, lines: list, names: Any) -> None:
    """Give each line a colour of its own, and its name in a legend."""
    for j, line in enumerate(lines):
        line.set(color=f"C{j}", zorder=3)
    for text in axes.legend(
        lines, list(names), frameon=False, fontsize="small", loc="upper left", bbox_to_anchor=(1, 1)
    ).texts:
        text.set(**PLAIN)
