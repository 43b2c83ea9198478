"""R's ten self-starting curves, under the same names for their parameters."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.numpy import exp, expm1, log

from sokolstat.core.limits import power
from sokolstat.estimation.curves.curve import Curve, Extent, GridCurve, Params
from sokolstat.estimation.data import as_floats


def _rates(extent: Extent) -> tuple[Array]:
    return (-log(extent.scales(24)),)


def _rate_pairs(extent: Extent) -> tuple[Array, Array]:
    rates = -log(extent.scales(14))
    faster, slower = np.triu_indices(len(rates), 1)
    return rates[faster], rates[slower]


def _steps(extent: Extent) -> tuple[Array, Array]:
    """The middles and widths of rising and falling sigmoids."""
    widths = extent.span * np.geomspace(0.01, 1, 6).astype(extent.low.dtype)
    return extent.across(-0.25, 1.25, 13)[:, None], jnp.concatenate([widths, -widths])


def _sigmoid(x: Array, middle: Array, width: Array) -> Array:
    """It has finite derivatives at infinite x too, which is the logarithm of a dose of zero."""
    far = jnp.isinf(x)
    return jnp.where(far, x * width > 0, jax.nn.sigmoid((jnp.where(far, 0, x) - middle) / width))


def _asymptotic(x: Array, Asym: Array, R0: Array, lrc: Array) -> Array:
    """Asym + (R0 - Asym) exp(-exp(lrc) x), R's SSasymp"""
    return Asym + (R0 - Asym) * exp(-exp(lrc) * x)


def _asymptotic_offset(x: Array, Asym: Array, lrc: Array, c0: Array) -> Array:
    """Asym (1 - exp(-exp(lrc) (x - c0))), R's SSasympOff"""
    return -Asym * expm1(-exp(lrc) * (x - c0))


def _offsets(extent: Extent) -> tuple[Array, Array]:
    scales = extent.scales(14)[:, None]
    return -log(scales), extent.low + scales * np.array([-3, -1, -0.3, 0, 0.3, 1, 3], scales.dtype)


def _asymptotic_origin(x: Array, Asym: Array, lrc: Array) -> Array:
    """Asym (1 - exp(-exp(lrc) x)), R's SSasympOrig"""
    return -Asym * expm1(-exp(lrc) * x)


def _biexponential(x: Array, A1: Array, lrc1: Array, A2: Array, lrc2: Array) -> Array:
    """A1 exp(-exp(lrc1) x) + A2 exp(-exp(lrc2) x) with lrc1 > lrc2, R's SSbiexp"""
    return A1 * exp(-exp(lrc1) * x) + A2 * exp(-exp(lrc2) * x)


def _faster_first(p: Params) -> Params:
    swapped = {"A1": p["A2"], "A2": p["A1"], "lrc1": p["lrc2"], "lrc2": p["lrc1"]}
    return {key: jnp.where(p["lrc1"] < p["lrc2"], swapped[key], p[key]) for key in p}


def _logistic(x: Array, Asym: Array, xmid: Array, scal: Array) -> Array:
    """Asym / (1 + exp((xmid - x) / scal)), R's SSlogis"""
    return Asym * _sigmoid(x, xmid, scal)


def _four_parameter_logistic(x: Array, A: Array, B: Array, xmid: Array, scal: Array) -> Array:
    """A + (B - A) / (1 + exp((xmid - x) / scal)) with scal > 0, R's SSfpl"""
    return A + (B - A) * _sigmoid(x, xmid, scal)


def _left_first(p: Params) -> Params:
    swapped = p | {"A": p["B"], "B": p["A"], "scal": -p["scal"]}
    return {key: jnp.where(p["scal"] < 0, swapped[key], p[key]) for key in p}


def _gompertz(x: Array, Asym: Array, b2: Array, b3: Array) -> Array:
    """Asym exp(-b2 b3^x), R's SSgompertz"""
    return Asym * exp(-b2 * exp(x * log(b3)))


