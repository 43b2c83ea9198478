"""What `nls` returns: an estimate that also has residuals, predictions and bands."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from sokolstat.core.options import require_choice
from sokolstat.core.staging import Staged, call
from sokolstat.estimation import data, questions
from sokolstat.estimation.estimate import Estimate
from sokolstat.estimation.response import read_weights
from sokolstat.estimation.tables import Interval


class CurveFit(Estimate):
    """A fitted curve."""

    @property
    def rss(self) -> Array:
        """The weighted residual sum of squares."""
        return self.outcome.totals.rss

    @property
    def df_residual(self) -> Array:
        return self.outcome.totals.observations - self.outcome.covariance.parameters

    @property
    def sigma(self) -> Array:
        """The noise of an observation of weight one: a robust loss's scale, if there is one."""
        if self.task.problem.noise.loss != "squares":
            return self._ask(questions.scale)
        return jnp.sqrt(self.rss / self.df_residual)

    @property
    def fitted(self) -> Array:
        return self._ask_rows(questions.fitted_values)[0]

    @property
    def residuals(self) -> Array:
        """The response less the fitted values, unweighted."""
        return self._ask_rows(questions.fitted_values)[1]

    def _model_on(self, x: Any) -> tuple[Staged, Any]:
        problem, reader = self._fitted().task.problem, data.Reader(self.cov.dtype)
        if x is None:
            return problem.model, problem.x
        x = data.like(reader.read(x, "x"), problem.x, problem.model.used[1], "x")
        model = problem.model.restaged(self.outcome.theta, x)
        data.require_indices(model, call, model, self.outcome.theta, x)
        return model, x

    def predict(self, x: Any = None) -> Array:
        """The curve at `x`, by default the data's."""
        return self._ask_bare(questions.evaluate, *self._model_on(x))

    def band(
        self,
        x: Any = None,
        level: Any = 0.95,
        *,
        kind: str = "confidence",
        simultaneous: bool = False,
        weights: Any = None,
        sigma: Any = None,
    ) -> Interval:
        """The curve at `x`, with limits for its mean ("confidence") or a new row ("prediction").

        `simultaneous` widens a confidence band to hold at all x at once. If the fit had `weights`
        or `sigma`, a prediction band needs those of the new rows.
        """
        require_choice(kind, "kind", ("confidence", "prediction"))
        if simultaneous and kind == "prediction":
            raise ValueError("Only a confidence band can be simultaneous.")
        problem, (model, rows), noise = self.task.problem, self._model_on(x), None
        if kind == "prediction":
            shape = model.result.shape
            given = read_weights(data.Reader(self.cov.dtype), weights, sigma, shape)
            if given is None and problem.weights is not None:
                if x is not None and np.shape(problem.weights)[:1] not in ((), (1,)):
                    option = "sigma" if problem.noise.known else "weights"
                    raise ValueError(f"Give the new rows' {option}= for a prediction band.")
                given = problem.weights
            elif given is not None and (sigma is not None) != problem.noise.known:
                raise ValueError("Give sigma= if the fit had it, and weights= if it did not.")
            noise = 1.0 if given is None else 1 / given
        args = model, (rows,), self._level(level), noise
        answer = self._ask(questions.delta, *args, settings=(bool(simultaneous),))
        scope = "Simultaneous" if simultaneous else "Pointwise"
        return Interval(*answer, title=f"{scope} {kind} band")
