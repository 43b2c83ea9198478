"""The one way in which a user's function enters compiled code.

As a static argument of `jit`, a function would go stale when its globals change, hide the arrays
that it closes over from `grad`, and recompile for each fresh lambda. So it is traced into a
program, which is static and compared by content, and constants, which are ordinary arguments.
"""

import functools
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from types import FunctionType
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var, jaxpr_as_fun

from sokolstat.core import fingerprint
from sokolstat.core.dependence import equations
from sokolstat.core.devices import full_precision, without_mesh
from sokolstat.core.limits import EXTREMES, POWERS, rewritten
from sokolstat.core.loops import is_traced
from sokolstat.core.padding import is_padded_form

# `adapter(function, *args)` calls the user's function. It is hashable, and does not change.
# One with `differentiated = False` promises that the program is only ever evaluated.
type Adapter = Callable[..., Any]


def call(function: Callable, *args: Any) -> Any:
    return function(*args)


def require_in_range(function: Callable, *args: Any) -> None:
    """Refuse a fixed index beyond an argument's end, which JAX would silently clamp."""
    plain = jax.tree.map(lambda x: np.ones(x.shape, x.dtype), args)
    try:
        with np.errstate(all="ignore"):
            jax.eval_shape(lambda: function(*plain))
    except Exception as error:  # NumPy's arrays may fail in other ways where JAX's do not
        if isinstance(error, IndexError) and "out of bounds" in str(error):
            raise ValueError(f"In the function, {error}. Positions count from zero.") from None


@dataclass(frozen=True)
class _Source:
    """A traced function, equal to any that computes the same."""

    key: Hashable
    jaxpr: Jaxpr = field(compare=False)
    results: Any


class Program:
    """One object stands for all equal sources, so comparing programs costs nothing."""

    def __init__(self, source: _Source) -> None:
        jaxpr = source.jaxpr
        atoms = [x for equation in jaxpr.eqns for x in equation.invars] + list(jaxpr.outvars)
        read = {x for x in atoms if not isinstance(x, Literal)}
        self.used = tuple(x in read for x in jaxpr.invars)
        self.jaxpr, self.results = jaxpr, source.results
        self.result = self.results.unflatten(x.aval for x in jaxpr.outvars)
        self.padded_forms: dict[tuple[int, int], tuple[Program, tuple] | None] = {}

    @functools.cached_property
    def cost(self) -> int:
        """Roughly its operations. A loop counts as a hundred turns."""
        steps = list(equations(self.jaxpr))
        looped = any(step.primitive.name in ("scan", "while") for step in steps)
        sizes = (x.aval.size for step in steps for x in step.outvars)  # pyright: ignore
        return max(sum(sizes), 1) * (100 if looped else 1)

    @functools.cached_property
    def quick(self) -> Jaxpr:
        return rewritten(self.jaxpr, POWERS)

    @functools.cached_property
    def careful(self) -> Jaxpr:
        return rewritten(self.jaxpr, EXTREMES)


_program = functools.lru_cache(256)(Program)


@dataclass(frozen=True)
class _Origin:
    program: Program
    function: Any = field(compare=False)  # without its arrays, if it is a pytree
    adapter: Any = field(compare=False)
    signature: tuple = field(compare=False)


