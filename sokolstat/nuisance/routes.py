"""A search for a likelihood of matched pairs that is free of their nuisance parameter.

On the plane of z = log y, two fields of directions are tried: the one along which a change of
lambda carries the pair, and the one along which lambda's score is constant. If a field is the same
for all parameters, its curves are the level sets of a statistic. The first statistic's marginal law
is then free of lambda, as is the law given the second. The method is ours.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from sokolstat.core.precision import as_float, require, working_dtype
from sokolstat.core.report import Report, Summary, Table, labels
from sokolstat.core.staging import Staged, call, stage
from sokolstat.estimation import mle
from sokolstat.nuisance.pairs import PairFit, from_likelihood, read_pairs

KINDS = ("marginal", "conditional")
STEP, STEPS = 0.05, 600
SAME_FIELD, SAME_LIKELIHOOD = 1e-8, 1e-5
MOST_PAIRS = 20_000


class Members(NamedTuple):
    """The two distribution functions, of (psi, lambda, y)."""

    treated: Staged
    control: Staged

    def cdfs(self, psi: Array, lam: Array, z: Array) -> Array:
        return jnp.stack([cdf(psi, lam, jnp.exp(z[k]), quick=True) for k, cdf in enumerate(self)])

    def densities(self, psi: Array, lam: Array, z: Array) -> Array:
        """Of z. Their size continues the likelihood to a psi that this lambda does not allow."""
        return jnp.abs(jax.jvp(partial(self.cdfs, psi, lam), (z,), (jnp.ones_like(z),))[1])

    def density(self, psi: Array, lam: Array, z: Array) -> Array:
        return self.densities(psi, lam, z).prod()

    def direction(self, conditional: Array, psi: Array, lam: Array, z: Array) -> Array:
        def in_lambda(function: Callable, z: Array) -> Array:
            return jax.jvp(lambda lam: function(psi, lam, z), (lam,), (jnp.ones_like(lam),))[1]

        def scores(z: Array) -> Array:
            return in_lambda(self.densities, z) / self.densities(psi, lam, z)

        rise = jax.jvp(scores, (z,), (jnp.ones_like(z),))[1]
        carried = in_lambda(self.cdfs, z) / self.densities(psi, lam, z)
        field = jnp.where(conditional, jnp.stack([-rise[1], rise[0]]), carried)
        return field / jnp.linalg.norm(field)


class _Curve(NamedTuple):
    z: Array  # the pair
    lam: Array  # a value that suits it
    other: Array  # and one that suits it less
    points: Array
    weights: Array


def _curve(members: Members, conditional: Array, psi: Array, lams: Array, z: Array) -> _Curve:
    """Follow the field both ways by Runge-Kutta steps, with the log width of a thin strip."""
    logs = jnp.log(jax.vmap(members.density, (None, 0, None))(psi, lams, z))
    logs = jnp.where(jnp.isnan(logs), -jnp.inf, logs)
    lam = lams[logs.argmax()]
    other = lams[jnp.abs(logs - logs.max() + 2).at[logs.argmax()].set(jnp.inf).argmin()]
    helpers = jnp.stack([lam, other, lams[0], lams[-1]])

    def densities(at: Array) -> Array:
        return jnp.nan_to_num(jax.vmap(members.density, (None, 0, None))(psi, helpers, at))

    def field(at: Array) -> Array:
        """Every lambda gives the same direction, but far from its mass the digits are lost."""
        return members.direction(conditional, psi, helpers[densities(at).argmax()], at)

    def step(carry: tuple[Array, Array], _: None) -> tuple:
        state, heading = carry

        def stage_(rate: Array, share: Array) -> tuple[Array, Array]:
            at = (state + STEP * share * rate)[:2]
            rate = jnp.append(direction := field(at), jnp.trace(jax.jacfwd(field)(at)))
            return (rate := jnp.sign(direction @ heading) * rate), rate

        rates = lax.scan(stage_, jnp.zeros_like(state), jnp.array([0, 0.5, 0.5, 1]))[1]
        state += STEP / 6 * np.array([1, 2, 2, 1]) @ rates
        return (state, rates[-1, :2]), state

    def follow(side: Array) -> Array:
        return lax.scan(step, (jnp.append(z, 0), side * field(z)), length=STEPS)[1][1::2]

    states = jnp.vstack([jnp.append(z, 0), *jax.vmap(follow)(jnp.array([1.0, -1.0]))])
    # Far out the density underflows, and with it the field.
    real = (
        jax.vmap(densities)(states[:, :2]).max(axis=1) * jnp.exp(states[:, 2] - logs.max()) > 1e-60
    )
    return _Curve(
        z,
        lam,
        other,
        jnp.where(real[:, None], states[:, :2], z),
        jnp.where(real, jnp.exp(states[:, 2]), 0),
    )


@jax.jit
def _curves(members: Members, conditional: Array, psi: Array, lams: Array, z: Array) -> _Curve:
    return jax.vmap(partial(_curve, members, conditional, psi, lams))(z)


class _Likelihood(eqx.Module):
    members: Members
    conditional: Array

    def __call__(self, psi: Array, curve: _Curve) -> Array:
        density = partial(self.members.density, psi, curve.lam)
        along = jnp.log(curve.weights @ jax.vmap(density)(curve.points))
        return jnp.where(self.conditional, jnp.log(density(curve.z)) - along, along)


@jax.jit
def _logliks(likelihood: _Likelihood, psi: Array, curves: _Curve) -> tuple[Array, Array]:
    """Each pair's log likelihood, and how far it moves with lambda."""
    each = jax.vmap(partial(likelihood, psi))
    values = each(curves)
    return values, jnp.abs(values - each(curves._replace(lam=curves.other)))


