from functools import partial

import jax.numpy as jnp
import numpy as np
from scipy import optimize, stats

import sokolstat as ss
from benchmarks.jobs import Job, case, in_r, key, rng


def _visits(subjects, visits=5):
    random = rng()
    x = random.normal(size=(subjects * visits, 5))
    cuts = np.pad(random.exponential(size=(subjects, visits)).cumsum(axis=1), ((0, 0), (1, 0)))
    return x, {
        "start": cuts[:, :-1].ravel(),
        "stop": cuts[:, 1:].ravel(),
        "event": 1 * (random.random(len(x)) < 0.1 * np.exp(x @ np.linspace(-0.4, 0.4, 5))),
        "subject": np.repeat(np.arange(subjects), visits),
    }


@case("counting.cox", 170, 100_000)
def _cox(subjects):
    x, rows = _visits(subjects)
    call = "coxph(Surv(start, stop, event) ~ x, cluster = subject, timefix = FALSE)"
    errors = f"sqrt(diag(vcov(fit)) * {subjects / (subjects - 1)})"
    peers = in_r("`coxph`", "survival", call, errors, x=x, **rows)
    return Job(f"{len(x):,} × 5", x, lambda x: ss.counting.cox(x, **rows).se, peers)


@case("counting.aalen", 170, 4100)
def _aalen(subjects):
    x, rows = _visits(subjects)
    call = "aareg(Surv(start, stop, event) ~ x)"
    answer = "colSums(fit$coefficient[fit$times <= 3, ])"
    peers = in_r("`aareg`, no sandwich", "survival", call, answer, x=x, **rows)
    return Job(f"{len(x):,} × 5", x, lambda x: ss.counting.aalen(x, **rows).at(3.0).estimate, peers)


def _curve(name, column, rows):
    stop, event = rng().exponential(size=rows), np.arange(rows) % 3 > 0
    call = "survfit(Surv(stop, event) ~ 1, weights = w, robust = TRUE, timefix = FALSE)"
    weights, answer = 1 + np.arange(rows) % 2.0, f"summary(fit, times = 1)${column}"

    def ours(weights):
        return getattr(ss.counting, name)(stop=stop, event=event, weights=weights).at(1.0).estimate

    peers = in_r("`survfit`", "survival", call, answer, stop=stop, event=event, w=weights)
    return Job(f"{rows:,} weighted rows", weights, ours, peers)


case("counting.kaplan_meier", 430, 21_000)(partial(_curve, "kaplan_meier", "surv"))
case("counting.nelson_aalen", 430, 21_000)(partial(_curve, "nelson_aalen", "cumhaz"))


@case("counting.independence_test", 170, 41_000)
def _independence(subjects):
    x, rows = _visits(subjects)

    def ours(x):
        table, roles = rows | dict(zip("abcde", x.T, strict=True)), {role: role for role in rows}
        return ss.counting.independence_test(table, "c", ["a", "b"], **roles).statistic

    call = "coxph(Surv(start, stop, event) ~ x[, 1:3], cluster = subject, timefix = FALSE)"
    peers = in_r("`coxph`", "survival", call, "fit$rscore", x=x, **rows)
    return Job(f"{len(x):,} rows", x, ours, peers, (), None)


@case("counting.hawkes", 1300, 10**6)
def _hawkes(end):
    import hawkesbook

    times = np.asarray(ss.counting.Hawkes(0.5, 0.5, 2.0).simulate(end, key=key()).times)

    def theirs(times):
        return hawkesbook.exp_log_likelihood(times, end, hawkesbook.exp_mle(times, end))

    def ours(times):
        return ss.counting.hawkes(times, end=end).loglik

    return Job(f"{len(times):,} events", times, ours, {"hawkesbook": theirs})


@case("counting.Hawkes.simulate", 1300, 310_000)
def _simulate(end):
    import hawkesbook

    def ours(b):
        return ss.counting.Hawkes(*b).simulate(end, key=key()).times

    peers = {"hawkesbook": lambda b: hawkesbook.exp_simulate_by_thinning(b * [1, 2, 1], end)}
    return Job(f"about {end:,} events", np.array([0.5, 0.5, 2.0]), ours, peers, (), None)


def seasonal(b):
    return ss.counting.CountingProcess(lambda t, n: jnp.exp(b[0] + b[1] * jnp.sin(t)))


