"""Bundled public-domain data."""

from importlib import resources

import numpy as np

__all__ = ["macro", "star"]


def macro() -> dict[str, np.ndarray]:
    """US quarterly series from 1959Q2 to 2009Q3, as columns, all in percent.

    Growth and inflation are at annual rates. The data are in the public domain. They come from
    FRED (Federal Reserve Bank of St. Louis) and the Bureau of Labor Statistics, as compiled by
    Skipper Seabold for statsmodels' `macrodata`.

    >>> list(ss.datasets.macro())
    ['date', 'gdp_growth', 'unemployment', 'inflation', 'tbill_rate']
    """
    with resources.files(__name__).joinpath("macro.csv").open() as file:
        table = np.genfromtxt(file, delimiter=",", names=True)
    later = table[1:]  # the first quarter has no growth rates
    months = 12 * (later["year"] - 1970) + 3 * (later["quarter"] - 1)
    return {
        "date": months.astype(int).astype("datetime64[M]").astype("datetime64[s]"),
        "gdp_growth": 400 * np.diff(np.log(table["realgdp"])),
        "unemployment": later["unemp"].copy(),
        "inflation": later["infl"].copy(),
        "tbill_rate": later["tbilrate"].copy(),
    }


def star() -> dict[str, np.ndarray]:
    """The magnitude of a variable star on 600 successive nights.

    The series is from Whittaker and Robinson, *The Calculus of Observations* (1923), and is in the
    public domain. These values are as transcribed in David Stoffer's R package astsa.

    >>> print(ss.datasets.star()["magnitude"].sum())
    10268.0
    """
    with resources.files(__name__).joinpath("star.csv").open() as file:
        magnitude = np.loadtxt(file, skiprows=1)
    return {"day": np.arange(1.0, len(magnitude) + 1), "magnitude": magnitude}
