"""What the linear models return."""

from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import Array

from sokolstat.core.report import Fit, Summary, Table, labels
from sokolstat.core.table import Names, column_names, like_training
from sokolstat.risk.results import OPTIMISM

CRITERIA = {
    "sure": "SURE",
    "bic": "BIC",
    "loo": "leave-one-out error",
    "cv": "cross-validated error",
}


class _Linear(Fit):
    columns: eqx.AbstractVar[Names]

    def _predict(self, X: Any, coefs: Array, intercepts: Array) -> Array:
        self._require_one(traced=True)
        x = like_training(X, self.columns, coefs.shape[-1], coefs.dtype)
        return coefs @ jnp.asarray(x).T + intercepts[..., None]

    def _shown(self, text: str) -> str:
        state = f"; {why}" if (why := self._obstacle()) else ""
        return f"{type(self).__name__}({text}{state})"


class LinearPath(_Linear):
    """Linear fits on a leading axis, in the order asked for."""

    penalties: Array  # or sizes, for a path over those
    coefs: Array  # in the units of the data
    intercepts: Array
    rss: Array | None
    df: Array | None  # with the intercept and any jumps
    divergence: Array | None  # df without the jumps
    risk: Array | None  # estimates the summed, weighted squared error of the fitted values
    sigma: Array | None  # the noise behind `risk`, at weight one
    criterion: Array | None  # what `select` minimises
    best: Array | None  # the position at which it does
    spread: Array  # of each column
    status: Array
    columns: Names = eqx.field(static=True)
    title: str = eqx.field(static=True)
    axis: str = eqx.field(static=True)  # "penalty" or "size"
    select: str = eqx.field(static=True)

    @property
    def names(self) -> tuple:
        return column_names(self.columns, self.coefs.shape[-1])

    def predict(self, X: Any) -> Array:
        """Predictions at every point, of shape (points, rows). A frame is matched by name."""
        return self._predict(X, self.coefs, self.intercepts)

    def choice(self) -> list[str]:
        """In words: where the criterion is least, and whether it was still falling."""
        if self.best is None or self.criterion is None:
            return []
        levels, values = np.asarray(self.penalties), np.asarray(self.criterion)
        text = f"The {CRITERIA[self.select]} is least at {self.axis} {levels[self.best]:.4g}"
        order = np.unique(-levels if self.axis == "penalty" else levels, return_index=True)[1]
        gain = values[order[max(len(order) - 2, 0)]] - values[self.best]
        edge = self.best == order[-1] and gain > 1e-3 * abs(values[self.best])
        return [text + (", the end of the path, and may fall further beyond it." if edge else ".")]

    def __repr__(self) -> str:
        return self._shown("{} points, {} columns".format(*self.coefs.shape[-2:]))

    def summary(self) -> Summary:
        self._require_one()
        columns = {self.axis: self.penalties, "nonzero": np.count_nonzero(self.coefs, axis=1)}
        columns |= {"rss": self.rss, "df": self.df, "risk": self.risk}
        if self.select != "sure":
            columns[self.select] = self.criterion
        facts = [] if self.sigma is None else [f"Risk takes the noise to be {self.sigma:.4g}."]
        facts += self.choice()
        table = Table(**{name: column for name, column in columns.items() if column is not None})
        return Summary(f"{self.title} path", facts, table, [OPTIMISM] * (self.risk is not None))


class LinearFit(_Linear):
    """One linear fit, in the units of the data."""

    coef: Array  # in the units of the data
    intercept: Array
    fitted: Array
    penalty: Array
    rss: Array | None
    df: Array | None  # with the intercept and any jumps
    risk: Array | None  # estimates the summed, weighted squared error of the fitted values
    sigma: Array | None  # the noise behind `risk`, at weight one
    se: Array | None  # of `coef`, for least squares
    path: LinearPath | None  # from which the penalty was chosen
    status: Array
    columns: Names = eqx.field(static=True)
    title: str = eqx.field(static=True)

    @property
    def names(self) -> tuple:
        return column_names(self.columns, self.coef.shape[-1])

    def predict(self, X: Any) -> Array:
        """Predictions for new rows. A frame's columns are matched by name."""
        return self._predict(X, self.coef, self.intercept)

    def __repr__(self) -> str:
        return self._shown(f"{self.title.lower()}, {self.coef.shape[-1]} columns")

    def summary(self) -> Summary:
        """The coefficients that are not zero. `to_frame` has them all."""
        table = self._table()
        numbers = {"intercept": self.intercept, "penalty": self.penalty, "rss": self.rss}
        numbers |= {"df": self.df, "sigma": self.sigma, "risk": self.risk}
        facts = [", ".join(f"{key} {x:.5g}" for key, x in numbers.items() if x is not None) + "."]
        kept = table["estimate"] != 0
        notes = [] if kept.all() else [f"Coefficients at zero, not shown: {(~kept).sum()}."]
        if self.path is not None:
            notes += [*self.path.choice(), OPTIMISM]
        return Summary(self.title, facts, table[kept], notes)

    def _table(self) -> Table:
        self._require_one()
        errors = {} if self.se is None else {"se": self.se}
        return Table(column=labels(self.names), estimate=self.coef, **errors)

    def to_frame(self, backend: Any = "pandas") -> Any:
        """Every column's coefficient. The intercept is `intercept`."""
        return self._table().to_frame(backend)
