"""What `path` and `fit` return."""

from collections.abc import Mapping
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float

from sokolstat.core.precision import as_float, require
from sokolstat.core.report import Fit, Summary, Table, labels
from sokolstat.ou.clock import duration
from sokolstat.ou.outlook import Ending, input_levels
from sokolstat.ou.series import About
from sokolstat.sde import Effect, Forecast, OrnsteinUhlenbeck, TotalEffects, linear
from sokolstat.sde.linear_effects import Uncertainty, mean_errors

_CONDITIONAL = "Standard errors are conditional on selection: they treat the chosen edges as given."
_RULES = {
    "network": "extended BIC, allowing for hubs: the path's best refit, then single-edge moves",
    "sure": "least SURE: the best one-step predictor on the path",
    "cv": "cross-validation over blocks of time",
}


def _count_edges(drifts: Array) -> np.ndarray:
    return (np.asarray(drifts) * (1 - np.eye(drifts.shape[-1])) != 0).sum(axis=(-2, -1))


class _SeriesFit(Fit):
    about: eqx.AbstractVar[About]

    @property
    def names(self) -> tuple:
        """The variables, in the order of the drift's rows and columns."""
        return self.about.names

    @property
    def time_unit(self) -> str | None:
        return self.about.time_unit

    def _bound_note(self, at_bound: Any) -> list[str]:
        names = ", ".join(labels(self.names)[np.asarray(at_bound)])
        note = (
            f"Too fast for the step to resolve: {names}. The own rate is held at its bound, "
            "so the size of effects on it is known only relative to that rate."
        )
        return [note] if names else []


class Path(_SeriesFit):
    """The penalised drift at each penalty. `drifts[k, i, j] != 0` means that j drives i."""

    penalties: Float[Array, " m"]
    drifts: Float[Array, "m p p"]
    df: Float[Array, " m"] | None
    df_se: Float[Array, " m"] | None  # zero where df is exact
    risk: Float[Array, " m"] | None
    at_bound: Bool[Array, "m p"]
    scale: Float[Array, " p"]  # of each variable; `drifts * scale / scale[:, None]` has no units
    status: Array
    about: About = eqx.field(static=True, default=About())

    def __repr__(self) -> str:
        size = f"{self.drifts.shape[-1]} variables, {self.penalties.shape[-1]} penalties"
        return f"Path({size}{f'; {why}' if (why := self._obstacle()) else ''})"

    def sure_fact(self) -> str:
        """Where on the path SURE is least, in words."""
        assert self.risk is not None and self.df is not None
        penalties, best = np.asarray(self.penalties), np.argmin(np.asarray(self.risk))
        edge = " That is the smallest penalty tried." if 0 < best == penalties.argmin() else ""
        return (
            f"SURE is least at penalty {penalties[best]:.3g}, where the penalised fit has "
            f"{_count_edges(self.drifts)[best]} edges and df {np.asarray(self.df)[best]:.2f}.{edge}"
        )

    def summary(self) -> Summary:
        self._require_one()
        columns = {"penalty": self.penalties, "edges": _count_edges(self.drifts)}
        facts, notes = [self.about.describe()], list(self.about.notes)
        if self.risk is not None:
            columns |= {"df": self.df, "risk": self.risk}
            facts.append(self.sure_fact())
            notes.append("df is Stein's, of the penalised fit in its row, free entries included.")
            if np.any(np.asarray(self.df_se)):
                columns["df_se"] = self.df_se
        notes += self._bound_note(np.any(np.asarray(self.at_bound), axis=0))
        return Summary("Ornstein-Uhlenbeck l1 path", facts, Table(**columns), notes)


