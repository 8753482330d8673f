"""The examples in the README and the manual, run as written."""

import re
from pathlib import Path

import matplotlib
import pytest
import torch

from tests.helpers import assert_finds_the_noise, rms

ROOT = Path(__file__).parents[1]


def run(page):
    names = {}
    for code in re.findall(r"```python\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL):
        exec(code, names)
    return names


@pytest.mark.slow
def test_readme():
    names = run("README.md")
    x, y, draws = names["x"], names["y"], names["draws"]
    assert_finds_the_noise(names["posterior"].samples["noise"], y - torch.sin(2 * x))
    new = torch.linspace(-4, 4, 200)
    assert draws["y"].shape == (1000, 200)
    # Closer to the truth than the data is. The prior's mean is 0.7 away.
    assert rms((draws["f.value"].mean(0) - torch.sin(2 * new))[new.abs() < 3]) < 0.1


def test_plots_page(tmp_path, monkeypatch):
    matplotlib.use("agg")
    monkeypatch.chdir(tmp_path)
    run("docs/plots.md")
    for name in ("widths.png", "fit.png"):
        assert (tmp_path / name).read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_groups_page():
    names = run("docs/groups.md")
    assert_finds_the_noise(names["posterior"].samples["noise"], names["y"] - names["truth"])
    assert names["known"].mean() < names["unknown"].mean() / 2


@pytest.mark.slow
def test_functions_page():
    names = run("docs/functions.md")
    # The experiment peaks at 0.748.
    assert abs(names["best"] - 0.748) < 0.15 and names["slopes"].std() < 0.5
