"""Differentiable statistical estimation in JAX."""

lazy from sokolstat import counting, datasets, estimation, ica, nuisance, ou, risk, sde, sparse
lazy from sokolstat.core.precision import enable_x64
lazy from sokolstat.core.replication import Replicates, replicate
lazy from sokolstat.core.status import FitError, Status
lazy from sokolstat.estimation import (
    curves,
    kl_divergence,
    m_estimate,
    mle,
    nearest_model,
    nls,
    z_estimate,
)
lazy from sokolstat.plots import plot
lazy from sokolstat.risk import divergence, sure, tune
lazy from sokolstat.sparse import l1_nls, l1_nls_path, lasso, lasso_path, ols, ridge, ridge_path

__all__ = [
    "FitError",
    "Replicates",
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
    "replicate",
    "ridge",
    "ridge_path",
    "risk",
    "sde",
    "sparse",
    "sure",
    "tune",
    "z_estimate",
]
