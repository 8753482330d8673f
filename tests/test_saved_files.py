"""Files of every format version must open whole and mean what they meant when written.

The files in tests/files are never rewritten. A new format version adds its own.
"""

import json
import shutil
from pathlib import Path

import pyro
import pyro.distributions as dist
import pytest
import torch

from pyro_gpprior import AutoRealNVP, GPPriorBNN, LearnedPrior, Posterior
from tests.helpers import marginal, regression, svi
from tests.infer.test_training import acting_at, crash

FILES = Path(__file__).parent / "files"
X = torch.tensor([-1.0, 0.3, 2.0], dtype=torch.float64)


def model_for(prior):
    f = GPPriorBNN(prior, 24, name="f", freeze_hidden=True, alpha=dist.Uniform(1.0, 3.0))
    return marginal(f, noise=None)


@pytest.mark.parametrize("version", [1])
def test_old_files_give_the_recorded_values(version):
    recorded = json.loads((FILES / f"values_v{version}.json").read_text())
    prior = LearnedPrior.load(FILES / f"prior_v{version}.safetensors")
    posterior = Posterior.load(FILES / f"posterior_v{version}.safetensors", model_for(prior))
    found = {
        "covariance": prior.covariance(X, alpha=2.5),
        "function": prior.evaluate(X, torch.linspace(-1, 1, prior.weight_dist(4).event_shape[0])),
        "prediction": posterior.predict(X)["f.value"],
    }
    for name, value in found.items():
        assert torch.allclose(value, torch.tensor(recorded[name]).double(), atol=1e-5), name
    assert prior.report.relative_error == recorded["relative_error"]
    assert "diverging" in posterior.to_arviz().sample_stats


def checkpointed_fit(guide, path, action=None):
    """Twelve steps. The stored files were interrupted after six."""
    prior = LearnedPrior.load(FILES / "matern_v1.safetensors")
    model = regression(GPPriorBNN(prior, 6, name="f", freeze_hidden=True), noise=None)
    options = {"batch_size": 2, "validation": (X, X), "patience": 12}
    if guide == "flow":
        options["guide"] = AutoRealNVP(model, num_transforms=1, hidden_dim=2)
    model = acting_at(*action, model) if action else model
    return svi(model, X, X, num_steps=12, num_samples=2, checkpoint=path, **options)


@pytest.mark.parametrize("guide", ["default", "flow"])
def test_old_checkpoints_resume_where_they_stopped(guide, tmp_path):
    recorded = json.loads((FILES / "values_v1.json").read_text())[f"{guide} losses"]
    path = shutil.copy(FILES / f"checkpoint_{guide}_v1.safetensors", tmp_path)
    losses = checkpointed_fit(guide, path, action=(7, crash)).losses
    assert len(losses) == 12 and losses[:6].tolist() == recorded


def test_a_frozen_draw_never_moves():
    recorded = json.loads((FILES / "values_v1.json").read_text())["frozen"]
    f = GPPriorBNN(LearnedPrior.load(FILES / "matern_v1.safetensors"), 6, freeze_hidden=True)
    found = pyro.condition(f, {"bnn.output_weight": torch.linspace(-1, 1, 6)})(X)
    assert torch.allclose(found, torch.tensor(recorded).double(), atol=1e-5)
