"""The exact lasso path of many columns, in rounds on a working set.

A round follows the path among the active columns and the likeliest candidates, then checks the
penalties that it passed against every column in one matrix product. It keeps the path as far as
that holds, and learns from the rest which candidates come next.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from sokolstat.core.status import Status, first_failure
from sokolstat.solvers import sweep
from sokolstat.solvers.implicit import stationary
from sokolstat.solvers.linear import Linear, Moments

# Each round costs the cube of its room for active columns, so the room grows in stages.
STAGES = (128, 320, 576, 1024, 2048)
CAPACITY = 1024
MOST_STALLS = 40
UNLIMITED = 2**30
AHEAD = 0.8  # of the last knot's level, where pulls are foreseen


class Lasso(NamedTuple):
    """The loss plus `level * sum(weights * |b|) + sum(l2 * b^2) / 2`."""

    loss: Linear
    weights: Array  # infinite for a column of zeros
    l2: Array


class Knots(NamedTuple):
    levels: Array
    changes: Array  # 1 where a column enters, -1 where it leaves, and 0 for padding
    columns: Array


class Path(NamedTuple):
    coefs: Array
    reached: Array  # for each level
    free: Array  # the unpenalised columns that are in the fit, even if at zero
    knots: Knots
    status: Array


class _Walk(NamedTuple):
    columns: Array  # the active columns, padded
    signs: Array
    gram: Array  # theirs, at unit length
    level: Array
    done: Array  # levels recorded
    priority: Array
    budget: Array  # of knots for the next round
    stalls: Array  # rounds since the level last fell
    error: Array  # the largest violation of optimality that was kept
    coefs: Array
    knots: Knots
    knot_count: Array


class _Course(NamedTuple):
    lasso: Lasso
    units: Array  # that bring each column to unit length
    weights: Array  # in those units
    levels: Array  # falling
    rows: Array  # where each is recorded
    tolerance: Array
    limit: Array  # on the violation of a point that is recorded


def stages(capacity: int, *smaller: int) -> list[int]:
    return [*(k for k in (*smaller, *STAGES) if 1.4 * k < capacity), capacity]


def _ceiling(dtype: jnp.dtype) -> float:
    """The level at which the walk starts, and the unpenalised columns enter."""
    return float(jnp.finfo(dtype).max) ** 0.5


class _Working(NamedTuple):
    """The active columns' slots, and then the candidates'."""

    columns: Array
    real: Array  # False for padding
    units: Array
    weights: Array
    taken: Array
    cross: Array  # the candidates' inner products with all of them


def _working_set(course: _Course, walk: _Walk, width: int) -> _Working:
    (loss, _, l2), k = course.lasso, len(walk.columns)
    active = jnp.where(walk.signs != 0, walk.columns, len(l2))
    eligible = jnp.isfinite(course.weights).at[active].set(False, mode="drop")
    candidates = lax.top_k(jnp.where(eligible, walk.priority, -jnp.inf), width)[1]
    index = jnp.concatenate([walk.columns, candidates.astype(int)])
    real = jnp.concatenate([walk.signs != 0, eligible[candidates]])
    units, taken = jnp.where(real, course.units[index], 0), loss.take(index)
    cross = loss.cross(taken, index, k) + jnp.eye(width, k + width, k, units.dtype) * l2[index]
    weights = jnp.where(real, course.weights[index], jnp.inf)
    return _Working(index, real, units, weights, taken, cross * units[k:, None] * units)


class _Check(NamedTuple):
    """Points of the working set's path, against every column."""

    levels: Array
    coefs: Array
    pulls: Array
    slack: Array  # by which an outsider may exceed its bound, as an insider's twin would
    errors: Array  # the violations of optimality within the working set
    outsiders: Array

    def ratios(self, course: _Course, row: Any) -> Array:
        """Each column's pull at one point, as a share of what it takes to enter."""
        huge = _ceiling(self.levels.dtype) ** 0.9
        level, weight = (jnp.minimum(1 / x, huge) for x in (self.levels[row], course.weights))
        return (jnp.abs(self.pulls[row]) - self.slack[row]) * level * weight

    def sound(self, course: _Course) -> Array:
        """Whether no outsider would have entered. At the start, some may still be waiting."""
        bounds = self.levels[:, None] * course.weights + self.slack[:, None]
        violated = ((jnp.abs(self.pulls) > bounds) & self.outsiders).any(axis=1)
        return ~violated | (self.levels == _ceiling(self.levels.dtype))


