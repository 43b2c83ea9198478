import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.linalg import expm, logm, solve_continuous_lyapunov

import sokolstat as ss
from tests.simulate import chain_drift, edges, f1, random_drift, regular, simulate

pytestmark = pytest.mark.xdist_group("ou.fit")
NOISE = np.array([[4, 1.2, 0], [1.2, 1, 0.2], [0, 0.2, 0.25]])
CHAIN = np.array([[-1.3, 0, 0], [0.8, -1, 0], [0, -0.7, -0.8]])


def test_a_long_series_recovers_drift_mean_and_noise():
    series = simulate(np.random.default_rng(0), CHAIN, np.full(50_000, 0.7), NOISE)
    net = ss.ou.fit(series + np.array([5, -20, 0]), 0.7)
    assert np.array_equal(net.drift != 0, CHAIN != 0)
    assert (np.abs(net.drift - CHAIN) <= 4 * net.se).all() and net.se.max() < 0.02
    assert_allclose(net.mean, [5, -20, 0], atol=0.04)
    assert_allclose(net.noise_cov, NOISE, atol=0.06)
    assert_allclose(net.model.mean, net.mean, atol=1e-9)


def test_with_every_entry_free_it_is_the_autoregression():
    series = regular(1, 3, 300, 0.5)[1] + 5
    net = ss.ou.fit(series, 0.5, penalty_weights=np.zeros((3, 3)))
    design = np.c_[series[:-1], np.ones(300)]
    coefficients = np.linalg.lstsq(design, series[1:])[0]
    transition, residuals = coefficients[:3].T, series[1:] - design @ coefficients
    assert_allclose(net.drift, logm(transition) / 0.5, atol=1e-8)
    assert_allclose(net.mean, np.linalg.solve(np.eye(3) - transition, coefficients[3]))
    limit = solve_continuous_lyapunov(np.asarray(net.drift), -np.asarray(net.noise_cov))
    assert_allclose(limit - transition @ limit @ transition.T, residuals.T @ residuals / 296)
    forecast = net.forecast([0.5])
    assert_allclose(forecast.mean[0], np.append(series[-1], 1) @ coefficients)


@pytest.mark.slow
@pytest.mark.heavy
def test_intervals_on_the_chosen_edges_cover():
    rng, z = np.random.default_rng(1), []
    for _ in range(300):
        net = ss.ou.fit(simulate(rng, CHAIN, np.full(300, 0.5), NOISE) * [1, 50, 0.1], 0.5)
        if f1(net.drift, CHAIN) == 1:
            truth = CHAIN * np.outer([1, 50, 0.1], [1, 0.02, 10])
            z.append((np.asarray(net.drift) - truth)[CHAIN != 0] / np.asarray(net.se)[CHAIN != 0])
    assert len(z) > 250
    assert (np.abs((np.abs(z) < 1.96).mean(axis=0) - 0.95) < 0.04).all()


@pytest.mark.slow
def test_a_chain_has_no_indirect_edges_even_at_long_steps():
    rng = np.random.default_rng(2)
    drift = chain_drift(rng, 10)
    assert f1(ss.ou.fit(simulate(rng, drift, np.full(5000, 1.0)), 1.0).drift, drift) == 1


def test_edges_run_from_source_to_target_and_scores_rank_them_all():
    series = simulate(np.random.default_rng(3), CHAIN, np.full(3000, 0.5), NOISE)
    net = ss.ou.fit(series, 0.5, names="abc")
    found = {(edge["source"], edge["target"]): edge["estimate"] for edge in net.edges()}
    assert found == {("a", "b"): net.drift[1, 0], ("b", "c"): net.drift[2, 1]}
    everything = net.edges(all=True)
    assert len(everything) == 6 and (np.diff(everything["score"]) < 0).all()
    assert everything["estimate"][:2].all()


