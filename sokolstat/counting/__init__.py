"""Counting processes: simulation, likelihoods, changes of measure and survival analysis."""

from sokolstat.counting import existence
from sokolstat.counting.additive import aalen, independence_test, kaplan_meier, nelson_aalen
from sokolstat.counting.cohort import cohort_model, simulate_cohort
from sokolstat.counting.curves import Curves
from sokolstat.counting.events import Events
from sokolstat.counting.excitation import Hawkes, HawkesFit, hawkes
from sokolstat.counting.fitting import ProcessFit, fit
from sokolstat.counting.independence import LocalIndependence, local_independence
from sokolstat.counting.measures import Martingale, Weights, likelihood_ratio, martingale
from sokolstat.counting.process import CountingProcess
from sokolstat.counting.proportional import CoxFit, cox
from sokolstat.counting.rescaling import Rescaling, time_rescaling
from sokolstat.counting.treatment import TreatmentEffect, treatment_effect
from sokolstat.counting.variation import (
    dyadic_compensator,
    quadratic_variation,
    stochastic_exponential,
)

__all__ = [
    "CountingProcess",
    "CoxFit",
    "Curves",
    "Events",
    "Hawkes",
    "HawkesFit",
    "LocalIndependence",
    "Martingale",
    "ProcessFit",
    "Rescaling",
    "TreatmentEffect",
    "Weights",
    "aalen",
    "cohort_model",
    "cox",
    "dyadic_compensator",
    "existence",
    "fit",
    "hawkes",
    "independence_test",
    "kaplan_meier",
    "likelihood_ratio",
    "local_independence",
    "martingale",
    "nelson_aalen",
    "quadratic_variation",
    "simulate_cohort",
    "stochastic_exponential",
    "time_rescaling",
    "treatment_effect",
]
