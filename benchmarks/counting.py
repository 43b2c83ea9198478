"""Cox's model beside R's, Hawkes fits beside hawkesbook's: `python -m benchmarks.counting`.

It needs `Rscript` with the survival package on the path.
"""

import subprocess
import tempfile
from pathlib import Path

import hawkesbook
import jax
import numpy as np
import pandas as pd

import sokolstat as ss
from benchmarks.timing import seconds, side_by_side

KEY = jax.random.key(0)
IN_R = """
library(survival); d <- read.csv(commandArgs(TRUE)[1])
times <- replicate(2, system.time(fit <<- coxph(
  Surv(start, stop, event) ~ x0 + x1 + x2 + x3 + x4, data = d, cluster = id, timefix = FALSE
))[["elapsed"]])
cat(min(times), format(c(coef(fit), sqrt(diag(vcov(fit)))), digits = 17))
"""


def cox(subjects=100_000, visits=5):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(subjects * visits, 5))
    cuts = np.pad(rng.exponential(size=(subjects, visits)).cumsum(axis=1), ((0, 0), (1, 0)))
    frame = (
        pd.DataFrame(x)
        .add_prefix("x")
        .assign(
            start=cuts[:, :-1].ravel(),
            stop=cuts[:, 1:].ravel(),
            event=1 * (rng.random(len(x)) < 0.1 * np.exp(x @ np.linspace(-0.4, 0.4, 5))),
            id=np.repeat(np.arange(subjects), visits),
        )
    )
    with tempfile.TemporaryDirectory() as folder:
        frame.to_csv(path := Path(folder) / "rows.csv", index=False)
        printed = subprocess.check_output(["Rscript", "-e", IN_R, path], text=True)
    theirs, *figures = map(float, printed.split())

    def ours():
        fit = ss.counting.cox(frame, start="start", stop="stop", event="event", subject="id")
        return np.r_[fit.params, fit.se * np.sqrt(1 - 1 / subjects)]

    first, later = (times["ours"] for times in side_by_side({"ours": ours}))
    print(
        f"Cox, {len(frame)} rows: first {first:.2f} s, later {later:.2f} s, R {theirs:.2f} s, "
        f"{theirs / later:.1f}x; largest difference {np.abs(ours() - figures).max():.1e}"
    )


def hawkes(count=1e6):
    times = ss.counting.Hawkes(0.5, 0.5, 2.0).simulate(count, key=KEY).times
    calls = {
        "ours": lambda: ss.counting.hawkes(times, end=count).loglik,
        "hawkesbook": lambda: hawkesbook.exp_mle(times, count),
    }
    first, later = side_by_side(calls)
    gain = calls["ours"]() - hawkesbook.exp_log_likelihood(times, count, calls["hawkesbook"]())
    print(
        f"Hawkes, {len(times)} events: first {first['ours']:.2f} s, later {later['ours']:.2f} s, "
        f"{later['hawkesbook'] / later['ours']:.1f}x; log-likelihood higher by {gain:.1e}"
    )


def treatment():
    for subjects in (1000, 20_000):
        cohort = ss.counting.simulate_cohort(subjects, key=KEY)
        first, later = (
            seconds(lambda rows=cohort: ss.counting.treatment_effect(rows, covariates="ill"))
            for _ in range(2)
        )
        print(f"Treatment effect, {subjects} subjects: first {first:.2f} s, later {later:.2f} s")


if __name__ == "__main__":
    ss.enable_x64()
    cox()
    hawkes()
    treatment()
