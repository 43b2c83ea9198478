"""A search for a likelihood of matched pairs that is free of their nuisance parameter.

On the plane of z = log y, two fields of directions are tried: the one along which a change of
phi carries the pair, and the one along which phi's score is constant. If a field is the same
for all parameters, its curves are the level sets of a statistic. The first statistic's marginal law
is then free of phi, as is the law given the second. The method is ours.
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
    """The two distribution functions, of (psi, phi, y)."""

    treated: Staged
    control: Staged

    def cdfs(self, psi: Array, phi: Array, z: Array) -> Array:
        return jnp.stack([cdf(psi, phi, jnp.exp(z[k]), quick=True) for k, cdf in enumerate(self)])

    def densities(self, psi: Array, phi: Array, z: Array) -> Array:
        """Of z. Their size continues the likelihood to a psi that this lambda does not allow."""
        return jnp.abs(jax.jvp(partial(self.cdfs, psi, phi), (z,), (jnp.ones_like(z),))[1])

    def density(self, psi: Array, phi: Array, z: Array) -> Array:
        return self.densities(psi, phi, z).prod()

    def direction(self, conditional: Array, psi: Array, phi: Array, z: Array) -> Array:
        def in_phi(function: Callable, z: Array) -> Array:
            return jax.jvp(lambda phi: function(psi, phi, z), (phi,), (jnp.ones_like(phi),))[1]

        def scores(z: Array) -> Array:
            return in_phi(self.densities, z) / self.densities(psi, phi, z)

        rise = jax.jvp(scores, (z,), (jnp.ones_like(z),))[1]
        carried = in_phi(self.cdfs, z) / self.densities(psi, phi, z)
        field = jnp.where(conditional, jnp.stack([-rise[1], rise[0]]), carried)
        return field / jnp.linalg.norm(field)


class _Curve(NamedTuple):
    z: Array  # the pair
    phi: Array  # a value that suits it
    other: Array  # and one that suits it less
    points: Array
    weights: Array


def _curve(members: Members, conditional: Array, psi: Array, phis: Array, z: Array) -> _Curve:
    """Follow the field both ways by Runge-Kutta steps, with the log width of a thin strip."""
    logs = jnp.log(jax.vmap(members.density, (None, 0, None))(psi, phis, z))
    logs = jnp.where(jnp.isnan(logs), -jnp.inf, logs)
    phi = phis[logs.argmax()]
    other = phis[jnp.abs(logs - logs.max() + 2).at[logs.argmax()].set(jnp.inf).argmin()]
    helpers = jnp.stack([phi, other, phis[0], phis[-1]])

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
        phi,
        other,
        jnp.where(real[:, None], states[:, :2], z),
        jnp.where(real, jnp.exp(states[:, 2]), 0),
    )


@jax.jit
def _curves(members: Members, conditional: Array, psi: Array, phis: Array, z: Array) -> _Curve:
    return jax.vmap(partial(_curve, members, conditional, psi, phis))(z)


class _Likelihood(eqx.Module):
    members: Members
    conditional: Array

    def __call__(self, psi: Array, curve: _Curve) -> Array:
        density = partial(self.members.density, psi, curve.phi)
        along = jnp.log(curve.weights @ jax.vmap(density)(curve.points))
        return jnp.where(self.conditional, jnp.log(density(curve.z)) - along, along)


@jax.jit
def _logliks(likelihood: _Likelihood, psi: Array, curves: _Curve) -> tuple[Array, Array]:
    """Each pair's log likelihood, and how far it moves with phi."""
    each = jax.vmap(partial(likelihood, psi))
    values = each(curves)
    return values, jnp.abs(values - each(curves._replace(phi=curves.other)))


