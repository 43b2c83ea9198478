"""The matrix exponential, its derivative and its Gramian, from matrix products alone.

`jax.scipy.linalg.expm` rounds its number of squarings down, which loses up to half the digits,
and it is slower to compile and to differentiate.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from sokolstat.core.loops import repeat

MOST_SQUARINGS = 40
_TAYLOR = [1 / math.factorial(k) for k in range(17)]  # truncated at 3e-15 within the unit ball


class _Powers(NamedTuple):
    shift: Array
    first: Array
    second: Array
    third: Array
    fourth: Array

    @property
    def radius(self) -> Array:
        """Bounds the growth of high powers; far below the norm of a non-normal matrix."""
        return jnp.maximum(_norm(self.third) ** (1 / 3), _norm(self.fourth) ** (1 / 4))


def _norm(a: Array) -> Array:
    return jnp.abs(lax.stop_gradient(a)).sum(axis=1).max()


def _centred_powers(a: Array) -> _Powers:
    shift = lax.stop_gradient(jnp.trace(a)) / len(a)
    first = a - shift * jnp.eye(len(a), dtype=a.dtype)
    second = first @ first
    return _Powers(shift, first, second, second @ first, second @ second)


def _halvings(radius: Array) -> tuple[Array, Array]:
    """How often to halve `radius` to reach 1, and that factor: NaN past the limit."""
    count = jnp.ceil(jnp.log2(jnp.maximum(radius, 1)))
    feasible = count <= MOST_SQUARINGS
    return jnp.where(feasible, count, 0).astype(int), jnp.where(feasible, 0.5**count, jnp.nan)


def spread(a: Array) -> Array:
    """An upper bound on the distance of `a`'s eigenvalues from their mean."""
    return _centred_powers(a).radius


def expm_frechet(a: Array) -> tuple[Array, Callable[[Array], Array]]:
    """`exp(a)`, and the map from a direction to the derivative of `exp` along it."""
    powers = _centred_powers(a)
    squarings, scale = _halvings(powers.radius)
    shift, a1, a2, a3, a4 = powers
    c = [jnp.exp(shift * scale) * term * scale**k for k, term in enumerate(_TAYLOR)]
    eye = jnp.eye(len(a), dtype=a.dtype)

    # Horner's rule in a^4 (Paterson and Stockmeyer): degree 16 in six products.
    def cubic(k: int, x1: Array, x2: Array, x3: Array) -> Array:
        return c[k + 1] * x1 + c[k + 2] * x2 + c[k + 3] * x3

    horner = {12: c[12] * eye + cubic(12, a1, a2, a3) + c[16] * a4}
    for k in (8, 4, 0):
        horner[k] = c[k] * eye + cubic(k, a1, a2, a3) + horner[k + 4] @ a4

    def derivative(d1: Array) -> Array:
        d2 = d1 @ a1 + a1 @ d1
        d3 = d2 @ a1 + a2 @ d1
        d4 = d2 @ a2 + a2 @ d2
        d = cubic(12, d1, d2, d3) + c[16] * d4
        for k in (8, 4, 0):
            d = cubic(k, d1, d2, d3) + d @ a4 + horner[k + 4] @ d4
        return repeat(_square_with_derivative, MOST_SQUARINGS, squarings, (horner[0], d))[1]

    return repeat(lambda _, e: e @ e, MOST_SQUARINGS, squarings, horner[0]), derivative


def _square_with_derivative(_: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
    e, d = state
    return e @ e, d @ e + e @ d


def expm(a: Array) -> Array:
    """The exponential of a square matrix."""
    return expm_frechet(a)[0]


def gramian(a: Array, c: Array) -> Array:
    """The integral of `exp(s a) c exp(s a)'` over s in [0, 1], for symmetric `c`.

    A series covers a short interval, which is then doubled. Van Loan's block exponential holds
    `exp(-a)`, and overflows for long steps of a stable system.
    """
    doublings, scale = _halvings(2 * jnp.maximum(_norm(a), _norm(a.T)))
    short = scale * a

    def horner(k: Array, total: Array) -> Array:
        product = short @ total
        return c + (product + product.T) / (len(_TAYLOR) - k)

    def double(_: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        e, total = state
        return e @ e, total + e @ total @ e.T

    start = expm(short), scale * lax.fori_loop(0, len(_TAYLOR) - 1, horner, c)
    total = repeat(double, MOST_SQUARINGS, doublings, start)[1]
    return (total + total.T) / 2


def balance(a: Array) -> Array:
    """Powers of two `d` that even out the rows and columns of `a * d / d[:, None]`.

    This undoes a choice of units, which would otherwise add squarings and lose digits.
    """
    size = jnp.abs(lax.stop_gradient(a))
    coupling = jnp.where(jnp.eye(len(a), dtype=bool), 0, size)
    floor = jnp.where(jnp.diag(size).any(), jnp.diag(size).max(), size.max() + ~size.any())

    def improve(_: Array, d: Array) -> Array:
        scaled = coupling * d / d[:, None]
        return d * ((scaled.sum(axis=1) + floor) / (scaled.sum(axis=0) + floor)) ** 0.4

    return 2 ** jnp.round(jnp.log2(lax.fori_loop(0, 40, improve, jnp.ones(len(a), a.dtype))))


def is_stable(a: Array) -> Array:
    """Whether every eigenvalue has a negative real part, by more than rounding."""
    a = lax.stop_gradient(a)
    doublings = int(0.75 * jnp.finfo(a.dtype).nmant)
    return _norm(lax.fori_loop(0, doublings, lambda _, e: e @ e, expm(a / _norm(a)))) < 0.5
