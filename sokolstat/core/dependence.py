"""Which inputs each output of a function can depend on, read from its program.

Unlike a derivative at a few points, this sees thresholds and branches that are rarely taken. An
operation that it does not know ties every output to every input, so no dependence is missed.
"""

import abc
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, cast

import jax
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal, jaxpr_as_fun, jaxprs_in_params

from sokolstat.core.loops import is_traced

ELEMENTWISE = frozenset(
    """abs acos acosh add add_any and asin asinh atan atan2 atanh bessel_i0e bessel_i1e cbrt ceil
    clamp complex convert_element_type copy cos cosh digamma div eq erf erf_inv erfc exp exp2 expm1
    floor ge gt igamma igammac imag integer_pow is_finite le lgamma log log1p logistic lt max min
    mul ne neg not or pow real rem round rsqrt select_n sign sin sinh sqrt square stop_gradient sub
    tan tanh xor""".split()  # noqa: SIM905
)
# These move or add up entries. The slice picks the operands that are not positions.
REARRANGING = dict.fromkeys(
    """broadcast_in_dim concatenate cumsum pad reshape rev slice split squeeze stack tile transpose
    unstack""".split(),  # noqa: SIM905
    slice(None),
) | {
    "gather": slice(1),
    "dynamic_slice": slice(1),
    "dynamic_update_slice": slice(2),
    "scatter": slice(0, 3, 2),
    "scatter-add": slice(0, 3, 2),
}
CALLS = ("jit", "closed_call", "custom_jvp_call", "custom_vjp_call", "checkpoint", "remat2")


def equations(jaxpr: Jaxpr) -> Iterator[JaxprEqn]:
    """Every step of a program, with those inside its calls and loops."""
    for equation in jaxpr.eqns:
        yield equation
        for inner in jaxprs_in_params(equation.params):
            yield from equations(inner)


class Abstract(abc.ABC):  # noqa: B024
    """What is known of an array that depends on the inputs."""


@Abstract.register
class _Varying(NamedTuple):
    reads: Any  # for each entry, a last axis that marks the inputs


def dependence(function: Callable, *args: Any) -> list[np.ndarray]:
    """For each array returned, a last axis that marks the entries of `args` that it may read."""
    jaxpr, leaves = jax.make_jaxpr(function)(*args), jax.tree.leaves(args)
    sizes = [leaf.size for leaf in leaves]
    parts = np.split(np.eye(sum(sizes), dtype=bool), np.cumsum(sizes)[:-1])
    inputs = [
        _Varying(x.reshape(*leaf.shape, sum(sizes))) for x, leaf in zip(parts, leaves, strict=True)
    ]
    return [_reads(x, sum(sizes)) for x in interpret(jaxpr, inputs, _through)]


def _reads(value: Any, size: int) -> np.ndarray:
    return value.reads if isinstance(value, _Varying) else np.zeros((*np.shape(value), size), bool)


def interpret(jaxpr: Jaxpr, inputs: list, through: Callable[[JaxprEqn, list], list]) -> list:
    """Run a program on constants and `Abstract` values, with `through` for any of the latter."""
    if is_traced(jaxpr.consts):
        raise ValueError("A function's code cannot be read under a JAX transformation.")
    known = dict(zip(jaxpr.all_invars, [*jaxpr.consts, *inputs], strict=True))

    def read(x: Any) -> Any:
        return np.asarray(x.val, cast(Any, x.aval).dtype) if isinstance(x, Literal) else known[x]

    for equation in jaxpr.eqns:
        name, params = equation.primitive.name, equation.params
        args = list(map(read, equation.invars))
        if name in CALLS:
            outputs = interpret(params.get("jaxpr") or params["call_jaxpr"], args, through)
        elif name == "cond" and not isinstance(args[0], Abstract):
            outputs = interpret(params["branches"][int(args[0])], args[1:], through)
        else:
            outputs = (through if any(isinstance(x, Abstract) for x in args) else _evaluate)(
                equation, args
            )
        known.update(zip(equation.outvars, outputs, strict=True))
    return list(map(read, jaxpr.outvars))


def _through(equation: JaxprEqn, inputs: list) -> list:
    name, shapes = equation.primitive.name, [x.aval.shape for x in equation.outvars]  # pyright: ignore
    varying = [isinstance(x, _Varying) for x in inputs]
    reads = [_reads(x, inputs[varying.index(True)].reads.shape[-1]) for x in inputs]
    if name in ELEMENTWISE:
        union = np.logical_or.reduce(np.broadcast_arrays(*_live(name, inputs, reads)))
        return [_Varying(np.broadcast_to(union, (*shapes[0], union.shape[-1])))]
    if name == "dot_general":
        masks = [np.ones(x.reads.shape[:-1]) if isinstance(x, _Varying) else x != 0 for x in inputs]
        left, right = (_carried(equation, masks, {k: reads[k]})[0] for k in (0, 1))
        return [_Varying(left | right)]
    if "axes" in equation.params and name.startswith(("reduce_", "arg")):
        return [_Varying(reads[0].any(axis=tuple(equation.params["axes"])))]
    moved = range(len(inputs))[REARRANGING.get(name, slice(0))]
    if all(k in moved for k in np.flatnonzero(varying)):
        return list(map(_Varying, _carried(equation, inputs, {k: reads[k] for k in moved})))
    everything = np.any([x.reshape(-1, x.shape[-1]).any(axis=0) for x in reads], axis=0)
    return [_Varying(np.broadcast_to(everything, (*shape, len(everything)))) for shape in shapes]


def _evaluate(equation: JaxprEqn, inputs: list) -> list:
    pairs = zip(equation.invars, inputs, strict=True)
    given = {x: value for x, value in pairs if not isinstance(x, Literal)}
    alone = jax.make_jaxpr(lambda: ())().replace(
        invars=list(given), outvars=equation.outvars, eqns=[equation]
    )
    return jaxpr_as_fun(alone)(*given.values())


def _live(name: str, inputs: list, reads: list) -> list:
    """What the operands read, less what a constant beside them switches off."""
    for k, value in enumerate(inputs):
        if not isinstance(value, _Varying):
            constant = np.asarray(value)[..., None]
            if name == "mul" or (name, k) in (("pow", 1), ("div", 0)):
                return [reads[1 - k] & (constant != 0)]
            if (name, k) == ("select_n", 0):
                return [case & (constant == j) for j, case in enumerate(reads[1:])]
    return reads


def _carried(equation: JaxprEqn, inputs: list, reads: dict[int, np.ndarray]) -> list[np.ndarray]:
    """Where the operation takes the marks that stand in for some of its operands."""
    types: Any = [x.aval for x in equation.invars]

    def apply(marks: dict[int, Any]) -> list:
        operands = [marks.get(k, x).astype(types[k].dtype) for k, x in enumerate(inputs)]
        return jax.tree.leaves(equation.primitive.bind(*operands, **equation.params))

    return [np.asarray(x) != 0 for x in jax.jit(jax.vmap(apply, -1, -1))(reads)]
