"""The profile walk: how far each parameter can move before the refitted objective objects."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from sokolstat.core.status import Status, first_failure
from sokolstat.estimation.covariance import Recipe, covariance
from sokolstat.estimation.fitting import Outcome, Task, anchored
from sokolstat.estimation.problem import Frame
from sokolstat.estimation.rowwise import awake
from sokolstat.solvers import implicit
from sokolstat.solvers.damped import Box, Minimum

MOST_REFITS = 100
FAR = 1e6  # standard errors, beyond which an end is open


def full_box(task: Task) -> Box:
    infinite = jnp.full_like(task.start, jnp.inf)
    return Box(-infinite, infinite) if task.box is None else task.box


def pinned(box: Box, index: Any, values: Array) -> Box:
    return Box(*(jnp.asarray(bound).at[index].set(values) for bound in box))


def _units(task: Task, outcome: Outcome, recipe: Recipe) -> Array:
    """For each parameter, the rise in twice the objective that is one squared standard error.

    With a sandwich this rescales the profile, so that it holds under a wrong model too.
    """
    (basis, left), found = outcome.frame, outcome.covariance
    if task.box is not None and recipe.form.kind != "classical":
        held = ~basis.any(axis=0) & (task.box.lower < task.box.upper)
        freed = Frame(basis + jnp.diag(held), left + jnp.diag(held))
        basis, found = freed.basis, covariance(task.problem, outcome.theta, freed, recipe)
    naive, variance = ((basis @ x * basis).sum(axis=1) for x in (found.naive, found.inner))
    return jnp.where(naive != 0, variance / jnp.where(naive != 0, naive, 1), found.dispersion)


class _Walk(NamedTuple):
    last: Minimum  # the latest usable refit
    heading: Array  # of the other parameters, per unit of this one
    distance: Array  # to try next
    inside: Array
    outside: Array
    end: Array  # NaN until it is known
    crossed: Array  # the end is where the profile meets the cutoff
    lowest: Array
    refits: Array


def _walk(task: Task, outcome: Outcome, j: Array, unit: Array, side: Array, cutoff: Array) -> _Walk:
    theta, box, best = outcome.theta, full_box(task), outcome.totals.value
    problem = task.problem.settled(theta)
    eps, variance = jnp.finfo(theta.dtype).eps, outcome.cov[j, j]
    bound = jnp.where(side > 0, box.upper[j], box.lower[j])
    room = jnp.abs(bound - theta[j])
    reach = jnp.minimum(unit / jnp.abs(problem.gradient(theta)[j]), jnp.abs(theta[j]) + 1)
    reach = jnp.where(variance > 0, jnp.sqrt(variance), reach)

    if problem.kind == "nls":
        # Noise this near rounding leaves the profile straight, and too rough to walk.
        straight = unit < eps**1.2 * problem.objective(0).magnitude
    else:
        straight = unit == 0
    wald = jnp.clip(theta[j] + side * cutoff * jnp.sqrt(variance), box.lower[j], box.upper[j])

    def step(walk: _Walk) -> _Walk:
        distance = jnp.minimum(walk.distance, room)
        value = jnp.where(distance == room, bound, theta[j] + side * distance)
        start = walk.last.x + walk.heading * (value - walk.last.x[j])
        found = problem.minimise(start, pinned(box, j, value), task.limits, careful=True)
        tau = jnp.sqrt(jnp.maximum(2 * (found.value - best) / unit, 0))
        # However the refit ended, a low value proves that the point is inside.
        within = tau < cutoff
        usable = within | (found.status == 0) | (found.status == Status.NOT_IDENTIFIED)
        inside = jnp.where(within, distance, walk.inside)
        outside = jnp.where(within, walk.outside, distance)
        newton = distance + (cutoff - tau) * tau * unit / (side * problem.gradient(found.x)[j])
        bracketed = usable & (newton >= inside) & (newton <= outside)
        halfway = jnp.where(jnp.isinf(outside), jnp.inf, (inside + outside) / 2)
        following = jnp.minimum(jnp.where(bracketed, newton, halfway), 3 * distance)

        crossed = bracketed & (jnp.abs(tau - cutoff) < eps**0.4)
        cornered = outside - inside < eps**0.6 * reach
        end = jnp.select(
            [crossed, within & (distance == room), inside > FAR * reach, cornered],
            [theta[j] + side * newton, bound, side * jnp.inf, value],
            jnp.nan,
        )
        heading = (found.x - walk.last.x) / (value - walk.last.x[j])
        heading = jnp.where(usable & jnp.isfinite(heading), heading, 0)
        last = jax.tree.map(partial(jnp.where, usable), found, walk.last)
        lowest = jnp.fmin(walk.lowest, found.value)
        return _Walk(
            last, heading, following, inside, outside, end, crossed, lowest, walk.refits + 1
        )

    count, zero = jnp.array(0), jnp.zeros_like(best)
    walk = _Walk(
        last=Minimum(theta, best, outcome.frame.basis, count, outcome.status, None),
        heading=jnp.where(variance > 0, outcome.cov[j] / variance, 0),
        distance=cutoff * reach / 2,
        inside=zero,
        outside=zero + jnp.inf,
        end=jnp.where((room == 0) | straight, wald, jnp.nan),
        crossed=jnp.array(False),
        lowest=best,
        refits=count,
    )
    going = outcome.status == 0
    return lax.while_loop(lambda w: going & jnp.isnan(w.end) & (w.refits < MOST_REFITS), step, walk)


def _conditions(move: Array, args: tuple) -> Array:
    """The others are at their best, and the objective has risen to its cutoff."""
    problem, anchor, root, heading, j, level, unit = args
    theta = anchor + root @ move + heading * move[j]
    problem = awake(problem, theta)
    return (root.T @ problem.gradient(theta)).at[j].set((problem.value(theta) - level) / unit)


def ends(task: Task, outcome: Outcome, recipe: Recipe, cutoff: Array) -> tuple[Array, Array]:
    """Each parameter's lower and upper end, and a status."""
    theta, box = outcome.theta, full_box(task)
    problem, units = task.problem.settled(theta), _units(task, outcome, recipe)

    def end(item: tuple[Array, Array]) -> tuple[Array, Array]:
        j, side = item
        walk = _walk(*lax.stop_gradient((task, outcome, j, units[j])), side, cutoff)
        smooth = walk.crossed & (walk.last.status == 0)
        x, root = (jnp.where(smooth, a, b) for a, b in ((walk.last.x, theta), (walk.last.root, 0)))
        x = lax.stop_gradient(x)
        free = smooth & root.any(axis=0).at[j].set(True)
        heading = jnp.zeros_like(x).at[j].set(walk.distance)
        level = outcome.totals.value + units[j] * cutoff**2 / 2
        args = problem, anchored(x, box, free), root, heading, j, level, lax.stop_gradient(units[j])
        move = implicit.stationary(_conditions, jnp.zeros_like(x), free, None, args)
        bound = jnp.where(side > 0, box.upper[j], box.lower[j])
        return jnp.where(walk.end == bound, bound, walk.end + heading[j] * move[j]), walk.lowest

    sides = jnp.repeat(jnp.array([-1, 1], theta.dtype), len(theta))
    found, lowest = lax.map(end, (jnp.tile(jnp.arange(len(theta)), 2), sides))
    slack = 1e-4 * units.max() + jnp.finfo(theta.dtype).eps ** 0.7 * jnp.abs(outcome.totals.value)
    status = first_failure(
        (lowest >= outcome.totals.value - slack, Status.LOWER_MINIMUM),
        (~jnp.isnan(found), Status.NOT_CONVERGED),
    )
    return found.reshape(2, -1), status
