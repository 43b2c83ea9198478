"""How finely a window must be cut for quadrature to meet every pulse of an intensity."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from sokolstat.core.loops import is_traced
from sokolstat.counting.events import Record
from sokolstat.counting.history import Grid, Rates

SAMPLES = 2**16
PARTS = 32, 256, 2048, 16_384
PANELS = 8, 128, 2048


@jax.jit
def _sampled(rates: Rates, start: Array, end: Array) -> Array:
    """The intensities across the window, without an event and after one at its start."""
    times = jnp.linspace(start, end, SAMPLES + 2)[1:-1]
    states = rates.initial, rates.update(rates.initial, start, jnp.int32(0))
    return jnp.hstack([jax.vmap(rates.intensity, (0, None))(times, x) for x in states]).T


def _hides(samples: np.ndarray, stride: int) -> bool:
    """Whether much more happens between every `stride`-th sample than those show."""
    coarse = samples[:, ::stride]
    between = samples[:, : (coarse.shape[1] - 1) * stride].reshape(len(samples), -1, stride)
    with np.errstate(all="ignore"):
        shown = np.pad(np.abs(np.diff(coarse)), ((0, 0), (1, 1)))
        nearby = shown[:, :-2] + shown[:, 1:-1] + shown[:, 2:]
        return bool((np.ptp(between, axis=2) > 3 * nearby + 1e-6 * np.abs(coarse[:, 1:])).any())


def parts_for(rates: Rates, record: Record) -> int:
    """The parts of the window in which each pulse meets a node, or a guess if that is traced."""
    if rates.steady or rates.integral is not None:
        return PARTS[0]
    samples = _sampled(rates, record.since.min(), record.until.max())
    if is_traced(samples):
        return max(PARTS[0], PARTS[2] // len(record.since))
    samples = np.asarray(samples)
    for parts in PARTS[:-1]:
        # A pulse that slips between the nodes cannot meet the samples at both offsets.
        stride = SAMPLES // (4 * parts)
        if not any(_hides(samples[:, offset:], stride) for offset in (0, stride // 2)):
            return parts
    return PARTS[-1]


def resolved(run: Callable[[Grid], Any], rates: Rates, record: Record) -> tuple[Any, Grid]:
    """`run(grid)` with more panels while Python sees NaN in its result, and that grid."""
    parts = parts_for(rates, record)
    for panels in PANELS:
        found = run(grid := Grid(parts, panels))
        if is_traced(found) or not any(np.isnan(x).any() for x in jax.tree.leaves(found)):
            return found, grid
        if rates.steady or rates.integral is not None:
            break
    raise ValueError(
        "An intensity is negative or not a number along these events, or swings too fast to "
        "integrate. In the last case give integral=."
    )
