import numpy as np
from numpy.testing import assert_allclose
from scipy.linalg import block_diag, expm

from sokolstat.ou.missing import complete
from sokolstat.ou.series import read
from sokolstat.ou.transitions import standardise
from tests.simulate import regular


def test_expected_moments_match_dense_gaussian_conditioning():
    rng, p, n = np.random.default_rng(0), 3, 29
    drift, series = regular(0, p, n, 0.5)
    absent = rng.random(series.shape) < 0.25
    absent[absent.all(axis=1), 0] = False
    absent[0, 1] = absent[-1, 2] = True
    roles = dict.fromkeys(["times", "groups", "condition", "inputs"])
    rows, _ = read(np.where(absent, np.nan, series), 1, None, None, False, np.float64, **roles)
    data = standardise(rows, 1, False)[0]
    weight = np.array([[2, 0.5, 0], [0.5, 1, 0.2], [0, 0.2, 3]])

    residual = np.eye(p * (n + 1)) - np.kron(np.eye(n + 1, k=-1), expm(drift))
    precision = residual.T @ block_diag(np.eye(p), *[weight] * n) @ residual
    hidden, mean = absent.ravel(), np.array(data.values).ravel()
    covariance = np.zeros_like(precision)
    covariance[np.ix_(hidden, hidden)] = np.linalg.inv(precision[np.ix_(hidden, hidden)])
    mean -= covariance @ precision @ mean
    second = (covariance + np.outer(mean, mean)).reshape(n + 1, p, n + 1, p)

    nodes, k = complete(data, drift, weight[None]).moments(), np.arange(n)
    assert_allclose(nodes.zz[0], second[k, :, k].mean(axis=0))
    assert_allclose(nodes.yz[0], second[k + 1, :, k].mean(axis=0))
    assert_allclose(nodes.yy[0], second[k + 1, :, k + 1].mean(axis=0))
