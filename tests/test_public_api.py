"""The public names and signatures, which later releases may add to but never change.

After an addition, run ``python -m tests.test_public_api`` to rewrite the list.
"""

import ast
import dataclasses
import importlib
import importlib.util
import inspect
import re
from pathlib import Path
from types import ModuleType

import pytest
from torch import nn

import pyro_gpprior
from pyro_gpprior.nn.function import SampledFunction
from pyro_gpprior.prior.report import BlockReport, Report

PINNED = Path(__file__).parent / "files" / "public_api.txt"
PACKAGE = Path(pyro_gpprior.__file__).parent
# No user builds these, so their constructors are private.
RESULTS = ("LearnedPrior", "Posterior", "FunctionDistribution", "Split")
RETURNED = (Report, BlockReport, SampledFunction)
HAS_NUMPYRO = importlib.util.find_spec("numpyro") is not None


def signature(function):
    parameters = [
        p.replace(annotation=p.empty) for p in inspect.signature(function).parameters.values()
    ]
    text = str(inspect.Signature([p for p in parameters if p.name != "self"]))
    return re.sub(r"<function (\w+) at \w+>", r"\1", text)


def members(name, cls):
    own = [base for base in cls.__mro__ if base.__module__.startswith("pyro_gpprior")]
    names = {key for base in own for key in vars(base)} | set(getattr(cls, "_fields", ()))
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
        is_bare = key in RESULTS or getattr(value, "__init__", None) is nn.Module.__init__
        yield name if is_bare else name + signature(value)
        if isinstance(value, type):
            yield from members(name, value)


def public_api():
    yield from describe(pyro_gpprior)
    for cls in RETURNED:
        yield from members(cls.__name__, cls)
    if HAS_NUMPYRO:
        yield from describe(importlib.import_module("pyro_gpprior.numpyro"))


def test_names_and_signatures_are_as_pinned():
    pinned = PINNED.read_text("utf-8").splitlines()
    assert list(public_api()) == [line for line in pinned if HAS_NUMPYRO or ".numpyro" not in line]


LEVELS = [
    ("activations", "distributions", "metrics"),
    ("prior",),
    ("transfer",),
    ("nn",),
    ("infer",),
    ("plots", "datasets", "numpyro"),
    ("_demo", "__main__", "__init__"),
]
SOURCES = {path.relative_to(PACKAGE): path.read_text("utf-8") for path in PACKAGE.rglob("*.py")}


def level(part):
    """The private helpers at the top level come before all the rest."""
    return next((index for index, parts in enumerate(LEVELS) if part in parts), -1)


def imported_parts(path):
    for node in ast.walk(ast.parse(SOURCES[path])):
        if isinstance(node, ast.ImportFrom) and node.level == len(path.parts):
            yield from [node.module.split(".")[0]] if node.module else (a.name for a in node.names)


def test_imports_point_one_way():
    pairs = {(p.with_suffix("").parts[0], part) for p in SOURCES for part in imported_parts(p)}
    assert ("infer", "nn") in pairs and ("infer", "transfer") not in pairs
    assert [pair for pair in pairs if level(pair[1]) > level(pair[0])] == []


@pytest.mark.parametrize("name", ["_PYRO_STACK", "_pyro_name", "_param_to_name", "_unpack_latent"])
def test_private_pyro_names_stay_in_one_module(name):
    users = {str(path) for path, text in SOURCES.items() if name in text}
    assert users - {str(Path("numpyro", "handlers.py"))} == {"_pyro_compat.py"}


if __name__ == "__main__":
    PINNED.write_text("".join(f"{line}\n" for line in public_api()), "utf-8")
