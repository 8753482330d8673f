"""The README's example and the tutorial, run as written."""

import re
import runpy
from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_readme():
    (code,) = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text("utf-8"), re.DOTALL)
    names = {}
    exec(code, names)
    noise = names["posterior"].samples["noise"]
    assert abs(noise.mean() - 0.1) < 4 * noise.std() and names["draws"]["y"].shape == (1000, 200)


def test_first_steps():
    names = runpy.run_path(str(ROOT / "tutorials" / "first_steps.py"))
    assert ((names["mean"] - names["gp_mean"]).abs() < 0.25 * names["gp_sd"]).all()
