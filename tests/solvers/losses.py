"""A least-squares loss for any model, to test the general solver and trace."""

from collections.abc import Callable
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp


class Dense(NamedTuple):
    matrix: jax.Array

    @property
    def diagonal(self):
        return jnp.diag(self.matrix)

    def __call__(self, direction):
        return self.matrix @ direction


class Squares(eqx.Module):
    """`|y - model(design @ x)|^2 / (2 n)`."""

    design: jax.Array
    y: jax.Array
    model: Callable = eqx.field(static=True, default=jnp.asarray)

    def fitted(self, x):
        return self.model(self.design @ x)

    def value(self, fitted):
        return jnp.mean((self.y - fitted) ** 2) / 2

    def value_and_grad(self, x):
        return jax.value_and_grad(lambda x: self.value(self.fitted(x)))(x)

    def metric(self, x):
        jacobian = jax.jacfwd(self.fitted)(x)
        return Dense(jacobian.T @ jacobian / len(self.y))

    @property
    def magnitude(self):
        return jnp.mean(self.y**2)
