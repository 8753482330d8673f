"""What docs/contributing.md says that a new kernel kind or basis takes, is all it takes."""

import gpytorch.kernels as gk
import numpy as np
import pyro
import pytest
import torch

from pyro_gpprior import GPPriorBNN, LearnedPrior
from pyro_gpprior.network.backend import backend_of
from pyro_gpprior.network.bases import Basis
from pyro_gpprior.network.maps import InputMap
from pyro_gpprior.network.units import Points
from pyro_gpprior.nn.events import UseBases
from pyro_gpprior.transfer import kernels, profiles
from tests.helpers import (
    NOISE,
    assert_matches,
    error,
    gp_posterior,
    gram,
    rbf,
    regression,
    svi,
    transfer,
    with_values,
)

X = torch.linspace(0.5, 20, 12, dtype=torch.float64)


class LogRBFKernel(gk.RBFKernel):
    def forward(self, x1, x2, **params):
        return super().forward(x1.log(), x2.log(), **params)


class Logarithm(InputMap):
    name, is_stationary = "logarithm", False
    hyperparameters = divisors = ("lengthscale",)

    def points(self, x, rescaled, lengthscale):
        return Points(backend_of(x).log(x) / lengthscale)


@pytest.fixture
def new_kind(monkeypatch, tmp_path):
    line = kernels.Kind("LogRBF", Logarithm(), profiles.gaussian)
    monkeypatch.setitem(kernels.KINDS, LogRBFKernel, line)
    transfer(LogRBFKernel() * gk.LinearKernel(), X).save(tmp_path / "prior")
    return LearnedPrior.load(tmp_path / "prior")


def test_a_kernel_kind_is_one_class_and_one_line(new_kind):
    kernel = with_values(LogRBFKernel(), lengthscale=1.7) * gk.LinearKernel().double()
    frozen = GPPriorBNN(new_kind, 512, freeze_hidden=True)
    assert error(new_kind.covariance(X, lengthscale=1.7), gram(kernel, X)) < 0.005
    assert error(frozen.covariance(X, lengthscale=1.7), gram(kernel, X)) < 0.02


def test_numpyro_runs_that_kind_too(new_kind):
    numpyro = pytest.importorskip("numpyro")
    from pyro_gpprior.numpyro import GPPriorBNN as JaxLayer

    weights = {"bnn.output_weight": torch.randn(8)}
    wanted = pyro.condition(GPPriorBNN(new_kind, 8, freeze_hidden=True), weights)(X)
    with numpyro.handlers.substitute(data={k: v.numpy() for k, v in weights.items()}):
        np.testing.assert_allclose(JaxLayer(new_kind, 8, freeze_hidden=True)(X), wanted, atol=1e-3)


class Anchors(Basis):
    """k(x, Z) L^-T, for Z on a grid."""

    def blocks(self, x, setting, weights):
        for block, width in zip(self.architecture.blocks, self.widths, strict=True):
            z = torch.linspace(-4, 4, width).to(x)[:, None]
            root = torch.linalg.cholesky(block.covariance(z, z, *setting))
            yield block.covariance(x, z, *setting) @ root.inverse().T, x.new_ones(1, 1)


def test_a_basis_is_one_class(rbf_prior, data):
    (x, y), f = data, GPPriorBNN(rbf_prior, 14, name="f")
    posterior = svi(UseBases({"f": Anchors})(regression(f)), x, y, num_steps=1, num_samples=300)
    assert list(posterior.samples) == ["f.output_weight"]
    wanted = gp_posterior(gram(rbf(), torch.cat([x, x])), y, NOISE)
    assert_matches(posterior.predict(x)["mean"], *wanted, ess=300)
