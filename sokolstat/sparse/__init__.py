"""Fits that shrink or select, and their degrees of freedom."""

from sokolstat.sparse.least_squares import ols
from sokolstat.sparse.linear_results import LinearFit, LinearPath
from sokolstat.sparse.nonlinear import l1_nls, l1_nls_path
from sokolstat.sparse.penalised import lasso, lasso_path, ridge, ridge_path
from sokolstat.sparse.results import L1Fit
from sokolstat.sparse.subsets import best_subset_path, screening_path, stepwise_path

__all__ = [
    "L1Fit",
    "LinearFit",
    "LinearPath",
    "best_subset_path",
    "l1_nls",
    "l1_nls_path",
    "lasso",
    "lasso_path",
    "ols",
    "ridge",
    "ridge_path",
    "screening_path",
    "stepwise_path",
]