class Network(_SeriesFit):
    """A fitted `dX = (B (X - A) + C u) dt + sigma dW`. `drift[i, j] != 0` means that j drives i."""

    drift: Float[Array, "p p"]
    se: Float[Array, "p p"]  # conditional on selection
    mean: Float[Array, " p"]  # with the inputs at zero; NaN if the drift is unstable
    intercept: Float[Array, " p"]  # -B A, which exists even then
    noise_cov: Float[Array, "p p"]
    input_effects: Float[Array, "p inputs"]
    input_se: Float[Array, "p inputs"]
    scores: Float[Array, "p p"]  # rank every possible edge; not differentiable
    frequencies: Float[Array, "p p"] | None
    replicates: Array | None  # the bootstrap fits behind the frequencies
    at_bound: Bool[Array, " p"]
    penalty: Array
    df: Array  # Stein's for a penalised fit; the number of parameters for a refit
    last: Float[Array, " p"]  # the last row with data in the last series
    ending: Ending
    uncertainty: Uncertainty
    path: Path
    status: Array
    rule: str = eqx.field(static=True)

    @property
    def about(self) -> About:  # pyright: ignore[reportIncompatibleVariableOverride]
        return self.path.about

    def __repr__(self) -> str:
        state = self._obstacle() or f"{_count_edges(self.drift)} edges"
        return f"Network({self.drift.shape[-1]} variables, select={self.rule!r}; {state})"

    @property
    def model(self) -> OrnsteinUhlenbeck:
        """The fitted process, with any inputs held at their last levels."""
        return self.model_at({})

    def model_at(self, inputs: Mapping[Any, Any]) -> OrnsteinUhlenbeck:
        """The fitted process with the named inputs at these levels, and the rest at their last."""
        self._require_one(traced=True)
        given, intercept = input_levels(self.about, inputs, ((),), self.drift.dtype), self.intercept
        for j, name in enumerate(self.about.inputs):
            intercept += given.get(name, self.ending.inputs[j]) * self.ending.level_effects[:, j]
        return OrnsteinUhlenbeck.unchecked(self.drift, intercept, self.noise_cov, self.names)

    def forecast(self, t: Any, *, level: float = 0.95, inputs: Any = None) -> Forecast:
        """Means and bands at the times `t` after the last row with data.

        `inputs` gives each input's value at every one of those times, or one level that it reaches
        after a step and keeps.
        """
        self._require_one(traced=True)
        t = as_float(duration(t, self.time_unit), "t", self.drift.dtype).reshape(-1)
        require(t, "t", lambda t: np.isfinite(t) & (t >= 0), "finite, and zero or positive")
        given = input_levels(self.about, {} if inputs is None else inputs, ((), t.shape), t.dtype)
        if missing := [name for name in self.about.inputs if name not in given]:
            raise ValueError(f"Give the future level of {missing} in inputs=.")
        knots, pushes = self.ending.forcing([given[name] for name in self.about.inputs], t)
        process = linear.Linear(self.drift, self.intercept, self.noise_cov)
        mean, cov = linear.forced(process, (self.last, self.ending.covariance), knots, pushes)
        errors = mean_errors(process, self.last, knots, pushes, self.uncertainty)
        asked = jnp.searchsorted(knots, t)
        return Forecast.gaussian(t, mean[asked], cov[asked], level, self.names, errors[asked])

    def effect(
        self,
        levels: Mapping[Any, Any],
        times: Any = np.inf,
        x0: Any = None,
        *,
        against: Mapping[Any, Any] | None = None,
        outcome: Any = None,
        level: Any = 0.95,
        throw: bool = True,
    ) -> Effect:
        """`model.effect`, from the last row by default, with the uncertainty of the drift."""
        times, x0 = duration(times, self.time_unit), self.last if x0 is None else x0
        return self.model._effect(levels, times, x0, against, outcome, throw, *self._errors(level))

    def total_effects(self, causes: Any = None, *, level: Any = 0.95) -> TotalEffects:
        """`model.total_effects`, with the uncertainty of the drift."""
        return self.model._total_effects(causes, *self._errors(level))

    def _errors(self, level: Any) -> tuple[Uncertainty, Any, str]:
        return self.uncertainty, level, "network" if self.rule == "network" else "shrunk"

    def edges(self, *, all: bool = False) -> Table:
        """The chosen edges, or `all` possible ones, from the highest score down."""
        self._require_one()
        drift, scores, names = np.asarray(self.drift), np.asarray(self.scores), labels(self.names)
        target, source = np.nonzero(((drift != 0) | all) & ~np.eye(len(drift), dtype=bool))
        columns = {"estimate": drift, "se": self.se, "score": scores, "frequency": self.frequencies}
        table = Table(
            source=names[source],
            target=names[target],
            **{key: np.asarray(x)[target, source] for key, x in columns.items() if x is not None},
        )
        return table[np.argsort(-table["score"], kind="stable")]

    def summary(self) -> Summary:
        edges = self.edges()
        facts = [self.about.describe(), f"Chosen by {_RULES[self.rule]}."]
        if self.rule == "network":
            facts.append(
                f"The estimates are an unpenalised refit with {len(edges)} edges. Its df, "
                f"{self.df:.0f}, counts its parameters but not the search for them."
            )
        else:
            facts.append(
                f"The estimates are the penalised fit at penalty {self.penalty:.3g}, with "
                f"{len(edges)} edges and Stein's df {self.df:.2f}. They are shrunk towards zero."
            )
        if self.rule != "sure":
            facts.append(self.path.sure_fact())
        return Summary("Sparse Ornstein-Uhlenbeck network", facts, edges, self._notes())

    def _notes(self) -> list[str]:
        notes = [_CONDITIONAL, *self.about.notes, *self._bound_note(self.at_bound)]
        if np.isnan(np.asarray(self.mean)).any():
            notes.append("The drift is unstable, so there is no mean; the model has an intercept.")
        if self.about.inputs:
            names, absorbed = labels(self.about.inputs), np.isnan(np.asarray(self.input_effects)[0])
            notes.append(f"Adjusted for {', '.join(names)}; the mean is at inputs of zero.")
            if absorbed.any():
                notes.append(
                    "The shared course or other inputs leave no effect to estimate for "
                    f"{', '.join(names[absorbed])}."
                )
        if self.replicates is not None:
            notes.append(f"Frequencies are from {self.replicates} block bootstrap fits.")
        return notes
