import pyro.distributions as dist
import pytest
import torch

from pyro_gpprior.distributions import HierarchicalGP, MarginalNormal
from tests.helpers import assert_covariance, gram, points, rbf, scaled


@pytest.fixture(params=[(6, 10, 1), (10, 4, 1), (6, 10, 6), (10, 4, 10)], ids=str)
def problem(request):
    rows, weights, noises = request.param
    features = torch.randn(rows, weights, dtype=torch.float64)
    noise, loc, y = (torch.rand(n, dtype=torch.float64) + 0.3 for n in (noises, rows, rows))
    covariance = features @ features.T + torch.diag(noise.expand(rows) ** 2)
    return MarginalNormal(features, noise, loc), covariance, y


def test_density_and_draws_are_the_dense_gaussians(problem):
    marginal, covariance, y = problem
    dense = dist.MultivariateNormal(marginal.loc, covariance)
    assert torch.allclose(marginal.log_prob(y), dense.log_prob(y))
    assert torch.allclose(marginal.expand([3, 2]).log_prob(y), dense.log_prob(y).expand(3, 2))
    assert_covariance(marginal.sample((20_000,)) - marginal.loc, covariance)


def test_gradients_match_finite_differences(problem):
    marginal, _, y = problem
    inputs = [t.clone().requires_grad_() for t in (marginal.features, marginal.noise_scale, y)]

    def log_prob(features, noise, y):
        return MarginalNormal(features, noise).expand([2]).log_prob(y)

    assert torch.autograd.gradcheck(log_prob, inputs)
    assert torch.autograd.gradgradcheck(log_prob, inputs)


def test_leave_one_out_is_a_ratio_of_densities(problem):
    marginal, covariance, y = problem
    whole = dist.MultivariateNormal(marginal.loc, covariance).log_prob(y)
    for row, got in enumerate(marginal.leave_one_out_log_prob(y)):
        rest = torch.arange(len(y)) != row
        others = dist.MultivariateNormal(marginal.loc[rest], covariance[rest][:, rest])
        assert torch.allclose(got, whole - others.log_prob(y[rest]))


def test_weights_are_drawn_from_their_exact_posterior(problem):
    marginal, covariance, y = problem
    gain = marginal.features.T @ covariance.inverse()
    draws = marginal.expand([20_000]).sample_weights(y) - gain @ (y - marginal.loc)
    assert_covariance(draws, torch.eye(len(gain)) - gain @ marginal.features)


def test_small_noise_in_float32_keeps_its_digits():
    features = torch.randn(50, 5)
    y = features @ torch.randn(5) + 1e-4 * torch.randn(50)
    wide = features.double()
    dense = dist.MultivariateNormal(0 * y.double(), wide @ wide.T + 1e-8 * torch.eye(50))
    got = MarginalNormal(features, 1e-4).log_prob(y)
    assert got.dtype == torch.float32
    assert got.item() == pytest.approx(dense.log_prob(y.double()).item(), abs=1e-2)


def test_a_column_of_targets_is_refused():
    with pytest.raises(ValueError, match="Squeeze"):
        MarginalNormal(torch.randn(4, 2), 1.0).log_prob(torch.zeros(4, 1))


def test_hierarchical_gp_of_a_composite_kernel():
    x, rest = points(4, 2), rbf(2.0) * rbf(active_dims=[1])
    target = HierarchicalGP(scaled(rbf(), 1.0) + rest, outputscale=dist.Uniform(1.0, 5.0))
    assert_covariance(target(x, 20_000), 3 * gram(rbf(), x) + gram(rest, x))


def test_hierarchical_gp_mixes_over_its_hyperparameters():
    x, prior = points(4, 2), dist.LogNormal(0.5, 0.5)
    target = HierarchicalGP(scaled(rbf(ard_num_dims=2), 1.0), lengthscale=prior, outputscale=prior)
    lengthscales = prior.icdf((torch.arange(2000) + 0.5) / 2000)
    lags = (x[:, None] - x)[..., None] / lengthscales
    assert_covariance(target(x, 30_000), prior.mean * torch.exp(-(lags**2) / 2).mean(-1).prod(-1))
    with pytest.raises(ValueError, match="exactly one"):
        HierarchicalGP(rbf() + rbf(), lengthscale=prior)
