"""What a release wrote, in tests/files/v1, must give the values that it gave then."""

import shutil

import pytest
import safetensors.torch
import torch

from pyro_gpprior import Posterior
from tests import stored

FOLDER = stored.FILES / "v1"
RECORDED = safetensors.torch.load_file(FOLDER / "values.safetensors")

pytestmark = pytest.mark.filterwarnings("ignore:This prior is not stationary")


def assert_recorded(file, found):
    wanted = {k.partition(" ")[2]: v for k, v in RECORDED.items() if k.startswith(f"{file} ")}
    assert wanted
    torch.testing.assert_close(found, wanted, rtol=1e-6, atol=1e-7)


@pytest.mark.parametrize("name", stored.PRIORS)
def test_priors(name):
    assert_recorded(f"prior_{name}", stored.prior_values(stored.prior_named(name)))


@pytest.mark.parametrize("name", sorted(stored.POSTERIORS.keys() - {"nuts_scoped_marginal"}))
def test_posteriors(name):
    model = stored.POSTERIORS[name][1]()
    posterior = Posterior.load(FOLDER / f"posterior_{name}.safetensors", model)
    assert_recorded(f"posterior_{name}", stored.posterior_values(posterior))


@pytest.mark.filterwarnings("ignore:There are fewer than|On minibatches|The Laplace approximation")
@pytest.mark.parametrize("name", stored.CHECKPOINTS)
def test_checkpoints_resume_under_the_guide_that_wrote_them(name, tmp_path, caplog):
    path = shutil.copy(FOLDER / f"checkpoint_{name}.safetensors", tmp_path)
    with caplog.at_level("INFO", "pyro_gpprior"):
        losses = stored.checkpointed(name, path).losses
    assert "resumes from step 4" in caplog.text
    torch.testing.assert_close(losses, RECORDED[f"checkpoint_{name} losses"], rtol=1e-4, atol=0)
