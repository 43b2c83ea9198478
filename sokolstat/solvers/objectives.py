"""The two kinds of objective that the damped solver minimises."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from sokolstat.core.linalg import gram, jacobian
from sokolstat.core.loops import over_blocks
from sokolstat.solvers.damped import Expansion


@dataclass(frozen=True)
class Squares:
    """Half the sum of squares of `residuals(x)`, differentiated in forward mode only."""

    residuals: Callable[[Array], Array]
    magnitude: Array  # the sum of squares of the numbers whose differences are the residuals
    dispersion: Callable[[Array], Array]  # from the sum of squares
    digits = 1.4

    def expand(self, x: Array, basis_for: Callable[[Array], Array] | None) -> Expansion:
        residuals, slopes = jacobian(self.residuals, x)
        moments = gram(slopes, residuals)
        gradient, curvature, squares = moments[-1, :-1], moments[:-1, :-1], moments[-1, -1]
        if basis_for is not None:
            curvature = gram(basis_for(gradient).T @ slopes)
        dispersion = self.dispersion(squares)
        return Expansion(squares / 2, gradient, curvature, dispersion, squares, self.magnitude)

    def bend(self, x: Array, velocity: Array) -> Array:
        def along(function: Callable) -> Callable:
            return lambda x: jax.jvp(function, (x,), (velocity,))[1]

        return jacobian(self.residuals, x)[1] @ along(along(self.residuals))(x)


@dataclass(frozen=True)
class Losses:
    """The sum of `terms(x, block)` over blocks of `rows`, with its Hessian."""

    terms: Callable[[Array, Any], Array]
    rows: Any
    dispersion: Callable[[Array], Array]  # from the sum of the absolute terms
    digits = 0.85  # at a ridge of minima, the Hessian is singular only to rounding

    def _sums(self, x: Array, directions: Array) -> tuple[Array, Array, Array, Array]:
        def sums(block: Any) -> tuple:
            def total(x: Array) -> tuple[Array, tuple[Array, Array]]:
                terms = self.terms(x, block)
                return terms.sum(), (terms.sum(), jnp.abs(terms).sum())

            (gradient, values), (hessian, _) = jacobian(
                jax.grad(total, has_aux=True), x, directions
            )
            return *values, gradient, hessian

        return over_blocks(sums, self.rows, len(x))

    def expand(self, x: Array, basis_for: Callable[[Array], Array] | None) -> Expansion:
        basis = jnp.eye(len(x), dtype=x.dtype)
        value, size, gradient, hessian = self._sums(x, basis)
        if basis_for is not None:
            basis = basis_for(gradient)
            hessian = self._sums(x, basis)[3] @ basis
        curvature = (hessian + hessian.T) / 2
        return Expansion(value, gradient, curvature, self.dispersion(size), 2 * size, 0 * size)

    def bend(self, x: Array, velocity: Array) -> None:
        return None
