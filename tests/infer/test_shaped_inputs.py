"""A latent that shapes a layer's inputs, where a solve for each of its values is costly."""

import pyro
import pyro.distributions as dist
import pytest
import torch

from pyro_gpprior.infer import budget
from tests.helpers import NOISE, assert_matches, gp_posterior, gram, matern, points, regression
from tests.infer.auto_helpers import DRAWS, auto, noisy, svi, values
from tests.infer.test_effects import ZERO, axis, moments

KERNEL = matern(1.5, 0.5)


def sheared(x, shear):
    return torch.stack([x[:, 0] + shear * x[:, 1], x[:, 1]], 1)


def with_a_shear(f):
    def model(x, y=None):
        shear = pyro.sample("shear", dist.Normal(ZERO, 1.0))
        regression(lambda x: f(sheared(x, shear)))(x, y)

    return model


@pytest.fixture
def costly(monkeypatch):
    for name, size in {"ROWS_FOR_NEIGHBOURS": 200, "SMALLEST_DESIGN": 0, "MENDING": 0}.items():
        monkeypatch.setattr(budget, name, size)
    x, f = points(300, 2, 2), auto(KERNEL, 2)
    y = noisy(torch.linalg.cholesky(gram(KERNEL, sheared(x, 0.5))) @ torch.randn(300).double())
    return f, x, y


def test_it_has_its_exact_spread(costly):
    f, x, y = costly
    model = with_a_shear(f)
    grid = axis(0.0, 1.0, 41)
    covariances = torch.stack([gram(KERNEL, sheared(x, one)) for one in grid])
    gaussians = dist.MultivariateNormal(0 * y, covariances + NOISE**2 * torch.eye(len(y)))
    weights = (gaussians.log_prob(y) - grid**2 / 2).softmax(0)
    assert_matches(svi(model, x, y).samples["shear"], *moments(weights, grid), 100)


def test_beside_neighbours_it_is_refused_but_a_parameter_is_fitted(costly, monkeypatch):
    monkeypatch.setattr(budget, "ROWS_FOR_A_DESIGN", 0)
    f, x, y = costly
    model = with_a_shear(f)
    with pytest.raises(RuntimeError, match=r"shapes a layer's inputs.*pyro\.param") as caught:
        svi(model, x, y)
    posterior = svi(regression(lambda x: f(sheared(x, pyro.param("shear", ZERO.clone())))), x, y)
    assert "neighbours" in posterior.method
    assert abs(posterior.params["shear"] - caught.value.posterior.samples["shear"][0]) < 0.03


def test_a_rough_function_has_anchors_wherever_the_rows_move_to(monkeypatch):
    monkeypatch.setattr(budget, "MENDING", 0)
    x, f = points(140, 1, 2), auto(kernel := matern(0.5))
    grid = axis(0.5, 1.5, 21)
    covariances = torch.stack([gram(kernel, one * x) for one in grid])
    y = noisy(torch.linalg.cholesky(covariances[10])[:120] @ torch.randn(140).double(), 0.2)

    def model(x, y=None):
        stretch = pyro.sample("stretch", dist.Uniform(ZERO + 0.475, 1.525))
        regression(lambda x: f(stretch * x), 0.2)(x, y)

    seen = covariances[:, :120, :120] + 0.2**2 * torch.eye(120)
    weights = dist.MultivariateNormal(0 * y, seen).log_prob(y).softmax(0)
    means, sds = map(torch.stack, zip(*(gp_posterior(c, y, 0.2) for c in covariances), strict=True))
    draws = values(svi(model, x[:120], y), x[120:])
    assert_matches(draws, *moments(weights, means, sds**2), DRAWS)
