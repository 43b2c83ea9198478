"""Refits on resampled rows, clusters or blocks, as the fit's covariance assumes."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from sokolstat.core.loops import CHUNK, scan
from sokolstat.core.resampling import block_counts, unit_counts
from sokolstat.estimation.covariance import Recipe
from sokolstat.estimation.fitting import Task, solve


def _counts(key: Array, observed: Array, recipe: Recipe) -> Array:
    if recipe.lag is not None:
        return block_counts(key, len(observed), recipe.lag + 1)
    counts = jnp.ones(len(observed), int)
    # Two ways are resampled independently, which is Owen's pigeonhole bootstrap.
    for codes in recipe.clusters[:2] or (jnp.arange(len(observed)),):
        key, drawn = jax.random.split(key)
        present = jax.ops.segment_sum(observed.astype(int), codes, len(codes)) > 0
        counts *= unit_counts(drawn, present)[codes]
    return counts


@jax.jit
def _refit(args: tuple[Task, Recipe, Array], _: None, indices: Array) -> tuple[None, Array]:
    task, recipe, key = args

    def one(index: Array) -> Array:
        counts = _counts(jax.random.fold_in(key, index), task.problem.observed() > 0, recipe)
        problem = task.problem.repeated(counts.astype(task.start.dtype))
        found = solve(problem, task.start, task.box, task.limits)
        return jnp.where(found.status == 0, found.x, jnp.nan)

    return None, jax.vmap(one)(indices)


def draws(task: Task, theta: Array, recipe: Recipe, key: Array, replicates: int) -> Array:
    """The estimates on each resample; NaN where the refit failed. They are not differentiable."""
    size = min(max(CHUNK // (task.problem.rows * len(theta)), 1), 16)
    indices = np.arange(-(-replicates // size) * size).reshape(-1, size)
    args = lax.stop_gradient(task._replace(start=theta, starters=())), recipe, key
    return scan(_refit, args, None, indices, label="bootstrap").reshape(-1, len(theta))[:replicates]
