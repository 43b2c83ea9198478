"""Differentiable statistical estimation in JAX."""

from sokolstat import counting, datasets, estimation, ica, nuisance, ou, risk, sde, sparse
from sokolstat.core.precision import enable_x64
from sokolstat.core.status import FitError, Status
from sokolstat.estimation import (
    curves,
    kl_divergence,
    m_estimate,
    mle,
    nearest_model,
    nls,
    z_estimate,
)
from sokolstat.plots import plot
from sokolstat.risk import divergence, sure, tune
from sokolstat.sparse import l1_nls, l1_nls_path, lasso, lasso_path, ols, ridge, ridge_path

__all__ = [
    "FitError",
    "Status",
    "counting",
    "curves",
    "datasets",
    "divergence",
    "enable_x64",
    "estimation",
    "ica",
    "kl_divergence",
    "l1_nls",
    "l1_nls_path",
    "lasso",
    "lasso_path",
    "m_estimate",
    "mle",
    "nearest_model",
    "nls",
    "nuisance",
    "ols",
    "ou",
    "plot",
    "ridge",
    "ridge_path",
    "risk",
    "sde",
    "sparse",
    "sure",
    "tune",
    "z_estimate",
]
