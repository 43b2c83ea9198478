"""What `nls`, `mle`, `m_estimate` and `z_estimate` return."""

import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from sokolstat.core import frames
from sokolstat.core.distributions import f_tail
from sokolstat.core.loops import is_traced
from sokolstat.core.options import count, probability, require_choice, require_key
from sokolstat.core.padding import trimmed
from sokolstat.core.parameters import Layout
from sokolstat.core.report import Fit, Summary, Table, changed
from sokolstat.core.staging import stage
from sokolstat.core.status import Status
from sokolstat.estimation import bootstrap, questions, recipes, summary
from sokolstat.estimation.covariance import Recipe
from sokolstat.estimation.fitting import Outcome, Task
from sokolstat.estimation.hypothesis import METHODS
from sokolstat.estimation.questions import Fitted, ask
from sokolstat.estimation.tables import Influence, Interval, Test

_SINGULAR = {
    Status.NOT_IDENTIFIED: "This covariance is undefined: the curvature is singular, there is only "
    "one cluster, or a row has leverage one."
}
_UNTESTABLE = {
    Status.NOT_IDENTIFIED: "The constraints cannot be tested: they repeat each other, concern a "
    "parameter that is fixed or at a bound, or leave others unidentified."
}
_TITLES = {"wald": "Wald", "score": "Score", "lr": "Likelihood ratio", "f": "F"}


@dataclass(frozen=True)
class _OfParams:
    """Calls a function of the parameters on their flat vector."""

    layout: Layout
    flat: bool

    def __call__(self, function: Callable, theta: Array) -> Any:
        value = jax.tree.map(
            lambda x: jnp.asarray(x, theta.dtype), function(self.layout.unflatten(theta))
        )
        return jnp.concatenate([x.ravel() for x in jax.tree.leaves(value)]) if self.flat else value


