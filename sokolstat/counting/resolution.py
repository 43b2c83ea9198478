"""How finely a window must be cut for quadrature to meet every pulse of an intensity."""

from itertools import pairwise

import jax.numpy as jnp
from jax import Array

SAMPLES = 2**15
PARTS = 32, 256, 2048, 8192


def _hides(samples: Array, stretch: Array, stride: int) -> Array:
    """Whether much more happens between every `stride`-th sample than their bends show."""
    coarse, ends = samples[::stride], stretch[::stride]
    between = samples[: (len(coarse) - 1) * stride].reshape(-1, stride, samples.shape[1])
    share = jnp.arange(stride, dtype=samples.dtype)[:, None] / stride
    line = coarse[:-1, None] + share * jnp.diff(coarse, axis=0)[:, None]
    bends = jnp.pad(jnp.abs(jnp.diff(coarse, 2, axis=0)), ((1, 1), (0, 0)), "edge")
    rounding = jnp.finfo(samples.dtype).eps ** 0.4 * jnp.abs(coarse[1:])
    hidden = jnp.abs(between - line).max(axis=1) > 2 * (bends[:-1] + bends[1:]) + rounding
    # Each event begins a panel, so what follows it is seen.
    return (hidden & (ends[1:] == ends[:-1])[:, None]).any()


def parts_for(samples: Array, stretch: Array) -> Array:
    """The parts of the window in which each pulse meets a node.

    `samples` holds the intensities at even times, and `stretch` labels their intervals.
    """
    parts = jnp.array(PARTS[0])
    for coarse, finer in pairwise(PARTS):
        # A pulse that slips between the nodes cannot meet the samples at both offsets.
        stride = SAMPLES // (4 * coarse)
        hides = [_hides(samples[k:], stretch[k:], stride) for k in (0, stride // 2)]
        parts = jnp.where(hides[0] | hides[1], finer, parts)
    return parts