@pytest.mark.parametrize("rule", ["sure", "cv"])
@pytest.mark.slow
def test_predictive_rules_return_a_point_on_the_path(rule):
    net = ss.ou.fit(regular(0, 10, 530, 0.5)[1], 0.5, select=rule)
    [position] = np.flatnonzero(net.path.penalties == net.penalty)
    assert np.array_equal(net.drift, net.path.drifts[position]) and net.df == net.path.df[position]
    assert abs(position - np.argmin(net.path.risk)) <= (0 if rule == "sure" else 3)
    assert {"sure": "least SURE", "cv": "blocks of time"}[rule] in net.summary()


@pytest.mark.slow
def test_cross_validation_holds_out_blocks_of_time():
    series, raw = regular(4, 3, 300, 0.5)[1], {"standardize": False, "fit_mean": False}
    net = ss.ou.fit(series, 0.5, select="cv", **raw)
    errors = 0
    for start in range(0, 300, 60):
        parts = [part for part in (series[: start + 1], series[start + 60 :]) if len(part) > 1]
        groups = np.repeat(range(len(parts)), [len(part) for part in parts])
        options = {"groups": groups, "penalties": net.path.penalties, "risk": False}
        drifts = np.asarray(ss.ou.path(np.vstack(parts), 0.5, **options, **raw).drifts)
        held = series[start : start + 61]
        errors += ((held[1:] - held[:-1] @ expm(0.5 * drifts).mT) ** 2).sum(axis=(1, 2))
    assert net.penalty == net.path.penalties[errors.argmin()]


def test_the_summary_says_what_it_describes():
    summary = ss.ou.fit(regular(0, 3, 300, 0.5)[1], 0.5).summary()
    for phrase in (
        "extended BIC",
        "conditional on selection",
        "unpenalised refit",
        "SURE is least",
    ):
        assert phrase in summary


@pytest.mark.slow
def test_bootstrap_frequencies_separate_edges_from_the_rest():
    series = simulate(np.random.default_rng(3), CHAIN, np.full(3000, 0.5), NOISE)
    first, again, other = (
        ss.ou.fit(series, 0.5, bootstrap=50, key=key)
        for key in (jax.random.key(0), jax.random.PRNGKey(0), jax.random.key(1))
    )
    frequencies = np.asarray(first.frequencies)
    assert frequencies[edges(CHAIN)].min() > 0.9 and frequencies[CHAIN == 0].mean() < 0.2
    assert np.array_equal(frequencies, again.frequencies)
    assert not np.array_equal(frequencies, other.frequencies)
    assert "frequency" in first.to_frame() and first.replicates == 50


@pytest.mark.slow
def test_a_direct_call_outgrows_its_capacity():
    series = regular(0, 10, 530, 0.5)[1]
    assert_allclose(ss.ou.fit(series, 0.5, capacity=25).drift, ss.ou.fit(series, 0.5).drift)


@pytest.mark.slow
def test_a_traced_call_reports_too_little_capacity():
    net = jax.jit(lambda x: ss.ou.fit(x, 0.5, capacity=4))(regular(0, 3, 300, 0.5)[1])
    assert net.status == ss.Status.TOO_MANY_EDGES


@pytest.mark.parametrize("seed", range(5))
def test_the_order_of_columns_and_the_unit_of_time_do_not_matter(seed):
    series, order = regular(seed, 10, 530, 0.5)[1], np.random.default_rng(seed).permutation(10)
    net, moved = ss.ou.fit(series, 0.5), ss.ou.fit(series[:, order], 0.5e-6)
    for field in ("drift", "se", "noise_cov"):
        expected = getattr(net, field)[np.ix_(order, order)]
        assert_allclose(1e-6 * getattr(moved, field), expected, rtol=1e-4, atol=1e-7)


@pytest.mark.slow
def test_irregular_steps_give_the_network_and_the_noise():
    rng = np.random.default_rng(5)
    steps = rng.exponential(0.5, 3000)
    net = ss.ou.fit(simulate(rng, CHAIN, steps, NOISE), times=np.cumsum([0, *steps]))
    assert f1(net.drift, CHAIN) == 1 and (np.abs(net.drift - CHAIN) <= 4 * net.se).all()
    assert_allclose(net.noise_cov, NOISE, rtol=0.12, atol=0.04)


