"""Empirical Bayes by Tweedie's formula: posterior moments from the marginal density alone."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.special import gammaln
from jax.typing import DTypeLike

from sokolstat.core.loops import is_traced, mapped
from sokolstat.core.options import count, positive, require_choice
from sokolstat.core.precision import as_float, require, working_dtype
from sokolstat.core.staging import Staged, stage
from sokolstat.core.status import Status, first_failure, growing, settle
from sokolstat.risk import mixture
from sokolstat.risk.calling import read_signal, run
from sokolstat.risk.estimator import ROOM
from sokolstat.risk.results import Posterior

ATOMS, MOST_ATOMS = 256, 2048
WIDEST_SPACING = 0.7  # in standard deviations of one observation


class _Family(NamedTuple):
    """Each function also takes the known constant c: sigma, or the gamma's shape."""

    parameter: str
    demand: str
    allows: Callable
    logpdf: Callable  # (parameter, x, c)
    steady: Callable  # x on the scale where its variance is about one
    observed: Callable  # and back
    atom: Callable  # the parameter whose mean is x


_FAMILIES = {
    "normal": _Family(
        "mean",
        "finite",
        lambda x: abs(x) < np.inf,
        lambda mean, x, c: jax.scipy.stats.norm.logpdf(x, mean, c),
        lambda x, c: x / c,
        lambda t, c: t * c,
        lambda x, c: x,
    ),
    "poisson": _Family(
        "mean",
        "counts",
        lambda x: (x >= 0) & (x < np.inf) & (x == x.round()),
        lambda mean, x, c: x * jnp.log(mean) - mean - gammaln(x + 1),
        lambda x, c: jnp.sqrt(4 * x + 1),
        lambda t, c: (jnp.maximum(t, 1) ** 2 - 1) / 4,
        lambda x, c: jnp.maximum(x, 1e-10),
    ),
    "gamma": _Family(
        "rate",
        "positive and finite",
        lambda x: (x > 0) & (x < np.inf),
        lambda rate, x, c: c * jnp.log(rate * x) - rate * x - jnp.log(x) - gammaln(c),
        lambda x, c: jnp.sqrt(jnp.maximum(c, 1)) * jnp.log(x),
        lambda t, c: jnp.exp(t / jnp.sqrt(jnp.maximum(c, 1))),
        lambda x, c: c / x,
    ),
}


def tweedie(
    x: Any,
    family: str | Callable = "normal",
    *,
    sigma: Any = None,
    shape: Any = None,
    atoms: Any = None,
    marginal: Callable | None = None,
    capacity: int = ATOMS,
    dtype: DTypeLike | None = None,
    throw: bool = True,
) -> Posterior:
    """The posterior mean and variance of each observation's parameter, with the prior unknown.

    For a density `h(x) exp(eta x - A(eta))` and a marginal q, those of eta are the first two
    derivatives of `log(q / h)`. q is fitted as a smooth mixture of the family, so
    the means are monotone in x and the variances are positive.

    Args:
        family: "normal" with its `sigma`, or "poisson", for the mean; "gamma" with its `shape`,
            for the rate; or a function `logpdf(eta, x)` of the natural parameter, for eta.
        atoms: for a function, the values of eta to mix: a fine grid over their plausible range.
        marginal: the log density of one x, if it is known.
        capacity: the number of atoms for a named family. A direct call raises it as needed.

    >>> found = ss.risk.tweedie([1.0], sigma=1.0, marginal=lambda x: -(x**2) / 4)
    >>> print(found.mean, found.variance)
    [0.5] [0.5]
    """
    x = read_signal(x, "x", dtype := working_dtype(dtype))
    scalar, density, name = jax.ShapeDtypeStruct((), dtype), None, None
    if callable(family):
        density, atoms = stage(family, _number, scalar, scalar), as_float(atoms, "atoms", dtype)
        if atoms.ndim != 1 or len(atoms) < 2:
            raise ValueError("A family given as a function needs atoms=, a grid of values of eta.")
        require(atoms, "atoms", np.isfinite, "finite")
    else:
        require_choice(name := family, "family", _FAMILIES)
        require(x, "x", _FAMILIES[name].allows, _FAMILIES[name].demand)
    options = {"sigma": sigma, "shape": shape, "atoms": atoms}
    needed = {"normal": ["sigma"], "gamma": ["shape"], "poisson": [], None: ["atoms"]}[name]
    if [key for key, value in options.items() if value is not None] != needed:
        raise ValueError(f"Of sigma=, shape= and atoms=, this family takes exactly {needed}.")
    constant = positive(options[needed[0]] if name and needed else 1, "sigma or shape", dtype)
    if constant.ndim:
        raise ValueError(f"{needed[0]} must be one number, got shape {constant.shape}.")
    known = None if marginal is None else stage(marginal, _number, scalar)
    ordered: Any = (jnp if is_traced(x) else np).sort(x.ravel()) if name and not known else None
    task = _Task(density, x, constant, atoms, known, ordered)

    def attempt(size: int) -> Posterior:
        return run(_Plan(name, size), task, False, "x")

    size = count(capacity, "capacity", 2)
    return settle(growing(attempt, size, max(size, MOST_ATOMS), Status.TOO_FEW_ATOMS), throw=throw)


