"""Self-starting models for `ss.nls`. Print one to see its formula."""

from sokolstat.estimation.curves.curve import Curve
from sokolstat.estimation.curves.growth import (
    asymptotic,
    asymptotic_offset,
    asymptotic_origin,
    biexponential,
    first_order,
    four_parameter_logistic,
    gompertz,
    logistic,
    michaelis_menten,
    weibull,
)
from sokolstat.estimation.curves.sums import gaussian_peaks, lorentzian_peaks, sinusoids

__all__ = [
    "Curve",
    "asymptotic",
    "asymptotic_offset",
    "asymptotic_origin",
    "biexponential",
    "first_order",
    "four_parameter_logistic",
    "gaussian_peaks",
    "gompertz",
    "logistic",
    "lorentzian_peaks",
    "michaelis_menten",
    "sinusoids",
    "weibull",
]
