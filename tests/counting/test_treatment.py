import jax
import numpy as np
import pandas as pd
import polars as pl
import pytest
from matplotlib import pyplot
from numpy.testing import assert_allclose

import sokolstat as ss
from sokolstat.core.loops import roomy
from sokolstat.core.resampling import unit_counts
from sokolstat.counting import independence_test, simulate_cohort, treatment_effect
from tests import data
from tests.counting.test_processes import HAWKES, POISSON
from tests.counting.test_survival import ROLES, survival

KEY = jax.random.key(0)


def _cohort(subjects=1000, seed=0, **rates):
    return pd.DataFrame(simulate_cohort(subjects, key=jax.random.key(seed), **rates))


def _last(curve):
    return curve.estimate[-1], curve.se[-1]


@pytest.mark.slow
@pytest.mark.parametrize("model", ["cox", "additive"])
@pytest.mark.heavy
def test_reweighting_finds_the_effect_that_the_naive_analysis_misses(model):
    found = treatment_effect(_cohort(20_000), covariates="ill", model=model)
    for curve, truth in ((found.effect, -0.4), (found.untreated, 0.3537), (found.treated, 0.5277)):
        assert abs(_last(curve)[0] - truth) < 3 * _last(curve)[1] < 0.15
    assert_allclose([_last(x)[0] for x in found.naive[:2]], [0.015, 0.417], atol=0.06)
    assert_allclose(
        found.coefficients[:, 0], [2, 0.6] if model == "additive" else np.log([6, 4]), rtol=0.1
    )


@pytest.mark.slow
@pytest.mark.heavy
def test_bias_and_coverage_over_two_thousand_runs():
    rows = []
    for seed in range(2000):
        found = treatment_effect(simulate_cohort(1000, key=jax.random.key(seed)), covariates="ill")
        rows.append([_last(found.effect), _last(found.untreated)])
    estimate, se = np.transpose(rows)
    error = estimate - [[-0.4], [0.3537]]
    covered = (np.abs(error) < 1.96 * se).mean(axis=1)
    print("bias", error.mean(axis=1), "coverage", covered)
    assert (np.abs(error.mean(axis=1)) < [0.03, 0.01]).all()
    assert ((covered >= 0.93) & (covered <= 0.97)).all()


@pytest.mark.slow
def test_naive_curves_are_the_plain_estimators():
    frame = _cohort()
    naive = treatment_effect(frame, covariates="ill").naive
    plain = ss.counting.aalen(frame[["treated", "subject", *ROLES]], **ROLES, subject="subject")
    untreated = ss.counting.kaplan_meier(frame.query("treated == 0"), **ROLES, subject="subject")
    for field in ("estimate", "se"):
        assert_allclose(getattr(naive.effect, field), getattr(plain, field)[:, 1], atol=1e-9)
        assert_allclose(*(getattr(x.at(1.5), field) for x in (naive.untreated, untreated)))


def test_labels_order_units_and_split_rows_do_not_matter():
    frame = _cohort()
    expected = treatment_effect(frame, covariates="ill", censored="censored").effect
    halves = frame.head(20).assign(stop=lambda x: (x.start + x.stop) / 2, event=0, censored=0)
    frame.loc[:19, "start"] = halves["stop"]
    frame = pd.concat([frame, halves]).sample(frac=1, random_state=0)
    frame = frame.assign(subject="id" + frame.subject.astype(str), ill=1e6 * frame.ill - 7)
    frame[["start", "stop"]] *= 365
    found = treatment_effect(pl.DataFrame(frame.to_dict("list")), covariates=["ill"]).effect
    assert_allclose([found.estimate, found.se], [expected.estimate, expected.se], atol=1e-6)


def test_a_censored_column_that_disagrees_is_not_ignored():
    frame = _cohort()
    frame.loc[frame["censored"].idxmax(), "censored"] = 0
    with pytest.raises(ValueError, match='Give censored="censored"'):
        treatment_effect(frame, covariates="ill")


@pytest.mark.slow
def test_the_bootstrap_is_the_whole_analysis_of_resampled_subjects():
    frame = _cohort()
    found = treatment_effect(frame, covariates="ill", bootstrap=2, key=KEY)
    ends = []
    for key in jax.random.split(KEY, 2):
        counts = np.asarray(unit_counts(key, np.arange(roomy(1001)) < 1000))
        copies = [
            frame[counts[frame.subject] > k].assign(subject=lambda x, k=k: x.subject + 1000 * k)
            for k in range(counts.max())
        ]
        ends.append(_last(treatment_effect(pd.concat(copies), covariates="ill").effect)[0])
    # The copies tie, so Efron's rule differs a little from that for counts.
    assert_allclose(_last(found.effect)[1], np.std(ends, ddof=1), atol=0.002)
    assert "2 resamples" in found.summary()


@pytest.mark.slow
@pytest.mark.parametrize("model", ["cox", "additive"])
def test_visits_on_a_grid_and_treatment_at_entry(model):
    rng, n = np.random.default_rng(0), 30_000
    ill, on, alive, rows = rng.random(n) < 0.4, np.zeros(n, bool), np.ones(n, bool), []
    for t in range(4):
        on = on | (rng.random(n) < -np.expm1(-0.15 * 5.0**ill))
        event = rng.random(n) < 0.1 + 0.2 * ill - 0.08 * on
        visit = {"start": t, "stop": t + 1, "ill": ill, "treated": on, "event": event}
        rows.append(pd.DataFrame({"subject": range(n), **visit})[alive])
        alive = alive & ~event
    found = treatment_effect(pd.concat(rows), covariates="ill", model=model)
    steps = np.arange(1, 5)
    for curve, gain in ((found.untreated, 0), (found.treated, 0.08)):
        truth = 0.6 * (0.9 + gain) ** steps + 0.4 * (0.7 + gain) ** steps
        assert_allclose(curve.estimate, truth, atol=0.012)
    assert abs(found.naive.untreated.estimate[-1] - found.untreated.estimate[-1]) > 0.08


