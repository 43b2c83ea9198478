"""The lasso, elastic net, adaptive lasso and relaxed lasso, with their degrees of freedom."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from sokolstat.core.linalg import conjugate_gradient, inverse
from sokolstat.core.loops import compiled_method, is_traced
from sokolstat.core.status import Status, first_failure
from sokolstat.risk.boundary import REACH, boundary_term
from sokolstat.risk.trace import positions
from sokolstat.solvers import homotopy
from sokolstat.solvers.linear import Moments
from sokolstat.sparse.design import Design
from sokolstat.sparse.method import GRID_SIZE, TAIL, Method, Points, falling
from sokolstat.sparse.noise import least_ridge


class Settings(NamedTuple):
    weights: Array | None
    l2: Array | None
    relax: Any  # an array or None


class _Pilot(NamedTuple):
    """The fit behind adaptive weights, at unit length. `left.T @ right` is its derivative in b."""

    coefs: Array
    left: Array
    right: Array


class _Problem(NamedTuple):
    design: Design
    settings: Settings
    weights: Array  # of the coefficients in their own units
    l2: Array
    pilot: _Pilot | None
    free: Array | bool = False  # the unpenalised columns in the fit, once they are known

    def support(self, coefs: Array) -> Array:
        return (coefs != 0) | self.free

    @property
    def lasso(self) -> homotopy.Lasso:
        return homotopy.Lasso(self.design.loss, self.weights, self.l2)

    @property
    def penalised(self) -> Array:
        return (self.weights > 0) & (self.weights < jnp.inf)

    @property
    def jitter(self) -> Array:
        """How far unit noise moves the penalty at which each column enters; zero if it has none."""
        divisor = jnp.where(self.penalised, self.design.units * self.weights, 1)
        return self.penalised / divisor * lax.rsqrt(self.design.size)


def _pilot(design: Design, tall: bool) -> _Pilot:
    """Least squares, or ridge where that would leave too few rows."""
    loss, units = design.loss, design.units
    ridge = max(1e-6, least_ridge(len(units), units.dtype)) if tall else 1
    if isinstance(loss, Moments) or len(loss.y) > len(units):
        gram = design.gram()
        solved = inverse(gram + ridge * jnp.eye(len(gram), dtype=gram.dtype))
        if tall:  # undo the ridge, except where collinear columns need it
            solved += ridge * solved @ (solved + ridge * solved @ solved)
        return _Pilot(solved @ (loss.target * units), solved, gram)
    x = loss.x * units / len(loss.y) ** 0.5
    solved = inverse(x @ x.T + ridge * jnp.eye(len(x), dtype=x.dtype)) @ x
    return _Pilot(loss.y @ solved / len(x) ** 0.5, solved, x)


@dataclass(frozen=True)
class Lasso(Method):
    standardize: bool
    adaptive: bool
    elastic: bool
    relaxed: bool
    capacity: int
    complete: bool  # no more than `capacity` columns can be active

    @property
    def title(self) -> str:
        kind = "elastic net" if self.elastic else "lasso"
        return ("adaptive " * self.adaptive + "relaxed " * self.relaxed + kind).capitalize()

    def prepare(self, design: Design, settings: Settings, tall: bool) -> _Problem:
        return _Problem(design, settings, *self._penalty(design, settings, tall))

    @partial(jax.jit, static_argnums=(0, 3))
    def _penalty(self, design: Design, settings: Settings, tall: bool) -> tuple:
        scale = design.spread if self.standardize else jnp.ones_like(design.spread)
        shares = jnp.ones_like(scale) if settings.weights is None else settings.weights
        l2 = scale**2 * (0 if settings.l2 is None else settings.l2)
        allowed, pilot = (design.spread > 0) & (shares != jnp.inf), None
        if self.adaptive:
            size = (
                jnp.abs(
                    (pilot := _pilot(design._replace(spread=allowed * design.spread), tall)).coefs
                )
                * design.units
            )
            allowed &= (size > 0) | (shares == 0)
            scale = 1 / jnp.where(size > 0, size, 1)
        weights = jnp.where(allowed, jnp.where(allowed, shares, 0) * scale, jnp.inf)
        return weights, jnp.where(shares == 0, 0, l2), pilot

    @compiled_method
    def grid(self, problem: _Problem, sigma: Array | None) -> Array:
        loss, units, pull = problem.design.loss, problem.design.units, problem.design.loss.target
        if problem.settings.weights is not None:
            free = (problem.weights == 0) * units

            def gram(x: Array) -> Array:
                image = jax.jvp(loss.pull, (jnp.zeros_like(x),), (-free * x,))[1]
                return free * image + least_ridge(len(x), x.dtype) * x

            pull = loss.pull(free * conjugate_gradient(gram, free * pull, jnp.ones_like(pull)))
        shares = jnp.where(problem.penalised, problem.weights, 1)
        top = jnp.max(problem.penalised * jnp.abs(pull) / shares)
        eps = float(jnp.finfo(top.dtype).eps)
        top = jnp.where(top > 0, top * (1 + eps**0.6), 1)
        long = problem.design.size > len(units)
        bottom = top * jnp.where(long, 1e-4, 1e-2)
        if sigma is None:
            return falling(top, bottom)
        least = jnp.where(problem.penalised, problem.jitter, 1 / eps * top).min()
        quiet = 0.1 * sigma**2 / problem.design.size if self.adaptive else 0.3 * sigma * least
        bottom = jnp.clip(quiet, eps**0.75 * top, bottom)
        # Nearly collinear columns can have their best penalty far lower still.
        tail = falling(bottom, bottom * jnp.where(long, 1e-4, 0.7), TAIL + 1)[1:]
        return jnp.append(falling(top, bottom, GRID_SIZE - TAIL), tail)

    def points(self, problem: _Problem, levels: Array, sigma: Array | None) -> Points:
        knots = self.relaxed and sigma is not None
        asked = _extended(problem, levels, sigma) if knots else levels
        sizes = {"capacity": self.capacity, "complete": self.complete, "knots": knots}
        path = homotopy.solve(problem.lasso, asked, np.array(self.capacity + 1), **sizes)
        coefs, reached = (x[:-1] if knots else x for x in (path.coefs, path.reached))
        status, problem = path.status, problem._replace(free=path.free)
        if is_traced(problem, levels):
            coefs = homotopy.differentiable(problem.lasso, levels, coefs, path.free)
            valid = [(x >= 0).all() for x in jax.tree.leaves(problem.settings)]
            status = first_failure((jnp.array(valid), Status.BAD_INPUT), status)
        if sigma is None and not self.relaxed:
            return Points(coefs, status, reached=reached)
        divergence, refitted = self._per_point(problem, levels, coefs)
        boundary = _boundary(problem, path.knots, levels, sigma) if knots else None
        return Points(
            coefs if refitted is None else refitted, status, divergence, boundary, reached
        )

    def _over_supports(self, work: Callable, problem: _Problem, levels: Array, coefs: Array) -> Any:
        """`work(level, coefs, index, inverse)` at each point, in room that follows its support.

        The inverse is that of the curvature on the support, at unit length, and zero on padding.
        """
        loss, units = problem.design.loss, problem.design.units
        sizes = np.array(homotopy.stages(self.capacity, 48))

        def sized(size: int, level: Array, b: Array) -> Any:
            index, real = positions(problem.support(b), size)
            curvature = loss.cross(loss.take(index), index) + jnp.diag(problem.l2[index])
            return work(
                level, b, index, inverse(curvature * jnp.outer(units[index], units[index]), real)
            )

        @jax.checkpoint
        def one(point: tuple[Array, Array]) -> Any:
            branches = [partial(sized, size) for size in sizes.tolist()]
            return lax.switch((problem.support(point[1]).sum() > sizes).sum(), branches, *point)

        return lax.map(one, (levels, coefs))

    @compiled_method
    def _per_point(self, problem: _Problem, levels: Array, coefs: Array) -> tuple[Array, Any]:
        """The divergence, and the relaxed coefficients."""
        rank, units = problem.support(coefs).sum(axis=1, dtype=coefs.dtype), problem.design.units
        if not (self.adaptive or self.elastic or self.relaxed):
            return rank, None

        def work(level: Array, b: Array, index: Array, solved: Array) -> tuple[Array, Any]:
            push = level * (jnp.where(b == 0, 0, problem.weights) * jnp.sign(b) * units)[index]
            extra = -jnp.diag(solved) @ (problem.l2 * units**2)[index]
            if (pilot := problem.pilot) is not None:
                rates = push / jnp.where(push == 0, 1, pilot.coefs[index])
                extra += jnp.vdot(solved * rates, pilot.right[:, index].T @ pilot.left[:, index])
            if problem.settings.relax is None:
                return extra, None
            return extra, b.at[index].add(problem.settings.relax * units[index] * (solved @ push))

        extra, refitted = self._over_supports(work, problem, levels, coefs)
        return rank + extra, refitted

    def leverages(self, problem: _Problem, rows: Design, levels: Array, coefs: Array) -> Array:
        """Those of each support, as if no row could change it."""
        if self.adaptive or self.relaxed:
            return super().leverages(problem, rows, levels, coefs)

        def work(level: Array, b: Array, index: Array, solved: Array) -> Array:
            x = rows.loss.take(index).T * rows.units[index]
            return jnp.sum(x @ solved * x, axis=1) / len(x)

        return self._over_supports(work, problem, levels, coefs)


@jax.jit
def _extended(problem: _Problem, levels: Array, sigma: Array) -> Array:
    """The levels, and a lower one down to which knots affect them."""
    reach = REACH * sigma * problem.jitter.max()
    return jnp.append(
        levels, jnp.maximum(levels.min() - reach, 1e-3 * jnp.minimum(reach, levels.min()))
    )


@jax.jit
def _boundary(problem: _Problem, knots: homotopy.Knots, levels: Array, sigma: Array) -> Array:
    spread = sigma * problem.jitter[knots.columns]
    real = (knots.changes != 0) & (spread > 0)
    at, spread = jnp.where(real, knots.levels, 0), jnp.where(real, spread, 1)
    return boundary_term(at, real * knots.changes, levels, spread) * problem.settings.relax
