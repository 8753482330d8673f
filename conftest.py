import importlib.util
import sys

import pytest

# Collecting doctests imports every module, and this package needs its extra.
collect_ignore = [] if importlib.util.find_spec("numpyro") else ["pyro_gpprior/numpyro"]


@pytest.fixture(autouse=True)
def _close_figures():
    yield
    if "matplotlib.pyplot" in sys.modules:
        sys.modules["matplotlib.pyplot"].close("all")
