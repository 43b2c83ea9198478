"""SDE paths, ICA and LiNGAM beside their peers: `python -m benchmarks.processes`."""

import warnings

import jax
import lingam
import numpy as np
from picard import picard
from sklearn.decomposition import FastICA

import sokolstat as ss
from benchmarks.timing import side_by_side
from tests.ica.mixtures import acyclic, amari, is_causal, mixture
from tests.sde.test_ornstein_uhlenbeck import DRIFT, MEAN, SIGMA

KEY = jax.random.key(0)


def report(title, calls, accuracy):
    first, later = side_by_side(calls)
    print(f"{title}: first call {first['ours']:.2f} s")
    for name, call in calls.items():
        figures = f"{1e3 * later[name]:9.1f} ms {later[name] / later['ours']:6.1f}x"
        print(f"  {name:14} {figures}  {accuracy(call()):.5f}")


def paths(count=100_000, steps=200, dt=0.01):
    rng, options = np.random.default_rng(0), {"step": dt, "paths": count, "key": KEY}

    def compare(title, model, move):
        def euler():
            x = np.zeros((len(model.names), count))
            for _ in range(steps):
                x += move(x, rng.standard_normal(x.shape))
            return x.T

        def ours():
            return model.simulate([0, steps * dt], 0, **options).values[:, -1]

        report(f"{title}; variance", {"ours": ours, "NumPy": euler}, lambda x: x[:, 0].var())

    compare(
        "Three linear variables",
        ss.sde.SDE(lambda x: DRIFT @ (x - MEAN), SIGMA, names=3),
        lambda x, z: (dt * DRIFT) @ (x - MEAN[:, None]) + (dt**0.5 * SIGMA) @ z,
    )
    compare(
        "A double well",
        ss.sde.SDE(lambda x: x - x**3, 0.5, names=1),
        lambda x, z: (x - x * x * x) * dt + 0.5 * dt**0.5 * z,
    )


def components(size, rows):
    x, mixing = mixture(0, ["laplace", "uniform"] * (size // 2), rows)
    calls = {
        "ours": lambda: ss.ica.fit(x, key=KEY).unmixing,
        "FastICA": lambda: FastICA(random_state=0).fit(x).components_,
        "FastICA, eigh": lambda: FastICA(random_state=0, whiten_solver="eigh").fit(x).components_,
        "picard": lambda: np.matmul(*picard(x.T, random_state=0)[1::-1]),
    }
    report(f"ICA, {size} x {rows}; Amari error", calls, lambda found: amari(found, mixing))


def order_speed():
    x, effects = acyclic(0, 30, 2000)
    calls = {
        "ours": lambda: ss.ica.lingam(x).order,
        "lingam": lambda: lingam.DirectLiNGAM().fit(x).causal_order_,
    }
    report("DirectLiNGAM, 30 x 2000; right", calls, lambda order: is_causal(order, effects))


def order_recovery(runs=100):
    print("Orders of 5 variables in 100 runs: lingam right | ours right, wrong, best guess right")
    peers = {"direct": lingam.DirectLiNGAM, "ica": lambda: lingam.ICALiNGAM(random_state=0)}
    for rows in (2000, 300):
        for law in ("uniform", "laplace", "t5", "gaussian"):
            counts = np.zeros((2, 4), int)
            for seed in range(runs):
                x, effects = acyclic(seed, 5, rows, law, spread=6)
                for row, (method, peer) in zip(counts, peers.items(), strict=True):
                    found = ss.ica.lingam(x, method=method)
                    orders = peer().fit(x).causal_order_, found.order, found.candidate.order
                    theirs, ours, guess = (is_causal(order, effects) for order in orders)
                    row += [theirs, ours, found.identified.all() and not ours, guess]
            print(f"  {rows:5} {law:9} direct {counts[0]}  ica {counts[1]}")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    ss.enable_x64()
    paths()
    components(8, 5000)
    components(50, 100_000)
    order_speed()
    order_recovery()
