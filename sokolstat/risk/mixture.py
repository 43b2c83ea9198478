"""A prior on a grid of atoms, fitted to the observations' marginal density."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

WIDEST_GAP = 8  # in standard deviations of one observation
EM_STEPS = 300


def binned(t: Array, size: int) -> tuple[Array, Array, Array]:
    """An even grid about the sorted `t` that skips wide gaps, its counts, and its spacing."""
    steps = jnp.minimum(jnp.diff(t, prepend=t[0] - WIDEST_GAP / 2), WIDEST_GAP)
    u = jnp.cumsum(steps)
    spacing = (u[-1] + WIDEST_GAP / 2) / (size - 1)
    grid = spacing * jnp.arange(size, dtype=t.dtype)
    nearest = jnp.searchsorted((u[1:] + u[:-1]) / 2, grid) if len(t) > 1 else 0
    cell = jnp.minimum((u / spacing).astype(int), size - 2)
    share = u / spacing - cell
    counts = jnp.zeros_like(grid).at[cell].add(1 - share).at[cell + 1].add(share)
    return t[nearest] + grid - u[nearest], counts, spacing


def prior(table: Array, counts: Array, spacing: Array | None) -> Array:
    """The atoms' masses, from each point's log likelihood at each.

    Maximum likelihood is spiky, and would report tiny variances for sparse data. So each atom is
    blurred by the error of its own position, and all by a width that leaving points out chooses.
    """
    likelihood, total, size = jax.nn.softmax(table, axis=1), counts.sum(), table.shape[1]
    tiny = float(jnp.finfo(table.dtype).tiny) ** 0.25

    def step(masses: Array, _: None) -> tuple[Array, None]:
        # On a CPU, these sums take a third of the time of the products with `@`.
        pulls = counts / total / (likelihood * masses).sum(axis=1)
        return masses * (pulls[:, None] * likelihood).sum(axis=0) + tiny, None

    masses = lax.scan(step, jnp.full(size, 1 / size, table.dtype), length=EM_STEPS)[0]
    squares = (np.arange(size)[:, None] - np.arange(size)).astype(table.dtype) ** 2
    own = jnp.full_like(masses, 0.05)  # variances, in squared steps of the grid
    if spacing is not None:
        own += 4 / (0.5 + total * jnp.exp(-squares * spacing**2 / 2) @ masses) / spacing**2

    def blur(width: Array) -> Array:
        return jax.nn.softmax(-squares / (2 * (own + width**2))[:, None], axis=1)

    def held_out(width: Array) -> Array:
        seen = likelihood @ blur(width).T
        others = total * seen @ masses - (seen * likelihood) @ masses / (likelihood @ masses)
        return counts @ jnp.log(jnp.maximum(others, 0) + 1 / size)

    widths = jnp.asarray(np.r_[0, np.geomspace(1, size, 9)], table.dtype)
    return masses @ blur(widths[jnp.argmax(lax.map(held_out, widths))]) + tiny


def moments(logpdf: Callable, atoms: Array, masses: Array, x: Array) -> tuple[Array, Array, Array]:
    """Tweedie's mean and variance, without their cancellation, and the log marginal."""
    logs = jnp.log(masses) + jax.vmap(logpdf, (0, None))(atoms, x)
    mean = (shares := jax.nn.softmax(logs)) @ atoms
    return mean, shares @ (atoms - mean) ** 2, jax.nn.logsumexp(logs)
