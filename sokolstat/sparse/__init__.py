"""Fits with an l1 penalty or constraint, and their degrees of freedom."""

from sokolstat.sparse.nonlinear import l1_nls, l1_nls_path
from sokolstat.sparse.results import L1Fit

__all__ = ["L1Fit", "l1_nls", "l1_nls_path"]
