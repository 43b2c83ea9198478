"""Differentiable statistical estimation in JAX."""

from sokolstat import datasets, ou, sde
from sokolstat.core.precision import enable_x64
from sokolstat.core.status import FitError, Status
from sokolstat.plots import plot

__all__ = ["FitError", "Status", "datasets", "enable_x64", "ou", "plot", "sde"]
