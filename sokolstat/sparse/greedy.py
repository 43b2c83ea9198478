"""Least squares on columns taken one at a time: by marginal screening, or by forward steps."""

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.tree_util import Partial

from sokolstat.core.loops import compiled_method
from sokolstat.core.status import first_failure
from sokolstat.risk.boundary import boundary_term
from sokolstat.risk.estimator import ROOM, Estimator
from sokolstat.risk.noise import Noise
from sokolstat.risk.perturbation import missed
from sokolstat.sparse.design import MOST_MOMENTS, Design
from sokolstat.sparse.least_squares import factor, nested_coefs
from sokolstat.sparse.method import Method, Points, falling


class _Columns(NamedTuple):
    """At unit length, with their inner products if those are few."""

    x: Array
    gram: Array | None


class _Picks(NamedTuple):
    order: Array
    real: Array  # False once no independent column is left
    root: Array  # the Cholesky factor's rows, over all columns


def _columns(design: Design) -> _Columns:
    x = design.loss[0] * design.units / len(design.loss[0]) ** 0.5
    return _Columns(x, x.T @ x if x.shape[1] <= MOST_MOMENTS // 2 else None)


def _pick(columns: _Columns, pull: Array, steps: int, forward: bool) -> _Picks:
    """A Cholesky factorisation that pivots on the first pull, or on the gain that remains."""
    (x, gram), pull = lax.stop_gradient((columns, pull))
    floor, marginal = float(jnp.finfo(x.dtype).eps) ** 0.7, pull**2

    def step(state: tuple, k: Array) -> tuple[tuple, tuple]:
        root, pull, left = state
        gain = pull**2 / left if forward else marginal
        j = jnp.argmax(jnp.where(left > floor, gain, -1))
        scale = jnp.where(left[j] > floor, lax.rsqrt(left[j]), 0)
        row = ((x[:, j] @ x if gram is None else gram[j]) - root[:, j] @ root) * scale
        following = root.at[k].set(row), pull - row * pull[j] * scale, (left - row**2).at[j].set(0)
        return following, (j, scale > 0)

    left = (x**2).sum(axis=0) if gram is None else jnp.diag(gram)
    start = jnp.zeros((steps, len(pull)), x.dtype), pull, left
    (root, _, _), (order, real) = lax.scan(step, start, jnp.arange(steps))
    return _Picks(order, real, root)


def forward_order(design: Design, steps: int) -> tuple[Array, Array]:
    """The columns that forward selection takes, and which steps found one."""
    return _pick(_columns(design), design.loss.target * design.units, steps, forward=True)[:2]


def _spread_out(design: Design, picks: _Picks, nested: Array, sizes: Array) -> Array:
    return (
        jnp.zeros((len(sizes), len(design.spread)), nested.dtype)
        .at[:, picks.order]
        .add(nested[sizes])
    )


@dataclass(frozen=True)
class Screening(Method):
    wants_rows = True

    @property
    def title(self) -> str:
        return "Marginal screening"

    def prepare(self, design: Design, settings: None, tall: bool) -> Design:
        return design

    def _scores(self, design: Design) -> tuple[Array, Array]:
        """Each column's pull when standardised, and how far unit noise moves those."""
        root_weight = jnp.sqrt(
            jnp.max(design.loss.squares / jnp.where(design.spread > 0, design.spread**2, jnp.inf))
        )
        return design.loss.target * design.units * root_weight, root_weight * lax.rsqrt(design.size)

    @compiled_method
    def grid(self, problem: Design, sigma: Array | None) -> Array:
        sizes = lax.top_k(jnp.abs(self._scores(problem)[0]), problem.loss.most)[0]
        top = jnp.where(sizes[0] > 0, 1.001 * sizes[0], 1)
        return falling(top, jnp.maximum(0.9 * sizes[-1], 1e-4 * top))

    @compiled_method
    def points(self, problem: Design, levels: Array, sigma: Array | None) -> Points:
        scores, jitter = self._scores(problem)
        picks = _pick(_columns(problem), scores, problem.loss.most, forward=False)
        r, effects = factor(problem, picks.order, picks.real)
        knots = jnp.abs(scores[picks.order]) * picks.real
        sizes = (knots > levels[:, None]).sum(axis=1)
        coefs = _spread_out(problem, picks, nested_coefs(problem, picks.order, r, effects), sizes)
        if sigma is None:
            return Points(coefs, first_failure())
        # A knot weighs the share of its column's pull that the earlier columns leave.
        pulls = (problem.loss.target * problem.units)[picks.order]
        weights = (knots > 0) * jnp.diag(r) * effects / jnp.where(knots > 0, pulls, 1)
        boundary = boundary_term(knots, weights, levels, sigma * jitter)
        return Points(coefs, first_failure(), sizes.astype(coefs.dtype), boundary)


def _forward_fits(steps: int, columns: _Columns, _: None, y: Array) -> Array:
    """The fit after each step. It is linear in y between the changes of order."""
    picks = _pick(columns, y @ columns.x, steps, forward=True)
    r = jnp.where(
        picks.real[:, None] & picks.real, picks.root[:, picks.order], jnp.eye(steps, dtype=y.dtype)
    )
    basis = jax.scipy.linalg.solve_triangular(
        r, (columns.x[:, picks.order] * picks.real).T, trans=1
    )
    return jnp.cumulative_sum(basis * (basis @ y)[:, None], axis=0, include_initial=True)


@dataclass(frozen=True)
class Stepwise(Method):
    steps: int
    pairs: int
    axis = "size"
    wants_rows = True

    @property
    def title(self) -> str:
        return "Forward stepwise"

    def prepare(self, design: Design, settings: Array | None, tall: bool) -> tuple:
        return design, settings

    def grid(self, problem: tuple, sigma: Array | None) -> Array:
        return jnp.asarray(np.arange(self.steps + 1, dtype=problem[0].spread.dtype))

    @compiled_method
    def points(self, problem: tuple, levels: Array, sigma: Array | None) -> Points:
        (design, key), columns = problem, _columns(problem[0])
        picks = _pick(columns, design.loss.target * design.units, self.steps, forward=True)
        sizes = jnp.minimum(levels.astype(int), picks.real.sum())
        nested = nested_coefs(design, picks.order, *factor(design, picks.order, picks.real))
        coefs = _spread_out(design, picks, nested, sizes)
        if sigma is None:
            return Points(coefs, first_failure())
        y, fits = design.loss[1], Partial(partial(_forward_fits, self.steps), columns)
        room = max(ROOM // ((self.steps + 1) * max(columns.x.shape)), 1)
        noise = Noise(jnp.where(sigma > 0, sigma, 1) * jnp.sqrt(len(y) / design.size))
        task = lax.stop_gradient((Estimator(fits, None, "forward", room), y, noise))
        boundary = missed(*task, key, self.pairs).value[sizes, 0] * (sigma > 0)
        return Points(coefs, first_failure(), sizes.astype(coefs.dtype), boundary)
