"""The l1 path of any curve, with Hansen and Sokol's degrees of freedom."""

from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from sokolstat.core.linalg import gram, jacobian
from sokolstat.core.loops import choose, scan, when
from sokolstat.core.parameters import Layout
from sokolstat.core.status import Status, first_failure
from sokolstat.estimation.least_squares import LeastSquares
from sokolstat.risk.trace import Autodiff, constraint_df, traces
from sokolstat.solvers import ball, l1
from sokolstat.solvers.quadratic import Penalty
from sokolstat.sparse.results import L1Fit

GRID_SIZE = 50


class _GaussNewton(NamedTuple):
    matrix: Array  # the Jacobian's transpose if that is smaller than its Gram matrix
    floor: Array

    @property
    def wide(self) -> bool:
        return self.matrix.shape[1] < len(self.matrix)

    @property
    def diagonal(self) -> Array:
        return self.floor + ((self.matrix**2).sum(axis=1) if self.wide else jnp.diag(self.matrix))

    def __call__(self, direction: Array) -> Array:
        inner = direction @ self.matrix if self.wide else direction
        return self.matrix @ inner + self.floor * direction


class CurveLoss(NamedTuple):
    """Half the mean squared residual."""

    problem: LeastSquares
    floor: Array  # of the curvature, for a parameter that the others have switched off

    def scaled(self, theta: Array) -> Array:
        return self.problem.roots(theta) * lax.rsqrt(self.problem.observed().sum())

    @property
    def magnitude(self) -> Array:
        return self.problem.objective(0).magnitude / self.problem.observed().sum()

    def value_and_grad(self, theta: Array) -> tuple[Array, Array]:
        return jax.value_and_grad(lambda theta: (self.scaled(theta) ** 2).sum() / 2)(theta)

    def metric(self, theta: Array) -> _GaussNewton:
        slopes = jacobian(self.scaled, theta)[1]
        return _GaussNewton(slopes if slopes.shape[1] < len(theta) else gram(slopes), self.floor)


class Inputs(NamedTuple):
    problem: LeastSquares
    start: Array
    weights: Array
    levels: Array | None  # penalties or radii
    tolerance: Array


class _Setting(NamedTuple):
    loss: CurveLoss
    penalty: Penalty
    tolerance: Array
    start: Array
    empty: l1.Solution  # with every penalised parameter at zero
    largest: Array  # the least penalty that keeps them there


@jax.jit
def _setting(inputs: Inputs) -> _Setting:
    problem, start, weights = inputs[:3]
    penalty = Penalty(weights, jnp.full_like(start, -jnp.inf))
    bare = CurveLoss(lax.stop_gradient(problem), jnp.zeros_like(start))
    diagonal = bare.metric(lax.stop_gradient(start)).diagonal
    diagonal = jnp.where(diagonal > 0, diagonal, diagonal.mean() + ~diagonal.any())
    loss, eps = CurveLoss(problem, 1e-9 * diagonal), jnp.finfo(start.dtype).eps
    size = jnp.sqrt(bare.magnitude / diagonal) + lax.stop_gradient(jnp.abs(start)) * 1e-3
    tolerance = jnp.maximum(lax.stop_gradient(inputs.tolerance), 100 * eps) * size
    empty = l1.solve(loss, penalty.restricted(False), start, tolerance)
    pull = jnp.abs(loss.value_and_grad(empty.x)[1]) / jnp.where(penalty.penalised, weights, jnp.inf)
    # Where zero is a stationary point, the penalty must instead outweigh what the start gains.
    norm = penalty(start)
    gain = loss.value_and_grad(empty.x)[0] / jnp.where(norm > 0, norm, jnp.inf)
    largest = (1 + eps**0.4) * jnp.where(pull.any(), pull.max(), gain)
    return _Setting(loss, penalty, tolerance, start, empty, largest)


@jax.jit
def _grid(setting: _Setting) -> Array:
    depth = 1e-3 if setting.loss.problem.y.size > len(setting.start) else 2e-2
    return setting.largest * jnp.geomspace(1, depth, GRID_SIZE, dtype=setting.start.dtype)


def _walk(setting: _Setting, levels: Array, start: l1.Solution) -> l1.Solution:
    budget = jnp.full((), jnp.inf, levels.dtype)
    return l1.solve_path(setting.loss, setting.penalty, levels, start, setting.tolerance, budget)[1]


