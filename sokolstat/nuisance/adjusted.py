"""Cox and Reid's adjusted profile likelihood, for any log density."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from sokolstat.core import frames
from sokolstat.core.distributions import cutoff
from sokolstat.core.loops import choose, is_traced, when
from sokolstat.core.options import probability
from sokolstat.core.padding import extended, trimmed
from sokolstat.core.parameters import Layout, flatten, ravel
from sokolstat.core.precision import as_float, working_dtype
from sokolstat.core.report import Fit, Summary, Table, labels
from sokolstat.core.status import FitError, Status, first_failure, guarded, peek, settle
from sokolstat.nuisance.law import Law, Space, read_rows, refining, require_observations
from sokolstat.nuisance.strata import Strata
from sokolstat.solvers.implicit import stationary
from sokolstat.solvers.scalar import Look, falling_root

FAR = 1e6  # standard errors, beyond which an interval's end is open
LARGE_MOVE = 10  # in standard errors too


class _Outcome(NamedTuple):
    psi: Array
    se: Array
    mle: Array
    phis: Array
    used: Array
    status: Array


class Adjusted(Fit):
    """The maximum of an adjusted profile likelihood, with its curve and limits."""

    outcome: _Outcome
    strata: Strata
    layout: Layout = eqx.field(static=True)

    @property
    def psi(self) -> Array:
        return self.outcome.psi

    @property
    def se(self) -> Array:
        return self.outcome.se

    @property
    def mle(self) -> Array:
        """The unadjusted estimate, for comparison; NaN if it does not exist."""
        return self.outcome.mle

    @property
    def used(self) -> Array:
        """For each stratum, in order of first appearance: whether it says anything about psi."""
        return self.outcome.used

    @property
    def phi(self) -> Any:
        """Each stratum's estimate at `psi`, on a leading axis; NaN where it is not used."""
        return self.layout.unflatten(jnp.where(self.used[..., None], self.outcome.phis, jnp.nan))

    @property
    def status(self) -> Array:  # pyright: ignore[reportIncompatibleVariableOverride]
        return self.outcome.status

    def _ask(self, question: Callable, argument: Array) -> Array:
        self._require_one(traced=True)

        strata, outcome = self.strata._replace(used=self.used), self.outcome
        if not is_traced(outcome):
            strata = strata.padded()
            outcome = outcome._replace(
                phis=extended(outcome.phis, len(strata.used)), used=strata.used
            )

        def attempt(law: Law) -> _Answer:
            return question(strata._replace(law=law), outcome, argument)

        return settle(refining(attempt, self.strata.law)[0], throw=True).values

    def curve(self, psi: Any) -> Array:
        """The adjusted log likelihood at each `psi`, less its maximum. NaN outside the model."""
        return self._ask(_curve, as_float(psi, "psi", self.psi.dtype))

    def confint(self, level: Any = 0.95) -> tuple[Array, Array]:
        """Where the adjusted likelihood ratio meets its cutoff, or else the edge of psi's range."""
        lower, upper = self._ask(_ends, probability(level, self.psi.dtype))
        return lower, upper

    def __repr__(self) -> str:
        return f"Adjusted({self._obstacle() or f'psi={self.psi:.5g}, se={self.se:.3g}'})"

    def summary(self) -> Summary:
        lower, upper = self._require_one() or self.confint()
        numbers = {"estimate": self.psi, "se": self.se, "lower": lower, "upper": upper}
        table = Table(parameter=labels(["psi"]), **{key: [float(x)] for key, x in numbers.items()})
        facts = [
            f"{len(self.strata.y)} rows in {len(self.used)} strata.",
            f"Unadjusted, psi is {self.mle:.5g}.",
        ]
        notes = ["The limits are 95%, from the adjusted likelihood ratio."]
        if (moved := abs(self.psi - self.mle) / self.se) > LARGE_MOVE:
            notes.append(
                f"The adjustment moved psi by {moved:.0f} standard errors, so the bias that "
                "remains may exceed one. It is least if phi acts as a location, like a log scale."
            )
        if idle := int((~self.used).sum()):
            notes.append(
                f"{idle} strata say nothing about psi: they have no more rows than nuisance "
                "parameters, or their outcome is fitted as certain. `used` marks the others."
            )
        return Summary("Adjusted profile likelihood", facts, table, notes)


