"""Every public estimator as a function of a table of three columns and one hyperparameter."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd

import sokolstat as ss
from tests.simulate import regular


@dataclass(frozen=True)
class Estimator:
    function: Callable
    data: Callable  # seed -> the table
    call: Callable  # (table, hyperparameter, **options) -> result
    estimate: Callable  # result -> array
    through_units: Callable  # (self, table, scales) -> the rescaled table's estimate, scaled back
    named: Callable  # (self, table, names) -> a result that carries those names
    resolution: float = 1  # the table is rounded at this multiple to get whole numbers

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
}

# Public functions that estimate nothing from data.
OTHERS = {ss.enable_x64, ss.plot, ss.kl_divergence, ss.nearest_model}
