"""Lasso paths and penalty selection, beside scikit-learn, glmnet and adelie.

glmnet runs if `Rscript` is on the path. adelie needs NumPy 1, so it runs in the interpreter that
the variable ADELIE_PYTHON names.
"""

import os
import shutil
import subprocess
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
from sklearn.linear_model import LassoCV, lars_path

import sokolstat as ss
from benchmarks.timing import side_by_side
from tests import data
from tests.sparse.linear import correlated, violation

GLMNET = """
suppressMessages(library(glmnet)); glmnet.control(fdev = 0, devmax = 1);
a <- commandArgs(TRUE); n <- as.integer(a[1]); p <- as.integer(a[2]);
read <- function(name, size) readBin(name, "double", size);
X <- t(matrix(read("X", n * p), p)); y <- read("y", n); l <- read("l", 100); times <- c();
for (i in 1:3) times[i] <- system.time(fit <- glmnet(X, y, lambda = l, standardize = FALSE,
  intercept = FALSE, thresh = as.numeric(a[3]), maxit = 1e8))[3];
writeBin(c(min(times), as.matrix(fit$beta)), "out")
"""
ADELIE = """
import sys, timeit, adelie, numpy as np
n, p, tolerance = int(sys.argv[1]), int(sys.argv[2]), float(sys.argv[3])
X, y, l = np.asfortranarray(np.fromfile("X").reshape(n, p)), np.fromfile("y"), np.fromfile("l")
fit = lambda: adelie.grpnet(X, adelie.glm.gaussian(y), lmda_path=l, intercept=False, tol=tolerance,
    early_exit=False, adev_tol=1, progress_bar=False, max_iters=10**8)
np.append(min(timeit.repeat(fit, number=1, repeat=3)), fit().betas.toarray()).tofile("out")
"""


def outside(command, X, y, penalties, tolerance):
    """The least of three times, taken inside the other program, and the coefficients."""
    with tempfile.TemporaryDirectory() as folder:
        for name, array in {"X": X, "y": y, "l": penalties}.items():
            array.tofile(Path(folder, name))
        arguments = [*command, *map(str, X.shape), str(tolerance)]
        subprocess.run(arguments, cwd=folder, check=True, capture_output=True)
        out = np.fromfile(Path(folder, "out"))
    return out[0], out[1:].reshape(-1, X.shape[1])


def lars(X, y, penalties):
    return lars_path(X, y, method="lasso", alpha_min=penalties[-1], max_iter=10**5, Gram="auto")


def designs():
    for n, p in (100, 5000), (1000, 5000), (20_000, 300):
        yield f"{n} x {p}", *correlated(0, n, p, signals=20)[:2]
    if data.FOLDER.is_dir():
        table = data.read("riboflavin").to_numpy()
        table = (table - table.mean(axis=0)) / table.std(axis=0)
        yield "riboflavin", np.ascontiguousarray(table[:, 1:]), table[:, 0]


def paths():
    peers = {}
    if shutil.which("Rscript"):
        peers["glmnet"] = ["Rscript", "-e", " ".join(GLMNET.split())]
    if python := os.environ.get("ADELIE_PYTHON"):
        peers["adelie"] = [python, "-c", ADELIE]
    for name, X, y in designs():
        depth = 1e-2 if X.shape[1] > len(y) else 1e-4
        penalties = np.abs(y @ X).max() / len(y) * np.geomspace(1, depth, 100)
        options = {"penalties": penalties, "standardize": False, "intercept": False, "risk": False}
        calls = {"ours": partial(ss.lasso_path, X, y, **options)}
        first, later = side_by_side(calls | {"lars_path": partial(lars, X, y, penalties)})
        ours, error = later["ours"], violation(X, y, penalties, calls["ours"]().coefs)
        print(f"{name}: {ours * 1e3:.1f} ms, first {first['ours']:.1f} s, violation {error:.0e}")
        print(f"  lars_path: {later['lars_path'] * 1e3:.1f} ms, {later['lars_path'] / ours:.1f}x")
        for peer, command in peers.items():
            for tolerance in 1e-7, 1e-11, 1e-19:
                time, coefs = outside(command, X, y, penalties, tolerance)
                error = violation(X, y, penalties[: len(coefs)], coefs)
                print(
                    f"  {peer} at {tolerance:g}: {time * 1e3:.1f} ms, {time / ours:.1f}x, "
                    f"violation {error:.0e}"
                )


def selection(repeats=20):
    """Prediction error is that of a new row, noise included, averaged over data sets."""
    for n, p in (100, 1000), (200, 200), (500, 200):
        errors = []
        for seed in range(repeats):
            X, y, beta, sigma = correlated(seed, n + 5000, p, signals=10)
            calls = {
                "ours": partial(ss.lasso, X[:n], y[:n], sigma=sigma),
                "LassoCV": lambda X=X, y=y, n=n: LassoCV().fit(X[:n], y[:n]),
            }
            fits = [np.asarray(call().predict(X[n:])) for call in calls.values()]
            errors.append([np.mean((fit - X[n:] @ beta) ** 2) / sigma**2 + 1 for fit in fits])
        later, (ours, theirs) = side_by_side(calls)[1], np.mean(errors, axis=0)
        print(
            f"SURE at {n} x {p}: {later['ours'] * 1e3:.1f} ms, "
            f"{later['LassoCV'] / later['ours']:.1f}x LassoCV, error ratio {ours / theirs:.3f}"
        )


if __name__ == "__main__":
    ss.enable_x64()
    paths()
    selection()
