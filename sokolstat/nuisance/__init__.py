"""Inference that survives many nuisance parameters."""

from sokolstat.nuisance.adjusted import Adjusted, cox_reid
from sokolstat.nuisance.covariance import sparse_covariance
from sokolstat.nuisance.fisher import Information, information
from sokolstat.nuisance.matrices import matrix_exp, matrix_log, matrix_power
from sokolstat.nuisance.model_sets import ModelSet, model_set
from sokolstat.nuisance.orthogonal import Orthogonal, orthogonalize
from sokolstat.nuisance.pairs import PairFit, matched_pairs
from sokolstat.nuisance.routes import Route, eliminate
from sokolstat.nuisance.structure import SparseCovariance, expected_rows
from sokolstat.nuisance.wide import WideFit, wide_regression

__all__ = [
    "Adjusted",
    "Information",
    "ModelSet",
    "Orthogonal",
    "PairFit",
    "Route",
    "SparseCovariance",
    "WideFit",
    "cox_reid",
    "eliminate",
    "expected_rows",
    "information",
    "matched_pairs",
    "matrix_exp",
    "matrix_log",
    "matrix_power",
    "model_set",
    "orthogonalize",
    "sparse_covariance",
    "wide_regression",
]
