"""Degrees of freedom from refits on perturbed data, and the part of them that autodiff misses.

For white z, `z' (m(y + h z) - m(y - h z)) / (2 h)` is unbiased for df at noise variance 1 + h^2.
Twice that, less the same at `h sqrt(2)`, extrapolates to no added noise. Subtracting the integral
of autodiff's slope along the same line leaves only the jumps that the line crosses.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from sokolstat.core.draws import normal
from sokolstat.core.options import count
from sokolstat.risk.estimator import Estimator
from sokolstat.risk.noise import Noise
from sokolstat.risk.probing import Sums

ROOT_2 = 2**0.5
NODES = np.array([1, -1, ROOT_2, -ROOT_2])
GOLDEN = (5**0.5 - 1) / 2


def step_for(y: Array) -> float:
    """h, which falls with the size of y: its bias adds up, while the noise averages out."""
    return (0.05 * min(1, 100 / y.size) ** 0.2) ** 0.5


def pairs_in(draws: int) -> int:
    return -(-count(draws, "draws", 4) // 2)


def pairs_for(size: int, most: int, numbers: int) -> int:
    """Directions to draw: fewer for a large y, whose entries do the averaging."""
    return int(np.clip(numbers // size, 2, most))


def finite_step(estimator: Estimator, y: Array, noise: Noise, white: Array) -> Array:
    """The whole of df and the covariance along one direction, without derivatives."""
    move = step_for(y) * noise.colour(white)
    fits = estimator.each(lambda estimator, t: estimator(y + t * move), NODES.astype(y.dtype))
    return _difference(fits) @ noise.duals(white).T / step_for(y)


def _difference(fits: Array) -> Array:
    return (fits[0] - fits[1]) - (fits[2] - fits[3]) / (2 * ROOT_2)


def jumps(estimator: Estimator, y: Array, noise: Noise, white: Array, turn: Array) -> Array:
    """What `finite_step` sees and autodiff does not: on average zero, unless the fit jumps.

    The slope is integrated by a rule that is exact to degree six. One more node, spread evenly
    over the turns, removes the bias that a kink would leave.
    """
    extra = ROOT_2 * ((turn + 0.5) * GOLDEN % 1).astype(y.dtype)
    nodes = jnp.hstack([NODES.astype(y.dtype), extra, -extra, 0])
    direction, duals = noise.colour(white), noise.duals(white)

    def look(estimator: Estimator, t: Array) -> tuple[Array, Array]:
        return estimator.slopes(y + step_for(y) * t * direction, duals, direction)

    fits, slopes = estimator.each(look, nodes)
    centre, (inner, outer, between) = slopes[6], (slopes[0:6:2] + slopes[1:6:2]) / 2
    u = extra**2
    expected = centre + u * (inner - centre) + u * (u - 1) / 2 * (outer - 2 * inner + centre)
    weight = jnp.where(extra < 1, 2 * ROOT_2 - 1, -1).astype(y.dtype)
    integral = 0.8 * centre + 0.4 * inner - 0.2 * outer + weight * (between - expected)
    return _difference(fits) @ duals.T / step_for(y) - integral


# A function of the estimator, a direction and its turn.
type Along = Callable[[Estimator, Array, Array], Array]


def averaged(along: Along, estimator: Estimator, y: Array, key: Array, pairs: int) -> Sums:
    """The mean of `along` over Gaussian directions."""

    def draw(estimator: Estimator, turn: Array) -> Array:
        white = normal(jax.random.fold_in(key, turn), y.shape, y.dtype).astype(y.dtype)
        return along(estimator, white, turn)

    values = estimator.each(draw, np.arange(pairs), cost=7)
    return Sums(values.mean(axis=0), values.var(axis=0, ddof=min(pairs - 1, 1)) / pairs)


def perturbed(estimator: Estimator, y: Array, noise: Noise, key: Array, pairs: int) -> Sums:
    return averaged(lambda e, white, _: finite_step(e, y, noise, white), estimator, y, key, pairs)


def criterion(estimator: Estimator, y: Array, noise: Noise, key: Array, pairs: int) -> Array:
    """The risk by perturbation alone, whose gradient sees df change."""
    covariance = perturbed(estimator, y, noise, key, pairs).value[1]
    return jnp.sum((y - estimator(y)) ** 2) - noise.total(y.size) + 2 * covariance


def missed(estimator: Estimator, y: Array, noise: Noise, key: Array | None, pairs: int) -> Sums:
    """The mean of `jumps`. Without a key, their sum over the axes, which takes no draws."""
    if key is not None:
        return averaged(lambda e, *draw: jumps(e, y, noise, *draw), estimator, y, key, pairs)

    def axis(estimator: Estimator, k: Array) -> Array:
        # A step of sqrt(3) h along one axis smooths as much as Gaussian noise of scale h.
        return jumps(estimator, y, noise, 3**0.5 * jax.nn.one_hot(k, y.size, dtype=y.dtype), k) / 3

    values = estimator.each(axis, np.arange(y.size), cost=7).sum(axis=0)
    return Sums(values, jnp.zeros_like(values))
