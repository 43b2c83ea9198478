"""How much less the rows say about an edge than they would under noise of constant variance."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from sokolstat.core.linalg import inverse
from sokolstat.core.loops import total
from sokolstat.ou.loss import transition
from sokolstat.ou.problem import Problem
from sokolstat.ou.transitions import Transitions


@jax.jit
def discounted(data: Transitions, problem: Problem, theta: Array) -> Problem:
    """Divide each entry's share of the rows by White's ratio of true to nominal variance.

    The ratio is large where a source is extreme just when its target is noisy, as in a volatile
    spell or after a faulty row. It is ignored while chance would explain it.
    """
    after, before = data.regression()
    items = data.nodes.steps, data.nodes.basis.T
    fitted = total(lambda item: item[1][:, None] * before @ transition(theta, item[0]).T, items)
    noise, signal = data.counted[:, None] * (after - fitted) ** 2, before**2
    expected = jnp.outer(noise.sum(axis=0), data.counted @ signal) / problem.rows
    # A fit bends towards an extreme row, as far as its entries let it, which hides the residual.
    moments = problem.nodes.zz.sum(axis=0)
    ridge = jnp.maximum(len(moments) / problem.rows, 1e-4) * jnp.eye(
        len(moments), dtype=after.dtype
    )
    leverage = (before @ inverse(moments + ridge) * before).sum(axis=1) / problem.rows
    leverage *= (theta != 0).mean(dtype=leverage.dtype)
    hidden = (1 - data.counted @ leverage / problem.rows) / (1 - data.counted * leverage)
    excess = (noise.T * hidden**2) @ signal / jnp.where(expected > 0, expected, 1) - 1
    z = excess / (2 * lax.rsqrt(problem.rows))
    return problem._replace(available=problem.available / (1 + excess * jnp.clip(z - 2.5, 0, 1)))
