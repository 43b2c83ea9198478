"""Sparse Ornstein-Uhlenbeck networks from time series."""

from sokolstat.ou.api import fit, path
from sokolstat.ou.results import Network, Path

__all__ = ["Network", "Path", "fit", "path"]