@pytest.mark.slow
def test_more_variables_than_rows():
    rng = np.random.default_rng(6)
    drift = -np.eye(40)
    drift[1, 0] = drift[3, 2] = 4
    net = ss.ou.fit(simulate(rng, drift, np.full(35, 0.4)), 0.4)
    assert net.drift[1, 0] > 0 and net.drift[3, 2] > 0 and len(net.edges()) <= 5
    assert np.linalg.eigvalsh(net.noise_cov).min() > -1e-9


@pytest.mark.slow
def test_one_variable():
    series = simulate(np.random.default_rng(7), -np.eye(1), np.full(300, 0.5))[:, 0]
    net = ss.ou.fit(series, 0.5)
    assert_allclose(net.drift[0, 0], np.log(np.polyfit(series[:-1], series[1:], 1)[0]) / 0.5)
    assert "0 edges" in net.summary()


def test_a_variable_without_memory_is_bounded_and_named():
    rng = np.random.default_rng(8)
    series = simulate(rng, CHAIN, np.full(300, 0.5))
    series[:, 2] = np.diff(rng.standard_normal(302))
    net = ss.ou.fit(series, 0.5, names=["a", "b", "returns"])
    assert net.at_bound.tolist() == [False, False, True] and net.drift[2, 2] == -10
    assert "resolve: returns" in net.summary() and f1(net.drift[:2, :2], CHAIN[:2, :2]) == 1


def test_a_growing_series_has_an_intercept_but_no_mean():
    model = ss.sde.OrnsteinUhlenbeck(np.diag([0.02, -1, -1]), [-50, 0, 0], sigma=np.eye(3))
    series = np.asarray(model.simulate(np.arange(301) / 2, 0, key=jax.random.key(0)).values)
    net = ss.ou.fit(series, 0.5)
    assert np.isnan(net.mean).all() and "unstable" in net.summary()
    assert_allclose(net.forecast(5.0).mean[0, 0], model.moments(series[-1], 5.0)[0][0], rtol=0.005)


def replicates(rng, drift, count, length):
    return np.array([simulate(rng, drift, np.full(length - 1, 0.5)) for _ in range(count)])


