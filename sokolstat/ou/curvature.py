"""Blocks of the transition loss's curvature, by Gauss-Legendre quadrature.

The derivative of `exp(A)` along V is the integral of `exp((1 - s) A) V exp(s A)` over s in
[0, 1]. A rule with a few points therefore makes each block a short sum of Kronecker products.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from sokolstat.core.expm import expm_frechet, spread
from sokolstat.core.loops import repeat, total
from sokolstat.ou.loss import Nodes, TransitionLoss, generator, transition

MOST_POINTS = 16
_ACCURACY = 1e-6


def _rules() -> tuple[np.ndarray, np.ndarray]:
    """Points and weights on [0, 1] for each count, and the spread of eigenvalues it can take."""
    rules, reach = np.zeros((MOST_POINTS + 1, 2, MOST_POINTS)), []
    for q in range(1, MOST_POINTS + 1):
        points, weights = np.polynomial.legendre.leggauss(q)
        rules[q, :, :q] = (points + 1) / 2, weights / 2
        error = math.factorial(q) ** 4 / ((2 * q + 1) * math.factorial(2 * q) ** 3)
        reach.append((_ACCURACY / error) ** (1 / (2 * q)) / 2)
    return rules, np.array(reach)


_RULES, _REACH = _rules()
# The pairs of points, five at a time: one pass over a large block then adds five products.
_PAIRS = np.pad(np.tril_indices(MOST_POINTS), ((0, 0), (0, 4)), constant_values=MOST_POINTS)
_PAIRS = _PAIRS.reshape(2, -1, 5).swapaxes(0, 1).astype(np.int32)


class _Rule(NamedTuple):
    """The quadrature at one node, with A = step * generator."""

    points: Array
    weights: Array  # times the step
    late: Array  # exp((1 - s) A) at each point s
    bends: Array  # the step times the integral of exp(u A)' slope exp((1 - s - u) A)' up to 1 - s

    def early(self, point: Array) -> Array:
        """exp(s A); the points are symmetric about one half."""
        return self.late[self.points - 1 - point]

    def integrate(self, term: Callable, zero: Any, *args: Any) -> Any:
        return repeat(term, MOST_POINTS, self.points, zero, self, *args)


def _fill(point: Array, buffers: tuple, a: Array, slope: Array, rest: Array) -> tuple:
    exponential, derivative = expm_frechet(rest[point] * a)
    bend = rest[point] * derivative(generator(slope).T).T[: len(slope)]
    return buffers[0].at[point].set(exponential), buffers[1].at[point].set(bend)


def _rule(theta: Array, step: Array, slope: Array) -> _Rule:
    a = step * generator(theta)
    count = jnp.clip(1 + (spread(a) > _REACH.astype(a.dtype)).sum(), 3, MOST_POINTS)
    points, weights = jnp.asarray(_RULES.astype(a.dtype))[count]
    empty = tuple(jnp.zeros((MOST_POINTS, *x.shape), a.dtype) for x in (a, slope))
    buffers = repeat(_fill, MOST_POINTS, count, empty, a, step * slope, 1 - points)
    return _Rule(count, step * weights, *buffers)


def _pick(matrix: Array, rows: Array, columns: Array) -> Array:
    # Two steps make the large gather one of whole rows, which is several times faster.
    narrow = matrix.at[:, columns].get(mode="promise_in_bounds")
    return narrow.at[rows].get(mode="promise_in_bounds")


def _add_pairs(
    chunk: Array, halves: tuple, rule: _Rule, middles: tuple, zz: Array, i: Array, j: Array
) -> tuple:
    a, b = jnp.asarray(_PAIRS)[chunk]
    p = len(middles[0])
    weights = jnp.where(a < rule.points, rule.weights[a] * rule.weights[b] / (1 + (a == b)), 0)
    rights = weights[:, None, None] * rule.early(a) @ zz @ rule.early(b).mT

    def add(half: Array, middle: Array) -> Array:
        lefts = rule.late[a, :p, :p].mT @ middle @ rule.late[b, :p, :p]
        return sum(
            (_pick(x, i, i) * _pick(y, j, j) for x, y in zip(lefts, rights, strict=True)), half
        )

    return tuple(map(add, halves, middles, strict=True))


def _half_grams(rule: _Rule, middles: tuple, zz: Array, i: Array, j: Array) -> tuple:
    chunks = (rule.points * (rule.points + 1) // 2 + 4) // 5
    zeros = (jnp.zeros((len(i), len(i)), zz.dtype),) * len(middles)
    return repeat(_add_pairs, len(_PAIRS), chunks, zeros, rule, middles, zz, i, j)


def grams(loss: TransitionLoss, theta: Array, index: Array, *middles: Array) -> tuple[Array, ...]:
    """The Gauss-Newton matrix on the flat positions `index`, with each of `middles` as weight."""

    def term(item: tuple[Nodes, tuple]) -> tuple:
        node, middles = item
        rule = _rule(theta, node.step, jnp.zeros_like(theta))
        return _half_grams(rule, middles, node.zz, *jnp.divmod(index, theta.shape[1]))

    return tuple(half + half.T for half in total(term, (loss.nodes, middles)))


def score_middle(loss: TransitionLoss, noise: Array) -> Array:
    """The covariance of a weighted residual at each node."""
    return loss.weight @ noise @ loss.weight


def _add_bend(point: Array, half: Array, rule: _Rule, i: Array, j: Array) -> Array:
    early = rule.weights[point] * rule.early(point)
    return half + _pick(early, j, i) * _pick(rule.bends[point], i, j)


def _add_push(point: Array, change: Array, rule: _Rule, direction: Array) -> Array:
    p = len(direction)
    return change + rule.weights[point] * rule.late[point, :p, :p] @ direction @ rule.early(point)


def _add_pull(point: Array, image: Array, rule: _Rule, direction: Array, force: Array) -> Array:
    p, early, bend = len(direction), rule.early(point), rule.bends[point]
    left = (rule.late[point, :p, :p].T @ force).at[:, :p].add(bend @ direction.T)
    return image + rule.weights[point] * (left @ early.T + (direction @ early[:, :p]).T @ bend)


class TransitionCurvature(NamedTuple):
    """`risk.trace.Curvature` for the transition loss, without autodiff."""

    loss: TransitionLoss
    middle: Array
    rules: _Rule
    diagonal: Array

    def push(self, direction: Array) -> Array:
        zero = jnp.zeros_like(direction)
        return lax.map(lambda rule: rule.integrate(_add_push, zero, direction), self.rules)

    def weigh(self, change: Array) -> Array:
        return jnp.stack([self.loss.weight, self.middle]) @ (change @ self.loss.nodes.zz)

    def hessian(self, direction: Array) -> Array:
        forces = self.loss.weight @ self.push(direction) @ self.loss.nodes.zz
        zero = jnp.zeros_like(direction)
        return total(
            lambda x: x[0].integrate(_add_pull, zero, direction, x[1]), (self.rules, forces)
        )

    def blocks(self, index: Array) -> tuple[Array, Array, Array]:
        i, j = jnp.divmod(index, self.diagonal.shape[1])

        def term(item: tuple[_Rule, tuple, Array]) -> tuple:
            gram, noise = _half_grams(*item, i, j)
            return item[0].integrate(_add_bend, gram, i, j), gram, noise

        items = self.rules, (self.loss.weight, self.middle), self.loss.nodes.zz
        hessian, gram, noise = (half + half.T for half in total(term, items))
        return hessian, gram, noise


def curvature(loss: TransitionLoss, theta: Array, noise: Array) -> TransitionCurvature:
    """The curvature at `theta`, for residuals with the covariance `noise` at each node."""

    def rule(item: tuple[Nodes, Array]) -> _Rule:
        node, weight = item
        return _rule(theta, node.step, weight @ (transition(theta, node.step) @ node.zz - node.yz))

    rules = lax.map(rule, (loss.nodes, loss.weight))
    return TransitionCurvature(loss, score_middle(loss, noise), rules, loss.metric(theta).diagonal)
