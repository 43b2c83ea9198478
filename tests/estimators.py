"""Every public estimator as a function of a table of three columns and one hyperparameter."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd

import sokolstat as ss
from tests.risk.signals import KEY
from tests.simulate import regular


@dataclass(frozen=True)
class Estimator:
    function: Callable
    data: Callable  # seed -> the table
    call: Callable  # (table, hyperparameter, **options) -> result
    estimate: Callable  # result -> array
    through_units: Callable  # (self, table, scales) -> the rescaled table's estimate, scaled back
    named: Callable | None  # (self, table, names) -> a result that carries those names
    resolution: float = 1  # the table is rounded at this multiple to get whole numbers
    promotes: bool = True  # to float64, rather than following the precision of its input
    step: float = 1  # of finite differences, as a share of the usual; less where it bends sharply

    def __call__(self, data, hyper=0.5, **options):
        return self.call(data, hyper, **options)

    def scalar(self, data, hyper):
        """One number that depends on every estimate, and whether the fit succeeded."""
        result = self(data, hyper)
        estimate = self.estimate(result)
        return jnp.vdot(np.cos(np.arange(estimate.size)), estimate), result.ok


def _drift_through_units(estimator, data, scale):
    drift = estimator.estimate(estimator((data + np.array([50.0, -3.0, 1e3])) * scale))
    return drift / scale[:, None] * scale


def _network(function, call, estimate):
    return Estimator(
        function,
        lambda seed: regular(seed, 3, 300, 0.5)[1],
        call,
        estimate,
        _drift_through_units,
        lambda estimator, data, names: estimator(pd.DataFrame(data, columns=names)),
        resolution=1000,
    )


def _regression_data(seed):
    a, b, noise = np.random.default_rng(seed).standard_normal((3, 70))
    return np.c_[a, b, 2 * np.exp(0.3 * a) + b + 0.3 * noise]


def _columns(row):
    return list(row.values()) if isinstance(row, dict) else list(jnp.moveaxis(row, -1, 0))


def _mean(params, row, hyper):
    (size, rate, slope), (a, b, _) = jnp.hstack(jax.tree.leaves(params)), _columns(row)
    return size * jnp.exp(hyper * rate * a) + slope * b


class Curve:
    """It holds the hyperparameter as a closure would, but pickles."""

    def __init__(self, hyper, noise=1.0):
        self.hyper, self.noise = hyper, noise

    def __call__(self, params, table):
        return _mean(params, table, self.hyper)


class Loss(Curve):
    def __call__(self, params, row):
        return (_mean(params, row, self.hyper) - _columns(row)[2]) ** 2 / (2 * self.noise**2)


class Density(Loss):
    def __call__(self, params, row):
        return -super().__call__(params, row)


class Equations(Loss):
    def __call__(self, params, row):
        return jax.jacfwd(super().__call__)(params, row)


START = np.array([1.5, 0.4, 0.5])


def _response(table):
    if hasattr(table, "columns"):
        return table[table.columns[2]]
    return (np.array(table) if isinstance(table, list) else table)[:, 2]


def _curve(function, table, hyper, start=START, **options):
    return function(Curve(hyper), table, _response(table), start, **options)


def _rowwise(function, term, table, hyper, start=START, units=1.0, gain=1.0, **options):
    return function(term(hyper, gain), table, start, **options)


def _sparse(function, levels, table, hyper, start=START, units=1.0, gain=1.0, **options):
    weights = np.array([0, 1, 1]) / units * gain**2
    weights = dict(zip(start, weights, strict=True)) if isinstance(start, dict) else weights
    options |= {"penalty_weights": weights, **levels(hyper)}
    return _curve(function, table, hyper, start, **options)


def _params_through_units(estimator, data, scale):
    units = np.array([scale[2], 1 / scale[0], scale[2] / scale[1]])
    extra = {"units": units, "gain": scale[2]} if estimator.function is not ss.nls else {}
    return estimator.estimate(estimator(data * scale, start=START * units, **extra)) / units


def _regression(function, call, *fixed):
    return Estimator(
        function,
        _regression_data,
        partial(call, function, *fixed),
        lambda fit: jnp.stack([fit.params, fit.se], -2) if hasattr(fit, "se") else fit.params,
        _params_through_units,
        lambda estimator, data, names: estimator(
            data, start=dict(zip(sorted(names), START, strict=True))
        ),
    )


def _predictors(table):
    if hasattr(table, "columns"):
        return table[list(table.columns[:2])]
    return (np.array(table) if isinstance(table, list) else table)[:, :2]


def _linear(function, settings, weighted=True, rows=70):
    """`settings(hyperparameter, unit of y)` gives the options."""

    def call(table, hyper, unit=1.0, **options):
        weights = 1 + hyper * np.linspace(0, 1, len(table))
        options |= ({"weights": weights} if weighted else {}) | settings(hyper, unit)
        return function(_predictors(table), _response(table), **options)

    def estimate(fit):
        coefs = (
            fit.coefs.reshape(*fit.status.shape, -1, 2)[..., -1, :]
            if hasattr(fit, "coefs")
            else fit.coef
        )
        return jnp.stack([coefs[..., 0], coefs[..., 1], fit.sigma], -1)

    def through_units(estimator, data, scale):
        units = scale[2] / np.array([*scale[:2], 1])
        return estimate(estimator((data + 50) * scale, unit=scale[2])) / units

    def named(estimator, data, names):
        return estimator(pd.DataFrame(data, columns=names))

    return Estimator(
        function, lambda seed: _regression_data(seed)[:rows], call, estimate, through_units, named
    )


def _signal(function, call, estimate=lambda r: r.risk, power=2, promotes=True, step=1):
    """The table is one signal, whose estimate is in its units to this power."""

    def scaled(table, hyper, unit=1.0, **options):
        return call(function, table, hyper, unit, **options)

    def through_units(estimator, data, scale):
        return estimate(estimator(data * scale[0], unit=scale[0])) / scale[0] ** power

    return Estimator(
        function, _regression_data, scaled, estimate, through_units, None, 1, promotes, step
    )


def _shrink(level, y):
    return y - level * jnp.tanh(y / level)


def _at_level(function, y, hyper, unit, level=1.3, **options):
    return function(y, hyper * unit, level * unit, **options)


def _with_noise(function, y, hyper, unit, **options):
    return function(y, sigma=2 * hyper * unit, **options)


def _of_estimator(function, y, hyper, unit, **options):
    return function(partial(_shrink, hyper * unit), y, unit, key=KEY, draws=4, **options)


def _tune(function, y, hyper, unit):
    return function(_shrink, y, hyper * unit, unit, key=KEY, steps=5, risk=False)


def _knots(function, y, hyper, unit):
    def family(level, y):
        return jnp.where(jnp.abs(y) > level, y, _shrink(level, y))

    return function(family, y, hyper * unit, 1.3 * unit, knots=jnp.abs)


def _normal(share, variance, mean, y):
    return jax.scipy.stats.norm.logpdf(y, mean, jnp.sqrt(share * variance))


def _strata(function, y, hyper, unit, **options):
    return function(partial(_normal, hyper), y, unit**2, 0.0, support="real", **options)


def _covariance_through_units(estimator, data, scale):
    return estimator((data + 50) * scale).covariance / np.outer(scale, scale)


def _non_gaussian(function, estimate, rescale):
    def data(seed):
        noises = np.random.default_rng(seed).uniform(-2, 2, (350, 3))
        return noises @ np.array([[1, 0.8, 0.3], [0, 1, -0.9], [0, 0, 1]])

    def call(x, hyper, **options):
        # There is no hyperparameter, so any but the usual one disturbs the data.
        usual = isinstance(hyper, float) and hyper == 0.5
        return function(x if usual else x + np.sin(data(0)) * (hyper - 0.5), key=KEY, **options)

    return Estimator(
        function,
        data,
        call,
        estimate,
        lambda estimator, x, scale: estimate(estimator((x + 50) * scale)) * rescale(scale),
        lambda estimator, x, names: estimator(pd.DataFrame(x, columns=names)),
        resolution=1000,
    )


def _survival(function, estimate):
    """The table is the covariates of fixed rows, and the hyperparameter tilts their weights."""
    rng = np.random.default_rng(5)
    rows = {"stop": rng.integers(2, 30, 70), "event": rng.random(70) < 0.7}
    rows |= {"start": rows["stop"] // 3, "subject": np.arange(70)}

    def call(table, hyper, **options):
        return function(table, **rows, weights=1 + hyper * np.linspace(0, 1, 70), **options)

    return Estimator(
        function,
        lambda seed: np.random.default_rng(seed).normal(size=(70, 3)),
        call,
        estimate,
        lambda estimator, x, scale: estimate(estimator((x + 50) * scale)) * scale,
        lambda estimator, x, names: estimator(pd.DataFrame(x, columns=names)),
        resolution=10,
    )


ESTIMATORS = {
    "ou.path": _network(
        ss.ou.path,
        lambda x, h, **options: ss.ou.path(x, h, penalties=[0.1 * h, 0.02 * h], **options),
        lambda path: path.drifts,
    ),
    "ou.fit": _network(ss.ou.fit, ss.ou.fit, lambda net: net.drift),
    "nls": _regression(ss.nls, _curve),
    "mle": _regression(ss.mle, _rowwise, Density),
    "m_estimate": _regression(ss.m_estimate, _rowwise, Loss),
    "z_estimate": _regression(ss.z_estimate, _rowwise, Equations),
    "l1_nls": _regression(ss.l1_nls, _sparse, lambda h: {"penalty": 0.1 * h}),
    "l1_nls_path": _regression(ss.l1_nls_path, _sparse, lambda h: {"penalties": [h, 0.1 * h]}),
    "ols": _linear(ss.ols, lambda h, unit: {}),
    "ridge": _linear(ss.ridge, lambda h, unit: {"penalty": h}),
    "ridge_path": _linear(ss.ridge_path, lambda h, unit: {"penalties": [h, 0.1 * h]}),
    "lasso": _linear(ss.lasso, lambda h, unit: {"penalty": 0.1 * h * unit, "l2": h}),
    "lasso_path": _linear(ss.lasso_path, lambda h, unit: {}),
    "screening_path": _linear(ss.sparse.screening_path, lambda h, unit: {}),
    "stepwise_path": _linear(ss.sparse.stepwise_path, lambda h, unit: {"key": KEY, "draws": 4}),
    "best_subset_path": _linear(ss.sparse.best_subset_path, lambda h, unit: {}),
    "sure": _signal(ss.sure, _of_estimator, promotes=False),
    "divergence": _signal(
        ss.divergence,
        lambda function, y, h, unit: function(partial(_shrink, h * unit), y),
        lambda found: found.df,
        power=0,
        promotes=False,
    ),
    "tune": _signal(ss.tune, _tune, lambda tuned: tuned.params, power=1, promotes=False, step=0.3),
    "simulate_df": _signal(ss.risk.simulate_df, _of_estimator, promotes=False),
    "knot_path": _signal(ss.risk.knot_path, _knots, promotes=False),
    "soft_threshold": _signal(ss.risk.soft_threshold, _at_level),
    "hard_threshold": _signal(ss.risk.hard_threshold, _at_level),
    "singular_value_threshold": _signal(
        ss.risk.singular_value_threshold, partial(_at_level, level=8.0)
    ),
    "threshold_risk": _signal(ss.risk.threshold_risk, _at_level),
    "james_stein": _signal(ss.risk.james_stein, _with_noise),
    "tweedie": _signal(ss.risk.tweedie, _with_noise, lambda found: found.mean, power=1, step=0.3),
    "ica.fit": _non_gaussian(ss.ica.fit, lambda fit: fit.unmixing + fit.se, lambda scale: scale),
    "lingam": _non_gaussian(
        ss.ica.lingam, lambda fit: fit.effects + fit.se, lambda scale: scale / scale[:, None]
    ),
    "cox": _survival(ss.counting.cox, lambda fit: fit.params + fit.se),
    "aalen": _survival(ss.counting.aalen, lambda x: (x.steps.values + x.steps.se)[..., 20, 1:]),
    "cox_reid": _signal(ss.nuisance.cox_reid, _strata, lambda fit: fit.psi),
    "wide_regression": _linear(
        ss.nuisance.wide_regression, lambda h, unit: {"sigma": h * unit}, weighted=False, rows=21
    ),
    "sparse_covariance": Estimator(
        ss.nuisance.sparse_covariance,
        _regression_data,
        lambda x, h, **options: ss.nuisance.sparse_covariance(
            x, key=KEY, threshold=h, standardize=True, **options
        ),
        lambda fit: fit.covariance,
        _covariance_through_units,
        lambda estimator, data, names: estimator(pd.DataFrame(data, columns=names)),
    ),
}

# Public functions that estimate nothing from data.
OTHERS = {
    ss.enable_x64,
    ss.replicate,
    ss.plot,
    ss.kl_divergence,
    ss.nearest_model,
    ss.risk.boundary_term,
}
OTHERS |= {ss.risk.project_finite, ss.risk.project_lq, ss.risk.project_sparse}
OTHERS |= {ss.nuisance.information, ss.nuisance.orthogonalize, ss.nuisance.expected_rows}
OTHERS |= {ss.nuisance.matrix_exp, ss.nuisance.matrix_log, ss.nuisance.matrix_power}
OTHERS |= {ss.sde.compare_generators, ss.ica.contamination}
# These take columns or events and not a table; tests/test_contract_columns.py checks them.
OTHERS |= {ss.counting.hawkes, ss.counting.fit, ss.counting.kaplan_meier, ss.counting.nelson_aalen}
OTHERS |= {ss.nuisance.matched_pairs}
# Functions of a path, simulators, and searches that cannot be traced.
OTHERS |= {ss.counting.likelihood_ratio, ss.counting.martingale, ss.counting.cohort_model}
OTHERS |= {ss.counting.stochastic_exponential, ss.counting.quadratic_variation}
OTHERS |= {ss.counting.dyadic_compensator, ss.counting.simulate_cohort, ss.counting.time_rescaling}
OTHERS |= {ss.counting.treatment_effect, ss.counting.independence_test}
OTHERS |= {ss.counting.local_independence}
OTHERS |= {ss.nuisance.model_set, ss.nuisance.eliminate}