@jax.jit
def _survey(members: Members, psis: Array, phis: Array) -> tuple[Array, Array]:
    """Typical pairs, and for each field the most that its direction varies at any of them."""
    turns = np.arange(30)[:, None]
    shares = 0.05 + 0.9 * ((turns + 0.5) * np.array([0.7548776662, 0.5698402910]) % 1)
    own = phis[np.linspace(0, len(phis) - 1, 30).round().astype(int)]

    def typical(phi: Array, share: Array) -> Array:
        def halve(k: Array, z: Array) -> Array:
            return (
                z + jnp.where(members.cdfs(psis[len(psis) // 2], phi, z) < share, 32, -32) * 0.5**k
            )

        return lax.fori_loop(0, 40, halve, jnp.zeros(2))

    def variation(conditional: Array, z: Array) -> Array:
        psi, phi = (grid.ravel() for grid in jnp.meshgrid(psis, phis[::4]))
        directions = jax.vmap(members.direction, (None, 0, 0, None))(conditional, psi, phi, z)
        near = jax.vmap(members.densities, (0, 0, None))(psi, phi, z).min(axis=1) > 1e-4
        values = jnp.linalg.svdvals(jnp.where(near[:, None], jnp.nan_to_num(directions), 0))
        return jnp.where(values[0] > 0, values[1] / values[0], 1)

    z = jax.vmap(typical)(own, jnp.asarray(shares))
    return z, jax.vmap(lambda c: jax.vmap(partial(variation, c))(z).max())(np.array([False, True]))


class Route(Report):
    """What the search found. `kind` is "marginal", "conditional", or None."""

    members: Members
    psis: Array
    phis: Array
    variations: Array  # of each field's direction with the parameters
    changes: Array  # of each log likelihood with phi
    kind: str | None = eqx.field(static=True)

    def _on(self, treated: Any, control: Any, psi: Any) -> tuple[_Likelihood, _Curve]:
        if self.kind is None:
            raise ValueError("No likelihood free of phi was found. Try ss.nuisance.cox_reid.")
        times = read_pairs({"treated": treated, "control": control}, self.phis.dtype)
        if len(times[0]) > MOST_PAIRS:
            raise ValueError(f"Each pair keeps a curve, so the limit is {MOST_PAIRS} pairs.")
        likelihood = _Likelihood(self.members, jnp.array(self.kind == "conditional"))
        z = jnp.log(jnp.stack(times, axis=1))
        return likelihood, _curves(
            *jax.tree.leaves(likelihood, lambda x: isinstance(x, Members)), psi, self.phis, z
        )

    def loglik(self, psi: Any, treated: Any, control: Any) -> Array:
        """Each pair's log likelihood at `psi`, up to a constant of its own."""
        likelihood, curves = self._on(treated, control, self.psis[len(self.psis) // 2])
        return _certified(likelihood, as_float(psi, "psi", self.phis.dtype), curves)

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
        fact = f"The {self.kind} likelihood is free of phi."
        if self.kind is None:
            fact = "No likelihood free of phi was found. That does not prove that there is none."
        return Summary("Eliminating a pair's nuisance parameter", [fact], table)


def _certified(likelihood: _Likelihood, psi: Array, curves: _Curve) -> Array:
    values, changes = _logliks(likelihood, psi, curves)
    if not (passed := np.asarray(lax.stop_gradient(changes)) < SAME_LIKELIHOOD).all():
        raise ValueError(
            f"The likelihood of pair {passed.argmin()} could not be certified. Widen phi= to "
            "cover its phi, or psi= to cover the estimate."
        )
    return values


def eliminate(treated: Callable, control: Callable, *, psi: Any, phi: Any) -> Route:
    """Find a marginal or conditional likelihood of a pair in which lambda does not appear.

    The members are independent, positive and continuous, and psi and lambda are single numbers.
    A route is accepted only if its log likelihood is the same at two values of phi. The search
    cannot be traced, and needs float64.

    Args:
        treated: that member's distribution function `cdf(psi, phi, y)`.
        control: the same for the other.
        psi: a range `(low, high)` in which both functions are valid.
        phi: the same for phi. It should cover the pairs to be fitted.
    """
    dtype = working_dtype(None)
    number = jax.ShapeDtypeStruct((), dtype)
    members = Members(*(stage(cdf, call, number, number, number) for cdf in (treated, control)))
    psis, phis = _span(psi, "psi", 3), _span(phi, "phi", 65)
    z, variations = _survey(members, psis, phis)
    ends = np.asarray(jax.vmap(members.cdfs, (None, None, 0))(psis[1], phis[32], z))
    require(ends, "Each cdf", lambda p: (p >= 0) & (p <= 1), "a probability")
    changes = []
    for conditional in map(jnp.array, (False, True)):
        curves = _curves(members, conditional, psis[1], phis, z)
        likelihood = _Likelihood(members, conditional)
        changes.append(np.max([_logliks(likelihood, at, curves)[1] for at in psis]))
    passed = (np.asarray(variations) < SAME_FIELD) & (np.array(changes) < SAME_LIKELIHOOD)
    kind = KINDS[passed.argmax()] if passed.any() else None
    return Route(members, psis, phis, variations, jnp.array(changes), kind)


def _span(ends: Any, name: str, size: int) -> Array:
    ends = as_float(ends, name, np.float64)
    if ends.shape != (2,) or not -np.inf < ends[0] < ends[1] < np.inf:
        raise ValueError(f"{name} must be a range (low, high), got {ends}.")
    return jnp.asarray((np.geomspace if ends[0] > 0 else np.linspace)(ends[0], ends[1], size))