def cox_reid(
    logpdf: Callable,
    y: Any,
    psi0: Any,
    phi0: Any,
    *,
    support: Any = None,
    strata: Any = None,
    covariates: Any = None,
    sampler: Callable | None = None,
    key: Any = None,
    nodes: int | None = None,
    dtype: DTypeLike | None = None,
    throw: bool = True,
) -> Adjusted:
    """Estimate one number psi in `logpdf(psi, phi, y)`, where each stratum has a phi of its own.

    It maximises `profile - log det(j_phi,phi) / 2 - log det(d phi / d lambda)` for an orthogonal
    lambda, which removes the leading bias of maximum likelihood. What remains
    depends on how phi is parameterised.

    Args:
        y: one observation in each row, or with no `strata`, a matrix with a stratum in each row.
        psi0: where to start.
        phi0: the same, for every stratum. It may be any pytree.
        strata: a label for each row. Their sizes may differ. By default there is one.
        nodes: for each stratum's expectation: 161 of quadrature, 1,000 draws, or enough counts.

    The other arguments are those of `information`.

    >>> from jax.scipy.stats import norm
    >>> logpdf = lambda variance, mean, y: norm.logpdf(y, mean, variance**0.5)
    >>> fit = ss.nuisance.cox_reid(logpdf, [[1, 3], [5, 5], [0, 4]], 1.0, 0.0, support="real")
    >>> print(f"{fit.mle:.4f} {fit.psi:.4f}")
    1.6667 3.3333
    """
    dtype = working_dtype(dtype)
    (psi, interest), (phi, layout) = flatten(psi0, "psi0", dtype), flatten(phi0, "phi0", dtype)
    if interest.size != 1:
        raise ValueError(f"psi0 must be one number, got {interest.size}.")
    frames.require_aligned(frames.index(y), "y", strata, "strata")
    y, x = read_rows(y, covariates, dtype)
    if strata is None and sampler is None and x is None and y.ndim == 2:
        y, strata = y.reshape(-1), np.arange(len(y)).repeat(y.shape[1])
    codes = _codes(strata, len(y))
    used, theta = np.bincount(codes) > layout.size, ravel([psi, phi])
    if not used.any():
        raise ValueError(
            f"No residual degrees of freedom: a stratum needs {layout.size + 1} or more rows."
        )

    counts = 1024 if is_traced(y) else 2 ** int(np.log2(min(6 * np.abs(y).max(), 2**22) + 256))
    defaults = {"continuous": 161, "count": counts, "sampled": 1000}
    law = Space(support, sampler, key, nodes).law(logpdf, (interest, layout), theta, x, defaults)
    require_observations(law, y)
    problem = Strata(law, y, x, codes, used)  # pyright: ignore[reportArgumentType]
    padded = problem.padded()
    outcome, law = refining(lambda law: guarded(_fit, (padded._replace(law=law), theta)), law)
    if padded is not problem:
        phis, used = trimmed((outcome.phis, outcome.used), len(used))
        outcome = outcome._replace(phis=phis, used=used)
    fit = Adjusted(outcome=outcome, strata=problem._replace(law=law), layout=layout)  # pyright: ignore[reportCallIssue]
    if throw and (status := peek(fit.status)) and status in _CAUSES:
        raise FitError(status, fit, _CAUSES[status])
    return settle(fit, throw=throw)


_CAUSES: dict[Any, str] = {
    Status.NOT_IDENTIFIED: "Some stratum's phi has no single maximum inside its range, or no "
    "stratum says anything about psi.",
    Status.NOT_CONVERGED: "The adjusted likelihood has no maximum inside the range of psi, as when "
    "counts show no overdispersion, or a covariate separates the outcomes. Or else "
    "psi0 is too far off.",
}


