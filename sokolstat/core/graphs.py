"""Directed graphs on named nodes."""

from collections.abc import Hashable, Iterable, Sequence
from typing import Any, Self

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from sokolstat.core.report import Report, Summary, Table, labels


def position(key: Hashable, names: Sequence[Hashable]) -> int:
    """Where a name stands. A whole number that is no name is a position."""
    if key in names:
        return names.index(key)
    if isinstance(key, int | np.integer) and 0 <= key < len(names):
        return int(key)
    raise ValueError(f"{key!r} is neither a position nor one of the names {names}.")


def picked(keys: Any, names: Sequence[Hashable]) -> list[int]:
    """The positions of one name, or of several."""
    one = isinstance(keys, str) or not isinstance(keys, Iterable)
    one = one or (isinstance(keys, tuple) and keys in names)
    return [position(key, names) for key in ([keys] if one else keys)]


def distinct_names(names: Any) -> tuple:
    """The names given, or the positions if that is a count."""
    found = tuple(range(names) if isinstance(names, int | np.integer) else names)
    if not found or len(set(found)) != len(found):
        raise ValueError(f"names must be a count or a list of distinct names, got {names!r}.")
    return found


def downstream(matrix: Array, sources: Array) -> Array:
    """The `sources` and all that they reach, where `matrix[i, j] != 0` leads from j to i."""

    def spread(state: tuple[Array, Array]) -> tuple[Array, Array]:
        reached = state[0] | ((matrix != 0) & state[0]).any(axis=1)
        return reached, (reached != state[0]).any()

    return lax.while_loop(lambda state: state[1], spread, (sources, jnp.array(True)))[0]


class Graph(Report):
    """Arrows between named nodes. Its queries cannot be traced."""

    sources: np.ndarray
    targets: np.ndarray
    names: tuple = eqx.field(static=True)
    title: str = eqx.field(static=True)

    @classmethod
    def of(cls, matrix: Any, names: tuple, title: str) -> Self:
        """The graph with an arrow from j to i wherever `matrix[i, j]` is not zero."""
        sources, targets = np.nonzero(np.asarray(matrix).T)
        return cls(sources, targets, names, title)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({len(self.names)} nodes, {len(self.sources)} edges)"

    @property
    def matrix(self) -> np.ndarray:
        """True at `[i, j]` for an arrow from j to i."""
        matrix = np.zeros((len(self.names),) * 2, bool)
        matrix[self.targets, self.sources] = True
        return matrix

    def edges(self) -> Table:
        names = labels(self.names)
        return Table(source=names[self.sources], target=names[self.targets])

    def summary(self) -> Summary:
        return Summary(self.title, [], self.edges())

    def parents(self, nodes: Any) -> tuple:
        return self._named(self.sources[self._mask(nodes)[self.targets]])

    def ancestors(self, nodes: Any) -> tuple:
        """The nodes from which arrows lead to these."""
        return self._named(np.flatnonzero(self._reached(self._mask(nodes), backwards=True)))

    def descendants(self, nodes: Any) -> tuple:
        """The nodes to which arrows lead from these: all that an intervention can move."""
        return self._named(np.flatnonzero(self._reached(self._mask(nodes))))

    def _named(self, positions: np.ndarray) -> tuple:
        return tuple(self.names[j] for j in np.unique(positions))

    def _mask(self, nodes: Any) -> np.ndarray:
        return np.isin(np.arange(len(self.names)), picked(nodes, self.names))

    def _reached(self, start: np.ndarray, *, backwards: bool = False) -> np.ndarray:
        tails, heads = (self.targets, self.sources) if backwards else (self.sources, self.targets)
        reached = np.zeros_like(start)
        while (new := heads[(start | reached)[tails] & ~reached[heads]]).size:
            reached[new] = True
        return reached
