"""Powers whose derivatives stay finite where the base is zero or infinite, as in `(x / c) ** b`."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal


@jax.jit
def power(base: Array, exponent: Array) -> Array:
    zero, extreme = base == 0, ((base == 0) | (base == jnp.inf)) & (exponent != 0)
    limit = jnp.where(zero == (exponent > 0), jnp.zeros_like(base), jnp.inf)
    small = jnp.where(zero, base, 0)
    limit += jnp.where(exponent == 1, small, jnp.where(exponent == 2, small**2, 0))
    plain = jnp.where(extreme | zero, 1, base) ** exponent
    return jnp.where(extreme, limit, plain)


def with_safe_powers(jaxpr: Jaxpr) -> Jaxpr:
    """The same program, with `power` for each power whose exponent is not a whole constant."""

    def nested(x: Any) -> Any:
        if isinstance(x, ClosedJaxpr):
            return ClosedJaxpr(with_safe_powers(x.jaxpr), x.consts)
        return tuple(map(nested, x)) if type(x) is tuple else x

    def mend(equation: JaxprEqn) -> JaxprEqn:
        if equation.primitive.name in ("jit", "cond", "scan", "while"):
            return equation.replace(params={k: nested(v) for k, v in equation.params.items()})
        if equation.primitive is not lax.pow_p:
            return equation
        exponent, types = equation.invars[1], [x.aval for x in equation.invars]
        whole = isinstance(exponent, Literal) and (exponent.val % 1 == 0).all()
        if whole or not all(jnp.issubdtype(x.dtype, jnp.floating) for x in types):  # pyright: ignore
            return equation
        [call] = jax.make_jaxpr(lambda *args: power(*args))(*types).jaxpr.eqns
        return call.replace(invars=equation.invars, outvars=equation.outvars)

    return jaxpr.replace(eqns=[mend(equation) for equation in jaxpr.eqns])
