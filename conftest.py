import gc
import importlib.util
import os
import signal
import sys

import pytest

# Collecting doctests imports every module, and these packages need their extras.
collect_ignore = [
    f"{folder}/{extra}"
    for extra in ("botorch", "numpyro", "sklearn")
    for folder in ("pyro_gpprior", "tests")
    if not importlib.util.find_spec(extra)
]
if not importlib.util.find_spec("numpyro"):
    lowering = ("compiler/domains", "compiler/rules", "compiler/xla", "infer/mcmc/xla")
    collect_ignore += [f"pyro_gpprior/{module}.py" for module in lowering]
# They register a device for good, so tests/test_devices.py gives them a process of their own.
collect_ignore += ["tests/other_device.py", "tests/on_other_device.py"]
# A shell's background job ignores interrupts, which some tests send.
signal.signal(signal.SIGINT, signal.default_int_handler)

# Each worker has one core. It inherits these, as do the processes that its tests start.
for variable in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"):
    os.environ.setdefault(variable, "1")
# glibc otherwise returns each large temporary to the system, and faults the next one in afresh.
os.environ.setdefault("MALLOC_MMAP_THRESHOLD_", str(2**30))
os.environ.setdefault("MALLOC_TRIM_THRESHOLD_", str(2**30))


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """What the imports build lives to the end, so the collector need not keep walking it."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.fixture(autouse=True)
def _close_figures():
    yield
    if "matplotlib.pyplot" in sys.modules:
        sys.modules["matplotlib.pyplot"].close("all")
