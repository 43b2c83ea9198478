# %% [markdown]
# # Which US macroeconomic series drives which?
#
# Quarterly data from 1959 to 2009, in percent. Public domain: FRED and the Bureau of Labor
# Statistics, from statsmodels' `macrodata`. Open this file in Jupyter with jupytext, or run it.

# %%
import numpy as np

import sokolstat as ss

ss.enable_x64()
series = ss.datasets.macro()
net = ss.ou.fit(series, time_unit="year")
net.summary()

# %%
ss.plot(net)

# %% [markdown]
# The best predictor is another model. Stein's risk estimate finds it on the path, and it keeps
# edges that the evidence would not support.

# %%
ss.plot(net.path)
ss.ou.fit(series, time_unit="year", select="sure").edges()

# %% [markdown]
# What does the model expect if the interest rate is held at 8%? The answer is causal only if no
# driver of two of the series is left out.

# %%
years = np.linspace(0, 5, 41)
ss.plot(net.model.do({"tbill_rate": 8.0}).forecast(net.last, years))
