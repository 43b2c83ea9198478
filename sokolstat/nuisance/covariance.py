"""Covariance matrices that are sparse on the scale of their logarithm, or of a power."""

from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from sokolstat.core.loops import compiled_method, is_traced
from sokolstat.core.options import require_key
from sokolstat.core.precision import as_float, require, working_dtype
from sokolstat.core.report import changed
from sokolstat.core.status import Status, first_failure, guarded, settle
from sokolstat.core.table import read_columns, require_complete
from sokolstat.nuisance import matrices
from sokolstat.nuisance.structure import SparseCovariance
from sokolstat.solvers import l1
from sokolstat.solvers.quadratic import Penalty

SCALES = (-1.0, -0.5, 0.0, 0.5, 1.0)
FOLDS, THRESHOLDS, MOST_COLUMNS = 5, 16, 3000
FLOOR = 0.1  # of the eigenvalues of a thresholded power, relative to the pilot's least


def sparse_covariance(
    X: Any,
    *,
    key: Any,
    scale: Any = 0.0,
    threshold: Any = None,
    standardize: bool | None = None,
    refit: bool = True,
    dtype: DTypeLike | None = None,
    throw: bool = True,
) -> SparseCovariance:
    """Threshold the matrix logarithm of a pilot covariance (Battey, 2017 and 2019).

    Five folds, drawn by `key`, choose the threshold by Gaussian likelihood. They also choose the
    pilot: the sample covariance, or Ledoit and Wolf's. The result is always positive definite, with
    up to 3,000 columns and however few rows. It is differentiable, given the choices.

    Args:
        scale: threshold `(cov^a - I) / a` instead: a is 1 for the covariance, 0 for its logarithm
            and -1 for its inverse. Give several, or "estimate" for five, and the folds choose.
        threshold: fixes it. The pilot is first divided by its typical variance.
        standardize: work on the correlations, so that units do not matter. Sparsity on these scales
            does depend on units, so by default the folds choose.
        refit: maximise the likelihood over the entries that were kept, on the logarithmic scale and
            if the pilot is the sample covariance. This step is ours.
    """
    require_key(key, "sparse_covariance")
    x, names = read_columns(X, dtype := working_dtype(dtype))
    if len(x) < FOLDS or x.shape[1] > MOST_COLUMNS:
        raise ValueError(
            f"X needs {FOLDS} or more rows and at most {MOST_COLUMNS} columns, got {x.shape}."
        )
    if not is_traced(x):
        require_complete(x, names)
        if not (varies := np.ptp(np.asarray(x), axis=0) > 0).all():
            j = int(varies.argmin())
            raise ValueError(
                f"Column {j if names is None else names[j]!r} of X is constant. Remove it."
            )
    scales = SCALES if isinstance(scale, str) and scale == "estimate" else scale
    scales = as_float(scales, 'scale, unless "estimate",', dtype).reshape(-1)
    require(scales, "scale", lambda a: np.abs(a) <= 1, "between -1 and 1")
    if threshold is not None:
        threshold = as_float(threshold, "threshold", dtype).reshape(())
        require(threshold, "threshold", lambda t: t >= 0, "at least zero")
    forms = (False, True) if standardize is None else (bool(standardize),)
    plan = _Plan(tuple(scales.tolist()), forms, bool(refit))
    return settle(changed(guarded(plan, (x, key, threshold)), columns=names), throw=throw)


class _Pilot(NamedTuple):
    matrix: Array  # of the columns over `units`
    units: Array
    mean: Array
    shrinkage: Array
    variances: Array  # before shrinkage


def _pilot(x: Array, weights: Array, standardize: Array, shrink: Array) -> _Pilot:
    count = weights.sum()
    centred = x - (mean := x[0] + weights @ (x - x[0]) / count)
    variances = weights @ centred**2 / (count - 1)
    # A column may be constant within a fold.
    variances = jnp.maximum(variances, x.var(axis=0) / len(x))
    units = jnp.where(standardize, jnp.sqrt(variances), jnp.exp(jnp.log(variances).mean() / 2))
    z, eye = centred / units * weights[:, None], jnp.eye(x.shape[1], dtype=x.dtype)
    sample = z.T @ z / (count - 1)
    target = jnp.trace(sample) / len(eye) * eye
    noise = (jnp.sum((z**2).sum(axis=1) ** 2) / count - jnp.sum(sample**2)) / count
    distance = jnp.sum((sample - target) ** 2)
    share = jnp.clip(noise / jnp.where(distance > 0, distance, 1), 1 / (count + 1), 1) * shrink
    return _Pilot((1 - share) * sample + share * target, units, mean, share, variances / units**2)


