"""A log density, a loss or estimating equations, written for one row."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from sokolstat.core.linalg import hessian_columns, jacobian, masked_inverse
from sokolstat.core.loops import over_blocks
from sokolstat.core.padding import extended, padded_rows
from sokolstat.core.staging import Staged
from sokolstat.core.status import Status, first_failure
from sokolstat.estimation import data
from sokolstat.estimation.problem import Frame
from sokolstat.solvers.damped import Box, Limits, Minimum, clip, minimise
from sokolstat.solvers.implicit import shortcut
from sokolstat.solvers.objectives import Losses, Squares


@jax.tree_util.register_static
@dataclass(frozen=True)
class Kind:
    name: str  # "mle", "m_estimate" or "z_estimate"


def _weighted(term: Array, weight: Array | None) -> Array:
    if weight is None:
        return term
    return weight * jnp.where((weight > 0) | jnp.isfinite(term), term, 0)


class Rowwise(NamedTuple):
    function: Staged  # a row's loss, or its vector of equations
    data: Any
    weights: Array | None
    estimator: Kind
    live: Array | None = None  # the rows that are evaluated; by default those with weight

    @property
    def kind(self) -> str:
        return self.estimator.name

    @property
    def rows(self) -> int:
        return len(jax.tree.leaves(self.data)[0])

    def observed(self) -> Array:
        return jnp.ones(self.rows, bool) if self.weights is None else self.weights > 0

    def valid(self) -> Array:
        valid = jnp.array(True)
        for leaf in self.arrays().values():
            valid &= ~jnp.isnan(leaf).any()
        weights = self.weights
        return valid & (weights is None or (jnp.isfinite(weights) & (weights >= 0)).all())

    def arrays(self) -> dict[Any, Any]:
        weights = {} if self.weights is None else {"weights": self.weights}
        return data.named_leaves(self.data, self.function.used[1], "data") | weights

    def take(self, index: Any) -> Rowwise:
        return self._on(data.take(self._table, index, self.rows))

    @property
    def _table(self) -> tuple:
        return self.data, self.weights

    def _on(self, table: tuple) -> Rowwise:
        return self._replace(data=table[0], weights=table[1], live=None)

    def padded(self) -> Rowwise:
        size = padded_rows(self, self.rows, self.function.origin.program.cost)
        if size is None:
            return self
        ones = np.ones(self.rows, self.function.result.dtype)
        weights = extended(ones if self.weights is None else self.weights, size, 0)
        return self._on((jax.tree.map(lambda x: extended(x, size), self.data), weights))

    def repeated(self, counts: Array) -> Rowwise:
        return self._replace(weights=counts if self.weights is None else counts * self.weights)

    def settled(self, theta: Array) -> Rowwise:
        return self

    def mended(self) -> Rowwise:
        """The problem, of which any selection of rows can be evaluated."""
        return self._on(self._usable())

    def _usable(self) -> tuple:
        """The table with its heaviest row for those of no weight, where the function may fail.

        Masking the parameters row by row instead would undo the model's matrix products.
        """
        if (weights := self.weights) is None:
            return self._table
        live = weights > 0 if self.live is None else self.live

        def mend(leaf: Array) -> Array:
            heaviest = jnp.take(leaf, jnp.argmax(weights)[None], axis=0)
            return jnp.where(jnp.expand_dims(live, range(1, leaf.ndim)), leaf, heaviest)

        return jax.tree.map(mend, self.data), jnp.where(live, weights, 0)

    def _term(self, theta: Array, row: tuple, quick: bool = False) -> Array:
        return _weighted(self.function(theta, row[0], quick=quick), row[1])

    def _score(self, theta: Array, row: tuple) -> Array:
        return (self._term if self.kind == "z_estimate" else jax.grad(self._term))(theta, row)

    def _terms(self, theta: Array, table: tuple, quick: bool = False) -> Array:
        return jax.vmap(lambda row: self._term(theta, row, quick))(table)

    def _scores(self, theta: Array, table: tuple) -> Array:
        return jax.vmap(self._score, (None, 0))(theta, table)

    def _gradient(self, theta: Array, table: tuple) -> Array:
        def sums(block: tuple) -> Array:
            if self.kind == "z_estimate":
                return self._terms(theta, block).sum(axis=0)
            return jax.grad(lambda theta: self._terms(theta, block).sum())(theta)

        return over_blocks(sums, table, len(theta))

    def terms(self, theta: Array) -> Array:
        return self._terms(theta, self._usable())

    def value(self, theta: Array) -> Array:
        return self.terms(theta).sum()

    def scores(self, theta: Array) -> Array:
        return self._scores(theta, self._usable())

    def gradient(self, theta: Array) -> Array:
        return self._gradient(theta, self._usable())

    def summed(self, sums: Callable[[Array], Array], theta: Array) -> Array:
        """The total of `sums(scores)`, with a block of the scores in memory at a time."""
        return over_blocks(
            lambda block: sums(self._scores(theta, block)), self._usable(), len(theta)
        )

    def minimise(
        self, start: Array, box: Box | None, limits: Limits, *, careful: bool, record: int = 0
    ) -> Minimum:
        table = self._usable()
        if self.kind != "z_estimate":
            count = self.observed().sum(dtype=start.dtype)
            objective = Losses(
                partial(self._terms, quick=not careful),
                table,
                jnp.ones_like if self.kind == "mle" else lambda size: size / count,
            )
            return minimise(objective, start, box, limits, careful=careful, record=record)

        # A fixed parameter's equation is dropped, and each other is measured against its spread.
        kept = jnp.ones(start.shape, bool) if box is None else box.lower < box.upper
        scale = kept / self._spread(clip(box, start))
        squares = self.rows * kept.sum(dtype=start.dtype)
        gradient = partial(self._gradient, table=table)
        objective = Squares(lambda x: scale * gradient(x), squares, lambda _: 0 * squares)
        found = minimise(objective, start, box, limits, careful=careful, record=record)
        values, slopes = jacobian(gradient, found.x)
        eps = jnp.finfo(start.dtype).eps
        slack = eps**0.4 * self._spread(found.x) + 100 * eps * jnp.abs(found.x) @ jnp.abs(slopes)
        solved = (~kept | (jnp.abs(values) <= slack)).all() & (found.root.any(axis=0) == kept).all()
        started = (found.status != Status.BAD_START, Status.BAD_START)
        return found._replace(status=first_failure(started, (solved, Status.NO_ROOT), found.status))

    def _spread(self, theta: Array) -> Array:
        spread = jnp.sqrt(self.summed(lambda scores: (scores**2).sum(axis=0), theta))
        return spread + (spread == 0)

    def frame(self, minimum: Minimum) -> Frame:
        basis = minimum.root
        if self.kind != "z_estimate":
            return Frame(basis, basis)
        sizes = jnp.linalg.norm(jacobian(self.gradient, minimum.x, basis)[1], axis=0)
        return Frame(basis, jnp.diag(jnp.where(basis.any(axis=0), 1 / sizes, 0)))

    def leave_out(
        self, theta: Array, frame: Frame, scores: Array, information: Staged | None = None
    ) -> tuple[Array, Array]:
        def curvature(row: tuple) -> Array:
            if information is not None:
                return self._informed(information, theta, frame, row)
            slopes = jacobian(lambda theta: self._score(theta, row), theta, frame.basis)[1]
            return frame.left.T @ slopes.T

        if information is None:
            bread = frame.left.T @ hessian_columns(self.gradient, theta, frame.basis)
        else:
            bread = self.information(information, theta, frame)
        inverse = masked_inverse(bread, frame.basis.any(axis=0))

        def leave(item: tuple[tuple, Array]) -> tuple[Array, Array]:
            share = curvature(item[0]) @ inverse
            rest = jnp.eye(len(theta), dtype=theta.dtype) - share
            return jnp.linalg.solve(rest, item[1]), jnp.trace(share)

        batch = max(65_536 // len(theta) ** 2, 1)
        return lax.map(leave, (self._usable(), scores), batch_size=batch)

    def _informed(self, information: Staged, theta: Array, frame: Frame, row: tuple) -> Array:
        return _weighted(frame.left.T @ information(theta, row[0]) @ frame.basis, row[1])

    def information(self, information: Staged, theta: Array, frame: Frame) -> Array:
        """The sum over the rows of the user's own curvature, in the frame."""

        def sums(table: tuple) -> Array:
            each = jax.vmap(lambda row: self._informed(information, theta, frame, row))(table)
            return each.sum(axis=0)

        return over_blocks(sums, self._usable(), len(theta) ** 2)


def awake(problem: Any, theta: Array) -> Any:
    """The problem for use at `theta` alone, with derivatives in its weights that are zero.

    Those need the row itself, so only they pay to find out where the function can be evaluated.
    """
    if not isinstance(problem, Rowwise) or problem.weights is None:
        return problem
    live = shortcut(_evaluable, problem.observed(), problem, lax.stop_gradient(theta))
    return problem._replace(live=live)


def _evaluable(problem: Rowwise, theta: Array) -> Array:
    plain = lax.stop_gradient(problem._replace(weights=None))
    parts = plain.terms(theta).reshape(problem.rows, -1), plain.scores(theta)
    return problem.observed() | jnp.isfinite(jnp.hstack(parts)).all(axis=1)
