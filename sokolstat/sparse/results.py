"""What the l1 fits return."""

from typing import Any

import equinox as eqx
import numpy as np
from jax import Array

from sokolstat.core.parameters import Layout
from sokolstat.core.report import Fit, Summary, Table, labels


class L1Fit(Fit):
    """One penalised fit, or a path of them on a leading axis."""

    coefs: Array  # the parameters as a flat vector
    penalties: Array  # for a ball, its multiplier
    radii: Array  # the weighted l1 norm of the parameters
    rss: Array
    df: Array | None  # Stein's
    df_se: Array | None  # zero where df is exact
    risk: Array | None  # estimates the summed, weighted squared error of the fitted values
    sigma: Array | None  # the noise behind `risk`, at weight one
    status: Array
    layout: Layout = eqx.field(static=True)

    @property
    def params(self) -> Any:
        """The estimates, in the structure of `start`."""
        return self.layout.unflatten(self.coefs)

    @property
    def names(self) -> tuple[str, ...]:
        return self.layout.names

    @property
    def is_path(self) -> bool:
        return self.rss.ndim > self.status.ndim

    def __repr__(self) -> str:
        size = f", {self.rss.shape[-1]} points" if self.is_path else ""
        state = f"; {why}" if (why := self._obstacle()) else ""
        return f"L1Fit({self.layout.size} parameters{size}{state})"

    def summary(self) -> Summary:
        self._require_one()
        nonzero = np.count_nonzero(self.coefs, axis=-1)
        columns = {
            "penalty": self.penalties,
            "radius": self.radii,
            "nonzero": nonzero,
            "rss": self.rss,
        }
        notes = ["The estimates are shrunk towards zero, and are a local minimum."]
        if self.df is not None:
            columns |= {"df": self.df, "risk": self.risk}
            notes.append(f"df is Stein's, and risk takes the noise to be {self.sigma:.4g}.")
        if self.is_path:
            return Summary("l1 path of nonlinear least squares", [], Table(**columns), notes)
        facts = [", ".join(f"{key} {value:.5g}" for key, value in columns.items()) + "."]
        table = Table(parameter=labels(self.names), estimate=self.coefs)
        return Summary("l1 nonlinear least squares", facts, table, notes)
