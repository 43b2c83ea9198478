"""A curve's response and weights as arrays, and the model's output in the response's shape."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from sokolstat.core.loops import is_traced
from sokolstat.core.precision import require
from sokolstat.estimation.data import Reader


@dataclass(frozen=True)
class Response:
    """Arranges what the model returns like y."""

    names: tuple | None  # of several responses
    trailing: tuple[int, ...]
    titles: dict = field(compare=False)  # of x and y, for pictures

    def __call__(self, mean: Any) -> Array:
        if isinstance(mean, Mapping):
            if self.names is None or set(mean) != set(self.names):
                raise ValueError(f"The model returns {list(mean)}, but y has {self.names}.")
            mean = [mean[name] for name in self.names]
        if isinstance(mean, list | tuple):
            mean = jnp.stack(jnp.broadcast_arrays(*mean), axis=-1)
        if mean is None:
            raise ValueError("The model returns None. It must return the fitted values.")
        mean = jnp.asarray(mean)
        return mean[:, 0] if not self.trailing and mean.shape[1:] == (1,) else mean


def _stacked(columns: Any, name: str) -> Any:
    if len({jnp.shape(column) for column in columns}) != 1:
        raise ValueError(f"The columns of {name} must have one length.")
    return (jnp if is_traced(columns) else np).stack(columns, axis=-1)


def read_response(reader: Reader, y: Any) -> tuple[Any, Response]:
    y, names = reader.numbers(y, "y"), None
    if isinstance(y, Mapping):
        names, y = tuple(y), list(y.values())
    if isinstance(y, list | tuple):
        y = _stacked(y, "y")
    if not y.ndim:
        raise ValueError("y must have rows, but is one number.")
    y = y[:, 0] if y.shape[1:] == (1,) else y
    return y, Response(names, y.shape[1:], reader.titles)


def read_weights(
    reader: Reader, weights: Any, sigma: Any, shape: tuple, names: tuple | None = None
) -> Any:
    """Weights that broadcast against `shape`: for each row, each entry or each response."""
    if weights is None and sigma is None:
        return None
    if weights is not None and sigma is not None:
        raise ValueError("Give either weights (relative) or sigma (known errors), not both.")
    name = "weights" if sigma is None else "sigma"
    values = reader.numbers(weights if sigma is None else sigma, name)
    if isinstance(values, Mapping):
        if names is not None and set(values) == set(names):
            values = _stacked(jnp.broadcast_arrays(*(values[key] for key in names)), name)
        else:
            values = _stacked(jax.tree.leaves(values), name)
    if values.shape[:1] == shape[:1] and values.size == (shape or (1,))[0]:
        values = values.reshape(shape[:1] + (1,) * (len(shape) - 1))
    elif values.shape == shape[1:]:
        values = values[None] if values.ndim else values
    elif values.shape not in ((), shape):
        raise ValueError(f"{name} has shape {values.shape}, but the response has {shape}.")
    if sigma is None:
        require(values, name, lambda w: ~((w < 0) | np.isinf(w)), "finite and not negative")
        return values
    require(values, name, lambda sigma: ~(sigma <= 0), "positive")
    return jnp.where(values > 0, values**-2, jnp.nan) if is_traced(values) else values**-2
