"""Consecutive rows in standardised units, and their reduction to moments."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from sokolstat.ou.loss import Nodes
from sokolstat.ou.series import Rows
from sokolstat.ou.steps import Interpolation, interpolation


class Units(NamedTuple):
    """What standardising took out."""

    centre: Array  # (p,)
    scale: Array  # (p,)
    input_centre: Array
    input_scale: Array
    time: Array  # the short step

    def drift(self, theta: Array) -> Array:
        """B in the user's units; leading axes are kept."""
        return theta[..., : len(self.scale)] * (self.scale[:, None] / self.scale) / self.time


class Gaps(NamedTuple):
    """The conditional covariance of the missing cells."""

    columns: Array  # (rows, most missing in a row), padded with p
    within: Array  # in each row
    across: Array  # of each row with the one before

    @classmethod
    def unfilled(cls, columns: Array, dtype: jnp.dtype) -> Gaps:
        within = jnp.zeros((*columns.shape, columns.shape[1]), dtype)
        return cls(columns, within, within[1:])


class Transitions(NamedTuple):
    values: Array  # (rows, p), with missing cells at their conditional means
    forcing: Array  # (rows - 1, terms): a constant, the inputs' levels, the inputs' changes
    counted: Array  # (rows - 1,): zero where one series ends and the next begins
    cells: Array | None  # labels the transitions that share a time course
    nodes: Interpolation
    gaps: Gaps | None
    size: Array  # the rows before the padding

    def regression(self) -> tuple[Array, Array]:
        """Each row and its regressors, less any shared course."""
        after, before = self.values[1:], jnp.hstack([self.values[:-1], self.forcing])
        return self._deviations(after), self._deviations(before)

    def _cell_sums(self, values: Array) -> Array:
        assert self.cells is not None
        return jax.ops.segment_sum(values, self.cells, len(self.cells))[self.cells]

    def _deviations(self, values: Array) -> Array:
        if self.cells is None:
            return values
        return values - self._cell_sums(values) / self._cell_sums(jnp.ones_like(values[:, :1]))

    def moments(self, weights: Array | float = 1.0) -> Nodes:
        """The moments of the rows, each repeated `weights` times."""
        after, before = self.regression()
        basis = self.nodes.basis.T * weights / jnp.sum(self.counted * weights)
        kept = jnp.ones_like(self.counted)
        if self.cells is not None:
            kept -= 1 / self._cell_sums(kept)
        gaps = None if self.gaps is None else self._uncertainty(self.gaps, kept)

        def sums(weights: Array) -> tuple[Array, ...]:
            weighted = weights * after.T
            zz, yz, yy = (weights * before.T) @ before, weighted @ before, weighted @ after
            if gaps is None:
                return zz, yz, yy
            # The padding's blocks are zero, so it may land anywhere.
            return tuple(
                total.at[i[:, :, None], j[:, None, :]].add(weights[:, None, None] * blocks)
                for total, (i, j, blocks) in zip((zz, yz, yy), gaps, strict=True)
            )

        return Nodes(self.nodes.steps, basis @ kept, *lax.map(sums, basis))

    def _uncertainty(self, gaps: Gaps, kept: Array) -> list[tuple[Array, Array, Array]]:
        """The rows, columns and blocks that each step's missing cells add to each moment."""

        def side(columns: Array) -> tuple[Array, Array]:
            if self.cells is None:
                return columns, jnp.ones(columns.shape, kept.dtype)
            # Where no replicate is seen, part of the uncertainty goes to the course.
            rows = jnp.arange(len(columns))[:, None]
            seen = jnp.ones_like(self.values[1:]).at[rows, columns].set(0, mode="drop")
            unseen = self._cell_sums(seen)[rows, columns] == 0
            return columns, jnp.where(unseen, jnp.sqrt(kept)[:, None], 1)

        before, after = side(gaps.columns[:-1]), side(gaps.columns[1:])
        pairs = (before, before), (after, before), (after, after)
        blocks = gaps.within[:-1], gaps.across, gaps.within[1:]
        return [
            (i, j, left[:, :, None] * block * right[:, None, :])
            for ((i, left), (j, right)), block in zip(pairs, blocks, strict=True)
        ]


def _standardised(values: Array, seen: Array, centred: bool) -> tuple[Array, Array, Array]:
    ones = jnp.ones(len(values), values.dtype)
    count = ones @ seen.astype(values.dtype)
    centre = ones @ jnp.where(seen, values, 0) / count if centred else jnp.zeros_like(count)
    values = jnp.where(seen, values - centre, 0)
    scale = jnp.sqrt(ones @ values**2 / count)
    return values / scale, centre, scale


def standardise(rows: Rows, nodes: int, fit_mean: bool) -> tuple[Transitions, Units, Array]:
    """The transitions, their units, and which cells were seen."""
    p = rows.values.shape[1]
    real = jnp.arange(len(rows.values))[:, None] < rows.size
    seen = real & (jnp.ones(p, bool) if rows.missing is None else ~jnp.isnan(rows.values))
    values, centre, scale = _standardised(rows.values, seen, fit_mean)
    given = jnp.broadcast_to(real, rows.inputs.shape)
    inputs, input_centre, input_scale = _standardised(rows.inputs, given, fit_mean)

    # Between two rows an input may jump or drift, so its change has a coefficient of its own.
    constant = jnp.ones((len(values) - 1, int(fit_mean and rows.cells is None)), values.dtype)
    forcing = jnp.hstack([constant, inputs[:-1], inputs[1:] - inputs[:-1]])

    gaps = None if rows.missing is None else Gaps.unfilled(rows.missing, values.dtype)
    steps = interpolation(lax.stop_gradient(rows.steps), rows.counted, nodes)
    data = Transitions(values, forcing, rows.counted, rows.cells, steps, gaps, rows.size)

    if rows.cells is not None:
        # The deviations are what the network describes, so they set the scale.
        after, before = data.regression()
        spread = jnp.sqrt(rows.counted @ (after**2 + before[:, :p] ** 2) / (2 * rows.counted.sum()))
        spread = jnp.where(spread > jnp.finfo(values.dtype).eps ** 0.75, spread, 1)
        data, scale = data._replace(values=values / spread), scale * spread
    return data, Units(centre, scale, input_centre, input_scale, rows.short_step), seen
