"""Expected and observed Fisher information of any log density."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from sokolstat.core.loops import compiled_method
from sokolstat.core.parameters import flatten
from sokolstat.core.precision import working_dtype
from sokolstat.core.report import Fit, Summary, Table, labels
from sokolstat.core.status import FitError, Status, first_failure, guarded, peek, settle
from sokolstat.nuisance.law import FINE, Space, read_rows, refining, require_observations


class Information(Fit):
    """The expected information, and the observed one if there are data."""

    expected: Array
    observed: Array | None  # if y was given
    mass: Array  # of the density; with covariates, the furthest from one
    status: Array
    names: tuple[str, ...] = eqx.field(static=True)

    def __repr__(self) -> str:
        return f"Information({self._obstacle() or f'{len(self.names)} parameters'})"

    def summary(self) -> Summary:
        self._require_one()
        first, second = np.triu_indices(len(self.names))
        matrices = {"expected": self.expected, "observed": self.observed}
        entries = {
            key: np.asarray(x)[first, second] for key, x in matrices.items() if x is not None
        }
        table = Table(row=labels(self.names)[first], column=labels(self.names)[second], **entries)
        return Summary("Fisher information", [], table)


def settle_density(result: Any, throw: bool) -> Any:
    """`settle`, quoting the density's mass if that is what failed."""
    if throw and peek(result.status) == Status.BAD_DENSITY:
        mass = float(jax.lax.stop_gradient(result.mass))
        detail = f"{Status.BAD_DENSITY.cause} Its mass is {mass:.6g}."
        raise FitError(Status.BAD_DENSITY, result, detail)
    return settle(result, throw=throw)


def information(
    logpdf: Callable,
    params: Any,
    y: Any = None,
    *,
    support: Any = None,
    covariates: Any = None,
    sampler: Callable | None = None,
    key: Any = None,
    nodes: int | None = None,
    dtype: DTypeLike | None = None,
    throw: bool = True,
) -> Information:
    """The information about `params` in `logpdf(params, y)`, or `logpdf(params, y, x)`.

    It is summed over the rows of `y` or of `covariates`, and is otherwise that of one observation.
    It fails unless the density integrates to one.

    Args:
        y: observations, for the observed information.
        support: of one number y: "real", "positive", a tuple `(low, high)`, "count", or a list of
            the points of a discrete law.
        covariates: an array, a frame or a pytree, rows first. One row is passed as `x`.
        sampler: `sampler(key, params)` or `sampler(key, params, x)`, instead of `support`. It draws
            one y of any shape, and needs a `key`.
        nodes: of the quadrature (2,001), of counts summed (10,000), or of draws (100,000).

    >>> from jax.scipy.stats import poisson
    >>> found = ss.nuisance.information(lambda m, y: poisson.logpmf(y, m), 4.0, support="count")
    >>> print(found.expected.round(9))
    [[0.25]]
    """
    theta, layout = flatten(params, "params", dtype := working_dtype(dtype))
    y, x = read_rows(y, covariates, dtype)
    law = Space(support, sampler, key, nodes).law(logpdf, (layout,), theta, x, FINE)
    if y is not None:
        require_observations(law, y)
    found = refining(lambda law: guarded(_Plan(layout.names), (law, theta, y, x)), law)[0]
    return settle_density(found, throw)


@dataclass(frozen=True)
class _Plan:
    names: tuple[str, ...]

    @compiled_method
    def __call__(self, inputs: tuple) -> Information:
        law, theta, y, x = inputs
        (expected, mass, sound), observed = law.total(theta, x), None
        if y is not None:
            expected *= len(y) if x is None else 1
            observed = -jax.hessian(lambda t: jax.vmap(law.logpdf, (None, 0, 0))(t, y, x).sum())(
                theta
            )
        status = first_failure(
            (jnp.isfinite(theta).all() & (y is None or jnp.isfinite(y)), Status.BAD_INPUT),
            (sound, Status.BAD_DENSITY),
            (
                jnp.isfinite(expected if observed is None else expected + observed),
                Status.NOT_FINITE,
            ),
        )
        return Information(
            expected=expected, observed=observed, mass=mass, status=status, names=self.names
        )
