import gc
import os
from pathlib import Path

import jax
import matplotlib
import pytest

import sokolstat as ss

# Most tests do little but compile. XLA reads this when the first array is made.
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")
jax.config.update("jax_traceback_in_locations_limit", 0)
gc.set_threshold(100_000, 50, 1000)  # tracing makes objects by the million
ss.enable_x64()
matplotlib.use("agg")

MAPS = Path("/proc/self/maps")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    # The tests of one file share compiled code, so they go to one worker.
    for item in items:
        if not any(map(item.get_closest_marker, ("xdist_group", "heavy"))):
            item.add_marker(pytest.mark.xdist_group(item.path.stem))


@pytest.fixture(autouse=True)
def _doctest_names(doctest_namespace):
    doctest_namespace["ss"] = ss


@pytest.fixture(autouse=True)
def _release_compiled_code():
    # Each program holds many memory maps, and Linux kills a process that has 65,000.
    if MAPS.exists() and MAPS.read_bytes().count(b"\n") > 45_000:
        jax.clear_caches()