def _number(function: Callable, *args: Array) -> Array:
    value = jnp.asarray(function(*args), args[0].dtype)
    if value.ndim:
        raise ValueError(f"A log density must return one number, got shape {value.shape}.")
    return value


class _Task(NamedTuple):
    density: Staged | None
    x: Array
    constant: Array
    atoms: Array | None
    marginal: Staged | None
    ordered: Array | None


@dataclass(frozen=True)
class _Plan:
    name: str | None
    size: int

    def __call__(self, task: _Task) -> Posterior:
        x, c, atoms, masses = task.x.ravel(), task.constant, task.atoms, None
        family = _FAMILIES[self.name] if self.name else None
        logpdf: Any = partial(family.logpdf, c=c) if family else task.density
        checks = [(family.allows(x) if family else jnp.isfinite(x), Status.BAD_INPUT)]
        checks.append(((c > 0) & (c < jnp.inf), Status.BAD_INPUT))
        points, counts, spacing = x, jnp.ones_like(x), None
        if family and task.ordered is not None:
            grid, binned, spacing = mixture.binned(family.steady(task.ordered, c), self.size)
            atoms = family.atom(centres := family.observed(grid, c), c)
            points, counts = (centres, binned) if len(x) > 2 * self.size else (points, counts)
            checks.append((spacing <= WIDEST_SPACING, Status.TOO_FEW_ATOMS))
        elif atoms is not None:
            excess = jax.vmap(lambda eta: jax.grad(logpdf, 1)(eta, x[0]) - eta)(atoms)
            checks.append((~(jnp.ptp(excess) > 1e-4 * jnp.ptp(atoms)), Status.NOT_NATURAL))
            atoms = jnp.sort(atoms)
        moments = partial(self._moments, task.marginal, logpdf, c, atoms)
        if task.marginal is None and atoms is not None:
            table = jax.vmap(jax.vmap(logpdf, (0, None)), (None, 0))(atoms, points)
            masses = mixture.prior(table, counts, spacing)
            moments = partial(mixture.moments, logpdf, atoms, masses)
        mean, variance, density = mapped(moments, x, max(ROOM // 8 // self.size, 1))
        status = first_failure(*checks, (jnp.isfinite(mean + variance), Status.NOT_FINITE))
        return Posterior(
            x=task.x,
            mean=mean.reshape(task.x.shape),
            variance=jnp.maximum(variance, 0).reshape(task.x.shape),
            log_marginal=density.reshape(task.x.shape),
            atoms=None if masses is None else atoms,
            masses=masses,
            status=status,
            parameter=family.parameter if family else "natural parameter",
        )

    def _moments(self, marginal: Any, logpdf: Callable, c: Array, atoms: Any, x: Array) -> tuple:
        if self.name == "poisson":  # for exp(eta), ratios take the place of derivatives
            here, above, further = jax.vmap(marginal)(x + jnp.arange(3, dtype=x.dtype))
            mean = (x + 1) * jnp.exp(above - here)
            return mean, mean * ((x + 2) * jnp.exp(further - above) - mean), here
        # Any member of the family serves as h, if its eta is added back.
        member = _FAMILIES[self.name].atom(lax.stop_gradient(x), c) if self.name else atoms[0]
        ratio = jax.grad(lambda x: marginal(x) - logpdf(member, x))
        slope, curvature = jax.jvp(ratio, (x,), (jnp.ones_like(x),))
        unit = {"normal": c**2, "gamma": -1, None: 1}[self.name]
        return member + unit * slope, unit**2 * curvature, marginal(x)
