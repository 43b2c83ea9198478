"""Ways to improve a start. The solver then finishes on the whole problem, and so does inference."""

from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
lazy import optax

from sokolstat.core.staging import Staged, call, stage
from sokolstat.core.status import Status, first_failure
from sokolstat.estimation.fitting import Task
from sokolstat.solvers import projection
from sokolstat.solvers.damped import Box, Limits, clip

SCREENING = 1e-3  # standard errors, to which rival starts are refined
PILOT_ROWS = 25_000


class Search(eqx.Module):
    """Variable projection, from the start alone or from random ones too."""

    key: Array | None
    count: int = eqx.field(static=True)
    linear: tuple[int, ...] = eqx.field(static=True)

    def __call__(self, task: Task) -> tuple[Array, Array]:
        start, box = clip(task.box, task.start), task.box
        problem = task.problem
        if self.linear:
            problem = problem._replace(noise=type(problem.noise)("squares", True))

        def refine(start: Array) -> tuple[Array, Array]:
            if self.linear:
                return projection.refine(problem.objective(len(start)), start, self.linear, box)
            limits = Limits(jnp.array(SCREENING, start.dtype), task.limits.steps)
            found = problem.minimise(start, box, limits, careful=False)
            return found.x, found.value if problem.kind != "nls" else _merit(problem, found.x)

        if self.key is None:
            best = refine(start)[0]
        else:
            starts = jnp.vstack([start, _scattered(self.key, self.count - 1, start, box)])
            best = projection.least(*lax.map(refine, starts))
        if not self.linear:
            return best, first_failure()
        holds = projection.is_linear(
            problem.mean, jnp.where(jnp.isfinite(best), best, start), self.linear
        )
        return best, first_failure((holds, Status.NOT_LINEAR))


def _merit(problem: Any, theta: Array) -> Array:
    """Robust fits with scales of their own are compared by those scales."""
    settled = problem.settled(theta)
    return problem.value(theta) if settled is problem else settled.scale


def _scattered(key: Array, count: int, start: Array, box: Box | None) -> Array:
    """Uniform between finite bounds; otherwise mostly within a factor of ten of the start."""
    first, second = jax.random.split(key)
    shape = count, len(start)
    spread = jax.random.normal(first, shape, start.dtype)
    spread *= jnp.geomspace(0.1, 2, count, dtype=start.dtype)[:, None]
    starts = jnp.where(start == 0, spread, start * jnp.exp(spread))
    if box is None:
        return starts
    width = box.upper - box.lower
    uniform = box.lower + width * jax.random.uniform(second, shape, start.dtype)
    return jnp.where(jnp.isfinite(width), uniform, clip(box, starts))


class Pilot(eqx.Module):
    """A fit to a few of very many rows, which saves about half of the passes over them all."""

    def __call__(self, task: Task) -> tuple[Array, Array]:
        rows = np.random.default_rng(0).integers(0, task.problem.rows, PILOT_ROWS)
        limits = Limits(jnp.array(SCREENING, task.start.dtype), task.limits.steps)
        found = task.problem.take(np.sort(rows)).minimise(
            task.start, task.box, limits, careful=False
        )
        return jnp.where(found.status == 0, found.x, task.start), first_failure()


class Guess(eqx.Module):
    """A self-starting curve's own start."""

    curve: Any = eqx.field(static=True)

    def __call__(self, task: Task) -> tuple[Array, Array]:
        problem = task.problem
        weights = problem.multiplicity() * (1 if problem.weights is None else problem.weights)
        guess = self.curve.guess(problem.x, problem.y, weights)
        return jnp.concatenate([x.ravel() for x in jax.tree.leaves(guess)]), first_failure()


class Descent(eqx.Module):
    """Steps of an optax optimiser, on all rows or on random batches."""

    initialise: Staged
    advance: Staged
    key: Array | None
    steps: Array
    batch_size: int | None = eqx.field(static=True)
    counts_rows: ClassVar[bool] = True  # so padding would change its steps

    @classmethod
    def of(cls, optimizer: Any, task: Task, key: Any, steps: int, size: int | None) -> Descent:
        """The optimiser is staged like any function, so that an equal one does not recompile."""
        problem, start = task.problem, task.start
        batch = (
            problem if size is None else jax.eval_shape(lambda: problem.take(np.zeros(size, int)))
        )
        state = jax.eval_shape(optimizer.init, start)
        advance = stage(lambda *args: _advance(optimizer, *args), call, batch, start, state)
        return cls(stage(optimizer.init, call, start), advance, key, np.int32(steps), size)  # pyright: ignore

    def __call__(self, task: Task) -> tuple[Array, Array]:
        problem, start = task.problem.mended(), clip(task.box, task.start)

        def step(index: Array, carry: tuple) -> tuple:
            batch = problem
            if self.batch_size is not None:
                key = jax.random.fold_in(self.key, index)  # pyright: ignore[reportArgumentType]
                batch = batch.take(jax.random.randint(key, (self.batch_size,), 0, batch.rows))
            theta, state = self.advance(batch, *carry)
            return clip(task.box, theta), state

        theta = lax.fori_loop(0, self.steps, step, (start, self.initialise(start)))[0]
        # A bad start is the solver's to report.
        sound = jnp.isfinite(theta).all() | ~jnp.isfinite(problem.value(start))
        return theta, first_failure((sound, Status.DIVERGED))


def _advance(optimizer: Any, batch: Any, theta: Array, state: Any) -> tuple[Array, Any]:
    def mean(theta: Array) -> Array:
        return batch.value(theta) / batch.rows

    value, grad = jax.value_and_grad(mean)(theta)
    update = optax.with_extra_args_support(optimizer).update
    move, state = update(grad, state, theta, value=value, grad=grad, value_fn=mean)
    return theta + move, state  # pyright: ignore[reportOperatorIssue]