def _gompertz_grid(extent: Extent) -> tuple[Array, Array]:
    middle, width = _steps(extent)
    return exp(middle / width), exp(-1 / width)


def _michaelis_menten(x: Array, Vm: Array, K: Array) -> Array:
    """Vm x / (K + x), R's SSmicmen"""
    return Vm * x / (K + x)


def _halfway_points(extent: Extent) -> tuple[Array]:
    return (extent.scales(24),)


def _weibull(x: Array, Asym: Array, Drop: Array, lrc: Array, pwr: Array) -> Array:
    """Asym - Drop exp(-exp(lrc) x^pwr), R's SSweibull"""
    return Asym - Drop * exp(-exp(lrc) * power(x, pwr))


def _weibull_grid(extent: Extent) -> tuple[Array, Array]:
    powers = jnp.geomspace(0.4, 8, 8, dtype=extent.low.dtype)
    return -powers * log(extent.low + extent.scales(16)[:, None]), powers


def _absorption(time: Array, size: Array, lKe: Array, lKa: Array) -> Array:
    out, into = exp(lKe), exp(lKa)
    return size * out * into * (exp(-out * time) - exp(-into * time)) / (into - out)


@dataclass(frozen=True, repr=False)
class _FirstOrder(Curve):
    def __repr__(self) -> str:
        return "first_order: a one-compartment model of x = (dose, time) with lKa > lKe, R's SSfol"

    def __call__(self, params: Params, x: Any) -> Array:
        dose, time = _dose_and_time(x)
        return dose * _absorption(time, exp(-params["lCl"]), params["lKe"], params["lKa"])

    def blank(self) -> dict[str, Any]:
        return dict.fromkeys(("lKe", "lKa", "lCl"), 0.0)

    def guess(self, x: Any, y: Array, weights: Array) -> Params:
        dose, time = as_floats(_dose_and_time(x), y.dtype)
        curve = GridCurve(_absorption, ("size",), ("lKa", "lKe"), _rate_pairs)
        found = curve.search(lambda p: dose * curve(p, time), Extent.of(time, weights), y, weights)
        slow, fast = jnp.sort(jnp.stack([found["lKe"], found["lKa"]]))
        return {"lKe": slow, "lKa": fast, "lCl": -log(found["size"])}


def _dose_and_time(x: Any) -> tuple[Array, Array]:
    if isinstance(x, dict):
        x = [x[key] for key in sorted(x, key=lambda key: "dose" not in str(key).lower())]
    parts = x if isinstance(x, tuple | list) else list(jnp.atleast_2d(x).T)
    if len(parts) != 2:
        raise ValueError("first_order takes x = (dose, time), or those two columns.")
    return parts[0], parts[1]


asymptotic = GridCurve(_asymptotic, ("Asym", "R0"), ("lrc",), _rates)
asymptotic_offset = GridCurve(_asymptotic_offset, ("Asym",), ("lrc", "c0"), _offsets)
asymptotic_origin = GridCurve(_asymptotic_origin, ("Asym",), ("lrc",), _rates)
biexponential = GridCurve(
    _biexponential, ("A1", "A2"), ("lrc1", "lrc2"), _rate_pairs, _faster_first
)
first_order = _FirstOrder()
four_parameter_logistic = GridCurve(
    _four_parameter_logistic, ("A", "B"), ("xmid", "scal"), _steps, _left_first
)
gompertz = GridCurve(_gompertz, ("Asym",), ("b2", "b3"), _gompertz_grid)
logistic = GridCurve(_logistic, ("Asym",), ("xmid", "scal"), _steps)
michaelis_menten = GridCurve(_michaelis_menten, ("Vm",), ("K",), _halfway_points)
weibull = GridCurve(_weibull, ("Asym", "Drop"), ("lrc", "pwr"), _weibull_grid)
