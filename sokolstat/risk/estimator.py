"""A user's estimator as a map of flat vectors, whether or not JAX can trace it."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal

import equinox as eqx
import jax
import numpy as np
from jax import Array
from jax.extend.core import jaxpr_as_fun

from sokolstat.core.dependence import equations
from sokolstat.core.devices import chunk, on_cpu
from sokolstat.core.loops import is_traced, mapped, progress_bar
from sokolstat.core.precision import as_float
from sokolstat.core.staging import Program, Staged, stage

ROOM = 2**19  # numbers in the largest array of a batch of evaluations

# How an estimator can be differentiated, if it can be traced.
type Mode = Literal["forward", "reverse", "none", "host"]


@dataclass(frozen=True)
class _Flat:
    """Calls `function(y)`, or `function(params, y)`, on a flat `y`."""

    shape: tuple[int, ...]

    def __call__(self, function: Callable, params: Any, y: Any) -> Any:
        data = y.reshape(self.shape)
        result = function(data) if params is None else function(params, data)
        fitted = as_float(getattr(result, "fitted", result), "The estimator's result", y.dtype)
        if fitted.shape != self.shape:
            raise ValueError(
                f"The estimator must return the fitted mean, shaped {self.shape} like y, but "
                f"returned shape {fitted.shape}."
            )
        return fitted.reshape(-1)


class Estimator(eqx.Module):
    function: Any  # of (params, y)
    params: Any
    mode: Mode = eqx.field(static=True)
    room: int = eqx.field(static=True)  # the evaluations to run at once

    def __call__(self, y: Array) -> Array:
        if isinstance(self.function, Staged):
            return self.function(self.params, y, quick=True)
        return self.function(self.params, y)

    @property
    def differentiable(self) -> bool:
        return self.mode in ("forward", "reverse")

    def at(self, params: Any) -> Estimator:
        return replace(self, params=params)

    def slopes(self, y: Array, lefts: Array, right: Array) -> tuple[Array, Array]:
        """The fit, and `lefts @ jacobian @ right` on its last axis."""
        if self.mode == "forward":
            value, change = jax.jvp(self, (y,), (right,))
            return value, change @ lefts.T
        value, pull = jax.vjp(self, y)
        return value, jax.vmap(pull)(lefts)[0] @ right

    def image(self, y: Array, direction: Array) -> Array:
        """The Jacobian, or else its transpose, times a direction."""
        if self.mode == "forward":
            return jax.jvp(self, (y,), (direction,))[1]
        return jax.vjp(self, y)[1](direction)[0]

    def each(self, work: Callable[[Estimator, Any], Any], items: Any, cost: int = 1) -> Any:
        """`work(self, item)` for every item, which holds `cost` evaluations, in bounded memory."""
        count = len(jax.tree.leaves(items)[0])
        if self.mode == "host":
            results = [work(self, jax.tree.map(lambda x, i=i: x[i], items)) for i in range(count)]
            return jax.tree.map(lambda *leaves: np.stack(leaves), *results)
        batch = min(max(self.room // cost, 1), count)
        inner = replace(self, room=self.room // batch)
        return mapped(jax.checkpoint(lambda item: work(inner, item)), items, batch)


class _Host:
    """A function outside JAX. It gets NumPy arrays, and Python numbers as parameters."""

    def __init__(self, function: Callable, flat: _Flat) -> None:
        self.function, self.flat = function, flat
        self.progress = progress_bar("refits")

    def __call__(self, params: Any, y: Array) -> Any:
        self.progress.update()
        params = jax.tree.map(lambda x: np.array(x) if np.ndim(x) else x.item(), params)
        try:
            return np.array(self.flat(self.function, params, np.array(y)))  # it may reuse a buffer
        except AttributeError as error:
            error.add_note(
                "The estimator is given a NumPy array, even if y is a series or a frame."
            )
            raise


def read_estimator(function: Any, y: Any, params: Any = None) -> Estimator:
    if not callable(function):
        raise ValueError(f"The first argument must be a function, got {type(function).__name__}.")
    flat = _Flat(y.shape)
    try:
        staged = stage(function, flat, params, jax.ShapeDtypeStruct((y.size,), y.dtype))
    except Exception:  # a fault of the function's own recurs when it is called directly
        if is_traced(y, params):
            raise
        return Estimator(_Host(function, flat), params, "host", 1)
    return Estimator(staged, params, *_survey(staged.origin.program))


@functools.lru_cache(256)
def _survey(program: Program) -> tuple[Mode, int]:
    steps, inputs = list(equations(program.jaxpr)), [x.aval for x in program.jaxpr.invars]
    names = {step.primitive.name for step in steps}
    run = jaxpr_as_fun(program.jaxpr)

    def forward(*args: Any) -> Any:
        return jax.jvp(lambda y: run(*args[:-1], y), args[-1:], args[-1:])

    try:
        derived = {e.primitive.name for e in equations(jax.make_jaxpr(forward)(*inputs))}
    except Exception:  # a callback, or a primitive without a rule
        return "none", 1
    sizes = [getattr(x.aval, "size", 1) for step in steps for x in step.outvars]
    # A batch of loops runs as long as the slowest and takes every branch; only a GPU gains by it.
    alone = "while" in names and on_cpu()
    room = 1 if alone else max(max(ROOM, chunk()) // max([1, *sizes]), 1)
    return "reverse" if "custom_lin" in derived else "forward", room
