"""Stein's unbiased risk estimate for any estimator."""

from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from sokolstat.core.linalg import root_of
from sokolstat.core.options import require_key
from sokolstat.core.status import Status, first_failure
from sokolstat.risk.calling import read_noisy, read_signal, run
from sokolstat.risk.estimator import Estimator, read_estimator
from sokolstat.risk.noise import Noise
from sokolstat.risk.perturbation import missed, pairs_for, pairs_in, perturbed
from sokolstat.risk.probing import Sums, probes_for, traces
from sokolstat.risk.results import Divergence, Risk
from sokolstat.solvers.implicit import shortcut

_CHOICE = (
    "Autodiff cannot see an estimator jump, as one that selects variables does. Pass "
    "key=jax.random.key(0) to measure the jumps by perturbing y, or continuous=True if there are "
    "none, as in a network, a linear smoother or the lasso."
)


class Task(NamedTuple):
    estimator: Estimator
    y: Array
    noise: Noise
    key: Array | None


def sure(
    estimator: Any,
    y: Any,
    sigma: Any = None,
    *,
    key: Any = None,
    continuous: bool = False,
    noise_cov: Any = None,
    probes: int | str | None = None,
    draws: int | None = None,
    throw: bool = True,
) -> Risk:
    """Estimate `E |estimator(y) - mean|^2`, summed over entries, for `y = mean + Gaussian noise`.

    With scalar noise this is `RSS - n sigma^2 + 2 sigma^2 df`, where df is the divergence from
    autodiff plus the jumps that refits on perturbed data reveal. It computes in the precision of
    `y`. For a continuous estimator, derivatives include the change of df at its kinks. Those of
    one that jumps miss the movement of the jumps; `ss.tune` allows for that.

    Args:
        estimator: maps an array shaped like `y` to the fitted mean, or to a result with `fitted`.
            One that JAX cannot trace gets NumPy arrays, and is measured by perturbation alone.
        sigma: the noise's standard deviation: one number, or an array that broadcasts to `y`.
        key: for the perturbations, and for the probes of a large `y`.
        continuous: promise that the estimator never jumps, and skip the perturbations.
        noise_cov: the covariance of the flattened `y`, instead of `sigma`.
        probes: the number of random probes of the divergence, or "exact". By default it is exact
            up to 2,048 entries, or 10,000 without a key.
        draws: the number of perturbations, in opposite pairs. By default 200, or fewer from
            20,000 entries.

    >>> print(ss.sure(lambda y: y / 2, [1.0, 3.0], 1.0, continuous=True).risk)
    2.5
    """
    if key is None and not continuous:
        raise ValueError(_CHOICE)
    y, noise = read_noisy(y, "y", sigma, noise_cov)
    fit = read_estimator(estimator, y)
    plan = plan_for(fit, y, key, bool(continuous), probes, draws)
    return run(plan, Task(fit, y.reshape(-1), noise, key), throw)


def divergence(
    estimator: Any, y: Any, *, key: Any = None, probes: int | str | None = None, throw: bool = True
) -> Divergence:
    """The trace of the Jacobian of `estimator` at `y`: Stein's df, which leaves out any jumps.

    The arguments are those of `sure`.

    >>> print(ss.divergence(lambda y: y - y.mean(), [1.0, 3.0, 4.0, 0.0]).df)
    3.0
    """
    y = read_signal(y, "y")
    fit = read_estimator(estimator, y)
    if not fit.differentiable:
        raise ValueError(
            "JAX cannot differentiate the estimator. Write it with jax.numpy, or use "
            "ss.sure(..., key=key).df, which needs no derivatives."
        )
    return run(_Trace(probes_for(y.size, probes, key)), (fit, y.reshape(-1), key), throw)


@dataclass(frozen=True)
class _Trace:
    probes: int | None

    def __call__(self, task: tuple) -> Divergence:
        estimator, y, key = task
        sums = traces(estimator, y, Noise(jnp.ones((), y.dtype)), self.probes, key)[0]
        status = first_failure(
            (jnp.isfinite(y), Status.BAD_INPUT),
            (jnp.isfinite(sums.value).all() & jnp.isfinite(estimator(y)), Status.NOT_FINITE),
        )
        return Divergence(sums.value[0], root_of(lax.stop_gradient(sums.variance[0])), status)


@dataclass(frozen=True)
class Plan:
    shape: tuple[int, ...]
    continuous: bool
    probes: int | None
    pairs: int

    def __call__(self, task: Task) -> Risk:
        estimator, y, noise, _ = task
        fitted = estimator(y)
        smooth, whole, norm = self._sums(task)
        rss, total = jnp.sum((y - fitted) ** 2), noise.total(y.size)
        risk, (df_se, covariance_se) = rss - total + 2 * whole.value[1], _errors(whole)
        divergence = uncorrected = error = None
        if smooth is not None:
            divergence, uncorrected = smooth.value[0], rss - total + 2 * smooth.value[1]
        if self.continuous and norm is not None:
            error = error_bar(y - fitted, noise, norm)
        status = first_failure(
            (noise.suits(y), Status.BAD_INPUT), (jnp.isfinite(risk), Status.NOT_FINITE)
        )
        return Risk(
            fitted=fitted.reshape(self.shape),
            risk=risk,
            df=whole.value[0],
            rss=rss,
            divergence=divergence,
            uncorrected=uncorrected,
            risk_se=2 * covariance_se,
            df_se=df_se,
            error=error,
            status=status,
        )

    def _sums(self, task: Task) -> tuple[Sums | None, Sums, Array | None]:
        estimator, y, noise, key = task
        probing, perturbing = (None, None) if key is None else jax.random.split(key)
        if perturbing is not None and not estimator.differentiable:
            return None, perturbed(estimator, y, noise, perturbing, self.pairs), None
        smooth, norm = traces(estimator, y, noise, self.probes, probing)
        if self.continuous:
            zero = jnp.zeros_like(smooth.value)
            bend = shortcut(partial(_kinks, self.pairs), zero, estimator, y, noise, perturbing)
            return smooth, smooth._replace(value=smooth.value + bend), norm
        return (
            smooth,
            jax.tree.map(jnp.add, smooth, missed(*task[:3], perturbing, self.pairs)),
            norm,
        )


def _errors(sums: Sums) -> Array:
    return root_of(lax.stop_gradient(sums.variance))


def _kinks(pairs: int, *task: Any) -> Array:
    """Zero. Its derivative is the change of df at kinks, where the fit's own derivative jumps."""
    value = missed(*task, pairs=pairs).value
    return value - lax.stop_gradient(value)


def error_bar(residuals: Array, noise: Noise, norm: Array) -> Array:
    """Bellec and Zhang's estimate of the root mean square of SURE less the loss."""
    root = noise.root
    squared = (
        jnp.sum((root @ root.T) ** 2) if root.ndim == 2 else Noise(root**2).total(len(residuals))
    )
    weighed = noise.views(residuals)[1]
    return root_of(jnp.maximum(4 * weighed @ weighed + 4 * norm - 2 * squared, 0))


def plan_for(
    estimator: Estimator, y: Any, key: Any, continuous: bool, probes: Any, draws: int | None
) -> Plan:
    if not estimator.differentiable:
        require_key(key, "JAX cannot differentiate the estimator, so y must be perturbed. That")
    elif key is not None:
        require_key(key, "sure")
    pairs = pairs_for(y.size, 100, 2**21) if draws is None else pairs_in(draws)
    return Plan(y.shape, continuous, probes_for(y.size, probes, key), pairs)
