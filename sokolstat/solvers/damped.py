"""Damped Newton and Gauss-Newton steps within a box: Levenberg and Marquardt's method.

A quick run solves the normal equations, and gives up unless they stay well conditioned. A careful
run expands the objective in a basis that whitened the last curvature, which keeps the digits that
an orthogonal factorisation would. It also adds geodesic acceleration (Transtrum and Sethna, 2012).
"""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.linalg import solve_triangular

from sokolstat.core.linalg import inverse_root, product
from sokolstat.core.loops import choose
from sokolstat.core.status import Status, first_failure

QUICK_STEPS = 100
STALL = 1e-3  # standard errors from the minimum, within which a stalled run has converged


class Expansion(NamedTuple):
    value: Array
    gradient: Array
    curvature: Array  # in the basis, if there is one
    dispersion: Array  # a rise of half this much is one standard error
    size: Array  # twice the sum of the absolute terms of the value
    magnitude: Array  # the sum of squares of the numbers whose rounding enters those terms


class Objective(Protocol):
    @property
    def digits(self) -> float:
        """The largest trustworthy condition number of the curvature, as a power of 1 / eps."""
        ...

    def expand(self, x: Array, basis_for: Callable[[Array], Array] | None) -> Expansion:
        """The expansion at `x`, in the basis `basis_for(gradient)`."""
        ...

    def bend(self, x: Array, velocity: Array) -> Array | None:
        """`J' r''` along the velocity, for a sum of squares."""
        ...


class Box(NamedTuple):
    """Equal bounds fix a parameter."""

    lower: Array
    upper: Array


class Limits(NamedTuple):
    tolerance: Array  # in standard errors
    steps: Array


class Minimum(NamedTuple):
    x: Array
    value: Array
    root: Array  # times its transpose, the inverse curvature; zero where x is held at a bound
    steps: Array
    status: Array
    history: Array | None  # the value, the damping and x after each step


def _free(box: Box | None, x: Array, gradient: Array) -> Array:
    if box is None:
        return jnp.ones(x.shape, bool)
    blocked = ((x <= box.lower) & (gradient > 0)) | ((x >= box.upper) & (gradient < 0))
    return ~blocked & (box.lower < box.upper)


def clip(box: Box | None, x: Array) -> Array:
    return x if box is None else jnp.clip(x, box.lower, box.upper)


def inward(box: Box | None, x: Array) -> Array:
    """`x` moved off the bounds, where a model is often degenerate."""
    if box is None:
        return x
    x = clip(box, x)
    step = 1e-3 * jnp.minimum(box.upper - box.lower, jnp.abs(x) + (x == 0))
    return x + jnp.where(x == box.lower, step, 0) - jnp.where(x == box.upper, step, 0)


def _land(box: Box | None, x: Array, root: Array) -> Array:
    """Move the entries that left the box onto it, and the others to make up for that."""
    if box is None:
        return x
    inverse, inside = product(root, root.T), clip(box, x)
    hit = inside != x
    block = inverse_root(jnp.where(hit[:, None] & hit, inverse, jnp.eye(len(x), dtype=x.dtype)))
    shift = product(inverse, product(block, product(block.T, inside - x)))
    return jnp.where(hit, inside, clip(box, x + shift))


class _Point(NamedTuple):
    x: Array
    local: Expansion
    basis: Array | None  # upper triangular

    def curvature(self, direction: Array) -> Array:
        if self.basis is not None:
            direction = solve_triangular(self.basis, direction)
        return (direction * product(self.local.curvature, direction)).sum()

    @property
    def diagonal(self) -> Array:
        if self.basis is None:
            return jnp.abs(jnp.diag(self.local.curvature))
        back = solve_triangular(self.basis, jnp.eye(len(self.x), dtype=self.x.dtype))
        return jnp.abs((back * (self.local.curvature @ back)).sum(axis=0))

    def rounding(self) -> tuple[Array, Array]:
        """The rounding errors of the value and of the Newton decrement."""
        local, eps = self.local, jnp.finfo(self.x.dtype).eps
        squares = local.magnitude + local.size + (self.diagonal * self.x**2).sum()
        return 8 * eps * jnp.sqrt(local.size) * jnp.sqrt(squares), (4 * eps) ** 2 * squares

    def factor(self, free: Array, damping: Array) -> tuple[Array, Array]:
        """A root of the damped curvature's inverse, and its condition number in the basis."""
        eye = jnp.eye(len(free), dtype=self.x.dtype)
        matrix = self.local.curvature
        if self.basis is None:
            matrix += eye * damping
        else:
            nudge = 8 * len(free) * jnp.finfo(eye.dtype).eps
            matrix += nudge * eye * jnp.abs(matrix) + self.basis.T * damping @ self.basis
        matrix = jnp.where(free[:, None] & free, matrix, eye)
        root = inverse_root(matrix)
        condition = (root**2 * jnp.diag(matrix)[:, None]).sum() / len(free)
        return (root if self.basis is None else self.basis @ root) * free, condition


