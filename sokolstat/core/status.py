"""How a fit fails: an exception when Python can see it, NaN and a status when it cannot."""

import enum
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name
from jax.core import Tracer

from sokolstat.core.devices import full_precision, partitioned
from sokolstat.core.loops import gate, is_traced, moving_parts

STATUS_TAG = "sokolstat status"  # by which `replicate` finds the fits in a traced program


class Status(enum.IntEnum):
    """The values of a result's `status`."""

    OK = 0
    BAD_INPUT = 1
    COLLINEAR = 2
    NOT_CONVERGED = 3
    NOT_IDENTIFIED = 4
    TOO_FEW_NODES = 5
    TOO_MANY_EDGES = 6
    BAD_START = 7
    NOT_LINEAR = 8
    NO_ROOT = 9
    TOO_FEW_ROWS = 10
    LOWER_MINIMUM = 11
    NOT_FINITE = 12
    NO_EFFECT = 13
    TOO_FEW_ATOMS = 14
    NOT_NATURAL = 15
    TOO_MANY_COLUMNS = 16
    ILL_CONDITIONED = 17
    BAD_DENSITY = 18
    PATH_DEPENDENT = 19
    TOO_MANY_TIES = 20
    EXPLODED = 21
    UNSTABLE = 22
    BAD_INTENSITY = 23
    BAD_BOUND = 24
    TOO_MANY_EVENTS = 25
    LOST_DIGITS = 26
    DIVERGED = 27

    @property
    def cause(self) -> str:
        return _CAUSES[self]


_CAUSES = {
    Status.OK: "The fit succeeded.",
    Status.BAD_INPUT: "An input is not finite, is constant or is out of range. "
    "Call the fit on it directly, outside any transformation, to learn which.",
    Status.COLLINEAR: "A column is a linear combination of others. Remove it.",
    Status.NOT_CONVERGED: "The solver did not converge. A minimiser may not exist: with small "
    "penalties or entries left free, use larger ones. In float32, use float64.",
    Status.NOT_IDENTIFIED: "The data do not determine the parameters: the curvature at the "
    "solution is singular. Use fewer free parameters, more rows or larger penalties.",
    Status.TOO_FEW_NODES: "The time steps vary too widely to interpolate between them. "
    "Raise nodes=, or split the series at its long gaps with groups=.",
    Status.TOO_MANY_EDGES: "The network has more entries than the search has room for. "
    "Raise capacity=, or use ss.ou.path.",
    Status.BAD_START: "The function or its derivatives are not finite at the start.",
    Status.NOT_LINEAR: "The model is not linear in the parameters named in linear=.",
    Status.NO_ROOT: "The equations have no root near the start and within the bounds.",
    Status.TOO_FEW_ROWS: "There are too few rows with weight for the parameters and the noise.",
    Status.LOWER_MINIMUM: "A refit found a lower minimum, so the fit is only a local one. Fit "
    "again with starts=.",
    Status.NOT_FINITE: "The function or its derivative is not finite at the data, or at a "
    "perturbed copy of them. Look for a division by zero, also in the unused branch of a where or "
    "maximum, and for a fit inside it that failed.",
    Status.NO_EFFECT: "Near the start, the parameters have no effect on the fit. Start elsewhere, "
    "or use grid= for parameters that are rounded.",
    Status.TOO_FEW_ATOMS: "The observations spread too widely for the prior's atoms. Raise "
    "capacity=, or check that the noise is not understated.",
    Status.NOT_NATURAL: "The family is not h(x) exp(eta x - A(eta)) in its first argument, eta.",
    Status.ILL_CONDITIONED: "At the smallest penalties, the columns in the fit are too nearly "
    "collinear to solve for. Use larger penalties, or add l2=. In float32, use float64.",
    Status.BAD_DENSITY: "The density does not integrate to one, or its score does not average "
    "zero. Check that it is normalised, that support= or the sampler is its own, and that its "
    "support does not move with the parameters. Large counts or sharp features need more nodes=.",
    Status.PATH_DEPENDENT: "The orthogonal parameter depends on the path that psi takes, so no "
    "global one exists. Use local=True.",
    Status.TOO_MANY_TIES: "So many pairs fail at the same recorded time that the bias could exceed "
    "the standard error. Record the times more finely.",
    Status.EXPLODED: "A path is not finite. Either the model explodes, or the step is too long for "
    "it, or a step left a function's domain: write sqrt(maximum(x, 0)) for sqrt(x).",
    Status.UNSTABLE: "The system is unstable with these variables held or left free, so it has no "
    "long-run mean. Ask for finite times.",
    Status.BAD_INTENSITY: "An intensity is negative or not a number.",
    Status.BAD_BOUND: "The total intensity exceeds its bound. Or the bound is infinite, holds for "
    "no time, or is so loose that ten million candidates in a row were rejected.",
    Status.TOO_MANY_EVENTS: "There are more events than there is room for, so the process may "
    "explode. If it does not, raise capacity= or shorten the window.",
    Status.LOST_DIGITS: "The weights of those who enter late are so much larger than the earlier "
    "ones that rounding would spoil the errors. Cap the weights. In float32, use float64.",
    Status.DIVERGED: "The optimiser's steps reached parameters where the function or its gradient "
    "is not finite. Lower its learning rate, or give bounds=.",
    Status.TOO_MANY_COLUMNS: "More columns enter the fit than there is room for. Raise capacity=, "
    "or use larger penalties.",
}