def _codes(strata: Any, rows: int) -> np.ndarray:
    if strata is None:
        return np.zeros(rows, int)
    if is_traced(strata):
        raise ValueError(
            "strata cannot be traced, since their number sets a shape. Close over them."
        )
    table = frames.columns(strata, "strata") or {"strata": frames.vector(strata, "strata")}
    if (length := len(next(iter(table.values())))) != rows:
        raise ValueError(f"y has {rows} rows, but strata has {length}.")
    return frames.codes(table, rows)


def _maximisers(strata: Strata, psi: Array, phis: Array) -> Array:
    """NaN unless every stratum has one."""
    phis, _, converged = Strata.maximise(*lax.stop_gradient((strata, psi, phis)))
    return jnp.where((converged | ~strata.used).all(), phis, jnp.nan)


def _score(psi: Array, args: tuple[Strata, Array]) -> Array:
    """The slope of the adjusted likelihood, given the maximisers at `psi`."""
    (strata, phis), psi = args, psi[0]
    phis = strata.differentiable(psi, phis)
    profile = strata.profile(psi, phis)
    return (profile.slope + profile.adjustment_slope - strata.stretch(psi, phis)[0])[None]


@jax.jit
def _fit(inputs: tuple[Strata, Array]) -> _Outcome:
    strata, theta = inputs[0], lax.stop_gradient(inputs[1])
    fixed, starts = lax.stop_gradient(strata), jnp.tile(theta[1:], (len(strata.used), 1))
    phis, values, converged = fixed.maximise(theta[0], starts)
    used, eps = strata.used & ~fixed.certain(values), float(jnp.finfo(theta.dtype).eps)
    strata, fixed = strata._replace(used=used), fixed._replace(used=used)

    def look(adjust: Array, known: Array, psi: Array, memory: tuple) -> Look:
        profile = fixed.profile(psi, phis := _maximisers(fixed, psi, memory[0]))
        stretch, sound = when(
            adjust, partial(fixed.stretch, phis=phis), psi, (0 * psi, jnp.array(True))
        )
        slope = profile.slope + jnp.where(adjust, profile.adjustment_slope - stretch, 0)
        # Away from its own maximum, the profile's curvature can vanish.
        curvature = jnp.where(known > 0, known, profile.curvature)
        tolerance = eps**0.45 * lax.rsqrt(jnp.abs(curvature)) + 8 * eps * jnp.abs(psi)
        return Look(slope, curvature, tolerance, (phis, sound, profile.value))

    def climb(start: tuple[Array, Array, Array], adjust: Array) -> tuple:
        psi, phis, known = start
        root = falling_root(partial(look, adjust, known), psi, psi, (phis, jnp.array(True), psi))
        return choose(root.found, (root.x, root.last.memory[0], root.last.slope), start), root

    start = theta[0], jnp.where(used[:, None], phis, starts), jnp.zeros_like(theta[0])
    (psi, phis, _), roots = lax.scan(climb, start, jnp.array([False, True]))
    phis, free = _maximisers(fixed, psi, phis), jnp.ones(1, bool)
    psi = stationary(_score, psi[None], free, None, (strata, phis))[0]
    step = eps**0.2 * lax.rsqrt(jnp.abs(roots.last.slope[1]))

    def nearby(side: Array) -> Array:
        return _score((at := psi + side * step)[None], (strata, _maximisers(strata, at, phis)))[0]

    below, above = lax.map(nearby, np.array([-1, 1], theta.dtype))
    se = lax.rsqrt((below - above) / (2 * step))
    separated = (roots.last.memory[2][0] > -1e-3) & (strata.law.points is not None)
    status = first_failure(
        (jnp.isfinite(strata.y), Status.BAD_INPUT),
        (jnp.isfinite(values) | ~used, Status.BAD_START),
        (used.any() & (converged | ~used), Status.NOT_IDENTIFIED),
        (roots.last.memory[1][1], Status.BAD_DENSITY),
        (roots.found[1] & jnp.isfinite(se) & ~separated, Status.NOT_CONVERGED),
    )
    mle = jnp.where(roots.found[0], roots.x[0], jnp.nan)
    return _Outcome(psi, se, mle, strata.differentiable(psi, phis), used, status)


