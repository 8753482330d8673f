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
    # The interval's ends are tail quantiles, which need many draws.
    names = run("custom_model", num_samples=500, warmup_steps=60, num_chains=1)
    errors = (names["rate"].mean(0) / names["true_rate"]).log()
    assert errors.square().mean().sqrt() < 0.25
    missed = names["counts"][~names["seen"]].sum()
    assert missed / 3 < names["low"] < missed < names["high"] < 2 * missed


@pytest.mark.slow
def test_classification():
    names = run("classification", num_rows=100, grid_size=8)
    boundary, far = names["draws"].var(0)
    assert names["accuracy"] > 0.88 and far > 3 * boundary


@pytest.mark.slow
def test_mauna_loa():
    names = run("mauna_loa", num_samples=200)
    assert rms((names["mean"] - names["gp_mean"]) / names["gp_sd"]) < 0.15
    assert rms(names["sd"] / names["gp_sd"] - 1) < 0.1
    whole = names["posterior"].function("f")(names["year"])
    assert torch.allclose(sum(names["terms"].values()), whole, atol=1e-6)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The fit is poor")  # Its tanh is there to fit badly.
def test_choosing_a_prior():
    options = {"num_restarts": 0, "num_steps": 10, "num_points": 32}
    names = run("choosing_a_prior", transfer_options=options)
    assert names["found"] == pytest.approx(names["exact"], abs=0.02)
    assert [prior.report.stationary for prior in names["priors"].values()] == [False, False, True]
    assert names["lead"].mean() > 0


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:SVI has not converged")  # The flow gets few steps.
def test_house_electric(monkeypatch, capsys):
    def offline(path):
        raise OSError("No network.")

    monkeypatch.setattr(datasets, "house_electric", offline)
    recipe = {"width": 32, "batch_size": 256, "num_steps": 200}
    names = run("house_electric", most_rows=150, num_scored=300, **recipe)
    printed = capsys.readouterr().out
    assert "not available" in printed and "SYNTHETIC stand-in, 300 test rows" in printed
    assert names["rmse"] < 0.5 * names["linear_rmse"]
    assert "AutoRealNVP" in names["flow"].method
    assert names["flow_rmse"] < 0.5 * names["linear_rmse"]


@pytest.mark.slow
def test_numpyro_layer():
    pytest.importorskip("numpyro")
    names = run("numpyro_layer", num_samples=200, warmup_steps=100)
    assert_finds_the_noise(names["samples"]["noise"], names["y"] - np.sin(1.5 * names["x"]))
    new, mean = names["x_new"], np.asarray(names["draws"]).mean(0)
    among_the_rows = abs(abs(new) - 2) < 1
    assert rms((mean - np.sin(1.5 * new))[among_the_rows]) < 0.2  # The noise's scale.
    pyro_mean, pyro_sd = map(np.asarray, names["in_pyro"])
    assert rms((mean - pyro_mean) / pyro_sd) < 0.25


@pytest.mark.slow
def test_grouped_curves():
    names = run("grouped_curves", num_patients=12)
    grid, before, after = names["grid"], names["before"], names["after"]
    truth = names["true_curve"](grid, names["new"])
    for curves in (before, after):
        assert rms((curves.mean(0) - truth) / curves.std(0)) < 2
    visited, late = (grid > 0.5) & (grid < 2.5), grid > 5
    narrowing = after.std(0) / before.std(0)
    assert narrowing[visited].max() < 0.4 and narrowing[late].min() > 0.6


@pytest.mark.slow
def test_tables():
    pytest.importorskip("sklearn")
    names = run("tables", num_rows=200, num_folds=2, grid_size=5)
    known, missing = (names["intervals"].loc[kind] for kind in ("known", "missing"))
    assert known.rmse < 17 and known.in_95_interval > 0.85  # The noise is 10.
    assert missing.predicted_sd > 1.5 * known.predicted_sd
    assert names["new_sd"][-1] > 1.5 * names["new_sd"][:-1].max()
    price = names["effects"].pd_results[1]
    assert np.polyfit(price.grid_values[0], price.average[0], 1)[0] == pytest.approx(-25, abs=5)
    assert names["scores"]["GPPriorRegressor"].mean() < names["scores"]["boosted trees"].mean()


@pytest.mark.slow
def test_bayesian_optimisation():
    names = run("bayesian_optimisation", num_experiments=32, refit_every=20)
    assert names["true_yield"](names["best"]) > 0.95  # The other hills reach 0.7.
    assert names["regret"][-1] < names["random_regret"][:, -1].median() / 2


def assert_near_the_truth(names):
    """Three posterior sds, of a simulation from the model itself."""
    for name, value in names["truth"].items():
        row = names["summary"].loc[name]
        assert abs(row["mean"] - value) < 3 * row["sd"], name


@pytest.mark.slow
def test_mixed_model():
    names = run("mixed_model", num_sites=20)
    assert "integrated out" in names["posterior"].method
    assert_near_the_truth(names)
    overall = names["overall"]
    assert abs(overall.mean() - names["truth"]["intercept"]) < 3 * overall.std() < 0.6

    curves = names["smooth_draws"] - names["smooth_draws"].mean(1, keepdim=True)
    errors = curves.mean(0) - names["true_smooth"](names["temperature"])
    # Some four degrees of freedom: their chi-square passes 4 * 2**2 once in 300 data sets.
    assert rms(errors / curves.std(0)) < 2 and rms(errors) < 0.2  # The curve's own sd is 0.55.

    unpooled, pooled = names["scores"].to_numpy()
    assert np.hypot(*pooled[:2]) < np.hypot(*unpooled[:2])  # The errors of whole lines.
    assert pooled[2] > 0.9 - 3 * (0.9 * 0.1 / 40) ** 0.5
    full, *rivals = names["evidence"].values()
    assert len(rivals) == 2 and full > max(rivals) + 5


@pytest.mark.slow
def test_large_map():
    names = run("large_map", side=58, num_clouds=1, num_samples=100)
    assert "neighbours" in names["posterior"].method
    assert_near_the_truth(names)

    # Lost cells lie apart, so their errors are nearly independent. Each bound is three sds.
    lost, count = names["scores"]["lost"], names["lost"].sum().item()
    assert lost["RMSE"] / lost["predicted RMSE"] == pytest.approx(1, abs=3 / (2 * count) ** 0.5)
    for kind in ("surface", "measurement"):
        covered = lost[f"{kind} in 95% interval"]
        assert covered == pytest.approx(0.95, abs=3 * (0.95 * 0.05 / count) ** 0.5)

    # A cloud's cells err together, so they count as about five.
    clouded = names["scores"]["under clouds"]
    assert clouded["RMSE"] / clouded["predicted RMSE"] < 1 + 3 / (2 * 5) ** 0.5
    assert clouded["predicted RMSE"] > 1.5 * lost["predicted RMSE"]

    def roughness(name):
        under = names["clouded"].reshape(58, 58)
        return rms(names[name].reshape(58, 58).diff()[under[:, 1:] & under[:, :-1]])

    step = (2 * (1 - np.exp(-1 / names["truth"]["f.lengthscale"]))) ** 0.5
    tolerance = 3 / names["clouded"].sum().item() ** 0.5  # Two cells count as one.
    assert roughness("draw") == pytest.approx(step, rel=tolerance)
    assert roughness("mean") < step / 2