def _check(
    course: _Course, working: _Working, segments: sweep.Segments, turns: Array, levels: Array
) -> _Check:
    (loss, _, l2), (index, real, units, weights) = course.lasso, working[:4]
    signs = segments.signs[turns]
    values = jnp.where(
        signs != 0, segments.base[turns] - levels[:, None] * segments.slope[turns], 0
    )
    # At its knot, a coefficient is zero but for rounding. The last point lies past any knots.
    clear = (values * signs > 1e-2 * course.tolerance) | (weights == 0)
    coefs = jnp.where(clear.at[-1].set(True), values * units, 0)
    pulls = loss.pull(coefs, working.taken) * course.units
    inside = (pulls[:, index] - l2[index] * coefs * units) * real
    bounds = levels[:, None] * jnp.where(real, weights, 0)
    slips = jnp.where(signs != 0, jnp.abs(inside - bounds * signs), 0).max(axis=1)
    errors = jnp.maximum(slips, jnp.where(signs == 0, jnp.abs(inside) - bounds, 0).max(axis=1))
    outsiders = ~jnp.zeros(len(l2), bool).at[index].max(real)
    return _Check(levels, coefs, pulls, course.tolerance + 2 * errors, errors, outsiders)


def _priorities(course: _Course, check: _Check, first: Array, stop: Array) -> Array:
    """First come the columns wanted at a point that was not kept, then those soon to be."""

    def widen(row: Array, seen: Array) -> Array:
        return jnp.maximum(seen, check.ratios(course, row))

    seen = lax.fori_loop(first, stop, widen, check.ratios(course, -2))
    knot, zero = check.pulls[-2:]
    soon = jnp.abs(knot + (1 / AHEAD - 1) * zero) / (check.levels[-2] * course.weights)
    priority = jnp.where(seen > 1 - 1e-3, 1 + seen, jnp.fmax(seen, jnp.minimum(soon, 1.9)))
    # Copies of active columns are always about to enter, and never do.
    spent = (jnp.abs(zero) <= check.slack[-2]) & check.outsiders & (seen <= 1)
    return jnp.nan_to_num(jnp.where(spent, seen - 1, priority).astype(jnp.float32), nan=-1)


