"""The Laplace approximation's moments, without a fit, against closed forms."""

import pyro
import pyro.distributions as dist
import pytest
import torch

from pyro_gpprior import GPPriorBNN
from pyro_gpprior.infer.laplace.mode import find_mode
from pyro_gpprior.program.arguments import Arguments
from pyro_gpprior.program.summary import Program
from tests.helpers import NOISE, gp_posterior, regression


def moments(model, x, y, beta=1.0):
    """Of the function's values at ``x``."""
    mode = find_mode(Program.start(model, Arguments.of((x, y), None)), ["f"], beta)
    posterior, (design,) = mode.likelihood.tempered(beta), mode.results[0].design
    return design @ posterior.mean, design @ torch.cholesky_inverse(posterior.root) @ design.T


@pytest.fixture
def f(rbf_prior):
    return GPPriorBNN(rbf_prior, 16, name="f", freeze_hidden=True).double()


@pytest.mark.parametrize("beta", [1.0, 0.25])
def test_gaussian_noise_gives_the_exact_gp(f, data, beta):
    x, y = data
    mean, covariance = moments(regression(f), x, y, beta)
    wanted = gp_posterior(f.covariance(torch.cat([x, x])), y, NOISE * beta**0.5)
    torch.testing.assert_close((mean, covariance.diagonal().sqrt()), wanted, rtol=1e-5, atol=1e-6)


def test_counts_give_the_mode_and_curvature_of_the_latent_gp(f, data):
    x, y = data[0], (2 + data[1]).exp().round()

    def model(x, y):
        with pyro.plate("data", len(x)):
            pyro.sample("y", dist.Poisson(f(x).exp()), obs=y)

    kernel, wanted = f.covariance(x), y.log()
    for _ in range(30):  # Newton's method on the function's values.
        gain = kernel @ torch.linalg.inv(kernel + (-wanted).exp().diag())
        wanted = gain @ (wanted + y * (-wanted).exp() - 1)
    mean, covariance = moments(model, x, y)
    # The search stops within a hundredth of a nat.
    assert torch.allclose(mean, wanted, atol=1e-2)
    assert torch.allclose(covariance, kernel - gain @ kernel, atol=1e-3)


def test_there_is_none_where_rows_are_coupled(f, data):
    program = Program.start(regression(lambda x: f(x).cumsum(0)), Arguments.of(data, None))
    assert find_mode(program, ["f"]) is None
