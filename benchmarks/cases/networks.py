from functools import partial

import numpy as np

import sokolstat as ss
from benchmarks.baseline import Objective, scipy_path
from benchmarks.jobs import Job, case
from tests.simulate import regular

DT = 0.5


def _path(p, n, risk):
    from threadpoolctl import threadpool_limits

    series = regular(20, p, n, DT)[1]
    penalties = Objective(series, DT).largest_penalty() * np.geomspace(1, 0.02, 30)
    options = {"penalties": penalties, "standardize": False, "fit_mean": False, "risk": risk}

    def ours(x):
        path = ss.ou.path(x, DT, **options)
        return path.drifts, path.risk

    def baseline(x):
        with threadpool_limits(1):  # two threads slow it down
            return scipy_path(x, DT, penalties, 1e-6 * penalties[0])

    def gap(found, theirs):
        return np.abs(found[0] - theirs).max()

    ways = () if risk else Job.ways
    return Job(f"{n:,} × {p}", series, ours, {"L-BFGS-B, no df": baseline}, ways, gap)


case("ou.path", (10, 500), (30, 1000), (100, 5000))(partial(_path, risk=False))
case("ou.path with df", (10, 500), (30, 1000), (100, 5000))(partial(_path, risk=True))


@case("ou.fit", (7, 430), (45, 3000), (12, 300_000))
def _fit(p, n):
    from sklearn.linear_model import LassoCV

    def lasso_var(x):
        return [LassoCV().fit(x[:-1], y).coef_ for y in x[1:].T]

    series, peers = regular(21, p, n, DT)[1], {"lasso VAR": lasso_var}
    return Job(f"{n:,} × {p}", series, lambda x: ss.ou.fit(x, DT).drift, peers, gap=None)
