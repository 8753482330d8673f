"""The notebooks, shortened by overriding the cell tagged ``parameters``."""

import re
from pathlib import Path

import matplotlib
import numpy as np
import pytest
import torch

from pyro_gpprior import datasets
from tests.helpers import assert_finds_the_noise, rms

nbformat, nbclient = (pytest.importorskip(name) for name in ("nbformat", "nbclient"))
matplotlib.use("agg")

TUTORIALS = Path(__file__).parents[1] / "tutorials"

# Short runs rightly warn that they are short.
pytestmark = pytest.mark.filterwarnings("ignore:R-hat is|The effective sample size")


@pytest.fixture(autouse=True)
def _restore_state():
    dtype = torch.get_default_dtype()
    yield
    torch.set_default_dtype(dtype)


def shortened(name, **parameters):
    notebook = nbformat.read(TUTORIALS / f"{name}.ipynb", as_version=4)
    (cell,) = (cell for cell in notebook.cells if "parameters" in cell.metadata.get("tags", ()))
    assert all(re.search(rf"\b{key}\b", cell.source) for key in parameters)
    cell.source += "".join(f"\n{key} = {value!r}" for key, value in parameters.items())
    return notebook


def run(name, **parameters):
    """The notebook's variables. Running it in this process saves a kernel's imports."""
    names = {"__name__": "__main__"}
    for cell in shortened(name, **parameters).cells:
        if cell.cell_type == "code":
            exec(compile(cell.source, f"{name}:{cell.id}", "exec"), names)
    return names


@pytest.fixture(autouse=True)
def _chains_in_turn(monkeypatch):
    """Starting a worker costs more than a short chain does."""
    monkeypatch.setattr("os.sched_getaffinity", lambda _: {0}, raising=False)


@pytest.mark.parametrize("path", sorted(TUTORIALS.glob("*.ipynb")), ids=lambda path: path.stem)
def test_each_is_tested_and_stored_with_its_plots(path):
    assert f"test_{path.stem}" in globals()
    cells = [cell for cell in nbformat.read(path, as_version=4).cells if cell.cell_type == "code"]
    assert [cell.execution_count for cell in cells] == list(range(1, len(cells) + 1))
    outputs = [output for cell in cells for output in cell.outputs]
    assert any("image/png" in output.get("data", {}) for output in outputs)
    text = "".join(output.get("text", "") for output in outputs)
    assert not re.search(r"\.py:\d+|it/s|SYNTHETIC", text)


@pytest.mark.slow
def test_first_steps(tmp_path, monkeypatch):
    """In a real kernel without JAX, where the model is in no file that a worker could import."""
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    notebook = shortened("first_steps", num_samples=150, warmup_steps=40)
    before = """
import os, sys, warnings
os.sched_getaffinity = lambda _: {0, 1}
warnings.filterwarnings("error", "The chains run one after another")
sys.modules["jax"] = None
from pyro_gpprior.infer.mcmc import running
running._SECONDS_WORTH_A_PROCESS = 0
commands = []
sys.addaudithook(lambda event, args: event == "subprocess.Popen" and commands.append(str(args[1])))
"""
    after = """
assert sum("pyro_gpprior" in command for command in commands) == 2, commands
assert gap.mean() < 0.15 and 0.75 < ratio.min() and ratio.max() < 1.25, (gap, ratio)
"""
    first, last = map(nbformat.v4.new_code_cell, (before, after))
    notebook.cells = [first, *notebook.cells, last]
    nbclient.NotebookClient(notebook, timeout=300).execute()


@pytest.mark.slow
def test_custom_model():
    names = run("custom_model", num_samples=120, warmup_steps=60, num_chains=1)
    errors = (names["rate"].mean(0) / names["true_rate"]).log()
    assert errors.square().mean().sqrt() < 0.25
    missed = names["counts"][~names["seen"]].sum()
    assert missed / 3 < names["low"] < missed < names["high"] < 2 * missed


@pytest.mark.slow
def test_classification():
    names = run("classification", num_steps=20, num_samples=100, grid_size=10)
    boundary, far = names["draws"].var(0)
    assert names["accuracy"] > 0.88 and far > 3 * boundary


@pytest.mark.slow
def test_mauna_loa():
    names = run("mauna_loa", num_samples=20)
    assert ((names["mean"] - names["gp_mean"]) / names["gp_sd"]).square().mean().sqrt() < 0.35
    assert (names["means"].sum(0) + names["level"] - names["mean"]).abs().max() < 0.2


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The fit is poor")  # Its tanh is there to fit badly.
@pytest.mark.filterwarnings("ignore:Estimated shape parameter of Pareto")  # Too few draws for LOO.
def test_choosing_a_prior():
    options = {"num_restarts": 0, "num_steps": 10, "num_points": 32}
    names = run(
        "choosing_a_prior", transfer_options=options, num_steps=40, num_samples=30, warmup_steps=20
    )
    assert names["found"] == pytest.approx(names["exact"], rel=0.15)
    assert [prior.report.stationary for prior in names["priors"].values()] == [False, False, True]
    assert names["comparison"].index[0] == "Matérn 3/2"


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:SVI has not converged")
def test_house_electric(monkeypatch, capsys):
    def offline(path):
        raise OSError("No network.")

    monkeypatch.setattr(datasets, "house_electric", offline)
    names = run("house_electric", num_steps=200, width=32, num_scored=2000)
    printed = capsys.readouterr().out
    assert "not available" in printed and "SYNTHETIC stand-in, 2,000 test rows" in printed
    assert names["rmse"] < 0.5 * names["y_test"].std()


@pytest.mark.slow
def test_numpyro_layer():
    pytest.importorskip("numpyro")
    names = run("numpyro_layer", num_samples=100, warmup_steps=100)
    assert names["difference"] < 1e-3
    assert_finds_the_noise(names["samples"]["noise"], names["y"] - np.sin(1.5 * names["x"]))
    new, mean = names["x_new"], np.asarray(names["draws"]).mean(0)
    among_the_rows = abs(abs(new) - 2) < 1
    assert rms((mean - np.sin(1.5 * new))[among_the_rows]) < 0.2  # The noise's scale.
