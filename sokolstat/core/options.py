"""Checks of options that mean the same everywhere."""

import operator
from collections.abc import Collection
from typing import Any

import jax
import numpy as np
from jax.typing import DTypeLike

from sokolstat.core.precision import as_float, require

MOST_NUMBERS = 2**31


def count(value: Any, name: str, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, int | np.integer) or value < least:
        raise ValueError(f"{name} must be a whole number, at least {least}; got {value!r}.")
    return operator.index(value)


def probability(level: Any, dtype: DTypeLike) -> Any:
    level = as_float(level, "level", dtype)
    if level.ndim:
        raise ValueError(f"level must be one number, got shape {level.shape}.")
    require(level, "level", lambda level: (level > 0) & (level < 1), "between 0 and 1")
    return level


def positive(value: Any, name: str, dtype: DTypeLike) -> Any:
    value = as_float(value, name, dtype)
    require(value, name, lambda x: np.isfinite(x) & (x > 0), "positive and finite")
    return value


def levels_of(values: Any, name: str, dtype: DTypeLike) -> Any:
    """Penalties or the like, as a vector."""
    values = as_float(values, name, dtype)
    if values.ndim > 1 or not values.size:
        raise ValueError(f"{name} must be a non-empty vector, got shape {values.shape}.")
    values = values.reshape(-1)
    require(values, name, lambda x: np.isfinite(x) & (x >= 0), "finite and >= 0")
    return values


def require_room(numbers: int, what: str, fix: str) -> None:
    """Refuse an array that would exhaust the memory of most machines."""
    if numbers > MOST_NUMBERS:
        raise ValueError(
            f"{what} would hold {numbers:.3g} numbers, or {numbers / 2**27:,.0f} GiB, and the "
            f"limit is {MOST_NUMBERS // 2**27}. {fix}"
        )


def require_choice(value: Any, name: str, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {tuple(choices)}, got {value!r}.")


def require_key(key: Any, purpose: str) -> None:
    if not isinstance(key, jax.Array | np.ndarray):
        raise ValueError(f"{purpose} needs a key, such as key=jax.random.key(0); got {key!r}.")
