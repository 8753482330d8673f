"""Prediction computes the draws that share their features together, with the same result."""

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer import Predictive

from pyro_gpprior import GPPriorBNN
from pyro_gpprior.network.frozen import FrozenBasis
from tests.helpers import regression, svi

pytestmark = pytest.mark.filterwarnings("ignore::pyro_gpprior.PosteriorWarning")


@pytest.mark.parametrize(
    "use", ["plain", "sampled lengthscale", "moving inputs", "given scale", "fed"]
)
def test_each_draw_is_what_stock_pyro_computes(use, rbf_prior, data):
    options = {"lengthscale": dist.LogNormal(0.0, 1.0)} if use == "sampled lengthscale" else {}
    f, g = (GPPriorBNN(rbf_prior, 8, name=name, freeze_hidden=True, **options) for name in "fg")

    def model(x, y=None):
        value = pyro.sample("value", dist.LogNormal(0.0, 1.0))
        uses = {
            "moving inputs": lambda x: f(x + value),
            "given scale": lambda x: f(x, lengthscale=value),
            "fed": lambda x: g(f(x)),
        }
        regression(uses.get(use, f))(x, y)

    posterior = svi(model, *data, num_steps=2, num_samples=6)
    wanted = Predictive(model, posterior.samples, return_sites=["mean"])(data[0])["mean"]
    torch.testing.assert_close(posterior.predict(data[0])["mean"], wanted.view(6, -1))


def test_features_are_computed_once_for_each_batch_of_rows(rbf_prior, data, monkeypatch):
    posterior = svi(regression(GPPriorBNN(rbf_prior, 8)), *data, num_steps=1, num_samples=50)
    calls, blocks = [], FrozenBasis.blocks
    monkeypatch.setattr(FrozenBasis, "blocks", lambda *args: calls.append(0) or blocks(*args))
    posterior.predict_moments(data[0], batch_size=10)
    assert len(calls) == 2 + 3  # Two runs find the rows' axis.