@jax.jit
def _survey(members: Members, psis: Array, lams: Array) -> tuple[Array, Array]:
    """Typical pairs, and for each field the most that its direction varies at any of them."""
    turns = np.arange(30)[:, None]
    shares = 0.05 + 0.9 * ((turns + 0.5) * np.array([0.7548776662, 0.5698402910]) % 1)
    own = lams[np.linspace(0, len(lams) - 1, 30).round().astype(int)]

    def typical(lam: Array, share: Array) -> Array:
        def halve(k: Array, z: Array) -> Array:
            return (
                z + jnp.where(members.cdfs(psis[len(psis) // 2], lam, z) < share, 32, -32) * 0.5**k
            )

        return lax.fori_loop(0, 40, halve, jnp.zeros(2))

    def variation(conditional: Array, z: Array) -> Array:
        psi, lam = (grid.ravel() for grid in jnp.meshgrid(psis, lams[::4]))
        directions = jax.vmap(members.direction, (None, 0, 0, None))(conditional, psi, lam, z)
        near = jax.vmap(members.densities, (0, 0, None))(psi, lam, z).min(axis=1) > 1e-4
        values = jnp.linalg.svdvals(jnp.where(near[:, None], jnp.nan_to_num(directions), 0))
        return jnp.where(values[0] > 0, values[1] / values[0], 1)

    z = jax.vmap(typical)(own, jnp.asarray(shares))
    return z, jax.vmap(lambda c: jax.vmap(partial(variation, c))(z).max())(np.array([False, True]))


class Route(Report):
    """What the search found. `kind` is "marginal", "conditional", or None."""

    members: Members
    psis: Array
    lams: Array
    variations: Array  # of each field's direction with the parameters
    changes: Array  # of each log likelihood with lambda
    kind: str | None = eqx.field(static=True)

    def _on(self, treated: Any, control: Any, psi: Any) -> tuple[_Likelihood, _Curve]:
        if self.kind is None:
            raise ValueError("No likelihood free of lambda was found. Try ss.nuisance.cox_reid.")
        times = read_pairs({"treated": treated, "control": control}, self.lams.dtype)
        if len(times[0]) > MOST_PAIRS:
            raise ValueError(f"Each pair keeps a curve, so the limit is {MOST_PAIRS} pairs.")
        likelihood = _Likelihood(self.members, jnp.array(self.kind == "conditional"))
        z = jnp.log(jnp.stack(times, axis=1))
        return likelihood, _curves(
            *jax.tree.leaves(likelihood, lambda x: isinstance(x, Members)), psi, self.lams, z
        )

    def loglik(self, psi: Any, treated: Any, control: Any) -> Array:
        """Each pair's log likelihood at `psi`, up to a constant of its own."""
        likelihood, curves = self._on(treated, control, self.psis[len(self.psis) // 2])
        return _certified(likelihood, as_float(psi, "psi", self.lams.dtype), curves)

    def fit(self, treated: Any, control: Any) -> PairFit:
        """Maximise the likelihood, and certify it again on these pairs. It cannot be traced."""
        psi = self.psis[len(self.psis) // 2]
        for _ in range(2):  # the second time, the curves suit the estimate
            likelihood, curves = self._on(treated, control, psi)
            _certified(likelihood, psi, curves)
            psi = (found := mle(likelihood, curves, psi)).params
            _certified(likelihood, psi, curves)
        return from_likelihood(found, len(curves.z), str(self.kind))  # pyright: ignore[reportPossiblyUnboundVariable]

    def __repr__(self) -> str:
        return f"Route({self.kind or 'none found'})"

    def summary(self) -> Summary:
        table = Table(
            route=labels(KINDS), field_variation=self.variations, loglik_change=self.changes
        )
        fact = f"The {self.kind} likelihood is free of lambda."
        if self.kind is None:
            fact = "No likelihood free of lambda was found. That does not prove that there is none."
        return Summary("Eliminating a pair's nuisance parameter", [fact], table)


def _certified(likelihood: _Likelihood, psi: Array, curves: _Curve) -> Array:
    values, changes = _logliks(likelihood, psi, curves)
    if not (passed := np.asarray(lax.stop_gradient(changes)) < SAME_LIKELIHOOD).all():
        raise ValueError(
            f"The likelihood of pair {passed.argmin()} could not be certified. Widen nuisance= to "
            "cover its lambda, or psi= to cover the estimate."
        )
    return values


def eliminate(treated: Callable, control: Callable, *, psi: Any, nuisance: Any) -> Route:
    """Find a marginal or conditional likelihood of a pair in which lambda does not appear.

    The members are independent, positive and continuous, and psi and lambda are single numbers.
    A route is accepted only if its log likelihood is the same at two values of lambda. The search
    cannot be traced, and needs float64.

    Args:
        treated: that member's distribution function `cdf(psi, lam, y)`.
        control: the same for the other.
        psi: a range `(low, high)` in which both functions are valid.
        nuisance: the same for lambda. It should cover the pairs to be fitted.
    """
    dtype = working_dtype(None)
    number = jax.ShapeDtypeStruct((), dtype)
    members = Members(*(stage(cdf, call, number, number, number) for cdf in (treated, control)))
    psis, lams = _span(psi, "psi", 3), _span(nuisance, "nuisance", 65)
    z, variations = _survey(members, psis, lams)
    ends = np.asarray(jax.vmap(members.cdfs, (None, None, 0))(psis[1], lams[32], z))
    require(ends, "Each cdf", lambda p: (p >= 0) & (p <= 1), "a probability")
    changes = []
    for conditional in map(jnp.array, (False, True)):
        curves = _curves(members, conditional, psis[1], lams, z)
        likelihood = _Likelihood(members, conditional)
        changes.append(np.max([_logliks(likelihood, at, curves)[1] for at in psis]))
    passed = (np.asarray(variations) < SAME_FIELD) & (np.array(changes) < SAME_LIKELIHOOD)
    kind = KINDS[passed.argmax()] if passed.any() else None
    return Route(members, psis, lams, variations, jnp.array(changes), kind)


def _span(ends: Any, name: str, size: int) -> Array:
    ends = as_float(ends, name, np.float64)
    if ends.shape != (2,) or not -np.inf < ends[0] < ends[1] < np.inf:
        raise ValueError(f"{name} must be a range (low, high), got {ends}.")
    return jnp.asarray((np.geomspace if ends[0] > 0 else np.linspace)(ends[0], ends[1], size))