class _Verdict(NamedTuple):
    """What an undamped step says of the best point so far."""

    root: Array
    step: Array
    decrement: Array
    sound: Array  # the curvature is positive definite, accurately known and steady
    converged: Array
    drifts: Array  # steps in a row on which the gradient was negligible but the curvature moved


def _judge(point: _Point, free: Array, last: _Verdict, tolerance: Array, digits: float) -> _Verdict:
    eps = jnp.finfo(point.x.dtype).eps
    root, condition = point.factor(free, jnp.zeros_like(point.x))
    whitened = product(root.T, jnp.where(free, point.local.gradient, 0))
    decrement = (whitened**2).sum()
    # Gauss-Newton steps converge linearly, which predicts the error after this last one.
    rate = jnp.minimum(jnp.sqrt(decrement / last.decrement), 0.99)
    error = decrement * jnp.maximum(rate / (1 - rate), 0.05) ** 2
    small = (error <= tolerance**2 * point.local.dispersion) | (decrement <= point.rounding()[1])

    now, before = jnp.diag(root), jnp.diag(last.root)
    steady = (jnp.abs(now - before) <= 0.05 * now).all() | ((now == 0) != (before == 0)).any()
    inflation = ((root**2).sum(axis=1) * point.diagonal).max()
    accurate = condition < eps**-0.45
    sound = accurate & steady & (inflation < eps**-digits)
    # A runaway must be caught before rounding shortens its steps, which would make it look steady.
    flat = small | (decrement <= 1e-8 * point.local.dispersion)
    drifts = jnp.where(flat & accurate & ~sound, last.drifts + 1 + small, 0)
    return _Verdict(root, -product(root, whitened), decrement, sound, small & sound, drifts)


class _State(NamedTuple):
    point: _Point
    verdict: _Verdict
    trial: Array
    basis: Array | None  # for the trial
    predicted: Array  # its drop in value
    scale: Array  # the largest diagonal of the curvature so far
    damping: Array
    growth: Array
    idle: Array  # steps without progress
    steps: Array
    history: Array | None


def _gain(old: _Point, new: _Point, predicted: Array) -> Array:
    """The actual drop in value over the predicted one; NaN if the new point is unusable."""
    noise, floor = old.rounding()
    drop = old.local.value - new.local.value
    # Values resolve only half the digits of a minimum, and slopes resolve them all.
    by_slopes = ((old.local.gradient + new.local.gradient) * (old.x - new.x)).sum() / 2
    blurred = (jnp.abs(predicted) <= 1e3 * noise) & (jnp.abs(drop) <= 1e4 * noise)
    gain = jnp.where(predicted > 0, jnp.where(blurred, by_slopes, drop) / predicted, 0)
    gain = jnp.where((blurred & (jnp.abs(predicted) <= floor)) | (drop == jnp.inf), 1, gain)
    finite = jnp.isfinite(new.local.value + new.local.gradient.sum() + new.local.curvature.sum())
    return jnp.where(finite, gain, jnp.nan)


def _propose(
    objective: Objective, box: Box | None, point: _Point, root: Array, scale: Array, first: Array
) -> tuple[Array, Array]:
    """The next trial and its predicted drop, which is NaN for a trial not worth taking."""
    x, gradient = point.x, point.local.gradient
    whitened = product(root.T, gradient)
    # An exactly symmetric start would otherwise be carried to a saddle.
    skew = 1e-3 * np.cos(np.arange(len(x))).astype(x.dtype) * jnp.abs(whitened).max()
    trial = _land(box, x - product(root, whitened + jnp.where(first, skew, 0)), root)
    velocity = trial - x
    predicted = -(gradient * velocity).sum() - point.curvature(velocity) / 2
    if point.basis is not None:
        bend = objective.bend(x, jnp.nan_to_num(velocity))
        if bend is not None:
            acceleration = jnp.nan_to_num(-root @ (root.T @ bend), posinf=0, neginf=0)
            gentle = scale @ acceleration**2 <= 0.75**2 * (scale @ velocity**2)
            trial, predicted = (
                clip(box, trial + acceleration / 2),
                jnp.where(gentle, predicted, jnp.nan),
            )
    return jnp.where(jnp.isfinite(predicted), trial, x), predicted


