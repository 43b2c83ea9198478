"""The best subset of columns, found by trying them all."""

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from sokolstat.core.loops import compiled_method
from sokolstat.core.status import first_failure
from sokolstat.sparse.design import Design
from sokolstat.sparse.method import Method, Points

MOST_COLUMNS = 20
TEMPERATURE = 0.1  # in units of the noise variance


class _Problem(NamedTuple):
    gram: Array  # at unit length
    target: Array  # scaled so that explained sums of squares are those of the data
    design: Design


def _explained(gram: Array, target: Array) -> tuple[Array, tuple[Array, Array]]:
    """Every subset's explained sum of squares, its size, and whether its columns are independent.

    Each column in turn doubles the subsets, and is swept out of the rest in the half that take it.
    """
    floor = float(jnp.finfo(gram.dtype).eps) ** 0.7
    grams, pulls = gram[..., None], target[:, None]
    sums, sizes, sound = jnp.zeros(1, gram.dtype), jnp.zeros(1, gram.dtype), jnp.ones(1, bool)
    for _ in range(len(gram)):
        new = grams[0, 0] > floor
        pivot = jnp.where(new, grams[0, 0], 1)
        slopes, rest = new * grams[0, 1:] / pivot, grams[1:, 1:]
        sums = jnp.append(sums, sums + new * pulls[0] ** 2 / pivot)
        sizes, sound = jnp.append(sizes, sizes + 1), jnp.append(sound, sound & new)
        pulls = jnp.concatenate([pulls[1:], pulls[1:] - slopes * pulls[0]], axis=-1)
        grams = jnp.concatenate([rest, rest - slopes[:, None] * grams[0, 1:]], axis=-1)
    return sums, (sizes, sound)


@dataclass(frozen=True)
class BestSubset(Method):
    """Boundaries between subsets of one size are missed by any path, so df averages over subsets.

    Each is weighted by `exp(-criterion / (2 T))`, and df is the divergence of that smooth average.
    """

    by_size: bool

    @property
    def title(self) -> str:
        return "Best subset"

    @property
    def axis(self) -> str:  # pyright: ignore[reportIncompatibleVariableOverride]
        return "size" if self.by_size else "penalty"

    @compiled_method
    def prepare(self, design: Design, settings: None, tall: bool) -> _Problem:
        target = design.loss.target * design.units * jnp.sqrt(design.size)
        return _Problem(design.gram(), target, design)

    def grid(self, problem: _Problem, sigma: Array | None) -> Array:
        return jnp.asarray(np.arange(problem.design.loss.most + 1, dtype=problem.gram.dtype))

    @compiled_method
    def points(self, problem: _Problem, levels: Array, sigma: Array | None) -> Points:
        gram, target, design = problem
        sums, pull, (sizes, sound) = jax.vjp(partial(_explained, gram), target, has_aux=True)

        @jax.checkpoint
        def point(level: Array) -> tuple:
            allowed, scores = sound, sums
            if self.by_size:
                allowed &= sizes == jnp.minimum(level, (sizes * sound).max())
            else:
                scores -= 2 * design.size * level * sizes
            best = jnp.argmax(jnp.where(allowed, scores, -jnp.inf))
            # The gradient of a subset's explained sum of squares is twice its coefficients.
            coefs = pull(jax.nn.one_hot(best, len(sums), dtype=sums.dtype))[0] / 2
            if sigma is None:
                return coefs, None, None
            heat = TEMPERATURE * jnp.where(sigma > 0, sigma, 1) ** 2
            shares = jax.nn.softmax((scores - scores[best]) / (2 * heat), where=allowed)
            mean = pull(shares)[0] / 2
            scatter = shares @ (sums - sums[best]) - (mean - coefs) @ gram @ (mean + coefs)
            return coefs, sizes[best], (shares @ sizes + scatter / heat - sizes[best]) * (sigma > 0)

        coefs, size, boundary = lax.map(point, levels)
        return Points(
            coefs * design.units * lax.rsqrt(design.size), first_failure(), size, boundary
        )
