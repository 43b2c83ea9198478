"""Blocks of the transition loss's curvature, by Gauss-Legendre quadrature.

The derivative of `exp(A)` along V is the integral of `exp((1 - s) A) V exp(s A)` over s in
[0, 1]. A rule with a few points therefore makes each block a short sum of Kronecker products.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from sokolstat.core.expm import expm_frechet, spread
from sokolstat.core.loops import repeat, total
from sokolstat.ou.loss import Nodes, TransitionLoss, generator, transition
from sokolstat.risk.trace import Curvature

MAX_POINTS = 16
_ACCURACY = 1e-6


def _rules() -> tuple[np.ndarray, np.ndarray]:
    """Points and weights on [0, 1] for each count, and the spread of eigenvalues it can take."""
    rules, reach = np.zeros((MAX_POINTS + 1, 2, MAX_POINTS)), []
    for q in range(1, MAX_POINTS + 1):
        points, weights = np.polynomial.legendre.leggauss(q)
        rules[q, :, :q] = (points + 1) / 2, weights / 2
        error = math.factorial(q) ** 4 / ((2 * q + 1) * math.factorial(2 * q) ** 3)
        reach.append((_ACCURACY / error) ** (1 / (2 * q)) / 2)
    return rules, np.array(reach)


_RULES, _REACH = _rules()
_PAIRS = np.array(np.tril_indices(MAX_POINTS), np.int32).T


class _Rule(NamedTuple):
    points: Array
    weights: Array
    late: Array  # exp((1 - s) A) at each point s
    integrals: Array  # of exp(u A)' slope exp((1 - s - u) A)' over u in [0, 1 - s]

    def early(self, point: Array) -> Array:
        """exp(s A); the points are symmetric about one half."""
        return self.late[self.points - 1 - point]


def _fill(point: Array, buffers: tuple, a: Array, slope: Array, rest: Array) -> tuple:
    exponential, derivative = expm_frechet(rest[point] * a)
    integral = rest[point] * derivative(slope.T).T
    return buffers[0].at[point].set(exponential), buffers[1].at[point].set(integral)


def _rule(theta: Array, step: Array, slope: Array) -> _Rule:
    a = step * generator(theta)
    count = jnp.clip(1 + (spread(a) > _REACH.astype(a.dtype)).sum(), 3, MAX_POINTS)
    points, weights = jnp.asarray(_RULES.astype(a.dtype))[count]
    empty = jnp.zeros((MAX_POINTS, *a.shape), a.dtype)
    buffers = repeat(_fill, MAX_POINTS, count, (empty, empty), a, generator(slope), 1 - points)
    return _Rule(count, step * weights, *buffers)


def _pick(matrix: Array, rows: Array, columns: Array) -> Array:
    # Two steps make the large gather one of whole rows, which is several times faster.
    return (
        matrix.at[:, columns].get(mode="promise_in_bounds").at[rows].get(mode="promise_in_bounds")
    )


def _add_pair(
    pair: Array, halves: tuple, rule: _Rule, middles: tuple, zz: Array, i: Array, j: Array
) -> tuple:
    a, b = jnp.asarray(_PAIRS)[pair]
    p = len(middles[0])
    weight = rule.weights[a] * rule.weights[b] / jnp.where(a == b, 2, 1)
    right = _pick(weight * rule.early(a) @ zz @ rule.early(b).T, j, j)
    return tuple(
        half + right * _pick(rule.late[a, :p, :p].T @ middle @ rule.late[b, :p, :p], i, i)
        for half, middle in zip(halves, middles, strict=True)
    )


def _add_bend(point: Array, half: Array, rule: _Rule, step: Array, i: Array, j: Array) -> Array:
    early = step * rule.weights[point] * rule.early(point)
    return half + _pick(early, j, i) * _pick(rule.integrals[point], i, j)


def _blocks(loss: TransitionLoss, theta: Array, index: Array, middles: tuple, bend: bool) -> tuple:
    """The Gram matrix for each middle factor, then the rest of the Hessian if `bend` is set."""
    i, j = jnp.divmod(index, theta.shape[1])
    zero = jnp.zeros((len(index), len(index)), theta.dtype)

    def term(item: tuple[Nodes, Array, tuple]) -> tuple:
        node, weight, middles = item
        slope = weight @ (transition(theta, node.step) @ node.zz - node.yz)
        rule = _rule(theta, node.step, slope if bend else jnp.zeros_like(theta))
        pairs, start = rule.points * (rule.points + 1) // 2, (zero,) * len(middles)
        halves = repeat(_add_pair, len(_PAIRS), pairs, start, rule, middles, node.zz, i, j)
        if bend:
            halves += (repeat(_add_bend, MAX_POINTS, rule.points, zero, rule, node.step, i, j),)
        return halves

    return tuple(half + half.T for half in total(term, (loss.nodes, loss.weight, middles)))


def grams(loss: TransitionLoss, theta: Array, index: Array, *middles: Array) -> tuple[Array, ...]:
    """The Gauss-Newton matrix on the flat positions `index`, with each of `middles` as weight."""
    return _blocks(loss, theta, index, middles, bend=False)


def score_middle(loss: TransitionLoss, noise: Array) -> Array:
    """The covariance of a weighted residual at each node."""
    return loss.weight @ noise @ loss.weight


@dataclass(frozen=True)
class TransitionCurvature(Curvature):
    """The general curvature, with faster products and blocks."""

    source: TransitionLoss
    middle: Array

    def hessian(self, direction: Array) -> Array:
        return jax.jvp(self.source.value_and_grad, (self.x,), (direction,))[1][1]

    def blocks(self, index: Array) -> tuple[Array, Array, Array]:
        middles = self.source.weight, self.middle
        gram, noise, bend = _blocks(self.source, self.x, index, middles, bend=True)
        return gram + bend, gram, noise


def curvature(loss: TransitionLoss, theta: Array, noise: Array) -> TransitionCurvature:
    """The curvature at `theta`, for residuals with the covariance `noise` at each node."""
    nodes, middle = loss.nodes, score_middle(loss, noise)
    return TransitionCurvature(
        fitted=lambda theta: jax.lax.map(lambda step: transition(theta, step), nodes.step),
        loss=lambda mean: jnp.vdot(mean, loss.weight @ (mean @ nodes.zz / 2 - nodes.yz)),
        noise=lambda change: middle @ change @ nodes.zz,
        x=theta,
        diagonal=loss.metric(theta).diagonal,
        source=loss,
        middle=middle,
    )
