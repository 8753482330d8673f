"""Both forms of the output weights' posterior, against the Gaussian's own formulas."""

import pytest
import torch
from torch.distributions import MultivariateNormal

from pyro_gpprior.gaussian.weights import LinearGaussian
from tests.helpers import assert_covariance


def problem(rows, batch=()):
    features = torch.randn(*batch, rows, 4, dtype=torch.float64)
    return features, 0.2 + torch.rand_like(features[..., 0]), torch.randn_like(features[..., 0])


def from_rows(*rows):
    return LinearGaussian(*rows)


def from_a_quadratic(*rows):
    return LinearGaussian(*rows).quadratic()


def from_two_parts(features, noise, y):
    parts = zip(features.split(2, -2), noise.split(2, -1), y.split(2, -1), strict=True)
    first, *others = (LinearGaussian(*part) for part in parts)
    return sum(others, first)


@pytest.mark.parametrize("build", [from_rows, from_a_quadratic, from_two_parts])
@pytest.mark.parametrize("rows", [3, 9])
def test_moments_and_evidence(build, rows):
    features, noise, y = problem(rows, batch=(2,))
    joint = features @ features.mT + noise.square().diag_embed()
    gain = features.mT @ joint.inverse()
    mean, posterior = (gain @ y[..., None])[..., 0], build(features, noise, y)
    assert torch.allclose(posterior.mean, mean)
    assert torch.allclose(posterior.log_evidence(), MultivariateNormal(0 * y, joint).log_prob(y))
    covariance = torch.block_diag(*(torch.eye(4) - gain @ features))
    assert_covariance(posterior.sample(20_000) - mean, covariance)


def test_tempering_is_more_noise():
    features, noise, y = problem(6)
    tempered = LinearGaussian(features, noise, y).quadratic().tempered(4.0)
    assert torch.allclose(tempered.mean, LinearGaussian(features, 2 * noise, y).mean)
