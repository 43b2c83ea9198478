from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from scipy import integrate, optimize, stats

import sokolstat as ss
from benchmarks.jobs import Job, case, key, relative_gap, rng

TRUTH, START = np.array([3.0, 0.5, 1.2, 1.0]), np.array([2.0, 0.0, 1.0, 0.5])


def peak(b, x, xp=jnp):
    return b[0] * xp.exp(-0.5 * ((x - b[1]) / b[2]) ** 2) + b[3]


def logistic(b, x, xp=jnp):
    return b[0] / (1 + xp.exp((b[1] - x) / b[2])) + b[3]


def sample(model, *shape):
    x = np.linspace(-5, 5, shape[-1])
    return x, model(TRUTH, x, np) + 0.1 * rng().standard_normal(shape)


def our_fit(model, x, y, **options):
    fit = ss.nls(model, x, y, START, **options)
    return fit.params, fit.se


def scipy_fit(model, x, y, **options):
    params, cov = optimize.curve_fit(lambda x, *b: model(b, x, np), x, y, START, **options)
    return params, np.sqrt(np.diag(cov))


def _curve(model, rows, **options):
    x, y = sample(model, rows)
    ours, theirs = (partial(fit, model, x, **options) for fit in (our_fit, scipy_fit))
    return Job(f"{rows:,} rows", y, ours, {"`curve_fit`": theirs})


case("nls", 100, 10**6)(partial(_curve, peak))
case("nls with bounds", 37, 23_456)(partial(_curve, logistic, bounds=([0, -9, 0.1, -9], 9)))


@case("nls on 50 lengths", 60)
def _lengths(shortest):
    x, y = sample(logistic, 1000)
    picks = [np.sort(rng().permutation(1000)[: shortest + 17 * k]) for k in range(50)]

    def loop(fit, y):
        return [fit(logistic, x[rows], y[rows]) for rows in picks]

    peers = {"`curve_fit`": partial(loop, scipy_fit)}
    return Job(f"{shortest} to {len(picks[-1])} rows", y, partial(loop, our_fit), peers, ways=())


@case("nls with a robust loss", 230, 170_000)
def _robust(rows):
    x, y = sample(peak, rows)
    y[::17] += 2

    def theirs(y):
        options = {"loss": "huber", "f_scale": 0.1345}
        return optimize.least_squares(lambda b: peak(b, x, np) - y, START, **options).x

    def ours(y):
        return ss.nls(peak, x, y, START, loss="huber", scale=0.1).params

    return Job(f"{rows:,} rows", y, ours, {"`least_squares`": theirs})


@case("nls bootstrap", 75, 3100)
def _bootstrap(rows):
    x, y = sample(logistic, rows)

    def theirs(y):
        draws = rng().integers(0, rows, (100, rows))
        return [scipy_fit(logistic, x[drawn], y[drawn]) for drawn in draws]

    def ours(y):
        return ss.nls(logistic, x, y, START).bootstrap(key())

    return Job(f"1,000 of {rows:,} rows", y, ours, {"`curve_fit`": theirs}, ("jit",), None, 0.1)


@case("replicate", 10_000, 100_000)
def _replicate(count):
    x, ys = sample(peak, count, 100)
    peers = {"`curve_fit`": lambda ys: [scipy_fit(peak, x, y)[0] for y in ys[:500]]}
    return Job(
        f"{count:,} fits of 100 rows",
        ys,
        lambda ys: ss.replicate(partial(our_fit, peak, x), ys).values[0],
        peers,
        ways=("jit",),
        gap=lambda ours, theirs: relative_gap(ours[:500], theirs),
        share=500 / count,
    )


def _regression(rows, columns):
    random = rng()
    x = np.c_[np.ones(rows), random.standard_normal((rows, columns - 1))]
    return x, x @ random.normal(0, 0.4, columns), random


@case("mle", (730, 4), (9100, 60), (10**6, 10))
def _logit(rows, columns):
    import statsmodels.api as sm

    x, score, random = _regression(rows, columns)

    def logpdf(b, row):
        z = row[0] @ b
        return row[1] * z - jnp.logaddexp(0, z)

    return Job(
        f"logit and sandwich, {rows:,} × {columns}",
        1.0 * (random.logistic(size=rows) < score),
        lambda y: ss.mle(logpdf, (x, y), np.zeros(columns)).robust().se,
        {"statsmodels": lambda y: sm.Logit(y, x).fit(disp=0, cov_type="HC0").bse},
    )


