"""Proofs of how fast a function can grow, from its program.

Each array gets bounds that hold for all its entries, in terms of one large quantity n. What these
rules do not cover gets none, so a bound that comes out is a theorem, up to rounding.
"""

import math
from collections.abc import Callable
from functools import reduce
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import JaxprEqn

from sokolstat.core.dependence import REARRANGING, Abstract, interpret

INF = math.inf
SLOW = 2.0**-10  # a logarithm grows more slowly than this power


@Abstract.register
class Growth(NamedTuple):
    low: float = -INF
    high: float = INF
    most: float = INF  # |x| <= C n^most, over any bounded span of time
    least: float = -INF  # x >= c n^least once n is large
    positive: bool = False

    def tightened(self) -> Growth:
        bounded = self.low > -INF and self.high < INF
        most = min(self.most, 0) if bounded else self.most
        least = max(self.least, 0) if self.low > 0 else self.least
        return Growth(self.low, self.high, most, least, self.positive or self.low > 0)


COUNT = Growth(0, INF, 1, -INF)  # one of several counts that sum to n
ONLY_COUNT = Growth(0, INF, 1, 1)
TIME = Growth(0, INF, 0)
SMALL = Growth(0, 0.5, -1, -1, True)  # 1 / n


def growth(function: Callable, args: tuple, bounds: tuple[Growth, ...]) -> Growth:
    """The bounds on what the function returns, for arguments like `args` within `bounds`."""
    return _either(*map(_of, interpret(jax.make_jaxpr(function)(*args), list(bounds), _through)))


def _of(value: Any) -> Growth:
    if isinstance(value, Growth):
        return value
    value = np.asarray(value, float)
    return (
        Growth(value.min(), value.max()).tightened()
        if np.isfinite(value).all() and value.size
        else Growth()
    )


def _either(*cases: Growth) -> Growth:
    low, high, most, least, positive = zip(*cases, strict=True)
    return Growth(min(low), max(high), max(most), min(least), all(positive))


def _add(a: Growth, b: Growth) -> Growth:
    plain = a.low >= 0 and b.low >= 0
    least = max(x.least if y.low >= 0 or y.most < x.least else -INF for x, y in ((a, b), (b, a)))
    return Growth(
        a.low + b.low,
        a.high + b.high,
        max(a.most, b.most),
        least,
        plain and (a.positive or b.positive),
    )


def _negate(a: Growth) -> Growth:
    return Growth(-a.high, -a.low, a.most)


def _multiply(a: Growth, b: Growth) -> Growth:
    if INF in (a.most, b.most):  # it may be infinite, or not a number
        return Growth()
    ends = [x * y if x and y else 0 for x in a[:2] for y in b[:2]]
    return Growth(
        min(ends), max(ends), a.most + b.most, a.least + b.least, a.positive and b.positive
    )


def _power(a: Growth, y: float) -> Growth:
    if y == 0 or a.most == INF or (y < 0 and not a.positive):
        return Growth()
    if a.low < 0:
        return (
            reduce(_multiply, [a] * int(y))
            if y % 2 == 1
            else _power(_size(a), y)
            if y % 2 == 0
            else Growth()
        )
    with np.errstate(divide="ignore", over="ignore"):
        low, high = sorted(np.power(np.abs(a[:2], dtype=float), y))
    least, most = sorted([y * a.least, y * a.most])
    return Growth(low, high, most, least, a.positive)


def _size(a: Growth) -> Growth:
    return Growth(max(a.low, -a.high, 0), max(a.high, -a.low), *a[2:])


def _exp(a: Growth) -> Growth:
    with np.errstate(over="ignore"):
        low, high = np.exp(np.array(a[:2], float))
    return Growth(low, high, *((0, 0) if a.most <= 0 else (INF, -INF)), a.most < INF)


def _log(a: Growth) -> Growth:
    if not a.positive or a.most == INF or a.least == -INF:
        return Growth()
    with np.errstate(divide="ignore"):
        return Growth(np.log(a.low), np.log(a.high), 0 if a.most == a.least == 0 else SLOW)


def _largest(a: Growth, b: Growth) -> Growth:
    low, high, least = max(a.low, b.low), max(a.high, b.high), max(a.least, b.least)
    return Growth(low, high, max(a.most, b.most), least, a.positive or b.positive)


def _smallest(a: Growth, b: Growth) -> Growth:
    return _either(a, b)._replace(high=min(a.high, b.high))


def _within(low: float, high: float) -> Callable[..., Growth]:
    return lambda *args: Growth(low, high) if all(x.most < INF for x in args) else Growth()


_RULES: dict[str, Callable[..., Growth]] = {
    "add": _add,
    "sub": lambda a, b: _add(a, _negate(b)),
    "neg": _negate,
    "mul": _multiply,
    "div": lambda a, b: _multiply(a, _power(b, -1).tightened()),
    "abs": _size,
    "max": _largest,
    "min": _smallest,
    "sqrt": lambda a: _power(a, 0.5),
    "square": lambda a: _power(a, 2),
    "exp": _exp,
    "log": _log,
    "log1p": lambda a: _log(_add(a, _of(1)).tightened()),
    "pow": lambda a, y: _power(a, y.low) if y.low == y.high else Growth(),
    "select_n": lambda _, *cases: _either(*cases),
    **dict.fromkeys(["sin", "cos", "tanh", "erf", "sign"], _within(-1, 1)),
    **dict.fromkeys(["logistic", "eq", "ne", "lt", "le", "gt", "ge"], _within(0, 1)),
}


def _through(equation: JaxprEqn, inputs: list) -> list[Growth]:
    name, params, args = equation.primitive.name, equation.params, list(map(_of, inputs))
    given, made = ([x.aval for x in side] for side in (equation.invars, equation.outvars))
    found, types = Growth(), (given[0].dtype.kind, made[0].dtype.kind)  # pyright: ignore
    if name in ("and", "or", "not") and types[1] == "b":
        found = Growth(0, 1)
    elif name == "convert_element_type":
        found = args[0] if types[1] == "f" or types[0] == "b" else Growth()
    elif name in _RULES and types[1] in "fb":  # whole numbers round and wrap
        found = _RULES[name](*args)
    elif name == "integer_pow" and types[1] == "f":
        found = _power(args[0], params["y"])
    elif name in ("reduce_sum", "dot_general"):
        axes = params["axes"] if name == "reduce_sum" else params["dimension_numbers"][0][0]
        terms = _of(math.prod(given[0].shape[axis] for axis in axes))  # pyright: ignore
        found = reduce(_multiply, [*args, terms])
    elif name in REARRANGING and name not in ("cumsum", "scatter-add", "gather"):
        found = _either(*args[REARRANGING[name]])
    return [found.tightened()] * len(made)
