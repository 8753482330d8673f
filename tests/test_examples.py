"""The examples in the README and the manual, run as written."""

import re
from pathlib import Path

import matplotlib

ROOT = Path(__file__).parents[1]


def run(page):
    (code,) = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL)
    names = {}
    exec(code, names)
    return names


def test_readme():
    names = run("README.md")
    noise = names["posterior"].samples["noise"]
    assert abs(noise.mean() - 0.1) < 4 * noise.std() and names["draws"]["y"].shape == (1000, 200)


def test_plots_page(tmp_path, monkeypatch):
    matplotlib.use("agg")
    monkeypatch.chdir(tmp_path)
    run("docs/plots.md")
    assert (tmp_path / "widths.png").read_bytes().startswith(b"\x89PNG")
