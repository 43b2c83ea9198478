# %% [markdown]
# # What are the periods of a variable star, and how well are they known?
#
# Nightly magnitudes from Whittaker and Robinson (1923), in the public domain.

# %%
import numpy as np

import sokolstat as ss

ss.enable_x64()
star = ss.datasets.star()
fit = ss.nls(ss.curves.sinusoids(2), {"day": star["day"]}, star["magnitude"])
fit.summary()

# %%
ss.plot(fit)
fit.delta(lambda p: {"period": 2 * np.pi / p["frequency"]})

# %% [markdown]
# One sinusoid is a wrong model. Its residuals hold the other period, so they are far from
# independent, and the classical error of its frequency is too small.

# %%
wrong = ss.nls(ss.curves.sinusoids(1), {"day": star["day"]}, star["magnitude"])
ss.plot(wrong, "residuals")
wrong.se["frequency"], wrong.robust("HAC", lag=30).se["frequency"]
