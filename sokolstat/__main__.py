"""The worked example: which US macroeconomic series drives which."""

import argparse
import importlib.util
import os

import numpy as np
lazy from matplotlib.figure import Figure

import sokolstat as ss

HELD, LEVEL, YEARS = "tbill_rate", 8.0, 2.0


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m sokolstat", description=__doc__)
    parser.add_argument("--picture", default="sokolstat-demo.png", help="where to save the picture")
    picture = parser.parse_args().picture

    # On four short series, optimising the machine code takes longer than it saves.
    os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")
    ss.enable_x64()
    print("US quarterly data, 1959 to 2009, in percent. Public domain: FRED and the Bureau of")
    print("Labor Statistics, from statsmodels' macrodata.\n", flush=True)
    net = ss.ou.fit(ss.datasets.macro(), time_unit="year")
    print(net.summary())

    model = net.model
    natural, held = (
        np.asarray(m.moments(net.last, YEARS)[0]) for m in (model, model.do({HELD: LEVEL}))
    )
    print(f"\nThe model's means {YEARS:g} years on, left alone and with {HELD} held at {LEVEL:g}:")
    for name, before, after in zip(net.names, natural, held, strict=True):
        print(f"  {name:<14}{before:7.2f}{after:7.2f}")
    print("These are causal only if no driver of two of the series is left out.")

    if importlib.util.find_spec("matplotlib") is None:
        print("\nInstall sokolstat[plot] to get a picture too.")
        return

    figure = Figure(figsize=(11, 5), layout="constrained")
    left, right = figure.subfigures(1, 2, squeeze=False)[0]
    ss.plot(net, figure=left)
    ss.plot(net.path, figure=right)
    figure.savefig(picture, dpi=110)
    print(f"\nSaved {picture}")


if __name__ == "__main__":
    main()
