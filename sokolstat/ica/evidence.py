"""What a sample says of estimated sources: how far from Gaussian they are, and how independent."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
lazy from scipy.special import gammaln, ndtri

from sokolstat.core.linalg import root_of
from sokolstat.core.loops import when
from sokolstat.ica.whitening import Blocks

# Of a standard normal s: E log cosh s, and the spread of the part h(s) that s^2 does not explain.
GAUSSIAN_CONTRAST, CONTRAST_SPREAD = 0.3745672, 0.0795479
ROUGHNESS = 4.3325  # E h'(s)^2 / E h(s)^2: how fast the contrast changes as a direction turns
FEW = 5  # outlying rows
LEAST_VARIANCE = 0.02  # a two-valued source has no nonlinear features, only leaks of the others


def log_cosh(s: Array) -> Array:
    return jnp.abs(s) - jnp.log(1 + jnp.abs(jnp.tanh(s)))


class Survey(NamedTuple):
    """Each source's moments. Its features, on a leading axis, are `g = tanh(s)` and `g^2`."""

    mean: Array
    linear: Array  # covariances with the source
    variance: Array  # less what the source explains
    slope: Array  # mean derivatives, less `linear`: zero for a Gaussian, by Stein's lemma
    fourth: Array
    log_cosh: Array

    @classmethod
    def of(cls, sources: Blocks) -> Survey:
        def sums(s: Array, _: Array) -> Array:
            g = jnp.tanh(s)
            terms = g, g**2, g**3, g**4, g * s, g**2 * s, s**4, log_cosh(s)
            return jnp.stack([term.sum(axis=1) for term in terms])

        found = sources.mean(sums)
        mean, linear = found[:2], found[4:6]
        variance = jnp.maximum(found[1:4:2] - mean**2 - linear**2, 0)
        slope = jnp.stack([1 - found[1], 2 * (found[0] - found[2])]) - linear
        return cls(mean, linear, variance, slope, *found[6:])

    def contrast(self, n: Array) -> Array:
        """A z statistic, negative for heavy tails."""
        return (self.log_cosh - GAUSSIAN_CONTRAST) * (n**0.5 / CONTRAST_SPREAD)

    def leak_se(self, n: Array) -> Array:
        """The standard errors of `unmixing @ true mixing`."""
        stability, noise = jnp.abs(self.slope[0]), self.variance[0]
        spread = root_of((noise[:, None] + noise + stability**2) / n)
        own = root_of(jnp.maximum(self.fourth - 1, 0) / (4 * n))
        return jnp.where(
            np.eye(len(own), dtype=bool), own, spread / (stability[:, None] + stability)
        )

    @property
    def scale(self) -> Array:
        return lax.rsqrt(jnp.maximum(self.variance, LEAST_VARIANCE))

    def features(self, s: Array) -> Array:
        """Standardised, and uncorrelated with the source, so that a small leak does not show."""
        g = jnp.tanh(s)
        left = jnp.stack([g, g * g]) - self.mean[..., None] - self.linear[..., None] * s
        return left * self.scale[..., None]


def without_outliers(sources: Blocks) -> Blocks:
    """Each source less the values that no Gaussian would give, if they are too few to trust."""
    n = sources.rows
    reach = jnp.sqrt(2 * jnp.log(n)) + 0.5

    def sums(s: Array, _: Array) -> Array:
        far = jnp.where(jnp.abs(s) > reach, s, 0)
        return jnp.stack(
            [(far != 0).sum(axis=1, dtype=s.dtype), far.sum(axis=1), (far**2).sum(axis=1)]
        )

    far = sources.mean(sums)[..., None]
    few = far[0] * n < FEW + 0.5
    share, total, squares = jnp.where(few, far, 0)
    centre = -total / (1 - share)
    scale = lax.rsqrt(jnp.maximum(1 - squares - (1 - share) * centre**2, 1e-6))
    kept = sources.real[:, None] & ~(few & (jnp.abs(sources.values) > reach))
    return sources._replace(values=jnp.where(kept, (sources.values - centre) * scale, 0))


def curvature(sources: Blocks, survey: Survey) -> Array:
    """For each pair, a z statistic for how fast the contrast falls as the two turn.

    With a shared volatility each looks non-Gaussian, and yet every direction is as good as another.
    """
    joint = sources.mean(lambda s, _: jnp.tanh(s) ** 2 @ (s * s).T) - survey.mean[1][:, None]
    own = jnp.abs(survey.slope[0])[:, None] - jnp.sign(survey.slope[0])[:, None] * joint
    variance = (survey.variance[1] + survey.linear[1] ** 2)[:, None] * (survey.fourth - 1) + 0.05
    return (own + own.T) * jnp.sqrt(sources.rows / (variance + variance.T))


def dependent(sources: Blocks, survey: Survey, level: float, *, linear: bool = False) -> Array:
    """The pairs of sources whose features covary. False alarms have about this `level` in all.

    With `linear`, each source counts as a feature of itself, which shows a wrong causal order.
    """
    k, kinds = len(survey.fourth), 2 + linear
    bound = critical(level, kinds**2 * k * (k - 1) // 2) ** 2 / sources.rows
    others = np.tile(~np.eye(k, dtype=bool), (kinds, kinds))
    # A fitted regression adds to the variance between a feature and another source.
    nonlinear = np.arange(kinds * k) < 2 * k
    added = (
        jnp.pad((survey.slope * survey.scale).ravel() ** 2, (0, linear * k))[:, None] * ~nonlinear
    )

    def products(power: int, s: Array, real: Array) -> Array:
        values = jnp.vstack([*survey.features(s), *[s] * linear]).astype(np.float32) ** power * real
        return values @ values.T

    covariances = sources.mean(lambda *block: products(1, *block))
    suspect = jnp.where(others, covariances**2 > bound * (1 + added + added.T), False)

    def confirm(values: Array) -> Array:
        # The sample's own variance keeps heavy tails from raising false alarms.
        variances = sources._replace(values=values).mean(lambda *block: products(2, *block))
        return suspect & (covariances**2 > bound * variances)

    found = when(suspect.any(), confirm, sources.values, suspect)
    return found.reshape(kinds, k, kinds, k).any(axis=(0, 2))


def critical(level: float, tests: int) -> float:
    """The z that any of so many exceeds in size with probability at most `level`."""
    return -float(ndtri(level / 2 / max(tests, 1)))


def non_gaussian(z: Array, n: Array, level: float) -> Array:
    """Which contrasts are beyond what a search through Gaussian data would find.

    The largest was sought among all directions, the next among those left, and so on. The bounds
    are from Kac and Rice's expected count of such peaks, to leading order. They are widened for
    few rows, whose contrasts have longer tails.
    """
    left, u = np.arange(len(z), 0, -1)[:, None], np.geomspace(1, 200, 2000)
    peaks = (left - 1) / 2 * np.log(ROUGHNESS) + (left / 2 - 1) * np.log(u**2 / 2) - u**2 / 2
    likely = (peaks - gammaln(left / 2) > np.log(level)) | (u**2 < left)
    bounds = np.where(likely, u, 0).max(axis=1).astype(z.dtype) * (
        1 + 2 * left[:, 0].astype(z.dtype) / n
    )
    order = jnp.argsort(-jnp.abs(z))
    return (jnp.cumsum(jnp.abs(z)[order] <= bounds) == 0)[jnp.argsort(order)]