@jax.tree_util.register_pytree_node_class
class Staged:
    """A function as a pytree. It can be called on arguments like those it was staged with."""

    __slots__ = ("arrays", "constants", "origin")

    def __init__(self, origin: _Origin, arrays: Any, constants: list) -> None:
        self.origin, self.arrays, self.constants = origin, arrays, constants

    def tree_flatten(self) -> tuple:
        return (self.arrays, self.constants), self.origin

    @classmethod
    def tree_unflatten(cls, origin: _Origin, children: tuple) -> Staged:
        return cls(origin, *children)

    def __call__(self, *args: Any, quick: bool = False) -> Any:
        """The value. A `quick` one may have NaN derivatives at a zero or an infinity."""
        program = self.origin.program
        return self._run(program.quick if quick else program.careful, args)

    def __reduce__(self) -> tuple:
        origin = self.origin
        self._constants_now()
        parts = origin.function, origin.adapter, origin.signature, self.arrays, self.constants
        return _restore, parts

    @property
    def used(self) -> tuple:
        """The arguments, with a boolean for each array that says whether the function reads it."""
        structure, flags = self.origin.signature[0], self.origin.program.used
        return structure.unflatten(flags[len(flags) - structure.num_leaves :])[1]

    @property
    def result(self) -> Any:
        """The shapes and types of what it returns."""
        return self.origin.program.result

    def restaged(self, *args: Any) -> Staged:
        """The same function, with the constants that it had, for arguments of other shapes."""
        origin, now = self.origin, self._constants_now()
        staged = stage(self._whole(), origin.adapter, *args)
        if list(map(np.shape, staged.constants)) == list(map(np.shape, now)):
            staged.constants = [*map(_carried, self.constants, now, staged.constants, strict=True)]
        elif is_traced(self.constants) or not all(map(_same, now, self.constants, strict=True)):
            raise ValueError(_CHANGED)
        return staged

    def padded(self, rows: int, size: int, *args: Any) -> Staged | None:
        """The function for arguments with `size` rows, if the extra ones provably change nothing.

        It keeps its constants, so a model that divides by `len(x)` still sees the true length.
        """
        origin, forms = self.origin, self.origin.program.padded_forms
        if (rows, size) not in forms:
            try:
                longer = (staged := stage(self._whole(), origin.adapter, *args)).origin
                safe = list(map(np.shape, staged.constants)) == list(map(np.shape, self.constants))
                safe &= is_padded_form(origin.program.jaxpr, longer.program.jaxpr, rows, size)
                forms[rows, size] = (longer.program, longer.signature) if safe else None
            except Exception:  # a function may insist on its length in any way
                forms[rows, size] = None
        if (form := forms[rows, size]) is None:
            return None
        longer = _Origin(form[0], origin.function, origin.adapter, form[1])
        return Staged(longer, self.arrays, self.constants)

    def verbatim(self, *args: Any) -> Any:
        """The value, by the program as it was traced."""
        return self._run(self.origin.program.jaxpr, args)

    def _run(self, jaxpr: Jaxpr, args: tuple) -> Any:
        *constants, numbers = self.constants
        types: Any = [x.aval for x in jaxpr.invars[len(constants) :]]
        constants += [numbers[k].astype(types[k].dtype) for k in range(len(numbers))]
        found = jaxpr_as_fun(jaxpr)(*constants, *jax.tree.leaves((self.arrays, args)))
        return self.origin.program.results.unflatten(found)

    def current(self) -> Any:
        """The user's function, provided that it still computes what was staged."""
        now = self._constants_now()
        unchanged = map(_same, now, self.constants, strict=True)
        if not is_traced(now, self.constants) and not all(unchanged):
            raise ValueError(_CHANGED)
        return self._whole()

    def _whole(self) -> Any:
        function = self.origin.function
        return function if self.arrays is None else eqx.combine(self.arrays, function)

    def _constants_now(self) -> list:
        origin = self.origin
        try:
            program, constants = _lookup(origin.function, origin.adapter, origin.signature)
        except jax.errors.UnexpectedTracerError:
            raise ValueError(_CHANGED) from None
        if program is not origin.program:
            raise ValueError(_CHANGED)
        return constants


_CHANGED = (
    "The model has changed since the fit, or closes over a value of a finished JAX "
    "transformation. Fit it again, or keep what it reads in an equinox.Module."
)


_same = functools.partial(np.array_equal, equal_nan=True)


def _carried(then: Any, now: Any, reshaped: Any) -> Any:
    """A constant as it was, unless it depends on the shapes, as the divisor of a mean does."""
    if is_traced(now):
        if not is_traced(then):
            raise ValueError(_CHANGED)
        return then
    if (
        not np.issubdtype(now.dtype, np.floating)
        or not (moved := np.asarray(now) != reshaped).any()
    ):
        return then
    if is_traced(then):
        return jnp.where(moved, jnp.where(then == now, reshaped, jnp.nan), then)
    if (moved & (np.asarray(then) != now) & ~np.isnan(now)).any():
        raise ValueError(_CHANGED)
    return np.where(moved, reshaped, then)


def _restore(function: Any, adapter: Adapter, signature: tuple, *children: Any) -> Staged:
    program = _lookup(function, adapter, signature)[0]
    return Staged(_Origin(program, function, adapter, signature), *children)


