"""The rules of docs/architecture.md that a reader of one file cannot see broken."""

import ast
from pathlib import Path

import pytest

import pyro_gpprior

PACKAGE = Path(pyro_gpprior.__file__).parent
SOURCES = {path.relative_to(PACKAGE): path.read_text("utf-8") for path in PACKAGE.rglob("*.py")}
# A part may import those on earlier lines.
LEVELS = [
    ("_util",),
    ("io", "metrics", "datasets"),
    ("network",),
    ("activations", "distributions"),
    ("prior",),
    ("nn", "transfer"),
    ("program",),
    ("infer",),
    ("plots", "numpyro"),
    ("__init__",),
    ("demo",),
    ("__main__",),
]
LEVEL = {part: index for index, parts in enumerate(LEVELS) for part in parts}


def part_of(path):
    return path.with_suffix("").parts[0]


def imported_parts(path, source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.ImportFrom) and node.level == len(path.parts):
            names = [node.module.split(".")[0]] if node.module else [a.name for a in node.names]
            yield from (name if name in LEVEL else "__init__" for name in names)


def test_imports_point_down():
    pairs = {(part_of(p), part) for p, text in SOURCES.items() for part in imported_parts(p, text)}
    assert ("infer", "nn") in pairs and ("infer", "transfer") not in pairs
    assert [(a, b) for a, b in pairs if a != b and LEVEL[b] >= LEVEL[a]] == []


@pytest.mark.parametrize("name", ["_PYRO_STACK", "_pyro_name", "_param_to_name", "_unpack_latent"])
def test_private_pyro_names_stay_in_one_module(name):
    users = {path.as_posix() for path, text in SOURCES.items() if name in text}
    assert users - {"numpyro/handlers.py"} == {"_util/pyro_compat.py"}
