"""Weights for several responses whose noise differs, as it does when their units do."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.special import gammaincc

from sokolstat.core.loops import gate
from sokolstat.estimation.least_squares import LeastSquares
from sokolstat.estimation.losses import median_scale

LEVEL = 1e-3  # of Bartlett's test
RATIO = 2.0  # of two variances, below which pooling them does little harm
MEDIAN_EFFICIENCY = 0.37


@jax.jit
def response_weights(problem: LeastSquares, theta: Array, ok: Array) -> Array:
    """Inverse variances with a geometric mean of one; or ones, unless they clearly differ."""
    problem, theta = jax.tree.map(partial(gate, ok), (problem, theta))
    y, residuals = (x.reshape(problem.rows, -1) for x in (problem.y, problem.residuals(theta)))
    count = y.shape[1]
    spare = max(problem.rows - len(theta) / count, 1)
    if problem.noise.loss == "squares":
        variances = (residuals**2).mean(axis=0)
    else:
        variances = jax.vmap(median_scale, 1)(residuals, jnp.ones_like(y)) ** 2
        spare *= MEDIAN_EFFICIENCY
    # A response that is fitted exactly must not get an infinite weight.
    rounding = jnp.finfo(y.dtype).eps * (y**2).mean(axis=0)
    logs = jnp.log(variances + jnp.where(rounding > 0, rounding, rounding.max()))
    logs -= logs.mean()
    statistic = count * spare * jnp.log(jnp.exp(logs).mean())
    statistic /= 1 + (count + 1) / (3 * count * spare)
    differ = (gammaincc((count - 1) / 2, statistic / 2) < LEVEL) & (jnp.ptp(logs) > jnp.log(RATIO))
    return jnp.exp(-jnp.where(ok & differ, logs, 0)).reshape(1, *problem.y.shape[1:])
