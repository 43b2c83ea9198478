"""How near to Gaussian two sources can be and still be separated."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial
from jax.typing import DTypeLike

from sokolstat.core.batching import run_keyed
from sokolstat.core.options import count, levels_of, require_key
from sokolstat.core.precision import working_dtype
from sokolstat.core.report import Report, Summary, Table
from sokolstat.ica.components import Unmix
from sokolstat.ica.whitening import Sample


class Contamination(Report):
    """For each number of rows and each rho, what ICA achieved over the replicates."""

    sizes: np.ndarray
    rhos: np.ndarray
    error: np.ndarray  # (sizes, rhos): the median angle to the truth, in degrees
    identified: np.ndarray  # the share of fits that claimed to know the sources

    def __repr__(self) -> str:
        return f"Contamination({len(self.sizes)} sizes, {len(self.rhos)} rhos)"

    def summary(self) -> Summary:
        table = Table(
            rows=np.repeat(self.sizes, len(self.rhos)),
            rho=np.tile(self.rhos, len(self.sizes)),
            error=self.error.ravel(),
            identified=self.identified.ravel(),
        )
        note = "error is the median angle to the true sources, in degrees. Guessing gives 22.5."
        return Summary("Contaminated Gaussian sources", [], table, [note])


def contamination(
    *,
    key: Array,
    rhos: Any = (0.125, 0.25, 0.375, 0.5, 0.625, 0.75),
    sizes: Any = (1000, 10_000, 100_000),
    replicates: int = 100,
    dtype: DTypeLike | None = None,
) -> Contamination:
    """Unmix two sources that are +-1 with probability `n ** -rho`, and otherwise standard normal.

    As the n rows grow, the error vanishes below rho = 1/2 and is that of a guess above it, though
    the sources are never exactly Gaussian (Sokol, Maathuis and Falkeborg). It cannot be traced.
    """
    require_key(key, "The experiment")
    rhos = levels_of(rhos, "rhos", working_dtype(dtype))
    sizes = [count(size, "Each of sizes", 10) for size in np.ravel(sizes)]
    replicates = count(replicates, "replicates", 1)
    runs = [
        run_keyed(Partial(_replicate, rhos, np.arange(size)), key, replicates, label=f"{size} rows")
        for size in sizes
    ]
    errors, identified = np.moveaxis(np.array(runs), 1, 0)
    return Contamination(np.array(sizes), rhos, np.median(errors, axis=1), identified.mean(axis=1))


def _replicate(rhos: Array, rows: Array, key: Array) -> tuple[Array, Array]:
    n, dtype = len(rows), rhos.dtype
    drawing, choosing, starting = jax.random.split(key, 3)
    normal = jax.random.normal(drawing, (n, 2), dtype)
    uniform = jax.random.uniform(choosing, (n, 2), dtype)

    def one(rho: Array) -> tuple[Array, Array]:
        # The method is equivariant and starts at random, so the mixing may be the identity.
        sources = jnp.where(uniform < n**-rho, jnp.sign(normal), normal)
        found = Unmix(2)((Sample.of(sources), starting, jnp.array(0.01 / n**0.5, dtype)))
        sizes = jnp.abs(found.unmixing[0])
        return jnp.degrees(jnp.arctan2(sizes.min(), sizes.max())), found.identified.all()

    return jax.lax.map(one, rhos)
