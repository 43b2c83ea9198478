"""The cases, by topic. Peers are imported inside them, so that each process loads only its own."""

from benchmarks.cases import networks, fits, linear, risk, nuisance, processes, counting  # noqa: I001

__all__ = ["counting", "fits", "linear", "networks", "nuisance", "processes", "risk"]
