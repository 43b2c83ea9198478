import matplotlib
import pytest

import sokolstat as ss
from sokolstat.__main__ import compile_quickly

ss.enable_x64()
matplotlib.use("agg")


def pytest_configure(config):
    # The quick tests do little but compile. The slow ones run the code that users get.
    if config.option.markexpr == "not slow":
        compile_quickly()


@pytest.fixture(autouse=True)
def _doctest_names(doctest_namespace):
    doctest_namespace["ss"] = ss
