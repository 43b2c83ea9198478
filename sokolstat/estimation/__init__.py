"""Fits with covariance, intervals and tests."""

from sokolstat.estimation import curves
from sokolstat.estimation.curve_fit import CurveFit
from sokolstat.estimation.estimate import Estimate
from sokolstat.estimation.groups import GroupedFit
from sokolstat.estimation.kullback_leibler import kl_divergence, nearest_model
from sokolstat.estimation.likelihood import m_estimate, mle, z_estimate
from sokolstat.estimation.regression import nls

__all__ = [
    "CurveFit",
    "Estimate",
    "GroupedFit",
    "curves",
    "kl_divergence",
    "m_estimate",
    "mle",
    "nearest_model",
    "nls",
    "z_estimate",
]
