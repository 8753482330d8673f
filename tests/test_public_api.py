"""The public names and signatures, which later releases may add to but never change.

After an addition, run ``python -m tests.test_public_api`` to rewrite the list.
"""

import dataclasses
import importlib
import importlib.util
import inspect
import re
from pathlib import Path
from types import ModuleType

from torch import nn

import pyro_gpprior
from pyro_gpprior.nn.function import SampledFunction
from pyro_gpprior.prior.report import BlockReport, Report

PINNED = Path(__file__).parent / "files" / "public_api.txt"
# No user builds these, so their constructors are private.
RESULTS = ("LearnedPrior", "Posterior", "FunctionDistribution", "Split")
RETURNED = (Report, BlockReport, SampledFunction)
EXTRAS = ("botorch", "numpyro", "sklearn")
ABSENT = tuple(f"pyro_gpprior.{name}" for name in EXTRAS if not importlib.util.find_spec(name))


def signature(function):
    parameters = [
        p.replace(annotation=p.empty) for p in inspect.signature(function).parameters.values()
    ]
    text = str(inspect.Signature([p for p in parameters if p.name != "self"]))
    return re.sub(r"<function (\w+) at \w+>", r"\1", text)


def members(name, cls):
    own = [base for base in cls.__mro__ if base.__module__.startswith("pyro_gpprior")]
    names = {key for base in own for key in vars(base)} | set(getattr(cls, "_fields", ()))
    names -= {key for key in names if key.endswith("_request")}  # scikit-learn writes these.
    names |= {f.name for f in dataclasses.fields(cls)} if dataclasses.is_dataclass(cls) else set()
    for key in sorted(
        key for key in names if key == "__call__" or not key.startswith(("_", "extra_repr"))
    ):
        value = getattr(cls, key, None)
        yield f"{name}.{key}{signature(value) if inspect.isroutine(value) else ''}"


def describe(module):
    for key in module.__all__:
        name, value = f"{module.__name__}.{key}", getattr(module, key)
        if isinstance(value, ModuleType):
            yield from describe(value)
            continue
        inherited = (nn.Module.__init__, UserWarning.__init__)
        is_bare = key in RESULTS or getattr(value, "__init__", None) in inherited
        yield name if is_bare else name + signature(value)
        if isinstance(value, type):
            yield from members(name, value)


def public_api():
    yield from describe(pyro_gpprior)
    for cls in RETURNED:
        yield from members(cls.__name__, cls)
    for name in (f"pyro_gpprior.{extra}" for extra in EXTRAS):
        if name not in ABSENT:
            yield from describe(importlib.import_module(name))


def test_names_and_signatures_are_as_pinned():
    pinned = PINNED.read_text("utf-8").splitlines()
    assert list(public_api()) == [line for line in pinned if not line.startswith(ABSENT)]


if __name__ == "__main__":
    PINNED.write_text("".join(f"{line}\n" for line in public_api()), "utf-8")