class FitError(RuntimeError):
    """A fit failed. `status` gives the cause, and `result` holds what had been computed."""

    def __init__(self, status: Status, result: Any, detail: str | None = None) -> None:
        super().__init__(status, result, detail)
        self.status, self.result, self.detail = status, result, detail

    def __str__(self) -> str:
        return self.detail or self.status.cause


def first_failure(*checks: Array | tuple[Array, Status]) -> Array:
    """The first failure among earlier statuses and pairs of a requirement and its status."""
    status = jnp.array(Status.OK, jnp.int32)
    for check in reversed(checks):
        code = jnp.where(jnp.all(check[0]), 0, int(check[1])) if isinstance(check, tuple) else check
        status = jnp.where(code == 0, status, code).astype(jnp.int32)
    return status


def peek(status: Array) -> Status | None:
    """The status, if Python can see it."""
    try:
        # Going through NumPy is several times quicker.
        return Status(int(status if isinstance(status, Tracer) else np.asarray(status)))
    except jax.errors.ConcretizationTypeError:
        return None


def growing[Tree](run: Callable[[int], Tree], size: int, limit: int, overflow: Status) -> Tree:
    """`run(size)`, doubling the size up to `limit` while Python sees it overflow."""
    while True:
        result: Any = run(min(size, limit))
        if size >= limit or peek(result.status) != overflow:
            return result
        size *= 2


def _is_float(leaf: Any) -> bool:
    return jnp.issubdtype(leaf.dtype, jnp.floating)


def _map_floats[Tree](function: Callable[[Array], Array], tree: Tree) -> Tree:
    return jax.tree.map(lambda leaf: function(leaf) if _is_float(leaf) else leaf, tree)


@jax.jit
def blank(result: Any) -> Any:
    """The result with NaN for its numbers if it failed."""
    return _map_floats(lambda leaf: jnp.where(result.status == 0, leaf, jnp.nan), result)


def guarded[Tree](compute: Callable[[Any], Tree], inputs: Any) -> Tree:
    """`compute(inputs)`, whose result has a `status`, with derivatives that respect failure.

    A failed fit has NaN estimates and derivatives when traced. Masked out, it adds zero to a
    shared gradient. `compute` is hashable, and compiled as a whole under a transformation.
    """
    with full_precision():
        traced = is_traced(inputs)
        result: Any = partitioned(partial(_compiled, compute) if traced else compute, inputs)
    if not is_traced(result.status):
        return result
    checkpoint_name(result.status, STATUS_TAG)
    return result if traced else blank(result)


def settle[Tree](result: Tree, *, throw: bool) -> Tree:
    """Raise or blank a result whose failure Python can see."""
    status = peek(result.status)  # pyright: ignore[reportAttributeAccessIssue]
    if status and throw:
        raise FitError(status, result)
    return blank(result) if status else result


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _guarded(compute: Callable, inputs: Any) -> Any:
    return blank(compute(inputs))


_compiled = jax.jit(_guarded, static_argnums=0)


@partial(_guarded.defjvp, symbolic_zeros=True)
def _guarded_jvp(compute: Callable, primals: tuple, tangents: tuple) -> tuple:
    # The inputs must be gated by a status that is known only afterwards, hence two runs.
    with full_precision():
        ok = compute(lax.stop_gradient(primals[0])).status == 0
    at, moving, rebuild = moving_parts(primals[0], tangents)

    def gated(values: dict[int, Array]) -> Any:
        open_ = {i: gate(ok, x) for i, x in values.items()}
        result = compute(rebuild(open_))
        # Zero in value, with every derivative non-zero, so that all orders get poisoned.
        probe = jnp.expm1(_motion(_projection(list(values.values()))))
        return _map_floats(lambda leaf: leaf + _poison(ok, probe, leaf), blank(result))

    with full_precision():
        return jax.jvp(gated, (at,), (moving,))


def _projection(leaves: list[Array]) -> Array:
    """Unequal weights keep a direction's entries from cancelling."""
    total, first = jnp.array(0.0), 2
    for x in leaves:
        weights = jnp.sqrt(first + jnp.arange(x.size, dtype=x.dtype)).reshape(x.shape)
        total, first = total + jnp.vdot(weights, x), first + x.size
    return total


@jax.custom_jvp
def _motion(x: Array) -> Array:
    """Zero, moving with `x`."""
    return jnp.where(x == x, jnp.zeros_like(x), 0)  # which `vmap` batches, as it does the tangent


@_motion.defjvp
def _motion_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    # An earlier failure's NaN tangent must become finite, or a mask's zero could not cancel it at
    # second order. Cotangents keep their NaN.
    def finite(_: Callable, x: Array) -> Array:
        return jnp.where(jnp.isnan(x), 1, x)

    tangent = lax.custom_linear_solve(lambda x: x, tangents[0], finite, lambda _, x: x)
    return _motion(*primals), tangent


def _poison(ok: Array, probe: Array, like: Array) -> Array:
    """Zero, unless a failed fit meets a non-zero (co)tangent. As a solve, it can be transposed."""

    def solve(_: Callable, x: Array) -> Array:
        return jnp.where(ok | (x == 0), jnp.zeros_like(x), jnp.nan)

    spread = jnp.broadcast_to(probe.astype(like.dtype), like.shape)
    return lax.custom_linear_solve(lambda x: x, spread, solve, symmetric=True)
