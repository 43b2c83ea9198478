"""Cross-validation: the folds, and the errors of a path refitted without each."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from sokolstat.core.loops import is_traced, progress
from sokolstat.core.table import Data
from sokolstat.risk.perturbation import GOLDEN
from sokolstat.sparse.design import Design


def even_folds(rows: int, number: int) -> np.ndarray:
    """The golden ratio spreads each fold evenly over sorted rows, and over any repeating layout."""
    return np.argsort(np.argsort(np.arange(rows) * GOLDEN % 1)) * min(number, rows) // rows


def held_out(
    fit: Callable[[Data], tuple[Design, Array, Any]],
    data: Data,
    folds: Any,
    number: int,
    reads: Any,
) -> tuple[Any, Any]:
    """The summed squared error of prediction in the first `number` folds, and each one's verdict.

    `fit` returns its design, its coefficients and a verdict. `reads` holds its other arrays.
    """
    x, y, given = data
    weights = np.ones(len(y), y.dtype) if given is None else given

    def fold(k: Any) -> tuple[Array, Any]:
        held = folds == k
        design, coefs, verdict = fit(Data(x, y, weights * ~held))
        test = Data(x, y, weights * held)
        if not is_traced(held):
            test = Data._make(np.asarray(column)[held] for column in test).padded()
        return _squared_error(design.x_mean, design.y_mean, coefs, *test), verdict

    if is_traced(data, reads):
        errors, verdicts = lax.map(fold, jnp.arange(number))
    else:
        turns = progress(range(number), "folds")
        errors, verdicts = map(np.stack, zip(*jax.device_get(list(map(fold, turns))), strict=True))
    return errors.sum(axis=0), verdicts


@jax.jit
def _squared_error(
    x_mean: Array, y_mean: Array, coefs: Array, x: Array, y: Array, weights: Array
) -> Array:
    return (y - y_mean - coefs @ (x - x_mean).T) ** 2 @ weights
