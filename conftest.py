import matplotlib
import pytest

import sokolstat as ss

ss.enable_x64()
matplotlib.use("agg")


@pytest.fixture(autouse=True)
def _doctest_names(doctest_namespace):
    doctest_namespace["ss"] = ss
