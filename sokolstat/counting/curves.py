"""Step functions of time, with standard errors."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float

from sokolstat.core.distributions import normal_cutoff
from sokolstat.core.loops import is_traced
from sokolstat.core.options import probability
from sokolstat.core.precision import as_float, require
from sokolstat.core.report import Fit, Summary, Table, counted, labels
from sokolstat.estimation.tables import Interval


class Steps(eqx.Module):
    """Curves after each of some increasing times. Tied times repeat, and padding is infinite."""

    times: Float[Array, " slots"]
    values: Float[Array, "slots curves"]
    se: Float[Array, "slots curves"]
    end: Array  # the last time at which anyone is at risk


class Curves(Fit):
    """Estimates that step at event times. They have a last axis if there are several curves."""

    status: Array
    steps: Steps
    at_risk: Float[Array, " slots"]
    singular: Bool[Array, " slots"]  # times whose step could not be estimated, and is left out
    names: tuple = eqx.field(static=True)
    title: str = eqx.field(static=True)
    survival: bool = eqx.field(static=True, default=False)
    note: str = eqx.field(static=True, default="Standard errors are robust by subject.")

    def __repr__(self) -> str:
        return f"Curves({self.title}; {self._obstacle() or f'{len(self.times)} times'})"

    @property
    def _distinct(self) -> np.ndarray:
        self._require_one()
        times, first = np.unique(self.steps.times, return_index=True)
        return first[np.isfinite(times)]

    def _shaped(self, x: Any) -> Any:
        return x[..., 0] if len(self.names) == 1 else x

    @property
    def times(self) -> np.ndarray:
        """The distinct event times. Their number varies, so a traced fit needs `at`."""
        return np.asarray(self.steps.times)[self._distinct]

    @property
    def estimate(self) -> np.ndarray:
        return self._shaped(np.asarray(self.steps.values)[self._distinct])

    @property
    def se(self) -> np.ndarray:
        return self._shaped(np.asarray(self.steps.se)[self._distinct])

    def at(self, t: Any, level: Any = 0.95) -> Interval:
        """The estimates at any times, with pointwise limits; NaN after the last time at risk."""
        self._require_one(traced=True)
        steps = self.steps
        t, level = as_float(t, "t", steps.values.dtype), probability(level, steps.values.dtype)
        require(t, "t", lambda t: ~np.isnan(t), "a number")
        xp: Any = jnp if is_traced(self, t) else np  # which compiles nothing for each length
        place = xp.searchsorted(xp.asarray(steps.times), t, "right")
        known = xp.asarray(self.ok) & (t <= xp.asarray(steps.end))

        def value(curve: Array, origin: float) -> Array:
            found = xp.where((place == 0)[..., None], origin, xp.asarray(curve)[place - 1])
            return self._shaped(xp.where(known[..., None], found, np.nan))

        estimate, se = value(steps.values, self.survival), value(steps.se, 0)
        numbers: Any = jax.device_put((estimate, se, *self._limits(estimate, se, level), level))
        return Interval(*numbers, title=self.title)

    def quantile(self, share: Any = 0.5, level: Any = 0.95) -> Table:
        """When survival first falls to `1 - share`, and when its limits do; infinite if never."""
        if not self.survival:
            raise ValueError("Only a survival curve has quantiles.")
        share = as_float(share, "share", float).reshape(-1)
        require(share, "share", lambda x: (x > 0) & (x < 1), "between 0 and 1")
        found, ends = self.at(self.times, level), np.append(self.times, np.inf)

        def reached(curve: Array) -> np.ndarray:
            below = np.append(curve, 0) <= 1 - share[:, None] + np.finfo(curve.dtype).eps ** 0.75
            return ends[below.argmax(axis=1)]

        time, lower, upper = map(reached, (found.estimate, found.lower, found.upper))
        return Table(share=share, time=time, lower=lower, upper=upper)

    def _limits(self, estimate: Any, se: Any, level: Any) -> tuple[Any, Any]:
        xp: Any = jnp if is_traced(estimate, se, z := normal_cutoff(level)) else np
        half = xp.asarray(z, se.dtype) * se
        if not self.survival:
            return estimate - half, estimate + half
        # On the scale of log(-log S), so that the limits stay between zero and one.
        inner = xp.where((estimate > 0) & (estimate < 1), estimate, 0.5)
        with np.errstate(over="ignore"):
            stretch = xp.exp(-half / (inner * xp.log(inner)))
        return estimate**stretch, estimate ** (1 / stretch)

    def summary(self) -> Summary:
        times, count, first = self.times, len(self.names), self._distinct
        lower, upper = self._limits(self.estimate, self.se, 0.95)
        columns = {"estimate": self.estimate, "se": self.se, "lower": lower, "upper": upper}
        table = Table(
            time=np.repeat(times, count),
            **({"curve": np.tile(labels(self.names), len(times))} if count > 1 else {}),
            **{key: np.ravel(np.asarray(x)) for key, x in columns.items()},
            at_risk=np.repeat(np.asarray(self.at_risk)[first], count),
        )
        notes = [f"{self.note} Limits are pointwise at 95%."]
        if len(skipped := times[np.asarray(self.singular)[first]]):
            notes.append(
                f"At {counted(len(skipped), 'event time')} from {skipped[0]:.4g} to "
                f"{skipped[-1]:.4g}, those at risk do not determine the step, so it is left out."
            )
        facts = [f"{counted(len(times), 'event time')}."]
        if self.survival and (median := self.quantile())["time"][0] < np.inf:
            time, lower, upper = (median[key][0] for key in ("time", "lower", "upper"))
            facts.append(f"The median is {time:.4g}, with limits {lower:.4g} and {upper:.4g}.")
        return Summary(self.title, facts, table, notes)
