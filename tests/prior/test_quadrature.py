import pytest
import torch

from pyro_gpprior import GPPriorBNN
from pyro_gpprior.network.quadrature import radial_quadrature
from tests.helpers import NOISE, cached_transfer, gp_posterior, gram, matern, points


@pytest.mark.parametrize("dim", [1, 2])
def test_the_points_integrate_a_mixtures_characteristic_function(dim):
    variances, scales = torch.tensor([[0.7, 0.3], [1.0, 3.0]], dtype=torch.float64)
    frequencies, weights = radial_quadrature(variances, scales, dim, 512, seed=0)
    x = points(50, dim)
    wanted = (-x.square().sum(1, keepdim=True) * scales.square() / 2).exp() @ variances
    assert ((x @ frequencies.T).cos() @ weights - wanted).abs().max() < 2e-3


@pytest.mark.parametrize(("dim", "width"), [(1, 128), (2, 512)])
@pytest.mark.parametrize("seed", [0, 1])
def test_a_frozen_matern_layer_has_the_exact_gps_posterior(dim, width, seed):
    x, f = points(120, dim, 2.5), cached_transfer(matern(), (-3, 3), input_dim=dim)
    exact = gram(matern(), x)
    y = torch.linalg.cholesky(exact[:80, :80] + NOISE**2 * torch.eye(80)) @ torch.randn(80).double()
    mean, sd = gp_posterior(exact, y)
    layer = GPPriorBNN(f, width, freeze_hidden=True, seed=seed)
    found, found_sd = gp_posterior(layer.covariance(x), y)
    assert ((found - mean) / sd).abs().max() < 0.1 and (found_sd / sd - 1).abs().max() < 0.03