def _poisson(name, term, rows, columns):
    import statsmodels.api as sm

    x, score, random = _regression(rows, columns)
    return Job(
        f"Poisson, {rows:,} × {columns}",
        1.0 * random.poisson(np.exp(score)),
        lambda y: getattr(ss, name)(term, (x, y), np.zeros(columns)).se,
        {"statsmodels": lambda y: sm.Poisson(y, x).fit(disp=0, cov_type="HC0").bse},
    )


for _name, _term in {
    "m_estimate": lambda b, row: jnp.exp(row[0] @ b) - row[1] * (row[0] @ b),
    "z_estimate": lambda b, row: (row[1] - jnp.exp(row[0] @ b)) * row[0],
}.items():
    case(_name, (410, 3), (210_000, 7))(partial(_poisson, _name, _term))


def _sparse_curve(count, rows, columns):
    x = (random := rng()).standard_normal((rows, columns))
    y = np.tanh(x[:, :3].sum(axis=1) / 3) + 0.1 * random.standard_normal(rows)
    penalties, zero = np.geomspace(0.2, 0.005, 20)[-count:], np.zeros(columns)

    def theirs(y):
        def objective(parts, penalty):
            mean = np.tanh(x @ (parts[:columns] - parts[columns:]))
            slope = (mean - y) * (1 - mean**2) @ x / rows
            return np.mean((mean - y) ** 2) / 2 + penalty * parts.sum(), np.r_[
                slope, -slope
            ] + penalty

        options = {"bounds": optimize.Bounds(0), "options": {"gtol": 1e-9, "ftol": 0}}
        parts = np.zeros(2 * columns)
        for penalty in penalties:
            parts = optimize.minimize(objective, parts, penalty, "L-BFGS-B", True, **options).x
        return parts[:columns] - parts[columns:]

    def ours(y):
        args = lambda b, x: jnp.tanh(x @ b), x, y, zero
        if count == 1:
            return ss.l1_nls(*args, penalty=penalties[0], risk=False).params
        return ss.l1_nls_path(*args, penalties=penalties, risk=False).params[-1]

    return Job(f"{rows:,} × {columns}", y, ours, {"L-BFGS-B": theirs})


case("l1_nls", (90, 12), (2100, 150))(partial(_sparse_curve, 1))
case("l1_nls_path", (90, 12), (2100, 150))(partial(_sparse_curve, 20))


def _divergence(shape, mean):
    def term(y):
        own = stats.gamma.logpdf(y, shape)
        return np.exp(own) * (own + np.log(mean) + y / mean)

    return integrate.quad(term, 0, np.inf)[0]


def _exponential(mean, y):
    return -jnp.log(mean) - y / mean


def _gamma(shape):
    return lambda y: jax.scipy.stats.gamma.logpdf(y, shape)


@case("kl_divergence", 3.0)
def _kl(shape):
    def ours(shape):
        return ss.kl_divergence(_gamma(shape), partial(_exponential, 2.0), support="positive")

    peers = {"`quad`": partial(_divergence, mean=2.0)}
    return Job("gamma and exponential", np.array(shape), ours, peers, Job.ways[1:])


@case("nearest_model", 3.0)
def _nearest(shape):
    def ours(shape):
        return ss.nearest_model(_exponential, _gamma(shape), 1.0, support="positive").params

    def theirs(shape):
        return optimize.minimize_scalar(partial(_divergence, shape), bounds=(0.5, 9)).x

    return Job("gamma and exponential", np.array(shape), ours, {"`quad`": theirs}, Job.ways[1:])


@case("plot", 230, 230_000)
def _plot(rows):
    from matplotlib.figure import Figure

    x, y = sample(peak, rows)
    fit = ss.nls(peak, x, y, START)

    def by_hand(y):
        axes = (figure := Figure()).subplots()
        axes.plot(x, y, ".", x, peak(TRUTH, x, np))
        return figure.draw_without_rendering()

    def ours(_):
        return ss.plot(fit, figure=Figure()).draw_without_rendering()

    return Job(f"a curve of {rows:,} rows", y, ours, {"matplotlib, no band": by_hand}, (), None)
