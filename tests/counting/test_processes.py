import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import sokolstat as ss
from sokolstat import counting
from sokolstat.counting import CountingProcess, Events, Hawkes, excitation
from tests import data

KEY = jax.random.key(0)
MU, K, DECAY = np.array([0.5, 0.3]), np.array([[0.3, 0.2], [0.4, 0.1]]), 2.0
HAWKES = Hawkes(MU, K, DECAY, names="ab")
POISSON = CountingProcess(lambda t, n: 1.0)


def written(p):
    """A Hawkes process as a user would write it, without its integral."""

    def left(t, state):
        return state["sum"] * jnp.exp(-p["decay"] * (t - state["at"]))

    def intensity(t, state):
        return p["baseline"] + p["decay"] * jnp.dot(p["branching"], left(t, state))

    def update(state, t, mark):
        return {"sum": left(t, state).at[mark].add(1), "at": t}

    size = jnp.size(p["baseline"])
    state = {"sum": np.zeros(size), "at": 0.0}
    return CountingProcess(intensity, names=size, state=state, update=update, bound=intensity)


def double_sum(times, marks, end, mu, k, decay):
    lags = times[:, None] - times
    kernel = np.where(lags > 0, decay * np.exp(-decay * np.abs(lags)), 0)
    rates = mu[marks] + (k[marks][:, marks] * kernel).sum(axis=1)
    return (
        np.log(rates).sum()
        - mu.sum() * end
        + k.sum(axis=0)[marks] @ np.expm1(decay * (times - end))
    )


def test_simulated_rates_are_the_stationary_ones():
    simulate = jax.jit(jax.vmap(lambda key: HAWKES.simulate(300.0, key=key)))
    events = simulate(jax.random.split(KEY, 400))
    assert events.ok.all()
    assert_allclose(
        events.counts.mean(axis=0) / 300, np.linalg.solve(np.eye(2) - K, MU), rtol=0.015
    )


@pytest.mark.slow
def test_inversion_and_thinning_draw_from_one_law():
    by_hand = written({"baseline": MU, "branching": K, "decay": DECAY})
    ours, theirs = (x.simulate(13.0, start=10.0, paths=4000, key=KEY) for x in (HAWKES, by_hand))
    for measure in (lambda x: x.counts[:, 0], lambda x: x.counts[:, 1], lambda x: x.times[:, 2]):
        assert stats.ks_2samp(measure(ours), measure(theirs)).pvalue > 0.01
    long = HAWKES.simulate(5000.0, key=KEY)
    assert counting.time_rescaling(HAWKES, long).p_value.min() > 0.01
    assert np.array_equal(long.times, HAWKES.simulate(5000.0, key=KEY, capacity=30_000).times)
    assert not Hawkes(0.0, 0.5, 1.0).simulate(9.0, key=KEY).counts.any()
    assert not jax.jit(lambda b: Hawkes(1.0, b, 1.0).simulate(9.0, key=KEY).ok)(-0.5)


@pytest.mark.slow
def test_likelihoods_equal_the_double_sum_with_ties_in_any_order():
    simulated = HAWKES.simulate(200.0, key=KEY)
    times, marks = simulated.times.round(1)[::-1], simulated.marks[::-1]
    events = Events(times, np.array([*"ab"])[marks], end=200)
    expected = double_sum(times, marks, 200, MU, K, DECAY)
    by_hand = written({"baseline": MU, "branching": K, "decay": DECAY})
    assert_allclose([HAWKES.loglik(events), by_hand.loglik(events)], expected, rtol=1e-11)
    fit = counting.hawkes({"a": times[marks == 0], "b": times[marks == 1]}, end=200)
    assert_allclose(fit.loglik, double_sum(times, marks, 200, *fit.params.values()), rtol=1e-11)
    assert fit.loglik > expected and fit.names[3] == "branching[a, b]"


@pytest.mark.parametrize(
    ("intensity", "integral"),
    [
        (lambda t, n: 0.5 / jnp.sqrt(t), np.sqrt),
        (lambda t, n: jnp.where(t > 1.234, 5, 1), lambda t: t + 4 * np.maximum(t - 1.234, 0)),
        (lambda t, n: 1 + jnp.sin(900 * t), lambda t: t + (1 - np.cos(900 * t)) / 900),
        (lambda t, n: 1e6 * jnp.exp(-1e6 * t), np.sign),
        (lambda t, n: 1.0 * (abs(t - 1.53) < 0.01), lambda t: 0.02 * (t > 2)),
    ],
    ids=["singular", "step", "fast", "surge", "bump"],
)
@pytest.mark.slow
def test_the_compensator_controls_its_error(intensity, integral):
    times = np.array([0, 0.3, 1.0, 2.5, 3])
    found = CountingProcess(intensity).compensator(Events([1.0, 2.0], end=3), times)
    assert_allclose(found[:, 0], integral(times), rtol=1e-8, atol=1e-9)


