"""The l1 path as a skilled SciPy user would write it."""

import numpy as np
from scipy.linalg import expm, expm_frechet
from scipy.optimize import Bounds, minimize


class Objective:
    """The least-squares loss of a regular series, from its moments."""

    def __init__(self, series, dt):
        before, after = series[:-1], series[1:]
        self.dt, self.p = dt, series.shape[1]
        self.s00 = before.T @ before / len(before)
        self.s10 = after.T @ before / len(before)
        self.weights = 1 - np.eye(self.p)

    def value_and_grad(self, drift):
        transition = expm(self.dt * drift)
        slope = transition @ self.s00 - self.s10
        gradient = self.dt * expm_frechet(self.dt * drift.T, slope, compute_expm=False)
        return np.vdot(transition, slope - self.s10) / 2, gradient

    def diagonal_fit(self):
        return np.diag(np.log(np.diag(self.s10) / np.diag(self.s00)) / self.dt)

    def largest_penalty(self):
        return np.abs(self.value_and_grad(self.diagonal_fit())[1] * self.weights).max()

    def violation(self, drift, penalty):
        """The largest failure of the optimality conditions."""
        gradient, bound = self.value_and_grad(drift)[1], penalty * self.weights
        excess = np.abs(gradient + np.where(drift == 0, 0, bound) * np.sign(drift))
        excess = np.where(drift == 0, np.maximum(excess - bound, 0), excess)
        # A rate at its bound of -5 / dt may pull further down.
        held = np.eye(self.p, dtype=bool) & np.isclose(self.dt * drift, -5, rtol=1e-12)
        return np.where(held & (gradient > 0), 0, excess).max()


def scipy_path(series, dt, penalties, tolerance):
    """L-BFGS-B on positive and negative parts, warm-started, to an absolute `tolerance`."""
    objective = Objective(series, dt)
    p = objective.p

    def split_objective(parts, bound):
        value, gradient = objective.value_and_grad((parts[: p * p] - parts[p * p :]).reshape(p, p))
        return value + bound @ parts, np.concatenate([gradient, -gradient]).ravel() + bound

    start = objective.diagonal_fit().ravel()
    parts, drifts = np.maximum(np.concatenate([start, -start]), 0), []
    for penalty in penalties:
        parts = minimize(
            split_objective,
            parts,
            args=(penalty * np.tile(objective.weights.ravel(), 2),),
            jac=True,
            method="L-BFGS-B",
            bounds=Bounds(0, np.inf),
            options={"gtol": tolerance, "ftol": 0, "maxiter": 10_000},
        ).x
        drifts.append((parts[: p * p] - parts[p * p :]).reshape(p, p))
    return np.array(drifts)
