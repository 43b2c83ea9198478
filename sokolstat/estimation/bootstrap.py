"""Refits on resampled rows, clusters or blocks, as the fit's covariance assumes."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.tree_util import Partial

from sokolstat.core.batching import run_keyed
from sokolstat.core.resampling import block_counts, unit_counts
from sokolstat.estimation.covariance import Recipe
from sokolstat.estimation.fitting import solve
from sokolstat.estimation.questions import Fitted


def _counts(key: Array, observed: Array, rows: Array, recipe: Recipe) -> Array:
    if recipe.lag is not None:
        return block_counts(key, len(observed), rows, recipe.lag + 1)
    counts = jnp.ones(len(observed), int)
    # Two ways are resampled independently, which is Owen's pigeonhole bootstrap.
    for codes in recipe.clusters[:2] or (jnp.arange(len(observed)),):
        key, drawn = jax.random.split(key)
        present = jax.ops.segment_sum(observed.astype(int), codes, len(codes)) > 0
        counts *= unit_counts(drawn, present)[codes]
    return counts


def _refit(fitted: Fitted, rows: Array, key: Array) -> Array:
    task, outcome, recipe = lax.stop_gradient(fitted)
    counts = _counts(key, task.problem.observed() > 0, rows, recipe)
    problem = task.problem.repeated(counts.astype(task.start.dtype))
    found = solve(problem, outcome.theta, task.box, task.limits)
    return jnp.where(found.status == 0, found.x, jnp.nan)


def draws(fitted: Fitted, key: Array, replicates: int) -> Array:
    """The estimates on each resample; NaN where the refit failed. They are not differentiable."""
    refit = Partial(_refit, fitted.padded(), np.int32(fitted.task.problem.rows))
    return jax.device_put(run_keyed(refit, key, replicates, label="bootstrap"))
