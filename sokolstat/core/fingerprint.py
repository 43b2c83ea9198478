"""Keys that are equal only for functions, or traced programs, that compute the same thing."""

import dataclasses
import dis
import functools
from collections.abc import Hashable
from types import CodeType, FunctionType, ModuleType
from typing import Any

import jax
import numpy as np
from jax.core import Tracer
from jax.extend.core import Jaxpr, Literal

# Libraries whose functions and classes are taken not to change while a program runs.
_STABLE = {"builtins", "diffrax", "equinox", "jax", "jaxlib", "math", "numpy", "scipy", "sokolstat"}
_ATOMS = {bool, int, str, bytes, type(None), range, type(...)}
_SMALL = 4096  # entries of an array that is worth reading to save a trace
_DEEPEST = 12


class _Unknown(Exception):
    pass


def of_function(function: Any) -> Hashable | None:
    """A key for the code and all that it can see, or None if only a trace can tell."""
    try:
        return _value(function, _DEEPEST)
    except _Unknown, ValueError:  # the latter is an empty closure cell
        return None


def _is_stable(module: str | None) -> bool:
    return (module or "").partition(".")[0] in _STABLE


@functools.lru_cache(1024)
def _globals_read(code: CodeType) -> tuple[str, ...]:
    names = [op.argval for op in dis.get_instructions(code) if op.opname == "LOAD_GLOBAL"]
    nested = [_globals_read(inner) for inner in code.co_consts if isinstance(inner, CodeType)]
    if any(op.opname == "IMPORT_NAME" for op in dis.get_instructions(code)):
        raise _Unknown
    return tuple(dict.fromkeys(sum(nested, tuple(names))))


def _value(x: Any, depth: int) -> Hashable:
    kind = type(x)
    if kind in _ATOMS:
        return kind, x
    if kind is float:
        return x.hex()
    if kind is ModuleType and _is_stable(x.__name__):
        return x
    if not depth or isinstance(x, Tracer):
        raise _Unknown
    if kind is FunctionType:
        cells = [cell.cell_contents for cell in x.__closure__ or ()]
        if _is_stable(x.__globals__.get("__name__")) and "<locals>" not in x.__qualname__:
            if _is_stable(x.__module__):
                return x
        else:
            cells += [x.__globals__.get(name) for name in _globals_read(x.__code__)]
        parts = [x.__code__, x.__defaults__, x.__kwdefaults__, x.__dict__ or None, *cells]
    elif kind in (tuple, list) and len(x) <= _SMALL:
        parts = x
    elif kind is dict:
        parts = list(x.items())
    elif kind is CodeType:
        return x
    elif kind is functools.partial:
        parts = x.func, x.args, x.keywords
    elif isinstance(x, np.ndarray | np.generic | jax.Array):
        # A random key's type has no kind.
        if x.size > _SMALL or getattr(x.dtype, "kind", "u") not in "biuf" or np.ma.isMA(x):
            raise _Unknown
        return kind, _contents(x)
    elif isinstance(x, jax.custom_jvp | jax.custom_vjp):
        parts = [getattr(x, name, None) for name in ("fun", "jvp", "fwd", "bwd")]
    elif dataclasses.is_dataclass(kind) and _is_stable(kind.__module__):
        parts = [getattr(x, field.name) for field in dataclasses.fields(kind)]
    elif isinstance(x, jax.stages.Wrapped | np.ufunc | type) and _is_stable(x.__module__):
        return x
    else:
        raise _Unknown
    return kind, *[_value(part, depth - 1) for part in parts]


def _contents(array: Any) -> Hashable:
    if isinstance(array, Tracer):
        return object()
    if jax.dtypes.issubdtype(getattr(array, "dtype", float), jax.dtypes.prng_key):
        with jax.ensure_compile_time_eval():
            array = jax.random.key_data(array)
    array = np.asarray(array)
    return array.dtype, array.shape, array.tobytes()


def of_numbers(jaxpr: Jaxpr) -> list:
    """The constants that Python can see, and the numbers in the outermost equations."""
    atoms = [x for step in jaxpr.eqns for x in step.invars] + list(jaxpr.outvars)
    values = *jaxpr.consts, *(x.val for x in atoms if isinstance(x, Literal))
    return [_contents(x) for x in values if not isinstance(x, Tracer)]


def of_jaxpr(jaxpr: Jaxpr, rules: list) -> Hashable:
    """A key for the program. Equations with a custom derivative are appended to `rules`.

    The printed form would not do, because it leaves out nested constants.
    """
    numbers: dict[Any, int] = {}

    def atom(x: Any) -> Hashable:
        label = _contents(x.val) if isinstance(x, Literal) else numbers.setdefault(x, len(numbers))
        return label, x.aval

    def parameter(x: Any) -> Hashable:
        if isinstance(x, Jaxpr):
            return of_jaxpr(x, rules)
        if isinstance(x, tuple | list):
            return tuple(map(parameter, x))
        try:
            hash(x)
        except TypeError:
            return object()
        return x

    key: list = [tuple(map(atom, jaxpr.all_invars)), tuple(map(_contents, jaxpr.consts))]
    for equation in jaxpr.eqns:
        settings = dict(equation.params)
        if settings.pop("jvp_jaxpr_fun", None) is not None:
            rules.append(equation)
        atoms = tuple(map(atom, (*equation.invars, *equation.outvars)))
        key.append((equation.primitive, atoms, *((k, parameter(v)) for k, v in settings.items())))
    return *key, tuple(map(atom, jaxpr.outvars))
