"""A forecast with pointwise bands."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from sokolstat.core.distributions import normal_cutoff
from sokolstat.core.linalg import root_of
from sokolstat.core.options import probability
from sokolstat.core.report import Report, Summary, Table, labels


class Forecast(Report):
    """The mean of each variable at each time, and a band that holds it with probability `level`."""

    times: Float[Array, " times"]
    mean: Float[Array, "times p"]
    lower: Float[Array, "times p"]
    upper: Float[Array, "times p"]
    level: Array
    names: tuple = eqx.field(static=True)
    fitted: bool = eqx.field(static=True)  # the bands allow for the error of the drift

    @classmethod
    def gaussian(
        cls, t: Any, mean: Array, cov: Array, level: Any, names: tuple, errors: Array | None = None
    ) -> Forecast:
        bands = _bands(mean, cov, errors, probability(level, mean.dtype))
        return cls(jnp.asarray(t), *bands, names=names, fitted=errors is not None)

    def __repr__(self) -> str:
        return f"Forecast(mean of shape {self.mean.shape})"

    def summary(self) -> Summary:
        if self.times.ndim != 1:
            raise ValueError("This needs one forecast, but the result is a batch.")
        table = Table(
            time=np.repeat(np.asarray(self.times), len(self.names)),
            variable=np.tile(labels(self.names), len(self.times)),
            **{key: np.ravel(np.asarray(getattr(self, key))) for key in ("mean", "lower", "upper")},
        )
        scope = "allow for the drift's error" if self.fitted else "take the parameters as known"
        note = f"Bands are pointwise at {100 * self.level:.4g}%, and {scope}."
        return Summary("Forecast", [], table, [note])


@jax.jit
def _bands(
    mean: Array, covariance: Array, errors: Array | None, level: Array
) -> tuple[Array, Array, Array, Array]:
    variance = jnp.diagonal(covariance, axis1=1, axis2=2) + (0 if errors is None else errors**2)
    half = normal_cutoff(level) * root_of(jnp.maximum(variance, 0))
    return mean, mean - half, mean + half, level