def _rise(strata: Strata, outcome: _Outcome, psi: Array) -> tuple[Array, Array, Array]:
    """The adjusted log likelihood less its maximum, its slope, and whether the nodes sufficed.

    The Jacobian's term is the integral of its slope. Many strata leave only a short way to go.
    """
    nodes, weights = np.polynomial.legendre.leggauss(3 if len(strata.used) > 200 else 7)
    shares = np.r_[0, (nodes + 1) / 2, 1].astype(psi.dtype)

    def visit(phis: Array, share: Array) -> tuple[Array, tuple]:
        at = outcome.psi + share * (psi - outcome.psi)
        phis = strata.differentiable(at, _maximisers(strata, at, phis))
        profile, (stretch, sound) = strata.profile(at, phis), strata.stretch(at, phis)
        return phis, (
            profile.value + profile.adjustment,
            profile.slope + profile.adjustment_slope,
            stretch,
            sound,
        )

    values, slopes, stretches, sound = lax.scan(visit, outcome.phis, jnp.asarray(shares))[1]
    volume = (psi - outcome.psi) / 2 * (stretches[1:-1] @ weights.astype(psi.dtype))
    outside = ~jnp.isfinite(values[-1])
    return values[-1] - values[0] - volume, slopes[-1] - stretches[-1], sound.all() | outside


class _Answer(NamedTuple):
    values: Array
    status: Array


def _answer(values: Array, sound: Array) -> _Answer:
    return _Answer(jnp.where(sound, values, jnp.nan), first_failure((sound, Status.BAD_DENSITY)))


@jax.jit
def _curve(strata: Strata, outcome: _Outcome, psi: Array) -> _Answer:
    values, _, sound = lax.map(partial(_rise, strata, outcome), psi.reshape(-1))
    return _answer(values.reshape(psi.shape), sound.reshape(psi.shape))


def _excess(psi: Array, args: tuple) -> Array:
    return (_rise(args[0], args[1], psi[0])[0] + args[2] ** 2 / 2)[None]


@jax.jit
def _ends(strata: Strata, outcome: _Outcome, level: Array) -> _Answer:
    z, fixed = cutoff(level, jnp.array(jnp.inf, level.dtype)), lax.stop_gradient((strata, outcome))
    centre, se, eps = fixed[1].psi, fixed[1].se, float(jnp.finfo(level.dtype).eps)

    def end(side: Array) -> tuple[Array, Array]:
        def look(distance: Array, _: Array) -> Look:
            rise, slope, sound = _rise(
                fixed[0], fixed[1], centre + side * se * jnp.minimum(distance, FAR)
            )
            root = jnp.sqrt(-2 * rise)
            # Where the curve levels off, go on by factors.
            rate = jnp.maximum(-side * se * slope / root, (z - root) / (3 * distance))
            return Look(jnp.where(distance > FAR, 0, z - root), rate, eps**0.4 * distance, sound)

        root = falling_root(look, 0 * z, z, jnp.array(True))
        at = centre + side * se * root.x
        smooth = root.found & (root.x < FAR)
        anchor = jnp.where(smooth, at, centre + side * se * 1e-2)[None]
        moved = stationary(_excess, anchor, smooth[None], None, (strata, outcome, z))[0]
        edge = jnp.where(root.x >= FAR, side * jnp.inf, jnp.where(root.cornered, at, jnp.nan))
        return jnp.where(smooth, moved, edge), root.last.memory

    return _answer(*lax.map(end, np.array([-1, 1], level.dtype)))
