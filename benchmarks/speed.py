"""The l1 path beside the SciPy baseline at equal accuracy, and how its cost grows."""

import resource
import subprocess
import sys
import tempfile
from functools import partial

import numpy as np
from threadpoolctl import threadpool_limits

import sokolstat as ss
from benchmarks.baseline import Objective, scipy_path
from benchmarks.timing import seconds, side_by_side
from tests.simulate import regular

DT, ACCURACY = 0.5, 1e-6


def one_thread(function, *args):
    with threadpool_limits(1):  # two threads slow the baseline down
        return function(*args)


def beside_scipy(p, n, seed=20):
    series = regular(seed, p, n, DT)[1]
    objective = Objective(series, DT)
    penalties = objective.largest_penalty() * np.geomspace(1, 0.02, 30)
    path = partial(ss.ou.path, series, DT, penalties=penalties, standardize=False, fit_mean=False)
    baseline = partial(one_thread, scipy_path, series, DT, penalties, ACCURACY * penalties[0])
    calls = {"scipy": baseline, "path": partial(path, risk=False), "risk": path}
    first, later = side_by_side(calls)

    def violation(drifts):
        return max(map(objective.violation, np.asarray(drifts), penalties)) / penalties[0]

    def column(name):
        return f"{1e3 * later[name]:.1f} ms ({later['scipy'] / later[name]:.1f}x)"

    print(
        f"| {p} | {n} | {1e3 * later['scipy']:.0f} ms | {column('path')} | {column('risk')} "
        f"| {first['path']:.1f} s + {first['risk']:.1f} s "
        f"| {violation(baseline()):.0e} / {violation(path().drifts):.0e} |",
        flush=True,
    )


def growth_in_rows(p=30):
    series = regular(21, p, 1_000_000, DT)[1]
    for n in (1000, 10_000, 100_000, 1_000_000):
        rows = series[: n + 1]
        calls = {
            "path": partial(ss.ou.path, rows, DT, penalties=np.geomspace(0.1, 0.01, 30)),
            "one": partial(ss.ou.path, rows, DT, penalties=[100.0], risk=False),
            "fit": partial(ss.ou.fit, rows, DT),
        }
        later = side_by_side(calls, budget=1)[1]
        print(f"| {n} |", *(f"{1e3 * time:.0f} ms |" for time in later.values()), flush=True)


def large():
    series = regular(22, 500, 5000, DT)[1]
    elapsed = seconds(lambda: ss.ou.fit(series, DT))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    print(f"fit at p = 500, n = 5,000: {elapsed:.0f} s, peak memory {peak:.2f} GiB")


def demo():
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "sokolstat"]
        elapsed = seconds(lambda: subprocess.check_output(command, cwd=folder))
    print(f"The demo from a cold start: {elapsed:.1f} s")


def path():
    print("| p | n | SciPy | path | with df and risk | first calls | violation, SciPy / ours |")
    for p, n in ((10, 500), (30, 1000), (100, 5000)):
        beside_scipy(p, n)


def rows():
    print("| n | path | the pass over the data | fit |")
    growth_in_rows()


PARTS = {part.__name__: part for part in (demo, path, rows, large)}

if __name__ == "__main__":
    ss.enable_x64()
    if len(sys.argv) > 1:
        PARTS[sys.argv[1]]()
    else:  # a process each, so that first calls and peak memory are their own
        for name in PARTS:
            subprocess.run([sys.executable, "-m", "benchmarks.speed", name], check=True)
