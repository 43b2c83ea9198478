"""Sums of peaks or sinusoids. Each term starts from the residuals of those before it."""

import abc
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from sokolstat.core.options import count as whole
from sokolstat.estimation.curves.curve import Curve, Extent, Params, Separable, predictor
from sokolstat.estimation.data import as_floats
from sokolstat.solvers import projection
from sokolstat.solvers.damped import Box


@dataclass(frozen=True)
class _Sum(Curve):
    count: int
    linear: ClassVar[tuple[str, ...]]
    nonlinear: ClassVar[tuple[str, ...]]  # the terms are sorted by the first
    variants: ClassVar[tuple[float, ...]] = (1.0,)

    def __post_init__(self) -> None:
        whole(self.count, "count", 1)

    @abc.abstractmethod
    def term(self, params: Params, x: Array) -> Array: ...

    @abc.abstractmethod
    def propose(self, x: Array, residuals: Array, weights: Array) -> Params:
        """The nonlinear parameters of the term that would explain most of the residuals."""

    def __call__(self, params: Params, x: Any) -> Array:
        x, keys = predictor(x), self.linear + self.nonlinear
        terms = ({key: jnp.asarray(params[key])[k] for key in keys} for k in range(self.count))
        return sum((self.term(term, x) for term in terms), params["baseline"])

    def blank(self) -> dict[str, Any]:
        return {"baseline": 0.0} | dict.fromkeys(self.linear + self.nonlinear, np.zeros(self.count))

    def guess(self, x: Any, y: Array, weights: Array) -> Params:
        x = as_floats(predictor(x), y.dtype)
        linear = "baseline", *self.linear
        problem = Separable(lambda params: self(params, x), self.blank(), linear, y, weights)
        start = jax.tree.map(lambda blank: jnp.asarray(blank, y.dtype), self.blank())
        start |= dict.fromkeys(self.nonlinear, jnp.ones(self.count, y.dtype))
        turns = problem.flat(
            dict.fromkeys(start, jnp.arange(self.count)) | {"baseline": jnp.array(0)}
        )

        def build(sign: Array) -> tuple[Array, Array]:
            def add(k: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
                params = problem.layout.unflatten(state[0])
                residuals = jnp.where(weights > 0, y - self(params, x), 0)
                residuals -= weights @ residuals / weights.sum()
                new = self.propose(x, sign * residuals, weights)
                theta = problem.flat(params | {key: params[key].at[k].set(new[key]) for key in new})
                box = Box(*(jnp.where(turns > k, theta, side * jnp.inf) for side in (-1, 1)))
                return problem.refine(theta, box)

            return lax.fori_loop(0, self.count, add, (problem.flat(start), jnp.zeros((), y.dtype)))

        best = projection.least(*lax.map(build, jnp.array(self.variants, y.dtype)))
        params = self.arranged(problem.layout.unflatten(best))
        order = jnp.argsort(params[self.nonlinear[0]])
        return {key: value[order] if value.ndim else value for key, value in params.items()}

    def arranged(self, params: Params) -> Params:
        return params


@dataclass(frozen=True)
class _Peaks(_Sum):
    shape: Callable[[Array], Array]
    linear, nonlinear = ("height",), ("centre", "width")
    variants = (1.0, -1.0)  # peaks, or dips

    def term(self, params: Params, x: Array) -> Array:
        return params["height"] * self.shape((x - params["centre"]) / params["width"])

    def propose(self, x: Array, residuals: Array, weights: Array) -> Params:
        extent = Extent.of(x, weights)
        tallest = x[lax.top_k(jnp.where(weights > 0, residuals, -jnp.inf), min(3, len(x)))[1]]
        spacing = extent.span / (weights > 0).sum(dtype=x.dtype)
        centres = jnp.concatenate([tallest, extent.across(0, 1, 25)])
        widths = jnp.geomspace(spacing, extent.span / 2, 10, dtype=x.dtype)
        grid = jnp.stack(jnp.meshgrid(centres, widths), axis=-1).reshape(-1, 2)

        def misfit(point: Array) -> Array:
            peak = self.shape((x - point[0]) / point[1])
            peak -= weights @ peak / weights.sum()
            return -(weights * peak) @ residuals * lax.rsqrt(weights @ peak**2)

        return dict(zip(self.nonlinear, projection.least(grid, lax.map(misfit, grid)), strict=True))

    def arranged(self, params: Params) -> Params:
        return params | {"width": jnp.abs(params["width"])}


@dataclass(frozen=True)
class _Sinusoids(_Sum):
    linear, nonlinear = ("cosine", "sine"), ("frequency",)

    def term(self, params: Params, x: Array) -> Array:
        phase = params["frequency"] * x
        return params["cosine"] * jnp.cos(phase) + params["sine"] * jnp.sin(phase)

    def propose(self, x: Array, residuals: Array, weights: Array) -> Params:
        """The peak of the periodogram, with uneven times rounded to a fine grid."""
        extent, size = Extent.of(x, weights), 1 << (32 * len(x)).bit_length()
        length = 8 * extent.span  # eight frequencies to each that the record can resolve
        bins = jnp.round((x - extent.low) / length * size).astype(int)
        binned = jnp.zeros(size, x.dtype).at[bins].add(weights * residuals, mode="drop")
        power = jnp.abs(jnp.fft.rfft(binned))[: size // 4]
        frequencies = 2 * np.pi * jnp.arange(len(power), dtype=x.dtype) / length
        gaps = jnp.diff(jnp.sort(jnp.where(weights > 0, x, jnp.nan)))
        nyquist = np.pi / jnp.nanmedian(jnp.where(gaps > 0, gaps, jnp.nan))
        return {"frequency": frequencies[jnp.argmax(jnp.where(frequencies < nyquist, power, 0))]}

    def arranged(self, params: Params) -> Params:
        sign = jnp.sign(params["frequency"])
        return params | {key: sign * params[key] for key in ("frequency", "sine")}


def _gaussian(z: Array) -> Array:
    return jnp.exp(-(z**2) / 2)


def _lorentzian(z: Array) -> Array:
    return 1 / (1 + z**2)


def gaussian_peaks(count: int = 1) -> Curve:
    """`baseline + sum(height * exp(-((x - centre) / width) ** 2 / 2))`, in order of centre."""
    return _Peaks(count, _gaussian)


def lorentzian_peaks(count: int = 1) -> Curve:
    """`baseline + sum(height / (1 + ((x - centre) / width) ** 2))`, in order of centre."""
    return _Peaks(count, _lorentzian)


def sinusoids(count: int = 1) -> Curve:
    """`baseline + sum(cosine * cos(frequency * x) + sine * sin(frequency * x))`, slowest first."""
    return _Sinusoids(count)
