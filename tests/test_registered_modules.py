"""A module that the model registers is as it was in the fit, even if it is never called."""

import pyro
import pyro.distributions as dist
import pytest
import torch
from torch import nn

from pyro_gpprior import Posterior
from tests.helpers import svi

pytestmark = pytest.mark.filterwarnings("ignore::pyro_gpprior.PosteriorWarning")
X = torch.arange(4.0)


def model_with(number):
    scaler, table, idle = nn.Module(), nn.Embedding(1, 1), nn.BatchNorm1d(1, affine=False)
    scaler.register_buffer("centre", torch.tensor(number))
    table.requires_grad_(False).eval().weight.fill_(number)

    def model(x, y=None):
        pyro.module("idle", idle)  # It normalises nothing, so it gets no warning.
        x = (x - pyro.module("scaler", scaler).centre) * pyro.module("table", table).weight[0]
        mean = pyro.deterministic("read", x) + pyro.sample("level", dist.Normal(0.0, 1.0))
        pyro.sample("y", dist.Normal(mean, 1.0).to_event(1), obs=y)

    return model, scaler


def test_a_rebuilt_module_is_lent_its_buffers_and_frozen_weights(tmp_path):
    svi(model_with(2.0)[0], X, X, num_steps=1, num_samples=2).save(tmp_path / "fit")
    model, scaler = model_with(7.0)
    found = Posterior.load(tmp_path / "fit", model).predict(X)["read"]
    torch.testing.assert_close(found[0], (X - 2) * 2)
    assert scaler.centre == 7 and pyro.module is pyro.primitives.module