@pytest.mark.slow
def test_a_shared_course_is_removed_within_each_condition():
    rng = np.random.default_rng(9)
    clean = replicates(rng, CHAIN, 60, 15)
    courses = 5 * rng.standard_normal((2, 15, 3)).cumsum(axis=1)
    groups = np.arange(60).repeat(15)
    options = {"groups": groups // 2, "condition": groups % 2}
    net = ss.ou.fit((clean + courses[np.arange(60) % 2]).reshape(-1, 3), 0.5, **options)
    assert_allclose(net.drift, ss.ou.fit(clean.reshape(-1, 3), 0.5, **options).drift, atol=1e-7)
    assert f1(net.drift, CHAIN) == 1 and "within each condition" in net.summary()


def test_a_label_between_whose_levels_the_course_differs_acts_as_a_condition():
    rng = np.random.default_rng(9)
    courses = 5 * rng.standard_normal((2, 15, 3)).cumsum(axis=1)
    series = (replicates(rng, CHAIN, 60, 15) + courses[np.arange(60) % 2]).reshape(-1, 3)
    dish, lab = np.divmod(np.arange(60).repeat(15), 2)
    net = ss.ou.fit(series, 0.5, groups={"dish": dish, "lab": lab})
    assert_allclose(net.drift, ss.ou.fit(series, 0.5, groups=dish, condition=lab).drift, atol=1e-7)
    assert "within each lab, between which it differs" in net.summary()


def test_two_replicates_lose_half_their_noise_to_the_course_and_get_it_back():
    series = replicates(np.random.default_rng(10), CHAIN, 2, 4000).reshape(-1, 3) + 7
    net = ss.ou.fit(series, 0.5, groups=np.repeat(["a", "b"], 4000))
    assert_allclose(net.noise_cov, np.eye(3), atol=0.08)
    assert_allclose(net.mean, 7, atol=0.1)


def driven(rng, drift, effects, dose, dt=0.5):
    """A series whose input is constant over each step."""
    p, transition = len(drift), expm(dt * drift)
    response = np.linalg.solve(drift, (transition - np.eye(p)) @ effects)
    mean = [np.zeros(p)]
    for level in dose[:-1]:
        mean.append(transition @ mean[-1] + response * level)
    return simulate(rng, drift, np.full(len(dose) - 1, dt)) + mean


@pytest.mark.slow
def test_an_input_keeps_a_common_driver_from_becoming_edges():
    rng, effects = np.random.default_rng(11), np.array([3.0, -2, 2])
    dose = 10 + (np.arange(2000) // 25 % 2)
    series = driven(rng, np.diag([-2, -1, -0.4]), effects, dose - 10)
    assert len(ss.ou.fit(series, 0.5).edges()) > 0
    net = ss.ou.fit(series, 0.5, inputs={"dose": dose})
    assert not len(net.edges())
    assert (np.abs(net.input_effects[:, 0] - effects) < 4 * net.input_se[:, 0]).all()
    assert_allclose(net.model_at({"dose": 11}).mean, effects / np.array([2, 1, 0.4]), atol=0.25)
    assert_allclose(net.forecast(100.0, inputs={"dose": 10}).mean[0], 0, atol=0.25)
    with pytest.raises(ValueError, match="dose"):
        net.forecast(1.0)


@pytest.mark.slow
def test_a_trend_and_a_season_as_inputs_leave_the_drift_unchanged():
    series, t = regular(0, 3, 300, 0.5)[1], np.arange(301) / 2
    inputs = np.c_[t, np.sin(t / 2), np.cos(t / 2)]
    moved = series + inputs @ np.random.default_rng(12).standard_normal((3, 3))
    clean, net = (ss.ou.fit(x, 0.5, inputs=inputs) for x in (series, moved))
    assert np.array_equal(net.drift != 0, clean.drift != 0)
    assert_allclose(net.drift, clean.drift, atol=0.02)
    # Large effects cancel here, so the solver must allow for more rounding in its values.
    assert all(
        ss.ou.fit(moved + k * 1e-13 * (moved - series), 0.5, inputs=inputs).ok for k in range(12)
    )


def test_missing_cells_use_the_rest_of_the_row():
    rng = np.random.default_rng(13)
    drift = random_drift(rng, 10)
    series = simulate(rng, drift, np.full(3000, 0.5))
    series[rng.random(series.shape) < 0.2] = np.nan  # nine rows in ten are incomplete
    net = ss.ou.fit(series, 0.5)
    assert f1(net.drift, drift) > 0.95
    assert np.abs(np.asarray(net.drift) - drift)[drift != 0].mean() < 0.07
    assert_allclose(np.diag(net.noise_cov), 1, atol=0.12)
    assert f"{np.isnan(series).sum()} missing cells" in net.summary()


@pytest.mark.slow
def test_forecast_bands_add_the_delta_method_s_variance():
    net, times = ss.ou.fit((regular(3, 3, 300, 0.5)[1] + 4) * [1, 100, 0.01], 0.5), [0.3, 2, 50]
    rows, columns, *moves, cov = net.uncertainty

    def mean(terms):
        drift = net.drift.at[rows, columns].add(terms * moves[0])
        process = drift, net.intercept.at[rows].add(terms * moves[1]), net.noise_cov, net.names
        return ss.sde.OrnsteinUhlenbeck.unchecked(*process).moments(net.last, times)[0]

    slopes = jax.jacfwd(mean)(np.zeros(len(rows)))
    fitted, known = net.forecast(times), net.model.forecast(net.last, times)
    added = ((fitted.upper - fitted.mean) ** 2 - (known.upper - known.mean) ** 2) / 1.959964**2
    assert_allclose(added, np.einsum("tia,ab,tib->ti", slopes, cov, slopes), rtol=0.03)
