"""The one rule by which every solution is differentiated."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from sokolstat.core.linalg import conjugate_gradient


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def stationary(
    gradient: Callable[[Array, Any], Array], x: Array, free: Array, diagonal: Array, args: Any
) -> Array:
    """Return `x`, with the derivatives in `args` that keep `gradient(x, args)[free]` at zero.

    `diagonal` approximates that of the Hessian. The other entries of `x` stay where they are.
    """
    return x


@stationary.defjvp
def _stationary_jvp(gradient: Callable, primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    _, free, diagonal, args = primals
    # Higher derivatives must see x move. Reverse mode unwraps one checkpoint, and then strips
    # every custom rule that it can see from the body of a scan, the caller's included.
    x = jax.checkpoint(jax.checkpoint(partial(stationary, gradient)))(*primals)

    def hessian(direction: Array) -> Array:
        image = jax.jvp(lambda x: gradient(x, args), (x,), (jnp.where(free, direction, 0),))[1]
        return jnp.where(free, image, diagonal * direction)

    push = jax.jvp(partial(gradient, x), (args,), (tangents[3],))[1]
    return x, conjugate_gradient(hessian, jnp.where(free, -push, 0), diagonal)
