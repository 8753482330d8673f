"""The manual's reference has every public name and warning, and quotes only real messages."""

import ast
import io
import re
from pathlib import Path

import pytest

import pyro_gpprior

ROOT = Path(__file__).parents[1]
PAGE = (ROOT / "docs/reference/warnings.md").read_text("utf-8")
# Each entry of a list begins with the words of one message or several.
ENTRIES = re.findall(r'^- ((?:"[^"]+",? ?)+):', PAGE, re.MULTILINE)
QUOTES = re.findall(r'"([^"]+)"', "".join(ENTRIES))


def nodes():
    for path in Path(pyro_gpprior.__file__).parent.rglob("*.py"):
        yield from ast.walk(ast.parse(path.read_text("utf-8")))


def is_text(node):
    return isinstance(node, ast.Constant) and isinstance(node.value, str)


def test_every_quoted_message_is_in_the_package():
    texts = "\n".join(node.value for node in nodes() if is_text(node))
    assert len(QUOTES) > 50 and [quote for quote in QUOTES if quote not in texts] == []


def test_every_warning_is_explained():
    """All those whose words are in the call. The others' are built elsewhere."""
    calls = [node for node in nodes() if isinstance(node, ast.Call)]
    messages = [
        " ".join(part.value for part in ast.walk(call) if is_text(part))
        for call in calls
        if ast.unparse(call.func).split(".")[-1] in ("warn", "warn_if")
    ]
    messages = [message for message in messages if len(message) > 60]
    assert len(messages) > 20
    assert [one for one in messages if not any(quote in one for quote in QUOTES)] == []
    for category in pyro_gpprior.GPPriorWarning.__subclasses__():
        assert f"\n## `{category.__name__}`\n" in PAGE


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::PendingDeprecationWarning")
def test_the_built_api_page_has_every_public_name(tmp_path):
    for extra in ("botorch", "numpyro", "sklearn", "myst_nb"):
        pytest.importorskip(extra)
    from sphinx.application import Sphinx
    from sphinx.util.docutils import docutils_namespace

    page = "docs/reference/api"
    options = {"root_doc": page, "include_patterns": [f"{page}.md"]}
    with docutils_namespace():
        folders = ROOT, ROOT / "docs", tmp_path, tmp_path / "doctrees"
        app = Sphinx(*folders, "dummy", options, status=None, warning=io.StringIO())
        app.build()
    shown = set(app.env.domains["py"].objects)
    shown |= {re.sub(r"^pyro_gpprior\.(prior|nn)\.\w+\.", "", name) for name in shown}
    pinned = (ROOT / "tests/files/public_api.txt").read_text("utf-8").splitlines()
    assert {line.partition("(")[0] for line in pinned} - shown == set()