def _onto_scale(logs: Array, a: Array) -> Array:
    return jnp.where(a == 0, logs, jnp.expm1(a * logs) / jnp.where(a == 0, 1, a))


def _floor(pilot: _Pilot, a: Array) -> Array:
    """For the eigenvalues of the thresholded power."""
    return FLOOR * jnp.min(jnp.abs(jnp.linalg.eigvalsh(lax.stop_gradient(pilot.matrix))) ** a)


def _off_scale(values: Array, a: Array, floor: Array) -> Array:
    """The logarithms of the eigenvalues that these stand for."""
    logs = jnp.log(jnp.maximum(1 + a * values, floor))
    return jnp.where(a == 0, values, logs / jnp.where(a == 0, 1, a))


def _gains(pilot: _Pilot, variances: Array) -> Array:
    """Factors that give the columns back the variances that shrinkage took from them."""
    return jnp.where(pilot.shrinkage > 0, jnp.sqrt(pilot.variances / variances), 1)


def _kept(matrix: Array, threshold: Array) -> Array:
    return (jnp.abs(matrix) > threshold) | jnp.eye(len(matrix), dtype=bool)


def _transformed(pilot: _Pilot, a: Array) -> Array:
    """NaN if the pilot is singular to rounding."""

    def function(values: Array) -> Array:
        regular = values[0] > values[-1] * jnp.finfo(values.dtype).eps ** 0.75
        return jnp.where(regular, _onto_scale(jnp.log(values), a), jnp.nan)

    return matrices.spectral(function, pilot.matrix)


def _losses(x: Array, folds: Array, given: Array | None, option: tuple) -> tuple[Array, Array]:
    """For one form, pilot and scale: thresholds, and the mean of -2 log likelihood held out."""
    standardize, shrink, a = option
    whole = _transformed(_pilot(x, jnp.ones_like(x[:, 0]), standardize, shrink), a)
    top = jnp.abs(whole - jnp.diag(jnp.diag(whole))).max() + jnp.finfo(x.dtype).eps
    depth = jnp.minimum(0.1, 1 / (top * len(x) ** 0.5))
    grid = 1.01 * top * depth ** np.linspace(0, 1, THRESHOLDS - 1).astype(x.dtype)
    thresholds = jnp.append(grid, jnp.zeros_like(top)) if given is None else given[None]

    def fold(k: Array) -> Array:
        held = (folds == k).astype(x.dtype)
        matrix = _transformed(pilot := _pilot(x, 1 - held, standardize, shrink), a)
        z = (x - pilot.mean) / pilot.units * held[:, None]
        scatter, floor = z.T @ z, _floor(pilot, a)

        def loss(threshold: Array) -> Array:
            # Fewer rows make for more noise.
            kept = _kept(matrix, threshold * (FOLDS / (FOLDS - 1)) ** 0.5) & jnp.isfinite(matrix)
            values, vectors = jnp.linalg.eigh(jnp.where(kept, matrix, 0))
            logs = _off_scale(values, a, floor)
            gains = _gains(pilot, vectors**2 @ jnp.exp(logs))
            volume, vectors = (
                logs.sum() + 2 * jnp.log(pilot.units * gains).sum(),
                vectors / gains[:, None],
            )
            return held.sum() * volume + (scatter @ vectors * vectors).sum(axis=0) @ jnp.exp(-logs)

        return lax.map(loss, thresholds) + 0 * matrix.sum()

    losses = lax.map(fold, jnp.arange(FOLDS)).sum(axis=0) / len(x) + 0 * top
    return thresholds, jnp.where(jnp.isnan(losses), jnp.inf, losses)


class _Spectrum(NamedTuple):
    """The expected Hessian of the loss, which is diagonal in the eigenvectors' basis."""

    vectors: Array
    gains: Array

    @property
    def diagonal(self) -> Array:
        squares = self.vectors**2
        return squares @ self.gains @ squares.T

    def __call__(self, direction: Array) -> Array:
        u = self.vectors
        image = u @ (self.gains * (u.T @ direction @ u)) @ u.T
        return (image + image.T) / 2


