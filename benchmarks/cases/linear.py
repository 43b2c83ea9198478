import itertools
from functools import partial

import numpy as np

import sokolstat as ss
from benchmarks.jobs import Job, case, in_r, key
from tests.sparse.linear import correlated

SIZES = (310, 17), (41_000, 130)


def _table(rows, columns, signals=10):
    X, y, _, sigma = correlated(1, rows, columns, min(signals, columns))
    return f"{rows:,} × {columns:,}", X, y, sigma


@case("ols", *SIZES)
def _ols(*shape):
    import statsmodels.api as sm

    size, X, y, _ = _table(*shape)
    peers = {"statsmodels": lambda X: sm.OLS(y, np.c_[X, np.ones(len(y))]).fit().bse[:-1]}
    return Job(size, X, lambda X: ss.ols(X, y).se, peers)


def _ridge(known, *shape):
    from sklearn.linear_model import RidgeCV

    size, X, y, sigma = _table(*shape)
    ours = partial(ss.ridge, y=y, sigma=sigma if known else None)
    peers = {"`RidgeCV`": lambda X: RidgeCV(np.geomspace(1e-3, 1e5, 100)).fit(X, y).coef_}
    return Job(size, X, lambda X: ours(X).coef, peers, () if known else Job.ways, None)


case("ridge", *SIZES, (140, 2300))(partial(_ridge, False))
case("ridge with known noise", (140, 2300))(partial(_ridge, True))


@case("ridge_path", *SIZES)
def _ridge_path(*shape):
    from sklearn.linear_model import RidgeCV

    (size, X, y, _), penalties = _table(*shape), np.geomspace(10, 1e-4, 100)

    def ours(X):
        return ss.ridge_path(X, y, penalties=penalties, standardize=False).criterion

    def theirs(X):
        return RidgeCV(len(y) * penalties, store_cv_results=True).fit(X, y).cv_results_.mean(axis=0)

    return Job(size, X, ours, {"`RidgeCV`": theirs})


@case("lasso", (100, 1000), (200, 200), (500, 200))
def _lasso(*shape):
    from sklearn.linear_model import LassoCV

    size, X, y, sigma = _table(*shape)
    peers = {"`LassoCV`": lambda X: LassoCV().fit(X, y).coef_}
    return Job(size, X, lambda X: ss.lasso(X, y, sigma=sigma).coef, peers, gap=None)


@case("lasso_path", (100, 5000), (1000, 5000), (20_000, 300))
def _lasso_path(rows, columns):
    from sklearn.linear_model import lars_path

    size, X, y, _ = _table(rows, columns, 20)
    penalties = np.abs(y @ X).max() / rows * np.geomspace(1, 1e-2 if columns > rows else 1e-4, 100)
    options = {"penalties": penalties, "standardize": False, "intercept": False, "risk": False}

    def lars(X):
        found = lars_path(
            X, y, method="lasso", alpha_min=penalties[-1], max_iter=10**5, Gram="auto"
        )
        return found[2][:, -1]

    # This threshold brings glmnet's violation of optimality below 1e-9. Its default leaves 5e-4.
    call = "glmnet(X, y, lambda = l, standardize = F, intercept = F, thresh = 1e-19, maxit = 1e8)"
    glmnet = in_r("glmnet", "glmnet", call, "fit$beta[, ncol(fit$beta)]", X=X, y=y, l=penalties)
    return Job(
        size,
        X,
        lambda X: ss.lasso_path(X, y, **options).coefs,
        {"`lars_path`": lars} | glmnet,
        gap=lambda ours, theirs: np.abs(ours[-1] - theirs).max() / np.abs(theirs).max(),
    )


def _rss(X, y, columns):
    design = np.c_[np.ones(len(y)), X[:, list(columns)]]
    return np.sum((y - design @ np.linalg.lstsq(design, y)[0]) ** 2)


@case("sparse.screening_path", (310, 17), (2300, 130))
def _screening(*shape):
    size, X, y, sigma = _table(*shape)
    scores = np.abs((y - y.mean()) @ X / X.std(axis=0) / len(y))
    penalties = scores.max() * np.geomspace(0.99, 0.01, 30)
    return Job(
        size,
        X,
        lambda X: ss.sparse.screening_path(X, y, penalties=penalties, sigma=sigma).rss,
        {"`lstsq`, no df": lambda X: [_rss(X, y, np.flatnonzero(scores > t)) for t in penalties]},
    )


@case("sparse.stepwise_path", (310, 17), (2300, 430))
def _stepwise(*shape):
    size, X, y, _ = _table(*shape)

    def forward(X):
        X, left, taken = X - X.mean(axis=0), y - y.mean(), []
        for _ in range(15):
            gains = (left @ X) ** 2 / ((X**2).sum(axis=0) + 1e-9)
            taken.append(gains.argmax())
            unit = X[:, taken[-1]] / np.linalg.norm(X[:, taken[-1]])
            X, left = X - np.outer(unit, unit @ X), left - unit * (unit @ left)
        return np.isin(np.arange(X.shape[1]), taken) * 1.0

    def ours(X):
        return ss.sparse.stepwise_path(X, y, steps=15, risk=False, key=key()).coefs

    return Job(size, X, ours, {"NumPy": forward}, gap=lambda x, z: np.abs((x[-1] != 0) - z).max())


@case("sparse.best_subset_path", (110, 8), (520, 15))
def _subsets(rows, columns):
    size, X, y, sigma = _table(rows, columns)

    def enumerate_all(X):
        X, centred = X - X.mean(axis=0), y - y.mean()
        gram, pull, explained = X.T @ X, centred @ X, [0]
        for count in range(1, columns + 1):
            sets = np.array(list(itertools.combinations(range(columns), count)))
            solved = np.linalg.solve(gram[sets[:, :, None], sets[:, None]], pull[sets][..., None])
            explained.append((solved[..., 0] * pull[sets]).sum(axis=1).max())
        return centred @ centred - np.array(explained)

    path = partial(ss.sparse.best_subset_path, y=y, sigma=sigma)
    return Job(size, X, lambda X: path(X).rss, {"NumPy, no df": enumerate_all})
