"""Files of every format version must open whole and mean what they meant when written.

The files in tests/files are never rewritten. A new format version adds its own.
"""

import json
from pathlib import Path

import pyro.distributions as dist
import pytest
import torch

from pyro_gpprior import GPPriorBNN, LearnedPrior, Posterior
from tests.helpers import marginal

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
