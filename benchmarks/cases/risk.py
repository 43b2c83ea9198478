"""No library offers these, so the baselines are the formulas in NumPy."""

from functools import partial

import jax.numpy as jnp
import numpy as np
from scipy import optimize, stats

import sokolstat as ss
from benchmarks.jobs import Job, case, key, rng

SIZES, LEVELS = (730, 610_000), np.linspace(0.5, 4, 36)


def _signal(size, ours, baseline=None, **options):
    y = rng().standard_normal(size) + 4 * (np.arange(size) % 20 == 0)
    return Job(f"{size:,} values", y, ours, {"NumPy": baseline} if baseline else {}, **options)


def smooth(y, xp=jnp):
    return xp.tanh((y + xp.roll(y, 1) + xp.roll(y, -1)) / 3)


def soft(level, y, xp=jnp):
    return y - xp.clip(y, -level, level)


def hard(level, y, xp=jnp):
    return xp.where(xp.abs(y) > level, y, 0)


def _probed(y, probes=8):
    signs, fit = 2.0 * rng().integers(0, 2, (probes, len(y))) - 1, smooth(y, np)
    return np.mean([sign @ (smooth(y + 1e-6 * sign, np) - fit) for sign in signs]) / 1e-6


def _soft_sure(level, y):
    return np.minimum(y**2, level**2).sum() + 2 * (np.abs(y) > level).sum() - len(y)


def _kernel(knots):
    knots = np.abs(knots)
    return np.array([t * np.exp(-(((t - knots) / 0.3) ** 2) / 2).sum() for t in LEVELS]) / (
        0.3 * (2 * np.pi) ** 0.5
    )


@case("divergence", *SIZES)
def _divergence(size):
    return _signal(size, lambda y: ss.divergence(smooth, y, key=key(), probes=8).df, _probed)


@case("sure", *SIZES)
def _sure(size):
    def ours(y):
        return ss.sure(smooth, y, 1.0, key=key(), continuous=True, probes=8).df

    return _signal(size, ours, _probed)


@case("sure with jumps", 730, 61_000)
def _jumps(size):
    def perturbed(y):
        random = rng()
        moves = (random.standard_normal(len(y)) for _ in range(200))
        return np.mean([z @ (hard(2, y + 0.3 * z, np) - hard(2, y, np)) for z in moves]) / 0.3

    def ours(y):
        return ss.sure(partial(hard, 2.0), y, 1.0, key=key(), draws=200).df

    return _signal(size, ours, perturbed, ways=Job.ways[:3])


@case("tune", 730, 61_000)
def _tune(size):
    def search(y):
        return optimize.minimize_scalar(_soft_sure, bounds=(0, 5), args=(y,)).x

    def ours(y):
        return ss.tune(soft, y, 1.0, 0.5, key=key(), risk=False).params

    job = _signal(size, ours)
    job.peers = {"Brent, on SURE derived by hand": search}
    return job


@case("risk.simulate_df", 73, 6100)
def _simulate(size):
    def simulate(mean):
        noise = rng().standard_normal((2000, len(mean)))
        return np.mean([z @ soft(1, mean + z, np) for z in noise])

    def ours(mean):
        return ss.risk.simulate_df(partial(soft, 1.0), mean, 1.0, key=key()).df

    return _signal(size, ours, simulate)


@case("risk.soft_threshold", *SIZES)
def _soft(size):
    def exact(y):
        sizes, kept = np.sort(np.abs(y)), np.arange(len(y))[::-1]
        return soft(sizes[np.argmin(np.cumsum(sizes**2) + kept * (sizes**2 + 2))], y, np)

    return _signal(size, lambda y: ss.risk.soft_threshold(y, 1.0).fitted, exact)


def _hard_df(y):
    return [(np.abs(y) > level).sum() for level in LEVELS] + _kernel(y)


@case("risk.hard_threshold", *SIZES)
def _hard(size):
    return _signal(size, lambda y: ss.risk.hard_threshold(y, 1.0, LEVELS).df, _hard_df)


@case("risk.knot_path", 730, 61_000)
def _knots(size):
    def ours(y):
        return ss.risk.knot_path(hard, y, 1.0, LEVELS, knots=jnp.abs, key=key()).df

    return _signal(size, ours, _hard_df)


@case("risk.boundary_term", *SIZES)
def _boundary(size):
    def ours(y):
        return ss.risk.boundary_term(abs(y), 1.0, LEVELS, 1.0, bandwidth=0.3, extrapolate=False)

    return _signal(size, ours, _kernel)


@case("risk.threshold_risk", 730, 61_000)
def _oracle(size):
    def kept(mean):
        return [(stats.norm.sf(t - mean) + stats.norm.sf(t + mean)).sum() for t in LEVELS]

    return _signal(size, lambda mean: ss.risk.threshold_risk(mean, 1.0, LEVELS).df, kept)


@case("risk.singular_value_threshold", (41, 23), (900, 370))
def _singular(rows, columns):
    def truncated(y):
        left, values, right = np.linalg.svd(y, full_matrices=False)
        return left * hard(rows**0.5, values, np) @ right

    def ours(y):
        return ss.risk.singular_value_threshold(y, 1.0, rows**0.5).fitted

    y = rng().standard_normal((rows, columns))
    return Job(f"{rows} × {columns}", y, ours, {"NumPy, no df": truncated})


@case("risk.james_stein", *SIZES)
def _stein(size):
    def shrunk(y):
        return y * max(1 - (len(y) - 2) / (y @ y), 0)

    return _signal(size, lambda y: ss.risk.james_stein(y, 1.0).fitted, shrunk)


@case("risk.tweedie", 730, 61_000)
def _tweedie(size):
    def by_em(y):
        atoms = np.linspace(y.min(), y.max(), 60)
        likelihood, masses = np.exp(-((y[:, None] - atoms) ** 2) / 2), np.full(60, 1 / 60)
        for _ in range(500):
            masses *= 1 / (likelihood @ masses) @ likelihood / len(y)
        return likelihood @ (masses * atoms) / (likelihood @ masses)

    job = _signal(size, lambda y: ss.risk.tweedie(y, "normal", sigma=1.0).mean)
    job.peers = {"500 steps of EM": by_em}
    return job


@case("risk.project_sparse", *SIZES)
def _sparse(size):
    def largest(y):
        return np.where(np.abs(y) >= np.partition(np.abs(y), -9)[-9], y, 0)

    return _signal(size, lambda y: ss.risk.project_sparse(y, 9), largest)


@case("risk.project_finite", 73, 6100)
def _finite(size):
    points = np.random.default_rng(1).standard_normal((300, size))

    def nearest(y):
        return points[((points - y) ** 2).sum(axis=1).argmin()]

    return _signal(size, lambda y: ss.risk.project_finite(y, points), nearest)


@case("risk.project_lq", 7, 170)
def _lq(size):
    return _signal(size, lambda y: ss.risk.project_lq(y, 3.0, 0.5))
