"""Simulated paths, and the effects of interventions."""

from typing import Any

import equinox as eqx
import numpy as np
from jax import Array
from jaxtyping import Bool, Float

from sokolstat.core.distributions import normal_cutoff
from sokolstat.core.graphs import position
from sokolstat.core.report import Fit, Summary, Table, labels

BASES = {
    "exact": "The effects are exact, and take the parameters as known.",
    "simulation": "Errors are those of Monte Carlo, with the same noise in both arms. They leave "
    "out the bias of the step.",
    "network": "Errors carry the uncertainty of the fitted drift, by the delta method. They treat "
    "the chosen edges as given.",
    "shrunk": "The fit is penalised, so the effects are shrunk and the errors leave out that bias. "
    'Use select="network" for effects.',
}


class Paths(Fit):
    """The `values` at each time, with a leading axis for the paths if several were asked for."""

    times: Float[Array, " times"]
    values: Float[Array, "*paths times p"]
    status: Array
    names: tuple = eqx.field(static=True)

    def __repr__(self) -> str:
        return f"Paths({self._obstacle() or f'values of shape {self.values.shape}'})"

    def __getitem__(self, name: Any) -> Array:
        """One variable's values."""
        return self.values[..., position(name, self.names)]

    __iter__ = None

    def summary(self) -> Summary:
        self._require_one()
        values = np.asarray(self.values).reshape(-1, len(self.names))
        path, row = np.divmod(np.arange(len(values)), len(self.times))
        variables = dict(zip(labels(self.names), values.T, strict=True))
        index = {"path": path} if self.values.ndim == 3 else {}
        index["time"] = np.asarray(self.times)[row]
        index = {f"{key} " if key in variables else key: x for key, x in index.items()}
        return Summary("Simulated paths", [], Table(**index, **variables))


class _Uncertain(Fit):
    estimate: Array
    se: Array
    level: Array
    status: Array
    names: tuple = eqx.field(static=True)
    basis: str = eqx.field(static=True)

    @property
    def _half(self) -> Array:
        return normal_cutoff(self.level)[..., None, None] * self.se

    @property
    def lower(self) -> Array:
        return self.estimate - self._half

    @property
    def upper(self) -> Array:
        return self.estimate + self._half

    def _columns(self) -> dict[str, np.ndarray]:
        keys = ("estimate",) if self.basis == "exact" else ("estimate", "se", "lower", "upper")
        return {key: np.ravel(np.asarray(getattr(self, key))) for key in keys}

    def _notes(self) -> list[str]:
        limits = f" Limits are pointwise at {100 * self.level:.4g}%." * (self.basis != "exact")
        return [BASES[self.basis] + limits]


class Effect(_Uncertain):
    """The mean of each outcome at each time under an intervention, less that without it."""

    times: Float[Array, " times"]
    baseline: Float[Array, "times outcomes"]
    intervened: Float[Array, "times outcomes"]
    causes: tuple = eqx.field(static=True)

    def __repr__(self) -> str:
        state = self._obstacle() or f"{len(self.times)} times, {len(self.names)} outcomes"
        return f"Effect({state})"

    def __getitem__(self, name: Any) -> Array:
        """The estimates for one outcome."""
        return self.estimate[..., position(name, self.names)]

    __iter__ = None

    def summary(self) -> Summary:
        self._require_one()
        table = Table(
            time=np.repeat(np.asarray(self.times), len(self.names)),
            variable=np.tile(labels(self.names), len(self.times)),
            **self._columns(),
            baseline=np.ravel(np.asarray(self.baseline)),
            intervened=np.ravel(np.asarray(self.intervened)),
        )
        title = f"Effect of holding {', '.join(labels(self.causes))}"
        return Summary(title, [], table, self._notes())


class TotalEffects(_Uncertain):
    """`estimate[i, j]` is the long-run change in i for each unit by which cause j is held higher.

    Where holding a cause leaves what it reaches unstable, those entries are NaN.
    """

    stable: Bool[Array, " causes"]
    causes: tuple = eqx.field(static=True)

    def __repr__(self) -> str:
        return f"TotalEffects({self._obstacle() or f'shape {self.estimate.shape}'})"

    def summary(self) -> Summary:
        self._require_one()
        table = Table(
            source=np.tile(labels(self.causes), len(self.names)),
            target=np.repeat(labels(self.names), len(self.causes)),
            **self._columns(),
        )
        table = table[(table["estimate"] != 0) & (table["source"] != table["target"])]
        notes = ["Pairs that are not listed have no effect.", *self._notes()]
        if len(unstable := labels(self.causes)[~np.asarray(self.stable)]):
            notes.append(
                f"Holding {' or '.join(unstable)} leaves the system unstable, so its effects have "
                "no limit. effect() gives them at finite times."
            )
        return Summary("Long-run total effects, for each unit of the source", [], table, notes)
