"""The entry points that `ESTIMATORS` omits, each as a function of one frame."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np
import pandas as pd
import pytest

import sokolstat as ss
from tests.estimators import ESTIMATORS


class Entry(NamedTuple):
    data: Callable  # () -> a frame with the column "t", in a unit of time
    call: Callable  # frame -> array
    power: float | None  # of that unit in the result; None if it is not homogeneous
    exchangeable: bool = True  # the order of the rows means nothing
    slow: bool = False


def named(*names, slow=False):
    """Estimators as parameters, each on the worker that has compiled it."""
    marks = [pytest.mark.slow] * slow
    return [
        pytest.param(ESTIMATORS[name], id=name, marks=[pytest.mark.xdist_group(name), *marks])
        for name in names
    ]


def sample():
    rng = np.random.default_rng(0)
    t, u = rng.exponential(size=(2, 40))
    flags = {"event": rng.random(40) < 0.7, "kind": rng.integers(2, size=40)}
    return pd.DataFrame({"t": t, "u": u, "x": t + rng.normal(size=40), **flags})


def cohort():
    rows = ss.counting.simulate_cohort(150, key=jax.random.key(0))
    return pd.DataFrame(rows).rename(columns={"stop": "t", "start": "u"})


def _curve(function):
    def call(frame):
        curve = function(frame, stop="t", event="event")
        return np.stack([curve.estimate, curve.se])

    return call


def _events(frame):
    end = 1.5 * max(frame["t"].to_list(), key=lambda t: t if isinstance(t, float) else 0)
    return ss.counting.Events(frame["t"], frame["kind"], end=end)


def _times_of_a_type(frame):
    events = _events(frame)
    return events.times[events.marks == 1]


def _models(frame):
    found = ss.nuisance.model_set(frame[["t", "u"]], frame["x"], candidates=["t", "u"], size=1)
    return found.p_values


def _information(frame):
    def logpdf(rate, y):
        return jax.numpy.log(rate) - rate * y

    return ss.nuisance.information(logpdf, 2.0, frame["t"], support="positive").observed


def _treatment(frame):
    effect = ss.counting.treatment_effect(frame, covariates="ill", start="u", stop="t").effect
    return np.stack([effect.estimate, effect.se])


def _independence(frame):
    roles = {"start": "u", "stop": "t", "event": "event", "subject": "subject"}
    return ss.counting.independence_test(frame, "ill", ["treated"], **roles).p_value


def _symmetric():
    return pd.DataFrame(np.eye(8) + 0.25, columns=list("tubcdefg"))


ENTRIES = {
    "kaplan_meier": Entry(sample, _curve(ss.counting.kaplan_meier), 0),
    "nelson_aalen": Entry(sample, _curve(ss.counting.nelson_aalen), 0),
    "Events": Entry(sample, _times_of_a_type, 1),
    "matched_pairs": Entry(sample, lambda f: ss.nuisance.matched_pairs(f["t"], f["u"]).psi, 0),
    "model_set": Entry(sample, _models, 0),
    "project_sparse": Entry(sample, lambda f: ss.risk.project_sparse(f["t"], 3), 1, False),
    "quadratic_variation": Entry(
        sample, lambda f: ss.counting.quadratic_variation(f["t"]), 2, False
    ),
    "matrix_log": Entry(_symmetric, ss.nuisance.matrix_log, None, False),
    "information": Entry(sample, _information, 0, slow=True),
    "hawkes": Entry(
        sample, lambda f: ss.counting.hawkes(_events(f), decay=1.0).loglik, None, slow=True
    ),
    "treatment_effect": Entry(cohort, _treatment, 0, slow=True),
    "independence_test": Entry(cohort, _independence, 0, slow=True),
}


def entries(wanted=lambda entry: True):
    return [
        pytest.param(
            entry, id=name, marks=[pytest.mark.xdist_group(name), *[pytest.mark.slow] * entry.slow]
        )
        for name, entry in ENTRIES.items()
        if wanted(entry)
    ]
