"""A linear least-squares problem, held as its rows or as their inner products.

The loss is `|y - X b|^2 / (2 n)`, the gradient of which is `gram @ b - X'y / n`.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax


class Rows(NamedTuple):
    x: Array
    y: Array
    squares: Array  # each column's mean square
    target: Array  # X'y / n

    @property
    def most(self) -> int:
        """A bound on the rank."""
        return min(self.x.shape)

    @property
    def magnitude(self) -> Array:
        return self.y @ self.y / len(self.y)

    def take(self, index: Array) -> Array:
        """Some columns, in the form that the next two methods want."""
        return jax.vmap(lambda j: lax.dynamic_index_in_dim(self.x, j, 1, False))(index)

    def cross(self, taken: Array, index: Array, first: int = 0) -> Array:
        """The inner products of the taken columns from the `first` on, with them all."""
        return taken[first:] @ taken.T / len(self.y)

    def pull(self, coefs: Array, taken: Array | None = None) -> Array:
        """The inner products of the residuals with every column."""
        return (self.y - coefs @ (self.x.T if taken is None else taken)) / len(self.y) @ self.x

    def mean_square(self, coefs: Array) -> Array:
        return jnp.mean((self.y - coefs @ self.x.T) ** 2, axis=-1)


class Moments(NamedTuple):
    gram: Array  # X'X / n
    magnitude: Array  # y'y / n
    squares: Array
    target: Array

    @property
    def most(self) -> int:
        return len(self.gram)

    def take(self, index: Array) -> Array:
        return self.gram.at[index].get(mode="promise_in_bounds")

    def cross(self, taken: Array, index: Array, first: int = 0) -> Array:
        return taken[first:].at[:, index].get(mode="promise_in_bounds")

    def pull(self, coefs: Array, taken: Array | None = None) -> Array:
        return self.target - coefs @ (self.gram if taken is None else taken)

    def mean_square(self, coefs: Array) -> Array:
        explained = jnp.sum(coefs * (self.target + self.pull(coefs)), axis=-1)
        return jnp.maximum(self.magnitude - explained, 0)


type Linear = Rows | Moments
