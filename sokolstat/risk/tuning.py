"""Hyperparameters that minimise the estimated risk, and the risk of choosing them that way."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from sokolstat.core.loops import is_traced
from sokolstat.core.options import count, require_key
from sokolstat.core.parameters import Layout, flatten
from sokolstat.core.precision import require
from sokolstat.core.status import FitError, Status, first_failure
from sokolstat.estimation.calling import read_bounds
from sokolstat.risk import descent
from sokolstat.risk.calling import read_noisy, run
from sokolstat.risk.estimator import Estimator, read_estimator
from sokolstat.risk.noise import Noise
from sokolstat.risk.perturbation import averaged, criterion, finite_step, pairs_for, pairs_in
from sokolstat.risk.results import Tuned
from sokolstat.risk.stein import Plan, Task, plan_for


class Search(NamedTuple):
    family: Estimator
    y: Array
    noise: Noise
    key: Array
    domain: Any  # the grid, or the start and bounds as flat vectors


def tune(
    family: Callable,
    y: Any,
    sigma: Any = None,
    start: Any = None,
    *,
    key: Any,
    grid: Any = None,
    bounds: tuple | None = None,
    steps: int = 200,
    optimizer: Any = None,
    continuous: bool = False,
    noise_cov: Any = None,
    draws: int | None = None,
    risk: bool = True,
    throw: bool = True,
) -> Tuned:
    """Choose the `params` of `family(params, y)` that minimise the estimated risk.

    The criterion measures df by perturbing `y`, so its gradient sees df change. The reported
    `risk` is that of the whole procedure, which is repeated on perturbed data; the least value of
    the criterion would be optimistic.

    Args:
        start: any pytree, such as a network, from which to descend. The size of each array sets
            the scale of its steps, so give a plausible magnitude; zeros count as one.
        grid: candidates to try instead: a sequence, or a pytree of them with equal lengths.
            Whole numbers stay whole, and the family need not be traceable.
        bounds: `(lower, upper)` for the descent, each shaped like `start`.
        steps: of the descent.
        optimizer: an optax optimiser of the parameters, instead of Adam on a scale-free version.
        draws: perturbations on which the search is repeated, each twice. By default 32, or fewer
            for a large `y`.
        risk: if False, skip those repeats, which are most of the work, and report no risk.

    The other arguments are those of `sure`.

    >>> import jax
    >>> y = [9.0, -8.0, 0.5, -0.3, 0.1]
    >>> print(ss.tune(lambda c, y: c * y, y, 1.0, grid=[0, 0.5, 1], key=jax.random.key(0)).params)
    1.0
    """
    require_key(key, "tune")
    if (start is None) == (grid is None):
        raise ValueError("Give either start, to descend from, or grid=, the candidates to try.")
    y, noise = read_noisy(y, "y", sigma, noise_cov)
    fixed, method = None, None
    if grid is not None:
        if bounds is not None or optimizer is not None:
            raise ValueError("bounds= and optimizer= go with start, not with grid=.")
        domain = _read_grid(grid, y.dtype)
        estimator = read_estimator(family, y, jax.tree.map(lambda x: x[0], domain))
    else:
        moving, fixed = eqx.partition(start, eqx.is_array_like)
        theta, layout = flatten(moving, "start", y.dtype)
        require(theta, "start", np.isfinite, "finite")
        domain = theta, *_bounds_around(bounds, layout, theta)
        estimator = read_estimator(_completed(family, fixed), y, layout.unflatten(theta))
        if not estimator.differentiable:
            raise ValueError("JAX cannot differentiate the family. Give grid= instead of start.")
        method = descent.Descent(layout, count(steps, "steps", 1), optimizer, bool(continuous))
    pairs = pairs_for(y.size, 16, 2**15) if draws is None else pairs_in(draws)
    plan = _Plan(method, plan_for(estimator, y, key, bool(continuous), None, None), risk * pairs)
    try:
        tuned = run(plan, Search(estimator, y.reshape(-1), noise, key, domain), throw)
    except FitError as error:
        if (
            grid is not None
            and not is_traced(error.result)
            and (bad := np.isnan(error.result.history)).any()
        ):
            error.detail = (
                f"The fit is not finite for the candidate at position {bad.argmax()} of the grid."
            )
        raise
    return (
        replace(tuned, params=eqx.combine(tuned.params, fixed)) if jax.tree.leaves(fixed) else tuned
    )


def _completed(family: Callable, fixed: Any) -> Callable:
    """The family, given back the parts of a model that are not numbers, such as its activations."""
    if not jax.tree.leaves(fixed):
        return family
    return lambda params, y: family(eqx.combine(params, fixed), y)


def _read_grid(grid: Any, dtype: Any) -> Any:
    def column(values: Any) -> Any:
        values = jnp.asarray(values) if is_traced(values) else np.asarray(values)
        if values.dtype.kind not in "biuf" or not values.ndim or not len(values):
            raise ValueError(
                "grid must be a non-empty sequence of numbers or arrays, or a dictionary of such "
                "sequences. For other candidates, let the grid be positions in a list of them."
            )
        require(values, "grid", lambda x: ~np.isnan(x), "free of NaN")
        return values.astype(dtype) if values.dtype.kind == "f" else values

    def is_sequence(node: Any) -> bool:
        return type(node) is list or (type(node) is tuple and all(map(np.isscalar, node)))

    columns = jax.tree.map(column, grid, is_leaf=is_sequence)
    if len(lengths := {len(leaf) for leaf in jax.tree.leaves(columns)}) != 1:
        raise ValueError(
            f"The sequences in grid have lengths {sorted(lengths)}. They are read side by side, "
            "so spell out every combination, as numpy.meshgrid does."
        )
    return columns


def _bounds_around(bounds: Any, layout: Layout, theta: Any) -> tuple[Any, Any]:
    lower, upper = read_bounds(layout, bounds, theta.dtype)
    if not is_traced(lower, upper):
        require(theta, "start", lambda x: (lower <= x) & (x <= upper), "within the bounds")
    return lower, upper


@dataclass(frozen=True)
class _Plan:
    method: descent.Descent | None  # None for a grid
    final: Plan
    pairs: int

    @property
    def shape(self) -> tuple[int, ...]:
        return self.final.shape

    def __call__(self, search: Search) -> Tuned:
        family, y, noise, key, domain = search
        searching, assessing, repeating = jax.random.split(key, 3)

        def choose(family: Estimator, y: Array) -> tuple[Any, Array, Any]:
            return (self.method or _best_of)(family, y, noise, domain, searching)

        params, history, responds = choose(family, y)
        chosen = self.final(Task(family.at(params), y, noise, assessing))
        risk = df = risk_se = None
        if self.pairs:
            # Only the part due to the choice is measured by repeats, so that a few are enough.
            def change(estimator: Estimator, white: Array, _: Array) -> Array:
                def refit(_: None, y: Array) -> Array:
                    return estimator.at(choose(estimator, y)[0])(y) - estimator.at(params)(y)

                return finite_step(Estimator(refit, None, family.mode, 1), y, noise, white)

            extra = averaged(change, family, y, repeating, self.pairs)
            risk, df = chosen.risk + 2 * extra.value[1], chosen.df + extra.value[0]
            risk_se = jnp.sqrt(jax.lax.stop_gradient(chosen.risk_se**2 + 4 * extra.variance[1]))
        status = first_failure(
            (noise.suits(y), Status.BAD_INPUT),
            (~jnp.isnan(history) & (risk is None or jnp.isfinite(risk)), Status.NOT_FINITE),
            chosen.status,
            (jnp.asarray(responds), Status.NO_EFFECT),
        )
        return Tuned(
            params=params,
            fitted=chosen.fitted,
            risk=risk,
            df=df,
            risk_se=risk_se,
            optimistic=chosen.risk,
            history=history,
            grid=None if self.method else domain,
            status=status,
        )


def _best_of(family: Estimator, y: Array, noise: Noise, grid: Any, key: Array) -> tuple:
    """The candidates share their perturbations, which then largely cancel from the comparison."""
    pairs = pairs_for(y.size, 8 if family.mode == "host" else 32, 2**15)
    values = family.each(
        lambda f, params: criterion(f.at(params), y, noise, key, pairs), grid, 4 * pairs
    )
    return jax.tree.map(lambda x: jnp.asarray(x)[jnp.argmin(values)], grid), values, True
