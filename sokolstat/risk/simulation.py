"""Degrees of freedom at a known mean: the covariance that defines them, beside Stein's version."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from sokolstat.core.linalg import root_of
from sokolstat.core.options import require_key
from sokolstat.core.status import Status, first_failure
from sokolstat.risk.calling import read_noisy, run
from sokolstat.risk.estimator import Estimator, read_estimator
from sokolstat.risk.perturbation import averaged, pairs_in
from sokolstat.risk.probing import traces
from sokolstat.risk.results import Simulated
from sokolstat.risk.stein import Task

EXACT = 16  # entries up to which each draw's divergence is exact


def simulate_df(
    estimator: Any,
    mean: Any,
    sigma: Any = None,
    *,
    key: Any,
    draws: int = 2000,
    noise_cov: Any = None,
    throw: bool = True,
) -> Simulated:
    """Simulate `y = mean + noise` for the estimator's covariance df, mean divergence and risk.

    The two df agree if it is continuous. For a projection on a closed set that is not convex, the
    gap is at least zero (Theorem I of Hansen and Sokol, 2014). The arguments are those of `sure`.

    >>> import jax
    >>> axes = lambda y: ss.risk.project_sparse(y, 1)
    >>> found = ss.risk.simulate_df(axes, [0.0, 0.0], 1.0, key=jax.random.key(0), draws=400_000)
    >>> print(f"{found.divergence:.1f} {found.df:.1f}")
    1.0 1.6
    """
    require_key(key, "simulate_df")
    mean, noise = read_noisy(mean, "mean", sigma, noise_cov)
    task = Task(read_estimator(estimator, mean), mean.ravel(), noise, key)
    return run(_Plan(pairs_in(draws)), task, throw, "mean")


@dataclass(frozen=True)
class _Plan:
    pairs: int

    def __call__(self, task: tuple) -> Simulated:
        estimator, mean, noise, key = task
        drawing, probing = jax.random.split(key)
        probes = None if mean.size <= EXACT else 2

        def pair(estimator: Estimator, white: Array, turn: Array) -> Array:
            def one(estimator: Estimator, sign: Array) -> Array:
                y = mean + sign * noise.colour(white)
                error = estimator(y) - mean
                df = sign * noise.duals(white)[0] @ error
                if not estimator.differentiable:
                    return jnp.stack([df, error @ error])
                sums = traces(estimator, y, noise, probes, jax.random.fold_in(probing, turn))[0]
                return jnp.stack([df, error @ error, sums.value[0], df - sums.value[0]])

            return estimator.each(one, np.array([1, -1], mean.dtype)).mean(axis=0)

        values, variances = averaged(pair, estimator, mean, drawing, self.pairs)
        numbers: list = [x for row in zip(values, root_of(variances), strict=True) for x in row]
        status = first_failure(
            (noise.suits(mean), Status.BAD_INPUT), (jnp.isfinite(values), Status.NOT_FINITE)
        )
        fields: Any = *numbers, *[None] * (8 - len(numbers)), status
        return Simulated(*fields)
