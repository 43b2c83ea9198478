# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # Which US macroeconomic series drives which?
#
# Four quarterly series from 1959 to 2009, in percent. They are in the public domain, from FRED and
# the Bureau of Labor Statistics by way of statsmodels' `macrodata`. The model is
# `dX = B (X - A) dt + sigma dW`, and an edge is a non-zero entry of B off its diagonal.

# %%
import numpy as np

import sokolstat as ss

ss.enable_x64()
net = ss.ou.fit(ss.datasets.macro(), time_unit="year")  # the first call compiles
net.summary()

# %%
ss.plot(net)

# %% [markdown]
# Two of the twelve possible edges are kept. A point more growth, kept up for a year, takes 0.37
# points off unemployment. A higher interest rate goes before higher inflation.
#
# ## How was the penalty chosen?
#
# Edges enter as the l1 penalty falls. Stein's risk estimate (SURE) charges each fit for its degrees
# of freedom (df), and estimates how well it predicts the next quarter.

# %%
ss.plot(net.path)

# %%
predictor = ss.ou.fit(ss.datasets.macro(), time_unit="year", select="sure")
predictor.edges()

# %% [markdown]
# The best predictor has six edges. A weak false edge costs a prediction little, so SURE keeps too
# many to be read as a network. The default rule instead refits without the penalty, and charges
# each edge for the search that found it.
#
# ## What if the interest rate were held at 8%?
#
# The effect compares that with leaving the economy alone, from the last quarter on. Its 95% bands
# carry the uncertainty of B, with the two edges taken as given.

# %%
years = np.linspace(0, 5, 41)
ss.plot(net.effect({"tbill_rate": 8.0}, years))

# %%
net.effect({"tbill_rate": 8.0}, [2.0], outcome="inflation").summary()

# %% [markdown]
# After two years inflation is 4.0 points higher, with limits of 1.1 and 7.0. Growth and
# unemployment do not move, as no edge leads to them from the rate. The effect on the rate itself
# fades because, left alone, it would climb from 0.12% towards its mean.
#
# A forecast under the intervention shows the noise of the process instead, and takes B as known.

# %%
ss.plot(net.model.do({"tbill_rate": 8.0}).forecast(net.last, years))

# %% [markdown]
# ## Answer
#
# Growth drives unemployment, and the interest rate leads inflation. The edges are causal only if no
# common driver is left out, and the second probably is not: a central bank raises its rate when it
# expects inflation, and expectations are not among the series.