def test_a_renewal_intensity_may_be_infinite_after_each_event():
    renewal = CountingProcess(
        lambda t, last: 0.5 / jnp.sqrt(t - last), state=0.0, update=lambda last, t, mark: t
    )
    assert_allclose(renewal.compensator(Events([1.0, 5.0], end=9), 9.0), 5, rtol=1e-7)


def test_weights_and_martingales_use_a_closed_integral():
    def integral(since, until, n):
        return until - since + (since < 0.3) * (until >= 0.3)

    spiked, none = CountingProcess(lambda t, n: 1 + 0 * t, integral=integral), Events([], end=1)
    assert_allclose(counting.likelihood_ratio(none, spiked, POISSON).log, -1)
    assert_allclose(counting.martingale(spiked, none, 1.0).predictable, 2)


def test_a_mark_means_the_same_in_every_path():
    paths = [Events([1, 2, 3], [1, 1, 1], end=10), Events([1, 2], [1, 2], end=10)]
    rates = CountingProcess(lambda t, n: np.exp([1, 0]), names=2)
    assert_allclose(rates.loglik(paths) + 10 * (np.e + 1), [3, 1])


def test_an_intensity_sees_only_earlier_events():
    births, events = CountingProcess(lambda t, n: 1 + n), Events([1, 1, 2], end=3)
    assert births.intensity(events, [1, 1.5, 2, 3])[:, 0].tolist() == [1, 3, 3, 4]
    assert_allclose(births.loglik(events), np.log(3) - 8)


@pytest.mark.slow
def test_a_bound_with_a_horizon_gives_the_exact_law():
    rising = CountingProcess(lambda t, n: t, bound=lambda t, n: (t + 0.5, 0.5))
    events = rising.simulate(3.0, paths=3000, key=KEY)
    assert_allclose([events.counts.mean(), events.counts.var()], 4.5, rtol=0.05)
    assert stats.kstest(events.times[events.times < np.inf] ** 2 / 9, "uniform").pvalue > 0.01
    assert counting.time_rescaling(rising, events).p_value > 0.01


@pytest.mark.parametrize(
    ("process", "options", "status"),
    [
        (CountingProcess(lambda t, n: t, bound=lambda t, n: 0.0), {}, "BAD_BOUND"),
        (CountingProcess(lambda t, n: 9.0, bound=lambda t, n: 5.0), {}, "BAD_BOUND"),
        (CountingProcess(lambda t, n: t**-0.5, bound=lambda t, n: t**-0.5), {}, "BAD_BOUND"),
        (CountingProcess(lambda t, n: 9.5 - 10 * n), {}, "BAD_INTENSITY"),
        (CountingProcess(lambda t, n: 99.0), {"capacity": 16}, "TOO_MANY_EVENTS"),
        (CountingProcess(lambda t, n: jnp.exp(n)), {}, "TOO_MANY_EVENTS"),
        (Hawkes(9.0, 0.5, 1.0), {"capacity": 16}, "TOO_MANY_EVENTS"),
        (Hawkes(1.0, 9.0, 9.0), {}, "TOO_MANY_EVENTS"),
    ],
)
def test_a_simulation_never_truncates_silently(process, options, status):
    with pytest.raises(ss.FitError) as error:
        process.simulate(9.0, key=KEY, **options)
    assert error.value.status.name == status
    failed = process.simulate(9.0, key=KEY, **options, throw=False)
    assert not failed.ok and np.isnan(failed.times).all()


@data.needs_folder
def test_the_earthquakes():
    times = data.read("sumatra_earthquakes")["time_days"]
    fit = counting.hawkes(times, end=1827)
    assert_allclose(fit.loglik, 56.4311586, atol=1e-7)
    assert_allclose(list(fit.params.values()), [0.228582, 0.665386, 3.527914], rtol=3e-6)
    assert_allclose(list(fit.se.values()), [0.0138, 0.0260, 0.388], rtol=4e-3)
    assert_allclose(fit.check().p_value, 0.002, atol=5e-4)
    start = dict.fromkeys(fit.params, 0.5)
    general = counting.fit(written, Events(times, end=1827), start, bounds=(0, None))
    assert_allclose(
        [general.loglik, *general.cov.ravel()], [fit.loglik, *fit.cov.ravel()], rtol=1e-6
    )


