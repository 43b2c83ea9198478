"""Functions of symmetric matrices, with derivatives that hold at repeated eigenvalues."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from sokolstat.core.devices import precise
from sokolstat.core.loops import is_traced
from sokolstat.core.precision import require
from sokolstat.risk.calling import read_signal
from sokolstat.solvers.implicit import shortcut


def _read(matrix: Any) -> Any:
    matrix = read_signal(matrix, "matrix")
    if matrix.ndim != 2 or matrix.shape[0] != matrix.shape[1]:
        raise ValueError(f"matrix must be square, got shape {matrix.shape}.")
    slack = float(np.finfo(matrix.dtype).eps) ** 0.4
    require(
        matrix,
        "matrix",
        lambda a: np.abs(a - a.T) <= slack * np.abs(a).max(),
        "finite and symmetric",
    )
    return (matrix + matrix.T) / 2


def _of_definite(function: Callable, matrix: Any, *args: Any) -> Array:
    result = function(matrix := _read(matrix), *args)
    if not is_traced(result) and not np.isfinite(result).all():
        require(matrix, "matrix", lambda a: np.linalg.eigvalsh(a)[0] > 0, "positive definite")
    return result


def spectral(function: Callable, matrix: Array) -> Array:
    """The function applied to the eigenvalues. It has no derivatives."""
    values, vectors = jnp.linalg.eigh(lax.stop_gradient(matrix))
    result = vectors * function(values) @ vectors.T
    return (result + result.T) / 2


def exp_differences(values: Array) -> Array:
    """`(exp(a) - exp(b)) / (a - b)` for all pairs."""
    gaps = jnp.abs(values[:, None] - values)
    ratios = jnp.where(gaps == 0, 1, -jnp.expm1(-gaps) / jnp.where(gaps == 0, 1, gaps))
    return jnp.exp(jnp.maximum(values[:, None], values)) * ratios


def _series(matrix: Array) -> Array:
    """The exponential by products alone, for its derivatives; exact to a spread of about 100.

    A fixed number of squarings needs no branch, which could not be transposed under `vmap`.
    """
    eye, centre = jnp.eye(len(matrix), dtype=matrix.dtype), jnp.trace(matrix) / len(matrix)
    small, orders = (matrix - centre * eye) / 2**8, jnp.arange(10, 0, -1, dtype=matrix.dtype)
    rise = lax.scan(lambda rise, k: (small @ (eye + rise) / k, None), 0 * eye, orders)[0]
    rise = lax.scan(lambda rise, _: (2 * rise + rise @ rise, None), rise, length=8)[0]
    return jnp.exp(centre) * (eye + rise)


@jax.jit
@precise
def exp(matrix: Array) -> Array:
    return shortcut(_series, spectral(jnp.exp, matrix), matrix)


@jax.custom_jvp
def log(matrix: Array) -> Array:
    return spectral(jnp.log, matrix)


@log.defjvp
def _log_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    """The inverse of the exponential's derivative. As a solve, it has derivatives of its own."""
    result = jax.checkpoint(jax.checkpoint(log))(*primals)
    values, vectors = jnp.linalg.eigh(lax.stop_gradient(result))

    def solve(_: Callable, change: Array) -> Array:
        return vectors @ (vectors.T @ change @ vectors / exp_differences(values)) @ vectors.T

    def forward(change: Array) -> Array:
        return jax.jvp(_series, (result,), (change,))[1]

    return result, lax.custom_linear_solve(forward, tangents[0], solve, symmetric=True)


_log = jax.jit(precise(log))


@jax.jit
@precise
def _power(matrix: Array, power: Array) -> Array:
    known = spectral(lambda values: jnp.exp(lax.stop_gradient(power) * jnp.log(values)), matrix)
    return shortcut(lambda matrix, power: exp(power * log(matrix)), known, matrix, power)


def matrix_exp(matrix: Any) -> Array:
    """The exponential of a symmetric matrix, in its own precision."""
    return exp(_read(matrix))


def matrix_log(matrix: Any) -> Array:
    """The logarithm of a symmetric positive definite matrix.

    >>> import jax, jax.numpy as jnp
    >>> print(jax.grad(lambda a: jnp.trace(ss.nuisance.matrix_log(a)))(2 * jnp.eye(2)).round(9))
    [[0.5 0. ]
     [0.  0.5]]
    """
    return _of_definite(_log, matrix)


def matrix_power(matrix: Any, power: Any) -> Array:
    """Any real power of a symmetric positive definite matrix. It is differentiable in both."""
    if np.ndim(power):
        raise ValueError(f"power must be one number, got shape {np.shape(power)}.")
    return _of_definite(_power, matrix, power)
