"""A series that comes in chunks gives the fit of the whole."""

import tracemalloc
from itertools import pairwise

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.linalg import expm

import sokolstat as ss
from sokolstat.ou import chunks, reading
from tests.simulate import regular

SERIES = regular(0, 3, 300, 0.5)[1] * [1, 1e3, 1e-2] + [1e4, 0, 5]
FRAME = pd.DataFrame(SERIES, pd.date_range("2020", periods=len(SERIES), freq="h"), list("abc"))
NUMBERS = "drift", "se", "mean", "noise_cov", "last", "scores"


@pytest.fixture(autouse=True)
def _small_blocks(monkeypatch):
    monkeypatch.setattr(chunks, "chunk", lambda: 30)


def pieces(table, cuts=(0, 1, 1, 40, 41, 200, 301)):
    return [table[a:b] for a, b in pairwise(cuts)]


def test_a_fit_reads_the_chunks_twice():
    volatile = SERIES.copy()
    volatile[100] += 8 * SERIES.std(axis=0)
    whole, found = ss.ou.fit(volatile, 0.5), ss.ou.fit(lambda: pieces(volatile), 0.5)
    for name in NUMBERS:
        assert_allclose(getattr(found, name), getattr(whole, name), rtol=1e-7, err_msg=name)
    assert str(found.summary()) == str(whole.summary())


@pytest.mark.parametrize("fit_mean", [True, False])
def test_a_path_reads_them_once(fit_mean):
    frame = FRAME - (not fit_mean) * FRAME.mean().round(1)
    shuffled = (part[list("abc" if k < 3 else "cab")] for k, part in enumerate(pieces(frame)))
    whole, found = (ss.ou.path(x, 0.5, fit_mean=fit_mean, risk=False) for x in (frame, shuffled))
    assert found.names == tuple("abc")
    assert_allclose(found.drifts, whole.drifts, rtol=1e-6, atol=1e-12)


def test_a_long_series_in_memory_goes_by_blocks(monkeypatch):
    whole = ss.ou.fit(FRAME)
    monkeypatch.setattr(reading, "MOST_NUMBERS", 0)
    found = ss.ou.fit(FRAME)
    for name in NUMBERS:
        assert_allclose(getattr(found, name), getattr(whole, name), rtol=1e-7, err_msg=name)


def test_incomplete_rows_are_left_out_with_a_note():
    series = SERIES.copy()
    series[[0, 39, 300], [0, 1, 2]] = np.nan
    found = ss.ou.path(lambda: pieces(series), 0.5, penalties=[0.0], risk=False)
    kept = np.delete(np.arange(301), [0, 39, 300])
    options = {"groups": kept > 39, "shared_course": False, "penalties": [0.0], "risk": False}
    assert_allclose(found.drifts, ss.ou.path(series[kept], 0.5, **options).drifts, rtol=1e-6)
    assert "Left out 3 rows" in found.summary() and "296 steps" in found.summary()


@pytest.mark.slow
def test_penalties_are_differentiable():
    def size(series, penalty):
        return ss.ou.path(series, 0.5, penalties=penalty, risk=False).drifts[0, 0, 0]

    slopes = (jax.grad(size, 1)(x, 0.01) for x in (SERIES, lambda: pieces(SERIES)))
    assert_allclose(*slopes, rtol=1e-6)


def test_memory_does_not_grow_with_the_series():
    def peak(count):
        tracemalloc.start()
        ss.ou.path((SERIES.copy() for _ in range(count)), 0.5, risk=False)
        found = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return found

    peak(1)
    assert peak(100) < 20 * SERIES.nbytes


def _with(row, column, value):
    series = SERIES.copy()
    series[row, column] = value
    return series


@pytest.mark.parametrize(
    ("series", "options", "message"),
    [
        (lambda: pieces(_with(77, 2, np.inf)), {}, "Column 2 is infinite in row 77"),
        (lambda: pieces(_with(np.s_[:], 1, 3.0)), {}, "Column 1 is constant"),
        (lambda: [FRAME[:50], FRAME[60:]], {}, "row 50: The dates are uneven"),
        (lambda: [FRAME[:50], FRAME[50:].add_prefix("x")], {}, "row 50: The columns"),
        (lambda: [SERIES[:3]], {}, "Too few rows"),
        (list, {}, "no rows"),
        (iter([SERIES]), {}, "twice"),
        (lambda once=iter([SERIES]): once, {}, "301 rows, and then 0"),  # noqa: B008
        (lambda: [SERIES], {"select": "cv"}, "in memory"),
        (lambda: [FRAME], {"groups": "a"}, "one series"),
    ],
)
def test_bad_chunks_are_named(series, options, message):
    with pytest.raises(ValueError, match=message):
        ss.ou.fit(series, 0.5, **options)


@pytest.mark.slow
@pytest.mark.parametrize("rows", [np.s_[-3:], np.s_[-70:]])
def test_a_forecast_starts_from_the_last_row_with_data(rows):
    series = np.vstack([_with(rows, 0, np.nan), np.full((50, 3), np.nan)])
    net = ss.ou.fit(lambda: np.array_split(series, 9), 0.5)
    assert_allclose(net.last[1:], SERIES[-1, 1:])
    # Kalman's filter under the fitted model, from the last complete row.
    carry, noise = (
        expm(0.5 * np.asarray(net.drift)),
        np.asarray(net.model.moments(net.mean, 0.5)[1]),
    )
    mean, cov = SERIES[rows.start - 1], np.zeros((3, 3))
    for row in SERIES[rows]:
        mean, cov = net.mean + carry @ (mean - net.mean), carry @ cov @ carry.T + noise
        gain = cov[:, 1:] @ np.linalg.inv(cov[1:, 1:])
        mean, cov = mean + gain @ (row - mean)[1:], cov - gain @ cov[1:]
    assert abs(net.last[0] - mean[0]) < 0.1 * cov[0, 0] ** 0.5
    assert_allclose(net.ending.covariance[0, 0], cov[0, 0], rtol=0.1)
