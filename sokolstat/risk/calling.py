"""What the entry points share: reading a signal, and running a plan on it."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from sokolstat.core import frames
from sokolstat.core.devices import precise
from sokolstat.core.loops import is_traced
from sokolstat.core.precision import as_float, require
from sokolstat.core.status import Status, guarded, peek, settle
from sokolstat.risk.noise import Noise, read_noise


def read_signal(y: Any, name: str, dtype: Any = None) -> Any:
    """An array of any shape, in `dtype` or else in its own precision."""
    table = frames.columns(y, name)
    if table is not None:
        matrix = frames.matrix(table, name)
        for key, column in zip(table, matrix.T, strict=True):
            frames.require_complete(column, f"{name}[{key!r}]")
        y = matrix[:, 0] if len(getattr(y, "shape", ())) == 1 else matrix
    y = frames.as_numbers(y, name)
    if dtype is None:
        own = getattr(y, "dtype", np.dtype(float))
        narrow = jnp.issubdtype(own, jnp.floating) and own.itemsize <= 4
        dtype = jax.dtypes.canonicalize_dtype(np.float32 if narrow else np.float64)
    # A JAX array stays on its device.
    y = y if isinstance(y, jax.Array) and y.dtype == dtype else as_float(y, name, dtype)
    if not y.size:
        raise ValueError(f"{name} has no rows.")
    return y


def read_noisy(y: Any, name: str, sigma: Any, noise_cov: Any) -> tuple[Any, Noise]:
    """A signal and its noise, whose labels must agree if both have some."""
    frames.require_aligned(frames.index(y), name, sigma, "sigma")
    if np.ndim(sigma) == 2:
        frames.require_same_columns(frames.columns(y, name), sigma, "sigma")
    return (y := read_signal(y, name)), read_noise(y, sigma, noise_cov)


@partial(jax.jit, static_argnums=0)
@precise
def _compiled(plan: Callable, task: Any) -> Any:
    return plan(task)


def run[Result](plan: Callable[[Any], Result], task: Any, throw: bool, name: str = "y") -> Result:
    """Run a hashable plan on a task that starts with an estimator, or None, and then the signal."""
    if getattr(task[0], "mode", None) == "host":
        require(task[1], name, np.isfinite, "finite")
        result: Any = plan(task)
    else:
        result = guarded(plan, task) if is_traced(task) else _compiled(plan, task)
    if peek(result.status) == Status.BAD_INPUT and not is_traced(task):
        require(task[1].reshape(getattr(plan, "shape", -1)), name, np.isfinite, "finite")
        raise ValueError(
            f"The noise is lost in the rounding of {name}, which is {task[1].dtype}. Subtract its "
            "offset, or call ss.enable_x64() and pass float64."
        )
    return settle(result, throw=throw)
