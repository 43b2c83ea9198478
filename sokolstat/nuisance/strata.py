"""A likelihood with a nuisance parameter for each stratum, profiled at a linear cost."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from sokolstat.core import quadrature
from sokolstat.core.devices import is_remote
from sokolstat.core.linalg import inverse_root, jacobian
from sokolstat.core.padding import extended, padded_rows
from sokolstat.nuisance.law import Law
from sokolstat.nuisance.orthogonal import slope_of
from sokolstat.solvers.implicit import stationary

MOST_STEPS = 300
CERTAIN = -1e-7  # a log probability that only a maximum on the boundary reaches


class Profile(NamedTuple):
    """At one psi: the profile log likelihood, and `-log det(j_phi,phi) / 2`, with their slopes."""

    value: Array
    slope: Array
    curvature: Array
    adjustment: Array
    adjustment_slope: Array


class Strata(NamedTuple):
    law: Law
    y: Array
    x: Any
    codes: Array  # each row's stratum
    used: Array  # for each stratum

    def padded(self) -> Strata:
        """With further strata that are set aside, the first of which holds all further rows."""
        rows, count = len(self.y), len(self.used)
        if is_remote(self) or self.law.sampler is not None:  # whose draws follow the shapes
            return self
        sizes = [padded_rows(self.y, n + 1, 1000) or n + 1 for n in (rows, count)]
        y, x = jax.tree.map(lambda leaf: extended(leaf, sizes[0]), (self.y, self.x))
        codes, used = extended(self.codes, sizes[0], count), extended(self.used, sizes[1], False)
        return self._replace(y=y, x=x, codes=codes, used=used)

    def total(self, rows: Array) -> Array:
        return jax.ops.segment_sum(rows, self.codes, len(self.used))

    def _thetas(self, psi: Array, phis: Array) -> Array:
        return jnp.hstack([jnp.broadcast_to(psi, (len(phis), 1)), phis])

    def _expansion(self, psi: Array, phis: Array) -> tuple[Array, Array, Array]:
        """Each stratum's log likelihood, score and observed information, in psi and then phi."""

        def row(theta: Array, y: Array, x: Any) -> tuple[Array, Array, Array]:
            score = jax.value_and_grad(lambda theta: self.law.logpdf(theta, y, x, quick=True))
            (value, gradient), (_, hessian) = jacobian(score, theta)
            return value, gradient, -hessian

        rows = jax.vmap(row)(self._thetas(psi, phis)[self.codes], self.y, self.x)
        return jax.tree.map(self.total, rows)

    def certain(self, values: Array) -> Array:
        """The strata whose one outcome is fitted as certain, as when all their counts are zero."""
        if self.law.points is None:
            return jnp.zeros_like(self.used)
        size = len(self.used)
        constant = jax.ops.segment_max(self.y, self.codes, size) == jax.ops.segment_min(
            self.y, self.codes, size
        )
        return constant & (values > CERTAIN)

    def maximise(self, psi: Array, phis: Array) -> tuple[Array, Array, Array]:
        """Newton's method in all strata at once. Returns phi, the maxima, and which converged."""
        eps = float(jnp.finfo(phis.dtype).eps)

        def look(phis: Array) -> tuple[Array, Array, Array]:
            value, score, information = self._expansion(psi, phis)
            score, block = score[:, 1:], information[:, 1:, 1:]
            roots = jax.vmap(inverse_root)(block)
            newton = (roots * (score[:, :, None] * roots).sum(axis=1, keepdims=True)).sum(axis=2)
            curved = jnp.isfinite(newton).all(axis=1, keepdims=True)
            cautious = score / (jnp.abs(jnp.diagonal(block, 0, 1, 2)) + score**2)
            step = jnp.where(curved, newton, cautious)
            stuck = (jnp.abs(step) <= 4 * eps * jnp.abs(phis)).all(axis=1)
            return value, step, curved[:, 0] & (stuck | ((step * score).sum(axis=1) < eps**0.9))

        def advance(state: tuple) -> tuple:
            phis, value, step, near, share, turn = state
            trial = phis + (share * self.used)[:, None] * step
            new = look(trial)
            better = (new[0] >= value - eps**0.5 * (1 + jnp.abs(value))) & jnp.isfinite(new[1]).all(
                axis=1
            )
            chosen = (
                jnp.where(better.reshape(-1, *[1] * (a.ndim - 1)), a, b)
                for a, b in zip((trial, *new), (phis, value, step, near), strict=True)
            )
            return *chosen, jnp.where(better, 1, share / 3), turn + 1

        def going(state: tuple) -> Array:
            _, value, _, near, _, turn = state
            open_ = self.used & ~near & ~self.certain(value)
            return (turn == 0) | open_.any() & (turn < MOST_STEPS) & ~(
                self.used & ~jnp.isfinite(value)
            ).any()

        zeros = jnp.zeros_like(phis[:, 0])
        start = phis, zeros - jnp.inf, jnp.zeros_like(phis), zeros > 0, zeros + 1, 0
        phis, value, step, near, *_ = lax.while_loop(going, advance, start)
        return phis + jnp.where((near & self.used)[:, None], step, 0), value, near

    def _blocks(self, information: Array) -> Array:
        """j_phi,phi, or the identity for a stratum that is set aside."""
        block = information[:, 1:, 1:]
        return jnp.where(
            self.used[:, None, None], block, jnp.eye(block.shape[1], dtype=block.dtype)
        )

    def differentiable(self, psi: Array, phis: Array) -> Array:
        """The maximisers `phis`, with their derivatives in psi and the data."""
        phis, fixed = lax.stop_gradient((phis, self))
        diagonal = jnp.diagonal(
            fixed._blocks(fixed._expansion(lax.stop_gradient(psi), phis)[2]), 0, 1, 2
        )
        return stationary(_phi_gradient, phis, self.used[:, None], diagonal, (self, psi))

    def profile(self, psi: Array, phis: Array) -> Profile:
        def sums(psi: Array, phis: Array) -> tuple[Array, tuple]:
            value, score, information = self._expansion(psi, phis)
            roots = jax.vmap(inverse_root)(self._blocks(information))
            return jnp.log(jnp.diagonal(roots, 0, 1, 2)).sum(), (value, score, information, roots)

        _, linear, (value, score, information, roots) = jax.linearize(sums, psi, phis, has_aux=True)
        whitened = jnp.einsum(
            "sj,sjk->sk", jnp.where(self.used[:, None], information[:, 0, 1:], 0), roots
        )
        terms = value, score[:, 0], information[:, 0, 0] - (whitened**2).sum(axis=1)
        heading = -jnp.einsum("sjk,sk->sj", roots, whitened)
        value, slope, curvature = (jnp.where(self.used, term, 0).sum() for term in terms)
        adjustment = jnp.log(jnp.diagonal(roots, 0, 1, 2)).sum()
        return Profile(value, slope, curvature, adjustment, linear(jnp.ones_like(psi), heading))

    def stretch(self, psi: Array, phis: Array) -> tuple[Array, Array]:
        """The slope of `log det(d phi / d lambda)` in psi, and whether every density is sound."""
        place, ends = None, self.law.ends
        if ends is not None:
            z = quadrature.to_line(lax.stop_gradient(self.y), *ends)
            centres = self.total(z) / jnp.maximum(self.total(jnp.ones_like(z)), 1)
            spread = jnp.abs(z - centres[self.codes]).mean()
            place = (
                centres if self.x is None else centres[self.codes],
                jnp.where(spread > 0, spread, 1),
            )

        def slopes(phis: Array) -> tuple[Array, Array]:
            # Without covariates, a stratum's rows all have the same expected information.
            thetas = self._thetas(psi, phis)
            found = self.law.expected(
                thetas if self.x is None else thetas[self.codes], self.x, place
            )
            information, sound = found.information, found.sound
            if self.x is not None:
                information, sound = self.total(information), self.total(1 - sound) == 0
            eye = jnp.eye(thetas.shape[1], dtype=phis.dtype)
            information = jnp.where(self.used[:, None, None], information, eye)
            return jax.vmap(slope_of, (0, None))(information, 1)[..., 0], sound | ~self.used

        def along(axis: Array) -> tuple[Array, Array]:
            _, change, sound = jax.jvp(
                slopes, (phis,), (jnp.broadcast_to(axis, phis.shape),), has_aux=True
            )
            return (change @ axis).sum(), sound.all()

        changes, sound = jax.vmap(along)(jnp.eye(phis.shape[1], dtype=phis.dtype))
        return changes.sum(), sound.all()


def _phi_gradient(phis: Array, args: tuple[Strata, Array]) -> Array:
    strata, psi = args
    return -strata._expansion(psi, phis)[1][:, 1:]
