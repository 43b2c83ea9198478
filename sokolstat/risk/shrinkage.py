"""James and Stein's shrinkage, with its unbiased risk."""

from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from jax.typing import DTypeLike

from sokolstat.core.options import require_choice
from sokolstat.core.precision import working_dtype
from sokolstat.core.status import Status, first_failure
from sokolstat.risk.calling import read_signal, run
from sokolstat.risk.noise import Noise, one_scale
from sokolstat.risk.results import Risk
from sokolstat.risk.stein import error_bar


def james_stein(
    y: Any,
    sigma: Any,
    *,
    towards: str = "zero",
    positive: bool = True,
    dtype: DTypeLike | None = None,
    throw: bool = True,
) -> Risk:
    """Multiply the deviations d from "zero" or from the "mean" by `1 - (k - 2) sigma^2 / |d|^2`.

    k is the number of entries, less one for the mean. With `positive`, the factor stops at zero,
    which only lowers the risk.

    >>> fit = ss.risk.james_stein([2.0, 0.0, 0.0, 2.0], 1.0)
    >>> print(fit.fitted, fit.risk)
    [1.5 0.  0.  1.5] 3.5
    """
    require_choice(towards, "towards", ("zero", "mean"))
    y, centred = read_signal(y, "y", dtype := working_dtype(dtype)), towards == "mean"
    if y.size < 3 + centred:
        raise ValueError(f"towards={towards!r} needs {3 + centred} or more entries.")
    return run(_Plan(centred, bool(positive)), (None, y, one_scale(sigma, dtype)), throw)


@dataclass(frozen=True)
class _Plan:
    centred: bool
    positive: bool

    def __call__(self, task: tuple) -> Risk:
        _, y, sigma = task
        deviations, k = y - self.centred * y.mean(), y.size - self.centred
        spread = jnp.sum(deviations**2) / sigma**2
        stopped = self.positive & (spread <= k - 2)
        cut = (k - 2) / jnp.where(stopped, k - 2, spread)
        # The Jacobian's eigenvalues are 1 for the mean, `along` d, and 1 - cut across it.
        along = jnp.where(stopped, 0, 1 + cut)
        df, squares = (self.centred + along**j + (k - 1) * (1 - cut) ** j for j in (1, 2))
        rss, zero = cut**2 * spread * sigma**2, jnp.zeros_like(sigma)
        risk = rss + sigma**2 * (2 * df - y.size)
        error = error_bar((cut * deviations).ravel(), Noise(sigma), sigma**4 * squares)
        status = first_failure(
            (Noise(sigma).suits(y), Status.BAD_INPUT), (jnp.isfinite(risk), Status.NOT_FINITE)
        )
        return Risk(y - cut * deviations, risk, df, rss, df, risk, zero, zero, error, status)