@pytest.mark.parametrize(("decay", "end"), [(1e-3, 1e7), (1e4, 1e3)])
def test_slow_and_fast_decays_are_found(decay, end):
    fit = counting.hawkes(Hawkes(1000 / end, 0.5, decay).simulate(end, key=KEY))
    assert abs(fit.params["decay"] - decay) < 3 * fit.se["decay"] < decay


@pytest.mark.slow
def test_rescaling_rejects_a_poisson_model_and_its_bootstrap_keeps_the_true_one():
    events = HAWKES.simulate(300.0, paths=3, key=KEY)

    def poisson(rates):
        return CountingProcess(lambda t, n: rates, names="ab")

    flat = counting.fit(poisson, events, np.ones(2))
    assert_allclose(flat.params, events.counts.mean(axis=0) / 300)
    assert (flat.check(key=KEY, replicates=19).p_value <= 0.1).all()
    assert (counting.time_rescaling(HAWKES, events).p_value > 0.01).all()
    assert flat.robust().se[0] > flat.se[0]


@pytest.mark.slow
@pytest.mark.heavy
def test_hawkes_intervals_cover():
    def covered(key):
        fit = counting.hawkes(Hawkes(0.5, 0.5, 2.0).simulate(1500.0, capacity=2048, key=key))
        return jnp.abs(fit.outcome.theta - np.array([0.5, 0.5, 2])) < 1.96 * jnp.sqrt(
            jnp.diag(fit.cov)
        )

    assert_allclose(jax.lax.map(covered, jax.random.split(KEY, 500)).mean(axis=0), 0.95, atol=0.03)


@pytest.mark.slow
def test_weights_change_the_measure():
    events = POISSON.simulate(1.0, paths=50_000, key=KEY)
    weights = counting.likelihood_ratio(events, CountingProcess(lambda t, n: 1 + n / 2), POISSON)
    counts = events.counts[:, 0]
    assert_allclose(
        [weights.values.mean(), weights.values @ counts / 50_000], [1, 2 * np.expm1(0.5)], rtol=0.02
    )
    assert "neither proves nor refutes" in weights.summary()

    def double(rate):
        return counting.likelihood_ratio(events, CountingProcess(lambda t, n: rate), POISSON)

    assert_allclose(double(2.0).log, counts * np.log(2) - 1, atol=1e-12)
    assert_allclose(double(2.0).entropy, 2 * np.log(2) - 1)
    assert_allclose(double(2.0).excess, 1 + counts * np.log(2))
    assert_allclose(double(1.5).effective_size / 50_000, np.exp(-0.25), rtol=0.02)
    assert_allclose(jax.grad(lambda r: double(r).values @ counts / 50_000)(1.0), 1, rtol=0.03)


def test_weights_are_refused_without_a_density():
    once = CountingProcess(lambda t, n: n == 0)
    with pytest.raises(ValueError, match="positive where the old one is zero"):
        counting.likelihood_ratio(Events([0.5], end=1), POISSON, once)
    found = counting.likelihood_ratio(Events([0.5, 0.7], end=1), once, POISSON, [0.6, 0.7])
    assert_allclose(found.values, [[np.exp(0.1), 0]])


@pytest.mark.slow
def test_martingales_have_their_variations():
    events = HAWKES.simulate(5.0, paths=4000, key=KEY)
    found = counting.martingale(HAWKES, events, 4.0, lambda t, state: jnp.array([t, 1]) / 4)
    assert np.abs(found.value.mean(axis=0) / found.value.std(axis=0)).max() < 0.05
    for variation in found[1:]:
        assert_allclose(variation.mean(axis=0), found.value.var(axis=0), rtol=0.07)


