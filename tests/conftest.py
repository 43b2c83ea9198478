"""Fixtures that run a test for each estimator, on the worker that has compiled it."""

import pytest

import sokolstat as ss
from tests.estimators import ESTIMATORS


def _among(wanted):
    names = [name for name, estimator in ESTIMATORS.items() if wanted(estimator)]

    @pytest.fixture(params=[pytest.param(n, marks=pytest.mark.xdist_group(n)) for n in names])
    def fixture(request):
        return ESTIMATORS[request.param]

    return fixture


estimator = _among(lambda estimator: True)
promoting = _among(lambda estimator: estimator.promotes)
tabular = _among(lambda estimator: estimator.named)
signal = _among(lambda estimator: not estimator.named and estimator.function is not ss.divergence)
