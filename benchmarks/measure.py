"""One case, timed in the current process."""

import resource
import sys
import time
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.jobs import CASES, Timed, as_frame

BATCH = 16


def once(call):
    start = time.perf_counter()
    value = jax.block_until_ready(call())
    return value if isinstance(value, Timed) else Timed(value, time.perf_counter() - start)


def later(call, first, budget=0.2):
    """The least time of any call, after further ones for `budget` seconds."""
    times, start = [], time.perf_counter()
    while not times or time.perf_counter() - start < budget:
        times.append(once(call).seconds)
    return min(*times, first)


def peak_mebibytes():
    if stats := jax.local_devices()[0].memory_stats():
        return stats["peak_bytes_in_use"] / 2**20
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak / 2 ** (20 if sys.platform == "darwin" else 10)


def _ours(job):
    jax.clear_caches()
    call = partial(job.ours, job.data)
    value, first = once(call)
    return value, {
        "size": job.size,
        "first": first,
        "later": later(call, first),
        "peak": peak_mebibytes(),
    }


def _beside_peers(job, value, row):
    """The fastest peer. The rivals take turns, so that they share the machine's moods."""
    rivals = []
    for name, peer in job.peers.items():
        call, start = partial(peer, job.data), time.perf_counter()
        theirs, first = once(call)
        least = first
        # A peer may have compiled too, so only a very slow one is timed just once.
        spent = time.perf_counter() - start
        for _ in range((spent < 0.7) + (spent < 5)):
            least = later(call, least)
            time.sleep(0.12)  # BLAS's threads spin for a while after their work
            row["later"] = later(partial(job.ours, job.data), row["later"])
        gap = None if job.gap is None else float(job.gap(value, theirs))
        rivals.append((least / job.share, first / job.share, name, gap))
    if rivals:
        row |= dict(zip(("peer_later", "peer_first", "peer", "gap"), min(rivals), strict=True))
    return row


def _ways(job):
    def total(data):
        return sum(jnp.nansum(x) for x in jax.tree.leaves(job.ours(data)))

    ways = {
        "frame": lambda: (job.ours, as_frame(job.data)),
        "jit": lambda: (jax.jit(job.ours), job.data),
        "vmap": lambda: (jax.jit(jax.vmap(job.ours)), np.stack([job.data] * BATCH)),
        "grad": lambda: (jax.jit(jax.grad(total)), job.data),
    }
    found = {}
    for way in job.ways:
        call = partial(*ways[way]())
        first = once(call).seconds
        found[way] = first, later(call, first, 0.15) / (BATCH if way == "vmap" else 1)
    return found


def measure(name, direct=False):
    """A row for each size. Ours run before any peer, so that the peak memory is theirs."""
    make, sizes = CASES[name]
    jax.block_until_ready(jax.jit(jnp.sin)(1.0))  # starting XLA is no part of a first call
    runs = [(job := make(*size), *_ours(job)) for size in sizes]
    rows = [{"name": name} | _beside_peers(*run) for run in runs]
    if not direct:
        jax.clear_caches()
        once(partial(runs[0][0].ours, runs[0][0].data))
        rows[0]["ways"] = _ways(runs[0][0])
    return rows
