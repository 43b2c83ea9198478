"""A figure that a notebook shows once."""

from typing import Any

from matplotlib import pyplot
from matplotlib.figure import Figure
lazy from IPython.display import display  # pyright: ignore[reportMissingImports]


class Picture(Figure):
    """Jupyter shows a cell's value and then every open figure, so this one closes when shown."""

    def _repr_mimebundle_(self, **_: Any) -> None:
        if not pyplot.get_backend().endswith("inline"):
            return
        figures = [pyplot.figure(number) for number in pyplot.get_fignums()]
        if self in figures:
            # Left to the end of the cell, earlier pictures would come after this one.
            display(*(one for one in figures[: figures.index(self)] if isinstance(one, Picture)))
            pyplot.close(self)