def _round(course: _Course, enough: Array, walk: _Walk) -> _Walk:
    loss, k, total = course.lasso.loss, len(walk.columns), len(course.levels)
    width, room, points = (128, 64, 30) if k <= STAGES[0] else (256, 160, 16)
    if isinstance(loss, Moments) and k <= STAGES[1]:  # checks are cheap, and candidates few
        width, room, points = 128, 96, 64
    points = min(points, total)

    working = _working_set(course, walk, width := min(width, len(course.units)))
    index, real, units, weights, _, cross = working
    signs = jnp.pad(walk.signs, (0, width))
    push = jnp.where(signs == 0, 0, weights) * signs
    swept = sweep.tableau(walk.gram, cross, loss.target[index] * units, push, real[:k])
    wanted = walk.done + jnp.arange(points)
    levels = course.levels[jnp.minimum(wanted, total - 1)]
    limits = jnp.minimum(walk.budget, room), enough, k + (enough <= k)
    span = walk.level, levels[-1]
    segments, last, end = sweep.follow(swept, signs, weights, span, limits, room, course.tolerance)

    # Check each level that was passed and the last knot, and continue the last line to zero.
    passed, top = (levels >= end) & (wanted < total), segments.top[last]
    turns = jnp.where(passed, (segments.top[1:] > levels[:, None]).sum(axis=1), last)
    turns, at = (
        jnp.hstack([turns, last, last]),
        jnp.hstack([jnp.where(passed, levels, top), top, 0]),
    )
    check = _check(course, working, segments, turns, at)

    # Any sound point is the solution there, but the levels must be recorded in order.
    sound = check.sound(course)
    count = jnp.cumprod(passed & sound[:points]).sum()
    beyond = sound[points] & (count == (passed & (levels >= top)).sum())
    row, moved = jnp.where(beyond, points, count - 1), beyond | (count > 0)
    kept = jnp.where(moved, turns[row], 0)
    level = jnp.where(moved, jnp.minimum(at[row], walk.level), walk.level)
    onward = (level < walk.level) | (count > 0) | (kept > 0) & (level == _ceiling(at.dtype))

    recording = jnp.arange(points) < count
    rows = jnp.where(recording, course.rows.at[wanted].get(mode="clip"), total)
    coefs = check.coefs[:points]
    steps = jnp.arange(1, room + 1)
    entered = jnp.abs(segments.signs[steps, segments.slot[1:]])
    knots = Knots(segments.top[1:], 2 * entered - 1, index[segments.slot[1:]])
    places = jnp.where(steps <= kept, walk.knot_count + steps - 1, len(walk.knots.levels))
    first = jnp.argsort(segments.signs[kept] == 0, stable=True)[:k]
    return _Walk(
        index[first],
        segments.signs[kept, first],
        jnp.block([[walk.gram, cross[:, :k].T], [cross]])[first][:, first],
        level,
        walk.done + jnp.cumprod(recording & (check.errors[:points] <= course.limit)).sum(),
        _priorities(course, check, count, passed.sum()),
        jnp.where(moved, UNLIMITED, jnp.maximum(last // 2, 1)),
        jnp.where(onward, 0, walk.stalls + 1),
        jnp.maximum(walk.error, jnp.where(recording, check.errors[:points], 0).max()),
        walk.coefs.at[rows[:, None], index].add(coefs, mode="drop"),
        jax.tree.map(lambda old, new: old.at[places].set(new, mode="drop"), walk.knots, knots),
        walk.knot_count + kept,
    )


@partial(jax.jit, static_argnames=("capacity", "complete", "knots"))
def solve(
    lasso: Lasso, levels: Array, enough: Array, *, capacity: int, complete: bool, knots: bool
) -> Path:
    """The minimiser at each level, in any order, without derivatives.

    The walk ends once `enough` columns are active. `complete` says that no more than `capacity`
    can be.
    """
    lasso, levels = lax.stop_gradient((lasso, levels))
    (loss, weights, l2), dtype = lasso, levels.dtype
    eps, size = float(jnp.finfo(dtype).eps), jnp.sqrt(loss.magnitude)
    units = jnp.where(loss.squares > 0, lax.rsqrt(loss.squares + l2), 1)
    rows = jnp.argsort(levels, descending=True)
    course = _Course(
        lasso, units, weights * units, levels[rows], rows, eps**0.75 * size, eps**0.4 * size
    )
    priority = jnp.where(weights == 0, jnp.inf, jnp.abs(loss.target) / weights)
    priority /= jnp.where(jnp.isfinite(priority), priority, 0).max()
    zero, room = jnp.array(0), (8 * capacity + 64 if knots else 1)
    walk = _Walk(
        jnp.zeros(0, int),
        jnp.zeros(0, dtype),
        jnp.zeros((0, 0), dtype),
        jnp.array(_ceiling(dtype), dtype),
        zero,
        jnp.nan_to_num(priority.astype(jnp.float32)),
        jnp.array(UNLIMITED),
        zero,
        jnp.zeros((), dtype),
        jnp.zeros((len(levels), len(units)), dtype),
        Knots(jnp.zeros(room, dtype), jnp.zeros(room, dtype), jnp.zeros(room, int)),
        zero,
    )

    def exact(walk: _Walk) -> Array:
        return (walk.stalls < MOST_STALLS) & (walk.error <= course.limit)

    def going(most: Array, walk: _Walk) -> Array:
        return exact(walk) & (walk.done < len(levels)) & (jnp.abs(walk.signs).sum() < most)

    for k in stages(capacity):
        extra = (0, k - len(walk.columns))
        index, signs, gram = (jnp.pad(x, extra) for x in walk[:3])
        most = jnp.minimum(enough, k + (complete and k == capacity))
        leave = most if k == capacity else jnp.minimum(most, k - 24)
        walk = walk._replace(columns=index, signs=signs, gram=gram)
        walk = lax.while_loop(partial(going, leave), partial(_round, course, most), walk)

    status = first_failure(
        (exact(walk) & ((walk.knot_count <= room) | (not knots)), Status.ILL_CONDITIONED),
        ((walk.done == len(levels)) | (enough <= capacity), Status.TOO_MANY_COLUMNS),
    )
    free = jnp.zeros(len(units), bool).at[walk.columns].max(walk.signs != 0) & (weights == 0)
    return Path(walk.coefs, jnp.argsort(rows) < walk.done, free, walk.knots, status)


def _gradient(coefs: Array, args: tuple[Lasso, Array, Array]) -> Array:
    (loss, weights, l2), level, signs = args
    return l2 * coefs - loss.pull(coefs) + level * jnp.where(signs == 0, 0, weights) * signs


def differentiable(lasso: Lasso, levels: Array, coefs: Array, free: Array) -> Array:
    """The solutions, with their derivatives in the problem and the levels."""
    diagonal = lax.stop_gradient(lasso.loss.squares + lasso.l2)
    diagonal = jnp.where(diagonal > 0, diagonal, 1)

    def one(level: Array, x: Array) -> Array:
        return stationary(_gradient, x, (x != 0) | free, diagonal, (lasso, level, jnp.sign(x)))

    return jax.vmap(one)(levels, coefs)
