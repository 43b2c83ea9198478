"""Local independence graphs: an arrow from j to i if i's intensity depends on j's past."""

import dataclasses
from collections.abc import Iterable
from functools import partial
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from sokolstat.core.dependence import dependence
from sokolstat.core.graphs import Graph, distinct_names, position
from sokolstat.counting import history
from sokolstat.counting.events import Record
from sokolstat.counting.excitation import Hawkes
from sokolstat.counting.existence import Verdict
from sokolstat.counting.process import CountingProcess

TITLE = "Local independence graph"
HISTORIES, LENGTH = 200, 100


class LocalIndependence(Graph):
    """Which types of event affect which intensities."""

    complete: bool = eqx.field(static=True, default=True)  # no arrow can be missing
    exact: bool = eqx.field(static=True, default=True)  # none can be superfluous

    def separated(self, source: Any, target: Any, given: Any = ()) -> bool:
        """Whether the past of `source` tells nothing of the intensity of `target`, given others'.

        This is mu-separation. Add the target to `given` for Didelez's delta-separation.
        """
        known, tails, heads = self._mask(given), self.sources, self.targets
        opens = known | self._reached(known, backwards=True)
        # The nodes that a walk can reach by an arrow's head, and by its tail.
        by_head, by_tail = np.zeros_like(known), self._mask(source) & ~known
        while True:
            before = by_head.sum() + by_tail.sum()
            by_head[heads[((by_head | by_tail) & ~known)[tails]]] = True
            by_tail[tails[((by_head & opens) | (by_tail & ~known))[heads]]] = True
            if by_head.sum() + by_tail.sum() == before:
                return not (by_head & self._mask(target)).any()

    def reweighting(
        self, *, treatment: Any, event: Any, censoring: Any = (), observed: Any = ()
    ) -> Verdict:
        """Whether weights from the `observed` processes give the effect of treatment on the event.

        The treatment, the event and the censoring count as observed. The arrows must be causal.
        """
        replaced = self._mask(treatment) | self._mask(censoring)
        if (replaced & self._mask(event)).any():
            raise ValueError("The event must differ from the treatment and the censoring.")
        seen = replaced | self._mask(event) | self._mask(observed)
        free = ~seen[self.sources]
        hidden = Graph(self.sources[free], self.targets[free], self.names, "")
        doubt = None
        for j in np.flatnonzero(~seen):
            reached = hidden._reached(np.arange(len(seen)) == j) & seen
            if (reached & replaced).any() and (reached & ~replaced).any():
                driven = self._named(np.flatnonzero(reached))
                cause = f"{self.names[j]!r} is not observed, and drives {driven}"
                if self.exact and (reached & self._mask(event)).any():
                    return Verdict("refuted", f"{cause}. It confounds the effect.")
                doubt = Verdict("unknown", f"{cause}. It may confound the effect.")
        if doubt is not None:
            return doubt
        if not self.complete and not seen.all():
            return Verdict(
                "unknown",
                "No hidden common cause was seen, but this graph was probed and may lack arrows. "
                "If you know them, list them.",
            )
        return Verdict(
            "proved",
            "No hidden process drives both treatment or censoring and another observed process. "
            "Given positivity, the weights are valid.",
        )


def local_independence(model: Any, *, names: Any = None) -> LocalIndependence:
    """The graph of a `CountingProcess`, or of a list of arrows `(source, target)`.

    For a Hawkes process or a state of counts, an absent arrow is certain. For any other state,
    arrows are found by deleting one type's events from random histories, which can miss a
    dependence that shows only in rare ones. Listed arrows get a self-loop at every node.

    >>> graph = ss.counting.local_independence([("L", "A"), ("L", "D"), ("A", "D")])
    >>> graph.separated("D", "A", given=["A", "L"]), graph.separated("L", "D", given=["A", "D"])
    (True, False)
    """
    if isinstance(model, CountingProcess) and names is not None:
        raise ValueError("names= goes with a list of arrows. A process has its own.")
    if isinstance(model, Hawkes):
        return LocalIndependence.of(model.branching, model.names, TITLE)
    if isinstance(model, CountingProcess):
        rates, t = model._rates(), np.zeros((), model.dtype)
        reads = seen = _probed(rates, _histories(len(model.names), model.dtype))
        if model.update is None:
            reads = dependence(partial(rates.intensity, quick=True), t, model.state)[0][:, 1:]
        certainty = {"complete": model.update is None, "exact": np.array_equal(reads, seen)}
        return dataclasses.replace(LocalIndependence.of(reads, model.names, TITLE), **certainty)
    arrows = list(model) if isinstance(model, Iterable) else [model]
    if not all(isinstance(arrow, tuple | list) and len(arrow) == 2 for arrow in arrows):
        raise ValueError("model must be a CountingProcess, or a list of pairs (source, target).")
    names = distinct_names(
        dict.fromkeys(x for arrow in arrows for x in arrow) if names is None else names
    )
    matrix = np.eye(len(names), dtype=bool)
    for source, target in arrows:
        matrix[position(target, names), position(source, names)] = True
    return LocalIndependence.of(matrix, names, TITLE)


def _histories(types: int, dtype: np.dtype) -> Record:
    """Events on time scales from 1e-4 to 1e4, with the types in many proportions."""
    rng = np.random.default_rng(0)
    gaps = rng.exponential(size=(HISTORIES, LENGTH)) * np.geomspace(1e-4, 1e4, HISTORIES)[:, None]
    shares = rng.dirichlet(np.full(types, 0.5), HISTORIES)
    marks = np.array([rng.choice(types, LENGTH, p=share) for share in shares], np.int32)
    until = gaps.cumsum(axis=1).astype(dtype)
    return Record(until - gaps.astype(dtype), until, marks, np.ones(HISTORIES, bool))  # pyright: ignore


@jax.jit
def _probed(rates: Any, record: Record) -> Array:
    def without(mark: Array) -> Array:
        thinned = record._replace(marks=jnp.where(record.marks == mark, -1, record.marks))
        states = history.states_of(rates, thinned)[0]
        return jax.vmap(jax.vmap(rates.intensity))(record.until, states)

    full = without(jnp.array(-1))
    slack = jnp.finfo(full.dtype).eps ** 0.5 * jnp.abs(full).max(axis=1, keepdims=True)
    changed = jax.lax.map(
        lambda j: (jnp.abs(without(j) - full) > slack).any(axis=(0, 1)), jnp.arange(full.shape[-1])
    )
    return changed.T
