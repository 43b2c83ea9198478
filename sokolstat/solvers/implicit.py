"""The one rule by which every solution is differentiated."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from sokolstat.core.linalg import conjugate_gradient, hessian_columns, masked_inverse
from sokolstat.core.loops import choose


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def stationary(
    gradient: Callable[[Array, Any], Array],
    x: Array,
    free: Array,
    diagonal: Array | None,
    args: Any,
) -> Array:
    """Return `x`, with the derivatives in `args` that keep `gradient(x, args)[free]` at zero.

    The other entries of `x` stay where they are. Given a `diagonal` that approximates its own, the
    Hessian is never formed. Without one it is, and need not be symmetric.
    """
    return _batched_with(args, x)


def _batched_with(inputs: Any, value: Any) -> Any:
    """`value`, which `vmap` batches with the inputs, as it does its derivative in them."""
    flags = [(x != x).ravel()[:1].any() for x in jax.tree.leaves(inputs) if isinstance(x, Array)]
    return choose(jnp.array(flags).any(), value, value)


@stationary.defjvp
def _stationary_jvp(gradient: Callable, primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    _, free, diagonal, args = primals
    # Higher derivatives must see x move. Reverse mode unwraps one checkpoint, and then strips
    # every custom rule that it can see from the body of a scan, the caller's included.
    x = jax.checkpoint(jax.checkpoint(partial(stationary, gradient)))(*primals)

    push = jnp.where(free, jax.jvp(partial(gradient, x), (args,), (tangents[3],))[1], 0)
    if diagonal is None:
        matrix = hessian_columns(lambda x: gradient(x, args), x, jnp.eye(len(x), dtype=x.dtype))
        return x, -masked_inverse(matrix, free) @ push

    def hessian(direction: Array) -> Array:
        image = jax.jvp(lambda x: gradient(x, args), (x,), (jnp.where(free, direction, 0),))[1]
        return jnp.where(free, image, diagonal * direction)

    return x, conjugate_gradient(hessian, -push, diagonal)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def shortcut(function: Callable[..., Any], known: Any, *args: Any) -> Any:
    """`function(*args)`, whose value is `known`, so that only its derivatives need computing."""
    return _batched_with(args, known)


@shortcut.defjvp
def _shortcut_jvp(function: Callable, primals: tuple, tangents: tuple) -> tuple:
    return jax.jvp(function, primals[1:], tangents[1:])
