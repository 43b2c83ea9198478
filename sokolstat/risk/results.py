"""What the risk estimates return."""

from typing import Any

import equinox as eqx
import numpy as np
from jax import Array

from sokolstat.core.parameters import flatten
from sokolstat.core.report import Fit, Summary, Table, labels

OPTIMISM = "The least risk on a path is optimistic; ss.sure of the whole procedure is not."


class _Numbers(Fit):
    """A result whose summary is a few named numbers."""

    def _shown(self, **numbers: Any) -> str:
        state = self._obstacle() or ", ".join(f"{k}={x:.5g}" for k, x in numbers.items())
        return f"{type(self).__name__}({state})"

    def _listed(self, title: str, rows: dict[str, tuple], notes: list[str]) -> Summary:
        self._require_one()
        rows = {name: row for name, row in rows.items() if row[0] is not None}
        values, errors = np.array(list(rows.values()), float).T
        table = Table(quantity=labels(rows), estimate=values, simulation_se=errors)
        return Summary(title, [], table, notes)


class Risk(_Numbers):
    """An estimator's fit, and an estimate of its summed squared error."""

    fitted: Array
    risk: Array  # may be negative
    df: Array  # with the jumps
    rss: Array
    divergence: Array | None  # df without the jumps; None if JAX cannot differentiate
    uncorrected: Array | None  # the risk that the divergence alone would give
    risk_se: Array  # from probes and perturbations, for this y
    df_se: Array
    error: Array | None  # how far risk lies from the actual loss; for a continuous estimator
    status: Array

    def __repr__(self) -> str:
        return self._shown(risk=self.risk, df=self.df)

    def summary(self) -> Summary:
        self._require_one()
        rows = {
            "risk": (self.risk, self.risk_se),
            "training error": (self.rss, 0),
            "df": (self.df, self.df_se),
        }
        notes = ["Risk is the squared error of the fit about the true mean, summed over entries."]
        if self.error is not None:
            notes.append(f"The actual error typically differs from it by {self.error:.3g}.")
        elif self.divergence is not None:
            notes.append(
                f"Without the jumps, df would be {self.divergence:.4g} and risk "
                f"{self.uncorrected:.4g}."
            )
        return self._listed("Stein's risk estimate", rows, notes)


class Divergence(_Numbers):
    """Stein's degrees of freedom: the trace of an estimator's Jacobian."""

    df: Array
    df_se: Array  # zero where the trace is exact
    status: Array

    def __float__(self) -> float:
        return float(self.df)

    def __repr__(self) -> str:
        return self._shown(df=self.df, df_se=self.df_se)

    def summary(self) -> Summary:
        return self._listed("Divergence", {"df": (self.df, self.df_se)}, [])


class Simulated(_Numbers):
    """Expectations at a known mean, each with its standard error."""

    df: Array  # the covariance of y with its fit, in units of the noise
    df_se: Array
    risk: Array
    risk_se: Array
    divergence: Array | None  # Stein's df; None if JAX cannot differentiate
    divergence_se: Array | None
    gap: Array | None  # df less the divergence
    gap_se: Array | None
    status: Array

    def __repr__(self) -> str:
        return self._shown(df=self.df, risk=self.risk)

    def summary(self) -> Summary:
        rows = {
            "covariance df": (self.df, self.df_se),
            "Stein's df": (self.divergence, self.divergence_se),
            "gap": (self.gap, self.gap_se),
            "risk": (self.risk, self.risk_se),
        }
        return self._listed("Degrees of freedom by simulation", rows, [])


class Tuned(_Numbers):
    """The parameters of least estimated risk, and the risk of tuning them."""

    params: Any  # in the structure of the start, or of one candidate
    fitted: Array
    risk: Array | None  # of the whole procedure, tuning included
    df: Array | None
    risk_se: Array | None  # from perturbations, for this y
    optimistic: Array  # the risk if these parameters had been fixed in advance
    history: Array  # the criterion at each candidate, or at each step
    grid: Any
    status: Array

    def __repr__(self) -> str:
        return self._shown(
            **({"optimistic": self.optimistic} if self.risk is None else {"risk": self.risk})
        )

    def summary(self) -> Summary:
        self._require_one()
        values, layout = flatten(eqx.filter(self.params, eqx.is_array), "params", float)
        facts = [f"Had they been fixed in advance, the risk would be {self.optimistic:.5g}."]
        if self.risk is not None:
            facts.append(
                f"With their choice it is {self.risk:.5g} (simulation se {self.risk_se:.2g}), "
                f"at {self.df:.4g} df."
            )
        table = Table(parameter=labels(layout.names), estimate=values)
        return Summary("Parameters of least estimated risk", facts, table)


class RiskPath(_Numbers):
    """Risk at each of several levels, or at one, and the fit where it is least."""

    levels: Array
    risk: Array
    df: Array  # with the boundary term
    divergence: Array
    uncorrected: Array  # the risk that the divergence alone would give
    rss: Array
    level: Array  # where risk is least
    fitted: Array | None
    sigma: Array
    status: Array
    title: str = eqx.field(static=True)

    def __repr__(self) -> str:
        return self._shown(level=self.level, risk=self.risk.min())

    def summary(self) -> Summary:
        self._require_one()
        columns = {"level": self.levels, "rss": self.rss, "divergence": self.divergence}
        columns |= {"df": self.df, "risk": self.risk}
        table = Table(**{name: np.atleast_1d(column) for name, column in columns.items()})
        facts = [f"Risk is least, {self.risk.min():.6g}, at level {self.level:.7g}."]
        chosen = self.levels.size > 1 and self.fitted is not None
        return Summary(self.title, facts, table, [OPTIMISM] * chosen)


class Posterior(Fit):
    """Each observation's posterior for its own parameter."""

    x: Array
    mean: Array
    variance: Array
    log_marginal: Array  # the density of x
    atoms: Array | None  # the fitted prior; None if the marginal was given
    masses: Array | None
    status: Array
    parameter: str = eqx.field(static=True)

    def __repr__(self) -> str:
        return f"Posterior({self._obstacle() or f'{self.x.size} values of the {self.parameter}'})"

    def summary(self) -> Summary:
        self._require_one()
        columns = {"x": self.x, "mean": self.mean, "sd": np.sqrt(np.asarray(self.variance))}
        table = Table(**{name: np.ravel(column) for name, column in columns.items()})
        notes = ["The spread leaves out the uncertainty of the marginal density."]
        return Summary(f"Posterior of the {self.parameter}, by Tweedie's formula", [], table, notes)
