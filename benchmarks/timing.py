"""Wall-clock times of calls that may return before their work is done."""

import time

import jax


def seconds(call):
    start = time.perf_counter()
    jax.block_until_ready(call())
    return time.perf_counter() - start


def side_by_side(calls, budget=6.0):
    """Each call's first time and its least later time. They take turns, so they share any noise."""
    first = {name: seconds(call) for name, call in calls.items()}
    later, start = {name: [] for name in calls}, time.perf_counter()
    while len(later[next(iter(calls))]) < 3 or time.perf_counter() - start < budget:
        for name, call in calls.items():
            later[name].append(seconds(call))
    return first, {name: min(times) for name, times in later.items()}
