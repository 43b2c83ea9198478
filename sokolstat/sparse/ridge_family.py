"""Ridge regression at every penalty from one singular value decomposition."""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from sokolstat.core.linalg import thin_svd
from sokolstat.core.loops import compiled_method
from sokolstat.core.status import Status, first_failure
from sokolstat.solvers.implicit import stationary
from sokolstat.solvers.linear import Rows
from sokolstat.sparse.design import Design
from sokolstat.sparse.method import Method, Points, falling


class _Spectrum(NamedTuple):
    """A matrix as `left * values @ right`, with zeros for what rounding alone put there."""

    left: Array
    values: Array
    right: Array

    def gains(self, levels: Array) -> Array:
        """What ridge makes of each direction in the data."""
        return self.values / jnp.where(self.values > 0, self.values**2 + levels[:, None], 1)


def _spectrum(matrix: Array, unit: Array | None = None) -> _Spectrum:
    """`unit` is the matrix at unit column length, on which its rank is judged, if that differs."""
    left, values, right = thin_svd(matrix)
    sizes = values if unit is None else jnp.linalg.svdvals(lax.stop_gradient(unit))
    kept = sizes > jnp.finfo(matrix.dtype).eps * 10 * max(matrix.shape) ** 0.5 * jnp.maximum(
        sizes[0], 1
    )
    return _Spectrum(left * kept, values * kept, right)


class _Problem(NamedTuple):
    design: Design
    weights: Array  # of the squared coefficients in their own units
    stretch: Array  # makes those weights one; zero for a column that is free or left out
    penalised: _Spectrum  # of the stretched columns, less what the free ones explain
    free: _Spectrum | None


@dataclass(frozen=True)
class Ridge(Method):
    standardize: bool
    wants_rows = pads = True

    @property
    def title(self) -> str:
        return "Ridge"

    @compiled_method
    def prepare(self, design: Design, settings: Array | None, tall: bool) -> _Problem:
        shares = jnp.ones_like(design.spread) if settings is None else settings
        allowed = (design.spread > 0) & (shares != jnp.inf)
        weights = jnp.where(allowed, shares, 0) * (design.spread**2 if self.standardize else 1)
        stretch = (weights != 0) * lax.rsqrt(jnp.where(weights != 0, weights, 1))
        x, free = design.loss[0] / len(design.loss[0]) ** 0.5, None
        if settings is not None:
            free = _spectrum(x * design.units * (shares == 0))
            x -= free.left @ (free.left.T @ x)
        unit = None if self.standardize and settings is None else x * design.units * (stretch != 0)
        weights = jnp.where(allowed, weights, jnp.inf)
        return _Problem(design, weights, stretch, _spectrum(x * stretch, unit), free)

    @compiled_method
    def grid(self, problem: _Problem, sigma: Array | None) -> Array:
        values, design = problem.penalised.values, problem.design
        top = jnp.where(values[0] > 0, values[0], 1)
        depth, total = 1e-3, design.size * design.loss.magnitude
        if sigma is not None:
            depth = jnp.clip(0.1 * sigma * lax.rsqrt(jnp.where(total > 0, total, 1)), 1e-10, depth)
        return falling(1e3 * top**2, depth * jnp.where(values > 0, values, top).min() ** 2)

    @compiled_method
    def points(self, problem: _Problem, levels: Array, sigma: Array | None) -> Points:
        design, weights, _, penalised, free = problem
        coefs = _solve(*lax.stop_gradient((problem, levels)))
        allowed, squares = weights < jnp.inf, jnp.where(design.spread > 0, design.loss.squares, 1)
        shares = jnp.where(allowed, weights, 0)
        if len(shares) >= len(design.loss[0]):
            # Among many solutions, conjugate gradients find the least in their diagonal's norm.
            squares = jnp.where(
                shares > 0, shares * jnp.mean(squares * problem.stretch**2), squares
            )

        def one(level: Array, b: Array) -> Array:
            diagonal = lax.stop_gradient(squares + level * shares)
            return stationary(_gradient, b, allowed, diagonal, (design.loss, level * shares))

        df = penalised.gains(levels) @ penalised.values
        df += 0 if free is None else jnp.count_nonzero(free.values)
        status = first_failure((weights >= 0, Status.BAD_INPUT))
        return Points(jax.vmap(one)(levels, coefs), status, df)

    def leverages(self, problem: _Problem, rows: Design, levels: Array, coefs: Array) -> Array:
        penalised, free = problem.penalised, problem.free
        own = 0 if free is None else (free.left**2).sum(axis=1)
        return own + penalised.gains(levels) * penalised.values @ (penalised.left**2).T


def _solve(problem: _Problem, levels: Array) -> Array:
    (design, weights, stretch, penalised, free), (x, y) = problem, problem.design.loss[:2]
    coefs = penalised.gains(levels) * (y @ penalised.left) @ penalised.right * stretch
    if free is not None:
        rest = (y - coefs @ x.T / len(y) ** 0.5) @ free.left
        coefs += (
            free.gains(jnp.zeros_like(levels)) * rest @ free.right * design.units * (weights == 0)
        )
    return coefs / len(y) ** 0.5


def _gradient(coefs: Array, args: tuple[Rows, Array]) -> Array:
    return args[1] * coefs - args[0].pull(coefs)
