"""Stochastic differential equations: simulation, forecasts and interventions."""

from sokolstat.sde.forecast import Forecast
from sokolstat.sde.ornstein_uhlenbeck import OrnsteinUhlenbeck

__all__ = ["Forecast", "OrnsteinUhlenbeck"]
