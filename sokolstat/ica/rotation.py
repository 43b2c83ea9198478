"""The rotation of white data that makes its rows independent.

It is a stationary point of `sum_i sign_i E log cosh s_i`, where each sign suits its source.
FastICA's fixed-point steps usually reach it. Where they cycle, as among sources that are nearly
Gaussian, L-BFGS finishes with the preconditioner of Picard-O.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
lazy import optax

from sokolstat.core.linalg import product
from sokolstat.core.loops import choose
from sokolstat.ica.whitening import Blocks
from sokolstat.solvers.implicit import shortcut, stationary

FIXED_POINT_STEPS = 40
DESCENT_STEPS = 400
SIGN_CHANGES = 100  # steps after which the signs stay, so that the descent cannot cycle
FLATTEST = 0.01  # curvature that the preconditioner assumes


class Point(NamedTuple):
    rotation: Array
    cross: Array  # E g(s_i) s_j - E g'(s_i) [i = j], for g = tanh

    @property
    def signs(self) -> Array:
        return jnp.where(jnp.diag(self.cross) > 0, -1, 1).astype(self.cross.dtype)

    @property
    def curvature(self) -> Array:
        """Along the turn of each pair, if the sources were independent."""
        stability = jnp.abs(jnp.diag(self.cross))
        return jnp.maximum(stability[:, None] + stability, FLATTEST)

    def gradient(self, signs: Array) -> Array:
        signed = signs[:, None] * self.cross
        return signed - signed.T

    @property
    def remaining(self) -> Array:
        """The angle by which Newton's method would still turn each pair."""
        return jnp.abs(self.gradient(self.signs)) / self.curvature


def _visit(white: Blocks, rotation: Array) -> Point:
    def sums(block: Array, _: Array) -> Array:
        g = jnp.tanh(rotation @ block)
        return g @ block.T @ rotation.T + jnp.diag((g * g).sum(axis=1))

    return Point(rotation, white.mean(sums) - jnp.eye(len(rotation), dtype=rotation.dtype))


def _orthogonal(matrix: Array) -> Array:
    """The nearest orthogonal matrix, by Newton and Schulz's iteration, which batches well."""
    eye, size = (
        jnp.eye(len(matrix), dtype=matrix.dtype),
        jnp.abs(matrix @ matrix.T).sum(axis=1).max(),
    )

    def step(state: tuple) -> tuple:
        excess = product(state[0], state[0].T) - eye
        return state[0] - product(excess, state[0]) / 2, jnp.abs(excess).max(), state[2] + 1

    start, goal = (
        (matrix * lax.rsqrt(size), jnp.ones_like(size), 0),
        jnp.finfo(eye.dtype).eps ** 0.5,
    )
    return lax.while_loop(lambda state: (state[1] > goal) & (state[2] < 100), step, start)[0]


def _turned(turn: Array, rotation: Array) -> Array:
    """Cayley's rotation by a skew matrix of angles."""
    eye = jnp.eye(len(turn), dtype=turn.dtype)
    return jnp.linalg.solve(eye - turn / 2, (eye + turn / 2) @ rotation)


def _fixed_point(white: Blocks, rotation: Array, tolerance: Any, steps: int) -> Point:
    def step(state: tuple[Point, Array]) -> tuple[Point, Array]:
        point, count = state
        turn = _orthogonal(-point.signs[:, None] * point.cross)
        return _visit(white, turn @ point.rotation), count + 1

    def unfinished(state: tuple[Point, Array]) -> Array:
        return (state[1] == 0) | ((state[0].remaining.max() > tolerance) & (state[1] < steps))

    start = Point(rotation, -jnp.eye(len(rotation), dtype=rotation.dtype))
    return lax.while_loop(unfinished, step, (start, jnp.array(0)))[0]


class _Descent(NamedTuple):
    point: Point
    signs: Array
    memory: Any
    travelled: Array  # the sum of the steps, in the preconditioner's units
    length: Array
    steps: Array


def _descend(white: Blocks, start: Point, tolerance: Array) -> Point:
    root = jnp.sqrt(start.curvature)
    inverse_hessian: Any = optax.scale_by_lbfgs(10, scale_init_precond=False)
    zero, one = jnp.zeros_like(root), jnp.ones((), root.dtype)
    fresh = inverse_hessian.init(zero)

    def step(state: _Descent) -> _Descent:
        gradient = state.point.gradient(state.signs) / root
        direction, memory = inverse_hessian.update(gradient, state.memory, state.travelled)
        downhill = (jnp.vdot(direction, gradient) > 0) & (memory.weights_memory >= 0).all()  # pyright: ignore
        direction, memory = choose(
            downhill, (direction, memory), inverse_hessian.update(gradient, fresh, state.travelled)
        )
        move = -direction * state.length / jnp.maximum(3 * jnp.abs(direction / root).max(), 1)
        trial = _visit(white, _turned(move / root, state.point.rotation))
        # The slopes at both ends tell a fall more finely than the values could.
        fell = jnp.vdot(1.2 * trial.gradient(state.signs) / root + gradient, move) < 0
        signs = jnp.where(state.steps < SIGN_CHANGES, trial.signs, state.signs)
        memory = choose((signs == state.signs).all(), memory, fresh)
        taken = _Descent(trial, signs, memory, state.travelled + move, one, state.steps + 1)
        return choose(fell, taken, state._replace(length=state.length / 3, steps=state.steps + 1))

    def unfinished(state: _Descent) -> Array:
        angle = jnp.abs(state.point.gradient(state.signs) / root**2).max()
        return (angle > tolerance) & (state.steps < DESCENT_STEPS) & (state.length > 1e-6)

    first = _Descent(start, start.signs, fresh, zero, one, jnp.array(0))
    return lax.while_loop(unfinished, step, first).point


def solve(white: Blocks, start: Array, tolerance: Array) -> Point:
    """From the rotation nearest `start`, until no pair would turn by more than `tolerance`."""
    rotation = _orthogonal(start)
    if few := len(white.values) // 6:  # these blocks find the way
        rotation = _fixed_point(Blocks(*(x[:few] for x in white)), rotation, 0.02, 20).rotation
    point = _fixed_point(white, rotation, tolerance, FIXED_POINT_STEPS)
    return _descend(white, point, tolerance)


def _gradient(turn: Array, args: tuple[Array, Array, Array]) -> Array:
    centred, unmixing, signs = args
    sources, pull = jax.vjp(lambda turn: _turned(turn - turn.T, unmixing) @ centred.T, turn)
    return pull(signs[:, None] * jnp.tanh(sources) / len(centred))[0]


def attach(centred: Array, whitener: Array, point: Point) -> Array:
    """The rotation in the precision of the data, with its derivatives in them."""
    point = Point(*(x.astype(centred.dtype) for x in point))
    rotation = point.rotation
    rotation = 1.5 * rotation - 0.5 * rotation @ rotation.T @ rotation  # orthogonal to all digits
    upper, args = (
        np.tri(len(rotation), k=-1, dtype=bool).T,
        (centred, rotation @ whitener, point.signs),
    )
    turn = stationary(_gradient, jnp.zeros_like(rotation), upper, point.curvature, args)  # pyright: ignore
    return shortcut(_turned, rotation, turn - turn.T, rotation)
