"""The precision policy: float64, unless the caller asks for float32."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from sokolstat.core import frames
from sokolstat.core.devices import is_remote
from sokolstat.core.loops import is_traced


def enable_x64() -> None:
    """Let JAX compute in float64. Call it once, before creating any JAX array."""
    jax.config.update("jax_enable_x64", True)


def working_dtype(dtype: DTypeLike | None) -> np.dtype:
    """The dtype that a fit computes in."""
    chosen = np.dtype(np.float64 if dtype is None else dtype)
    if chosen not in (np.float32, np.float64):
        raise ValueError(f"dtype must be float64 or float32, got {chosen}.")
    if jax.dtypes.canonicalize_dtype(chosen) != chosen:
        raise ValueError(
            "sokolstat computes in float64, which JAX has switched off. Call ss.enable_x64() "
            "before creating any array, or pass dtype=float32."
        )
    return chosen


def as_float(value: Any, name: str, dtype: DTypeLike) -> Any:
    """A NumPy array of `dtype`, or a JAX array if `value` is traced. Masked cells become NaN."""
    if is_traced(value):
        value = jnp.asarray(value)
    elif np.ma.isMaskedArray(value):
        value = np.ma.filled(value.astype(dtype), np.nan)
    else:
        value = frames.as_numbers(value, name)
    try:
        array = value if is_traced(value) else np.asarray(value)
        if array.dtype.kind in "biufOV":
            return array.astype(dtype, copy=False)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must be a rectangular array of numbers: {error}") from None
    raise ValueError(f"{name} must hold real numbers, got {array.dtype}.")


def require(value: Any, name: str, holds: Any, demand: str) -> None:
    """Raise unless `holds(value)` everywhere. Traced or spread values are left to the status."""
    if is_remote(value) or np.all(passed := holds(np.asarray(value))):
        return
    place = tuple(np.argwhere(~np.asarray(passed))[0].tolist())
    entry = f"{name}{list(place)}" if place else "it"
    raise ValueError(f"{name} must be {demand}, but {entry} is {np.asarray(value)[place]}.")