def test_dyadic_approximations_converge():
    rng, steps = np.random.default_rng(0), 2**14
    jumps = np.pad(rng.poisson(3 / steps, (200, steps)), ((0, 0), (1, 0)))
    times = np.linspace(0, 1, steps + 1)
    brownian = np.pad(rng.normal(0, steps**-0.5, (200, steps)), ((0, 0), (1, 0))).cumsum(axis=1)
    path, truth = brownian + jumps.cumsum(axis=1) - 3 * times, 1 + jumps.sum(axis=1)
    gaps = [counting.quadratic_variation(path, depth=n)[:, -1] - truth for n in (6, 10, 14)]
    assert np.std(gaps[0]) > 2 * np.std(gaps[1]) > 4 * np.std(gaps[2]) and np.std(gaps[2]) < 0.12
    exponential = counting.stochastic_exponential(path, jumps=jumps, continuous_variation=times)
    assert_allclose(exponential[:, -1], 2.0 ** jumps.sum(axis=1) * np.exp(brownian[:, -1] - 3.5))

    waits = rng.exponential(size=4000)
    for depth, distance in ((4, 0.025), (8, 0.0016)):
        found = counting.dyadic_compensator(
            lambda s, t, x: (1 - x) * -jnp.expm1(s - t),
            times[::64] >= waits[:, None],
            end=1,
            depth=depth,
        )
        assert_allclose(np.abs(found[:, -1] - np.minimum(waits, 1)).mean(), distance, rtol=0.06)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Events([1, 5, -1], end=3), "outside the window .* rows 1, 2"),
        (lambda: Events([1, np.nan], end=3), "missing in row 1"),
        (lambda: counting.hawkes([1, 2]), "Give end="),
        (lambda: counting.hawkes([], end=1), "no events"),
        (lambda: counting.hawkes([1, 2], [0, 0], names=2, end=3), r"no events of the types \[1\]"),
        (lambda: Hawkes(1, 0.5, -2), "decay must be positive"),
        (lambda: HAWKES.loglik(Events([1, 2], ["a", "c"], end=3)), "types"),
        (lambda: HAWKES.intensity(Events([1, 2], ["a", "b"], end=3), 4), "within the window"),
        (lambda: CountingProcess(lambda t, n: t).simulate(1, key=KEY), "needs bound="),
        (lambda: CountingProcess(lambda t, n: [1, 2]), "names="),
        (lambda: CountingProcess(lambda t, n: 1 - n).loglik(Events([1, 1], end=3)), "negative"),
        (
            lambda: jax.grad(lambda r: Hawkes(r, 0, 1).simulate(1, key=KEY).times[0])(1.0),
            "no deriv",
        ),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize(("period", "width"), [(1.0, 0.01), (365.0, 0.02)])
@pytest.mark.slow
def test_narrow_pulses_are_integrated(period, width):
    def pulsing(height):
        def intensity(t, n):
            return 0.01 + height * jnp.exp(-(((t % period - 0.37 * period) / width) ** 2) / 2)

        return ss.counting.CountingProcess(intensity)

    area = 365 / period * width * (2 * np.pi) ** 0.5
    events = ss.counting.Events([100.9, 0.37 * period], end=365)
    assert_allclose(pulsing(2.0).compensator(events, 365.0), 3.65 + 2 * area, rtol=1e-7)
    fit = ss.counting.fit(pulsing, events, 0.0)
    assert_allclose(fit.params, 1 / area - 0.01, rtol=1e-6)


@pytest.mark.slow
def test_a_pulse_is_found_after_events_on_a_background_and_when_traced():
    def bump(t):
        return jnp.exp(-(((t - 333.3) / 0.05) ** 2) / 2) / (0.05 * (2 * np.pi) ** 0.5)

    def loglik(size):
        def intensity(t, n):
            return 2 + jnp.sin(2 * np.pi * t / 100) + size * (n >= 2) * bump(t)

        return CountingProcess(intensity).loglik(Events([100.0, 200.0], end=1000))

    for function in loglik, jax.jit(loglik):
        assert_allclose(function(0.1), 2 * np.log(2) - 2000.1, rtol=1e-9)


@pytest.mark.parametrize("length", [1, 2, 48, 49, 50])
def test_the_excitation_in_blocks_is_that_of_a_loop(length):
    rng = np.random.default_rng(0)
    kept, arrivals = rng.random((length, 1)), rng.integers(0, 3, (length, 1)) == np.arange(2)
    counts = [np.zeros(2)]
    for share, arrival in zip(kept, arrivals, strict=True):
        counts.append(share * counts[-1] + arrival)
    assert_allclose(jax.jit(excitation._decayed)(1 - kept, arrivals), counts[:-1], atol=1e-14)


def test_a_slow_decay_keeps_its_digits_in_float32():
    steps, lost = np.arange(200_000), np.float32(1e-5)
    counts = jax.jit(excitation._decayed)(np.full((len(steps), 1), lost), np.ones((len(steps), 1)))
    exact = -np.expm1(steps * np.log1p(-float(lost))) / float(lost)
    assert counts.dtype == np.float32
    assert_allclose(counts[:, 0], exact, rtol=1e-5)


def test_calendar_times_need_their_start():
    years = np.random.default_rng(0).uniform(2000, 2020, 100)
    with pytest.raises(ValueError, match="Give start="):
        counting.hawkes(years, end=2020)
    assert Events(years, start=0, end=2020).counts == 100
