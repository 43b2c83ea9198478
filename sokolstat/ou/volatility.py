"""How much less the rows say about an edge than they would under noise of constant variance."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from sokolstat.core.linalg import inverse
from sokolstat.core.loops import total
from sokolstat.ou.loss import transition
from sokolstat.ou.problem import Problem
from sokolstat.ou.transitions import Transitions


class Spells(NamedTuple):
    """Sums over the steps."""

    noise: Array  # each variable's squared residuals
    signal: Array  # each regressor's squares
    joint: Array  # their products
    leverage: Array

    @classmethod
    def zero(cls, p: int, m: int, dtype: np.dtype) -> Spells:
        return cls._make(np.zeros(shape, dtype) for shape in (p, m, (p, m), ()))


@jax.jit
def spells(data: Transitions, problem: Problem, theta: Array) -> Spells:
    after, before = data.regression()
    items = data.nodes.steps, data.nodes.basis.T
    fitted = total(lambda item: item[1][:, None] * before @ transition(theta, item[0]).T, items)
    noise, signal = data.counted[:, None] * (after - fitted) ** 2, before**2

    # A fit bends towards an extreme row, as far as its entries let it, which hides the residual.
    moments = problem.nodes.zz.sum(axis=0)
    ridge = jnp.maximum(len(moments) / problem.rows, 1e-4)
    precision = inverse(moments + ridge * jnp.eye(len(moments), dtype=after.dtype))
    leverage = data.counted * (before @ precision * before).sum(axis=1) / problem.rows
    leverage *= (theta != 0).mean(dtype=leverage.dtype)
    joint = (noise / (1 - leverage[:, None]) ** 2).T @ signal
    return Spells(data.counted @ noise, data.counted @ signal, joint, leverage.sum())


@jax.jit
def discounted(problem: Problem, sums: Spells) -> Problem:
    """Divide each entry's share of the rows by White's ratio of true to nominal variance.

    The ratio is large where a source is extreme just when its target is noisy, as in a volatile
    spell or after a faulty row. It is ignored while chance would explain it.
    """
    expected = jnp.outer(sums.noise, sums.signal) / problem.rows
    joint = sums.joint * (1 - sums.leverage / problem.rows) ** 2
    excess = joint / jnp.where(expected > 0, expected, 1) - 1
    z = excess / (2 * lax.rsqrt(problem.rows))
    return problem._replace(available=problem.available / (1 + excess * jnp.clip(z - 2.5, 0, 1)))
