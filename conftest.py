import importlib.util
import signal
import sys

import pytest

# Collecting doctests imports every module, and this package needs its extra.
collect_ignore = [] if importlib.util.find_spec("numpyro") else ["pyro_gpprior/numpyro"]
# A shell's background job ignores interrupts, which some tests send.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True)
def _close_figures():
    yield
    if "matplotlib.pyplot" in sys.modules:
        sys.modules["matplotlib.pyplot"].close("all")
