"""An SDE's Euler scheme as a structural causal model."""

from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float

from sokolstat.core.graphs import Graph, position
from sokolstat.sde.model import SDE
from sokolstat.sde.results import Paths
from sokolstat.sde.variables import Levels, finite, read_times


class EulerDAG(eqx.Module):
    """`X(k + 1) = X(k) + a(X(k)) (Z(k + 1) - Z(k))` on a grid of times, with nodes `(name, k)`.

    Clamping a variable at every time gives the paths of `model.do`. Clamping it at a few gives a
    pulse. Nodes of one time share their noise unless every coefficient is diagonal.
    """

    model: SDE
    times: np.ndarray
    clamped: Bool[Array, "times p"]
    levels: Float[Array, "times p"]

    def __init__(self, model: Any, times: Any) -> None:
        self.model = model if isinstance(model, SDE) else model.as_sde()
        self.times = read_times(times)[0]
        shape = len(self.times), len(model.names)
        self.clamped, self.levels = jnp.zeros(shape, bool), jnp.zeros(shape, model.levels.dtype)

    def __repr__(self) -> str:
        return f"EulerDAG({len(self.model.names)} variables, {len(self.times)} times)"

    def do(self, levels: Levels) -> EulerDAG:
        """Replace the equations of nodes `(name, k)`, or of all the nodes of a name, by levels."""
        clamped, values, names = self.clamped, self.levels, self.model.names
        for key, level in levels.items():
            name, k = key if isinstance(key, tuple) and key not in names else (key, None)
            if k is not None and k not in range(len(self.times)):
                raise ValueError(f"In {key!r}, {k!r} must be a position among the times.")
            place = slice(None) if k is None else int(k), position(name, names)
            level = finite(level, f"The level of {key!r}", values.dtype)
            clamped, values = clamped.at[place].set(True), values.at[place].set(level)
        return eqx.tree_at(lambda dag: (dag.clamped, dag.levels), self, (clamped, values))

    def graph(self) -> Graph:
        """Arrows from each node to its own successor and to those of the rows that read it."""
        p = len(self.model.names)
        source, target = np.nonzero((self.model.graph().matrix | np.eye(p, dtype=bool)).T)
        earlier = p * np.arange(len(self.times) - 1)[:, None]
        sources, targets = (earlier + source).ravel(), (earlier + p + target).ravel()
        free = ~np.asarray(self.clamped).ravel()[targets]
        nodes = tuple((name, k) for k in range(len(self.times)) for name in self.model.names)
        return Graph(sources[free], targets[free], nodes, "Euler scheme")

    def simulate(
        self, x0: Any, *, key: Array, paths: int | None = None, throw: bool = True
    ) -> Paths:
        """Every node's value, on the noise that `model.simulate` draws for these steps."""
        step, clamps = self.times[-1] - self.times[0] + 1, (self.clamped, self.levels)
        return self.model._paths(self.times, x0, step, key, paths, None, throw, clamps)
