"""The rules of docs/contributing.md that a reader of one file cannot see broken."""

import ast
import re
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

import pyro_gpprior

PACKAGE = Path(pyro_gpprior.__file__).parent
SOURCES = {path.relative_to(PACKAGE): path.read_text("utf-8") for path in PACKAGE.rglob("*.py")}
# A part may import those on earlier lines.
LEVELS = [
    ("_util",),
    ("io", "metrics", "datasets", "compiler"),
    ("gaussian",),
    ("network",),
    ("activations", "distributions"),
    ("prior",),
    ("nn", "transfer"),
    ("program",),
    ("latent",),
    ("infer",),
    ("plots", "botorch", "numpyro", "sklearn"),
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


def imported_modules(path, source):
    """Each as its parts below the package. A name taken from a module counts as one more part."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.ImportFrom) and node.level:
            base = (*path.parts[: -node.level], *(node.module or "").split("."))
            yield from ((*filter(None, base), alias.name) for alias in node.names)


@pytest.mark.parametrize("depth", [2, 3], ids=["sub-packages", "modules"])
def test_imports_inside_infer_have_no_cycle(depth):
    modules = {path.with_suffix("").parts for path in SOURCES if part_of(path) == "infer"}
    graph = {module[:depth]: set() for module in modules}
    for path, text in SOURCES.items():
        if (own := path.with_suffix("").parts) in modules:
            found = (name[:n] for name in imported_modules(path, text) for n in (2, 3))
            graph[own[:depth]] |= {one[:depth] for one in found if one in modules} - {own[:depth]}
    assert ("infer", "budget") in graph[("infer", "svi", "dispatch")[:depth]]
    TopologicalSorter(graph).prepare()  # Raises, with the cycle.


@pytest.mark.parametrize("name", ["_PYRO_STACK", "_pyro_name", "_param_to_name", "_unpack_latent"])
def test_private_pyro_names_stay_in_one_module(name):
    users = {path.as_posix() for path, text in SOURCES.items() if name in text}
    assert users - {"numpyro/handlers.py"} == {"_util/pyro_compat.py"}


def test_the_network_and_the_files_know_no_pyro():
    imports = re.compile(r"^\s*(from|import) (pyro|numpyro|gpytorch)\b|pyro_compat", re.MULTILINE)
    users = {part_of(path) for path, text in SOURCES.items() if imports.search(text)}
    assert "nn" in users and not users & {"network", "gaussian", "io", "compiler"}


def is_private(name):
    is_of_a_tuple = name in ("_asdict", "_fields", "_replace")
    return name.startswith("_") and not name.startswith("__") and not is_of_a_tuple


def foreign_private_names(source):
    """Those that it imports, or reads on another object without defining them itself."""
    own, read = set(), set()
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            own.add(node.name)
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            own.add(node.id)
        elif isinstance(node, ast.ImportFrom) and node.level:
            read |= {alias.name for alias in node.names}
        elif isinstance(node, ast.Attribute):
            is_on_itself = ast.unparse(node.value) in ("self", "cls", "super()")
            (own if is_on_itself else read).add(node.attr)
    return set(filter(is_private, read - own))


def test_no_module_reads_anothers_private_names():
    assert foreign_private_names("from .a import _b\nself._c = layer._d._c") == {"_b", "_d"}
    found = {path.as_posix(): foreign_private_names(text) for path, text in SOURCES.items()}
    del found["_util/pyro_compat.py"]  # Pyro's own.
    assert {path: names for path, names in found.items() if names} == {  # All PyTorch's own.
        "network/cosine_sum.py": {"_C", "_are_functorch_transforms_active"},
        "compiler/graph.py": {"_C", "_functorch", "_schema", "_set_vmap_fallback_warning_enabled"},
        "compiler/tracing.py": {"_getframe", "_is_zerotensor", "_schema"},
    }


def test_every_warning_goes_through_one_function():
    users = [path.as_posix() for path, text in SOURCES.items() if "warnings.warn(" in text]
    assert users == ["_util/warnings.py"]


def test_only_the_estimators_import_scikit_learn():
    imports = re.compile(r"^(from|import) \.*sklearn\b|^from \.+ import .*sklearn", re.MULTILINE)
    assert {part_of(path) for path, text in SOURCES.items() if imports.search(text)} == {"sklearn"}
