"""Whether a change of measure exists: that is, whether its weights are a martingale.

Only an argument can settle this. A mean of simulated weights can be far below one where the measure
exists, and near one where it does not.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from sokolstat.core.options import count, levels_of
from sokolstat.core.precision import as_float, require, working_dtype
from sokolstat.core.report import Table
from sokolstat.core.status import FitError, Status
from sokolstat.counting import growth
from sokolstat.counting.excitation import Hawkes
from sokolstat.counting.process import CountingProcess, Vector
from sokolstat.sde import OrnsteinUhlenbeck

__all__ = [
    "Verdict",
    "affine",
    "affine_log_moment",
    "certify",
    "integrability",
    "krylov",
    "linear_in",
    "non_explosion",
    "novikov",
    "novikov_constants",
    "randomised_trial",
]


@dataclass(frozen=True)
class Verdict:
    state: Literal["proved", "refuted", "unknown"]
    reason: str

    @property
    def proved(self) -> bool:
        return self.state == "proved"

    def __bool__(self) -> bool:
        raise TypeError('A verdict may be "unknown". Use .proved, or compare .state.')

    def __repr__(self) -> str:
        return f"{self.state.capitalize()}: {self.reason}"


def certify(process: CountingProcess) -> Verdict:
    """Whether the process has a density against a unit Poisson process, from time zero on.

    The same then holds against any process whose intensity is positive wherever this one's is. For
    a state of counts, the intensity's code is searched for a proof. It cannot be traced.

    >>> births = ss.counting.CountingProcess(lambda t, n: 1 + 3 * n)
    >>> print(ss.counting.existence.certify(births).state)
    proved
    """
    if isinstance(process, Hawkes):
        return Verdict(
            "proved",
            "A Hawkes intensity with a bounded kernel is at most affine in the counts, whatever "
            "its spectral radius.",
        )
    intensity, counted = partial(Vector(process.names), process.rate), process.update is None
    if counted:
        bounds = [growth.ONLY_COUNT if len(process.names) == 1 else growth.COUNT]
    else:  # n is then the size of the state, which no bound ties to the counts
        bounds = [growth.COUNT._replace(low=-np.inf)] * len(jax.tree.leaves(process.state))
    args = np.zeros((), process.dtype), process.state
    found = growth.growth(intensity, args, (growth.TIME, *bounds))
    if found.high < 0:
        raise ValueError("The intensity is negative.")
    given = "The intensity is not negative, and" if found.low >= 0 else "If it is never negative,"
    if found.high < np.inf and found.most < np.inf:
        return Verdict("proved", f"{given} it is bounded, by {found.high:.4g}.")
    if found.most <= (1 if counted else 0):
        return Verdict("proved", f"{given} it is at most affine in the counts.")
    if counted and found.least > 1 and found.positive:
        return Verdict(
            "refuted",
            f"The intensity grows at least as the count to the power {found.least:.4g}, so the "
            "process explodes. The weights' mean is the chance that it has not, below one.",
        )
    return Verdict(
        "unknown",
        "No bound that is affine in the counts follows from the intensity's code. If you can show "
        "one, state it with affine().",
    )


def _constant(value: Any, name: str) -> float:
    value = as_float(value, name, float)
    require(value, name, lambda x: x >= 0, "zero or positive")
    return float(value.max())


def affine(a: Any, b: Any = 0.0) -> Verdict:
    """For an intensity known to be at most `a + b N(t-)`, with N the total count; or bounded.

    That covers Hawkes processes with any bounded kernel and an at most linear link.
    """
    a, b = _constant(a, "a"), _constant(b, "b")
    if np.inf in (a, b):
        return Verdict("unknown", "The bound is infinite.")
    spans = f"on spans shorter than {1 / b:.4g}" if b else "on every span"
    return Verdict(
        "proved", f"Given the bound {a:g} + {b:g} N, the second criterion holds {spans}."
    )


def affine_log_moment(a: Any, b: Any, span: Any) -> Array:
    """`log E prod_k (a + b N(t_k-))` over a unit Poisson process's events in `[0, span]`.

    For `a >= 1` this is the second criterion's moment, less the span. It is infinite from `1 / b`.
    """
    x = jnp.asarray(b * span)
    per_unit = jnp.where(x == 0, 1, -jnp.log1p(-jnp.where(x < 1, x, 0)) / jnp.where(x == 0, 1, x))
    return jnp.where(x < 1, span * (a * per_unit - 1), jnp.inf)


def linear_in(model: OrnsteinUhlenbeck, a: Any, b: Any) -> Verdict:
    """For an intensity known to be at most `a + b |X_t|`, where X follows the model."""
    if not isinstance(model, OrnsteinUhlenbeck):
        return Verdict("unknown", "The argument needs the Gaussian tails of an OrnsteinUhlenbeck.")
    if not affine(a, b).proved:
        return affine(a, b)
    return Verdict(
        "proved",
        "From a fixed or Gaussian start X is Gaussian, stable or not. So exp(c |X|^2) has a mean "
        "for small c, and the first criterion holds on short spans.",
    )


def randomised_trial(*, least_observed: Any, most_trial: Any) -> Verdict:
    """For replacing the intensities of treatment and censoring, which each occur at most once.

    Args:
        least_observed: a lower bound on their intensities in the data, while they can occur.
        most_trial: an upper bound on those that replace them.
    """
    least, most = (
        _constant(np.min(least_observed), "least_observed"),
        _constant(most_trial, "most_trial"),
    )
    if least == 0:
        return Verdict("unknown", "Positivity may fail: some may have had no chance of treatment.")
    if most == np.inf:
        return Verdict("unknown", "The trial's intensities are not bounded.")
    return Verdict(
        "proved",
        f"Given the bounds, each of the two jumps multiplies a weight by at most "
        f"{most / least:.4g}, and the other intensities are unchanged, so nothing explodes.",
    )


def integrability(log_moment: Callable) -> Verdict:
    """Sokol and Hansen's criteria, from a formula for either's moment.

    `log_moment(span)` bounds `log E exp` of the `entropy` or of the `excess` that `Weights` gain
    over any interval of that length. It is infinite where the moment is.
    """
    for span in 2.0 ** -np.arange(0, 60, 2):
        if np.isfinite(value := float(log_moment(span))):
            return Verdict(
                "proved",
                f"Given the formula, the log moment is {value:.4g} on spans of {span:.3g}.",
            )
    return Verdict(
        "unknown", "The moment is infinite on every span tried; the criteria are only sufficient."
    )


def novikov_constants(a: Any, *, dtype: DTypeLike | None = None) -> tuple[Array, Array]:
    """The optimal `alpha = ((1 + a) log(1 + a) - a) / a^2` and `beta = alpha / (1 + a)`.

    >>> print(f"{ss.counting.existence.novikov_constants(1.0)[0]:.6f}")
    0.386294
    """
    a = as_float(a, "a", working_dtype(dtype))
    require(a, "a", lambda a: (a >= -1) & (a < np.inf), "finite and at least -1")
    near, k = jnp.abs(a) < 0.1, np.arange(17, -1, -1)
    series = jnp.polyval(jnp.asarray(1 / ((k + 1) * (k + 2)), a.dtype), -jnp.where(near, a, 0))
    far = jnp.where(near, 1, a)
    alpha = jnp.where(near, series, (jax.scipy.special.xlog1py(1 + far, far) - far) / far**2)
    return alpha, alpha / (1 + a)


def novikov(log_moment: Callable, least_jump: Any, *, optional: bool = False) -> Verdict:
    """Novikov's criterion for a local martingale M whose jumps are at least `least_jump`.

    `log_moment(c)` is a formula for `log E exp(<M^c> / 2 + c <M^d>)`, or with `optional` for that
    with `[M^d]`. If it is finite at the optimal constant, `E(M)` is uniformly integrable.
    """
    constant = float(novikov_constants(least_jump)[optional])
    name = f"{'beta' if optional else 'alpha'} = {constant:.6g}"
    if np.isfinite(constant) and np.isfinite(float(log_moment(constant))):
        return Verdict("proved", f"Given the formula, the moment is finite at {name}.")
    return Verdict(
        "unknown", f"The moment is infinite at {name}; the criterion is only sufficient."
    )


def krylov(log_moment: Callable) -> Verdict:
    """The Krylov-type criterion for a local martingale M without negative jumps.

    `log_moment(e)` is a formula in `jax.numpy` for `log E exp((1 - e)(c [M] + (1 - c) <M>) / 2)`,
    for some c in [0, 1]. Its code is searched for a proof that it grows at most as `1 / e`.
    """
    e = np.ones((), jax.dtypes.canonicalize_dtype(float))
    if growth.growth(log_moment, (e,), (growth.SMALL,)).most <= 1:
        return Verdict("proved", "Given the formula, e times the log moment stays bounded.")
    return Verdict("unknown", "No bound of order 1 / e follows from the formula's code.")


def non_explosion(
    process: CountingProcess,
    end: Any,
    *,
    key: Array,
    paths: int = 10_000,
    caps: Any = (10, 100, 1000),
) -> Table:
    """The share of simulated paths with at most each cap of events up to `end`, and its error.

    As the cap grows this tends to the weights' true mean, so a level below one suggests an
    explosion. It is evidence, and no proof.
    """
    caps, paths = levels_of(caps, "caps", float).astype(int), count(paths, "paths", 1)
    sampler, *inputs = process._simulation(0.0, end, key, paths)
    counts, status = map(np.asarray, sampler.count_events(*inputs, caps.max()))
    exploded = status == Status.TOO_MANY_EVENTS
    if failure := status[~exploded].max(initial=0):
        raise FitError(Status(int(failure)), None)
    share = ((counts[:, None] <= caps) & ~exploded[:, None]).mean(axis=0)
    return Table(cap=caps, share=share, se=np.sqrt(share * (1 - share) / paths))
