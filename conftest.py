from pathlib import Path

import jax
import matplotlib
import pytest

import sokolstat as ss
from sokolstat.__main__ import compile_quickly

ss.enable_x64()
matplotlib.use("agg")

MAPS = Path("/proc/self/maps")


def pytest_configure(config):
    # The quick tests do little but compile, while the simulations need their loops optimised.
    compile_quickly(0 if config.option.markexpr == "not slow" else 1)


@pytest.fixture(autouse=True)
def _doctest_names(doctest_namespace):
    doctest_namespace["ss"] = ss


@pytest.fixture(autouse=True)
def _release_compiled_code():
    # Each program holds many memory maps, and Linux kills a process that has 65,000.
    if MAPS.exists() and MAPS.read_bytes().count(b"\n") > 45_000:
        jax.clear_caches()
