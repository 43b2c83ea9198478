"""Where both sides simulate, the gap is Monte Carlo error."""

import numpy as np
from scipy import linalg

import sokolstat as ss
from benchmarks.jobs import Job, case, key, rng
from tests.ica.mixtures import acyclic, amari, is_causal, mixture
from tests.simulate import random_drift, simulate

STEPS, DT, UNFRAMED = 200, 0.01, Job.ways[1:]


def _paths(count, model, move):
    def euler(start):
        x, random = np.tile(start[:, None], count), rng()
        for _ in range(STEPS):
            x += move(x, random)
        return x.T

    def ours(start):
        return model.simulate([0, STEPS * DT], start, step=DT, paths=count, key=key()).values[:, -1]

    def gap(ours, theirs):
        return abs(np.std(ours) / theirs.std() - 1)

    start = np.full(len(model.names), 0.1)
    return Job(f"{count:,} paths", start, ours, {"NumPy": euler}, UNFRAMED, gap)


@case("sde.SDE.simulate", 310, 100_000)
def _linear(count):
    drift = random_drift(rng(), 3)
    return _paths(
        count,
        ss.sde.SDE(lambda x: drift @ x - x**3, np.eye(3), names=3),
        lambda x, random: DT * (drift @ x - x * x * x) + DT**0.5 * random.standard_normal(x.shape),
    )


@case("sde.SDE.simulate with gamma noise", 310, 31_000)
def _gamma(count):
    model = ss.sde.SDE(lambda x: -x, jumps=[(1.0, ss.sde.Gamma(2.0))], names=1)
    return _paths(count, model, lambda x, random: random.gamma(2 * DT, size=x.shape) - DT * x)


@case("sde.OrnsteinUhlenbeck.simulate", (4, 430), (31, 51_000))
def _exact(size, rows):
    def ours(drift):
        model = ss.sde.OrnsteinUhlenbeck(drift, sigma=np.eye(size))
        return model.simulate(np.arange(rows) / 2, key=key()).values

    peers = {"SciPy": lambda drift: simulate(rng(), drift, np.full(rows - 1, 0.5))}
    return Job(f"{rows:,} × {size}", random_drift(rng(), size), ours, peers, UNFRAMED, None)


@case("sde.OrnsteinUhlenbeck.moments", 4, 110)
def _moments(size):
    times, start = np.linspace(0.1, 3, 30), np.ones(size)

    def ours(drift):
        return ss.sde.OrnsteinUhlenbeck(drift, sigma=np.eye(size)).moments(start, times)[1]

    def theirs(drift):
        limit = linalg.solve_continuous_lyapunov(drift, -np.eye(size))
        return [limit - (e := linalg.expm(t * drift)) @ limit @ e.T for t in times]

    drift = random_drift(rng(), size)
    return Job(f"{size} variables, 30 times", drift, ours, {"SciPy": theirs}, UNFRAMED)


@case("sde.compare_generators", 2, 17)
def _generators(size):
    def ours(drift):
        first = ss.sde.OrnsteinUhlenbeck(drift, sigma=np.eye(size))
        second = ss.sde.SDE(lambda x: drift @ x, np.eye(size)[::-1], names=size)
        return ss.sde.compare_generators(first, second, key=key()).refuted

    return Job(f"{size} variables", -np.eye(size), ours, ways=())


@case("ica.fit", (8, 5000), (50, 100_000))
def _components(size, rows):
    from sklearn.decomposition import FastICA

    x, mixing = mixture(0, ["laplace", "uniform"] * (size // 2), rows)
    return Job(
        f"{rows:,} × {size}",
        x,
        lambda x: ss.ica.fit(x, key=key()).unmixing,
        {"FastICA": lambda x: FastICA(random_state=0, whiten_solver="eigh").fit(x).components_},
        gap=lambda ours, theirs: abs(amari(ours, mixing) - amari(theirs, mixing)),
    )


@case("ica.lingam", (5, 1300), (30, 2000))
def _order(size, rows):
    import lingam

    x, effects = acyclic(0, size, rows)
    return Job(
        f"{rows:,} × {size}",
        x,
        lambda x: ss.ica.lingam(x).candidate[:2],
        {"lingam": lambda x: lingam.DirectLiNGAM().fit(x).causal_order_},
        gap=lambda ours, theirs: is_causal(ours[0], effects) != is_causal(theirs, effects),
    )


@case("ica.contamination", 1000, 10_000)
def _contamination(rows):
    from sklearn.decomposition import FastICA

    def theirs(rhos):
        noise, chance = rng().standard_normal((20, rows, 2)), rng().random((rows, 2))
        sources = (np.where(chance < rows**-rho, np.sign(x), x) for x in noise for rho in rhos)
        return [FastICA(random_state=0, whiten_solver="eigh").fit(x).components_ for x in sources]

    def ours(rhos):
        return ss.ica.contamination(key=key(), rhos=rhos, sizes=[rows], replicates=20).error

    return Job(
        f"40 fits of {rows:,} rows", np.array([0.2, 0.4]), ours, {"FastICA": theirs}, (), None
    )
