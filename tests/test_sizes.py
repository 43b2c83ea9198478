"""A request that would exhaust the memory is refused at once, with its size."""

import jax
import numpy as np
import pytest

import sokolstat as ss
from benchmarks import cases  # noqa: F401  (importing the cases registers them)
from benchmarks.jobs import CASES
from tests.estimators import ESTIMATORS, OTHERS

LONG, TABLE = np.zeros(10**6), np.random.default_rng(0).standard_normal((30, 1000))


def _clustered():
    def sandwich(y):
        return ss.mle(lambda b, y: -((b - y) ** 2).sum(), y, np.zeros(3000)).robust("HC3").se

    return jax.eval_shape(sandwich, LONG)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ss.nls(lambda b, x: b.sum() * x, LONG, LONG, np.ones(3000)), "Jacobian.* 22 GiB"),
        (lambda: ss.mle(lambda b, y: b.sum() * y, LONG, np.ones(6000)), "6000 parameters"),
        (_clustered, "scores.* 22 GiB"),
        (lambda: ss.ou.path(TABLE, 1.0, penalties=np.ones(1000)), "path.* 22 GiB"),
        (lambda: ss.lasso_path(TABLE, TABLE[:, 0], penalties=np.ones(3 * 10**6)), "path.* 22 GiB"),
        (lambda: ss.sparse.best_subset_path(TABLE, TABLE[:, 0]), r"2\^1000 subsets"),
        (lambda: ss.risk.knot_path(lambda t, y: y, LONG, 1.0, [1.0], knots=abs), r"1e\+12"),
    ],
)
def test_too_much_is_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_every_public_function_has_a_benchmark():
    timed = {word.rpartition(".")[2] for name in CASES for word in name.split()}
    functions = OTHERS | {estimator.function for estimator in ESTIMATORS.values()}
    assert {function.__name__ for function in functions} - timed == {"enable_x64"}