def _poisson(count):
    """Unit Poisson times, in a window of whole periods."""
    end = 2 * np.pi * (count // 6)
    return np.sort(rng().uniform(0, end, count)), end


@case("counting.fit", 430, 21_000)
def _fit(count):
    from scipy.special import i0

    times, end = _poisson(count)

    def theirs(times):
        def loss(b):
            return end * np.exp(b[0]) * i0(b[1]) - np.sum(b[0] + b[1] * np.sin(times))

        return optimize.minimize(loss, [0.5, 0.5]).x

    def ours(times):
        return ss.counting.fit(seasonal, ss.counting.Events(times, end=end), np.full(2, 0.5)).params

    return Job(f"{count:,} events", times, ours, {"BFGS, on an integral derived by hand": theirs})


def _along(function, baseline, ways, count):
    times, end = _poisson(count)
    births = ss.counting.CountingProcess(lambda t, n: 1 + n / count)
    rates = 1 + np.arange(count + 1) / count

    def theirs(times):
        return baseline(rates, rates * np.diff(times, prepend=0, append=end), end)

    def ours(times):
        return function(births, ss.counting.Events(times, end=end), end)

    return Job(f"{count:,} events", times, ours, {"NumPy": theirs}, ways)


def _unit(t, n):
    return 1.0


for _name, *_parts in (
    (
        "likelihood_ratio",
        lambda new, x, _: (
            ss.counting.likelihood_ratio(x, new, ss.counting.CountingProcess(_unit)).log
        ),
        lambda rates, spent, end: np.log(rates[:-1]).sum() - spent.sum() + end,
        Job.ways,
    ),
    (
        "martingale",
        lambda *args: ss.counting.martingale(*args).value,
        lambda rates, spent, _: len(rates) - 1 - spent.sum(),
        Job.ways,
    ),
    (
        "time_rescaling",
        lambda process, events, _: ss.counting.time_rescaling(process, events).statistic,
        lambda _, spent, __: stats.kstest(spent[:-1], "expon").statistic,
        ("frame",),
    ),
):
    case(f"counting.{_name}", 430, 210_000)(partial(_along, *_parts))


def _walk(function, baseline, level):
    path = np.r_[0, rng().standard_normal(2**level).cumsum() / 2 ** (level / 2)]
    return Job(f"{len(path):,} times", path, function, {"NumPy": baseline})


for _name, *_parts in (
    (
        "quadratic_variation",
        lambda x: ss.counting.quadratic_variation(x),
        lambda x: np.r_[0, np.cumsum(np.diff(x) ** 2)],
    ),
    (
        "dyadic_compensator",
        lambda x: ss.counting.dyadic_compensator(lambda a, b, x: (b - a) * x, x, end=1.0),
        lambda x: np.r_[0, np.cumsum(x[:-1]) / (len(x) - 1)],
    ),
    (
        "stochastic_exponential",
        lambda x: ss.counting.stochastic_exponential(x, jumps=x / 1e4, continuous_variation=0),
        lambda x: np.exp(x - np.cumsum(x / 1e4)) * np.cumprod(1 + x / 1e4),
    ),
):
    case(f"counting.{_name}", 9, 19)(partial(_walk, *_parts))


@case("counting.simulate_cohort", 430, 41_000)
def _cohort(subjects):
    def ours(end):
        return len(ss.counting.simulate_cohort(subjects, key=key(), end=end))

    return Job(f"{subjects:,} subjects", np.array(2.0), ours, ways=())


@case("counting.treatment_effect", 1000, 10_000)
def _treatment(subjects):
    def ours(cohort):
        return ss.counting.treatment_effect(cohort, covariates="ill").effect.steps.values

    return Job(
        f"{subjects:,} subjects", ss.counting.simulate_cohort(subjects, key=key()), ours, ways=()
    )


@case("counting.local_independence of cohort_model", 4)
def _graph(size):
    def ours(_):
        return ss.counting.local_independence(ss.counting.cohort_model()).sources

    return Job(f"{size} types", np.zeros(0), ours, ways=())


@case("counting.existence", 1000)
def _existence(paths):
    def ours(power):
        process = ss.counting.CountingProcess(lambda t, n: (1 + n) ** int(power))
        verdict = ss.counting.existence.certify(process)
        return str(
            (verdict, ss.counting.existence.non_explosion(process, 1.0, key=key(), paths=paths))
        )

    return Job(f"a certificate and {paths:,} paths", np.array(2), ours, ways=())
