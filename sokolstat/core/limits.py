"""Programs rewritten so that derivatives take their limits where a value is zero or infinite.

In `(x / c) ** b`, `exp(-b / x)` or `sqrt(d * x)` at x = 0, autodiff multiplies zero by infinity.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Jaxpr, JaxprEqn, Literal


@jax.jit
def power(base: Array, exponent: Array) -> Array:
    zero, extreme = base == 0, ((base == 0) | (base == jnp.inf)) & (exponent != 0)
    limit = jnp.where(zero == (exponent > 0), jnp.zeros_like(base), jnp.inf)
    small = jnp.where(zero, base, 0)
    limit += jnp.where(exponent == 1, small, jnp.where(exponent == 2, small**2, 0))
    plain = jnp.where(extreme | zero, 1, base) ** exponent
    return jnp.where(extreme, limit, plain)


@partial(jax.jit, static_argnums=0)
def _frozen_at_extremes(operation: Callable, *args: Array) -> Array:
    """The operation, as a constant wherever its own derivative is infinite."""
    value = operation(*lax.stop_gradient(args))
    extreme = ~jnp.isfinite(value) | sum(map(jnp.isinf, args)).astype(bool)  # pyright: ignore
    if operation is lax.sqrt:
        extreme |= value == 0
    if operation is lax.exp:  # second derivatives overflow long before the value does
        extreme |= value > jnp.finfo(value.dtype).max ** 0.45
    gated = (jnp.where(extreme, lax.stop_gradient(x), x) for x in args)
    return jnp.where(extreme, value, operation(*gated))


POWERS = {lax.pow_p: power}
EXTREMES = POWERS | {
    getattr(lax, f"{name}_p"): partial(_frozen_at_extremes, getattr(lax, name))
    for name in ("mul", "div", "exp", "log", "sqrt")
}


def rewritten(jaxpr: Jaxpr, rules: Mapping[Any, Callable]) -> Jaxpr:
    """The same program with these jitted functions in place of their primitives."""

    def nested(x: Any) -> Any:
        if isinstance(x, Jaxpr):
            return rewritten(x, rules)
        return tuple(map(nested, x)) if type(x) is tuple else x

    def mend(equation: JaxprEqn) -> JaxprEqn:
        if equation.primitive.name in ("jit", "cond"):
            return equation.replace(params={k: nested(v) for k, v in equation.params.items()})
        if equation.primitive not in rules:
            return equation
        last, types = equation.invars[-1], [x.aval for x in equation.invars]
        whole = isinstance(last, Literal) and not np.ndim(last.val) and float(last.val).is_integer()
        if whole or not all(jnp.issubdtype(x.dtype, jnp.floating) for x in types):  # pyright: ignore
            return equation
        rule = rules[equation.primitive]
        [call] = jax.make_jaxpr(lambda *args: rule(*args))(*types).eqns
        return call.replace(invars=equation.invars, outvars=equation.outvars)

    return jaxpr.replace(eqns=[mend(equation) for equation in jaxpr.eqns])
