"""A million curve fits on a GPU, and the path of 1,000 variables there and on its CPU."""

import os
import subprocess
import sys
from functools import partial

import jax
import numpy as np

import sokolstat as ss
from benchmarks.cases.fits import our_fit, peak, sample
from benchmarks.measure import later, once
from tests.simulate import regular


def warm(call):
    return later(call, once(call).seconds)


def path_seconds(variables=1000):
    series, penalties = regular(22, variables, 5 * variables, 0.5)[1], np.geomspace(0.2, 0.04, 10)
    return warm(partial(ss.ou.path, series, 0.5, penalties=penalties, risk=False))


def fits_a_second(count=10**6):
    x, ys = sample(peak, count, 100)
    return count / warm(partial(jax.jit(jax.vmap(partial(our_fit, peak, x))), jax.device_put(ys)))


if __name__ == "__main__":
    ss.enable_x64()
    if sys.argv[1:] == ["path"]:
        print(path_seconds())
    else:
        print(f"{jax.devices()[0].device_kind}: {fits_a_second():,.0f} curve fits a second")
        command = [sys.executable, "-m", "benchmarks.gpu", "path"]
        cpu = float(subprocess.check_output(command, env=os.environ | {"JAX_PLATFORMS": "cpu"}))
        print(f"The path takes {path_seconds():.1f} s there, and {cpu:.1f} s on the CPU")
