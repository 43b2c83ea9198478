"""Differentiable statistical estimation in JAX."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from sokolstat import counting, datasets, estimation, ica, nuisance, ou, risk, sde, sparse
    from sokolstat.core.precision import enable_x64
    from sokolstat.core.replication import Replicates, replicate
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

_HOMES = {
    "core.precision": "enable_x64",
    "core.replication": "Replicates replicate",
    "core.status": "FitError Status",
    "estimation": "curves kl_divergence m_estimate mle nearest_model nls z_estimate",
    "plots": "plot",
    "risk": "divergence sure tune",
    "sparse": "l1_nls l1_nls_path lasso lasso_path ols ridge ridge_path",
}


def __getattr__(name: str) -> Any:
    """Each part is imported on first use."""
    if name not in __all__:
        raise AttributeError(f"module 'sokolstat' has no attribute {name!r}")
    home = next((home for home, names in _HOMES.items() if name in names.split()), None)
    module = importlib.import_module(f"sokolstat.{home or name}")
    globals()[name] = module if home is None else getattr(module, name)
    return globals()[name]


def __dir__() -> list[str]:
    return __all__
