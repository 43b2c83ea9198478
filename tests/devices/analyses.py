"""Analyses of sharded rows. As a program it prints their answers on several CPU devices.

`python -m tests.devices.analyses DEVICES [RANK PORT]`; a rank makes it one of two processes.
"""

import json
import re
import sys

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import sokolstat as ss
from sokolstat.core import loops
from tests.simulate import regular

ROWS, START, RNG = 12_000, np.full(3, 0.5), np.random.default_rng(0)
X, LABELS = RNG.standard_normal((ROWS, 2)), np.arange(ROWS) // 1000
Y = 2 * np.exp(0.3 * X[:, 0]) + X[:, 1] + RNG.standard_t(5, ROWS)


def curve(b, x):
    return b[0] * jnp.exp(b[1] * x[..., 0]) + b[2] * x[..., 1]


def logpdf(b, row):
    return -jnp.log(1 + (row[1] - curve(b, row[0])) ** 2 / 5) * 3


def least_squares(x, y, _):
    fit = ss.nls(curve, x, y, START, weights=1 + x[:, 0] ** 2, loss="huber")
    return jnp.stack([fit.params, fit.se, fit.robust("HC1", cluster=LABELS).se])


def likelihood(x, y, _):
    fit = ss.mle(logpdf, (x, y), START)
    weighted = ss.mle(logpdf, (x, y), START, weights=jnp.maximum(x[:, 0], 0))
    errors = fit.se, fit.robust().se, fit.robust("HAC", lag=3).se, weighted.se
    return jnp.stack([fit.params, *errors])


def network(_, __, series):
    return ss.ou.path(series, 0.5, penalties=[0.01], risk=False).drifts


ANALYSES = least_squares, likelihood, network


def tables():
    return X, Y, regular(0, 3, ROWS - 1, 0.5)[1]


def replicates():
    def run(key):
        return ss.nls(curve, X[:20], Y[:20] + 0.1 * jax.random.normal(key, (20,)), START).params

    return ss.replicate(run, 11, key=jax.random.key(0), chunk=2).values


def largest_exchange(compiled):
    """The most numbers in any array that the devices send each other."""
    steps = re.findall(
        r"= (.*?) (?:all-\w+|collective-\w+|reduce-scatter)[\w-]*\(", compiled.as_text()
    )
    shapes = re.findall(r"\[([\d,]*)\]", " ".join(steps))
    return max(int(np.prod([int(n) for n in shape.split(",") if n])) for shape in shapes)


def spread(axis_type):
    mesh = jax.make_mesh((jax.device_count(),), ("rows",), (axis_type,))
    return jax.device_put(tables(), NamedSharding(mesh, PartitionSpec("rows")))


def main(count, rank=None, port=None):
    ss.enable_x64()
    jax.config.update("jax_num_cpu_devices", count)
    if rank is not None:
        jax.distributed.initialize(
            f"127.0.0.1:{port}", 2, rank, coordinator_bind_address=f"127.0.0.1:{port}"
        )
    loops.chunk = lambda: 2**7  # so that each device loops over blocks
    found = {"replicates": replicates().tolist()}
    if rank is None:
        data = spread(AxisType.Auto)
        for analyse in ANALYSES:
            compiled = jax.jit(analyse).lower(*data).compile()
            found[analyse.__name__] = np.asarray(compiled(*data)).tolist()
            found[f"{analyse.__name__} exchanges"] = largest_exchange(compiled)
        x, y, _ = spread(AxisType.Explicit)
        with jax.set_mesh(x.sharding.mesh):
            fit = ss.nls(curve, x, y, START)
            found["residuals stay spread"] = fit.residuals.sharding.spec[0] == "rows"
            found["replicates in a mesh"] = replicates().tolist()
            found["gradient"] = np.asarray(jax.grad(slope)(y, x))[:5].tolist()
        found["bootstrap"] = np.asarray(fit.bootstrap(jax.random.key(0), 2)).tolist()
    else:
        data = spread(AxisType.Explicit)
        assert not data[0].is_fully_addressable
        found |= {analyse.__name__: np.asarray(analyse(*data)).tolist() for analyse in ANALYSES}
    print(json.dumps(found))


def slope(y, x):
    return ss.nls(curve, x, y, START).params[2]


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
