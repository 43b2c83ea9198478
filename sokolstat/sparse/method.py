"""What a linear method supplies, for its path to be assessed and selected."""

import abc
from typing import Any, ClassVar, NamedTuple

import numpy as np
from jax import Array

from sokolstat.sparse.design import Design

GRID_SIZE = 100
TAIL = 8  # points of a default grid that it can do without


class Points(NamedTuple):
    coefs: Array
    status: Array
    divergence: Array | None = None  # without the intercept
    boundary: Array | None = None
    reached: Array | None = None  # the levels that were solved, if some may not be


class Method(abc.ABC):
    """A hashable way to fit. `prepare` does the work that its other steps share."""

    axis: ClassVar[str] = "penalty"
    wants_rows: ClassVar[bool] = False
    pads: ClassVar[bool] = False  # whether rows of no weight leave even its grid and draws alone

    @property
    @abc.abstractmethod
    def title(self) -> str: ...

    @abc.abstractmethod
    def prepare(self, design: Design, settings: Any, tall: bool) -> Any: ...

    @abc.abstractmethod
    def grid(self, problem: Any, sigma: Array | None) -> Array:
        """The default levels, which reach lower where the noise is small."""

    @abc.abstractmethod
    def points(self, problem: Any, levels: Array, sigma: Array | None) -> Points:
        """The fits, with their df if `sigma` is given."""

    def leverages(self, problem: Any, rows: Design, levels: Array, coefs: Array) -> Array:
        raise ValueError(
            f'{self.title} has no shortcut for leaving a row out. Use select="cv", with as many '
            "folds= as there are rows if need be."
        )


def falling(top: Array, bottom: Array, size: int = GRID_SIZE) -> Array:
    return top * (bottom / top) ** np.linspace(0, 1, size).astype(top.dtype)
