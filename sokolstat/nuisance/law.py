"""A user's log density, with the means to take expectations under it."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from sokolstat.core import frames, quadrature
from sokolstat.core.loops import is_traced, mapped
from sokolstat.core.options import count, require_key
from sokolstat.core.parameters import Layout
from sokolstat.core.precision import require
from sokolstat.core.staging import Staged, stage
from sokolstat.core.status import Status, peek
from sokolstat.estimation import data as reading

ROOM = 2**15  # nodes in a batch
MOST_SUMMED = 2**17  # counts, from which their number is not raised


class Expected(NamedTuple):
    information: Array
    mass: Array
    sound: Array  # the mass is one, and the score averages zero


def rows_of(covariates: Any) -> int:
    return 1 if covariates is None else len(jax.tree.leaves(covariates)[0])


class Law(eqx.Module):
    logpdf: Staged  # of (theta, y, x)
    sampler: Staged | None  # of (theta, key, x)
    key: Array | None
    points: Array | None  # of a discrete support
    ends: tuple[float, float] | None = eqx.field(static=True)
    nodes: int = eqx.field(static=True)

    def _rule(self, theta: Array, x: Any, place: tuple, turn: Array) -> tuple[Array, Array]:
        def density(y: Array) -> Array:
            return self.logpdf(theta, y, x, quick=True)

        if self.sampler is not None and self.key is not None:
            keys = jax.random.split(jax.random.fold_in(self.key, turn), self.nodes)
            points = jax.vmap(self.sampler, (None, 0, None))(theta, keys, x)
            return points, -jax.vmap(density)(points) - float(np.log(self.nodes))
        if self.ends is not None:
            return quadrature.massive(
                density, *quadrature.rule(density, self.ends, place, self.nodes)
            )
        return quadrature.massive(density, jnp.asarray(self.points), 0)

    def _expected(self, theta: Array, x: Any, place: tuple, turn: Array) -> Expected:
        # The nodes stand still, and the density's own derivatives move their weights.
        points, lengths = type(self)._rule(*lax.stop_gradient((self, theta, x, place)), turn)
        score = jax.value_and_grad(lambda theta, y: self.logpdf(theta, y, x, quick=True))
        logs, scores = jax.vmap(score, (None, 0), (0, 1))(theta, points)
        weights = jnp.exp(logs + lengths)
        weighed, mass = weights * scores, weights.sum()
        information = (weighed[:, None] * scores).sum(axis=-1)
        eps, diagonal = float(jnp.finfo(mass.dtype).eps), jnp.diag(information)
        slack = max(1e-4, eps**0.5) if self.points is None else eps**0.45
        drift = 7 * self.nodes**-0.5 if self.sampler else 0.05
        sound = (jnp.abs(mass - 1) < slack) & (
            weighed.sum(axis=1) ** 2 <= drift**2 * diagonal
        ).all()
        if self.ends is not None:  # information that comes from no mass is infinite
            sound &= ((weighed * scores) @ (weights < 1e-12) <= 1e-3 * diagonal).all()
        return Expected(information, mass, sound)

    def finer(self) -> Law | None:
        """With more nodes, if those could help."""
        counted = self.points is not None and len(self.points) == self.nodes
        if not (
            self.nodes < MOST_SUMMED if counted else self.ends and self.nodes < quadrature.NODES
        ):
            return None
        nodes = 8 * self.nodes if counted else 4 * self.nodes - 3
        points = np.arange(nodes, dtype=self.logpdf.result.dtype) if counted else None
        return replace(self, nodes=nodes, points=points)

    def expected(self, thetas: Array, x: Any, place: tuple[Array, Array] | None = None) -> Expected:
        """For each row of `thetas` and of the covariates. `place` hints at where the mass lies."""
        centres, scale = place or (jnp.zeros_like(thetas[:, 0]), jnp.ones((), thetas.dtype))

        @jax.checkpoint
        def one(unit: tuple) -> Expected:
            return self._expected(unit[0], unit[1], (unit[2], scale), unit[3])

        size = self.nodes if self.points is None else len(self.points)
        return mapped(one, (thetas, x, centres, jnp.arange(len(thetas))), max(ROOM // size, 1))

    def total(self, theta: Array, x: Any) -> Expected:
        """Of one observation, or of one for each row of the covariates."""
        information, masses, sound = self.expected(jnp.tile(theta, (rows_of(x), 1)), x)
        return Expected(information.sum(axis=0), masses[jnp.abs(masses - 1).argmax()], sound.all())


def refining(attempt: Callable[[Law], Any], law: Law) -> tuple[Any, Law]:
    """Try again with more nodes for as long as Python sees that they may be too few."""
    while True:
        result, finer = attempt(law), law.finer()
        if finer is None or peek(result.status) != Status.BAD_DENSITY:
            return result, law
        law = finer


@dataclass(frozen=True)
class _Caller:
    """Calls `logpdf(*parameters, y, x)` or `sampler(key, *parameters, x)` on one flat vector."""

    layouts: tuple[Layout, ...]
    sampling: bool

    def __call__(self, function: Callable, theta: Array, other: Array, x: Any) -> Array:
        parts = jnp.split(theta, np.cumsum([layout.size for layout in self.layouts])[:-1])
        parameters = [
            layout.unflatten(part) for layout, part in zip(self.layouts, parts, strict=True)
        ]
        first = [other, *parameters] if self.sampling else [*parameters, other]
        value = jnp.asarray(function(*first, *[x] * (x is not None)), theta.dtype)
        if not self.sampling and value.size != 1:
            raise ValueError(f"logpdf must return one number for one y, got shape {value.shape}.")
        return value if self.sampling else value.reshape(())


class Space(NamedTuple):
    """Where y lies, as the user described it."""

    support: Any
    sampler: Callable | None
    key: Any
    nodes: int | None

    def law(self, logpdf: Callable, layouts: tuple, theta: Any, x: Any, defaults: dict) -> Law:
        """`defaults` holds the nodes for a "continuous", a "count" and a "sampled" y."""
        if (self.support is None) == (self.sampler is None):
            raise ValueError(
                'Say where y lies: support="real", "positive", "count", (low, high) or a list of '
                "points, or else give a sampler=."
            )
        counted = isinstance(self.support, str) and self.support == "count"
        kind = "sampled" if self.sampler else "count" if counted else "continuous"
        nodes = defaults[kind] if self.nodes is None else count(self.nodes, "nodes", 21)
        row, y = reading.one_row(x), jax.ShapeDtypeStruct((), theta.dtype)
        sampler = ends = points = key = None
        if self.sampler is None:
            ends, points = quadrature.read_support(self.support, theta.dtype, nodes)
            nodes = nodes if counted or ends else 0
        else:
            require_key(key := self.key, "A sampler")
            y = (sampler := stage(self.sampler, _Caller(layouts, True), theta, key, row)).result
        staged = stage(logpdf, _Caller(layouts, False), theta, y, row)
        return Law(staged, sampler, key, points, ends, nodes)


FINE = {"continuous": quadrature.NODES, "count": quadrature.MOST_COUNTS, "sampled": 100_000}


def read_rows(y: Any, covariates: Any, dtype: np.dtype) -> tuple[Any, Any]:
    """Observations and covariates as finite arrays with the same rows. Either may be None."""
    reader = reading.Reader(dtype)
    y, x = (
        None if v is None else reader.numbers(v, k)
        for k, v in (("y", y), ("covariates", covariates))
    )
    leaves = reading.named_leaves(y, True, "y") | reading.named_leaves(x, True, "covariates")
    if len(lengths := {leaf.shape[:1] for leaf in leaves.values()}) > 1 or lengths & {(), (0,)}:
        shapes = {name: leaf.shape for name, leaf in leaves.items()}
        raise ValueError(f"y and the covariates need the same rows, but the shapes are {shapes}.")
    for name, leaf in leaves.items():
        if leaf.ndim == 1 and not is_traced(leaf):
            frames.require_complete(np.asarray(leaf), str(name))
        require(leaf, str(name), np.isfinite, "finite")
    if isinstance(y, dict):
        columns = list(y.values())
        y = (jnp if is_traced(y) else np).stack(columns, axis=-1) if columns[1:] else columns[0]
    return y, x


def require_observations(law: Law, y: Any) -> None:
    """That each has the shape of one draw, and lies in the support."""
    shape = () if law.sampler is None else law.sampler.result.shape
    if y.shape[1:] != shape:
        raise ValueError(
            f"y must have shape (rows, *{shape}), got {y.shape}. An observation of several "
            "numbers needs a sampler, or a row for each with covariates= to tell them apart."
        )
    if law.points is not None and not is_traced(law.points):
        require(
            y, "y", lambda y: np.isin(y, np.asarray(law.points)), "in the support, and below nodes="
        )
    if law.ends is not None:
        low, high = law.ends
        require(y, "y", lambda y: (y > low) & (y < high), f"inside the support {law.ends}")
