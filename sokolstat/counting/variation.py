"""The stochastic exponential, quadratic variation and compensators of paths on a grid.

Time runs along the last axis. Everything here is differentiable, and follows `jit` and `vmap`.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from sokolstat.core import frames
from sokolstat.core.options import count
from sokolstat.core.precision import as_float, require, working_dtype


def _read(value: Any, name: str, dtype: DTypeLike | None) -> Any:
    if np.ndim(value) == 2 and frames.columns(value, name) is not None:
        raise ValueError(
            f"{name} has its times as a last axis. Give one column, or frame.to_numpy().T."
        )
    value = as_float(value, name, working_dtype(dtype))
    require(value, name, np.isfinite, "finite")
    return value


def stochastic_exponential(
    path: Any, *, jumps: Any, continuous_variation: Any, dtype: DTypeLike | None = None
) -> Array:
    """`exp(M - M_0 - [M^c] / 2) prod (1 + dM) exp(-dM)`, which solves `dE = E_- dM` from one.

    Args:
        path: M at each time.
        jumps: the size of its jump at each time, or 0. The grid must hold every jump's time.
        continuous_variation: `[M^c]` at each time, or 0.

    >>> path, jumps = [0, 1, -2], [0, 1, -3]
    >>> print(ss.counting.stochastic_exponential(path, jumps=jumps, continuous_variation=0))
    [ 1.  2. -4.]
    """
    for name, other in {"jumps": jumps, "continuous_variation": continuous_variation}.items():
        frames.require_aligned(frames.index(path), "path", other, name)
    path, jumps = _read(path, "path", dtype), _read(jumps, "jumps", dtype)
    variation = _read(continuous_variation, "continuous_variation", dtype)
    if not path.ndim or any(x.ndim and x.shape[-1] != path.shape[-1] for x in (jumps, variation)):
        raise ValueError("path, jumps and continuous_variation must have the times as a last axis.")
    return _exponential(path, jumps, variation)


@jax.jit
def _exponential(path: Array, jumps: Array, variation: Array) -> Array:
    path, jumps = jnp.broadcast_arrays(path, jumps)
    jumps = jumps.at[..., 0].set(0)
    # In logarithms, since the product and the exponential may each overflow.
    factors = jnp.where(jumps == -1, 1, jnp.abs(1 + jumps))
    log = path - path[..., :1] - variation / 2 + jnp.cumsum(jnp.log(factors) - jumps, axis=-1)
    return jnp.exp(log) * jnp.cumprod(
        jnp.where(jumps == -1, 1 + jumps, jnp.sign(1 + jumps)), axis=-1
    )


def _stride(path: Any, depth: int | None) -> int:
    steps = path.shape[-1] - 1 if path.ndim else 0
    if steps < 1 or (depth is not None and steps % 2 ** count(depth, "depth", 0)):
        raise ValueError(f"The path's {steps} steps must be a positive multiple of 2 ** depth.")
    return 1 if depth is None else steps // 2**depth


@jax.jit
def _from_zero(increments: Array) -> Array:
    return jnp.cumsum(jnp.concatenate([jnp.zeros_like(increments[..., :1]), increments], -1), -1)


def quadratic_variation(
    path: Any, *, depth: int | None = None, dtype: DTypeLike | None = None
) -> Array:
    """The running sum of squared increments over `2 ** depth` equal spans; by default over all.

    As the depth grows it tends to the optional variation `[M]`. For the predictable one, give the
    conditional variance of an increment to `dyadic_compensator`.

    >>> print(ss.counting.quadratic_variation([0, 1, 3, 2, 2], depth=1))
    [ 0.  9. 10.]
    """
    path = _read(path, "path", dtype)
    path = path[..., :: _stride(path, depth)]
    return _from_zero((path[..., 1:] - path[..., :-1]) ** 2)


def dyadic_compensator(
    expected: Callable,
    path: Any,
    *,
    end: Any,
    depth: int | None = None,
    dtype: DTypeLike | None = None,
) -> Array:
    """The running sum of expected increments over `2 ** depth` equal spans from zero to `end`.

    As the depth grows it tends to the compensator.

    Args:
        expected: `expected(since, until, x)` is the mean increment, given that `path` is x then.
        path: a process that holds all of the past that matters.
    """
    path, end = _read(path, "path", dtype), _read(end, "end", dtype)
    known = path[..., :: _stride(path, depth)][..., :-1]
    times = end * np.linspace(0, 1, known.shape[-1] + 1, dtype=path.dtype)
    each = jnp.vectorize(lambda *args: jnp.asarray(expected(*args), path.dtype))
    return _from_zero(each(times[:-1], times[1:], known))
