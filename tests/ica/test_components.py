import jax
import numpy as np
import pandas as pd
import pytest
from jax.test_util import check_grads
from numpy.testing import assert_allclose
from picard import picard

import sokolstat as ss
from tests.ica.mixtures import amari, mixture

KEY = jax.random.key(0)


def _fits(laws, count, n=2000):
    return [jax.device_get(ss.ica.fit(mixture(seed, laws, n)[0], key=KEY)) for seed in range(count)]


def _identified(laws, count, n=2000):
    return np.array([fit.identified for fit in _fits(laws, count, n)])


@pytest.mark.parametrize(
    "laws", [["laplace", "uniform"], ["laplace", "uniform", "t5", "binary"] * 5]
)
@pytest.mark.slow
def test_it_is_as_accurate_as_picard(laws):
    for seed in range(3):
        x, mixing = mixture(seed, laws, 2000)
        whitener, rotation, _ = picard(x.T, random_state=seed)
        fit = ss.ica.fit(x, key=KEY)
        assert amari(fit.unmixing, mixing) <= 1.002 * amari(rotation @ whitener, mixing)
        assert_allclose(np.cov(fit.sources.T, ddof=0), np.eye(len(laws)), atol=1e-7)
        assert_allclose(fit.sources @ fit.mixing.T + fit.mean, x, atol=1e-8)
        assert_allclose(fit.transform(x[:5]), fit.sources[:5], atol=1e-9)


@pytest.mark.parametrize(("size", "count"), [(2, 300), (20, 15)])
@pytest.mark.slow
def test_laplace_sources_are_identified_and_gaussian_ones_are_not(size, count):
    assert _identified(["laplace"] * size, count).mean() >= 0.95
    assert _identified(["gaussian"] * size, count).mean() <= 0.01


def test_one_gaussian_source_is_allowed():
    assert _identified(["laplace"] * 19 + ["gaussian"], 3).all()
    [fit] = _fits(["laplace"] * 18 + ["gaussian"] * 2, 1)
    assert fit.identified.tolist() == [True] * 18 + [False] * 2
    assert np.isnan(fit.se[18:]).all() and "like other Gaussians" in fit.summary()


@pytest.mark.slow
def test_a_search_through_few_gaussian_rows_finds_no_source():
    assert not _identified(["gaussian"] * 20, 30, n=100).any()


def test_wrong_separations_of_skewed_sources_are_caught():
    fits = _fits(["skewed"] * 2, 100)
    wrong = [
        amari(f.unmixing, mixture(s, ["skewed"] * 2, 2000)[1]) > 0.2 for s, f in enumerate(fits)
    ]
    assert sum(wrong) > 30 and not any(
        f.identified.any() for f, w in zip(fits, wrong, strict=True) if w
    )


def test_two_valued_sources_raise_no_alarm_and_spherical_ones_do():
    assert _identified(["binary"] * 2, 50).all()
    rng = np.random.default_rng(0)
    spherical = rng.normal(size=(2000, 2)) / np.sqrt(rng.chisquare(4, (2000, 1)))
    assert not ss.ica.fit(spherical, key=KEY).identified.any()


@pytest.mark.slow
def test_neither_an_outlier_nor_a_shared_volatility_identifies_anything():
    rng, claims = np.random.default_rng(0), []
    for _ in range(100):
        gaussian = rng.normal(size=(2000, 2)).cumsum(axis=1)
        volatile = gaussian / np.sqrt(rng.chisquare(8, (2000, 1)))
        gaussian[0, 0] += rng.uniform(6, 30)
        fits = [f(x) for x in (gaussian, volatile) for f in (ss.ica.fit, ss.ica.lingam)]
        claims.append([fit.identified.any() for fit in fits])
    assert (np.mean(claims, axis=0) <= 0.03).all()


def test_standard_errors_match_the_spread_of_the_estimates():
    rng, mixing = np.random.default_rng(0), np.array([[2, 1], [-0.5, 3.0]])
    fits = [
        ss.ica.fit(np.c_[rng.uniform(size=2000), rng.exponential(size=2000)] @ mixing.T, key=KEY)
        for _ in range(400)
    ]
    fits = [fit for fit in fits if fit.contrast[0] < 0]  # in one order
    assert len(fits) > 300
    for estimate, se in (("unmixing", "se"), ("mixing", "mixing_se")):
        spread = np.std([getattr(fit, estimate) for fit in fits], axis=0)
        assert_allclose(np.nanmean([getattr(fit, se) for fit in fits], axis=0), spread, rtol=0.12)


def _average_referenced():
    x, _ = mixture(0, ["laplace", "uniform"], 500)
    return pd.DataFrame(np.c_[x, -x.sum(axis=1), x[:, 0]], columns=list("abcd"))


@pytest.mark.slow
def test_deficient_rank_is_named_and_can_be_reduced():
    frame = _average_referenced()
    with pytest.raises(ValueError, match=r"rank 2.*'a', 'b', 'c', 'd'.*components=2"):
        ss.ica.fit(frame)
    with pytest.raises(ValueError, match=r"\['d'\] of X are constant"):
        ss.ica.fit(frame.assign(d=0.1))
    fit = ss.ica.fit(frame, components=2)
    assert fit.identified.all()
    assert_allclose(fit.sources @ fit.mixing.T + fit.mean, frame, atol=1e-9)
    assert_allclose(fit.transform(frame[list("dcba")]), fit.sources, atol=1e-9)


@pytest.mark.slow
def test_a_reduced_fit_is_differentiable_at_repeated_eigenvalues():
    unmixing = jax.jit(lambda x: ss.ica.fit(x, components=2).unmixing)
    check_grads(unmixing, (_average_referenced().to_numpy(),), 1, eps=1e-6)


@pytest.mark.slow
@pytest.mark.heavy
def test_two_hundred_channels_do_not_overflow():
    x, mixing = mixture(0, ["laplace"] * 200, 30_001)
    fit = ss.ica.fit(1e6 * x, key=KEY)
    assert fit.identified.mean() > 0.95 and amari(fit.unmixing, mixing) < 0.007


def test_contamination_separates_only_below_one_half():
    found = ss.ica.contamination(key=KEY, rhos=[0.25, 0.75], sizes=[10_000], replicates=60)
    assert found.error[0, 0] < 3 and found.error[0, 1] > 15
    assert found.identified[0, 0] > 0.9 and found.identified[0, 1] == 0
    assert ss.plot(found).axes[0].has_data()
