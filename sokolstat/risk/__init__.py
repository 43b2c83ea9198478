"""Degrees of freedom and risk: for any estimator, along tuning paths, and for normal means."""

from sokolstat.risk.boundary import boundary_term, knot_path
from sokolstat.risk.empirical_bayes import tweedie
from sokolstat.risk.projections import project_finite, project_lq, project_sparse
from sokolstat.risk.results import Divergence, Posterior, Risk, RiskPath, Simulated, Tuned
from sokolstat.risk.shrinkage import james_stein
from sokolstat.risk.simulation import simulate_df
from sokolstat.risk.stein import divergence, sure
from sokolstat.risk.thresholds import (
    hard_threshold,
    singular_value_threshold,
    soft_threshold,
    threshold_risk,
)
from sokolstat.risk.tuning import tune

__all__ = [
    "Divergence",
    "Posterior",
    "Risk",
    "RiskPath",
    "Simulated",
    "Tuned",
    "boundary_term",
    "divergence",
    "hard_threshold",
    "james_stein",
    "knot_path",
    "project_finite",
    "project_lq",
    "project_sparse",
    "simulate_df",
    "singular_value_threshold",
    "soft_threshold",
    "sure",
    "threshold_risk",
    "tune",
    "tweedie",
]
