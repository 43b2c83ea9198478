"""A sparse covariance, and the blocks into which its sparsity splits the variables."""

from typing import NamedTuple

import equinox as eqx
import numpy as np
from jax import Array
lazy from scipy.optimize import brentq
lazy from scipy.sparse.csgraph import connected_components

from sokolstat.core.options import count
from sokolstat.core.report import Fit, Summary, Table, labels
from sokolstat.core.table import Names, column_names


class SparseCovariance(Fit):
    """A covariance that is sparse on the scale of a matrix power or logarithm."""

    covariance: Array
    precision: Array  # its inverse
    mean: Array
    sparse: Array  # the logarithm, or power, of the covariance of the columns over `units`
    units: Array
    scale: Array
    threshold: Array
    shrinkage: Array  # of the pilot towards the identity
    standardized: Array
    refitted: Array  # False if the refit does not apply, or nearly equal columns defeated it
    thresholds: Array  # tried at each of `scales`
    losses: Array  # for those: a held-out row's mean -2 log likelihood, less its constant
    status: Array
    scales: tuple[float, ...] = eqx.field(static=True)
    columns: Names = eqx.field(static=True)

    @property
    def names(self) -> tuple:
        return column_names(self.columns, self.mean.shape[-1])

    def blocks(self) -> list[list[int]]:
        """Positions of the columns in each independent block, largest first.

        They are the connected components of `sparse`, and of the covariance and its inverse too.
        """
        self._require_one()
        number, owners = connected_components(np.asarray(self.sparse) != 0, directed=False)
        return sorted(
            (np.flatnonzero(owners == k).tolist() for k in range(number)), key=len, reverse=True
        )

    def __repr__(self) -> str:
        state = f"; {why}" if (why := self._obstacle()) else ""
        return f"SparseCovariance({self.mean.shape[-1]} columns{state})"

    def summary(self) -> Summary:
        sizes, names, sparse = (
            list(map(len, self.blocks())),
            labels(self.names),
            np.asarray(self.sparse),
        )
        first, second = np.nonzero(np.triu(sparse, 1))
        order = np.argsort(-np.abs(sparse[first, second]))
        covariances = np.asarray(self.covariance)[first, second]
        table = Table(
            first=names[first],
            second=names[second],
            entry=sparse[first, second],
            covariance=covariances,
        )
        facts = [
            f"Scale {self.scale:g}, threshold {self.threshold:.3g}, on the "
            f"{'correlations' if self.standardized else 'covariances'}, "
            f"shrunk by {self.shrinkage:.2g}.",
            f"{len(first)} entries make {len(sizes)} blocks, the largest of {sizes[0]}.",
        ]
        return Summary("Sparse covariance", facts, table[order])


class Rows(NamedTuple):
    exact: float
    d_star: float


def expected_rows(size: int, entries: int) -> Rows:
    """The expected number of non-zero rows of a symmetric matrix with `entries` placed at random.

    `d_star` is Battey's (2017) approximation. It overstates the number of eigenvalues of the
    exponential that differ from one, and of non-zeros in their eigenvectors.

    >>> print("{:.1f} {:.1f}".format(*ss.nuisance.expected_rows(100, 50)))
    63.4 62.8
    """
    p, s = count(size, "size", 2), count(entries, "entries", 0)
    if s > (places := p * (p + 1) // 2):
        raise ValueError(f"A symmetric matrix of size {p} has only {places} entries, not {s}.")
    missed = np.prod(np.maximum(1 - s / (places - np.arange(p)), 0))

    def excess(d: float) -> float:
        return (p + 3) * p / (2 * (p + 1)) * (np.log(p / (p - d)) - d / (2 * p * (p - d))) - s

    # Past this point the equation turns back, and the approximation has no root.
    root = brentq(excess, 0, p - 0.5) if excess(p - 0.5) > 0 else np.nan
    return Rows(float(p * (1 - missed)), float(root))  # pyright: ignore[reportArgumentType]
