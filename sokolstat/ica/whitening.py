"""Reading the data, and turning them into uncorrelated rows of unit variance."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from sokolstat.core.devices import chunk, on_cpu
from sokolstat.core.linalg import correlation, inverse_root
from sokolstat.core.loops import is_traced, total
from sokolstat.core.padding import extended, padded_rows
from sokolstat.core.report import changed
from sokolstat.core.status import Status, first_failure, guarded, peek
from sokolstat.core.table import Names, read_columns, require_complete
from sokolstat.solvers.implicit import stationary


class Sample(NamedTuple):
    values: Array  # (rows, columns), perhaps padded
    rows: Array  # before the padding, as a real number

    @classmethod
    def of(cls, x: Any) -> Sample:
        size = padded_rows(x, len(x), 4 * x.shape[1])
        return cls._make([x if size is None else extended(x, size), x.dtype.type(len(x))])


class Moments(NamedTuple):
    centred: Array  # (rows, columns); zero in the padding
    rows: Array
    mean: Array
    scale: Array
    correlation: Array
    status: Array


class Blocks(NamedTuple):
    """Signals in stretches that stay in the cache, padded with zeros."""

    values: Array  # (blocks, signals, length)
    real: Array  # (blocks, length)

    @classmethod
    def of(cls, data: Moments, weights: Array, dtype: Any) -> Blocks:
        """The signals `weights @ data.centred.T`."""
        n, p = data.centred.shape
        count = -(-n // max(100 * len(weights), 5000 if on_cpu() else chunk() // p))
        padded = jnp.pad(data.centred, ((0, -n % count), (0, 0))).reshape(count, -1, p)
        values = lax.map(lambda block: (weights @ block.T).astype(dtype), padded)
        return cls(
            values, (jnp.arange(values[:, 0].size) < data.rows.astype(int)).reshape(count, -1)
        )

    @property
    def rows(self) -> Array:
        return self.real.sum().astype(self.values.dtype)

    def turned(self, rotation: Array) -> Blocks:
        return self._replace(values=lax.map(rotation.astype(self.values.dtype).dot, self.values))

    def mean(self, sums: Callable[[Array, Array], Array]) -> Array:
        """`sums(values, real)` over the blocks, for each row."""
        return total(lambda block: sums(*block), self) / self.rows


def read(X: Any, dtype: np.dtype, most: int) -> tuple[Any, Names]:
    x, names = read_columns(X, dtype)
    if x.shape[1] > most:
        raise ValueError(
            f"X has {x.shape[1]} columns, and the limit is {most}. Rows must be the observations."
        )
    return x, names


def require_rows(x: Any, dimensions: int) -> None:
    if len(x) < dimensions + 3:
        raise ValueError(
            f"X has {len(x)} rows, too few for {dimensions} sources. Rows must be the observations."
        )


def _floor(dtype: Any) -> float:
    """The unexplained variance below which a standardised column adds nothing to the others."""
    return float(jnp.finfo(dtype).eps) ** 0.7


def moments(sample: Sample) -> Moments:
    x, rows = sample
    real = jnp.arange(len(x)) < rows.astype(int)
    mean = x[0] + jnp.where(real[:, None], x - x[0], 0).sum(axis=0) / rows
    centred = jnp.where(real[:, None], x - mean, 0)
    covariance = centred.T @ centred / rows
    matrix, scale = correlation(covariance)
    varies = scale > 100 * jnp.finfo(x.dtype).eps * jnp.abs(mean)  # beyond the mean's rounding
    status = first_failure((jnp.isfinite(covariance), Status.BAD_INPUT), (varies, Status.COLLINEAR))
    return Moments(centred, rows, mean, scale, matrix, status)


def whitener(matrix: Array, dimensions: int) -> tuple[Array, Array]:
    """Rows that whiten the leading principal subspace of a correlation matrix, and a status."""
    if dimensions == len(matrix):
        rows = inverse_root(matrix).T
    else:
        basis = _leading(matrix, dimensions)
        rows = (basis @ inverse_root(basis.T @ matrix @ basis)).T
    return rows, first_failure(((rows**2).sum(axis=0) * _floor(rows.dtype) < 1, Status.COLLINEAR))


def _leading(matrix: Array, k: int) -> Array:
    """A basis of the subspace. Its derivative needs a gap only after the k-th eigenvalue."""
    values, vectors = jnp.linalg.eigh(lax.stop_gradient(matrix))
    values, vectors = values[::-1], vectors[:, ::-1]
    vectors *= jnp.where(np.cos(np.arange(len(values))).astype(values.dtype) @ vectors < 0, -1, 1)
    gaps = values[:k] - values[k:, None]
    zero, free = jnp.zeros_like(gaps), jnp.ones(gaps.shape, bool)
    tilt = stationary(_tilt_gradient, zero, free, gaps, vectors.T @ matrix @ vectors)
    return vectors[:, :k] + vectors[:, k:] @ tilt


@jax.grad
def _tilt_gradient(tilt: Array, matrix: Array) -> Array:
    basis = jnp.vstack([jnp.eye(tilt.shape[1], dtype=tilt.dtype), tilt])
    return -jnp.trace(jnp.linalg.solve(basis.T @ basis, basis.T @ matrix @ basis)) / 2


def run(plan: Callable, inputs: tuple, names: Names, *, reducible: bool) -> Any:
    """Run a plan whose first input is X, and name the columns of its result or refusal."""
    result = changed(guarded(plan, (Sample.of(inputs[0]), *inputs[1:])), columns=names)
    status = peek(result.status)
    if status not in (Status.BAD_INPUT, Status.COLLINEAR) or is_traced(inputs):
        return result
    x = np.asarray(inputs[0])
    require_complete(x, names)
    if status == Status.BAD_INPUT:
        raise ValueError("The squares of X overflow. Rescale it.")
    keys = np.fromiter(names or range(x.shape[1]), object)
    if len(constant := keys[x.std(axis=0) <= 200 * np.finfo(x.dtype).eps * np.abs(x[0])]):
        raise ValueError(f"Columns {constant.tolist()} of X are constant. Remove them.")
    values, vectors = np.linalg.eigh(np.corrcoef(x.T))
    null = values <= max(10 * _floor(x.dtype), values[0])
    involved = keys[np.linalg.norm(vectors[:, null], axis=1) > 1e-4].tolist()
    fix = f", or pass components={np.sum(~null)}" * reducible
    raise ValueError(
        f"X has rank {np.sum(~null)}, since the columns {involved} are linearly dependent. Remove "
        f"{null.sum()} of them{fix}."
    )