def minimise(
    objective: Objective,
    start: Array,
    box: Box | None,
    limits: Limits,
    *,
    careful: bool,
    record: int = 0,
) -> Minimum:
    """Minimise from `start`, keeping the first `record` steps. Nothing here is differentiable."""
    start = clip(box, start)
    eye, info = jnp.eye(len(start), dtype=start.dtype), jnp.finfo(start.dtype)
    eps, tiny = info.eps, info.tiny
    shrink, patience = (1 / 3, 60) if careful else (1 / 30, 12)
    most = limits.steps if careful else jnp.minimum(limits.steps, QUICK_STEPS)

    def visit(x: Array, basis: Array | None, scale: Array) -> _Point:
        if basis is None:
            return _Point(x, objective.expand(x, None), None)

        def basis_for(gradient: Array) -> Array:
            kept = _free(box, x, gradient) & (jnp.diag(basis) > 0)
            return jnp.where(kept[:, None] & kept, basis, eye * lax.rsqrt(scale + (scale == 0)))

        local = objective.expand(x, basis_for)
        return _Point(x, local, basis_for(local.gradient))

    def step(state: _State) -> _State:
        old, new = state.point, visit(state.trial, state.basis, state.scale)
        gain = _gain(old, new, state.predicted)
        accept = gain > 1e-4
        point = choose(accept, new, old)
        eased = jnp.maximum(state.damping * jnp.maximum(shrink, 1 - (2 * gain - 1) ** 3), tiny)
        damping = jnp.where(accept, eased, state.damping * state.growth)
        growth = jnp.where(accept, 2, 2 * state.growth)

        free, scale = (
            _free(box, point.x, point.local.gradient),
            jnp.fmax(state.scale, point.diagonal),
        )
        verdict = _judge(point, free, state.verdict, limits.tolerance, objective.digits)
        verdict = choose(accept, verdict, state.verdict)
        root = point.factor(free, damping * (scale + (scale == 0)))[0]
        trial, predicted = _propose(objective, box, point, root, scale, state.steps == 0)
        basis = None if state.basis is None else choose(jnp.isfinite(root).all(), root, state.basis)

        fell = (
            old.local.value - point.local.value > 1e-6 * point.local.dispersion + old.rounding()[0]
        )
        closer = verdict.sound & (verdict.decrement < 0.95 * state.verdict.decrement)
        idle = jnp.where(fell | closer, 0, state.idle + 1)
        history = state.history
        if history is not None:
            row = jnp.concatenate([jnp.stack([point.local.value, damping]), point.x])
            history = history.at[state.steps].set(row, mode="drop")
        rest = scale, damping, growth, idle, state.steps + 1, history
        return _State(point, verdict, trial, basis, predicted, *rest)

    def unfinished(state: _State) -> Array:
        started = (state.steps == 0) | jnp.isfinite(state.point.local.value)
        alive = (state.idle < patience) & (state.verdict.drifts < 6) & (state.damping < eps**-2)
        return started & alive & ~state.verdict.converged & (state.steps < most)

    first = _begin(start, careful, 1e-3 / shrink, record)
    return _conclude(lax.while_loop(unfinished, step, first), box, most)


def _begin(start: Array, careful: bool, damping: float, record: int) -> _State:
    """A state whose first trial is the start, which any finite value improves."""
    eye, one = jnp.eye(len(start), dtype=start.dtype), jnp.ones((), start.dtype)
    zero, no, count = jnp.zeros_like(start), jnp.array(False), jnp.array(0)
    basis = eye if careful else None
    return _State(
        point=_Point(start, Expansion(jnp.inf * one, zero, 0 * eye, one, one, one), basis),
        verdict=_Verdict(jnp.nan * eye, zero, jnp.inf * one, no, no, count),
        trial=start,
        basis=basis,
        predicted=one,
        scale=zero,
        damping=damping * one,
        growth=2 * one,
        idle=count,
        steps=count,
        history=jnp.full((record, len(start) + 2), jnp.nan, start.dtype) if record else None,
    )


def _conclude(state: _State, box: Box | None, most: Array) -> Minimum:
    (x, local, _), verdict = state.point, state.verdict
    floor = state.point.rounding()[1]
    near = verdict.decrement <= STALL**2 * local.dispersion + 1e4 * floor
    status = first_failure(
        (jnp.isfinite(local.value), Status.BAD_START),
        (verdict.converged | (state.steps < most), Status.NOT_CONVERGED),
        (verdict.sound, Status.NOT_IDENTIFIED),
        (verdict.converged | near, Status.NOT_CONVERGED),
    )
    x = clip(box, jnp.where(verdict.converged, x + verdict.step, x))
    value = local.value - jnp.where(verdict.converged, verdict.decrement / 2, 0)
    return Minimum(x, value, verdict.root, state.steps, status, state.history)