@jax.jit
def _better(setting: _Setting, levels: Array, down: l1.Solution) -> l1.Solution:
    """Zero can be a local minimum at any penalty, so the path is also walked up from the start."""
    fixed, penalties, down = lax.stop_gradient((setting, levels, down))

    def up(start: Array) -> l1.Solution:
        x = jnp.where(jnp.isinf(fixed.penalty.weights), 0, start)
        first = l1.Solution(x, *fixed.loss.value_and_grad(x), jnp.array(False), jnp.array(0))
        return jax.tree.map(lambda leaf: leaf[::-1], _walk(fixed, penalties[::-1], first))

    def best(item: tuple) -> l1.Solution:
        level, *rivals = item
        first, second = (
            jnp.where(s.converged, s.value + level * fixed.penalty(s.x), jnp.inf) for s in rivals
        )
        found = choose(second < first, rivals[1], rivals[0])
        penalty = setting.penalty.times(level)
        return found._replace(x=l1.differentiable(setting.loss, penalty, found.x))

    return lax.map(
        best, (levels, down, when(fixed.penalty(fixed.start) > 0, up, fixed.start, down))
    )


@jax.jit
def _ball_step(setting: _Setting, last: tuple[Array, Array], radius: Array) -> tuple:
    level, found = ball.solve(setting.loss, setting.penalty, radius, *last, setting.tolerance)
    following = choose((level > 0) & (radius > 0), (found.x, level), last)
    return lax.stop_gradient(following), (level, found)


@jax.jit
@jax.checkpoint
def _df_step(args: tuple[_Setting, bool], _: None, point: tuple[Array, Array]) -> tuple:
    (setting, constrained), (level, theta) = args, point
    loss, free = setting.loss, setting.penalty.times(level).free(theta)
    diagonal = lax.stop_gradient(loss).metric(lax.stop_gradient(theta)).diagonal
    curvature = Autodiff(loss.scaled, lambda r: r @ r / 2, lambda change: change, theta, diagonal)
    found = traces(curvature, free)
    binding = constrained & (level > 0) & (theta != 0)
    normal = jnp.where(binding, setting.penalty.weights, 0) * jnp.sign(theta)
    return None, (found.df - constraint_df(curvature, free, normal), found.df_se)


@dataclass(frozen=True)
class Plan:
    layout: Layout
    constrained: bool
    single: bool
    risk: bool

    def __call__(self, inputs: Inputs) -> L1Fit:
        setting = _setting(inputs)
        levels = _grid(setting) if inputs.levels is None else inputs.levels
        ordered = jnp.sort(levels, descending=not self.constrained)
        if self.constrained:
            first = lax.stop_gradient((setting.start, 0.9 * setting.largest))
            penalties, found = scan(_ball_step, setting, first, ordered, label="radii")
        else:
            penalties = ordered
            found = _better(setting, ordered, _walk(setting, ordered, setting.empty))
        df = None
        if self.risk:
            df = scan(_df_step, (setting, self.constrained), None, (penalties, found.x), label="df")
        return _result(self, inputs, setting, levels, penalties, found, df)


@partial(jax.jit, static_argnums=0)
def _result(
    plan: Plan,
    inputs: Inputs,
    setting: _Setting,
    levels: Array,
    penalties: Array,
    found: l1.Solution,
    traced: tuple[Array, Array] | None,
) -> L1Fit:
    problem = inputs.problem
    rss, count = lax.map(lambda x: 2 * problem.value(x), found.x), problem.observed().sum()
    (df, df_se), risk, sigma = traced or (None, None), None, None
    if df is not None:
        variance = jnp.ones_like(count)
        if not problem.noise.known:
            # The noise is read off the fit that generalised cross-validation prefers.
            best = jnp.argmin(jnp.where(df < 0.75 * count, rss / (count - df) ** 2, jnp.inf))
            variance = rss[best] / (count - df[best])
        risk, sigma = rss - count * variance + 2 * variance * df, jnp.sqrt(variance)
    valid = problem.valid() & (inputs.weights >= 0).all() & jnp.isfinite(inputs.start).all()
    valid &= inputs.levels is None or (jnp.isfinite(levels) & (levels >= 0)).all()
    status = first_failure(
        (valid & (inputs.tolerance > 0), Status.BAD_INPUT),
        (jnp.isfinite(rss), Status.BAD_START),
        (found.converged, Status.NOT_CONVERGED),
        (jnp.asarray(df is None or jnp.isfinite(df)), Status.NOT_IDENTIFIED),
    )
    rank = 0 if plan.single else jnp.argsort(jnp.argsort(levels, descending=not plan.constrained))
    columns = found.x, penalties, jax.vmap(setting.penalty)(found.x), rss, df, df_se, risk
    fields: Any = *jax.tree.map(lambda column: column[rank], columns), sigma, status, plan.layout
    return L1Fit(*fields)