@pytest.mark.slow
def test_late_entry_invents_no_effect():
    rng, n = np.random.default_rng(0), 60_000
    ill, on, alive, rows = rng.random(n) < 0.4, np.zeros(n, bool), np.ones(n, bool), []
    entry = rng.integers(0, 4, n)
    for t in range(4):
        on = on | (rng.random(n) < -np.expm1(-0.15 * 5.0**ill))
        event = rng.random(n) < 0.1 + 0.2 * ill
        visit = {"start": t, "stop": t + 1, "ill": ill, "treated": on, "event": event}
        rows.append(pd.DataFrame({"subject": range(n), **visit})[alive & (entry <= t)])
        alive = alive & ~event
    estimate, se = _last(treatment_effect(pd.concat(rows), covariates="ill").effect)
    assert abs(estimate) < 2.5 * se < 0.05


@pytest.mark.slow
def test_extreme_weights_and_weak_positivity_are_reported():
    frame = _cohort(treatment=(0.02, 2.5), illness=(1.0, 0.0))
    found = treatment_effect(frame, covariates="ill")
    assert "Extreme weights" in found.summary() and "Positivity is doubtful" in found.summary()
    assert treatment_effect(frame, covariates="ill", truncate=10).weights.largest.max() == 10
    with pytest.raises(ss.FitError, match=r"treatment failed.*\['ill'\] separate"):
        treatment_effect(_cohort(treatment=(0.0, 1.0)), covariates="ill")


def test_the_heart_transplants():
    columns = {"subject": "id", "treated": "transplant", "covariates": ["age", "year", "surgery"]}
    found = treatment_effect(survival("heart"), **columns)
    assert "103 subjects: 0 entered on treatment, 69 started it" in found.summary()
    effect = found.effect.at(365.0)
    assert effect.lower < 0 < effect.upper and len(found.to_frame()) == 62


@data.needs_folder
def test_haart():
    frame = data.read("haartdat")
    frame["treated"] = frame.groupby("patient")["haartind"].shift(fill_value=0)
    roles = {"subject": "patient", "start": "tstart", "stop": "fuptime", "censored": "dropout"}
    found = treatment_effect(frame, **roles, covariates=["sex", "age", "cd4.sqrt"])
    assert "1200 subjects" in found.summary() and "31 had the event" in found.summary()
    assert found.coefficients[0, 2] < 0  # a low count prompts treatment
    assert_allclose(found.weights.mean, 1, atol=0.25)


@pytest.mark.slow
def test_the_local_independence_test_keeps_its_level():
    def rejects(seed, given):
        frame = _cohort(1000, seed).head(1400)
        return (
            independence_test(
                frame, "treated", given, **ROLES | {"event": "censored"}, subject="subject"
            ).p_value
            < 0.05
        )

    assert np.mean([rejects(seed, "ill") for seed in range(200)]) < 0.09
    assert np.mean([rejects(seed, ()) for seed in range(40)]) > 0.35


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"treated": [1, 0, 0, 1]}, "Treatment stops after row 0"),
        ({"start": [0, 1.5, 0, 0]}, "in a gap after row 0"),
        ({"event": [1, 1, 0, 0]}, "goes on after its event in row 0"),
        ({"treated": [0, 0, 0, 0]}, "both with and without"),
        ({"ill": [0, None, 1, 0]}, "'ill' .* row 1"),
    ],
)
def test_bad_rows_are_named(change, message):
    rows = {"subject": [0, 0, 1, 2], "start": [0, 1, 0, 0], "stop": [1, 2, 3, 3]}
    rows |= {"event": [0, 1, 0, 1], "treated": [0, 1, 0, 0], "ill": [0, 1, 1, 0]}
    with pytest.raises(ValueError, match=message):
        treatment_effect(rows | change, covariates="ill")


@pytest.mark.slow
def test_pictures():
    found, events = treatment_effect(_cohort(), covariates="ill"), HAWKES.simulate(200.0, key=KEY)
    fit, paths = ss.counting.hawkes(events), POISSON.simulate(1.0, paths=50, key=KEY)
    weights = ss.counting.likelihood_ratio(paths, POISSON, POISSON, [0.5, 1])
    graph = ss.counting.local_independence(HAWKES)
    drawn = [(found,), (found, "weights"), (found.effect,), (events,), (paths,), (fit,), (weights,)]
    for args in [*drawn, (fit, "rescaling"), (graph,), (found.naive._asdict(),), (paths[0],)]:
        figure = ss.plot(*args)
        figure.canvas.draw()
        assert figure.axes[0].has_data()
        pyplot.close(figure)


def test_a_period_without_treatment_has_no_effect_to_report():
    cohort = pd.DataFrame(simulate_cohort(1500, key=jax.random.key(3)))
    cohort["treated"] = cohort["treated"].astype(bool) & (cohort["start"] > 0.8)
    with pytest.raises(ss.FitError, match="everyone at risk is in one arm"):
        treatment_effect(cohort, covariates="ill")
