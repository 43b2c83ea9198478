import itertools
from functools import partial

import jax.numpy as jnp
import numpy as np
from jax.scipy.stats import gamma
from scipy import integrate, linalg, optimize, special, stats

import sokolstat as ss
from benchmarks.jobs import Job, case, key, rng
from tests.nuisance.designs import log_sparse
from tests.sparse.linear import correlated


def logpdf(shape, rate, y):
    return gamma.logpdf(y, shape, scale=1 / rate)


@case("nuisance.cox_reid", 170, 10_000)
def _strata(count):
    def by_hand(y):
        spread = np.log(y).sum() - 3 * np.log(y.mean(axis=1)).sum()

        def adjusted(a):
            return a * spread + count * (
                3 * (a * np.log(a) - a - special.gammaln(a)) - np.log(a) / 2
            )

        return optimize.minimize_scalar(lambda a: -adjusted(a), bounds=(0.1, 20)).x

    y = (random := rng()).gamma(2, size=(count, 3)) * np.exp(random.standard_normal((count, 1)))
    return Job(
        f"{count:,} gamma strata",
        y,
        lambda y: ss.nuisance.cox_reid(logpdf, y, 1.0, 1.0, support="positive").psi,
        {"the formula derived by hand": by_hand},
    )


@case("nuisance.information", 2.5)
def _information(shape):
    def by_quad(shape):
        def term(y):
            return (np.log(y) - special.digamma(shape)) ** 2 * stats.gamma.pdf(y, shape)

        return integrate.quad(term, 0, np.inf)[0]

    def ours(shape):
        return ss.nuisance.information(
            lambda a, y: logpdf(a, 1.0, y), shape, support="positive"
        ).expected

    return Job("gamma", np.array(shape), ours, {"`quad`": by_quad}, Job.ways[1:])


@case("nuisance.orthogonalize", 4.0)
def _orthogonal(shape):
    def ours(shape):
        return ss.nuisance.orthogonalize(logpdf, 1.0, 1.0, support="positive").to_orthogonal(
            shape, 2.0
        )

    def by_hand(shape):
        return integrate.solve_ivp(lambda a, rate: rate / a, (shape, 1), [2.0], rtol=1e-8).y[0, -1]

    peers = {"`solve_ivp`, on information derived by hand": by_hand}
    return Job("gamma", np.array(shape), ours, peers, Job.ways[1:])


@case("nuisance.matched_pairs", 170, 130_000)
def _pairs(count):
    treated, control = rng().exponential(size=(2, count)) / [[1.5], [1 / 1.5]]

    def by_hand(treated):
        ratio = treated / control
        return optimize.brentq(lambda psi: np.sum(2 / (1 + psi**2 * ratio) - 1), 0.1, 10)

    def ours(treated):
        return ss.nuisance.matched_pairs(treated, control).psi

    return Job(f"{count:,} pairs", treated, ours, {"`brentq`, no errors": by_hand})


@case("nuisance.eliminate", 2.0)
def _eliminate(high):
    def ours(high):
        members = [lambda psi, phi, y, k=k: -jnp.expm1(-phi * psi**k * y) for k in (1, -1)]
        return str(ss.nuisance.eliminate(*members, psi=(0.5, float(high)), phi=(0.5, 4)))

    return Job("exponential pairs", np.array(high), ours, ways=())


@case("nuisance.wide_regression", (71, 430), (110, 4100))
def _wide(rows, columns):
    from sklearn.linear_model import Lasso

    X, y, *_ = correlated(0, rows, columns)
    lasso = Lasso((np.log(columns) / rows) ** 0.5, fit_intercept=False)

    def nodewise(X):
        return [lasso.fit(np.delete(X, j, axis=1), X[:, j]).n_iter_ for j in range(0, columns, 10)]

    def ours(X):
        return ss.nuisance.wide_regression(X, y).se

    peers = {"a lasso for each column": nodewise}
    return Job(f"{rows} × {columns:,}", X, ours, peers, ("frame", "jit", "grad"), None, 0.1)


@case("nuisance.model_set", 9, 22)
def _models(columns):
    import statsmodels.api as sm

    X, y, *_ = correlated(0, 71, columns)
    sets = [x for size in range(6) for x in itertools.combinations(range(1, columns + 1), size)]

    def loop(X):
        whole = sm.OLS(y, design := sm.add_constant(X)).fit()
        return [whole.compare_f_test(sm.OLS(y, design[:, [0, *x]]).fit()) for x in sets[::10]]

    def ours(X):
        return len(ss.nuisance.model_set(X, y, candidates=range(columns)))

    return Job(f"{len(sets):,} models", X, ours, {"statsmodels": loop}, ("frame",), None, 0.1)


@case("nuisance.sparse_covariance", (130, 11, 8), (300, 100, 65))
def _covariance(rows, columns, entries):
    from sklearn.covariance import GraphicalLassoCV

    return Job(
        f"{rows} × {columns}",
        log_sparse(0, rows, columns, entries)[0],
        lambda X: ss.nuisance.sparse_covariance(X, key=key()).covariance,
        {"`GraphicalLassoCV`": lambda X: GraphicalLassoCV().fit(X).covariance_},
        gap=None,
    )


def _matrix(name, args, theirs, function, size):
    def by_eigh(matrix):
        values, vectors = np.linalg.eigh(matrix)
        return vectors * function(values) @ vectors.T

    matrix = np.cov(rng().standard_normal((size, 3 * size)))
    peers = {"SciPy": lambda x: theirs(x, *args), "`eigh`": by_eigh}
    return Job(f"{size} × {size}", matrix, lambda x: getattr(ss.nuisance, name)(x, *args), peers)


for _name, *_rest in (
    ("matrix_exp", (), linalg.expm, np.exp),
    ("matrix_log", (), linalg.logm, np.log),
    ("matrix_power", (0.5,), linalg.fractional_matrix_power, np.sqrt),
):
    case(f"nuisance.{_name}", 13, 310)(partial(_matrix, _name, *_rest))


@case("nuisance.expected_rows", 100)
def _rows(size):
    def by_hand(entries):
        return size * stats.hypergeom.sf(0, size * (size + 1) // 2, size, entries)

    def ours(entries):
        return ss.nuisance.expected_rows(size, int(entries))[0]

    return Job(f"{size} rows", np.array(50), ours, {"SciPy": by_hand}, ())
