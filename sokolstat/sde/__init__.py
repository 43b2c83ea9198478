"""Stochastic differential equations: simulation, forecasts and interventions."""

from sokolstat.core.graphs import Graph
from sokolstat.sde.coefficients import Diagonal
from sokolstat.sde.euler import EulerDAG
from sokolstat.sde.forecast import Forecast
from sokolstat.sde.generator import GeneratorComparison, compare_generators
from sokolstat.sde.model import SDE
from sokolstat.sde.noise import CompoundPoisson, Gamma, Stable
from sokolstat.sde.ornstein_uhlenbeck import OrnsteinUhlenbeck
from sokolstat.sde.results import Effect, Paths, TotalEffects

__all__ = [
    "SDE",
    "CompoundPoisson",
    "Diagonal",
    "Effect",
    "EulerDAG",
    "Forecast",
    "Gamma",
    "GeneratorComparison",
    "Graph",
    "OrnsteinUhlenbeck",
    "Paths",
    "Stable",
    "TotalEffects",
    "compare_generators",
]
