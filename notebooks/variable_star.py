# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # What are the periods of a variable star, and how well are they known?
#
# Magnitudes on 600 successive nights, from Whittaker and Robinson (1923), in the public domain.
# `ss.curves.sinusoids` starts itself from the periodogram.

# %%
import numpy as np
import pandas as pd

import sokolstat as ss

ss.enable_x64()
star = pd.DataFrame(ss.datasets.star())
fit = ss.nls(ss.curves.sinusoids(2), star["day"], star["magnitude"])
fit.summary()

# %%
ss.plot(fit)

# %% [markdown]
# Two waves beat against each other, and the bands are too narrow to see. The residual standard
# error is 0.30, and rounding the magnitudes to whole numbers would by itself give 0.29.
#
# The frequencies are angular. The delta method turns them into periods, in days.


# %%
def periods(params: dict) -> dict:
    return {"period": 2 * np.pi / params["frequency"]}


fit.delta(periods).to_frame().round(4)

# %% [markdown]
# ## What does a wrong model report?
#
# One sinusoid converges just as well, and finds the stronger wave.

# %%
wrong = ss.nls(ss.curves.sinusoids(1), star["day"], star["magnitude"])
ss.plot(wrong)

# %%
ss.plot(wrong, "residuals")

# %% [markdown]
# The residuals are the other wave, far from the independent noise that the classical error
# assumes. A HAC sandwich allows for dependence between rows up to `lag` nights apart.

# %%
errors = {"classical": wrong, "HC0": wrong.robust("HC0")}
errors |= {f"HAC, lag {lag}": wrong.robust("HAC", lag=lag) for lag in (10, 30, 100)}
for name, one in errors.items():
    period = one.delta(periods).to_frame().iloc[0]
    print(f"{name:13} period {period['estimate']:.3f}, se {period['se']:.3f}")

# %% [markdown]
# The wrong model's period is off by 0.034 days. HC0 allows only for unequal variances, and changes
# little. HAC doubles or triples the error, depending on the lag. No sandwich restores the precision
# of the right model, whose error is a fifteenth of even the classical one.
#
# ## Answer
#
# The periods are 29.000 and 24.000 days, each within 0.003 at 95%. Whole numbers of days, with
# little noise beyond rounding, suggest that the series was smoothed or constructed.