def stage(function: Any, adapter: Adapter, *args: Any) -> Staged:
    """`adapter(function, *args)` as it computes now, for arrays of these shapes."""
    arrays = None
    if type(function) is not FunctionType and any(map(eqx.is_array, jax.tree.leaves(function))):
        arrays, function = eqx.partition(function, eqx.is_array)
    leaves, structure = jax.tree.flatten((arrays, args))
    signature = structure, *[(leaf.shape, leaf.dtype) for leaf in leaves]
    program, constants = _lookup(function, adapter, signature)
    return Staged(_Origin(program, function, adapter, signature), arrays, constants)


@functools.lru_cache(256)
def _shelf(key: Hashable) -> list:
    return []


def _lookup(function: Any, adapter: Adapter, signature: tuple) -> tuple[Program, list]:
    """Tracing takes a millisecond, so it is skipped when nothing in sight has changed."""
    key = fingerprint.of_function(function)
    shelf = [] if key is None else _shelf((key, adapter, signature, jax.enable_x64.value))
    if not shelf:
        shelf.append(_trace(function, adapter, signature))
    return shelf[0]


def _trace(function: Any, adapter: Adapter, signature: tuple) -> tuple[Program, list]:
    def flat(*leaves: Any) -> Any:
        arrays, args = signature[0].unflatten(leaves)
        return adapter(function if arrays is None else eqx.combine(arrays, function), *args)

    types = [jax.ShapeDtypeStruct(*entry) for entry in signature[1:]]
    try:
        with full_precision(), without_mesh():
            traced, results = jax.make_jaxpr(flat, return_shape=True)(*types)
    except (jax.errors.TracerArrayConversionError, jax.errors.ConcretizationTypeError) as error:
        raise ValueError(
            "The function cannot be traced by JAX. Write it with jax.numpy instead of numpy, "
            "scipy or math, and with jnp.where instead of `if`."
        ) from error
    constants = [x if isinstance(x, jax.Array) else np.array(x) for x in traced.consts]
    (jaxpr, numbers), rules = _opened(traced), []
    key = (fingerprint.of_jaxpr(jaxpr, rules),)
    if getattr(adapter, "differentiated", True):
        key += tuple(_rule_key(rule, jaxpr) for rule in tuple(rules))
    return _program(_Source(key, jaxpr, jax.tree.structure(results))), [*constants, numbers]


def _opened(jaxpr: Jaxpr) -> tuple[Jaxpr, np.ndarray]:
    """The program with its constants, and then its real numbers, as leading arguments.

    Exponents stay, since the compiler turns whole ones into products.
    """
    numbers: dict[Var, float] = {}

    def lifted(equation: JaxprEqn, position: int, x: Any) -> Any:
        exponent = equation.primitive is lax.pow_p and position == 1
        if exponent or not isinstance(x, Literal) or np.ndim(x.val) or not _is_real(x):
            return x
        numbers[variable := Var(x.aval)] = float(x.val)
        return variable

    steps = [
        equation.replace(invars=[lifted(equation, *item) for item in enumerate(equation.invars)])
        for equation in jaxpr.eqns
    ]
    inputs = [*jaxpr.constvars, *numbers, *jaxpr.invars]
    dtype = np.result_type(np.float32, *(x.aval.dtype for x in numbers))  # pyright: ignore
    names = jaxpr.debug_info._replace(arg_names=None)
    opened = Jaxpr([], inputs, jaxpr.outvars, steps, jaxpr.effects, names)
    return opened, np.array(list(numbers.values()), dtype)


def _is_real(x: Any) -> bool:
    return jnp.issubdtype(x.aval.dtype, jnp.floating)


def _rule_key(equation: Any, jaxpr: Jaxpr) -> Hashable:
    """A custom derivative is a Python function, so it is known by its own trace."""
    inputs = list(dict.fromkeys(x for x in equation.invars if not isinstance(x, Literal)))
    alone = Jaxpr([], inputs, equation.outvars, [equation], equation.effects, jaxpr.debug_info)
    closed_over = equation.invars[: equation.params["num_consts"]]
    moving = [_is_real(x) and not any(x is y for y in closed_over) for x in inputs]

    def derivative(*args: Any) -> Any:
        free, held = eqx.partition(list(args), moving)
        run = jaxpr_as_fun(alone)
        return jax.jvp(lambda free: run(*eqx.combine(free, held)), (free,), (free,))

    try:
        return fingerprint.of_jaxpr(jax.make_jaxpr(derivative)(*(x.aval for x in inputs)), [])
    except Exception as refusal:  # a rule may exist only to forbid derivatives
        return type(refusal)