class Estimate(Fit):
    """A fit. Its intervals and tests follow its covariance, which `robust` changes."""

    task: Task
    outcome: Outcome
    recipe: Recipe
    kept: Array | None  # a mask of the rows as given, if some were dropped
    layout: Layout = eqx.field(static=True)
    index: Any  # of pandas data, to check clusters

    @property
    def params(self) -> Any:
        """The estimates, in the structure of `start`."""
        return self.layout.ordered(self.outcome.params)

    @property
    def se(self) -> Any:
        """Their standard errors: zero where fixed, and NaN at a bound."""
        return self.layout.ordered(self.outcome.se)

    @property
    def cov(self) -> Array:
        return self.outcome.cov

    @property
    def names(self) -> tuple[str, ...]:
        """The labels of the rows of `cov`."""
        return self.layout.names

    @property
    def status(self) -> Array:  # pyright: ignore[reportIncompatibleVariableOverride]
        return self.outcome.status

    @property
    def at_bound(self) -> Any:
        return jax.tree.map(lambda se, x: jnp.isnan(se) & ~jnp.isnan(x), self.se, self.params)

    @property
    def loss(self) -> Array:
        """The minimised objective."""
        self._require_objective("loss")
        return self.outcome.totals.value

    @property
    def loglik(self) -> Array:
        problem = self.task.problem
        if not (
            problem.kind == "mle" or (problem.kind == "nls" and problem.noise.loss == "squares")
        ):
            raise AttributeError("Only mle and nls without a robust loss have a likelihood.")
        return self.outcome.totals.loglik

    @property
    def _dimension(self) -> Array:
        problem = self.task.problem
        return self.outcome.covariance.parameters + (
            problem.kind == "nls" and not problem.noise.known
        )

    @property
    def aic(self) -> Array:
        """An unknown noise variance counts as a parameter, as in R."""
        return 2 * (self._dimension - self.loglik)

    @property
    def bic(self) -> Array:
        problem, size = self.task.problem, self.outcome.totals.observations
        if problem.kind == "mle" and problem.weights is not None:
            self._require_data()
            size = problem.weights.sum(axis=-1)
        return jnp.log(size) * self._dimension - 2 * self.loglik

    @property
    def tic(self) -> Array:
        """Takeuchi's criterion: the AIC with a penalty that holds under a wrong model."""
        return 0 * self.loglik + self._ask(questions.takeuchi)

    @property
    def history(self) -> Table:
        """The loss, the damping and the parameters after each step, if `history=True` was given."""
        if self.outcome.history is None or self.outcome.history.ndim != 2:
            raise AttributeError("A history needs one fit, made with history=True.")
        steps = np.asarray(self.outcome.history)
        steps = steps[~np.isnan(steps[:, 1])]
        names = [
            "loss",
            "damping",
            *(f"{n} " if n in ("loss", "damping") else n for n in self.names),
        ]
        return Table(**dict(zip(names, steps.T, strict=True)))

    def __repr__(self) -> str:
        state = f"; {why}" if (why := self._obstacle()) else ""
        return (
            f"{type(self).__name__}({self.task.problem.kind}, {self.layout.size} parameters{state})"
        )

    def summary(self) -> Summary:
        self._require_one()
        return summary.summarise(self)

    def _ask(self, function: Callable, *args: Any, **options: Any) -> Any:
        return ask(function, self._fitted().padded(), *args, **options)

    def _ask_bare(self, function: Callable, *args: Any, **options: Any) -> Any:
        self._require_one(traced=True)
        return ask(function, Fitted(self.task, self.outcome, self.recipe).bare(), *args, **options)

    def _ask_rows(self, function: Callable) -> Any:
        """For a question whose answer has an entry for each row."""
        padded = self._fitted().padded()
        answer = ask(function, padded)
        rows = self.task.problem.rows
        return answer if padded.task.problem.rows == rows else trimmed(answer, rows)

    def _fitted(self) -> Fitted:
        Fit._require_one(self, traced=True)  # binding a module's method is slow
        Estimate._require_data(self)
        return Fitted(self.task, self.outcome, self.recipe)

    def _require_data(self) -> None:
        if not any(x.size for x in self.task.problem.arrays().values()):
            raise ValueError(
                "ss.replicate drops the data of its fits. Ask for this inside the function."
            )

    def without_data(self) -> Estimate:
        """The estimates and their covariance alone, which is all that `replicate` keeps."""

        def emptied(tree: Any) -> Any:
            return jax.tree.map(
                lambda x: np.zeros((0, *x.shape[1:]), x.dtype) if x.ndim else x, tree
            )

        task = self.task._replace(problem=emptied(self.task.problem))
        return changed(self, task=task, recipe=emptied(self.recipe), index=None)

    def _level(self, level: Any) -> Any:
        return probability(level, self.cov.dtype)

    def _require_objective(self, what: str) -> None:
        if self.task.problem.kind == "z_estimate":
            raise ValueError(f"Estimating equations have no objective, and so no {what}.")

    def robust(
        self,
        kind: str | None = None,
        *,
        cluster: Any = None,
        lag: Any = None,
        bread: str | Callable | None = None,
    ) -> Estimate:
        """The same fit with the sandwich covariance `A^-1 B A^-T`.

        Args:
            kind: "HC0" (the default) to "HC3"; "HAC", for rows in order of time; "classical"; or
                "OPG", the inverse outer product of the scores.
            cluster: one or two columns of labels, or their names. B carries `G / (G - 1)` for G
                clusters, and with "HC1" also `(n - 1) / (n - p)`.
            lag: of Bartlett's weights for "HAC"; by default `4 (n / 100) ** (2 / 9)`.
            bread: A is the full "hessian", which holds under a wrong model. A curve can use
                "gauss_newton", as R does. Other fits can use a function `(params, row)` that
                returns the row's expected information.
        """
        fitted = self._fitted()
        if self.index is not None and not is_traced(self.index):
            frames.require_keyed(np.asarray(self.index), cluster, "cluster")
        recipe = recipes.build(self.task.problem, self.kept, kind, cluster, lag, bread)
        settings = self.layout, self.recipe.form.bread == recipe.form.bread == "hessian"
        fitted = fitted._replace(recipe=recipe).padded()
        outcome = ask(questions.recovariance, fitted, settings=settings, why=_SINGULAR)
        return changed(self, outcome=outcome, recipe=recipe)

    def confint(
        self,
        level: Any = 0.95,
        *,
        method: str = "wald",
        key: Array | None = None,
        replicates: int = 1000,
    ) -> tuple[Any, Any]:
        """Lower and upper limits, each in the structure of `start`.

        "profile" refits the other parameters; its ends stop at a bound, or are infinite where the
        profile levels off. "bootstrap" takes percentiles of `replicates` refits, and needs a `key`.
        """
        require_choice(method, "method", ("wald", "profile", "bootstrap"))
        level = self._level(level)
        if method == "bootstrap":
            draws = self._draws(key, replicates)
            limits = jnp.nanquantile(draws, jnp.stack([1 - level, 1 + level]) / 2, axis=0)
            enough = self.ok & (jnp.isnan(draws[:, 0]).mean() <= 0.5)
            return tuple(map(self.layout.unflatten, jnp.where(enough, limits, jnp.nan)))  # pyright: ignore
        if method == "profile":
            self._require_objective("profile")
            lower, upper = self._ask(questions.profile_limits, level, settings=(self.layout,))
        else:
            lower, upper = self._ask_bare(questions.wald_limits, level, settings=(self.layout,))
        return self.layout.ordered(lower), self.layout.ordered(upper)

    def bootstrap(self, key: Array, replicates: int = 1000) -> Any:
        """Estimates from resampled rows, clusters or blocks, on a leading axis; NaN if failed."""
        return self.layout.unflatten(self._draws(key, replicates))

    def _draws(self, key: Any, replicates: int) -> Array:
        require_key(key, "The bootstrap")
        draws = bootstrap.draws(self._fitted(), key, count(replicates, "replicates", 1))
        if not is_traced(draws) and (failed := np.isnan(np.asarray(draws)[:, 0]).sum()):
            warnings.warn(f"{failed} of {replicates} bootstrap refits failed.", stacklevel=3)
        return draws

    def delta(self, function: Callable, level: Any = 0.95) -> Interval:
        """Any `function(params)`, with its standard error and limits by the delta method."""
        self._require_one(traced=True)
        staged = stage(function, _OfParams(self.layout, False), self.outcome.theta)
        args = staged, (), self._level(level), None
        answer = self._ask_bare(questions.delta, *args, settings=(False,))
        return Interval(*answer, title="Delta method")

    def test(self, null: Any, method: str = "wald") -> Test:
        """Test `{name: value}`, or that the parameters named are zero, or `function(params) == 0`.

        `method` is "wald", "score", "lr" or "f". A function can only be tested by "wald".
        """
        self._require_one(traced=True)
        require_choice(method, "method", METHODS)
        if method == "lr":
            self._require_objective("likelihood ratio")
        if callable(null):
            if method != "wald":
                raise ValueError('A function is tested by method="wald"; the others need values.')
            null = stage(null, _OfParams(self.layout, True), self.outcome.theta)
            size = null.result.size
        else:
            index = np.array(self.layout.positions(null, "null"), int)
            values = self.layout.spread(
                null if isinstance(null, Mapping) else 0, 0, "null", self.cov.dtype
            )
            null, size = (index, values[index]), len(index)
            recipes.require_testable(self.task.box, index, values[index], self.names)
        if not size:
            raise ValueError("null must hold at least one constraint.")
        asking = self._ask_bare if method == "wald" else self._ask
        answer = asking(questions.test, null, settings=(method,), why=_UNTESTABLE)
        robust = "" if self.recipe.form.kind == "classical" else f", {self.recipe.form.kind}"
        return Test(*answer, df=size, title=_TITLES[method] + robust)

    def compare(self, smaller: Estimate) -> Test:
        """Test a fit nested in this one: by F for curves, else by the likelihood ratio."""
        for fit in (self, smaller):
            fit._require_one(traced=True)
            if fit.recipe.form.kind != "classical" or not hasattr(fit, "loglik"):
                raise ValueError("compare needs classical likelihoods; test() has robust forms.")
        extra = recipes.nesting(self.task, smaller.task)
        found = self.outcome.covariance
        mean = 2 * (smaller.loss - self.loss) / found.dispersion / extra
        if not is_traced(mean) and mean < -1e-4:
            raise ValueError("The smaller model fits better, so it is not nested in this fit.")
        curve = self.task.problem.kind == "nls"
        statistic, title = (mean, "F") if curve else (extra * mean, _TITLES["lr"])
        return Test(statistic, f_tail(mean, extra, found.df), df=extra, title=title)

    def influence(self) -> Influence:
        """Each row's leverage, Cook's distance and one-step effect on the estimates."""
        answer, size = self._ask_rows(questions.influence), self.task.problem.rows
        rows: Any = np.arange(size) if self.kept is None else jnp.flatnonzero(self.kept, size=size)
        return Influence(rows, *answer, names=self.names)