class _Likelihood(NamedTuple):
    """`trace(L) + trace(S exp(-L))`. Off symmetric L it is a bowl, so that nothing is singular."""

    sample: Array

    @property
    def magnitude(self) -> Array:
        return 100 * jnp.trace(self.sample)

    def value_and_grad(self, matrix: Array) -> tuple[Array, Array]:
        def loss(matrix: Array) -> Array:
            even = (matrix + matrix.T) / 2
            return (
                jnp.trace(even)
                + jnp.vdot(self.sample, matrices.exp(-even))
                + jnp.sum((matrix - even) ** 2)
            )

        return jax.value_and_grad(loss)(matrix)

    def metric(self, matrix: Array) -> _Spectrum:
        values, vectors = jnp.linalg.eigh(matrix)
        return _Spectrum(
            vectors, matrices.exp_differences(values) * matrices.exp_differences(-values)
        )


@dataclass(frozen=True)
class _Plan:
    scales: tuple[float, ...]
    forms: tuple[bool, ...]
    refit: bool

    @compiled_method
    def __call__(self, inputs: tuple) -> SparseCovariance:
        x, key, given = inputs
        (n, p), fixed = x.shape, lax.stop_gradient((x, given))
        shrinks = (True, False) if p < n - n // FOLDS - 2 else (True,)
        grids = np.meshgrid(np.array(self.scales, x.dtype), self.forms, shrinks, indexing="ij")
        options = tuple(jnp.asarray(grids[k].ravel()) for k in (1, 2, 0))
        folds = jax.random.permutation(key, n) % FOLDS
        thresholds, losses = lax.map(partial(_losses, fixed[0], folds, fixed[1]), options)
        row, column = jnp.unravel_index(jnp.argmin(losses), losses.shape)
        (standardize, shrink, a), threshold = (o[row] for o in options), thresholds[row, column]

        pilot, eye = (
            _pilot(x, jnp.ones_like(x[:, 0]), standardize, shrink),
            jnp.eye(p, dtype=x.dtype),
        )
        sparse = matrices.log(pilot.matrix)
        powered, power = self.scales != (0,), jnp.where(a == 0, 1, a)
        if powered:
            sparse = jnp.where(a == 0, sparse, (matrices.exp(a * sparse) - eye) / power)
        sparse, refitted = jnp.where(kept := _kept(sparse, threshold), sparse, 0), jnp.array(False)
        if self.refit and 0 in self.scales and False in shrinks:
            free = kept & (a == 0) & ~shrink
            penalty = Penalty(jnp.where(free, 0 * eye, jnp.inf), eye - jnp.inf)
            found = l1.solve(
                _Likelihood(pilot.matrix), penalty, sparse, jnp.finfo(x.dtype).eps ** 0.6 + 0 * a
            )
            refitted = free.any() & found.converged
            sparse = jnp.where(refitted, (found.x + found.x.T) / 2, sparse)
        logarithm = sparse
        if powered:
            lifted, floor = eye + a * sparse, _floor(pilot, a)
            lifted += matrices.spectral(lambda values: jnp.maximum(floor - values, 0), lifted)
            logarithm = jnp.where(a == 0, sparse, matrices.log(lifted) / power)

        covariance, precision = matrices.exp(logarithm), matrices.exp(-logarithm)
        units = pilot.units * _gains(pilot, jnp.diag(covariance))
        covariance, precision = (
            covariance * jnp.outer(units, units),
            precision / jnp.outer(units, units),
        )
        status = first_failure(
            (jnp.isfinite(x).all() & (jnp.ptp(x, axis=0) > 0), Status.BAD_INPUT),
            (
                jnp.isfinite(losses.min()) & jnp.isfinite(covariance + precision),
                Status.NOT_IDENTIFIED,
            ),
        )
        by_scale = losses.reshape(len(self.scales), -1, losses.shape[1])
        best = np.arange(len(self.scales)), by_scale.min(axis=2).argmin(axis=1)
        return SparseCovariance(
            covariance=covariance,
            precision=precision,
            mean=pilot.mean,
            sparse=sparse,
            units=units,
            refitted=refitted,
            scale=a,
            threshold=threshold,
            shrinkage=pilot.shrinkage,
            standardized=standardize,
            thresholds=thresholds.reshape(by_scale.shape)[best],
            losses=by_scale[best],
            status=status,
            scales=self.scales,
            columns=None,
        )
