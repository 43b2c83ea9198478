"""Nuisance parameters made orthogonal to the parameter of interest (Cox and Reid, 1987)."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike
lazy import diffrax

from sokolstat.core.linalg import correlation, inverse_root, jacobian
from sokolstat.core.loops import compiled_method
from sokolstat.core.parameters import Layout, flatten, ravel
from sokolstat.core.precision import as_float, working_dtype
from sokolstat.core.report import Fit, Summary, Table, labels
from sokolstat.core.status import FitError, Status, first_failure, guarded, peek, settle
from sokolstat.nuisance.fisher import settle_density
from sokolstat.nuisance.law import FINE, Law, Space, read_rows, refining, rows_of

MOST_STEPS = 1024


def slope_of(information: Array, size: int) -> Array:
    """F, the change in phi that keeps lambda still, for each of the `size` entries of psi."""
    root = inverse_root(information[size:, size:])
    return -root @ (root.T @ information[size:, :size])


def _tolerance(law: Law, dtype: Any) -> float:
    return 10 * law.nodes**-0.5 if law.sampler else float(jnp.finfo(dtype).eps) ** 0.3


class Orthogonal(Fit):
    """lambda, which equals phi at `psi0` and has no expected information in common with psi."""

    psi0: Array  # flat
    slope: Array  # d phi / d psi at fixed lambda, at the reference point
    information: Array  # there, about psi and then phi
    mass: Array
    law: Law
    covariates: Any
    status: Array
    layouts: tuple[Layout, Layout] = eqx.field(static=True)
    local: bool = eqx.field(static=True)

    def to_orthogonal(self, psi: Any, phi: Any) -> Any:
        """lambda, in the structure of `phi0`. Where both are single numbers, arrays broadcast."""
        return self.layouts[1].unflatten(self._move(psi, phi, _Move(back=True)).phi)

    def from_orthogonal(self, psi: Any, lam: Any) -> Any:
        """phi: the inverse of `to_orthogonal`."""
        return self.layouts[1].unflatten(self._move(psi, lam, _Move(back=False)).phi)

    def log_jacobian(self, psi: Any, lam: Any) -> Array:
        """`log det(d phi / d lambda)`."""
        return self._move(psi, lam, _Move(back=False, volume=True)).volume

    def _move(self, psi: Any, phi: Any, move: _Move) -> _Moved:
        self._require_one(traced=True)
        dtype, inputs = self.slope.dtype, (psi, phi)
        if all(layout.shapes == ((),) and layout.keys is None for layout in self.layouts):
            pair = jnp.broadcast_arrays(as_float(psi, "psi", dtype), as_float(phi, "phi", dtype))
            flat = [x[..., None] for x in pair]
        else:
            flat = [*map(partial(_like, dtype), inputs, self.layouts, ("psi", "phi"), strict=True)]
        moved = guarded(move, (self, *flat))
        if peek(moved.status) == Status.BAD_DENSITY:
            detail = "On the way from psi0, the parameters leave the model, or nodes= is too small."
            raise FitError(Status.BAD_DENSITY, moved, detail)
        return settle(moved, throw=True)

    def __repr__(self) -> str:
        return f"Orthogonal({self._obstacle() or ('local' if self.local else 'global')})"

    def summary(self) -> Summary:
        self._require_one()
        psi, phi = (
            labels(
                name.replace("params", root, 1) if layout.keys is None else name
                for name in layout.names
            )
            for layout, root in zip(self.layouts, ("psi", "phi"), strict=True)
        )
        shared = np.asarray(correlation(self.information)[0])[len(psi) :, : len(psi)]
        columns = {"phi": phi.repeat(len(psi)), "psi": np.tile(psi, len(phi))}
        table = Table(**columns, slope=np.ravel(self.slope), score_correlation=shared.ravel())
        reach = "at the reference point only" if self.local else "everywhere"
        return Summary("Orthogonal parameters", [f"lambda is orthogonal to psi {reach}."], table)


def _like(dtype: Any, tree: Any, layout: Layout, name: str) -> Any:
    flat, found = flatten(tree, name, dtype)
    if found.names != layout.names:
        raise ValueError(f"{name} must have the entries {layout.names}, got {found.names}.")
    return flat


def orthogonalize(
    logpdf: Callable,
    psi0: Any,
    phi0: Any,
    *,
    support: Any = None,
    local: bool = False,
    covariates: Any = None,
    sampler: Callable | None = None,
    key: Any = None,
    nodes: int | None = None,
    dtype: DTypeLike | None = None,
    throw: bool = True,
) -> Orthogonal:
    """Replace the nuisance parameter of `logpdf(psi, phi, y)` by one that is orthogonal to psi.

    It solves `d phi / d psi = -inv(i_phi,phi) i_phi,psi` from `psi0`. With several entries in psi
    the solution usually depends on the path, and the call then fails. `local` holds the slope at
    its value at `(psi0, phi0)`, which always works, and is orthogonal only there. Both parameters
    may be pytrees. The other arguments are those of `information`.

    >>> from jax.scipy.stats import gamma
    >>> logpdf = lambda shape, rate, y: gamma.logpdf(y, shape, scale=1 / rate)
    >>> o = ss.nuisance.orthogonalize(logpdf, 1.0, 1.0, support="positive", local=True)
    >>> print(o.to_orthogonal(1.5, 2.0).round(9))
    1.5
    """
    dtype = working_dtype(dtype)
    (psi, interest), (phi, nuisance) = flatten(psi0, "psi0", dtype), flatten(phi0, "phi0", dtype)
    theta, x = ravel([psi, phi]), read_rows(None, covariates, dtype)[1]
    law = Space(support, sampler, key, nodes).law(logpdf, (interest, nuisance), theta, x, FINE)
    found, law = refining(
        lambda law: guarded(_Reference(len(psi), bool(local)), (law, theta, x)), law
    )
    fields: Any = *found[:4], law, x, found.status, (interest, nuisance), bool(local)
    return settle_density(Orthogonal(*fields), throw)


class _Point(NamedTuple):
    psi: Array
    slope: Array
    information: Array
    mass: Array
    status: Array


@dataclass(frozen=True)
class _Reference:
    size: int
    local: bool

    @compiled_method
    def __call__(self, inputs: tuple) -> _Point:
        (law, theta, x), k = inputs, self.size
        information, mass, sound = law.total(theta, x)
        slope, flat = slope_of(information, k), jnp.array(True)
        scaled, spread = correlation(information)
        if k > 1 and not self.local:
            # Frobenius: moving along two entries of psi must commute.
            along = jnp.vstack([jnp.eye(k, dtype=theta.dtype), slope])
            bends = jacobian(lambda t: slope_of(law.total(t, x).information, k), theta, along)[1]
            twist = (bends - bends.T) * spread[k:, None] / (spread[:k] * spread[:k, None, None])
            flat = jnp.abs(twist) < _tolerance(law, theta.dtype) / spread.size / rows_of(x) ** 0.5
        regular = jnp.abs(inverse_root(scaled[k:, k:])).max() < jnp.finfo(theta.dtype).eps ** -0.35
        status = first_failure(
            (jnp.isfinite(theta), Status.BAD_INPUT),
            (sound, Status.BAD_DENSITY),
            (regular & jnp.isfinite(slope), Status.NOT_IDENTIFIED),
            (flat, Status.PATH_DEPENDENT),
        )
        return _Point(theta[:k], slope, information, mass, status)


class _Moved(NamedTuple):
    phi: Array
    volume: Array
    status: Array


@dataclass(frozen=True)
class _Move:
    back: bool  # from psi to psi0
    volume: bool = False

    @compiled_method
    def __call__(self, inputs: tuple[Orthogonal, Array, Array]) -> _Moved:
        o, psis, phis = inputs

        def one(point: tuple[Array, Array]) -> _Moved:
            psi, phi = point
            start, end = (psi, o.psi0) if self.back else (o.psi0, psi)
            if o.local:
                return _Moved(phi + o.slope @ (end - start), jnp.zeros_like(phi[0]), o.status)
            return self._solve(o, start, end, phi)

        moved = lax.map(one, (psis.reshape(-1, psis.shape[-1]), phis.reshape(-1, phis.shape[-1])))
        return _Moved(
            moved.phi.reshape(phis.shape), moved.volume.reshape(phis.shape[:-1]), moved.status.max()
        )

    def _solve(self, o: Orthogonal, start: Array, end: Array, phi: Array) -> _Moved:
        k = len(start)
        first = o.law.total(jnp.append(start, phi), o.covariates)
        scale = lax.stop_gradient(lax.rsqrt(jnp.diag(first.information)[k:]))
        # For several entries, two staircases to the same point must agree.
        stairs = np.tri(k + 1, k, -1, bool)
        routes = jnp.where(np.stack([stairs, stairs[:, ::-1]][: 1 + (k > 1)]), end, start)

        def leg(state: Array, corners: tuple[Array, Array]) -> tuple[Array, Array]:
            return _flow(
                partial(self._field, o, phi, scale, *corners), state, _tolerance(o.law, phi.dtype)
            )

        def follow(route: Array) -> tuple[Array, Array]:
            return lax.scan(leg, jnp.zeros(len(phi) + 1, phi.dtype), (route[:-1], route[1:]))

        states, solved = lax.map(follow, routes)
        gap = jnp.abs(states[0] - states[-1]) / (1 + jnp.abs(states[0]))
        status = first_failure(
            o.status,
            (first.sound & solved.all(), Status.BAD_DENSITY),
            (gap < _tolerance(o.law, phi.dtype), Status.PATH_DEPENDENT),
        )
        return _Moved(phi + scale * states[0, :-1], states[0, -1], status)

    def _field(
        self,
        o: Orthogonal,
        phi: Array,
        scale: Array,
        start: Array,
        end: Array,
        t: Array,
        state: Array,
    ) -> Array:
        """The rates of change of phi, in units of `scale`, and of the log volume."""

        def rate(u: Array) -> Array:
            found = o.law.total(
                jnp.append(start + t * (end - start), phi + scale * u), o.covariates
            )
            change = slope_of(found.information, len(start)) @ (end - start) / scale
            return jnp.where(found.sound, change, jnp.nan)

        if not self.volume:
            return jnp.append(rate(state[:-1]), jnp.zeros_like(t))
        change, slopes = jacobian(rate, state[:-1])
        return jnp.append(change, jnp.trace(slopes))


def _flow(field: Callable, state: Array, tolerance: float) -> tuple[Array, Array]:
    """The state at time one, and whether the solver got there."""
    accuracy = max(tolerance**2.4, 20 * float(jnp.finfo(state.dtype).eps))
    solution: Any = diffrax.diffeqsolve(
        diffrax.ODETerm(lambda t, state, _: field(jnp.asarray(t, state.dtype), state)),
        diffrax.Tsit5(),
        0.0,
        1.0,
        0.05,
        state,
        stepsize_controller=diffrax.PIDController(
            rtol=accuracy, atol=accuracy, dtmin=1e-7, force_dtmin=False
        ),
        adjoint=diffrax.DirectAdjoint(),
        max_steps=MOST_STEPS,
        throw=False,
    )
    return solution.ys[0], solution.result == diffrax.RESULTS.successful
