"""The classical covariance and the sandwich, for every kind of fit."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from sokolstat.core.devices import replicated, shards
from sokolstat.core.linalg import hessian_columns, masked_inverse, positive_part, product
from sokolstat.core.loops import repeat
from sokolstat.core.options import require_room
from sokolstat.core.padding import extended
from sokolstat.core.staging import Staged
from sokolstat.estimation.least_squares import LeastSquares
from sokolstat.estimation.problem import Frame, Problem
from sokolstat.estimation.rowwise import Rowwise, awake

KINDS = ("HC0", "HC1", "HC2", "HC3", "HAC", "classical", "OPG")
MOST_LAGS = 64  # of sharded rows, for derivatives


@jax.tree_util.register_static
@dataclass(frozen=True)
class Form:
    kind: str
    bread: str  # "hessian", "gauss_newton" or "information"
    room: tuple[int, ...] = ()  # for the sums of each way of clustering; by default the rows


class Recipe(NamedTuple):
    form: Form
    clusters: tuple[Array, ...] = ()  # codes; for two ways, also those of their pairs
    lag: Array | None = None
    information: Staged | None = None

    def padded(self, size: int) -> Recipe:
        longer = (x if len(x) == size else extended(x, size) for x in self.clusters)
        return self._replace(clusters=tuple(longer))


class Covariance(NamedTuple):
    """In the coordinates of a frame."""

    inner: Array
    naive: Array  # the inverse of the bread
    dispersion: Array  # the classical factor between the two
    df: Array  # of Student's t; infinite for the normal
    parameters: Array  # free ones, or their effective number under a ridge

    def matrix(self, basis: Array) -> Array:
        full = product(product(basis, self.inner), basis.T)
        return (full + full.T) / 2


def default_recipe(problem: Problem) -> Recipe:
    if problem.kind == "nls":
        return Recipe(Form("classical", "gauss_newton"))
    return Recipe(Form("classical" if problem.kind == "mle" else "HC0", "hessian"))


def bread(problem: Any, theta: Array, frame: Frame, recipe: Recipe) -> Array:
    if recipe.information is not None:
        return problem.information(recipe.information, theta, frame)
    if recipe.form.bread == "gauss_newton":
        return problem.gauss_newton(theta, frame)
    return frame.left.T @ hessian_columns(problem.gradient, theta, frame.basis)


def plain(problem: Problem, value: Array, frame: Frame) -> Covariance:
    """The classical covariance of least squares or a likelihood, in the frame that whitens it."""
    free = frame.basis.any(axis=0).astype(value.dtype)
    dispersion, df = _dispersion(problem, 2 * value, free.sum())
    return Covariance(dispersion * jnp.diag(free), jnp.diag(free), dispersion, df, free.sum())


def _dispersion(problem: Problem, squares: Array, parameters: Array) -> tuple[Array, Array]:
    if not isinstance(problem, LeastSquares) or (
        problem.noise.known and problem.noise.loss == "squares"
    ):
        return jnp.ones_like(squares), jnp.full_like(squares, jnp.inf)
    spare = problem.observed().sum() - parameters
    return jnp.maximum(squares, 0) / spare, spare


def covariance(
    problem: Problem, theta: Array, frame: Frame, recipe: Recipe, naive: Array | None = None
) -> Covariance:
    """The covariance that `recipe` describes. `naive` is the inverse of its bread, if known."""
    theta, frame = replicated((theta, frame))
    problem, kind = awake(problem.settled(theta), theta), recipe.form.kind
    free = frame.basis.any(axis=0)
    parameters, squares, flatness = free.sum(dtype=theta.dtype), jnp.zeros((), theta.dtype), 1.0
    if isinstance(problem, LeastSquares):
        squares, flatness = _huber_moments(problem, theta, parameters)
        expected = flatness * problem.gram(theta, frame) + problem.penalty(frame)
        if problem.ridge is not None:
            parameters -= jnp.vdot(masked_inverse(expected, free), problem.penalty(frame))
    dispersion, df = _dispersion(problem, squares, parameters)

    if kind == "classical" and isinstance(problem, LeastSquares):
        hessian = recipe.form.bread == "hessian"
        curvature = bread(problem, theta, frame, recipe) if hessian else expected  # pyright: ignore
        naive = masked_inverse(curvature, free)
        inner = dispersion * naive @ (curvature - problem.penalty(frame)) @ naive
        return Covariance(inner, naive, dispersion, df, parameters)

    if naive is None:
        naive = masked_inverse(bread(problem, theta, frame, recipe), free)
    if kind == "classical":
        return Covariance(naive, naive, dispersion, df, parameters)
    meat, clusters = _meat(problem, theta, frame, recipe)
    if kind == "OPG":
        return Covariance(masked_inverse(meat, free), naive, dispersion, df, parameters)
    if kind == "HC1":
        count = problem.observed().sum(dtype=theta.dtype)
        meat *= (count - bool(recipe.clusters)) / (count - parameters)
    inner = naive @ meat @ naive.T
    if len(recipe.clusters) > 1:
        inner = positive_part(inner)
    return Covariance(
        inner, naive, dispersion, df if clusters is None else clusters - 1, parameters
    )


def _huber_moments(problem: LeastSquares, theta: Array, parameters: Array) -> tuple[Array, Array]:
    """Huber's corrected sum of squares, and the loss's mean curvature: RSS and one if plain."""
    counts = problem.multiplicity()
    pull, bend = problem.influence_function(problem.residuals(theta))
    count, flatness = counts.sum(), (counts * bend).sum() / counts.sum()
    variance = (counts * (bend - flatness) ** 2).sum() / jnp.maximum(count - 1, 1)
    correction = 1 + parameters * variance / (count * flatness**2)
    return correction**2 * (counts * pull**2).sum() / flatness, flatness


def _scores(problem: Problem, theta: Array, frame: Frame) -> Array:
    size = problem.rows * len(theta) // shards(problem)
    require_room(size, "The rows' scores", '"HC0" without clusters needs only their sums.')
    return problem.scores(theta) @ frame.left


def left_out(problem: Problem, theta: Array, frame: Frame, recipe: Recipe) -> tuple[Array, Array]:
    """The scores in the frame as if each row had been left out, and the leverages."""
    scores = _scores(problem := awake(problem, theta), theta, frame)
    if isinstance(problem, Rowwise):
        return problem.leave_out(theta, frame, scores, recipe.information)
    return problem.leave_out(theta, frame, scores)


def _meat(problem: Problem, theta: Array, frame: Frame, recipe: Recipe) -> tuple:
    """The covariance of the summed scores, and the smallest number of clusters."""
    kind = recipe.form.kind
    if isinstance(problem, Rowwise) and kind in ("HC0", "HC1", "OPG") and not recipe.clusters:
        return problem.summed(lambda scores: (x := scores @ frame.left).T @ x, theta), None
    scores = _scores(problem, theta, frame)
    if kind in ("HC2", "HC3"):
        jackknifed, leverage = left_out(problem, theta, frame, recipe)
        cross = (scores if kind == "HC2" else jackknifed).T @ jackknifed
        alone = leverage.max() > 1 - jnp.finfo(theta.dtype).eps ** 0.5
        return jnp.where(alone, jnp.nan, (cross + cross.T) / 2), None
    if recipe.lag is not None:
        return (_by_lags if shards(scores) > 1 else _by_windows)(scores, recipe.lag), None
    if not recipe.clusters:
        return scores.T @ scores, None

    def clustered(codes: Array, room: int) -> tuple[Array, Array]:
        sums = jax.ops.segment_sum(scores, codes, room)
        sizes = jax.ops.segment_sum(problem.observed().astype(theta.dtype), codes, room)
        count = (sizes > 0).sum(dtype=theta.dtype)
        return count / (count - 1) * sums.T @ sums, count

    rooms = recipe.form.room or [len(scores)] * len(recipe.clusters)
    meats, counts = zip(*map(clustered, recipe.clusters, rooms, strict=True), strict=True)
    return sum(meats[:2]) - sum(meats[2:]), jnp.stack(counts).min()


def _by_windows(scores: Array, lag: Array) -> Array:
    """Bartlett's weights are those of the squared sums over all windows of lag + 1 rows."""
    running, rows = jnp.pad(jnp.cumsum(scores, axis=0), ((1, 0), (0, 0))), len(scores)
    ends = jnp.arange(1, rows + 1)
    inside = running[1:] - running[jnp.maximum(ends - lag - 1, 0)]
    past = jnp.where((ends >= rows - lag)[:, None], running[-1] - running[1:], 0)
    return (inside.T @ inside + past.T @ past) / (lag + 1).astype(scores.dtype)


def _by_lags(scores: Array, lag: Array) -> Array:
    """The same with a pass for each lag, in which neighbouring devices trade one row."""
    half = scores.T @ repeat(_add_lag, MOST_LAGS, lag, (scores, scores / 2), lag)[1]
    return half + half.T


def _add_lag(step: Array, state: tuple[Array, Array], lag: Array) -> tuple[Array, Array]:
    shifted = jnp.roll(state[0], 1, axis=0) * (jnp.arange(len(state[0])) > 0)[:, None]
    return shifted, state[1] + shifted * (lag - step).astype(shifted.dtype) / (lag + 1)
